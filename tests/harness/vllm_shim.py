"""PyTorch versions of the CPU kernels that vLLM's official CUDA wheel lacks.

Only computation is replaced, never communication. Supports causal attention, short convolutions,
unquantized weights and caches, SiLU experts and greedy sampling.
"""

import torch
from torch.nn import functional

from vllm.v1.worker import cpu_worker  # isort: skip  # vLLM requires this import first.

from vllm import _cpu_ops
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.v1.worker.gpu.sample import sampler


class Worker(cpu_worker.CPUWorker):
    """With `--worker-cls` set to this class, every worker imports this module."""


def store_keys_and_values(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """The caches have the shape [block, head, token, channel]. Padding has a negative slot."""
    is_token = slot_mapping >= 0
    slots, block_size = slot_mapping[is_token], key_cache.size(2)
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2)[slots // block_size, slots % block_size] = rows[: len(is_token)][
            is_token
        ]


def compute_paged_attention(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    sliding_window,
    **_,
):
    block_size = key_cache.size(2)
    for blocks, length, start, end in zip(
        block_table, seq_lens.tolist(), query_start_loc, query_start_loc[1:], strict=False
    ):
        if start == end:
            continue
        positions = torch.arange(length)
        index = blocks[positions // block_size], slice(None), positions % block_size
        distances = positions[start - end :, None] - positions
        window = sliding_window if sliding_window > 0 else length
        output[start:end] = functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1),
            key_cache[index].transpose(0, 1),
            value_cache[index].transpose(0, 1),
            attn_mask=(distances >= 0) & (distances < window),
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def update_convolution(x, states, weight, bias, activation, state_indices, *_):
    """Advance the convolution state of each sequence by one token."""
    state = states[state_indices]
    output = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[state_indices] = state
    return output[..., 0]


def apply_experts(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
    """Sum the weighted outputs of this rank's experts. A negative id selects no expert."""
    if expert_map is not None:
        topk_ids = torch.where(topk_ids >= 0, expert_map[topk_ids.long()], -1)
    result = torch.zeros_like(hidden_states)  # `output` may alias `hidden_states`.
    for expert, (gate_up_weight, down_weight) in enumerate(zip(w1, w2, strict=True)):
        rows, columns = torch.where(topk_ids == expert)
        gate, up = functional.linear(hidden_states[rows], gate_up_weight).chunk(2, -1)
        expert_output = functional.linear(functional.silu(gate) * up, down_weight)
        result.index_add_(0, rows, (expert_output * topk_weights[rows, columns, None]).to(result))
    output.copy_(result)


_cpu_ops.cpu_attn_reshape_and_cache = store_keys_and_values
_cpu_ops.cpu_attention_with_kv_cache = compute_paged_attention
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
causal_conv1d.causal_conv1d_update_cpu_vec = update_convolution
cpu_moe.CPUUnquantizedExperts.apply = apply_experts
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
# Triton's interpreter would spend most of each step in the sampler.
sampler.gumbel_sample = lambda logits, *_, **__: logits.argmax(dim=-1)
torch.ops._C.cpu_topk_topp_exact = torch.ops._C.init_cpu_memory_env = lambda *_: None
# vLLM otherwise requires one NUMA node for each data-parallel rank on a host.
cpu_worker.get_worker_memory_nodes = lambda _: [0]
