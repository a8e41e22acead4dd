"""The replica loader inside vLLM's official release."""

import gc
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from harness.engines import find_free_addresses, save_checkpoint
from harness.ranks import spawn_local_ranks
from harness.vllm_worker import start_worker


def load_weights(ctx):
    from vllm.model_executor.model_loader import get_model_loader

    ctx.log_messages.clear()
    ctx.model = None
    ctx.loader = get_model_loader(ctx.config.load_config)
    ctx.model = ctx.loader.load_model(ctx.config, ctx.config.model_config)
    return {name: x.tolist() for name, x in ctx.model.state_dict().items()}, " ".join(
        ctx.log_messages
    )


def test_the_loader_pulls_falls_back_to_disk_and_publishes(checkpoint, addresses):
    """Ranks 0 and 1 are one replica, and 2 and 3 another."""
    first_replica, second_replica = [0, 1], [2, 3]

    def initialize_rank(ctx):
        listen_address, source_address = addresses[:: 1 if ctx.rank < 2 else -1]
        start_worker(
            ctx, checkpoint, 2, "allrail", enable="1", listen=listen_address, sources=source_address
        )

    def corrupt_weights(ctx):
        ctx.model.lm_head.weight.data[0, 0] += 1

    with spawn_local_ranks(4) as ranks:
        ranks.run(initialize_rank)
        from_disk = ranks.run(load_weights, on=first_replica)
        assert from_disk[0][0] != from_disk[1][0]
        assert all("loading from disk" in log and "publishing" in log for _, log in from_disk)

        def assert_loads(expected_message, on):
            for (weights, log), (expected, _) in zip(
                ranks.run(load_weights, on=on), from_disk, strict=True
            ):
                assert expected_message in log
                assert "publishing" in log
                assert weights == expected

        def free_model(ctx):
            from allrail.engines.replica import _PUBLICATIONS

            ctx.model = ctx.loader = None
            ctx.config.compilation_config.static_forward_context.clear()
            gc.collect()
            ctx.wait_until(
                lambda: all(each._publishable is None for each in _PUBLICATIONS.values())
            )

        assert_loads("pulled", second_replica)
        ranks.run(free_model, on=first_replica)
        assert_loads("pulled", first_replica)  # From the replica that itself pulled.
        ranks.run(free_model, on=second_replica)
        ranks.run(corrupt_weights, on=first_replica)
        assert_loads("does not match its digest", second_replica)
        ranks.run(free_model, on=first_replica)
        ranks.run(lambda ctx: ctx.loader.on_sleep(1), on=second_replica)
        assert_loads("the source publishes nothing", first_replica)
        ranks.run(free_model, on=first_replica)
        ranks.run(lambda ctx: ctx.loader.on_wake_up(None), on=second_replica)
        assert_loads("pulled", first_replica)


@pytest.fixture(scope="module")
def engine_pair(tmp_path_factory):
    """Two engines of one rank each, each of which uses the other as its source."""
    checkpoint, addresses = save_checkpoint(tmp_path_factory.mktemp("model")), find_free_addresses()

    def initialize_rank(ctx):
        listen_address, source_address = addresses[ctx.rank], addresses[1 - ctx.rank]
        start_worker(
            ctx, checkpoint, 1, "allrail", enable="1", listen=listen_address, sources=source_address
        )
        ctx.patch = pytest.MonkeyPatch()

    with spawn_local_ranks(2) as ranks:
        ranks.run(initialize_rank)
        yield ranks


@pytest.fixture
def replicas(engine_pair):
    def reset_rank(ctx):
        from allrail.engines.replica import withdraw_all_replicas

        withdraw_all_replicas()
        ctx.patch.undo()
        ctx.config.compilation_config.static_forward_context.clear()

    yield engine_pair
    engine_pair.run(reset_rank)


def add_loader_hook(ctx, method_name, function):
    """Call `function(loader, model)` after the loader's method `method_name`."""
    from allrail.vllm.loader import AllrailModelLoader

    def call_with_hook(loader, *arguments, **keywords):
        result = method(loader, *arguments, **keywords)
        function(loader, result if method_name == "create_model" else arguments[0])
        return result

    method = getattr(AllrailModelLoader, method_name)
    ctx.patch.setattr(AllrailModelLoader, method_name, call_with_hook)


def get_published_flags(ctx):
    from allrail.engines.replica import _PUBLICATIONS

    return [each._publishable is not None for each in _PUBLICATIONS.values()]


def test_layer_comparison_detects_weights_that_a_pull_did_not_copy(replicas):
    def hide_weights(ctx):
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod as Method

        def pack_weights(method, layer):
            packed[layer.prefix] = layer.weight.data.clone()

        ctx.packed = packed = {}  # Simulates kernel library memory that no attribute references.
        ctx.patch.setattr(Method, "process_weights_after_loading", pack_weights)
        ctx.patch.setattr(Method, "apply", lambda _, layer, x, bias: x @ packed[layer.prefix].T)

    replicas.run(hide_weights)
    replicas.run(load_weights, on=[0])
    ((_, log),) = replicas.run(load_weights, on=[1])
    assert "_proj' output differs from the source's" in log, log
    source, replica = replicas.run(lambda ctx: [x.tolist() for x in ctx.packed.values()])
    assert source == replica


def test_a_draft_keeps_its_flags_and_frees_its_replaced_modules(replicas):
    def load_draft(ctx):
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        def set_flag(loader, model):
            model.has_own_lm_head = loader._active_loader is loader._disk_loader

        def load_model():
            ctx.weights, _ = load_weights(ctx)
            ctx.embedding = StorageWeakRef(ctx.model.model.embed_tokens.weight.untyped_storage())
            ctx.model.model.embed_tokens = torch.nn.Embedding(2, 2)  # The target model's.

        add_loader_hook(ctx, "load_weights", set_flag)
        wrapper = WorkerWrapperBase()
        wrapper.worker = SimpleNamespace(load_model=load_model)
        wrapper.load_model()
        gc.collect()
        assert ctx.embedding.expired()
        return (
            ctx.model.has_own_lm_head,
            ctx.weights["lm_head.weight"],
            "pulled" in str(ctx.log_messages),
        )

    ((flag, head, _),) = replicas.run(load_draft, on=[0])
    assert replicas.run(load_draft, on=[1]) == [(flag, head, True)]
    assert flag


def test_scratch_memory_may_change_and_changed_weights_are_not_published(replicas):
    def add_scratch(loader, model):
        model.model.topk_indices_buffer = torch.zeros(4)
        model.model._mtp_hidden_buffer = torch.zeros(4)

    def modify_scratch(ctx):
        ctx.model.model.topk_indices_buffer += 1
        ctx.model.model._mtp_hidden_buffer += 1

    def update_and_sleep(ctx):
        ctx.model.lm_head.weight.data += 1
        ctx.loader.on_sleep(1)
        ctx.loader.on_wake_up(None)
        assert "its weights have changed" in str(ctx.log_messages)
        return get_published_flags(ctx)

    replicas.run(add_loader_hook, "create_model", add_scratch)
    replicas.run(load_weights, on=[0])
    replicas.run(modify_scratch, on=[0])
    ((_, log),) = replicas.run(load_weights, on=[1])
    assert "pulled" in log, log
    assert replicas.run(update_and_sleep, on=[0]) == [[False]]


def test_sleep_and_updates_withdraw_the_main_model_and_the_draft(replicas):
    def check_rank(ctx):
        from vllm.model_executor.model_loader import get_model_loader
        from vllm.v1.worker.gpu_worker import Worker

        for method in ("_start_weight_update", "reload_weights"):
            load_weights(ctx)
            ctx.config.compilation_config.static_forward_context.clear()
            loader = get_model_loader(ctx.config.load_config)
            ctx.draft = loader.load_model(ctx.config, ctx.config.model_config, "draft")
            ctx.config.compilation_config.static_forward_context.clear()
            ctx.loader.on_sleep(1)
            assert get_published_flags(ctx) == [False, False]
            ctx.loader.on_wake_up(["weights"])
            assert get_published_flags(ctx) == [True, True]
            with pytest.raises(AttributeError):  # vLLM's original method needs a real worker.
                getattr(Worker, method)(None)
            ctx.loader.on_wake_up(None)
            assert get_published_flags(ctx) == [False, False]

    replicas.run(check_rank, on=[0])
