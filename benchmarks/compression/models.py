"""Runs real models as if on two tensor-parallel ranks, in one process."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
# The layers whose input is split between the ranks, so that their output is an all-reduce.
_ROW_PARALLEL_SUFFIXES = ("o_proj", "down_proj", "c_proj")
_TEXT_PATH = Path("/usr/share/common-licenses/GPL-3")


def load_model(name):
    """The weights are bf16 values, but the CPU multiplies much faster in fp32."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).float().eval()


def load_tokens(name, sequence_count, sequence_length):
    text = " ".join(_TEXT_PATH.read_text().split())
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return torch.tensor(tokens[: sequence_count * sequence_length]).view(sequence_count, -1)


@torch.inference_mode()
def compute_logits(model, tokens, all_reduce):
    """`all_reduce(partial_sums)` gets both ranks' bf16 outputs of each row-parallel layer."""

    def make_forward(layer):
        weight = layer.weight if isinstance(layer, Conv1D) else layer.weight.T

        def forward(x):
            parts = zip(x.chunk(2, -1), weight.chunk(2), strict=True)
            total = all_reduce([(inputs @ weights).bfloat16() for inputs, weights in parts]).float()
            return total if layer.bias is None else total + layer.bias

        return forward

    for name, layer in model.named_modules():
        if name.endswith(_ROW_PARALLEL_SUFFIXES):
            layer.forward = make_forward(layer)
    return model(tokens, use_cache=False).logits


def collect_partial_sums(name, token_count):
    """Return each rank's inputs to the all-reduces of one prefill, concatenated in layer order."""
    partial_sums = []

    def record(parts):
        partial_sums.append(torch.stack(parts).flatten(1))
        return parts[0] + parts[1]

    compute_logits(load_model(name), load_tokens(name, 1, token_count), record)
    return torch.cat(partial_sums, 1)
