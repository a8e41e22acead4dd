"""The workers' side of `weight_transfer_config={"backend": "allrail"}`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo
from vllm.model_executor.model_loader.reload import direct, finish_reload, lifecycle, start_reload

from allrail.engines.groups import check_hook_points
from allrail.engines.updates.request import UpdateError, UpdateRequest, parse_request
from allrail.engines.updates.versions import VersionWatcher
from allrail.engines.updates.worker import ModelUpdate, Outcome, update_model

_RELOAD = "vllm.model_executor.model_loader.reload"
_HOOK_POINTS = {
    f"{_RELOAD}.direct:_check_update_complete": ["model", "model_config"],
    f"{_RELOAD}.direct:reloads_directly": ["model"],
}


@dataclass
class AllrailInitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """Empty, because each update names its source."""


class _VllmUpdate(ModelUpdate):
    def __init__(self, engine: "AllrailTransferEngine") -> None:
        super().__init__(engine.model, engine.device)
        self._model_config = engine.model_config
        self._is_direct = direct.reloads_directly(self.model)
        self.begin_modifies_model = bool(self._model_config.quantization) or not self._is_direct
        self.requires_all_parameters = self._model_config is engine.vllm_config.model_config
        self._includes_dp_group = engine.parallel_config.data_parallel_size > 1

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value]
        groups = [get_tp_group(), get_pp_group(), *[get_dp_group()] * self._includes_dp_group]
        for group in (each for each in groups if each.world_size > 1):
            values_by_rank: list[Any] = [None] * group.world_size
            dist.all_gather_object(values_by_rank, values, group.cpu_group)
            values = [each for rank_values in values_by_rank for each in rank_values]
        return values

    def begin_loading(self) -> None:
        start_reload(self.model)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        super().load_weights(weights)
        if self._is_direct:  # vLLM would check this only after the model has been written.
            direct._check_update_complete(self.model, self._model_config)  # noqa: SLF001

    def finish_loading(self) -> None:
        finish_reload(self.model, self._model_config, self.device)

    def cancel_loading(self) -> None:
        lifecycle._weight_update_active = False  # noqa: SLF001
        vars(self.model).pop("_direct_reload_begun", None)


class AllrailTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """`update_weights` loads a whole version, so the model is complete between any two calls."""

    init_info_cls = AllrailInitInfo
    update_info_cls = UpdateRequest

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        check_hook_points("vLLM", _HOOK_POINTS)
        super().__init__(*arguments, **keywords)
        self._revision: str | None = None
        self._is_intact = True

    def init_transfer_engine(self, init_info: AllrailInitInfo) -> None:
        """Does nothing: each update makes its own connections."""

    def start_weight_update(self) -> None:
        """Does nothing: the reload starts once the trainer is known to be reachable."""

    def finish_weight_update(self) -> None:
        """Does nothing: `receive_weights` has post-processed the weights."""

    def shutdown(self) -> None:
        """Does nothing: no resource outlives an update."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(parse_request(update_info))

    def receive_weights(self, update_info: UpdateRequest) -> None:
        if index := update_info.index:
            outcome = update_model(_VllmUpdate(self), index, update_info.frozen)
        else:  # The caller bypassed the engine core, as a worker extension does.
            with VersionWatcher(update_info, self._revision).lease_version() as index:
                outcome = update_model(_VllmUpdate(self), index, update_info.frozen)
        if outcome.error:
            self._is_intact &= not outcome.is_modified
            raise UpdateError(outcome.error, intact=self._is_intact)
        self._revision, self._is_intact = index.revision, True


def update_worker(wrapper: Any, update_info: dict[str, Any], is_draft: bool) -> Outcome:
    """Runs a whole update session in one RPC. The engine core passes this to `collective_rpc`."""
    worker = getattr(wrapper, "worker", wrapper)
    incomplete_updates = worker._incomplete_weight_updates  # noqa: SLF001
    was_incomplete = is_draft in incomplete_updates
    worker.start_draft_weight_update() if is_draft else worker.start_weight_update()
    try:
        worker.update_weights(update_info)
    except UpdateError as error:
        if error.intact and not was_incomplete:
            incomplete_updates.discard(is_draft)
        return Outcome(error.cause, is_modified=not error.intact)
    worker.finish_weight_update()
    return Outcome(is_modified=True)
