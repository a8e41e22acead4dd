"""SGLang's server from the official release, on the CPU."""

from contextlib import ExitStack, contextmanager
from pathlib import Path

import safetensors.torch
import transformers

from harness.models import download_model
from harness.servers import Server, get_management_address

# SGLang takes the last value of a repeated flag, so a test's flags override these.
_DEFAULT_FLAGS = [
    "--device=cpu",
    "--attention-backend=torch_native",
    "--dtype=float32",
    "--context-length=256",
    "--max-total-tokens=1024",
    "--max-running-requests=4",
    "--disable-overlap-schedule",
    "--skip-server-warmup",
    "--sleep-on-idle",
    "--host=127.0.0.1",
]


class SglangServer(Server):
    preloaded_modules = ("harness.sglang_preload",)
    ready_message = "The server is fired up"

    def build_arguments(self, flags):
        command = ["harness.sglang_cpu", f"--model-path={self.model}", f"--port={self.port}"]
        return [*command, *_DEFAULT_FLAGS, *flags]

    def get_host_environment(self):
        return super().get_host_environment() | {"SGLANG_HOST_IP": self.get_address()}


@contextmanager
def start_sglang_nodes(network, model, *flags, environments, **options):
    """Start one engine across hosts, one for each of `environments`, and yield their servers.

    The network needs `add_management_network`. The first server answers requests.
    """
    address = f"{get_management_address(0)}:5000"
    flags = [*flags, f"--nnodes={len(environments)}", f"--dist-init-addr={address}"]
    with ExitStack() as stack:
        servers = []
        for host, environment in enumerate(environments):
            # The hosts share /dev/shm, so this queue would look for its peers on the loopback.
            variables = {"SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0"} | (environment or {})
            node_flags = [*flags, f"--node-rank={host}"]
            server = SglangServer(
                network, model, *node_flags, host=host, environment=variables, **options
            )
            servers.append(stack.enter_context(server))
        yield servers


def save_pretrained_llama(directory):
    """Save SmolLM2 with a separate head, because SGLang's pipelines cannot tie it to the input."""
    source = Path(download_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (directory / name).symlink_to(source / name)
    with safetensors.safe_open(source / "model.safetensors", "pt") as weights:
        head = {"lm_head.weight": weights.get_tensor("model.embed_tokens.weight")}
    safetensors.torch.save_file(head, directory / "head.safetensors")
    transformers.AutoConfig.from_pretrained(source, tie_word_embeddings=False).save_pretrained(
        directory
    )
    return str(directory)
