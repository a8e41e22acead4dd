import json

import click

from benchmarks import (
    blocks,
    chaos,
    compression,
    diagnostics,
    directories,
    engines,
    experts,
    failover,
    gpu,
    health,
    interfaces,
    peers,
    pull,
    pull_compression,
    rails,
    regroup,
    report,
    rms_norm,
    updates,
    verbs,
)

BENCHMARKS = {
    "peers": peers.compare_two_ranks,
    "ranks": peers.compare_more_ranks,
    "extremes": peers.compare_extreme_sizes,
    "interfaces": interfaces.main,
    "rms_norm": rms_norm.main,
    "engines": engines.main,
    "experts": experts.main,
    "rails": rails.main,
    "hosts": rails.compare_more_hosts,
    "ring": rails.measure_ring,
    "compression": compression.measure_speed,
    "accuracy": compression.measure_accuracy,
    "verbs": verbs.main,
    "pull": pull.main,
    "pull_sizes": pull.measure_sizes_and_rails,
    "pull_compression": pull_compression.main,
    "updates": updates.main,
    "directories": directories.main,
    "blocks": blocks.main,
    "health": health.main,
    "diagnostics": diagnostics.main,
    "gpu": gpu.main,
    "failover": failover.main,
    "regroup": regroup.main,
    "chaos": chaos.main,
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
def main(names):
    """Run the named benchmarks, or all. Each prints tables, and writes JSON to build/bench."""
    report.OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in names or BENCHMARKS:
        print(f"\n## {name}\n", flush=True)
        report.RECORD.clear()
        BENCHMARKS[name]()
        (report.OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(report.RECORD, indent=1))


main()
