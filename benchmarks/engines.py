"""Whole engines at TP=2 on the CPU, with and without allrail: decode rate and time to first token.

It runs in the environment that `scripts/test-engines` makes.
"""

import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

from benchmarks.report import ROOT, format_number, print_table

RAIL_LIMIT_MBPS = 1000
PROMPT_LENGTH, TOKEN_COUNT, REQUEST_COUNT = 128, 32, 5
ENGINE_PYTHON = ROOT / "build/engines/bin/python"


def measure_request(server, first_token):
    """Return the tokens per second after the first, and the milliseconds to the first."""
    prompt = list(range(first_token, first_token + PROMPT_LENGTH))  # No prefix is cached.
    start_time = time.perf_counter()
    times = [time.perf_counter() for _ in server.stream_completion(prompt, TOKEN_COUNT)]
    return (TOKEN_COUNT - 1) / (times[-1] - times[0]), (times[0] - start_time) * 1e3


def measure_engine(server_type, start_nodes, model, flags, host_count, environment):
    from harness.network import Network
    from harness.servers import add_management_network

    with Network() as network, ExitStack() as stack:
        if host_count == 1:
            server = server_type(network, model, *flags, environment=environment)
            stack.enter_context(server)
        else:
            add_management_network(network.add_rails(2))
            for interface in ("rail0", "rail1"):
                network.limit_rate(interface, RAIL_LIMIT_MBPS)
            # Gloo gets both rails too. With allrail it carries none of the model's tensors.
            environment |= {"GLOO_SOCKET_IFNAME": "rail0,rail1", "ALLRAIL_IFNAME": "rail"}
            nodes = start_nodes(network, model, *flags, environments=[environment] * 2)
            server = stack.enter_context(nodes)[0]
        server.wait_until_ready()
        samples = [measure_request(server, 100 + index) for index in range(REQUEST_COUNT + 1)]
    return [statistics.median(values) for values in zip(*samples[1:], strict=True)]


def measure_rows():
    from harness.models import download_model
    from harness.sglang_server import SglangServer, start_sglang_nodes
    from harness.vllm_server import VllmServer, start_vllm_nodes

    engines = {
        "vLLM": (VllmServer, start_vllm_nodes, "EleutherAI/pythia-70m", "-tp=2"),
        "SGLang": (SglangServer, start_sglang_nodes, "distilbert/distilgpt2", "--tp=2"),
    }
    for name, (server_type, start_nodes, model_name, flag) in engines.items():
        model = download_model(model_name)
        for host_count, layout in enumerate(["one host", f"2 x {RAIL_LIMIT_MBPS} Mb/s"], 1):
            (stock_rate, stock_ms), (rate, ms) = (
                measure_engine(server_type, start_nodes, model, [flag], host_count, environment)
                for environment in ({}, {"ALLRAIL_ENABLE": "1"})
            )
            values = stock_rate, rate, rate / stock_rate, stock_ms, ms
            yield [f"{name}, {model_name.partition('/')[2]}, {layout}", *map(format_number, values)]


def main():
    if not ENGINE_PYTHON.exists():
        print("Skipped: run `make test-engines` first, which installs the engines.")
        return
    output = subprocess.check_output([ENGINE_PYTHON, "-m", __name__], cwd=ROOT)
    heading = [
        "TP=2",
        "Stock, tokens/s",
        "allrail",
        "Ratio",
        "Stock, ms to first token",
        "allrail, ms",
    ]
    print_table(heading, json.loads(output.splitlines()[-1]))


if __name__ == "__main__":
    json.dump(list(measure_rows()), sys.stdout)
