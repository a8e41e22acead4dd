"""What a pull transfers and what it rejects: tensors, derived values and compatibility."""

import dataclasses
import gc
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import allrail
from allrail import ArgumentError, Identity, PullError
from harness import cuda, weights
from harness.ranks import spawn_local_ranks
from harness.weights import IDENTITY, is_all_zero


def pull_from_self(
    node, source, target, source_identity=IDENTITY, target_identity=IDENTITY, **options
):
    with node.publish(source_identity, source, **options):
        return node.pull(target_identity, target, [node.address], **options)


def get_rejection_reason(node, *arguments):
    with pytest.raises(PullError, match="Nothing was written") as raised:
        pull_from_self(node, *arguments)
    assert not raised.value.dirty
    return raised.value.rejected[node.address]


CONTENTS = {
    "plain weights": ({}, np.float16),
    "quantized by the field": ({"quantization": "awq"}, np.float16),
    "fp8 by dtype": ({}, ml_dtypes.float8_e4m3fn),
    "int8 by dtype": ({}, np.int8),
    "packed by dtype": ({}, np.int32),
    "lora": ({"kind": "lora"}, np.float16),
    "kv": ({"kind": "kv"}, np.float16),
    "checkpoint": ({"kind": "checkpoint", "quantization": "fp8"}, np.int8),
}


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize(
    ("source", "target"),
    [("cuda", " CUDA"), (None, "cpu"), ("cuda", "rocm"), ("", "cuda"), ("cuda", ""), ("", "")],
)
def test_accelerator_compatibility_depends_on_the_content(node, content, source, target):
    fields, dtype = CONTENTS[content]
    identities = [Identity("m", accelerator=each, **fields) for each in (source, target)]
    extras = {"positions": np.ones(3, np.int64), "experts": np.ones(3, np.int32)}
    source_arrays = {"w": np.ones((4, 4), dtype), **extras}
    target_arrays = {name: np.zeros_like(each) for name, each in source_arrays.items()}
    if target in (" CUDA", "cpu") or content in ("plain weights", "checkpoint"):
        pull_from_self(node, source_arrays, target_arrays, *identities)
        assert target_arrays["w"].tobytes() == source_arrays["w"].tobytes()
    else:
        assert f"accelerator {source or 'unknown'}" in get_rejection_reason(
            node, source_arrays, target_arrays, *identities
        )
        assert is_all_zero(target_arrays)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "x"},
        {"revision": "x"},
        {"size": 2},
        {"kind": "lora"},
        {"quantization": "x"},
        {"layout": "x"},
    ],
)
def test_identity_fields_must_be_equal(node, change):
    other = dataclasses.replace(IDENTITY, **change)
    reason = get_rejection_reason(node, weights.make_model(), weights.make_model(seed=0), other)
    assert "{}={!r}, not".format(*next(iter(change.items()))) in reason


def test_a_draft_and_a_main_model_are_published_from_one_node(node):
    identities = {
        1: IDENTITY,
        2: Identity("org/draft"),
        3: dataclasses.replace(IDENTITY, revision="b"),
    }
    for seed, identity in identities.items():
        node.publish(identity, weights.make_model(seed=seed))
    for seed, identity in identities.items():
        node.pull(identity, target := weights.make_model(seed=0), node.address)
        assert weights.compute_digest(target) == weights.compute_digest(
            weights.make_model(seed=seed)
        )
    with pytest.raises(ArgumentError, match="published already"):
        node.publish(IDENTITY, weights.make_model())


def make_square(value=0, dtype=torch.float16):
    return torch.full((4, 4), value, dtype=dtype)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            {"a": make_square(1).t(), "b": make_square(1)},
            "'a' has strides (2, 8) at the source and (8, 2) here",
        ),
        (
            {"a": make_square(1, torch.bfloat16), "b": make_square(1)},
            "dtype bfloat16 at the source and float16",
        ),
        (
            {"a": make_square(1).view(2, 8), "b": make_square(1)},
            "shape (2, 8) at the source and (4, 4)",
        ),
        ({"a": make_square(1)}, "the tensor 'b' here only"),
        (
            {"a": make_square(1), "b": make_square(1), "c": make_square(1)},
            "the tensor 'c' at the source only",
        ),
        (dict.fromkeys("ab", make_square(1)), "'b' is tied to"),
        (
            {"a": make_square(1), "b": make_square(1), "scale": 2.0},
            "the float 'scale' at the source only",
        ),
    ],
)
def test_a_mismatch_is_found_before_any_write(node, source, message):
    target = {"a": make_square(), "b": make_square()}
    assert message in get_rejection_reason(node, source, target)
    assert is_all_zero(target)


def test_tied_overlapping_strided_empty_and_0d_tensors_transfer_each_byte_once(node):
    def build_tensors(fill):
        tied, fused, padded = (torch.full((n,), fill, dtype=torch.float32) for n in (100, 60, 80))
        views = {
            "embed": tied,
            "head": tied.view(10, 10).t(),
            "qk": fused[:40],
            "kv": fused[20:],
            "inner": fused[3:50:7],
            "columns": padded.view(8, 10)[:, 2:5],
            "same columns": padded.view(8, 10)[:, 2:5].t(),
            "expanded": torch.full((1,), fill, dtype=torch.float32).expand(9, 9),
            "empty": torch.zeros(0, 5),
            "scalar": torch.tensor(fill, dtype=torch.float32),
        }
        return views, padded

    (source, _), (target, padded) = build_tensors(7), build_tensors(0)
    assert pull_from_self(node, source, target).bytes == 4 * (100 + 60 + 24 + 1 + 1)
    assert all(torch.equal(source[name], target[name]) for name in source)
    assert padded.count_nonzero() == 24


slices = st.builds(
    slice,
    st.none() | st.integers(0, 30),
    st.none() | st.integers(0, 600),
    st.sampled_from([1, 1, 2, -1, -3]),
)


def make_views(buffers, view_specs):
    return {
        f"t{index}": buffers[buffer_index][rows, columns].T
        if is_transposed
        else buffers[buffer_index][rows, columns]
        for index, (buffer_index, rows, columns, is_transposed) in enumerate(view_specs)
    }


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 1), slices, slices, st.booleans()), min_size=1, max_size=5)
)
def test_random_views_are_filled_and_their_gaps_are_not_written(node, view_specs):
    source_arrays = list(np.random.default_rng(0).integers(1, 1 << 30, (2, 300, 500), np.int32))
    target_arrays, expected = ([np.zeros_like(each) for each in source_arrays] for _ in range(2))
    for name, view in make_views(expected, view_specs).items():
        view[...] = make_views(source_arrays, view_specs)[name]
    pull_from_self(
        node, make_views(source_arrays, view_specs), make_views(target_arrays, view_specs)
    )
    assert np.array_equal(target_arrays, expected)


def test_tensors_in_one_flat_buffer_match_separate_tensors(node):
    flat, target = torch.arange(12.0), {"b": torch.zeros(4), "a": np.zeros(8, np.float32)}
    pull_from_self(node, {"a": flat[4:], "b": flat[:4]}, target)
    assert [*target["b"].tolist(), *target["a"]] == flat.tolist()


@dataclasses.dataclass(frozen=True, slots=True)
class Scales:
    weight: torch.Tensor
    input: float


class Method:
    def __init__(self, layer, value):
        self.layer, self.alpha = layer, torch.tensor(value)


class Quantized(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)
        torch.nn.init.constant_(self.linear.weight, value)
        self.linear.weight.absmax = torch.tensor(value)
        self.register_buffer("cache", torch.tensor([value]), persistent=False)
        self.register_forward_hook(Method(self, value).__init__)
        self.plain, self.as_float, self.as_numpy = torch.tensor(value), value, np.float32(value)
        self.table = {"k": [torch.tensor(value), value], 3: SimpleNamespace(v=value)}
        self.scales, self.method = Scales(torch.tensor(value), value), Method(self, value)
        self.fixed, self.name = (0.5, torch.tensor(value)), str(value)

    def list_values(self):
        values = [
            self.linear.weight[0, 0].detach(),
            self.linear.weight.absmax,
            self.cache,
            self.plain,
        ]
        values += [self.as_float, self.as_numpy, *self.table["k"], self.table[3].v, self.fixed[1]]
        return {
            float(each)
            for each in (*values, self.scales.weight, self.scales.input, self.method.alpha)
        }


def test_derived_scales_are_transferred_from_every_kind_of_attribute(node):
    target = Quantized(1.0)
    pull_from_self(node, Quantized(2.0), target)
    assert target.list_values() == {2.0}
    assert (type(target.as_numpy), target.name) == (np.float32, "1.0")


def test_an_immutable_value_that_differs_fails_the_pull_unless_skipped(node):
    source, target = Quantized(2.0), Quantized(1.0)
    source.fixed = (0.25, source.fixed[1])
    assert "'fixed.0' is 0.25 at the source and 0.5 here" in get_rejection_reason(
        node, source, target
    )
    assert target.list_values() == {1.0}
    pull_from_self(node, source, target, skip=lambda name, value: name == "fixed")
    assert (target.as_float, float(target.fixed[1])) == (2.0, 1.0)


def test_a_publication_pins_memory_that_the_model_releases(node):
    source = torch.nn.Linear(1000, 1000)
    expected = source.weight.detach().clone()
    node.publish(IDENTITY, source)
    source.weight.data = torch.zeros(1)
    node.pull(IDENTITY, target := torch.nn.Linear(1000, 1000), [node.address])
    assert torch.equal(target.weight, expected)


def test_start_raises_if_tensors_were_replaced_after_prepare(node):
    node.publish(IDENTITY, weights.make_model())
    with node.prepare(IDENTITY, target := weights.make_model(seed=0), [node.address]) as plan:
        target["norm"] = target["norm"].copy()
        with pytest.raises(ArgumentError, match="replaced after prepare"):
            plan.start()
    assert is_all_zero(target)


@pytest.mark.parametrize(
    ("into", "message"),
    [
        ([np.zeros(1)], "a torch Module or a mapping"),
        ({}, "no tensors"),
        ({"a": "text"}, "'a' is a str"),
        ({"a": b"frozen"}, "'a' is read-only"),
        ({"a": torch.zeros(3, device="meta")}, "'a' does not give access|'a' has a null"),
        ({"a.b": np.zeros(1), "a": {"b": np.zeros(1)}}, "both named 'a.b'"),
    ],
)
def test_invalid_targets_raise_argument_error(node, into, message):
    with pytest.raises(ArgumentError, match=message):
        node.pull(IDENTITY, into, [node.address])


@pytest.mark.parametrize(
    "fields",
    [
        {"model": ""},
        {"model": 3},
        {"kind": "weight"},
        {"rank": 1},
        {"size": "2"},
        {"layout": "x" * 2000},
    ],
)
def test_invalid_identity_fields_raise_argument_error(fields):
    with pytest.raises(ArgumentError, match=next(iter(fields))):
        Identity(**{"model": "m"} | fields)


def test_a_pull_error_keeps_no_tensor_alive(node):
    def pull_and_catch():
        target = {"w": np.zeros(5)}
        references.append(weakref.ref(target["w"]))
        try:
            node.pull(IDENTITY, target, [node.address])
        except PullError as error:
            del target
            return error

    references = []
    gc.disable()
    try:
        error = pull_and_catch()
        assert references[0]() is None
    finally:
        gc.enable()
    assert error.rejected == {node.address: "the source publishes nothing"}


@pytest.mark.parametrize("kind", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_tensors_are_pulled_to_and_from_a_gpu(kind, transport):
    def build_tensors(seed, on_gpu):
        arrays = weights.make_model(12 * weights.MIB, seed)
        arrays["embed"] = arrays["embed"].reshape(-1, 1024)[:, 3:900:2]
        return {
            name: cuda.Tensor(x) if on_gpu and name != "norm" else x for name, x in arrays.items()
        }

    def check_pulls(ctx):
        cuda.select_runtime(kind)
        with allrail.Node("127.0.0.1:0", config=allrail.Config(transport=transport)) as node:
            for from_gpu, to_gpu in ((True, True), (True, False), (False, True)):
                with node.publish(IDENTITY, build_tensors(1, from_gpu)) as publication:
                    assert publication.identity.accelerator == ("cuda" if from_gpu else "cpu")
                    node.pull(IDENTITY, target := build_tensors(0, to_gpu), [node.address])
                for name, expected in build_tensors(1, False).items():
                    actual = target[name].get() if hasattr(target[name], "get") else target[name]
                    assert actual.tobytes() == expected.tobytes()
                    assert (
                        np.count_nonzero(cuda.get_base_array(actual).view(np.uint32))
                        == expected.size
                    )

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_pulls)
