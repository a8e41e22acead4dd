"""The trainer's side of vLLM's "allrail" weight transfer backend. Importing it registers it."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from vllm.distributed.weight_transfer.base import (
    Shard,
    TrainerInitInfo,
    TrainerWeightTransferEngine,
)
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from allrail.engines.updates.clients import run_update_requests
from allrail.engines.updates.publisher import WeightPublisher
from allrail.engines.updates.request import DEFAULT_TIMEOUT
from allrail.engines.updates.shards import BoxedTensor
from allrail.errors import ArgumentError
from allrail.transfer.manifest.boxes import Box


@dataclass
class AllrailTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """`timeout` and `frozen` are those of an update, and the others are `WeightPublisher`'s."""

    backend: ClassVar[str] = "allrail"

    listen: str | None = None
    dtype: torch.dtype = torch.bfloat16
    keep_dtype: Collection[str] = ()
    group: Any = None
    track_changes: bool = True
    timeout: float = DEFAULT_TIMEOUT
    frozen: Collection[str] = ()


class AllrailTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """`client` is one of vLLM's clients or a list of them. `source` may also be a torch Module."""

    init_info_cls = AllrailTrainerInitInfo

    def __init__(self, init_info: AllrailTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(
            client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank
        )
        self._init_info = init_info
        self._clients = list(client) if isinstance(client, list | tuple) else [client]
        if hasattr(source, "iter_local"):
            source = functools.partial(_list_local_tensors, source, init_info.rank)
        self.publisher = WeightPublisher(
            source,
            init_info.listen,
            dtype=init_info.dtype,
            keep_dtype=init_info.keep_dtype,
            group=init_info.group,
            track_changes=init_info.track_changes,
        )

    @classmethod
    def trainer_init(
        cls, init_info: AllrailTrainerInitInfo, *, client: Any, source: Any = None
    ) -> Self:
        engine = cls(init_info, client, source)
        try:
            engine.publisher.run_on_all_ranks(engine._initialize_clients)
        except BaseException:
            engine.shutdown()
            raise
        return engine

    def send_weights(self, version: int | None = None) -> None:
        """Returns once every engine serves the current weights, or raises UpdateError."""
        frozen = self._init_info.frozen
        update_info = {
            "source": self.publisher.address,
            "version": self.publisher.publish(version),
            "timeout": self._init_info.timeout,
            "frozen": [frozen] if isinstance(frozen, str) else list(frozen),
        }
        run_update_requests(
            self.publisher,
            [functools.partial(_update_engine, client, update_info) for client in self._clients],
        )

    def shutdown(self) -> None:
        self.publisher.close()

    def _initialize_clients(self) -> None:
        if self.publisher.rank == 0:
            for client in self._clients:
                client.init_weight_transfer_engine({})


def _update_engine(client: Any, update_info: dict[str, Any]) -> None:
    try:
        client.start_weight_update()
        client.update_weights(update_info)
        client.finish_weight_update()
    except Exception as error:
        # The message of an HTTP client's error omits the response's body.
        if (response := getattr(error, "response", None)) is not None:
            raise RuntimeError(f"{error}: {response.text}") from None
        raise


def _list_local_tensors(source: Any, rank: int) -> Iterator[tuple[str, Any]]:
    """Converts a vLLM WeightSource. With `iter_local`, nothing is gathered on the trainer."""
    if not source.implements_iter_local():
        yield from source.iter_full()
        return
    metadata = {each.name: each for each in source.metadata}
    for name, tensor in source.iter_local():
        meta = metadata[name]
        offset, extent = [0] * len(meta.shape), list(meta.shape)
        if meta.placements:
            coordinates = torch.unravel_index(
                torch.tensor(meta.owners.index(rank)), meta.mesh_shape
            )
            for placement, count, coordinate in zip(
                meta.placements, meta.mesh_shape, coordinates, strict=True
            ):
                if isinstance(placement, Shard):
                    chunk_length = -(-extent[placement.dim] // count)
                    start = min(int(coordinate) * chunk_length, extent[placement.dim])
                    offset[placement.dim] += start
                    extent[placement.dim] = min(chunk_length, extent[placement.dim] - start)
        if tensor.numel() and list(tensor.shape) != extent:
            raise ArgumentError(
                f"{name!r} has the local shape {tuple(tensor.shape)} on rank={rank}, but its"
                f" placements give {tuple(extent)}"
            )
        yield name, BoxedTensor(tensor, Box(meta.shape, offset))


WeightTransferTrainerFactory.register_engine("allrail", AllrailTrainerEngine)
