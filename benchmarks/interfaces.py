"""Compares the calling interfaces and dtypes on two ranks. Each table comes from one run."""

from benchmarks.comparison import Case
from benchmarks.launch import SETTINGS, run_comparison
from benchmarks.peers import OTHER_COLLECTIVES
from benchmarks.report import RECORD, format_number, format_size, print_table

SIZES = [264, 10_000, 61_440, 3_000_000, 50_000_000]
INTERFACES = {
    "allrail": "NumPy",
    "allrail, tensors": "torch tensors",
    "allrail, torch.distributed": "torch.distributed",
    "allrail, bfloat16": "NumPy, bf16",
    "allrail, float16": "NumPy, fp16",
}


def main():
    collectives = ("all_reduce", *OTHER_COLLECTIVES)
    cases = [Case(collective, size) for collective in collectives for size in SIZES]
    for transport, settings in SETTINGS.items():
        results = RECORD[transport] = run_comparison(
            *settings[0], transport, list(INTERFACES), cases
        )
        rows = []
        for index, collective in enumerate(collectives):
            collective_results = results[index * len(SIZES) :][: len(SIZES)]
            rows += [
                [
                    f"{collective}, {label}",
                    *(format_number(result[backend]["median"]) for result in collective_results),
                ]
                for backend, label in INTERFACES.items()
                if backend in collective_results[0]
            ]
        print_table([f"Median us a call, {transport}", *map(format_size, SIZES)], rows)
