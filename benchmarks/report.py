"""Prints Markdown tables, and records them for the benchmark's JSON file."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "build/bench"
RECORD = {}


def print_table(heading, rows):
    RECORD.setdefault("tables", []).append([dict(zip(heading, row, strict=True)) for row in rows])
    for row in (heading, ["---", *["--:"] * (len(heading) - 1)], *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def format_size(size):
    units = ((30, "GiB"), (20, "MiB"), (10, "KiB"))
    return next(
        (f"{size >> shift} {unit}" for shift, unit in units if size % (1 << shift) == 0),
        f"{size:,} B",
    )


def format_number(value):
    """Format with three significant digits, or with all digits before the decimal point."""
    return f"{value:,.{int(value < 99.95) + int(value < 9.995)}f}"
