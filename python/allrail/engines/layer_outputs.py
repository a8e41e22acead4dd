"""Compares the layer outputs of two replicas, to detect weights that a pull did not copy.

A full forward pass needs a KV cache and every rank, and neither is available while a model loads.
Each matrix multiplication therefore runs separately, with the kernel that inference will use.
"""

import math
from collections.abc import Collection
from typing import Any

import torch

# Keyed by layer name. The value is None if the layer cannot run in isolation.
type LayerOutputs = dict[str, list[float] | None]

_ROW_COUNT = 2
_SAMPLE_COUNT = 32
# A non-deterministic summation order causes a far smaller error. Unrelated weights give about 1.4.
_MAX_RELATIVE_ERROR = 0.05


def _get_input_size(layer: Any) -> int | None:
    if not hasattr(getattr(layer, "quant_method", None), "apply"):
        return None
    if any(cls.__name__ == "ParallelLMHead" for cls in type(layer).__mro__):
        return int(layer.embedding_dim)
    size = getattr(layer, "input_size_per_partition", None) or getattr(layer, "input_size", None)
    return size if isinstance(size, int) else None


def _run_layer(layer: Any, input_size: int, device: torch.device) -> list[float] | None:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(
        _ROW_COUNT, input_size, generator=generator, dtype=torch.float32, device="cpu"
    )
    try:
        inputs = inputs.to(device, layer.params_dtype)
        outputs = layer.quant_method.apply(layer, inputs, None).float().flatten()
    except Exception:  # The layer's kernel needs state that the engine initializes later.
        return None
    # Each sample is the sum of a range of outputs, so that every output affects a sample.
    padded = torch.nn.functional.pad(outputs, (0, -outputs.numel() % _SAMPLE_COUNT))
    return list(padded.view(_SAMPLE_COUNT, -1).sum(1).tolist())


def run_layers(model: Any, device: torch.device, excluded: Collection[str] = ()) -> LayerOutputs:
    with torch.no_grad():
        return {
            name: _run_layer(layer, input_size, device)
            for name, layer in model.named_modules()
            if name not in excluded and (input_size := _get_input_size(layer))
        }


def find_different_layer(expected: LayerOutputs, actual: LayerOutputs) -> str | None:
    return next(
        (name for name, values in actual.items() if not _is_close(expected.get(name), values)), None
    )


def _is_close(expected: list[float] | None, actual: list[float] | None) -> bool:
    if expected is None or actual is None or len(expected) != len(actual):
        return expected == actual
    is_identical = repr(expected) == repr(actual)  # Unlike a distance, this accepts equal NaNs.
    tolerance = _MAX_RELATIVE_ERROR * math.hypot(*expected)
    return is_identical or math.dist(expected, actual) <= tolerance
