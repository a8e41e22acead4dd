"""The arguments that collectives accept, and those that they reject."""

import array
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from allrail import ArgumentError, Group, MismatchError
from harness import reference
from harness.ranks import spawn_local_ranks


@pytest.fixture(scope="module")
def ranks():
    with spawn_local_ranks(2) as ranks:
        ranks.start_group()
        yield ranks


@pytest.fixture(scope="module")
def single_rank_group():
    with Group(0, 1, None) as group:
        yield group


class DlpackOnlyArray:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class LegacyDlpackArray(DlpackOnlyArray):
    def __dlpack__(self):
        return self.values.__dlpack__()


class ImmutableBfloat16(LegacyDlpackArray):
    """Like a JAX array, whose buffer protocol does not support bfloat16."""

    def __init__(self):
        super().__init__(torch.ones(2, dtype=torch.bfloat16))

    def __buffer__(self, flags):
        raise BufferError("bfloat16 has no format character")


def make_read_only_array():
    return np.frombuffer(bytes(16), np.float32)


def test_torch_and_numpy_ranks_get_identical_bytes(ranks):
    def check_rank(ctx):
        for dtype_name in [*reference.DTYPES, "bool", "complex64", "float8_e4m3fn"]:
            inputs = [reference.make_array(dtype_name, (6, 5), rank) for rank in (0, 1)]
            x = inputs[ctx.rank].copy()
            if ctx.rank == 0:
                x = torch.from_numpy(x.view(np.uint8)).view(getattr(torch, dtype_name))
            gathered = ctx.group.all_gather(x, -1)
            assert (type(gathered), gathered.dtype) == (type(x), x.dtype)
            raw = gathered.view(torch.uint8).numpy() if ctx.rank == 0 else gathered
            assert raw.tobytes() == np.concatenate(inputs, -1).tobytes()
            if dtype_name in reference.DTYPES:
                ctx.group.all_reduce(x.T)
                raw = x.view(torch.uint8).numpy() if ctx.rank == 0 else x
                assert raw.tobytes() == reference.reduce_arrays(inputs, "sum").tobytes()

    ranks.run(check_rank)


def test_subnormals_are_preserved_under_flush_to_zero(ranks):
    def check_rank(ctx):
        x = np.array([1, 2, 3], np.uint32).view(np.float32)
        assert torch.set_flush_denormal(True)
        ctx.group.all_reduce(x)
        still_flushing = (torch.from_numpy(x) * 1.5).view(torch.int32).tolist() == [0, 0, 0]
        torch.set_flush_denormal(False)
        return x.view(np.uint32).tolist(), still_flushing

    assert ranks.run(check_rank) == [([2, 4, 6], True)] * 2


def test_buffers_parameters_and_dlpack_objects_are_accepted(ranks):
    def check_rank(ctx):
        group = ctx.group
        assert group.all_reduce(array.array("d", [1.5, ctx.rank])).tolist() == [3, 1]
        assert group.all_reduce(bytearray([200, 1])) == bytearray([144, 2])
        assert (
            group.all_gather(b"ab" if ctx.rank == 0 else memoryview(b"xcxd")[1::2]).tobytes()
            == b"abcd"
        )
        assert group.all_reduce(torch.nn.Parameter(torch.ones(3))).tolist() == [2, 2, 2]
        assert group.all_reduce(torch.arange(8)[5:]).tolist() == [10, 12, 14]
        assert group.all_gather(torch.empty(0, 3)).shape == (0, 3)
        assert group.all_gather(torch.tensor(ctx.rank).expand(2)).tolist() == [0, 0, 1, 1]
        assert group.broadcast(bytes(2) if ctx.rank == 0 else bytearray(b"zz")) == bytes(2)
        for wrapper in (DlpackOnlyArray, LegacyDlpackArray):
            assert group.all_reduce(wrapper(np.ones(4, np.int16)[::2])).values.tolist() == [2, 2]
        gathered = group.all_gather(DlpackOnlyArray(torch.ones(1, dtype=torch.bfloat16)))
        assert (gathered.dtype, gathered.tolist()) == (ml_dtypes.bfloat16, [1, 1])

    ranks.run(check_rank)


X = np.ones((4, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda group: group.all_reduce(make_read_only_array()), "x is read-only"),
        (lambda group: group.all_reduce(b"abcd"), "x is read-only"),
        (lambda group: group.all_reduce(DlpackOnlyArray(make_read_only_array())), "x is read-only"),
        (lambda group: group.all_gather(X[0], out=make_read_only_array()), "out is read-only"),
        (lambda group: group.recv(make_read_only_array(), 1), "x is read-only"),
        (
            lambda group: group.all_reduce(X, out=np.ones((4, 2))),
            "out has dtype float64 but the input has float32",
        ),
        (
            lambda group: group.all_gather(X, out=X.copy()),
            "out has shape (4, 2) but the result has shape (8, 2)",
        ),
        (lambda group: group.all_reduce(torch.ones(1).expand(4)), "elements share memory"),
        (lambda group: group.all_reduce(torch.ones(2, 40)[:, :10].unfold(1, 2, 1)), "share memory"),
        (lambda group: group.recv(torch.ones(200).as_strided((4, 3), (20, 30)), 1), "share memory"),
        (lambda group: group.all_gather(torch._neg_view(torch.ones(2))), "resolve_neg"),
        (lambda group: group.all_reduce((torch.ones(2) * 1j).conj().imag[:, None]), "resolve_neg"),
        (lambda group: group.all_reduce(np.ma.masked_less(X, 0)), "masked array"),
        (lambda group: group.all_reduce(ImmutableBfloat16()), "x is read-only"),
        (lambda group: group.all_gather(X, sizes=[3, 4]), "sizes[0]=3 but x has length 4"),
        (
            lambda group: group.reduce_scatter(X, sizes=[1, 2]),
            "sizes add up to 3 but x has length 4",
        ),
        (lambda group: group.reduce_scatter(X, sizes=[5, -1]), "sizes contains -1"),
        (lambda group: group.all_gather(X, sizes=[4]), "1 entries for 2 ranks"),
        (lambda group: group.all_gather(np.array(1), sizes=[1, 1]), "at least one dimension"),
        (lambda group: group.all_reduce([1.0]), "x is a list"),
        (lambda group: group.all_reduce(None), "needs the argument 'x'"),
        (lambda group: group.all_reduce(X, opp="max"), "no argument named 'opp'"),
        (lambda group: group.all_reduce(X, "sum", X), "at most 2 positional"),
        (lambda group: group.all_reduce(X, op="mean"), "got 'mean'"),
        (lambda group: group.all_reduce(np.ones(2, bool)), "cannot reduce bool"),
        (lambda group: group.all_reduce(np.ones(2, ">f4")), "cannot reduce >f4"),
        (lambda group: group.all_gather(np.array([None])), "Python objects"),
        (lambda group: group.all_gather(np.ones((1,) * 33)), "limit is 32"),
        (lambda group: group.all_gather(X, dim=2), "dim=2 is out of range"),
        (lambda group: group.all_gather(X, dim=0.5), "dim must be"),
        (lambda group: group.reduce_scatter(X[:3]), "does not divide among 2 ranks"),
        (lambda group: group.all_to_all(X, [1, 1]), "add up to 2 but the input has 4 rows"),
        (lambda group: group.all_to_all(X, [5, -1]), "contains -1"),
        (lambda group: group.all_to_all(X, [4]), "1 entries for 2 ranks"),
        (lambda group: group.broadcast(X, root=2), "root=2 is not a rank"),
        (lambda group: group.send(X, 0), "is the calling rank"),
        (
            lambda group: group.all_reduce(torch.ones(2, device="meta")),
            "Cannot pack tensors on meta",
        ),
        (lambda group: group.all_reduce(torch.ones(2).to_sparse()), "dense tensor"),
        (lambda group: group.all_gather(torch.ones(2, dtype=torch.cfloat).conj()), "resolve_conj"),
        (
            lambda group: group.all_reduce(torch.ones(2, dtype=torch.cfloat).conj().imag),
            "resolve_neg",
        ),
    ],
)
def test_invalid_arguments_are_rejected_before_sending(ranks, call, message):
    (error,) = ranks.try_run(lambda ctx: call(ctx.group), on=[0])
    assert isinstance(error, ArgumentError), error
    assert message in str(error)
    ranks.run(reference.check_all_reduce, 100)


def test_collectives_run_no_python_frames(single_rank_group):
    x, tensor, frames = np.ones(4, ml_dtypes.bfloat16), torch.ones(4), []
    # The first call looks up the dtype's name in Python, and caches it.
    single_rank_group.all_reduce(x)
    sys.setprofile(
        lambda frame, event, _: frames.append(frame.f_code.co_name) if event == "call" else None
    )
    for value in (x, tensor):
        single_rank_group.all_reduce(value, op="max")
        single_rank_group.all_gather(value)
    sys.setprofile(None)
    assert frames == []


def test_dlpack_is_used_if_the_buffer_protocol_fails(single_rank_group):
    assert single_rank_group.all_gather(ImmutableBfloat16()).tolist() == [1, 1]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch's read-only wrapper")
def test_read_only_tensor_is_valid_as_input_but_not_as_output(single_rank_group):
    from torch.utils.dlpack import ReadOnlyTensorWrapper

    x = ReadOnlyTensorWrapper(torch.ones(1))
    assert single_rank_group.all_gather(x).tolist() == [1]
    for call in (
        single_rank_group.all_reduce,
        lambda out: single_rank_group.all_gather(torch.ones(1), out=out),
    ):
        with pytest.raises(ArgumentError, match="read-only"):
            call(x)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-30, 30)), max_size=4))
def test_output_is_rejected_if_and_only_if_its_elements_overlap(single_rank_group, dims):
    shape, strides = [extent for extent, _ in dims], [stride for _, stride in dims]
    view = np.lib.stride_tricks.as_strided(np.zeros(1000, np.int16)[500:], shape, strides)
    offsets = sorted(np.dot(index, strides) for index in np.ndindex(*shape))
    if (np.diff(offsets) < view.itemsize).any():
        with pytest.raises(ArgumentError, match="share memory"):
            single_rank_group.all_reduce(view)
    else:
        assert single_rank_group.all_reduce(view) is view


def test_reduce_scatter_into_an_overlapping_view_of_its_input(ranks):
    def check_rank(ctx):
        count, shift = 300_000, 100_000
        values = torch.arange(count + shift)
        windows = values.unfold(0, count, shift)
        expected = 2 * windows[ctx.rank]
        ctx.group.reduce_scatter(windows, out=windows[ctx.rank, None])
        assert windows[ctx.rank].equal(expected)

    ranks.run(check_rank)


def test_structured_dtypes_that_differ_in_the_last_field_mismatch():
    def gather_records(ctx):
        ctx.group.all_gather(np.ones(1, [("position", "i4"), ("value", ["i4", "f4"][ctx.rank])]))

    with spawn_local_ranks(2) as ranks:
        ranks.start_group()
        assert all(isinstance(error, MismatchError) for error in ranks.try_run(gather_records))
