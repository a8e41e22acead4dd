"""The transfer backend's managers, with SGLang's real bootstrap server and no scheduler."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness.engines import find_free_addresses
from harness.ranks import spawn_local_ranks

PAGE_SIZE = 4


def start_manager(ctx, mode):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.disaggregation import utils
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage

    pool = MHATokenToKVPool(32, PAGE_SIZE, torch.float32, 2, 8, 2, "cpu", False)
    rows = torch.zeros(4, 16, dtype=torch.int32)
    backend = utils.TransferBackend("allrail")
    args = utils.get_kv_class(backend, utils.KVClassType.KVARGS)()
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = pool.get_contiguous_buf_infos()
    args.aux_data_ptrs, args.aux_item_lens = [rows.data_ptr()], [rows[0].nbytes]
    args.engine_rank = args.pp_rank = args.system_dp_rank = 0
    args.page_size, args.kv_cache_dtype_str = PAGE_SIZE, "auto"
    allocator = SimpleNamespace(state=None, get_kvcache=lambda: pool)
    utils.setup_state_kv_args(args, StaticKVStorage(None, allocator))
    create_manager = utils.get_kv_class(backend, utils.KVClassType.MANAGER)
    manager = create_manager(args, utils.DisaggregationMode(mode), ctx.arguments, False)
    scheduler = SimpleNamespace(model_config=ModelConfig.from_server_args(ctx.arguments))
    manager.start_transfers(
        SimpleNamespace(scheduler=scheduler, token_to_kv_pool=pool, draft_token_to_kv_pool=None)
    )
    pages = [each.unflatten(0, (-1, PAGE_SIZE)) for each in pool.k_buffer + pool.v_buffer]
    return SimpleNamespace(manager=manager, pages=pages, rows=rows)


@pytest.fixture(scope="module")
def process(tiny_llama):
    def start_managers(ctx, address):
        import os

        from harness.sglang_cpu import install_shim
        from harness.sglang_worker import start_worker

        os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
        install_shim()
        port = int(address.rpartition(":")[2])
        options = {
            "disaggregation_transfer_backend": "allrail",
            "disaggregation_bootstrap_port": port,
        }
        start_worker(ctx, tiny_llama, 1, options, enable="1")
        from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer

        ctx.address, ctx.server = address, CommonKVBootstrapServer("127.0.0.1", port)
        ctx.prefiller, ctx.decoder = start_manager(ctx, "prefill"), start_manager(ctx, "decode")
        ctx.wait_until(lambda: ctx.decoder.manager.try_ensure_parallel_info(address))

    with spawn_local_ranks(1) as ranks:
        ranks.run(start_managers, find_free_addresses()[0])
        yield ranks


def open_room(ctx, room, page_count=3):
    """The decoder expects pages 5, 2 and 7. Return a sender of `page_count` and the receiver."""
    from sglang.srt.disaggregation.base.conn import KVPoll

    from allrail.sglang.disaggregation.decode import Receiver
    from allrail.sglang.disaggregation.prefill import Sender

    sender = Sender(ctx.prefiller.manager, ctx.address, room)
    receiver = Receiver(ctx.decoder.manager, ctx.address, room)
    receiver.init(0)
    receiver.send_metadata(np.array([5, 2, 7], np.int32), 1, [], decode_prefix_len=0)
    ctx.wait_until(lambda: sender.poll() == KVPoll.WaitingForInput)
    sender.init(page_count, 3)
    return sender, receiver


def wait_for_failure(ctx, endpoint):
    from sglang.srt.disaggregation.base.conn import KVPoll

    ctx.wait_until(lambda: endpoint.poll() == KVPoll.Failed)
    with pytest.raises(Exception, match="KVTransferError") as raised:
        endpoint.failure_exception()
    return str(raised.value)


def test_chunks_and_the_first_token_arrive(process):
    def transfer_request(ctx):
        from sglang.srt.disaggregation.base.conn import KVPoll

        for tensor in (*ctx.prefiller.pages, ctx.prefiller.rows):
            tensor.random_(1, 1000)
        sender, receiver = open_room(ctx, 1)
        for pages in ([1, 4], [3]):
            sender.send(np.array(pages, np.int32))
        ctx.wait_until(lambda: sender.poll() == receiver.poll() == KVPoll.Success)
        for source, target in zip(ctx.prefiller.pages, ctx.decoder.pages, strict=True):
            assert torch.equal(target[[5, 2, 7]], source[[1, 4, 3]])
        assert torch.equal(ctx.decoder.rows[1], ctx.prefiller.rows[3])

    process.run(transfer_request)


@pytest.mark.parametrize("aborting_side", [0, 1], ids=["prefiller", "decoder"])
def test_an_abort_fails_the_other_side(process, aborting_side):
    def abort_request(ctx):
        endpoints = open_room(ctx, 2 + aborting_side)
        endpoints[0].send(np.array([1], np.int32))
        endpoints[aborting_side].abort()
        return wait_for_failure(ctx, endpoints[1 - aborting_side])

    assert "Aborted" in process.run(abort_request)[0]


def test_a_shorter_prompt_at_the_prefiller_fails_both_sides(process):
    def send_too_few_pages(ctx):
        sender, receiver = open_room(ctx, 4, page_count=2)
        sender.send(np.array([1, 4], np.int32))
        wait_for_failure(ctx, sender)
        return wait_for_failure(ctx, receiver)

    assert "offers 2 pages, and this request has 3" in process.run(send_too_few_pages)[0]
