"""Disaggregated serving between whole vLLM engines, against one engine without allrail."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.models import save_tiny_hybrid, save_tiny_windowed
from harness.servers import PROMPTS
from harness.vllm_server import VllmServer
from harness.weights import TOKEN, wait_until

TOKEN_COUNT = 6
CONNECTOR_FLAG = '--kv-transfer-config={"kv_connector": "AllrailConnector", "kv_role": "kv_both"}'


@contextmanager
def start_engines(network, model, *flags, parallel_flag="-tp=2"):
    """Yield a single worker on host 0 and a parallel engine on host 1. Each has both roles."""
    network.add_rails(1)
    environment = {"ALLRAIL_ENABLE": "1", "ALLRAIL_TOKEN": TOKEN}
    flags = [*flags, CONNECTOR_FLAG]
    with (
        VllmServer(
            network, model, *flags, environment=environment | {"ALLRAIL_TRANSPORT": "tcp"}
        ) as single,
        VllmServer(
            network, model, *flags, parallel_flag, host=1, environment=environment
        ) as parallel,
    ):
        yield single.wait_until_ready(), parallel.wait_until_ready()


def run_prefill(prefiller, prompt):
    body = prefiller.build_completion(prompt, 1, kv_transfer_params={"do_remote_decode": True})
    return prefiller.request_json("/v1/completions", body)["kv_transfer_params"]


def run_decode(decoder, prompt, params):
    """Return the tokens, after checking that the decoder fetched blocks."""
    metric = "vllm:external_prefix_cache_hits_total"
    fetched_token_count = sum_metric(decoder, metric)
    (tokens,) = decoder.generate_tokens([prompt], TOKEN_COUNT, kv_transfer_params=params)
    wait_until(lambda: sum_metric(decoder, metric) > fetched_token_count, 60)
    return tokens


def generate_disaggregated(prefiller, decoder, prompts):
    tokens = [run_decode(decoder, each, run_prefill(prefiller, each)) for each in prompts]
    wait_until(lambda: sum_metric(prefiller, "vllm:kv_cache_usage_perc") == 0, 60)
    assert "were not fetched" not in prefiller.read_log()
    return tokens


def sum_metric(server, name):
    return sum(each.value for each in server.get_metrics() if each.name == name)


def test_unequal_tp_gives_the_stock_tokens_and_a_killed_prefiller_fails_only_its_request(
    network, pythia
):
    def count_received_bytes():
        return int(network.run_shell(0, "cat /sys/class/net/rail0/statistics/rx_bytes"))

    expected = [tokens[:TOKEN_COUNT] for tokens in VllmServer.get_stock_tokens(pythia)]
    flags = [
        "--no-enable-prefix-caching",
        "--max-model-len=512",
        f"--kv-cache-memory-bytes={64 << 20}",
    ]
    with (
        start_engines(network, pythia, *flags) as (single, parallel),
        ThreadPoolExecutor() as executor,
    ):
        assert generate_disaggregated(parallel, single, PROMPTS) == expected
        assert generate_disaggregated(single, parallel, PROMPTS) == expected

        # The 12 MB of this prompt would take 48 s.
        network.limit_rate("rail0", 2)
        long_prompt = list(range(1000, 1400))
        body = single.build_completion(
            long_prompt, kv_transfer_params=run_prefill(parallel, long_prompt)
        )
        start_bytes = count_received_bytes()
        status = executor.submit(single.get_status, "/v1/completions", body)
        wait_until(lambda: count_received_bytes() > start_bytes + 300_000, 60)
        assert run_decode(single, PROMPTS[0], run_prefill(single, PROMPTS[0])) == expected[0]
        other_tokens = executor.submit(single.generate_tokens, PROMPTS, TOKEN_COUNT)
        assert not status.done()
        parallel.stop()
        assert status.result() == 500
        assert other_tokens.result() == expected
        assert single.read_log().count("could not fetch the KV blocks") == 1
        assert generate_disaggregated(single, single, PROMPTS[:1]) == expected[:1]


@pytest.mark.parametrize(
    ("save_model", "parallel_flag"),
    [(save_tiny_windowed, "-tp=2"), (save_tiny_hybrid, "-tp=2"), (save_tiny_hybrid, "-pp=2")],
)
def test_models_with_several_cache_groups_give_the_stock_tokens(
    network, tmp_path, save_model, parallel_flag
):
    model, flags = save_model(tmp_path), ["--block-size=32"]
    # At 96 tokens the window starts on a block boundary. The next prompt has a cached prefix.
    shapes = [(0, 96), (0, 150), (1, 65), (2, 2)]
    prompts = [[(7 * index + seed) % 256 for index in range(length)] for seed, length in shapes]
    reversed_prompts = [[255 - token for token in prompt] for prompt in prompts]
    with VllmServer(network, model, *flags) as stock:
        expected = stock.wait_until_ready().generate_tokens(prompts + reversed_prompts, TOKEN_COUNT)
    with start_engines(network, model, *flags, parallel_flag=parallel_flag) as (single, parallel):
        tokens = generate_disaggregated(parallel, single, prompts)
        assert tokens + generate_disaggregated(single, parallel, reversed_prompts) == expected
