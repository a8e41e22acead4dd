"""Transfers between SGLang's real memory pools, for models that cannot run whole on the CPU."""

import shutil
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import torch

import allrail
from allrail.engines.kv import KvReader, KvSource, SectionBlocks
from harness.ranks import spawn_local_ranks

PAGE_SIZE, SOURCE_PAGES, TARGET_PAGES = 4, [3, 1], [2, 4]
CONV_PARTS = [16, 16, 32]  # The channels of a gated delta net's queries, keys and values.


@pytest.fixture(scope="module")
def process(tiny_llama, tmp_path_factory):
    # The worker puts its rendezvous file into the model's directory.
    model = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("kv") / "model")

    def import_sglang(ctx):
        from harness.sglang_cpu import install_shim
        from harness.sglang_worker import start_worker

        install_shim()
        start_worker(ctx, model, 1, enable="1")

    with spawn_local_ranks(1) as ranks:
        ranks.run(import_sglang)
        yield ranks


def make_pool(kind, size):
    """Return a pool, and its KV and state tensors with the axis and parts that TP divides."""
    from sglang.srt.configs import mamba_utils
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

    def list_keys_and_values(pool):
        return [
            (each.unflatten(0, (-1, PAGE_SIZE)), 2, [4]) for each in pool.k_buffer + pool.v_buffer
        ]

    options = {
        "size": 32,
        "page_size": PAGE_SIZE,
        "dtype": torch.float32,
        "device": "cpu",
        "enable_memory_saver": False,
    }
    if kind == "mla":
        pool = memory_pool.MLATokenToKVPool(
            kv_lora_rank=16, qk_rope_head_dim=8, layer_num=2, **options
        )
        return pool, [[(each.unflatten(0, (-1, PAGE_SIZE)), 2, None) for each in pool.kv_buffer]]
    options |= {"head_num": 4 // size, "head_dim": 8, "full_attention_layer_ids": [1]}
    if kind == "swa":
        pool = SWAKVPool(size_swa=16, swa_attention_layer_ids=[0, 2], **options)
        return pool, [list_keys_and_values(each) for each in (pool.full_kv_pool, pool.swa_kv_pool)]
    shape = mamba_utils.Mamba2StateShape.create(
        tp_world_size=size,
        intermediate_size=32,
        n_groups=2,
        num_heads=4,
        head_dim=8,
        state_size=8,
        conv_kernel=4,
        conv_shard_groups=CONV_PARTS if kind == "gdn" else None,
    )
    dtype = mamba_utils.Mamba2StateDType(conv=torch.float32, temporal=torch.float32)
    params = mamba_utils.Mamba2CacheParams(shape=shape, layers=[0, 2], dtype=dtype)
    states = memory_pool.MambaPool(
        size=4, spec_state_size=4, cache_params=params, mamba_layer_ids=[0, 2], device="cpu"
    )
    pool = memory_pool.HybridLinearKVPool(mamba_pool=states, **options)
    cache = states.mamba_cache
    tensors = [(each, 1, CONV_PARTS) for each in cache.conv[0]] + [
        (each, 1, [4]) for each in cache.temporal
    ]
    return pool, [list_keys_and_values(pool.full_kv_pool), tensors]


def make_rank(kind, rank, size):
    """Return an identity, the sections, and pairs of a tensor and its shard of a random whole."""
    from sglang.srt.disaggregation.base.conn import KVArgs
    from sglang.srt.disaggregation.utils import setup_state_kv_args
    from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage

    from allrail.sglang.disaggregation.layout import list_sections

    pool, tensors = make_pool(kind, size)
    args = KVArgs()
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = pool.get_contiguous_buf_infos()
    allocator = SimpleNamespace(state=None, get_kvcache=lambda: pool)
    setup_state_kv_args(args, StaticKVStorage(None, allocator))
    pp_group = SimpleNamespace(rank_in_group=0, all_gather_object=lambda value: [value])
    sections = list_sections(args, pool, None, size, pp_group)
    generator, pairs = torch.Generator().manual_seed(0), []
    for tensor, axis, parts in (each for section in tensors for each in section):
        shape = list(tensor.shape)
        shape[axis] *= size if parts else 1
        values = torch.rand(shape, generator=generator)
        if parts:
            values = torch.cat(
                [each.chunk(size, axis)[rank] for each in values.split(parts, axis)], axis
            )
        pairs.append((tensor, values))
    return allrail.Identity("org/model", rank=rank, size=size, kind="kv"), sections, pairs


def transfer_pages(ctx, kind, source_size, size):
    """Return an error message, after checking the pages of every rank if there is none."""
    with ExitStack() as stack:
        sources = {}
        for rank in range(source_size):
            identity, sections, pairs = make_rank(kind, rank, source_size)
            for tensor, values in pairs:
                tensor.copy_(values)
            source = stack.enter_context(closing(KvSource(identity, sections)))
            source.blocks.offer("offer", [SOURCE_PAGES] * len(sections))
            sources[source.worker] = pairs  # Keeps the pool's memory allocated.
        for rank in range(size):
            identity, sections, pairs = make_rank(kind, rank, size)
            with closing(KvReader(identity, sections)) as reader:
                workers = reader.select_sources(sources)
                blocks = [SectionBlocks(index, TARGET_PAGES) for index in range(len(sections))]
                reader.start_fetch("request", "offer", workers, blocks, stage_count=1)
                if error := reader.blocks.poll(60)[0].errors or reader.find_coverage_error(workers):
                    return str(error)
            for tensor, values in pairs:
                assert torch.equal(tensor[TARGET_PAGES], values[SOURCE_PAGES])
    return ""


@pytest.mark.parametrize("sizes", [(2, 2), (2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("kind", ["mla", "swa", "gdn", "mamba2"])
def test_each_rank_gets_its_shard_or_a_named_error(process, kind, sizes):
    (error,) = process.run(transfer_pages, kind, *sizes)
    if kind == "mamba2" and sizes[0] != sizes[1]:  # SGLang does not declare how it is divided.
        assert "mamba state 0 layer" in error
        assert "Use the same block size and TP size" in error
    else:
        assert error == ""
