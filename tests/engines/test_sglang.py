"""Whole SGLang engines from the official release, on the CPU, with real HTTP requests."""

import operator
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from allrail.status.client import take_snapshots
from harness import models
from harness.fork_server import enter_namespace
from harness.servers import PROMPTS, add_management_network
from harness.sglang_server import SglangServer, save_pretrained_llama, start_sglang_nodes

ENABLED = {"ALLRAIL_ENABLE": "1"}


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    return save_pretrained_llama(tmp_path_factory.mktemp("smollm"))


def start_server(network, model, *flags):
    return SglangServer(network, model, "--enable-metrics", *flags, environment=ENABLED)


def get_sent_bytes(server, group_name, **labels):
    """Return the bytes that each of two workers has sent, as the engine's /metrics reports them."""
    totals = [0, 0]
    for sample in server.get_metrics():
        is_selected = (labels | {"name": group_name}).items() <= sample.labels.items()
        if sample.name == "allrail_link_sent_bytes_total" and is_selected:
            totals[int(sample.labels["worker"])] += sample.value
    return totals


def generate_on_group(server, group_name, min_bytes=(1, 1)):
    """Return the tokens, once each worker's counter has reached its entry of `min_bytes`."""
    tokens = server.generate_tokens()
    server.wait_until(
        lambda: all(map(operator.ge, get_sent_bytes(server, group_name), min_bytes)), timeout=30
    )
    return tokens


def get_recent_operations(server):
    with ThreadPoolExecutor(1, "status", enter_namespace, [server.namespace]) as executor:
        snapshots = executor.submit(take_snapshots, None).result().values()
    return {call.operation for each in snapshots for call in each.report.ranks[0].calls}


def test_tensor_parallelism_gives_the_stock_tokens(network, smollm):
    expected = SglangServer.get_stock_tokens(smollm, "--tp=2")
    with start_server(network, smollm, "--tp=2") as server:
        # Each of 15 decode steps has 60 sums of 3 rows, each of 576 floats.
        assert generate_on_group(server.wait_until_ready(), "tp:0", [3_000_000] * 2) == expected
        assert "all_reduce_rms_norm" in get_recent_operations(server)
        log = server.read_log()
        assert log.count("allrail: carries tp:0 on cpu") == 2
        assert "NCCL library" not in log  # The stock engine tries to load it.


def test_pipeline_parallelism_gives_the_stock_tokens(network, smollm):
    expected = SglangServer.get_stock_tokens(smollm, "--pp-size=2")
    with start_server(network, smollm, "--pp-size=2") as server:
        # The first stage sends 45 decode rows of 576 floats, and the second returns the tokens.
        assert generate_on_group(server.wait_until_ready(), "pp:0", [50_000, 1]) == expected
        assert "NCCL library" not in server.read_log()


def test_sequence_parallel_prefill_gives_the_tokens_of_one_process(network, tmp_path):
    model = models._save_model(tmp_path, transformers.Qwen3Config(**models._TINY_CONFIG), seed=0)
    with start_server(network, model, "--tp=2", "--enable-layernorm-sp") as server:
        assert server.wait_until_ready().generate_tokens() == SglangServer.get_stock_tokens(model)
        server.generate_tokens(["an odd token count."], max_tokens=1)
        assert {"reduce_scatter", "all_gather"} <= get_recent_operations(server)


@pytest.mark.parametrize(
    ("flags", "expected_operation"),
    [
        ("--attn-dp-size=2 --ep-size=2 --enable-tp-lm-head-all-to-all", "reduce_scatter"),
        ("--attn-dp-size=2 --moe-a2a-backend=deepep", "dispatch_tokens"),
        ("--moe-a2a-backend=deepep", "combine_tokens"),
    ],
)
def test_expert_parallelism_gives_the_tokens_of_one_process(
    network, tiny_moe, flags, expected_operation
):
    expected = SglangServer.get_stock_tokens(tiny_moe)
    with start_server(network, tiny_moe, "--tp=2", *flags.split()) as server:
        assert generate_on_group(server.wait_until_ready(), "tp:0") == expected
        assert server.generate_tokens(PROMPTS[:1]) == expected[:1]  # One DP rank is idle.
        assert expected_operation in get_recent_operations(server)


@pytest.mark.parametrize("parallel_flag", ["--tp=2", "--pp-size=2"])
def test_a_cut_rail_changes_no_token_and_a_killed_worker_fails_the_health_check(
    network, tiny_llama, parallel_flag
):
    add_management_network(network.add_rails(2))
    group_name = parallel_flag[2:4] + ":0"
    environments = [ENABLED | {"ALLRAIL_IFNAME": "rail0,rail1"}] * 2
    flags = parallel_flag, "--enable-metrics"
    with start_sglang_nodes(network, tiny_llama, *flags, environments=environments) as servers:
        head = servers[0].wait_until_ready()
        (expected,) = head.generate_tokens(PROMPTS[:1], max_tokens=64)
        tokens = []
        for event in head.stream_completion(PROMPTS[0], max_tokens=64):
            if not tokens:
                network.drop_packets(1, "rail0")
            tokens += event["choices"][0]["token_ids"]
        assert tokens == expected
        head.wait_until(
            lambda: any(
                sample.name == "allrail_link_failovers_total"
                and sample.labels["name"] == group_name
                and sample.value
                for sample in head.get_metrics()
            ),
            timeout=30,
        )
        assert head.generate_tokens(PROMPTS[:1]) == [expected[:16]]
        assert all(get_sent_bytes(head, group_name, rail="rail1"))  # Also of the other host.

        assert head.get_status("/health") == 200
        (scheduler,) = servers[1].find_processes("scheduler")
        scheduler.kill()
        head.wait_until(lambda: head.get_status("/health") != 200, timeout=60)
        assert head.get_status("/v1/completions", head.build_completion(PROMPTS[0])) != 200


@pytest.mark.parametrize("disabled_rank", [0, 1])
def test_a_host_without_allrail_enable_is_named(network, tiny_llama, disabled_rank):
    add_management_network(network)
    environments = [{} if rank == disabled_rank else ENABLED for rank in range(2)]
    with start_sglang_nodes(network, tiny_llama, "--tp=2", environments=environments) as servers:
        enabled_server = servers[1 - disabled_rank]
        assert enabled_server.wait_for_exit(timeout=120) != 0
        pattern = f"rank {disabled_rank} started without allrail.*ALLRAIL_ENABLE=1"
        assert re.search(pattern, enabled_server.read_log())


def test_an_option_that_bypasses_allrail_stops_the_engine(network, tiny_llama):
    with start_server(network, tiny_llama, "--tp=2", "--enable-mscclpp") as server:
        assert server.wait_for_exit() != 0
        assert "--enable-mscclpp communicates without allrail" in server.read_log()
