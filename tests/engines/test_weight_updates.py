"""An FSDP2 trainer on host 0 updates whole engines on host 1."""

import json
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
import transformers

from allrail.engines.updates import (
    SglangClient,
    UpdateError,
    VllmClient,
    WeightPublisher,
    update_engines,
)
from harness import trainer
from harness.models import download_model, save_tiny_moe
from harness.servers import PROMPTS
from harness.sglang_server import SglangServer
from harness.vllm_server import VllmServer
from harness.weights import TOKEN

ENVIRONMENT = {"ALLRAIL_ENABLE": "1", "ALLRAIL_TOKEN": TOKEN, "VLLM_SERVER_DEV_MODE": "1"}
ENGINE_ADDRESS = "198.18.0.2"
ADMIN_KEY = "admin-key-of-this-test"


class Engine(NamedTuple):
    server_class: type
    client_class: type
    model_name: str
    learning_rate: float  # Large enough to change the tokens.
    tp_flag: str
    update_flags: list[str]
    version_path: str
    pause_path: str  # It keeps the running requests.
    resume_path: str


VLLM = Engine(
    VllmServer,
    VllmClient,
    "EleutherAI/pythia-70m",
    2e-4,
    "-tp=2",
    ['--weight-transfer-config={"backend": "allrail"}'],
    "/weight_info",
    "/pause?mode=keep&clear_cache=false",
    "/resume",
)
SGLANG = Engine(
    SglangServer,
    SglangClient,
    "distilbert/distilgpt2",
    2e-3,
    "--tp=2",
    [f"--admin-api-key={ADMIN_KEY}"],
    "/model_info",
    "/pause_generation",
    "/continue_generation",
)
for_each_engine = pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=["vllm", "sglang"])


def start_server(network, engine, model, *flags, port=8000, **environment):
    flags = ["--host=0.0.0.0", "--dtype=bfloat16", *engine.update_flags, *flags]
    environment = ENVIRONMENT | environment
    return engine.server_class(network, model, *flags, host=1, port=port, environment=environment)


def get_url(server):
    return f"http://{ENGINE_ADDRESS}:{server.port}"


def set_trainer_environment(ctx):
    os.environ.update(ALLRAIL_TOKEN=TOKEN, no_proxy="*")


def start_trainer(network, tmp_path, model, size=2):
    ranks = network.spawn_ranks([0] * size)
    ranks.run(trainer.start_gloo, tmp_path / "store")
    ranks.run(set_trainer_environment)
    ranks.run(trainer.load_sharded_model, model)
    return ranks


def create_publisher(ctx):
    ctx.publisher = WeightPublisher(ctx.model)


def create_vllm_trainer(ctx, urls):
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    from allrail.vllm.trainer import AllrailTrainerInitInfo

    ctx.vllm_trainer = WeightTransferTrainerFactory.trainer_init(
        AllrailTrainerInitInfo(rank=ctx.rank),
        client=[HTTPVLLMWeightSyncClient(url) for url in urls],
        source=ModuleSource(ctx.model),
    )
    ctx.publisher = ctx.vllm_trainer.publisher


def send_weights(ctx, client_class, urls):
    """Return the bytes that this rank sent, and those of its shard."""
    previous_bytes = ctx.publisher.stats()["bytes_sent"]
    if hasattr(ctx, "vllm_trainer"):
        ctx.vllm_trainer.send_weights()
    else:
        update_engines(ctx.publisher, [client_class(url, api_key=ADMIN_KEY) for url in urls])
    stats = ctx.publisher.stats()
    return stats["bytes_sent"] - previous_bytes, stats["bytes"]


def generate_with_transformers(ctx, directory, max_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    outputs = []
    for prompt in PROMPTS:
        tokens = torch.tensor([tokenizer.encode(prompt)])
        for _ in range(max_tokens):
            with torch.no_grad():
                tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
        outputs.append(tokens[0, -max_tokens:].tolist())
    return outputs


def generate_with_logprobs(server):
    """One prompt at a time, so that batching cannot change the rounding."""
    bodies = [server.build_completion(prompt, 4, logprobs=1) for prompt in PROMPTS]
    choices = [server.request_json("/v1/completions", body)["choices"][0] for body in bodies]
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


@for_each_engine
@pytest.mark.timeout(600)
def test_two_engines_give_the_trainers_tokens_after_each_step(network, tmp_path, engine):
    """The bf16 engine is written in place. The float32 one can be compared with transformers."""
    model, checkpoint = download_model(engine.model_name), tmp_path / "checkpoint"
    network.add_rails(2)
    with (
        start_server(network, engine, model, engine.tp_flag) as bf16_server,
        start_server(network, engine, model, "--dtype=float32", port=8001) as float32_server,
    ):
        ranks = start_trainer(network, tmp_path, model)
        servers = [bf16_server.wait_until_ready(), float32_server.wait_until_ready()]
        urls = [get_url(server) for server in servers]
        ranks.run(create_vllm_trainer, urls) if engine is VLLM else ranks.run(create_publisher)
        original_tokens, previous_output = float32_server.generate_tokens(max_tokens=6), None
        for step in (1, 2, 3):
            ranks.run(trainer.run_training_step, engine.learning_rate, step)
            ranks.run(send_weights, engine.client_class, urls)
            ranks.run(trainer.save_bf16_checkpoint, model, checkpoint)
            (expected,) = ranks.run(generate_with_transformers, checkpoint, 6, on=[0])
            assert float32_server.generate_tokens(max_tokens=6) == expected != original_tokens
            with start_server(network, engine, checkpoint, engine.tp_flag, port=8002) as reference:
                expected = generate_with_logprobs(reference.wait_until_ready())
            assert generate_with_logprobs(bf16_server) == expected != previous_output
            previous_output = expected
            for server in servers:
                assert server.request_json(engine.version_path)["weight_version"] == str(step)

        def send_to_bf16_engine(ctx):
            vars(ctx).pop("vllm_trainer", None)
            return send_weights(ctx, engine.client_class, urls[:1])

        ranks.run(trainer.run_training_step, 1e-6, 4)
        sent_bytes, model_bytes = map(sum, zip(*ranks.run(send_to_bf16_engine), strict=True))
        assert 0 < sent_bytes < 0.03 * model_bytes


def request_update(ctx, client_class, url, fields):
    try:
        return client_class(url, api_key=ADMIN_KEY).update_weights(ctx.publisher.address, **fields)
    except UpdateError as error:
        return str(error), error.intact


def start_waiting_for_next_version(ctx, client_class, url):
    arguments = ctx, client_class, url, {"version": "next"}
    ctx.waiting = ThreadPoolExecutor().submit(request_update, *arguments)


def post_admin_request(ctx, url, body):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    urllib.request.urlopen(request, timeout=120).close()


def publish_scaled_weights(ctx, model, seed, omitted_name=None, keep_dtype=()):
    """Seed 0 gives the checkpoint's own values. Other tensors or dtypes start a new run."""
    weights = safetensors.torch.load_file(f"{model}/model.safetensors")
    generator = torch.Generator().manual_seed(seed)
    for weight in weights.values() if seed else ():
        weight.mul_(1 + torch.randn(weight.shape, generator=generator) / 2)
    weights.pop(omitted_name, None)
    ctx.weights, previous_options = weights, getattr(ctx, "options", None)
    ctx.options = omitted_name, keep_dtype
    if ctx.options != previous_options:
        if previous_options:
            ctx.publisher.close()
        ctx.publisher = WeightPublisher(lambda: ctx.weights, keep_dtype=keep_dtype)
    ctx.publisher.publish()


@for_each_engine
def test_no_request_sees_two_versions(network, tiny_llama, engine):
    network.add_rails(2)
    ranks = network.spawn_ranks([0])

    def update(seed, omitted_name=None, keep_dtype=(), **keywords):
        ranks.run(publish_scaled_weights, tiny_llama, seed, omitted_name, keep_dtype)
        return ranks.run(request_update, engine.client_class, get_url(server), keywords)[0]

    def generate():
        return server.generate_tokens(PROMPTS[2:], 6)[0]

    with start_server(network, engine, tiny_llama, engine.tp_flag) as server:
        ranks.run(set_trainer_environment)
        old_tokens = server.wait_until_ready().generate_tokens(PROMPTS[:1], 80)[0]
        old_prefix_tokens = generate()  # Fills the prefix cache.

        # A paused request prevents an update, and a running one finishes with its own version.
        events = server.stream_completion(PROMPTS[0], 80)
        first_event = next(events)
        ranks.run(post_admin_request, get_url(server) + engine.pause_path, {"mode": "in_place"})
        message, is_intact = update(1)
        assert "has unfinished requests" in message and is_intact
        ranks.run(post_admin_request, get_url(server) + engine.resume_path, {})
        assert update(1) is None
        choices = [event["choices"][0] for event in (first_event, *events)]
        assert [token for choice in choices for token in choice["token_ids"]] == old_tokens
        new_tokens = generate()
        assert new_tokens != old_prefix_tokens

        # Failures before the first write leave the engine serving.
        message, is_intact = update(0, "model.norm.weight")
        assert "norm.weight" in message and is_intact
        message, is_intact = update(0, version=99, timeout=0.2)
        assert "version=99 was not published" in message and is_intact
        assert generate() == new_tokens
        assert server.get_status("/health") == 200

        # A failure after a write stops the engine from serving. The float32 tensor is written at
        # once, because it needs a conversion.
        message, is_intact = update(0, "model.norm.weight", keep_dtype="*embed_tokens*")
        assert is_intact is False, message
        with server.open_request("/v1/completions", server.build_completion("a")) as response:
            assert (response.status, b"not intact" in response.read()) == (503, True)

        # The engine waits for the next version, which repairs it. The prefix cache is not reused.
        assert update(1) is None
        ranks.run(start_waiting_for_next_version, engine.client_class, get_url(server))
        assert generate() == new_tokens
        assert ranks.run(lambda ctx: ctx.waiting.done()) == [False]
        ranks.run(publish_scaled_weights, tiny_llama, 0)
        assert ranks.run(lambda ctx: ctx.waiting.result()) == [None]
        assert generate() == old_prefix_tokens


def send_float32_weights(ctx, client_class, url):
    with WeightPublisher(ctx.model, dtype=torch.float32) as publisher:
        update_engines(publisher, [client_class(url, api_key=ADMIN_KEY)])


@pytest.mark.parametrize(
    ("engine", "flags", "environment"),
    [
        pytest.param(VLLM, ["-pp=2"], {"VLLM_RELOAD_MODE": "layerwise"}, id="vllm-pp-layerwise"),
        pytest.param(VLLM, ["-dp=2", "-ep"], {}, id="vllm-dp-ep"),
        pytest.param(SGLANG, ["--tp=2", "--ep-size=2"], {}, id="sglang-ep"),
    ],
)
def test_a_moe_is_updated(network, tmp_path, tiny_moe, engine, flags, environment):
    network.add_rails(2)
    checkpoint = save_tiny_moe(tmp_path / "checkpoint", seed=1)
    with start_server(
        network, engine, tiny_moe, "--dtype=float32", *flags, **environment
    ) as server:
        ranks = start_trainer(network, tmp_path, checkpoint)
        (expected,) = ranks.run(generate_with_transformers, checkpoint, 4, on=[0])
        assert server.wait_until_ready().generate_tokens(max_tokens=4) != expected
        ranks.run(send_float32_weights, engine.client_class, get_url(server))
        assert server.generate_tokens(max_tokens=4) == expected


def test_the_example_updates_both_engines(network, tiny_llama):
    with (
        start_server(network, VLLM, tiny_llama) as vllm_server,
        start_server(network, SGLANG, tiny_llama, port=8001) as sglang_server,
    ):
        namespace = vllm_server.wait_until_ready().namespace
        sglang_server.wait_until_ready()
        example = Path(__file__).parents[2] / "examples/rl_updates.py"
        launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
        options = ["--vllm=127.0.0.1:8000", "--sglang=127.0.0.1:8001", "--steps=2"]
        environment = {"GLOO_SOCKET_IFNAME": "lo", "no_proxy": "*", "ADMIN_API_KEY": ADMIN_KEY}
        output = subprocess.check_output(
            [
                "ip",
                "netns",
                "exec",
                namespace,
                sys.executable,
                *launcher,
                example,
                tiny_llama,
                *options,
            ],
            env=os.environ | ENVIRONMENT | environment,
            text=True,
            timeout=200,
        )
        assert "version 2: loss" in output
        assert vllm_server.request_json(VLLM.version_path)["weight_version"] == "2"
        assert sglang_server.request_json(SGLANG.version_path)["weight_version"] == "2"
