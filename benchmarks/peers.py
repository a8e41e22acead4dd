"""Collectives called from Python: allrail, Open MPI, Intel MPI, MPICH, gloo and the lower bound.

The physical placement of the two cores varies between runs, and so do the times. allrail therefore
alternates with each library in the same processes, and only ratios within one run are compared.
"""

from statistics import geometric_mean

from benchmarks import plot
from benchmarks.comparison import Case
from benchmarks.launch import SETTINGS, run_comparison
from benchmarks.report import RECORD, format_number, format_size, print_table

SIZES = sorted([256 << shift for shift in range(0, 19, 2)] + [48 << 10])
FEWER_SIZES = [256, 4 << 10, 48 << 10, 256 << 10, 1 << 20, 16 << 20]
OTHER_COLLECTIVES = ("all_gather", "reduce_scatter", "all_to_all", "broadcast")


def compare_backends(transport, cases, *, rank_count=2, with_lower_bound=False, libraries=None):
    """Return a row for each case and run, with the times of allrail, a baseline and the bound."""
    runs = [(library, flags, "mpi") for library, flags in SETTINGS[transport]]
    rows = []
    for library, flags, baseline in [*runs, (*SETTINGS[transport][0], "gloo")]:
        name = library if baseline == "mpi" else baseline
        if libraries and name not in libraries:
            continue
        backends = [
            "allrail",
            baseline,
            *["lower_bound"] * (with_lower_bound and baseline == "mpi"),
        ]
        results = run_comparison(library, flags, transport, backends, cases, rank_count=rank_count)
        run_fields = {"transport": transport, "ranks": rank_count, "peer": name, "flags": flags}
        for case, times in zip(cases, results, strict=True):
            times["baseline"] = times.pop(baseline)
            ratio = times["baseline"]["median"] / times["allrail"]["median"]
            rows.append(run_fields | case._asdict() | times | {"ratio": ratio})
    RECORD.setdefault("runs", []).extend(rows)
    return rows


def find_closest_run(rows, case):
    """Return the run of `case` with the lowest ratio of baseline time to allrail's time."""
    case_rows = (row for row in rows if (row["collective"], row["size"]) == case[:2])
    return min(case_rows, key=lambda row: row["ratio"])


def print_times(title, rows, cases):
    def format_times(times):
        return f"{format_number(times['median'])} ({format_number(times['p99'])})"

    table_rows = []
    for case in cases:
        row = find_closest_run(rows, case)
        lower_bound = format_number(row["lower_bound"]["median"]) if "lower_bound" in row else ""
        name = format_size(case.size) if case.collective != "decode" else "Decode step"
        table_rows.append(
            [
                name,
                format_times(row["allrail"]),
                row["peer"],
                format_times(row["baseline"]),
                f"{row['ratio']:.2f}",
                lower_bound,
            ]
        )
    print_table(
        [title, "allrail, us (p99)", "Best peer", "Its us (p99)", "Ratio", "Lower bound, us"],
        table_rows,
    )


def print_ratios(title, sizes, ratios_by_label):
    """`ratios_by_label` maps each row's label to its ratios, in the order of `sizes`."""
    print_table(
        [title, *map(format_size, sizes), "Geometric mean"],
        [
            [name, *(f"{ratio:.2f}" for ratio in (*ratios, geometric_mean(ratios)))]
            for name, ratios in ratios_by_label.items()
        ],
    )


def compare_two_ranks():
    all_reduce_cases = [Case("all_reduce", size) for size in SIZES]
    other_cases = [
        Case(name, size) for name in OTHER_COLLECTIVES for size in [*FEWER_SIZES, 64 << 20]
    ]
    decode, ratios_by_label, all_rows = Case("decode", 10 << 10), {}, []
    for transport in SETTINGS:
        cases = [*all_reduce_cases, *other_cases, decode]
        rows = compare_backends(transport, cases, with_lower_bound=True)
        all_rows += rows
        print_times(f"All-reduce, {transport}", rows, [*all_reduce_cases, decode])
        mean = geometric_mean(find_closest_run(rows, case)["ratio"] for case in all_reduce_cases)
        print(f"Geometric mean of the all-reduce ratios on {transport}: {mean:.2f}\n")
        for name in OTHER_COLLECTIVES:
            ratios = [
                find_closest_run(rows, case)["ratio"]
                for case in other_cases
                if case.collective == name
            ]
            ratios_by_label[f"{name}, {transport}"] = ratios
    print_ratios("Against the best peer", [*FEWER_SIZES, 64 << 20], ratios_by_label)
    plot.plot_ratios([row for row in all_rows if row["collective"] == "all_reduce"])


def compare_more_ranks():
    cases, ratios_by_label = [Case("all_reduce", size) for size in FEWER_SIZES], {}
    for transport in SETTINGS:
        for rank_count in (3, 4, 8):
            rows = compare_backends(transport, cases, rank_count=rank_count)
            ratios_by_label[f"{rank_count} ranks, {transport}"] = [
                find_closest_run(rows, case)["ratio"] for case in cases
            ]
    print_ratios("All-reduce against the best peer", FEWER_SIZES, ratios_by_label)


def compare_extreme_sizes():
    sizes = [8, 1004, 100_004, 3_000_012, 256 << 20, 1 << 30]
    cases, ratios_by_label = [Case("all_reduce", size) for size in sizes], {}
    for transport in SETTINGS:
        rows = compare_backends(transport, cases)
        ratios_by_label[transport] = [find_closest_run(rows, case)["ratio"] for case in cases]
    print_ratios("All-reduce against the best peer", sizes, ratios_by_label)
