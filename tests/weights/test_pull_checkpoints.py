"""A pull from a model directory equals what transformers loads from it."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from allrail import ArgumentError, PullError
from harness.weights import IDENTITY, MIB

CHECKPOINT = replace(IDENTITY, kind="checkpoint")


def pull_checkpoint(node, directory, target, variant=None, **options):
    with node.serve(directory, IDENTITY.model, IDENTITY.revision, variant=variant):
        return node.pull(CHECKPOINT, target, node.address, **options)


def assert_equal_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def build_llama(is_tied):
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=is_tied,
    )
    return transformers.LlamaForCausalLM(config)


def write_weights(directory, variant, shard_count, head, has_duplicate):
    """Each call writes other values. `head` is "absent", "equal" or "distinct"."""
    state = build_llama(is_tied=False).state_dict()
    if head != "distinct":
        state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
    if head == "absent":
        del state["lm_head.weight"]
    infix = f".{variant}" if variant else ""
    if shard_count == 1:
        save_file(state, directory / f"model{infix}.safetensors")
        return
    names = [f"model{infix}-{n + 1:05}-of-{shard_count:05}.safetensors" for n in range(shard_count)]
    weight_map = {key: names[index % shard_count] for index, key in enumerate(state)}
    for name in names:
        shard = {key: state[key] for key in state if weight_map[key] == name}
        if has_duplicate:
            shard["model.norm.weight"] = torch.randn(8)
        save_file(shard, directory / name)
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / f"model.safetensors.index{infix}.json").write_text(json.dumps(index))


variants = st.sampled_from([None, None, "fp16"])
save_options = st.tuples(variants, st.integers(1, 3), st.booleans())


@settings(max_examples=50)
@given(
    st.lists(save_options, min_size=1, max_size=3),
    variants,
    st.sampled_from([(True, "absent"), (True, "equal"), (True, "distinct"), (False, "distinct")]),
    st.sampled_from([None, "consolidated.safetensors", "original/model.safetensors"]),
    st.sampled_from([None, None, "configured file", "missing file"]),
)
def test_a_random_directory_is_pulled_as_from_pretrained_loads_it(
    node, saved_options, variant, tying, extra_name, special_case
):
    (is_tied, head), _ = tying, torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        directory, target = Path(name), build_llama(is_tied)
        for saved_variant, shard_count, has_duplicate in saved_options:
            write_weights(directory, saved_variant, shard_count, head, has_duplicate)
        config = target.config.to_dict()
        if extra_name:
            (directory / extra_name).parent.mkdir(exist_ok=True)
            save_file(build_llama(is_tied=False).state_dict(), directory / extra_name)
            if special_case == "configured file":
                config["transformers_weights"], head = extra_name, "distinct"
        (directory / "config.json").write_text(json.dumps(config))
        if special_case == "missing file":
            min(directory.glob("model*.safetensors")).unlink()
        try:
            expected = type(target).from_pretrained(directory, variant=variant)
        except OSError:
            expected = None
        try:
            pull_checkpoint(node, directory, target, variant)
        except (ArgumentError, PullError):
            assert (
                not expected or special_case == "missing file" or (is_tied and head == "distinct")
            )
        else:
            # Without a standard name transformers loads nothing, and the only files are served.
            names = ("model.safetensors", "model.safetensors.index.json")
            assert expected or not (variant or any((directory / each).exists() for each in names))
            if expected:
                assert_equal_state(target, expected)


DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64"
    " complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
    " float4_e2m1fn_x2"
)


def test_every_safetensors_dtype_is_pulled(node, tmp_path):
    def build_tensors(data):
        return {name: data.clone().view(getattr(torch, name)) for name in DTYPES.split()}

    data = torch.randint(2, (3, 16), dtype=torch.uint8)
    save_file(build_tensors(data), tmp_path / "model.safetensors")
    pull_checkpoint(node, tmp_path, target := build_tensors(torch.zeros_like(data)))
    for name, expected in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(target[name].view(torch.uint8), expected.view(torch.uint8)), name


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.register_buffer("mask", torch.ones(4), persistent=False)


@pytest.fixture
def saved_model(tmp_path):
    save_file((model := Stack()).state_dict(), tmp_path / "model.safetensors")
    return model


def test_aliased_and_wrapped_layers_are_filled(node, tmp_path, saved_model):
    target = Stack()
    target.aliases, target.first_row = list(target.layers), target.head.weight.data[0]
    target.layers[1] = checkpoint_wrapper(target.layers[1])
    pull_checkpoint(node, tmp_path, target)
    assert_equal_state(target, saved_model)


@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (
            lambda model: setattr(model, "extra", [nn.Linear(1, 1)]),
            "'extra.0.bias' is not in the model's",
        ),
        (
            lambda model: setattr(model, "packed", model.head.weight.data * 2),
            "'packed' is not in the model's",
        ),
        (
            lambda model: model.register_state_dict_post_hook(
                lambda module, state, *_: state.update({"head.bias": state["head.bias"].clone()})
            ),
            "entry 'head.bias' is not a tensor in the model's own memory",
        ),
        (
            lambda model: setattr(model.head, "weight", model.embedding.weight),
            "'embedding.weight' and 'head.weight' are tied here",
        ),
        (
            lambda model: setattr(model.head.weight, "data", model.embedding.weight.data.t()),
            "shares memory with another tensor here",
        ),
    ],
)
def test_the_error_names_a_tensor_that_the_checkpoint_cannot_fill(
    node, tmp_path, saved_model, modify_model, message
):
    modify_model(target := Stack())
    with pytest.raises(PullError, match=message):
        pull_checkpoint(node, tmp_path, target)


def test_skip_excludes_tensors_from_a_checkpoint_pull(node, tmp_path, saved_model):
    target = Stack()
    target.table, head = torch.ones(2), target.head.weight.clone()
    pull_checkpoint(node, tmp_path, target, skip=lambda name, _: name in ("table", "head"))
    assert torch.equal(target.head.weight, head)
    assert_equal_state(target.layers, saved_model.layers)


@pytest.mark.parametrize("timing", ["before", "during"])
def test_a_file_that_is_modified_in_place_fails_the_pull(node, tmp_path, timing):
    def modify_file(*_):
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(bytes(4))

    save_file({"w": torch.ones(MIB)}, path := tmp_path / "model.safetensors")
    node.serve(tmp_path, IDENTITY.model, IDENTITY.revision, max_rate=2 * MIB)
    if timing == "before":
        modify_file()
    with pytest.raises(PullError, match="the source's file was modified"):
        node.pull(CHECKPOINT, {"w": torch.zeros(MIB)}, node.address, progress=modify_file)


def test_a_replaced_file_is_served_with_its_old_content(node, tmp_path):
    save_file({"w": torch.ones(4)}, tmp_path / "model.safetensors")
    node.serve(tmp_path, IDENTITY.model, IDENTITY.revision)
    save_file({"w": torch.full((4,), 2.0)}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    node.pull(CHECKPOINT, target := {"w": torch.zeros(4)}, node.address)
    assert target["w"].tolist() == [1] * 4
