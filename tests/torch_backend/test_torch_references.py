"""The torch backend against two external references: torch's own test suite, and gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import ReduceOp

from harness.process_groups import start_process_groups
from harness.ranks import spawn_local_ranks

RANK_COUNT = 3
UNSUPPORTED_FEATURES = ("monitored_barrier", "sparse")


def run_torch_suite(namespace, backend, names=()):
    command = ["ip", "netns", "exec", namespace, sys.executable, "-m", "harness.torch_suite"]
    output = subprocess.check_output(
        [*command, backend, *names], env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    )
    return json.loads(output)


@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_torch_suite_passes_every_test_that_passes_on_gloo(network):
    outcomes = run_torch_suite(network.ensure_namespace(0), "allrail")
    failures = {
        name: outcome
        for name, outcome in outcomes.items()
        if outcome not in ("passed", "skipped")
        and not any(word in name for word in UNSUPPORTED_FEATURES)
    }
    gloo_outcomes = (
        run_torch_suite(network.ensure_namespace(0), "gloo", failures) if failures else {}
    )
    assert {name: failures[name] for name in failures if gloo_outcomes[name] == "passed"} == {}
    assert list(outcomes.values()).count("passed") >= 105


class Program:
    """Runs generated calls on one rank. Values are small integers, so every sum is exact."""

    def __init__(self, group):
        self.group, self.rank = group, dist.get_rank()
        self.tensors, self.works = [], []

    def make_tensor(self, count, *, is_checked=True):
        generator = torch.Generator().manual_seed(1000 * len(self.tensors) + self.rank)
        tensor = torch.randint(1, 4, (count, 2), generator=generator).to(self.dtype)
        self.tensors.append(tensor if is_checked else None)
        return tensor

    def make_list(self, count):
        return [self.make_tensor(count) for _ in range(RANK_COUNT)]

    def launch(self, function, *arguments):
        if work := function(*arguments, group=self.group, async_op=self.is_async):
            self.works.append(work)
        for argument in arguments:
            if isinstance(argument, list):
                argument.clear()  # The call must have copied it.

    def all_reduce(self, count, root, op):
        self.launch(dist.all_reduce, self.make_tensor(count), op)

    def reduce(self, count, root, op):
        self.launch(dist.reduce, self.make_tensor(count, is_checked=self.rank == root), root, op)

    def broadcast(self, count, root, op):
        self.launch(dist.broadcast, self.make_tensor(count), root)

    def all_gather(self, count, root, op):
        self.launch(dist.all_gather, self.make_list(count), self.make_tensor(count))

    def all_gather_into_tensor(self, count, root, op):
        output = self.make_tensor(RANK_COUNT * count)
        self.launch(dist.all_gather_into_tensor, output, self.make_tensor(count))

    def reduce_scatter_tensor(self, count, root, op):
        full_input = self.make_tensor(RANK_COUNT * count)
        self.launch(dist.reduce_scatter_tensor, self.make_tensor(count), full_input, op)

    def all_to_all_single(self, count, root, op):
        row_counts = [count + (root > 0) * (self.rank + peer) for peer in range(RANK_COUNT)]
        sizes = [None, None] if root == 0 and self.rank else [list(row_counts), list(row_counts)]
        tensors = self.make_tensor(sum(row_counts)), self.make_tensor(sum(row_counts))
        self.launch(dist.all_to_all_single, *tensors, *sizes)

    def gather(self, count, root, op):
        parts = self.make_list(count) if self.rank == root else None
        self.launch(dist.gather, self.make_tensor(count), parts, root)

    def scatter(self, count, root, op):
        parts = self.make_list(count) if self.rank == root else None
        self.launch(dist.scatter, self.make_tensor(count), parts, root)

    def barrier(self, count, root, op):
        self.launch(dist.barrier)

    def send_to_next_rank(self, count, tag, op):
        destination, source = (self.rank + 1) % RANK_COUNT, (self.rank - 1) % RANK_COUNT
        self.works.append(dist.isend(self.make_tensor(count), destination, self.group, tag))
        if self.is_async:
            self.works.append(dist.irecv(self.make_tensor(count), source, self.group, tag))
        else:
            dist.recv(self.make_tensor(count), source, self.group, tag)

    def run(self, calls):
        for name, self.is_async, self.dtype, count, root, op_name, waits_for_oldest in calls:
            getattr(self, name)(count, root, getattr(ReduceOp, op_name))
            if waits_for_oldest and self.works:
                self.works.pop(0).wait()
        while self.works:
            self.works.pop().wait()
        return [tensor for tensor in self.tensors if tensor is not None]


CALL_NAMES = (
    "all_reduce reduce broadcast all_gather all_gather_into_tensor reduce_scatter_tensor"
    " all_to_all_single gather scatter barrier send_to_next_rank"
)
CALLS = st.tuples(
    st.sampled_from(CALL_NAMES.split()),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8]),
    st.sampled_from([1, 3, 1000, 40_000]),
    st.integers(0, RANK_COUNT - 1),
    st.sampled_from(["SUM", "MAX", "MIN", "PRODUCT"]),
    st.booleans(),
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with spawn_local_ranks(RANK_COUNT) as local_ranks:
        local_ranks.run(start_process_groups, tmp_path_factory.mktemp("references") / "store")
        yield local_ranks


@settings(max_examples=60)
@given(calls=st.lists(CALLS, min_size=1, max_size=12))
def test_random_call_sequences_match_gloo(ranks, calls):
    def compare_with_gloo(ctx):
        expected, actual = (Program(group).run(calls) for group in (ctx.gloo, None))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    ranks.run(compare_with_gloo)
