"""Describes SGLang's KV and state buffers as the sections of a sharded cache.

Section 0 has the KV pages, and section i + 1 has SGLang's state entry i.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import sglang
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_disagg, get_memory, get_parallel

from allrail.engines.identity import identify
from allrail.engines.kv import Sections
from allrail.errors import ConfigError
from allrail.transfer.manifest.identity import Identity

# For these types, both engines list the same rows in the same order.
_SUPPORTED_STATE_TYPES = (
    StateType.MAMBA,
    StateType.SWA,
    StateType.DSA,
    StateType.BLOCK_SCALE,
    StateType.BLOCK_SCALE_SWA,
)


def check_settings(args: Any) -> None:
    parallel, memory, disagg = get_parallel(), get_memory(), get_disagg()
    unsupported = {
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-hisparse": memory.enable_hisparse,
        "--disaggregation-enable-kv-checksum": disagg.disaggregation_enable_kv_checksum,
        "--disaggregation-decode-allocation-policy=prefill_complete": (
            disagg.disaggregation_decode_allocation_policy != "early"
        ),
        "SGLANG_DISAGG_STAGING_BUFFER": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
        "SGLANG_MOONCAKE_CUSTOM_MEM_POOL": envs.SGLANG_MOONCAKE_CUSTOM_MEM_POOL.get(),
        **{
            f"the {each.value} state of this model": each not in _SUPPORTED_STATE_TYPES
            for each in args.state_types
        },
    }
    if names := [name for name, is_used in unsupported.items() if is_used]:
        raise ConfigError(f"the allrail transfer backend does not support {', '.join(names)}")


def describe_cache(manager: Any, queue: Any) -> tuple[Identity, Sections]:
    """`queue` is the scheduler's bootstrap or preallocation queue."""
    model, args = queue.scheduler.model_config, manager.kv_args
    identity = identify(
        model.model_path,
        model.revision,
        model.hf_config,
        torch.device(queue.token_to_kv_pool.device),
        kind="kv",
        rank=manager.attn_tp_rank,
        size=manager.attn_tp_size,
        quantization=model.quantization,
        settings={
            "sglang": sglang.__version__,
            "dtype": model.dtype,
            "kv_cache_dtype": args.kv_cache_dtype_str,
            "page_size": args.page_size,
        },
    )
    pools = queue.token_to_kv_pool, queue.draft_token_to_kv_pool
    return identity, list_sections(args, *pools, manager.attn_tp_size, get_parallel().pp_group)


def list_sections(
    args: Any, pool: Any, draft_pool: Any, tp_size: int, pp_group: Any
) -> list[dict[str, Any]]:
    """Returns byte tensors of shape [pages, heads, ...]. All pipeline stages call this together."""
    device = torch.device(pool.device)
    if device.type != "cpu":
        device = torch.device(device.type, args.gpu_id)
    buffers = _wrap_buffers(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens, device)
    target_count = len(buffers) - args.num_draft_entries
    # Each entry is a section index, a label, the buffers and the pool that they belong to.
    entries = [
        (0, "kv", buffers[:target_count], _find_view(pool, IdSpaceKind.FULL)),
        (0, "draft", buffers[target_count:], _find_view(draft_pool, IdSpaceKind.FULL)),
    ]
    sections: list[dict[str, Any]] = [{} for _ in range(len(args.state_types) + 1)]
    for index, state_type in enumerate(args.state_types):
        label = f"{state_type.value} state {index}"
        buffers = _wrap_buffers(
            args.state_data_ptrs[index],
            args.state_data_lens[index],
            args.state_item_lens[index],
            device,
        )
        if state_type == StateType.MAMBA:
            sections[index + 1] = _name_recurrent_states(label, buffers, args, index, tp_size)
        else:
            view = (
                _find_view(pool, IdSpaceKind.SLIDING_WINDOW)
                if state_type == StateType.SWA
                else None
            )
            entries.append((index + 1, label, buffers, view))
    stage = pp_group.rank_in_group
    layer_counts = pp_group.all_gather_object(
        {label: view.layer_num for _, label, _, view in entries if view}
    )
    for index, label, buffers, view in entries:
        first_layer = sum(counts.get(label, 0) for counts in layer_counts[:stage])
        # A buffer of unknown layout is copied whole, from the same pipeline stage.
        sections[index] |= _name_layers(label, buffers, view, first_layer) or {
            f"{label}, stage {stage} of {len(layer_counts)}, buffer {number}": each[:, None]
            for number, each in enumerate(buffers)
        }
    return [{name: each for name, each in section.items() if each.numel()} for section in sections]


def _wrap_buffers(
    addresses: Sequence[int], sizes: Sequence[int], item_sizes: Sequence[int], device: torch.device
) -> list[torch.Tensor]:
    """Returns [items, bytes] views of memory that SGLang's pools keep until the process exits."""
    buffers = []
    for address, size, item_size in zip(addresses, sizes, item_sizes, strict=True):
        storage = torch._C._construct_storage_from_data_pointer(address, device, size)  # noqa: SLF001
        shape = (size // item_size if item_size else 0, item_size)
        buffers.append(torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, shape))
    return buffers


def _find_view(pool: Any, kind: Any) -> Any:
    """Returns the pool that holds the layers of `kind`, or None."""
    if pool is None or pool.layer_router.sub_pool(kind) is None:
        return None
    return pool.layer_router.view(kind)


def _name_layers(
    label: str, buffers: list[torch.Tensor], view: Any, first_layer: int
) -> dict[str, Any]:
    """Returns nothing unless the layout of `view` is known."""
    if type(view) is MHATokenToKVPool and view.kv_cache_layout == "nhd":
        components, shape = ["keys", "values"], (view.page_size, view.head_num, -1)
    elif isinstance(view, MLATokenToKVPool):
        components, shape = ["latents"], (1, 1, -1)
    else:
        return {}
    names = list(itertools.product(components, range(first_layer, first_layer + view.layer_num)))
    if len(names) != len(buffers):
        return {}
    return {
        f"{label} layer {layer} {component}": each.unflatten(1, shape).transpose(1, 2)
        for (component, layer), each in zip(names, buffers, strict=True)
    }


def _name_recurrent_states(
    label: str, buffers: list[torch.Tensor], args: Any, state_index: int, tp_size: int
) -> dict[str, Any]:
    """A convolution state concatenates parts that are sharded separately.

    If the model does not declare those parts, no state is divided, so the TP sizes must be equal.
    """
    all_parts = args.state_conv_shard_groups[state_index]
    occurrences: Counter[int] = Counter()
    tensors = {}
    for index, (buffer, layer) in enumerate(
        zip(buffers, args.state_layer_ids[state_index], strict=True)
    ):
        name = f"{label} layer {layer} tensor {occurrences[layer]}"
        occurrences[layer] += 1
        channel_count = args.state_dim_per_tensor[state_index][index] if any(all_parts) else 0
        sizes = (
            [size // tp_size for size in all_parts[index] or [channel_count * tp_size]]
            if channel_count
            else []
        )
        if not sizes or sum(sizes) != channel_count:
            tensors[name] = buffer[:, None]
            continue
        row_count = args.state_slice_outer_counts[state_index][index]
        channels = buffer.unflatten(1, (row_count, channel_count, -1)).transpose(1, 2)
        tensors |= {
            f"{name} part {part}": each for part, each in enumerate(channels.split(sizes, 1))
        }
    return tensors
