"""The `allrail` command."""

import click

from allrail.cli import bench, doctor, status, weights


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="allrail")
def main() -> None:
    """A multi-rail collective transport for tensor-parallel LLM serving."""


main.add_command(bench.bench)
main.add_command(weights.serve)
main.add_command(weights.pull)
main.add_command(weights.token)
main.add_command(doctor.doctor)
main.add_command(status.status)
