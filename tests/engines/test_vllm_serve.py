"""`vllm serve` on allrail alone, with HTTP requests, against the same engine without allrail."""

import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from harness.servers import PROMPTS, add_management_network
from harness.vllm_server import VllmServer, start_vllm_nodes

ENABLED = {"ALLRAIL_ENABLE": "1"}
ON_RAILS = ENABLED | {"ALLRAIL_IFNAME": "rail", "ALLRAIL_MIN_RAILS": "2"}
ROUTE_RING = Path(__file__).parents[2] / "scripts/route-ring"
FAILURE_TIMEOUT = 60  # Seconds. Without allrail, the engine would wait for 5 to 30 minutes.


def count_sent_bytes(server, **labels):
    """Return the bytes on /metrics, keyed by (group name, worker)."""
    totals = Counter()
    for sample in server.get_metrics():
        if (
            sample.name == "allrail_link_sent_bytes_total"
            and labels.items() <= sample.labels.items()
        ):
            totals[sample.labels["name"], int(sample.labels["worker"])] += sample.value
    return totals


@contextmanager
def expect_traffic(server, workers_by_group, **labels):
    """Check that in this context each of the workers sends over 1 KiB in its group."""
    expected = {(name, worker) for name, workers in workers_by_group.items() for worker in workers}
    server.wait_until(lambda: expected <= count_sent_bytes(server, **labels).keys(), 30)
    initial_totals = count_sent_bytes(server, **labels)

    def has_traffic():
        increments = count_sent_bytes(server, **labels) - initial_totals
        return all(increments[key] > 1024 for key in expected)

    yield
    server.wait_until(has_traffic, 30)


def test_tensor_parallel_with_spawned_workers(network, pythia):
    """The only test whose processes start as they do for users, each with its own imports."""
    with VllmServer(network, pythia, "-tp=2", environment=ENABLED, use_exec=True) as server:
        with expect_traffic(server.wait_until_ready(), {"tp:0": [0, 1]}):
            tokens = server.generate_tokens()
        samples = {
            (sample.name, sample.labels.get("le")): sample.value
            for sample in server.get_metrics()
            if {"name": "tp:0", "worker": "1", "device": "cpu"}.items() <= sample.labels.items()
        }
        assert samples["allrail_healthy", None] == 1
        call_count = samples["allrail_collective_latency_seconds_count", None]
        assert call_count == samples["allrail_collective_latency_seconds_bucket", "+Inf"]
        assert call_count == pytest.approx(samples["allrail_collectives_total", None], abs=1)
        psutil.Process(server.pid).terminate()
        assert server.wait_for_exit() == 0
        assert "a group has failed" not in server.read_log()
    assert tokens == VllmServer.get_stock_tokens(pythia, "-tp=2")


def test_a_compiled_model_with_a_draft(network, tiny_llama):
    """With VLLM_CPU_CI_ENV, vLLM traces the model with Dynamo and generates no code."""
    draft = json.dumps({"method": "draft_model", "model": tiny_llama, "num_speculative_tokens": 2})
    flags = "-tp=2", "--no-enforce-eager", f"--speculative-config={draft}"
    environment = ENABLED | {"VLLM_CPU_CI_ENV": "1"}
    with VllmServer(network, tiny_llama, *flags, environment=environment) as server:
        with expect_traffic(server.wait_until_ready(), {"tp:0": [0, 1]}):
            assert server.generate_tokens() == VllmServer.get_stock_tokens(tiny_llama, "-tp=2")
        values = {sample.name: sample.value for sample in server.get_metrics()}
        assert values["vllm:spec_decode_num_accepted_tokens_total"] > 0


@pytest.mark.parametrize(
    ("flags", "workers_by_group"),
    [
        (["-dp=2"], {"dp:0": [0, 1]}),
        (["-dp=2", "-tp=2"], {"ep:0": range(4), "tp:0": range(4)}),  # Sequence-parallel experts.
    ],
    ids=["dp", "dp-tp"],
)
def test_expert_parallel(network, tiny_moe, flags, workers_by_group):
    """On the CPU, stock vLLM lacks the collectives for this, so the reference has one rank."""
    with VllmServer(network, tiny_moe, "-ep", *flags, environment=ENABLED) as server:
        server.wait_until_ready()
        with expect_traffic(server, workers_by_group):
            assert server.generate_tokens() == VllmServer.get_stock_tokens(tiny_moe)
        assert "dispatches and combines the experts' tokens" in server.read_log()


def test_tensor_and_pipeline_parallel_on_a_ring(network, tiny_llama):
    """Each pipeline's two ranks are opposite each other, so no cable connects them."""
    network.add_ring(4)
    flags, environments = ["-tp=2", "-pp=2", "--master-addr=198.19.0.1"], []
    for host in range(4):
        neighbours = f"198.18.{host}.2 198.18.{(host - 1) % 4}.1"
        address = network.run_shell(host, f"{ROUTE_RING} {host} 4 {neighbours}").strip()
        environments.append(ENABLED | {"GLOO_SOCKET_IFNAME": "lo:ring", "VLLM_HOST_IP": address})
    with start_vllm_nodes(network, tiny_llama, *flags, environments=environments) as (server, *_):
        server.wait_until_ready()
        with (
            expect_traffic(server, {"tp:0": range(4)}),
            expect_traffic(server, {"pp:0": [0, 1]}, rail="relay"),
        ):
            assert server.generate_tokens() == VllmServer.get_stock_tokens(tiny_llama, *flags[:2])


@pytest.mark.parametrize(("flag", "group_name"), [("-tp=2", "tp:0"), ("-pp=2", "pp:0")])
def test_two_hosts_survive_a_rail_cut_and_report_a_killed_worker(network, pythia, flag, group_name):
    add_management_network(network.add_rails(2))
    expected = VllmServer.get_stock_tokens(pythia, flag)
    with start_vllm_nodes(network, pythia, flag, environments=[ON_RAILS] * 2) as (server, peer):
        with expect_traffic(server.wait_until_ready(), {group_name: [0]}):
            assert server.generate_tokens() == expected

        (expected_tokens,) = server.generate_tokens(PROMPTS[:1], max_tokens=32)
        tokens = []
        for event in server.stream_completion(PROMPTS[0], max_tokens=32):
            if not tokens:
                network.run_shell(0, "ip link set rail0 down")
            tokens += event["choices"][0]["token_ids"]
        assert tokens == expected_tokens
        with expect_traffic(server, {group_name: [0]}, rail="rail1"):
            assert server.generate_tokens() == expected
        failed_link = {"name": group_name, "rail": "rail0", "state": "down", "worker": "1"}
        server.wait_until(
            lambda: any(
                failed_link.items() <= sample.labels.items() and sample.value == 1
                for sample in server.get_metrics()
            ),
            FAILURE_TIMEOUT,
        )

        assert server.get_status() == 200
        (worker,) = peer.find_processes("VLLM::Worker")
        worker.kill()
        server.wait_until(lambda: server.get_status() != 200, FAILURE_TIMEOUT)
        assert "this worker exits because a group has failed" in server.read_log()


def test_a_killed_worker_fails_a_running_request(network, tiny_llama):
    add_management_network(network.add_rails(2))
    with start_vllm_nodes(network, tiny_llama, "-tp=2", environments=[ON_RAILS] * 2) as servers:
        events = servers[0].wait_until_ready().stream_completion(PROMPTS[0], max_tokens=200)
        (worker,) = servers[1].find_processes("VLLM::Worker")
        assert "choices" in next(events)
        worker.kill()
        assert "error" in list(events)[-1]
        assert "rank 1 died" in servers[0].read_log()


@pytest.mark.parametrize("disabled_rank", [0, 1])
def test_a_host_without_the_variable_is_named(network, tiny_llama, disabled_rank):
    add_management_network(network)
    environments = [{} if rank == disabled_rank else ENABLED for rank in range(2)]
    with start_vllm_nodes(network, tiny_llama, "-tp=2", environments=environments) as servers:
        assert servers[1 - disabled_rank].wait_for_exit() != 0
        assert (
            f"allrail: rank {disabled_rank} started without allrail. Install allrail and set"
            " ALLRAIL_ENABLE=1 on every host"
        ) in servers[1 - disabled_rank].read_log()
        assert "allrail: " not in servers[disabled_rank].read_log()


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        (["-dp=2", "-ep", "--all2all-backend=deepep_low_latency"], {}, "--all2all-backend deepep"),
        (["-tp=2"], {"VLLM_DISTRIBUTED_USE_SPLIT_GROUP": "1"}, "VLLM_DISTRIBUTED_USE_SPLIT_GROUP"),
    ],
)
def test_a_refused_option_stops_the_server(network, tiny_moe, flags, variables, expected):
    with VllmServer(network, tiny_moe, *flags, environment=ENABLED | variables) as server:
        assert server.wait_for_exit() != 0
        assert f"ALLRAIL_ENABLE is set, but {expected}" in server.read_log()
