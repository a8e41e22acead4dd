"""The codec's throughput, and all-reduces of a real model's tensors on rate-limited rails."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from allrail import _core
from benchmarks.compression import models
from benchmarks.launch import run_mpi_module
from benchmarks.report import format_number, format_size, print_table

RAIL_LIMITS = [(800, 800), (2500, 2500)]  # Mb/s.
SIZES = [1 << 20, 1_900_000, 7_000_000, 24 << 20]
COMPRESSIONS = ("auto", "int8", "int6")
CHUNK_SIZE = 256 << 10


def make_incompressible(count):
    """Finite bf16 values with uniform exponents, whose sums are finite too."""
    bits = np.random.default_rng(0).integers(0, 1 << 16, (2, count), np.uint16) & 0xBFFF
    return torch.from_numpy(bits).view(torch.bfloat16)


def print_codec_rates(tensors):
    rows = []
    for name, tensor, compression in tensors:
        trials = [_core.time_codec(tensor, compression, CHUNK_SIZE) for _ in range(5)]
        size, encode_seconds, decode_seconds = np.min(trials, 0)
        rates = [
            format_number(tensor.nbytes / time / 1e9) for time in (encode_seconds, decode_seconds)
        ]
        if size == tensor.nbytes:
            rates[1] = "sent raw"
        rows.append([f"{name}, {compression}", f"{tensor.nbytes / size:.2f}", *rates])
    print_table(
        [f"One core, {_core.INSTRUCTION_SET}", "Ratio", "Encode, GB/s", "Decode, GB/s"], rows
    )


def compare_on_rails(directory, limits):
    cases = [("activations", size, ["none", *COMPRESSIONS]) for size in SIZES]
    cases.append(("incompressible", SIZES[0], ["none", "auto"]))
    (directory / "cases.json").write_text(json.dumps(cases))
    command = f"benchmarks.compression.ranks {directory}"
    results = run_mpi_module("Open MPI", "", command, directory, rail_limits=limits)
    return [
        [
            f"{limits[0]} + {limits[1]}, {format_size(size)} of {name}",
            *(format_number(times[baseline] * 1e3) for baseline in ("none", "Open MPI")),
            *(
                f"{times['none'] / times[mode]:.2f} / {times['Open MPI'] / times[mode]:.2f}"
                if mode in times
                else ""
                for mode in COMPRESSIONS
            ),
        ]
        for (name, size, _), times in zip(cases, results, strict=True)
    ]


def main():
    activations = models.collect_partial_sums(models.MODELS[0], 512)
    incompressible = make_incompressible(activations.shape[1])
    weights = torch.cat(
        [
            x.detach().flatten()
            for x in models.load_model(models.MODELS[0]).model.layers[12:16].parameters()
        ]
    )
    print_codec_rates(
        [
            *(("bf16 activations", activations[0], mode) for mode in ("lossless", "int8", "int6")),
            ("bf16 weights", weights.bfloat16(), "lossless"),
            ("fp16 activations", activations[0].half(), "lossless"),
            ("fp32 activations", activations[0].float(), "lossless"),
            ("incompressible", incompressible[0], "lossless"),
        ]
    )
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        directory = Path(name)
        np.save(directory / "activations.npy", activations.view(torch.uint16).numpy())
        np.save(directory / "incompressible.npy", incompressible.view(torch.uint16).numpy())
        rows = [row for limits in RAIL_LIMITS for row in compare_on_rails(directory, limits)]
    speed_ups = [f"{mode}: times none / Open MPI" for mode in COMPRESSIONS]
    print_table(["Rails in Mb/s, all-reduce", "none, ms", "Open MPI, ms", *speed_ups], rows)
