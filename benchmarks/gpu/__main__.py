"""Times the kernels. All ranks share one GPU, as streams of one process."""

import os

import click

# Streams that share a hardware queue would run the ranks one after another.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import torch

from benchmarks.gpu import all_reduce, compression, other_calls, timing, transfers

SECTIONS = {
    "latency": all_reduce.compare_latency,
    "decode": all_reduce.compare_decode_step,
    "launch": all_reduce.compare_launch_costs,
    "bandwidth": all_reduce.compare_bandwidth,
    "nic": all_reduce.compare_on_nic_model,
    "collectives": other_calls.compare_collectives,
    "compression": compression.compare_compressions,
    "transfers": transfers.time_transfers,
    "sockets": all_reduce.compare_on_sockets,
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SECTIONS)))
def main(names):
    """Run the named sections, or all."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
    assert timing.kernels.load_kernels() == 0
    for name in names or SECTIONS:
        SECTIONS[name]()
    os._exit(0)  # The copies of NCCL cannot be unloaded in order.


main()
