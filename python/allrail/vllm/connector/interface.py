"""The class that vLLM calls, which delegates to the scheduler's or the worker's side."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from allrail.errors import ConfigError, check_positive_number
from allrail.transfer.blocks.source import DEFAULT_LEASE_DURATION
from allrail.vllm.connector.messages import StepMetadata, WorkerMetadata
from allrail.vllm.connector.scheduler import ConnectorScheduler
from allrail.vllm.connector.worker import ConnectorWorker


class AllrailConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM creates one instance for the scheduler and one for each worker."""

    supports_transfer_polling = True
    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
            if (size := getattr(vllm_config.parallel_config, name)) > 1:
                raise ConfigError(f"AllrailConnector does not support {name}={size}")
        settings = self._kv_transfer_config.kv_connector_extra_config
        self._lease = check_positive_number("lease", settings.get("lease", DEFAULT_LEASE_DURATION))
        self._scheduler = ConnectorScheduler(vllm_config, kv_cache_config)
        self._worker: ConnectorWorker | None = None

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """A preference: any layout works, and in this one a range of heads is one segment."""
        return None if not vllm_config.model_config or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False  # The scheduler would keep stale worker addresses after a wake-up.

    # Scheduler methods.
    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], WorkerMetadata]
    ) -> None:
        self._scheduler.workers = [metadata[key].worker for key in sorted(metadata)]

    def on_new_request(self, request: Any) -> None:
        self._scheduler.truncate_prompt(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        count = self._scheduler.count_remote_tokens(request, num_computed_tokens)
        return count, count > 0

    def get_loaded_kv_cache_group_ids(self, request: Any) -> Any:
        """vLLM does not zero the new blocks of these groups, which would race with the fetch."""
        return self._kv_cache_config.transfer_group_ids

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        tables = blocks.get_block_ids() if num_external_tokens else ()
        self._scheduler.add_load(request, tables, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        return self._scheduler.take_step_metadata()

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, Any]:
        params = self._scheduler.finish_request(request, block_ids)
        return params is not None, params

    # Worker methods.
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        self._worker = ConnectorWorker(
            self._vllm_config, self._kv_cache_config, kv_caches, self._lease
        )

    def get_handshake_metadata(self) -> WorkerMetadata | None:
        source = self._worker.source if self._worker else None
        return WorkerMetadata(source.worker) if source else None

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        """Registers the offers here, because `start_load_kv` runs after the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        for offer in connector_metadata.offers:
            assert self._worker
            self._worker.add_offer(offer)

    def start_load_kv(self, forward_context: Any, **keywords: Any) -> None:
        for load in self._get_connector_metadata().loads:
            assert self._worker
            self._worker.start_load(load)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        assert self._worker
        return self._worker.poll_transfers(finished_req_ids)

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing: a request is scheduled only after all its layers have been fetched."""

    def save_kv_layer(self, *arguments: Any, **keywords: Any) -> None:
        """Do nothing: decoders fetch blocks directly from the KV cache."""

    def wait_for_save(self) -> None:
        """Do nothing: `save_kv_layer` starts no work."""
