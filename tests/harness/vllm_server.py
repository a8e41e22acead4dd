"""`vllm serve` from the official release, on the CPU."""

from contextlib import ExitStack, contextmanager

from harness.servers import Server, get_management_address

# vLLM takes the last value of a repeated flag, so a test's flags override these.
_DEFAULT_FLAGS = [
    "--worker-cls=harness.vllm_shim.Worker",
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=256",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=256",
    f"--kv-cache-memory-bytes={32 << 20}",
    '--compilation-config={"custom_ops": ["none"]}',
]


class VllmServer(Server):
    base_environment = {  # noqa: RUF012
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_NO_USAGE_STATS": "1",
    }
    preloaded_modules = ("harness.vllm_preload",)
    ready_message = "Application startup complete"

    def build_arguments(self, flags):
        command = ["vllm.entrypoints.cli.main", "serve", self.model, f"--port={self.port}"]
        # More than one API server, the default with data parallelism, would not be forked.
        api_flags = [] if "--headless" in flags else ["--api-server-count=1"]
        return [*command, *_DEFAULT_FLAGS, *api_flags, *flags]

    def get_host_environment(self):
        return super().get_host_environment() | {"VLLM_HOST_IP": self.get_address()}


@contextmanager
def start_vllm_nodes(network, model, *flags, environments, **options):
    """Start one engine across hosts, one for each of `environments`, and yield their servers.

    The network needs `add_management_network`. The first server answers requests.
    """
    flags = [f"--nnodes={len(environments)}", f"--master-addr={get_management_address(0)}", *flags]
    with ExitStack() as stack:
        servers = []
        for host, environment in enumerate(environments):
            node_flags = [*flags, f"--node-rank={host}", *(["--headless"] if host else [])]
            server = VllmServer(
                network, model, *node_flags, host=host, environment=environment, **options
            )
            servers.append(stack.enter_context(server))
        yield servers
