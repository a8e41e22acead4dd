"""After a pull the target computes what the source does, or the pull has raised."""

import functools
import sys
import types
import warnings
from collections import UserDict

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from allrail import ArgumentError, PullError
from harness.weights import IDENTITY, publish_and_pull

WIDTH = 4


class Apply(nn.Module):
    """Keeps `state` on an attribute. The model has no reference to the function that reads it."""

    functions = {}  # noqa: RUF012

    def __init__(self, state, function):
        super().__init__()
        self.state, self.function_line = state, function.__code__.co_firstlineno
        self.functions[self.function_line] = function

    def forward(self, x):
        return self.functions[self.function_line](self.state, x)


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


class Switch(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)

    def forward(self, x):
        return -x if self.is_negated() else x

    def is_negated(self):
        return getattr(self, "_negated", False) or getattr(self, "name", "") == "negate"


class Negate:
    def __call__(self, x):
        return -x


class Square:
    def __call__(self, x):
        return x * x


class ScaledTensor(torch.Tensor):
    """Stores int8 values and a scale, as a quantization library does."""

    def __new__(cls, values, scale):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=torch.float32)

    def __init__(self, values, scale):
        self.values_int8, self.scale = values, scale

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"the traversal called {function}")


def make_vector():
    return torch.randn(WIDTH)


def choose_random(*options):
    return options[torch.randint(len(options), ()).item()]


def make_closure():
    vector = make_vector()
    return Apply(lambda x: x * vector, lambda state, x: state(x))


def make_hooked():
    layer, vector = nn.Identity(), make_vector()
    layer.register_forward_hook(lambda module, inputs, output: output + vector)
    return layer


def make_tied():
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    layers[1].weight = layers[0].weight
    layers.aliases = list(layers)
    return layers


def make_packed():
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(WIDTH, WIDTH)))


def make_traced():
    vector = make_vector()
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(Apply(None, lambda state, x: x * vector), vector, check=False)


def make_scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.LeakyReLU(choose_random(0.1, 0.2)))


TRANSFERRED = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH, bias=True),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "tied and aliased": make_tied,
    "closure": make_closure,
    "hook": make_hooked,
    "unregistered layer": lambda: Apply([nn.Linear(WIDTH, WIDTH)], lambda state, x: state[0](x)),
    "partial": lambda: Apply(functools.partial(torch.mul, make_vector()), lambda f, x: f(x)),
    "default": lambda: Apply(lambda x, y=make_vector(): x + y, lambda f, x: f(x)),  # noqa: B008
    "bound method": lambda: Apply(make_vector().mul, lambda method, x: method(x)),
    "slots": lambda: Apply(Slotted(make_vector()), lambda state, x: x * state.value),
    "user dict": lambda: Apply(UserDict(a=make_vector()), lambda state, x: x * state["a"]),
    "object key": lambda: Apply({object(): make_vector()}, lambda d, x: x * sum(d.values())),
    "mapping proxy": lambda: Apply(
        types.MappingProxyType({"a": make_vector()}), lambda state, x: x * state["a"]
    ),
    "distribution": lambda: Apply(
        torch.distributions.Normal(make_vector(), 1), lambda state, x: state.log_prob(x)
    ),
    "derived float": lambda: Apply([torch.rand(()).item()], lambda state, x: x * state[0]),
    "byte array": lambda: Apply(bytearray([choose_random(1, 2, 3)]), lambda state, x: x * state[0]),
    "wrapper": lambda: Apply(
        ScaledTensor(torch.randint(9, (WIDTH,), dtype=torch.int8), torch.rand(1)),
        lambda state, x: x * state.values_int8 * state.scale,
    ),
}
COMPARED = {
    "packed": make_packed,
    "integer": lambda: Apply(choose_random(1, 2), lambda state, x: x * state),
    "flag": lambda: Apply(choose_random(True, False), lambda state, x: -x if state else x),
    "bytes": lambda: Apply(choose_random(b"a", b"b"), lambda state, x: x * state[0]),
    "permutation": lambda: Apply(torch.randperm(WIDTH).tolist(), lambda state, x: x[:, state]),
    "function": lambda: Apply(choose_random(torch.sin, torch.cos), lambda state, x: state(x)),
    "lambda": lambda: Apply(choose_random(lambda x: x + 1, lambda x: x - 1), lambda f, x: f(x)),
    "private flag on one side": lambda: choose_random(Switch(), Switch(_negated=True)),
    "name in use": lambda: Switch(name=choose_random("negate", "keep")),
    "helper class": lambda: Apply(choose_random(Negate(), Square()), lambda helper, x: helper(x)),
    "class value": lambda: Apply(choose_random(Negate, Square), lambda cls, x: cls()(x)),
    "string": lambda: nn.GELU(choose_random("none", "tanh")),
    "setting": lambda: nn.LayerNorm(WIDTH, eps=choose_random(1e-5, 1.0)),
    "class": lambda: choose_random(nn.Tanh(), nn.Sigmoid()),
    "optional layer": lambda: nn.Sequential(*choose_random([], [nn.Tanh()])),
}
if hasattr(torch.jit, "script"):  # Removed in torch 2.16.
    COMPARED |= {"traced constant": make_traced, "scripted constant": make_scripted}
LAYERS = TRANSFERRED | COMPARED


def build_graph(graph, seed):
    def build_node(node):
        return LAYERS[node]() if isinstance(node, str) else nn.Sequential(*map(build_node, node))

    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), build_node(graph))


def compute_output(model):
    with torch.no_grad():
        return model(torch.linspace(-2, 2, 2 * WIDTH).view(2, WIDTH)).tolist()


def list_leaves(graph):
    return [graph] if isinstance(graph, str) else [x for each in graph for x in list_leaves(each)]


def pull_and_compare(node, graph, seed):
    """Returns whether the pull succeeded."""
    source, target = build_graph(graph, 0), build_graph(graph, seed)
    before = compute_output(target)
    try:
        publish_and_pull(node, source, target)
    except PullError:
        assert compute_output(target) == before
        return False
    assert compute_output(target) == compute_output(source)
    return True


layer_names = st.sampled_from(sorted(TRANSFERRED)) | st.sampled_from(sorted(LAYERS))


@settings(max_examples=50)
@given(st.recursive(layer_names, st.lists, max_leaves=6), st.integers(0, 5))
def test_a_random_module_graph_matches_the_source_or_is_rejected(node, graph, seed):
    must_succeed = seed == 0 or TRANSFERRED.keys() >= set(list_leaves(graph))
    assert pull_and_compare(node, graph, seed) >= must_succeed


@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_state_is_transferred_or_compared(node, layer):
    if layer in TRANSFERRED:
        assert pull_and_compare(node, layer, 1)
    else:
        assert pull_and_compare(node, layer, 0)
        assert not all(pull_and_compare(node, layer, seed) for seed in range(1, 9))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("packed", r"'1\.0\._packed_params\._packed_params' is packed state"),
        ("integer", r"'1\.state' is \d at the source and \d here"),
        ("setting", r"'1\.eps' is .* a pull does not change it"),
    ],
)
def test_a_mismatch_error_names_the_attribute(node, layer, message):
    with pytest.raises(PullError, match=message):
        for seed in range(1, 6):
            publish_and_pull(node, build_graph(layer, 0), build_graph(layer, seed))


def test_the_targets_dropout_and_mode_are_kept_and_changed_floats_are_reported(node):
    source, target = (nn.Sequential(nn.Linear(2, 2), nn.Dropout(rate)) for rate in (0.5, 0.1))
    source.attention_dropout, target.attention_dropout = 0.3, 0.0
    source.input_scale, target.input_scale = 2.0, 1.0
    report = publish_and_pull(node, source, target.eval())
    assert (target[1].p, target.attention_dropout, target.training) == (0.1, 0.0, False)
    assert (target.input_scale, report.changed_floats) == (2.0, ["input_scale"])


def test_a_state_dict_and_a_module_are_interchangeable(node):
    source, target, copy = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3))
    publish_and_pull(node, source.state_dict(), target)
    publish_and_pull(node, source, copy.state_dict())
    assert compute_output(target) == compute_output(copy) == compute_output(source)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bert", "mixtral"])
def test_a_used_transformers_model_is_pulled_into_a_new_one(node, tmp_path, architecture):
    def build_model():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(architecture, vocab_size=32, **sizes, **heads)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    build_model().save_pretrained(tmp_path)
    source, target = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), build_model()
    source.config.use_cache = False
    source.generation_config.temperature, target.generation_config.temperature = 0.5, 0.9
    tokens = torch.arange(8)[None]
    expected = source(tokens, output_hidden_states=True).logits
    publish_and_pull(node, source, target)
    assert torch.equal(target(tokens).logits, expected)
    assert target.generation_config.temperature == 0.9


def test_the_traversal_runs_no_code_of_the_model(node):
    def raise_assertion(*arguments):
        raise AssertionError("the traversal ran the model's code")

    hooks = ("__getattr__", "__getattribute__", "__iter__", "__repr__", "__len__", "__format__")
    methods = dict.fromkeys((*hooks, "items", "keys"), raise_assertion) | {
        "__class__": property(raise_assertion)
    }
    metaclass = type("Metaclass", (type,), {"__getattr__": raise_assertion})

    def build_model(value):
        model = nn.Linear(1, 1)
        vars(model).update(
            proxy=metaclass("Proxy", (), methods | {"__slots__": ()})(),
            forwarding=type("Forwarding", (), methods | {"__dict__": property(raise_assertion)})(),
            lazy_dict=type("LazyDict", (dict,), methods)(scale=value),
            lazy_list=type("LazyList", (list,), methods)([value]),
        )
        model.library, model.registry = transformers, transformers.MODEL_MAPPING
        return model

    source, target = build_model(2.0), build_model(1.0)
    node.publish(IDENTITY, {"w": torch.ones(1)}).close()
    modules = set(sys.modules)
    publish_and_pull(node, source, target)
    assert (dict.get(target.lazy_dict, "scale"), list.pop(target.lazy_list)) == (2.0, 2.0)
    assert not [name for name in sys.modules.keys() - modules if name.startswith("transformers")]


class NativeHandle:
    def __init__(self):
        self.pointer = torch.tensor(id(self))

    def __del__(self):
        del self.pointer


@pytest.mark.parametrize(
    ("make_state", "message"),
    [
        (lambda: {nn.Linear(1, 1)}, "'state' is a set of tensors or modules"),
        (NativeHandle, "'state.pointer' is a pointer to the state of a native library"),
        (lambda: torch.ones(2, 2).to_sparse(), "'state' does not give access"),
    ],
)
def test_the_error_names_state_that_cannot_be_transferred_or_compared(node, make_state, message):
    with pytest.raises(ArgumentError, match=message):
        node.publish(IDENTITY, Apply(make_state(), lambda state, x: x))
