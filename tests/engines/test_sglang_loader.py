"""The loader inside SGLang's official release, on the CPU and without its kernels."""

import gc
from types import SimpleNamespace

import pytest

from harness.ranks import spawn_local_ranks
from harness.sglang_worker import start_worker


def test_the_loader_pulls_falls_back_to_disk_and_publishes(checkpoint, addresses):
    def load_weights(ctx):
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.model_loader import get_model

        ctx.log_messages.clear()
        ctx.model = None
        gc.collect()
        config = ModelConfig.from_server_args(ctx.arguments)
        ctx.model = get_model(
            model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu")
        )
        return {name: x.tolist() for name, x in ctx.model.state_dict().items()}, " ".join(
            ctx.log_messages
        )

    def corrupt_weights(ctx):
        ctx.model.lm_head.weight.data[0, 0] += 1

    def release_memory(ctx):
        from sglang.srt.managers.scheduler_components import weight_updater

        from allrail.engines.replica import _PUBLICATIONS

        is_published = []
        for tags in (["kv_cache"], ["weights"]):
            with pytest.raises(AttributeError):  # SGLang's original method needs a real scheduler.
                manager = weight_updater.SchedulerWeightUpdaterManager
                manager.release_memory_occupation(None, SimpleNamespace(tags=tags))
            is_published += [each._publishable is not None for each in _PUBLICATIONS.values()]
        return is_published

    with spawn_local_ranks(2) as ranks:
        ranks.run(
            lambda ctx: start_worker(
                ctx,
                checkpoint,
                1,
                enable="1",
                listen=addresses[ctx.rank],
                sources=addresses[1 - ctx.rank],
            )
        )
        ((expected, log),) = ranks.run(load_weights, on=[0])
        assert "loading from disk" in log
        for expected_message in ("pulled", "does not match its digest"):
            ((weights, log),) = ranks.run(load_weights, on=[1])
            assert expected_message in log
            assert "publishing" in log
            assert weights == expected
            ranks.run(corrupt_weights, on=[0])
        assert ranks.run(release_memory, on=[0]) == [[True, False]]
