"""Fetches between caches that are sharded differently, against slices of the unsharded cache."""

import itertools
from contextlib import ExitStack, closing

import numpy as np
import pytest

import allrail
from allrail import ArgumentError, Released
from allrail.engines.kv import KvReader, KvSource, SectionBlocks
from allrail.transfer.blocks.heads import HeadShard, list_overlapping_ranks, map_heads
from allrail.transfer.blocks.shards import ShardedCache
from allrail.transfer.manifest.schema import SliceRequest
from harness import cuda
from harness.ranks import spawn_local_ranks
from harness.weights import wait_until

BLOCK_COUNT = 12
# By section, the number of heads of each tensor. Ranks hold copies of "grouped" and "latent".
HEAD_COUNTS = [{"full": 12, "grouped": 2}, {"latent": 1, "state": 24}]
SOURCE_BLOCKS, TARGET_BLOCKS = [[7, 2, 9], [2]], [[1, 5], [5]]


def list_heads(head_count, rank, size):
    return range(rank * head_count // size, -(-(rank + 1) * head_count // size))


def make_identity(rank=0, size=1):
    return allrail.Identity("org/model", rank=rank, size=size, kind="kv")


def make_shard(rank, size, *, names=None, is_token_major=False, token_count=4):
    """Return one rank's heads of a cache in which all elements differ."""
    sections = [{} for _ in HEAD_COUNTS]
    for section, head_counts in zip(sections, HEAD_COUNTS, strict=True):
        for name, head_count in head_counts.items():
            shape = (BLOCK_COUNT, head_count, token_count, 600)
            whole = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) + (head_count << 20)
            shard = whole[:, list_heads(head_count, rank, size)].swapaxes(1, 1 + is_token_major)
            if names is None or name in names:
                section[name] = np.ascontiguousarray(shard).swapaxes(1, 1 + is_token_major)
    return sections


@pytest.fixture
def stack():
    with ExitStack() as exit_stack:
        yield exit_stack


def start_sources(stack, size, stages=(None,), **options):
    sources = []
    for names, rank in itertools.product(stages, range(size)):
        source = KvSource(make_identity(rank, size), make_shard(rank, size, names=names, **options))
        stack.callback(source.close)
        source.blocks.offer("offer", SOURCE_BLOCKS)
        sources.append(source)
    return sources


def fetch_shard(stack, sources, rank, size, stage_count=1, **options):
    """Return the error, after checking the whole cache if there is none."""
    cache, expected = make_shard(rank, size, **options), make_shard(rank, size, **options)
    reader = stack.enter_context(closing(KvReader(make_identity(rank, size), cache)))
    workers = reader.select_sources(source.worker for source in sources)
    sections = [SectionBlocks(0, TARGET_BLOCKS[0], 1), SectionBlocks(1, TARGET_BLOCKS[1])]
    reader.start_fetch("request", "offer", workers, sections, stage_count=stage_count)
    (fetched,) = reader.blocks.poll(60)
    if error := fetched.errors or reader.find_coverage_error(workers):
        return str(error)
    for index, blocks in enumerate(TARGET_BLOCKS):
        for name, tensor in expected[index].items():
            tensor[blocks] = tensor[SOURCE_BLOCKS[index][-len(blocks) :]]
            assert np.array_equal(cache[index][name], tensor), name
    return ""


def wait_for_releases(sources):
    for source in sources:
        wait_until(lambda source=source: source.blocks.poll() == [Released("offer", False)])


@pytest.mark.parametrize(("source_size", "size"), [(2, 2), (2, 1), (1, 2), (4, 1), (1, 4), (4, 6)])
@pytest.mark.parametrize("is_token_major", [False, True])
def test_every_rank_gets_its_heads_and_the_last_one_ends_the_offers(
    stack, source_size, size, is_token_major
):
    sources = start_sources(stack, source_size, is_token_major=is_token_major)
    for rank in range(size):
        assert fetch_shard(stack, sources, rank, size, is_token_major=rank % 2) == ""
    wait_for_releases(sources)


def test_stages_are_matched_by_tensor_name(stack):
    sources = start_sources(stack, 2, [{"full"}, {"grouped", "latent"}, {"state"}])
    for names in ({"full", "grouped"}, {"latent", "state"}):
        assert fetch_shard(stack, sources, 0, 1, stage_count=2, names=names) == ""
    wait_for_releases(sources)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"full", "grouped", "latent"}], "0 of the 24 heads of 'state'"),
        ([None, {"full"}], "24 of the 12 heads of 'full'"),
    ],
)
def test_a_missing_or_duplicated_layer_is_an_error(stack, stages, message):
    assert message in fetch_shard(stack, start_sources(stack, 1, stages), 0, 1)


def test_another_block_size_is_rejected(stack):
    error = fetch_shard(stack, start_sources(stack, 2, token_count=8), 0, 1)
    assert "has shape (6, 8, 600) at the source, with TP=2, and (12, 4, 600) here" in error


def test_a_release_waits_for_a_late_offer(stack):
    source = stack.enter_context(closing(KvSource(make_identity(), make_shard(0, 1))))
    reader = stack.enter_context(closing(KvReader(make_identity(), make_shard(0, 1))))
    reader.start_fetch("request", "offer", [source.worker], [], stage_count=1, offer_timeout=60)
    assert reader.blocks.poll(0.3) == []
    source.blocks.offer("offer", SOURCE_BLOCKS)
    assert reader.blocks.poll(60)[0].ok
    wait_for_releases([source])


def test_each_head_is_taken_once_from_a_rank_that_has_it():
    for head_count, size, remote_size in itertools.product(range(1, 25), range(1, 9), range(1, 9)):
        if any(max(head_count, each) % min(head_count, each) for each in (size, remote_size)):
            continue
        for rank in range(size):
            expected, taken = list_heads(head_count, rank, size), []
            for remote_rank in list_overlapping_ranks(rank, size, remote_size):
                assert rank in list_overlapping_ranks(remote_rank, remote_size, size)
                remote = list_heads(head_count, remote_rank, remote_size)
                heads = map_heads(
                    HeadShard(rank, size, len(expected)),
                    HeadShard(remote_rank, remote_size, len(remote)),
                )
                assert not heads.head_count or heads.local_start == len(taken)
                taken += remote[heads.remote_start :][: heads.head_count]
            assert taken == list(expected)
    assert map_heads(HeadShard(0, 1, 4), HeadShard(0, 2, 3)) is None


@pytest.mark.parametrize(
    "arguments",
    [
        (9, (0, 0, 0), (1, 4, 600)),
        (0, (12, 0, 0), (1, 4, 600)),
        (0, (0, 0, 0), (1, 5, 600)),
        (0, (), ()),
    ],
)
def test_a_slice_outside_the_cache_is_rejected(arguments):
    cache = ShardedCache(make_identity(), make_shard(0, 1), writable=False)
    with pytest.raises(ArgumentError, match="is not a range of the heads"):
        cache.add_slice(cache.make_content(), SliceRequest(*arguments))


@pytest.mark.parametrize("gpu", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_heads_are_fetched_between_gpu_caches(gpu):
    def check_fetch(ctx):
        cuda.select_runtime(gpu)
        values = make_shard(0, 1)[0]["full"]
        target = cuda.Tensor(np.zeros_like(values[:, 6:]))
        with (
            closing(KvSource(make_identity(), [{"kv": cuda.Tensor(values)}])) as source,
            closing(KvReader(make_identity(1, 2), [{"kv": target}])) as reader,
        ):
            source.blocks.offer("offer", [range(BLOCK_COUNT)[::-1]])
            sections = [SectionBlocks(0, range(BLOCK_COUNT))]
            reader.start_fetch("request", "offer", [source.worker], sections, stage_count=1)
            assert reader.blocks.poll(60)[0].ok
        target.get()
        assert np.array_equal(target.array, values[::-1, 6:])

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_fetch)
