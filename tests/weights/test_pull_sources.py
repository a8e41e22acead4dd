"""Source discovery, source failures, leases, and job completion."""

import ctypes
import dataclasses
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import allrail
from allrail import AllrailError, ArgumentError, Config, Node, PullError
from allrail.transfer.net.addresses import split_address
from harness import chaos, load, weights
from harness.lab import TWO_RAILS, read_packets_sent
from harness.ranks import spawn_local_ranks
from harness.weights import (
    IDENTITY,
    MIB,
    TOKEN,
    compute_digest,
    extend_grace_period,
    is_all_zero,
    make_model,
    suspend_process,
    wait_until,
)

SLOW_RATE = 4 * MIB  # Bytes per second.
TCP_SETTINGS = {"token": TOKEN, "transport": "tcp"}


@pytest.fixture
def closed_address():
    """An address that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def silent_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def start_job(node, target, sources=None, **options):
    job = node.prepare(IDENTITY, target, sources or [node.address], **options).start()
    wait_until(lambda: job.bytes)
    return job


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_pull_reports_its_bytes_sources_and_rejections(transport, closed_address, silent_address):
    size, progress_calls = 40 * MIB, []
    with (
        spawn_local_ranks(1) as source,
        Node(config=Config(transport=transport, peer_timeout=1000)) as node,
    ):
        (address,) = source.run(weights.start_source, "127.0.0.1:0", size)
        report = node.pull(
            IDENTITY,
            target := make_model(size, 0),
            [closed_address, silent_address, address],
            progress=lambda *arguments: progress_calls.append(arguments),
        )
        (stats,) = source.run(lambda ctx: ctx.publication.stats())
    assert compute_digest(target) == compute_digest(make_model(size))
    assert (report.bytes, report.sources, report.root) == (size, [address], stats["root"])
    assert report.rejected.keys() == {closed_address, silent_address}
    assert report.rejected[closed_address] == "unreachable: Connection refused"
    assert [link["transport"] for link in report.links] == [transport]
    assert (progress_calls[-1], stats["bytes_sent"]) == ((size, size), size)


def test_a_rejected_source_releases_its_lease_and_the_next_is_used(node, monkeypatch):
    extend_grace_period(monkeypatch)
    with Node("127.0.0.1:0") as mismatched_node:
        mismatched_publication = mismatched_node.publish(IDENTITY, make_model(MIB))
        node.publish(IDENTITY, make_model())
        with node.prepare(
            IDENTITY, target := make_model(seed=0), [mismatched_node.address, node.address]
        ) as plan:
            assert (plan.sources, plan.bytes) == ([node.address], 3 * MIB)
            assert "mismatch" in plan.rejected[mismatched_node.address]
            wait_until(lambda: mismatched_publication.stats()["readers"] == 0)
            assert is_all_zero(target)
            job = plan.start()
    assert job.done()
    assert compute_digest(target) == compute_digest(make_model())


def test_sources_with_equal_content_share_the_load(monkeypatch):
    extend_grace_period(monkeypatch)
    with spawn_local_ranks(2) as sources, Node() as node:
        addresses = sources.run(
            lambda ctx: weights.start_source(ctx, size=20 * MIB, max_rate=40 * MIB)
        )
        report = node.pull(IDENTITY, target := make_model(20 * MIB, 0), addresses)
    assert compute_digest(target) == compute_digest(make_model(20 * MIB))
    assert (report.sources, report.rejected) == (addresses, {})
    assert min(report.bytes_by_source.values()) > 4 * MIB


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_remaining_source_finishes_when_one_stops(signal_number, monkeypatch):
    extend_grace_period(monkeypatch)
    with spawn_local_ranks(2) as sources, Node(config=Config(peer_timeout=1000)) as node:
        addresses = sources.run(
            lambda ctx: weights.start_source(
                ctx, size=12 * MIB, max_rate=SLOW_RATE * (1 + 4 * ctx.rank)
            )
        )
        job = start_job(node, target := make_model(12 * MIB, 0), addresses)
        os.kill(sources.processes[0].pid, signal_number)
        report = job.wait()
        (bytes_sent,) = sources.run(lambda ctx: ctx.publication.stats()["bytes_sent"], on=[1])
    assert compute_digest(target) == compute_digest(make_model(12 * MIB))
    assert report.bytes_by_source[addresses[0]] < 4 * MIB
    assert bytes_sent == report.bytes_by_source[addresses[1]]
    assert ("died" in report.rejected.get(addresses[0], "")) == (signal_number == signal.SIGKILL)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_replacement_source_resumes_only_with_the_same_content_hash(seed):
    with spawn_local_ranks(2) as sources, Node() as node:
        addresses = sources.run(
            lambda ctx: weights.start_source(
                ctx, seed=seed if ctx.rank else 1, max_rate=None if ctx.rank else SLOW_RATE // 40
            )
        )
        suspend_process(sources.processes[1].pid)
        job = start_job(node, target := make_model(seed=0), addresses)
        os.kill(sources.processes[1].pid, signal.SIGCONT)
        sources.processes[0].kill()
        if seed == 1:
            assert job.wait().sources == addresses
            assert compute_digest(target) == compute_digest(make_model())
        else:
            with pytest.raises(
                PullError, match=r"different content hash, .* this pull started with"
            ) as raised:
                job.wait()
            assert raised.value.dirty
        (bytes_sent,) = sources.run(lambda ctx: ctx.publication.stats()["bytes_sent"], on=[1])
    assert bytes_sent == (3 * MIB - job.report.bytes_by_source[addresses[0]]) * (seed == 1)


@pytest.mark.parametrize("accelerator", ["cpu", "rocm"])
def test_a_source_that_restarts_after_prepare_is_checked_again(accelerator):
    identity = dataclasses.replace(IDENTITY, quantization="fp8")
    with Node("127.0.0.1:0") as first, Node() as reader:
        first.publish(identity, make_model())
        plan = reader.prepare(identity, target := make_model(seed=0), [first.address])
        first.close()
        with Node(first.address) as second:
            second.publish(
                dataclasses.replace(identity, accelerator=accelerator), make_model(seed=2)
            )
            if accelerator == "cpu":
                plan.start().wait()
                assert compute_digest(target) == compute_digest(make_model(seed=2))
            else:
                with pytest.raises(PullError, match=r"changed after .* accelerator rocm") as raised:
                    plan.start()
                assert not raised.value.dirty
                assert is_all_zero(target)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_flipped_bit_is_detected_before_it_is_written(transport):
    with Node("127.0.0.1:0", config=Config(transport=transport)) as node:
        node.publish(IDENTITY, source := make_model())
        source["layers.0.weight"].view("u1")[1_000_001] ^= 4
        with pytest.raises(PullError, match="byte 2350080 does not match its digest") as raised:
            node.pull(IDENTITY, target := make_model(seed=0), [node.address])
        assert raised.value.dirty
        assert target["layers.0.weight"].view("u4")[250_000] == 0
        node.pull(IDENTITY, target, [node.address], verify=False)
        assert compute_digest(target) == compute_digest(source)


def test_after_cancel_no_byte_changes(node):
    publication = node.publish(IDENTITY, make_model(64 * MIB), max_rate=SLOW_RATE)
    for _ in range(3):
        job = start_job(node, target := make_model(64 * MIB, 0))
        with pytest.raises(TimeoutError):
            job.wait(0)
        job.cancel()
        written = job.bytes
        for each in target.values():
            each[:] = 0
        wait_until(lambda: publication.stats()["readers"] == 0)
        assert is_all_zero(target)
        assert job.done()
        assert 0 < written == job.bytes < job.total
        for _ in range(2):
            with pytest.raises(PullError, match="cancelled") as raised:
                job.wait()
            assert raised.value.dirty


def test_an_exception_from_progress_cancels_the_pull(node):
    publication = node.publish(IDENTITY, make_model(64 * MIB), max_rate=SLOW_RATE)
    with pytest.raises(ZeroDivisionError):
        node.pull(
            IDENTITY, make_model(64 * MIB, 0), [node.address], progress=lambda done, total: 1 / 0
        )
    wait_until(lambda: publication.stats()["readers"] == 0)
    assert publication.stats()["bytes_sent"] < 32 * MIB


def test_the_timeout_applies_to_idle_time_and_not_total_time(node):
    with node.publish(IDENTITY, make_model(8 * MIB), max_rate=2 * SLOW_RATE):
        assert (
            node.pull(IDENTITY, make_model(8 * MIB, 0), [node.address], timeout=0.5).seconds > 0.9
        )
    node.publish(IDENTITY, make_model(), max_rate=1000)
    with pytest.raises(PullError, match=r"sent nothing for 0\.2 s"):
        node.pull(IDENTITY, make_model(seed=0), [node.address], timeout=0.2)


def test_update_drains_a_reader_and_then_serves_the_new_revision(node):
    publication = node.publish(IDENTITY, source := make_model(), max_rate=2 * SLOW_RATE)
    job = start_job(node, target := make_model(seed=0))
    idle = node.prepare(IDENTITY, make_model(seed=0), [node.address])
    with publication.update(revision="a07e55", drain=1000):
        source.update(make_model(seed=2))
        with pytest.raises(PullError, match="being updated"):
            node.pull(IDENTITY, make_model(seed=0), [node.address])
    job.wait()
    assert compute_digest(target) == compute_digest(make_model())
    with pytest.raises(PullError, match="revision='a07e55', not '9f2c41'"):
        idle.start()
    node.pull(publication.identity, target, [node.address])
    assert compute_digest(target) == compute_digest(make_model(seed=2))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_revoked_pull_is_dirty_and_has_no_byte_of_the_next_version(transport):
    with Node("127.0.0.1:0", config=Config(transport=transport)) as node:
        publication = node.publish(IDENTITY, source := make_model(32 * MIB), max_rate=SLOW_RATE)
        job = start_job(node, target := make_model(32 * MIB, 0), verify=False)
        with publication.update(drain=0):
            for each in source.values():
                each[:] = 123
        with pytest.raises(
            PullError, match="lease was revoked: the publication is being updated"
        ) as raised:
            job.wait()
    assert raised.value.dirty
    assert not any((each == 123).any() for each in target.values())


def test_an_update_that_raises_closes_the_publication(node):
    publication = node.publish(IDENTITY, make_model())
    with pytest.raises(KeyError), publication.update():
        raise KeyError
    assert node.stats()["publications"] == []
    with pytest.raises(AllrailError, match="has been closed"), publication.update():
        pass


def test_a_reader_that_pauses_past_its_lease_fails():
    with (
        spawn_local_ranks(1) as reader,
        Node("127.0.0.1:0", config=Config(peer_timeout=0.5)) as node,
    ):
        publication = node.publish(IDENTITY, source := make_model(32 * MIB), max_rate=SLOW_RATE)
        reader.run(weights.start_pull, [node.address], 32 * MIB)
        os.kill(reader.processes[0].pid, signal.SIGSTOP)
        wait_until(lambda: publication.stats()["readers"] == 0)
        source["embed"][:] = 123
        os.kill(reader.processes[0].pid, signal.SIGCONT)
        (error,) = reader.try_run(weights.finish_pull)
        assert isinstance(error, PullError)
        assert error.dirty
        assert reader.run(lambda ctx: (ctx.model["embed"] == 123).any()) == [False]


def test_a_hundred_killed_readers_leak_no_resources_at_the_source():
    def fork_and_kill_readers(ctx, address, count):
        for index in range(count):
            if (pid := os.fork()) == 0:
                transport = ["shm", "tcp"][index % 2]
                if index % 4 == 3:  # During the handshake.
                    threading.Timer(index / 10_000, os.kill, [os.getpid(), signal.SIGKILL]).start()
                weights.start_pull(ctx, [address], 8 * MIB, {"transport": transport})
                os.kill(os.getpid(), signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == signal.SIGKILL

    def measure_when_idle(ctx):
        wait_until(lambda: threading.active_count() == 2 and load.count_resources()[1] == 2)
        return load.count_resources(), int(Path("/proc/self/statm").read_text().split()[1]) >> 8

    with spawn_local_ranks(2) as ranks:
        (address,) = ranks.run(weights.start_source, "127.0.0.1:0", 8 * MIB, 1, 64 * MIB, on=[0])
        ranks.run(fork_and_kill_readers, address, 60, on=[1])  # Fills the allocator's arenas.
        ((before, mib_before),) = ranks.run(measure_when_idle, on=[0])
        ranks.run(fork_and_kill_readers, address, 100, on=[1])
        ((after, mib_after),) = ranks.run(measure_when_idle, on=[0])
        ranks.run(weights.start_pull, [address], 8 * MIB, on=[1])
        ranks.run(weights.finish_pull, 8 * MIB, on=[1])
    assert after == before
    assert mib_after - mib_before < 8


def test_peak_memory_is_one_model_across_every_failure_and_a_fallback(closed_address):
    size = 512 * MIB

    def load_model(ctx, addresses, source_pids):
        def get_peak_rss():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

        def kill_sources(bytes_done, total):
            while bytes_done and source_pids:
                os.kill(source_pids.pop(), signal.SIGKILL)

        def load_from_disk(into):
            for each in into.values():
                each[:] = 5

        before, target = get_peak_rss(), make_model(size, 0)
        with Node() as node:
            with pytest.raises(PullError) as raised:
                node.pull(IDENTITY, target, [closed_address])
            report = node.pull(
                IDENTITY, target, [closed_address, *addresses], load_from_disk, kill_sources
            )
        assert raised.value.rejected
        assert all(each.min() == 5 for each in target.values())
        return report, get_peak_rss() - before

    with spawn_local_ranks(3) as ranks:
        addresses = ranks.run(weights.start_source, "127.0.0.1:0", size, 1, 100 * MIB, on=[1, 2])
        ((report, growth),) = ranks.run(
            load_model, addresses, [each.pid for each in ranks.processes[1:]], on=[0]
        )
    assert report.fell_back
    assert 0 < report.bytes < size
    assert report.rejected.keys() == {closed_address, *addresses}
    assert size <= growth <= size + 128 * MIB


def test_a_fallback_that_fails_is_dirty(node, closed_address):
    with pytest.raises(PullError, match="fallback failed too: ZeroDivisionError") as raised:
        node.pull(IDENTITY, make_model(seed=0), [closed_address], fallback=lambda: 1 / 0)
    assert (raised.value.dirty, list(raised.value.rejected)) == (True, [closed_address])
    with pytest.raises(ArgumentError, match="fallback must be"):
        node.pull(IDENTITY, make_model(seed=0), [closed_address], fallback="/models/x")


def test_close_frees_all_resources_and_is_a_no_op_in_a_forked_child():
    def check_resources(ctx):
        before = load.count_resources()
        with Node("127.0.0.1:0") as node:
            node.publish(IDENTITY, make_model(), max_rate=2 * SLOW_RATE)
            job = start_job(node, make_model(seed=0))
            if (pid := os.fork()) == 0:
                node.close()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
            job.wait()
            node.prepare(IDENTITY, make_model(seed=0), [node.address])
            job = start_job(node, make_model(seed=0))
            client = socket.create_connection(split_address(node.address))
        client.close()
        assert job.done()
        wait_until(lambda: load.count_resources() == before)

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_resources)


def test_a_program_exits_cleanly_during_a_pull():
    script = """
import allrail
from harness.weights import *
node = allrail.Node("127.0.0.1:0")
node.publish(IDENTITY, make_model(), max_rate=1000)
job = node.prepare(IDENTITY, make_model(seed=0), node.address).start()
wait_until(lambda: job.bytes)
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("form", ["{}", " '{}' ", "tcp://{}/", "{0}, {0};", '"{}"\r\n'])
def test_source_addresses_tolerate_quotes_spaces_and_separators(node, form):
    node.publish(IDENTITY, make_model())
    assert node.pull(IDENTITY, make_model(seed=0), form.format(node.address)).bytes == 3 * MIB


def test_split_address_parses_every_format():
    forms = ["spark-1", "[fd00::1]:9", "fd00::1", ":9", "10.0.0.1:9"]
    assert [split_address(form) for form in forms] == [
        ("spark-1", 7400),
        ("fd00::1", 9),
        ("fd00::1", 7400),
        ("", 9),
        ("10.0.0.1", 9),
    ]


@pytest.mark.parametrize(
    "sources", [["a:b"], ["a:70000"], "7400", [7400], None, [f"a:{n}" for n in range(300)]]
)
def test_invalid_sources_raise_argument_error(node, sources, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [])  # No address resolves.
    with pytest.raises(ArgumentError, match="source"):
        node.pull(IDENTITY, make_model(seed=0), sources)


def test_sources_are_discovered_through_a_torch_store(node, monkeypatch):
    extend_grace_period(monkeypatch)
    import torch.distributed

    store = torch.distributed.HashStore()
    with pytest.raises(PullError, match="there is no source for org/model"):
        node.pull(IDENTITY, make_model(seed=0), store)
    with Node("127.0.0.1:0") as other:
        other.publish(IDENTITY, make_model(), directory=store)
        node.publish(allrail.Identity("org/draft"), make_model(), directory=store)
        with (
            node.publish(IDENTITY, make_model(), directory=store),
            node.prepare(IDENTITY, make_model(seed=0), store) as plan,
        ):
            assert set(plan.sources) == {node.address, other.address}
        report = node.pull(IDENTITY, make_model(seed=0), store)
    assert (report.sources, report.rejected) == ([other.address], {})


def test_a_dns_name_resolves_to_one_source_per_node(network, tmp_path):
    """Two hosts with two addresses each, and one address that drops all packets."""
    addresses = [f"198.18.{rail}.{host}" for rail in (0, 1) for host in (2, 3)] + ["198.18.0.99"]
    (tmp_path / "hosts").write_text("".join(f"{address} replicas\n" for address in addresses))

    def run_pull(ctx):
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # A mount namespace.
        ctx.run_shell(f"mount --make-rprivate /; mount --bind {tmp_path}/hosts /etc/hosts")
        weights.start_pull(ctx, ["replicas"], 16 * MIB, TCP_SETTINGS)
        return weights.finish_pull(ctx, 16 * MIB)

    ranks = network.add_rails(2, host_count=3).spawn_ranks(range(3))
    served = ranks.run(
        weights.start_source, ":7400", 16 * MIB, 1, 40 * MIB, TCP_SETTINGS, on=[1, 2]
    )
    assert served == ["198.18.0.2:7400", "198.18.0.3:7400"]
    (report,) = ranks.run(run_pull, on=[0])
    assert sorted(source[-6:] for source in report.sources) == ["2:7400", "3:7400"]
    assert list(report.rejected) == ["198.18.0.99:7400"]


def test_a_pull_survives_the_loss_of_the_handshake_rail(network):
    size, ranks = 48 * MIB, network.add_rails(2).spawn_ranks()
    ranks.run(weights.start_source, ":7400", size, 1, 32 * MIB, TCP_SETTINGS, on=[1])
    ranks.run(weights.start_pull, ["198.18.0.2"], size, TCP_SETTINGS, on=[0])
    restore_rail = chaos.inject_fault(network, "silent loss", 0, 0)
    (report,) = ranks.run(weights.finish_pull, size, on=[0])
    assert restore_rail()
    states = {link["rail"]: link["state"] for link in report.links if link["failovers"]}
    assert (states.keys(), report.rejected) == ({"rail0"}, {})


def test_on_verbs_both_rails_carry_a_pull_and_one_may_fail(lab):
    size, settings = 12 * MIB, {"token": TOKEN, "transport": "verbs", "peer_timeout": 30}

    def start_pull_and_drop_packets(ctx):
        """Starts tc first, because starting a program under QEMU can take longer than the pull."""
        with subprocess.Popen(["tc", "-batch", "-"], stdin=subprocess.PIPE) as tc:
            weights.start_pull(ctx, ["198.18.9.2"], size, settings)
            tc.communicate(b"qdisc add dev eth0 root netem loss 100%\n")
        assert tc.returncode == 0

    with lab.spawn_ranks() as ranks:
        ranks.run(weights.start_source, "198.18.9.2:7400", size, 1, 3 * MIB, settings, on=[1])
        ranks.run(start_pull_and_drop_packets, on=[0])
        (report,) = ranks.run(weights.finish_pull, size, on=[0])
        assert {link["rail"] for link in report.links if link["failovers"]} == {"rxe0"}
        ranks.run(lambda ctx: ctx.run_shell("tc qdisc del dev eth0 root"), on=[0])

        def flip_and_revoke(ctx):
            with ctx.publication.update():
                ctx.model.update(make_model(size, 2))
            ctx.model["norm"].view("u1")[0] ^= 1

        ranks.run(flip_and_revoke, on=[1])
        (before,) = ranks.run(read_packets_sent, on=[1])
        ranks.run(weights.start_pull, ["198.18.9.2"], size, settings, on=[0])
        (error,) = ranks.try_run(weights.finish_pull, on=[0])
        assert "does not match its digest" in str(error)
        (after,) = ranks.run(read_packets_sent, on=[1])
        assert min(after[device] - before[device] for device in before) > 100
        ranks.run(lambda ctx: ctx.node.close())
        assert "pid" not in str(
            ranks.run(lambda ctx: ctx.run_shell("rdma resource show qp; rdma resource show mr"))
        )


def test_on_verbs_a_reachable_source_with_failed_rails_is_skipped(lab):
    def run_pull(ctx):
        with Node("127.0.0.1:0", config=Config(token=TOKEN, peer_timeout=30)) as node:
            node.publish(IDENTITY, make_model())
            with pytest.raises(PullError, match="Nothing was written"):
                node.pull(IDENTITY, target := make_model(seed=0), ["198.18.9.2"])
            assert is_all_zero(target)
            report = node.pull(IDENTITY, target, ["198.18.9.2", node.address])
            assert (compute_digest(target), report.sources) == (
                compute_digest(make_model()),
                [node.address],
            )
            return report.rejected["198.18.9.2"]

    drop_packets_script = (
        "[ $node = 0 ] || for port in eth0 eth1; do tc qdisc add dev $port root netem loss 100%;"
        " done"
    )
    with lab.spawn_ranks(TWO_RAILS + drop_packets_script) as ranks:
        ranks.run(
            weights.start_source, "198.18.9.2:7400", 3 * MIB, 1, None, {"token": TOKEN}, on=[1]
        )
        (reason,) = ranks.run(run_pull, on=[0])
        assert "the source failed the probe" in reason
        assert "0 verbs rails verified" in reason
        ranks.run(lambda ctx: ctx.node.close(), on=[1])
