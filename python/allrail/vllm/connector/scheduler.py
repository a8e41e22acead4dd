"""The scheduler's side of the connector, which decides the blocks to offer and to fetch."""

import secrets
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from allrail.engines.kv import SectionBlocks, SourceWorker
from allrail.errors import escape_unprintable
from allrail.log import Log
from allrail.vllm.connector.groups import CacheGroup, has_null_block
from allrail.vllm.connector.messages import (
    BlockLoad,
    BlockOffer,
    OfferedGroup,
    RemotePrefill,
    StepMetadata,
)

_LOG = Log("info")
_PREFILL_COMPLETE_STATUSES = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class ConnectorScheduler:
    def __init__(self, vllm_config: Any, cache_config: Any) -> None:
        self.workers: list[SourceWorker] = []
        self._vllm_config = vllm_config
        self._cache_config = cache_config
        self._groups = [CacheGroup(group) for group in cache_config.transfer_groups]
        self._keeps_all_tokens = all(group.keeps_all_tokens for group in self._groups)
        # The decoder computes at least the prompt's last token, which needs the state or window
        # before that token. Multi-module MTP also rewrites its lookahead tokens.
        self._decoder_token_count = max(
            int(not self._keeps_all_tokens), vllm_config.num_reprefillable_tokens
        )
        self._step = StepMetadata()
        self._local_token_counts: dict[str, int] = {}

    def take_step_metadata(self) -> StepMetadata:
        step, self._step = self._step, StepMetadata()
        return step

    # The prefiller's side.
    def truncate_prompt(self, request: Any) -> None:
        """Removes the tokens that the decoder must compute from a new prefill request."""
        count = self._decoder_token_count
        if not (count and self._can_offer(request) and request.num_prompt_tokens > count):
            return
        request.num_prompt_tokens -= count
        request.max_tokens = 1
        for tokens in (
            request.prompt_token_ids,
            request.prompt_is_token_ids,
            request._all_token_ids,  # noqa: SLF001
        ):
            if tokens is not None:
                del tokens[-count:]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:-count]
        request.truncate_block_hashes(
            self._cache_config.hash_block_size, self._vllm_config.num_hash_lookahead_tokens
        )

    def _can_offer(self, request: Any) -> bool:
        # A decoder loads nothing for a request with prompt logprobs.
        is_remote_decode = (request.kv_transfer_params or {}).get("do_remote_decode")
        return bool(is_remote_decode and self.workers and not request.skip_reading_external_kv)

    def finish_request(self, request: Any, tables: tuple[list[int], ...]) -> dict[str, Any] | None:
        """Returns the decoder's `kv_transfer_params` if the request's blocks are offered."""
        self._local_token_counts.pop(request.request_id, None)
        if remote := self._parse_remote_prefill(request):  # Aborted before it was scheduled.
            self._release_offer(request, remote)
        if not (self._can_offer(request) and request.status in _PREFILL_COMPLETE_STATUSES):
            return None
        token_count = min(request.num_computed_tokens, request.num_prompt_tokens)
        if token_count != request.num_computed_tokens and not self._keeps_all_tokens:
            return None
        tables = self._cache_config.select_transfer_block_ids(tables)
        offered_groups, section_blocks = [], []
        for group, table in zip(self._groups, tables, strict=True):
            first_position, blocks = group.select_blocks(table, 0, token_count)
            offered_groups.append(OfferedGroup(group.block_size, first_position))
            section_blocks.append(blocks)
        if not any(section_blocks) or any(map(has_null_block, section_blocks)):
            return None
        # The name is random, so that a client cannot fetch another client's KV blocks.
        name = secrets.token_hex(16)
        self._step.offers.append(BlockOffer(request.request_id, name, section_blocks))
        params: dict[str, Any] = msgspec.json.decode(
            msgspec.json.encode(RemotePrefill(name, self.workers, offered_groups, token_count))
        )
        return params | {"do_remote_prefill": True, "do_remote_decode": False}

    # The decoder's side.
    def count_remote_tokens(self, request: Any, local_token_count: int) -> int:
        if not (remote := self._parse_remote_prefill(request)):
            return 0
        self._local_token_counts[request.request_id] = local_token_count
        limit = request.num_prompt_tokens - self._decoder_token_count
        return max(min(remote.remote_num_tokens, limit) - local_token_count, 0)

    def add_load(self, request: Any, tables: tuple[list[int], ...], token_count: int) -> None:
        start_token = self._local_token_counts.pop(request.request_id, 0)
        if not (remote := self._parse_remote_prefill(request)):
            return
        if not token_count:
            self._release_offer(request, remote)
            return
        # The offer can be fetched only once, so a preempted request recomputes its prompt.
        request.kv_transfer_params["do_remote_prefill"] = False
        load, end_token = BlockLoad(request.request_id, remote), start_token + token_count
        tables = self._cache_config.select_transfer_block_ids(tables)
        for index, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            first_position, blocks = group.select_blocks(table, start_token, end_token)
            first_index = first_position - remote.allrail_groups[index].first_position
            is_rewound = not group.keeps_all_tokens and end_token != remote.remote_num_tokens
            if is_rewound or has_null_block(blocks) or (blocks and first_index < 0):
                load.error = f"the offer cannot restore cache group {index} at token {end_token}"
            elif blocks:
                load.sections.append(SectionBlocks(index, blocks, first_index))
        self._step.loads.append(load)

    def _release_offer(self, request: Any, remote: RemotePrefill) -> None:
        request.kv_transfer_params["do_remote_prefill"] = False
        self._step.loads.append(BlockLoad(None, remote))

    def _parse_remote_prefill(self, request: Any) -> RemotePrefill | None:
        """Returns None, after a warning, for parameters that this engine cannot use."""
        params = request.kv_transfer_params or {}
        if not params.get("do_remote_prefill"):
            return None
        try:
            if not self._vllm_config.kv_transfer_config.is_kv_consumer:
                raise ValueError("this engine's kv_role is kv_producer")
            # Not strict, because gRPC routers turn integers into floats.
            remote = msgspec.convert(params, RemotePrefill, strict=False)
            if error_message := self._find_mismatch(request, remote):
                self._release_offer(request, remote)
                raise ValueError(error_message)
        except (ValueError, msgspec.ValidationError) as error:
            _LOG.warning(
                escape_unprintable(f"computing the prompt of {request.request_id} locally: {error}")
            )
            params["do_remote_prefill"] = False
            return None
        return remote

    def _find_mismatch(self, request: Any, remote: RemotePrefill) -> str:
        remote_sizes = [group.block_size for group in remote.allrail_groups]
        if remote_sizes != (sizes := [group.block_size for group in self._groups]):
            return (
                f"the cache groups have block sizes {remote_sizes} in the prefiller and {sizes}"
                " here. Start both with the same --block-size"
            )
        limit = request.num_prompt_tokens - self._decoder_token_count
        if remote.remote_num_tokens > limit and not self._keeps_all_tokens:
            return (
                f"the prefiller's state is at token {remote.remote_num_tokens}, and this engine"
                f" must compute from token {limit}"
            )
        return ""
