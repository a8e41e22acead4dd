"""Block reads from live KV caches."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import allrail
from allrail import ArgumentError, Blocks, PullError, Released
from harness import cuda, load
from harness.ranks import spawn_local_ranks
from harness.weights import TOKEN, wait_until

KV = allrail.Identity("org/model", kind="kv")
OWN_ADDRESS = object()  # A test replaces it with the address of its node.


def make_cache(blocks, word_count=1024):
    """Two layers, each with its keys before its values, so a block is four segments. Use dim=1."""
    return {name: np.zeros((2, blocks, word_count), np.uint32) for name in ("layer0", "layer1")}


def make_content(cache, tag, count):
    word_count = cache["layer0"].shape[2]
    return np.arange(4 * count * word_count, dtype=np.uint32).reshape(2, 2, count, word_count) + (
        tag << 20
    )


def fill_blocks(cache, blocks, tag):
    for layer, values in zip(cache.values(), make_content(cache, tag, len(blocks)), strict=True):
        layer[:, blocks] = values


def read_blocks(cache, blocks):
    return np.stack([layer[:, blocks] for layer in cache.values()])


def has_content(cache, blocks, tag):
    return np.array_equal(read_blocks(cache, blocks), make_content(cache, tag, len(blocks)))


class CacheSource:
    def __init__(self, blocks=300, listen="127.0.0.1:0", config=None, **options):
        self.node, self.cache = allrail.Node(listen, config=config), make_cache(blocks)
        self.address = self.node.address
        self.block_source = self.node.publish_blocks(KV, self.cache, dim=1, **options)

    def offer(self, request, blocks, tag, **options):
        fill_blocks(self.cache, blocks, tag)
        self.block_source.offer(request, blocks, **options)


@pytest.fixture
def make_source():
    created = []
    yield lambda **options: (created.append(CacheSource(**options)), created[-1])[1]
    for source in created:
        source.node.close()


@pytest.fixture
def cache():
    return make_cache(200)


@pytest.fixture(params=["shm", "tcp"])
def reader(cache, request):
    with allrail.Node(config=allrail.Config(transport=request.param)) as node:
        yield node.block_reader(KV, cache, dim=1)


def wait_for_result(reader):
    (fetched,) = reader.poll(30)
    assert reader.poll() == []
    return fetched


def test_a_request_is_fetched_from_several_sources_and_released(make_source, reader, cache):
    first_source, second_source = make_source(), make_source(blocks=77)
    local_blocks = np.random.default_rng(1).permutation(200)
    first_source.offer("r", list(range(299, 0, -3)), 1)
    second_source.offer("remote name", [70, 3, 5], 2)
    reader.fetch(
        "r",
        [
            Blocks(first_source.address, local_blocks[:100]),
            Blocks(second_source.address, local_blocks[100:103], "remote name"),
        ],
    )
    assert wait_for_result(reader) == allrail.Fetched("r", [], {})
    assert has_content(cache, local_blocks[:100], 1)
    assert has_content(cache, local_blocks[100:103], 2)
    assert not read_blocks(cache, local_blocks[103:]).any()
    wait_until(lambda: first_source.block_source.poll() == [Released("r", False)])
    wait_until(lambda: second_source.block_source.poll() == [Released("remote name", False)])


def test_partial_and_empty_fetches_each_count_as_one_reader(make_source, reader, cache):
    source = make_source()
    source.offer("r", [9, 8, 7, 6], 1, readers=2)
    reader.fetch("r", Blocks(source.address, [0, 1], first=2))
    assert wait_for_result(reader).ok
    assert np.array_equal(read_blocks(cache, [0, 1]), read_blocks(source.cache, [7, 6]))
    assert source.block_source.poll() == []
    reader.fetch("r", Blocks(source.address, []))
    assert wait_for_result(reader).ok
    wait_until(lambda: source.block_source.poll() == [Released("r", False)])


@pytest.mark.parametrize(("count", "first"), [(3, None), (5, None), (3, 2)])
def test_a_wrong_number_of_blocks_writes_nothing(make_source, reader, cache, count, first):
    source = make_source()
    source.offer("r", [1, 2, 3, 4], 1)
    reader.fetch("r", Blocks(source.address, range(count), first=first))
    assert "the offer has 4 blocks" in wait_for_result(reader).errors[source.address]
    assert not read_blocks(cache, slice(None)).any()


def test_a_failed_part_is_reported_only_when_the_other_has_finished(make_source, reader, cache):
    slow, empty = make_source(max_rate=4e6), make_source()
    slow.offer("r", range(100), 1)
    reader.fetch("r", [Blocks(slow.address, range(100)), Blocks(empty.address, [150, 160])])
    fetched = wait_for_result(reader)
    assert has_content(cache, range(100), 1)
    assert (fetched.invalid_blocks, list(fetched.errors)) == ([150, 160], [empty.address])


def test_a_read_past_its_lease_fails_and_never_gets_the_next_requests_bytes(
    make_source, reader, cache
):
    source = make_source(max_rate=1e6)
    source.offer("r", range(190), 1, lease=0.6)
    reader.fetch("r", Blocks(source.address, range(190)))
    wait_until(lambda: source.block_source.poll() == [Released("r", True)])
    source.offer("r", range(190), 2)  # Even under the same name.
    assert "lease ended during the read" in wait_for_result(reader).errors[source.address]
    assert set(np.unique(read_blocks(cache, slice(None)) >> 20)) == {0, 1}


def test_after_cancel_no_byte_changes(make_source, reader, cache):
    source = make_source(max_rate=2e6)
    source.offer("r", range(190), 1)
    source.offer("next", [250], 2)
    reader.fetch("r", Blocks(source.address, range(190)))
    wait_until(lambda: read_blocks(cache, [0]).any())
    reader.cancel("r")
    before = read_blocks(cache, range(190))
    assert wait_for_result(reader).invalid_blocks == list(range(190))
    reader.fetch("next", Blocks(source.address, [199]))
    assert wait_for_result(reader).ok  # So all earlier responses have arrived.
    assert np.array_equal(before, read_blocks(cache, range(190)))


def test_fetch_retries_until_a_late_offer_exists(make_source, reader, cache):
    source = make_source()
    reader.fetch("r", Blocks(source.address, [1]), patience=30)
    assert reader.poll(0.1) == []
    source.offer("r", [2], 1)
    assert wait_for_result(reader).ok
    assert has_content(cache, [1], 1)


def test_an_incompatible_cache_is_rejected(node, reader, cache):
    def get_rejection_reason(identity, tensors):
        with node.publish_blocks(identity, tensors, dim=1) as source:
            source.offer("r", [0])
            reader.fetch("r", Blocks(node.address, [0]))
            return wait_for_result(reader).errors[node.address]

    assert "laid out for accelerator cuda" in get_rejection_reason(
        replace(KV, accelerator="cuda"), cache
    )
    assert "has shape (2, 512)" in get_rejection_reason(KV, make_cache(9, 512))
    assert "strides" in get_rejection_reason(
        KV, {k: np.asfortranarray(v) for k, v in cache.items()}
    )
    with node.publish(KV, cache):
        reader.fetch("r", Blocks(node.address, [0]))
        assert "not a live cache" in wait_for_result(reader).errors[node.address]
    with node.publish_blocks(KV, cache, dim=1), pytest.raises(PullError, match="is a live cache"):
        node.pull(KV, make_cache(200), [node.address])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (Blocks(OWN_ADDRESS, [200]), "no block 200"),
        (Blocks(OWN_ADDRESS, [-1]), "no block -1"),
        (Blocks(OWN_ADDRESS, [0.5]), "list of integers"),
        (Blocks(OWN_ADDRESS, [1, 1]), "block 1 would be filled by two"),
        (Blocks(OWN_ADDRESS, [7]), "block 7 would be filled by two"),
        (Blocks(OWN_ADDRESS, [1], first=-1), "first=-1"),
        (Blocks("", [1]), "source is empty"),
        ([(OWN_ADDRESS, [1])], "expected allrail.Blocks"),
    ],
)
def test_invalid_requests_raise_argument_error(node, cache, parts, message):
    if isinstance(parts, Blocks) and parts.source is OWN_ADDRESS:
        parts = replace(parts, source=node.address)
    reader = node.block_reader(KV, cache, dim=1)
    reader.fetch("busy", Blocks(node.address, [7]))
    with pytest.raises(ArgumentError, match=message):
        reader.fetch("r", parts)
    with pytest.raises(ArgumentError, match="has not been polled"):
        reader.fetch("busy", [])
    assert [each.request for each in reader.poll(30)] == ["busy"]


def test_close_reports_every_request_and_frees_all_resources():
    def check_fetch(ctx):
        for iteration in range(2):
            before = load.count_resources()
            source = CacheSource(max_rate=1e6)
            source.offer("r", range(100), 1)
            source.offer("unread", [200], 1)
            with allrail.Node() as node:
                reader = node.block_reader(KV, cache := make_cache(100), dim=1)
                reader.fetch("r", Blocks(source.address, range(100)))
                wait_until(lambda: read_blocks(cache, [0]).any())
            source.node.close()
            assert wait_for_result(reader).errors == {source.address: "the request was cancelled"}
            assert sorted(each.request for each in source.block_source.poll()) == ["r", "unread"]
            assert source.block_source.poll() == []
            if iteration:
                wait_until(lambda: load.count_resources() == before)  # noqa: B023

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_fetch)


@pytest.mark.parametrize("gpu", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_blocks_are_fetched_between_gpu_caches(gpu):
    def check_fetch(ctx):
        cuda.select_runtime(gpu)
        values = np.arange(60 * 5000, dtype=np.int32).reshape(60, 5000)
        source_tensor, target_tensor = cuda.Tensor(values), cuda.Tensor(np.zeros_like(values))
        with allrail.Node("127.0.0.1:0") as node:
            node.publish_blocks(KV, {"kv": source_tensor}).offer("r", range(59, -1, -1))
            reader = node.block_reader(KV, {"kv": target_tensor})
            reader.fetch("r", Blocks(node.address, range(60)))
            assert wait_for_result(reader).ok
        target_tensor.get()
        assert np.array_equal(target_tensor.array, values[::-1])

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_fetch)


def test_blocks_are_fetched_over_verbs(lab):
    def check_fetch(ctx):
        config = allrail.Config(transport="verbs", token=TOKEN, min_rails=2)
        if ctx.rank:
            source = CacheSource(listen="198.18.9.2:0", config=config)
            source.offer("r", range(0, 200, 2), 1)
        address = ctx.exchange(ctx.rank and source.address)[1]
        if ctx.rank:
            wait_until(lambda: source.block_source.poll() == [Released("r", False)], 60)
            return source.node.close()
        with allrail.Node(config=config) as node:
            reader = node.block_reader(KV, cache := make_cache(100), dim=1)
            reader.fetch("r", Blocks(address, range(100)))
            assert wait_for_result(reader).ok
        return has_content(cache, range(100), 1)

    with lab.spawn_ranks() as ranks:
        assert ranks.run(check_fetch)[0]


def test_a_request_survives_a_lost_rail(network):
    def start_fetch(ctx):
        config = allrail.Config(transport="tcp", token=TOKEN)
        if ctx.rank:
            ctx.source = CacheSource(blocks=4000, listen="198.18.1.2:0", config=config)
            ctx.source.offer("r", range(4000), 1)
        address = ctx.exchange(ctx.rank and ctx.source.address)[1]
        if ctx.rank == 0:
            ctx.node, ctx.cache = allrail.Node(config=config), make_cache(4000)
            ctx.reader = ctx.node.block_reader(KV, ctx.cache, dim=1)
            ctx.reader.fetch("r", Blocks(address, range(4000)))
            wait_until(lambda: ctx.cache["layer0"][0, 0, 0])

    def finish_fetch(ctx):
        return wait_for_result(ctx.reader).ok and has_content(ctx.cache, range(4000), 1)

    ranks = network.add_rails(2).spawn_ranks()
    for rail in ("rail0", "rail1"):
        network.limit_rate(rail, 200)
    ranks.run(start_fetch)
    network.drop_packets(1, "rail0")
    assert ranks.run(finish_fetch, on=[0]) == [True]
    assert "lost the rail" in str(ranks.get_logs())


def test_only_the_requests_of_killed_sources_fail(reader, cache):
    def serve_blocks(ctx):
        ctx.source = CacheSource(blocks=10)
        for iteration in range(60):
            ctx.source.offer(f"{ctx.rank}/{iteration}", range(10), ctx.rank + 1, lease=120)
        return ctx.source.address

    with spawn_local_ranks(10) as ranks:
        addresses, killed, failed, reported = ranks.run(serve_blocks), set(), [], []
        for iteration in range(60):
            for rank, address in enumerate(addresses):
                fill_blocks(cache, range(10 * rank, 10 * rank + 10), 0)
                reader.fetch(
                    f"{rank}/{iteration}", Blocks(address, range(10 * rank, 10 * rank + 10))
                )
            if iteration in (10, 20, 30):
                killed.add(iteration // 10)
                os.kill(ranks.processes[iteration // 10].pid, signal.SIGKILL)
            while len(reported) < 10 * (iteration + 1):
                for fetched in reader.poll(30):
                    reported.append(fetched.request)
                    rank = int(fetched.request.split("/")[0])
                    blocks = list(range(10 * rank, 10 * rank + 10))
                    assert has_content(cache, blocks, rank + 1) if fetched.ok else rank in killed
                    assert fetched.invalid_blocks == ([] if fetched.ok else blocks)
                    failed += [rank] * (not fetched.ok)
    assert len(set(reported)) == 600
    assert set(failed) == {1, 2, 3}


class ClusterMachine(RuleBasedStateMachine):
    """Sources reuse blocks immediately after release, and every byte that is fetched is checked."""

    BLOCKS_PER_PART = 24  # A part takes two chunks.

    def __init__(self):
        super().__init__()
        self.sources = [CacheSource(max_rate=rate) for rate in (None, 30e6, 100e6)]
        self.cache = make_cache(600)
        self.node = allrail.Node()
        self.reader = self.node.block_reader(KV, self.cache, dim=1)
        self.free_block_sets = np.arange(600).reshape(self.BLOCKS_PER_PART, -1).T.tolist()
        self.source_block_sets = [
            np.arange(288).reshape(self.BLOCKS_PER_PART, -1).T.tolist() for _ in range(3)
        ]
        self.offered = [{} for _ in range(3)]
        self.running, self.tag_count, self.snapshots = {}, 0, {}

    @precondition(lambda self: len(self.free_block_sets) >= 3 and all(self.source_block_sets))
    @rule(
        outcomes=st.lists(st.sampled_from(["ok", "ok", "short", "missing"]), min_size=1, max_size=3)
    )
    def fetch(self, outcomes):
        name, parts = f"r{self.tag_count}", []
        for index, outcome in enumerate(outcomes, self.tag_count):
            self.tag_count, source = self.tag_count + 1, self.sources[index % 3]
            if outcome != "missing":
                block_set = self.offered[index % 3][name] = self.source_block_sets[index % 3].pop()
                source.offer(
                    name, block_set, self.tag_count, lease=0.008 if outcome == "short" else 100
                )
            parts.append(
                {"source": index % 3, "blocks": self.free_block_sets.pop(), "tag": self.tag_count}
            )
            parts[-1]["expected_valid"] = {"ok": True, "missing": False}.get(outcome)
            self.snapshots.pop(tuple(parts[-1]["blocks"]), None)
            for layer in self.cache.values():
                layer[:, parts[-1]["blocks"]] = 0
        self.running[name] = parts
        self.reader.fetch(
            name, [Blocks(self.sources[part["source"]].address, part["blocks"]) for part in parts]
        )

    @precondition(lambda self: self.running)
    @rule(choice=st.integers(0, 9))
    def cancel(self, choice):
        name = list(self.running)[choice % len(self.running)]
        self.reader.cancel(name)
        for part in self.running[name]:
            part["expected_valid"] = part["expected_valid"] and None
            self.snapshots[tuple(part["blocks"])] = read_blocks(self.cache, part["blocks"])

    @rule(index=st.integers(0, 2))
    def reuse_blocks(self, index):
        for released in self.sources[index].block_source.poll():
            self.overwrite_blocks(index, released.request)

    @rule(index=st.integers(0, 2), close=st.booleans())
    def withdraw(self, index, close):
        source = self.sources[index]
        if close:
            source.block_source.close()
            # Otherwise a new request could use the connection to the closed publication.
            wait_until(lambda: (source.address, None) not in self.reader._pool._entries)
            source.block_source = source.node.publish_blocks(KV, source.cache, dim=1)
        for name in list(self.offered[index])[: None if close else 1]:
            source.block_source.withdraw(name)
            self.overwrite_blocks(index, name)
            for part in (part for part in self.running.get(name, ()) if part["source"] == index):
                part["expected_valid"] = part["expected_valid"] and None

    def overwrite_blocks(self, index, name):
        self.source_block_sets[index].append(block_set := self.offered[index].pop(name))
        fill_blocks(self.sources[index].cache, block_set, 4000)

    @rule(timeout=st.sampled_from([0, 0.003, 0.02]))
    def poll(self, timeout):
        for fetched in self.reader.poll(timeout):
            for part in self.running.pop(fetched.request):
                block_set, actual = part["blocks"], read_blocks(self.cache, part["blocks"])
                is_valid = block_set[0] not in fetched.invalid_blocks
                assert part["expected_valid"] in (None, is_valid), fetched
                assert is_valid == (self.sources[part["source"]].address not in fetched.errors)
                expected = make_content(self.cache, part["tag"], len(block_set))
                assert ((actual == expected) | (not is_valid) & (actual == 0)).all()
                self.snapshots.setdefault(tuple(block_set), actual)
                self.free_block_sets.insert(0, block_set)

    @invariant()
    def nothing_is_written_after_a_report_or_a_cancel(self):
        for block_set, snapshot in self.snapshots.items():
            assert np.array_equal(read_blocks(self.cache, list(block_set)), snapshot)

    def teardown(self):
        try:
            wait_until(lambda: self.poll(0.02) or not self.running)
            assert self.reader.poll() == []
            self.nothing_is_written_after_a_report_or_a_cancel()
        finally:
            for node in (self.node, *(source.node for source in self.sources)):
                node.close()


TestCluster = ClusterMachine.TestCase
TestCluster.settings = settings(max_examples=12, stateful_step_count=30)
