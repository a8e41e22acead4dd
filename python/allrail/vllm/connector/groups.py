"""Selects the blocks of each KV cache group that a transfer needs."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import clip_ssm_state_blocks
from vllm.v1.core import single_type_kv_cache_manager as managers

from allrail.errors import ConfigError

_NULL_BLOCK_ID = 0  # Takes the position of a block that is outside the attention window.
_STATE_MANAGERS = (managers.MambaManager, managers.CircularBufferManager)
_WINDOW_MANAGERS = (managers.SlidingWindowManager, managers.ChunkedLocalAttentionManager)


class CacheGroup:
    """The layers that share a block table."""

    def __init__(self, group: Any) -> None:
        manager = group.manager_cls
        supported_managers = (managers.FullAttentionManager, *_WINDOW_MANAGERS, *_STATE_MANAGERS)
        if group.host_resident or not issubclass(manager, supported_managers):
            raise ConfigError(
                f"AllrailConnector does not support the KV cache of a {manager.__name__}"
            )
        is_state = issubclass(manager, _STATE_MANAGERS)
        self.block_size: int = 0 if is_state else group.block_size  # As in OfferedGroup.
        # Otherwise the blocks can continue a request only from the token after the last computed.
        self.keeps_all_tokens = issubclass(manager, managers.FullAttentionManager)
        self._scratch_block_count = getattr(
            group.manager_config.params, "num_speculative_blocks", 0
        )

    def select_blocks(
        self, table: list[int], start_token: int, end_token: int
    ) -> tuple[int, list[int]]:
        """Returns the first position and the IDs of the blocks that hold tokens of this range."""
        if not self.block_size:
            return 0, clip_ssm_state_blocks(table, self._scratch_block_count)
        end = -(-end_token // self.block_size)
        blocks = table[start_token // self.block_size : end]
        null_count = next(
            (index for index, block in enumerate(blocks) if block != _NULL_BLOCK_ID), len(blocks)
        )
        return start_token // self.block_size + null_count, blocks[null_count:]


def has_null_block(blocks: list[int]) -> bool:
    return _NULL_BLOCK_ID in blocks
