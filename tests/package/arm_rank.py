"""Rank 1 of test_arm_wheel.py. It runs under emulation, with only the wheel installed."""

import importlib.util
import platform
import sys
from multiprocessing.connection import Connection

import ml_dtypes
import numpy as np

import allrail
from allrail import _core, gpu

IDENTITY = allrail.Identity(model="arm-wheel")


def make_input(rank, dtype):
    return np.random.default_rng(rank).standard_normal((300, 1001)).astype(dtype)


def run_rank(rank, connection, transport):
    """Return the results of some collectives, and the weights that rank 1 pulled from rank 0."""

    def exchange(payload):
        connection.send(payload)
        return [payload, connection.recv()][:: 1 if rank == 0 else -1]

    results = {}
    with allrail.Group(rank, 2, exchange, config=allrail.Config(transport=transport)) as group:
        for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
            results[np.dtype(dtype).name] = group.all_reduce(make_input(rank, dtype))
        results["gathered"] = group.all_gather(np.array([rank]))
        results["normalized"], _ = group.all_reduce_rms_norm(
            make_input(rank, np.float32), make_input(2, np.float32), make_input(3, np.float32)[0]
        )
        results["transports"] = {link["transport"] for link in group.stats()["links"]}
    weights = {"weight": make_input(rank, np.float32)}
    with allrail.Node("127.0.0.1:0") as node:
        if rank == 0:
            node.publish(IDENTITY, weights)
        address = exchange(node.address)[0]
        if rank == 1:
            node.pull(IDENTITY, into=weights, sources=[address])
        exchange(None)
    return results | weights


def describe_build():
    try:
        cuda_status = f"opened {gpu.open_gpu(0).name}"
    except allrail.AllrailError as error:
        cuda_status = str(error)
    return {
        "machine": platform.machine(),
        "extension": _core.__file__,
        "has_verbs": hasattr(_core, "VerbsConnector"),
        "has_torch": importlib.util.find_spec("torch") is not None,
        "cuda_status": cuda_status,
    }


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent_connection:
        parent_connection.send(describe_build())
        for transport_name in sys.argv[2:]:
            parent_connection.send(run_rank(1, parent_connection, transport_name))
