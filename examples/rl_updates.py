"""Trains a model with FSDP2, and updates running vLLM and SGLang servers after each step.

With the same ALLRAIL_TOKEN and ADMIN_API_KEY on every host, start the servers and the trainer:

    export ALLRAIL_ENABLE=1 MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
    VLLM_SERVER_DEV_MODE=1 vllm serve $MODEL --weight-transfer-config '{"backend": "allrail"}'
    python -m sglang.launch_server --model-path $MODEL --admin-api-key $ADMIN_API_KEY
    torchrun --nproc-per-node 2 examples/rl_updates.py $MODEL \\
        --vllm localhost:8000 --sglang localhost:30000

A real job would compute its loss from the servers' rollouts. This one memorizes a sentence.
"""

import json
import os
import urllib.request

import click
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

from allrail.engines.updates import SglangClient, VllmClient, WeightPublisher, update_engines

PROMPT = "The fastest way to update an engine is"
COMPLETION = " to send only what has changed."


def request_completion(url, model_name):
    body = {"model": model_name, "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)["choices"][0]["text"]


def load_sharded_model(model_name, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:  # noqa: SLF001
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@click.command(help=__doc__)
@click.argument("model_name")
@click.option("--vllm", "vllm_urls", multiple=True, help="The URL of a vLLM server.")
@click.option("--sglang", "sglang_urls", multiple=True, help="The URL of an SGLang server.")
@click.option("--steps", "step_count", default=3, show_default=True)
@click.option("--learning-rate", default=1e-4, show_default=True)
@click.option("--admin-api-key", envvar="ADMIN_API_KEY", help="That of the SGLang servers.")
def main(model_name, vllm_urls, sglang_urls, step_count, learning_rate, admin_api_key):
    engines = [VllmClient(url) for url in vllm_urls]
    engines += [SglangClient(url, api_key=admin_api_key) for url in sglang_urls]
    if not engines:
        raise click.UsageError("pass at least one --vllm or --sglang URL")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    model = load_sharded_model(model_name, device)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokens = tokenizer(PROMPT + COMPLETION, return_tensors="pt").input_ids.to(device)

    with WeightPublisher(model) as publisher:
        for _ in range(step_count):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            previous_bytes = publisher.stats()["bytes_sent"]
            version = update_engines(publisher, engines)

            if dist.get_rank() == 0:
                stats = publisher.stats()
                fraction = (stats["bytes_sent"] - previous_bytes) / stats["bytes"] / len(engines)
                print(f"version {version}: loss {loss.item():.3f}, sent {fraction:.1%} per engine")
                for engine in engines:
                    print(f"  {engine.url}: {request_completion(engine.url, model_name)!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
