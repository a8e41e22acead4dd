"""A worker's side of the connector, which transfers the blocks."""

import secrets
from typing import Any

import torch
import vllm
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from allrail.engines.kv import KvReader, KvSource, SourceWorker, describe_cpu
from allrail.engines.metrics_export import NODES_BY_NAME
from allrail.engines.replica import identify
from allrail.errors import ArgumentError, ConfigError, escape_unprintable
from allrail.log import Log
from allrail.transfer.manifest.identity import Identity
from allrail.vllm.connector.messages import BlockLoad, BlockOffer

_LOG = Log("info")
# Seconds to retry a missing offer. A prefiller's workers register an offer one engine step after
# the client has received its name.
_OFFER_TIMEOUT = 5.0


def _list_sections(cache_config: Any, caches: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns each cache group's tensors, as bytes of shape [blocks, heads, ...]."""
    sections: list[dict[str, Any]] = []
    # Layers that reuse another layer's cache are absent from the allocation.
    allocated = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
    for group in cache_config.transfer_groups:
        sections.append({})
        for layer, spec in group.kv_cache_specs.items():
            if layer not in allocated:
                continue
            if not spec.has_layer_views or caches[layer].ndim != 4:
                raise ConfigError(
                    f"AllrailConnector does not support the {type(spec).__name__} of {layer}"
                )
            for component, view in spec.slice_for_tp_transfer(
                caches[layer].view(torch.uint8)
            ).items():
                # An attention kernel may split each scheduler block into several kernel blocks.
                blocks = view.unflatten(0, (cache_config.num_blocks, -1)).transpose(1, 2)
                sections[-1][f"{layer} {component}".strip()] = blocks
    return sections


def _identify_cache(vllm_config: Any, device: torch.device) -> Identity:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    dtype_names = ("cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype")
    return identify(
        model.model,
        model.revision,
        model.hf_config,
        device,
        kind="kv",
        rank=get_tensor_model_parallel_rank(),
        size=vllm_config.parallel_config.tensor_parallel_size,
        quantization=model.quantization,
        settings={
            "vllm": vllm.__version__,
            "dtype": model.dtype,
            "cpu": describe_cpu(device),
            **{name: getattr(cache, name) for name in dtype_names},
        },
    )


class ConnectorWorker:
    def __init__(
        self, vllm_config: Any, cache_config: Any, caches: dict[str, Any], lease: float
    ) -> None:
        transfer_config, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
        self.lease = lease
        self.source: KvSource | None = None
        self._reader: KvReader | None = None
        self._stage_count = parallel.pipeline_parallel_size
        self._request_id_by_offer: dict[str, str] = {}
        self._sources_by_request_id: dict[str, list[SourceWorker]] = {}  # Of the active loads.
        self._failed_request_ids: set[str] = set()

        sections = _list_sections(cache_config, caches)
        identity = _identify_cache(vllm_config, next(iter(caches.values())).device)
        if transfer_config.is_kv_producer:
            index = get_pp_group().rank_in_group * identity.size + identity.rank
            port = transfer_config.kv_connector_extra_config.get("port")
            self.source = KvSource(identity, sections, int(port) + index if port else 0)
            NODES_BY_NAME["kv"] = self.source.node
            _LOG.info(f"offers KV blocks of rank {index} on {self.source.node.address}")
        if transfer_config.is_kv_consumer:
            self._reader = KvReader(identity, sections)

    def add_offer(self, offer: BlockOffer) -> None:
        """The request's output has reached the scheduler, so no kernel writes its blocks."""
        assert self.source
        self.source.blocks.offer(offer.name, offer.section_blocks, lease=self.lease, settled=True)
        self._request_id_by_offer[offer.name] = offer.request_id

    def start_load(self, load: BlockLoad) -> None:
        assert self._reader
        sources = self._reader.select_sources(load.remote.allrail_sources)
        request_id = None if load.error else load.request_id
        try:
            self._reader.start_fetch(
                request_id or secrets.token_hex(16),
                load.remote.allrail_offer,
                sources,
                load.sections if request_id else [],
                stage_count=self._stage_count,
                offer_timeout=_OFFER_TIMEOUT,
            )
            error_message = load.error
        except ArgumentError as error:
            error_message = str(error)
        if load.request_id and error_message:
            self._fail_load(load.request_id, error_message)
        elif request_id:
            self._sources_by_request_id[request_id] = sources

    def _fail_load(self, request_id: str, reason: str) -> None:
        _LOG.warning(escape_unprintable(f"could not fetch the KV blocks of {request_id}: {reason}"))
        self._failed_request_ids.add(request_id)

    def poll_transfers(self, finished_request_ids: set[str]) -> KVConnectorTransferResults:
        sent, received = set(), set()
        for released in self.source.blocks.poll() if self.source else ():
            sent.add(request_id := self._request_id_by_offer.pop(released.request))
            if released.expired:
                _LOG.warning(
                    escape_unprintable(
                        f"KV blocks of {request_id} were not fetched within lease={self.lease:g} s"
                    )
                )
        if reader := self._reader:
            for aborted_id in finished_request_ids & self._sources_by_request_id.keys():
                reader.blocks.cancel(aborted_id)
            for fetched in reader.blocks.poll():
                if (sources := self._sources_by_request_id.pop(fetched.request, None)) is None:
                    continue
                received.add(fetched.request)
                reason = str(fetched.errors or reader.find_coverage_error(sources))
                if reason and fetched.request not in finished_request_ids:
                    self._fail_load(fetched.request, reason)
        failed, self._failed_request_ids = self._failed_request_ids, set()
        return KVConnectorTransferResults(sent, received | failed, failed)

    def close(self) -> None:
        for endpoint in (self.source, self._reader):
            if endpoint:
                endpoint.close()
