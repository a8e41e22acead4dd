"""Disaggregated serving between whole SGLang engines, against one engine without allrail."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.models import download_model
from harness.servers import PROMPTS, add_management_network
from harness.sglang_server import SglangServer
from harness.weights import TOKEN, wait_until

_ROOMS = itertools.count(1)


@pytest.fixture
def start_engine(network, executor):
    """Each engine gets a host of its own."""
    add_management_network(network, 4)
    environment = {"ALLRAIL_ENABLE": "1", "ALLRAIL_TOKEN": TOKEN, "ALLRAIL_TRANSPORT": "tcp"}
    servers = []

    def start_server(model, mode, *flags):
        flags = [
            f"--disaggregation-mode={mode}",
            "--disaggregation-transfer-backend=allrail",
            "--disaggregation-decode-retraction-backup=cpu_tensor",  # The default needs CUDA.
            "--host=0.0.0.0",
            *flags,
        ]
        servers.append(
            SglangServer(network, model, *flags, host=len(servers), environment=environment)
        )
        return stack.enter_context(servers[-1])

    with ExitStack() as stack:
        yield start_server
        for server in servers:  # pytest shows this after a failure.
            print(server.read_log()[-8000:])


@pytest.fixture
def executor():
    with ThreadPoolExecutor() as thread_pool:
        yield thread_pool


def start_request(executor, prefiller, decoder, prompt):
    """Send the request to both engines, as SGLang's router does. Return the decoder's body."""
    room = {
        "bootstrap_host": prefiller.get_address(),
        "bootstrap_port": 8998,
        "bootstrap_room": next(_ROOMS),
    }
    body = decoder.build_completion(prompt, **room)
    return executor.submit(prefiller.get_status, "/v1/completions", body), body


def generate_disaggregated(executor, prefiller, decoder, prompts=PROMPTS):
    tokens = []
    for prompt in prompts:
        prefill_status, body = start_request(executor, prefiller, decoder, prompt)
        tokens.append(decoder.request_json("/v1/completions", body)["choices"][0]["token_ids"])
        assert prefill_status.result() == 200
    return tokens


def test_unequal_tp_gives_the_stock_tokens_and_a_killed_prefiller_fails_only_its_request(
    network, executor, start_engine
):
    def count_received_bytes():
        return int(network.run_shell(decoder.host, "cat /sys/class/net/mgmt/statistics/rx_bytes"))

    model = download_model("distilbert/distilgpt2")
    expected = SglangServer.get_stock_tokens(model)
    parallel_prefiller, prefiller, decoder, parallel_decoder = servers = [
        start_engine(model, mode, f"--tp={size}")
        for mode, size in [("prefill", 2), ("prefill", 1), ("decode", 1), ("decode", 2)]
    ]
    for server in servers:
        server.wait_until_ready()
    assert generate_disaggregated(executor, parallel_prefiller, decoder) == expected
    assert generate_disaggregated(executor, prefiller, parallel_decoder) == expected

    # The 8.5 MB of this prompt would take a minute.
    network.limit_rate("mgmt", 1, host_count=1)
    start_bytes = count_received_bytes()
    _, body = start_request(executor, parallel_prefiller, decoder, list(range(1000, 1230)))
    status = executor.submit(decoder.get_status, "/v1/completions", body)
    wait_until(lambda: count_received_bytes() > start_bytes + 300_000, 60)
    other_tokens = executor.submit(generate_disaggregated, executor, prefiller, decoder)
    assert not status.done()
    parallel_prefiller.stop()
    assert status.result() == 500
    assert other_tokens.result() == expected


def test_chunks_are_fetched_from_pipeline_stages_and_a_mismatch_is_named(
    executor, start_engine, tiny_llama
):
    expected = SglangServer.get_stock_tokens(tiny_llama)
    prefiller, decoder, other_decoder = servers = [
        start_engine(
            tiny_llama, "prefill", "--pp-size=2", "--chunked-prefill-size=32", "--page-size=4"
        ),
        start_engine(tiny_llama, "decode", "--tp=2", "--page-size=4"),
        start_engine(
            tiny_llama,
            "decode",
            "--page-size=4",
            '--json-model-override-args={"rms_norm_eps": 0.1}',
        ),
    ]
    for server in servers:
        server.wait_until_ready()
    _, body = start_request(executor, prefiller, other_decoder, PROMPTS[0])
    assert other_decoder.get_status("/v1/completions", body) == 500
    assert re.search("closest publication has.*rms_norm_eps", other_decoder.read_log())
    assert generate_disaggregated(executor, prefiller, decoder) == expected
