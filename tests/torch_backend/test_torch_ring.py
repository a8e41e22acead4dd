"""TP=2 with PP=2 on a ring of four hosts, with the IP routes that docs/rings.md describes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import allrail.torch
from allrail import Group

ROUTE_RING = Path(__file__).parents[2] / "scripts/route-ring"


@pytest.fixture
def ring(network):
    network.add_ring(4)
    for host in (0, 1, 2, 3, 0):  # The script can be repeated.
        neighbours = f"198.18.{host}.2 198.18.{(host - 1) % 4}.1"
        address = network.run_shell(host, f"{ROUTE_RING} {host} 4 {neighbours}")
        assert address.strip() == f"198.19.0.{host + 1}"
    return network


def start_groups(ctx):
    os.environ.update(ALLRAIL_TRANSPORT="tcp", GLOO_SOCKET_IFNAME="lo:ring")
    torch.set_num_threads(1)
    dist.init_process_group("allrail", "tcp://198.19.0.1:29500", rank=ctx.rank, world_size=4)
    ctx.gloo = dist.new_group(backend="gloo")
    ctx.tp, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    ctx.pp, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])


def get_first_hops(process_group):
    links = allrail.torch.connect(process_group).stats()["links"]
    return [link["via"] for link in links if link["peer"] < 2 and link["via"]]


def run_pipeline_step(ctx):
    """The first call of each pipeline pair is a transfer."""
    x = torch.full((200_001,), ctx.rank + 1.0)
    if ctx.rank >= 2:
        dist.recv(x, ctx.rank - 2, ctx.pp)
    dist.all_reduce(x, group=ctx.tp)
    if ctx.rank < 2:
        dist.send(x, ctx.rank + 2, ctx.pp)
    dist.all_reduce(total := torch.tensor([ctx.rank + 1]), group=ctx.gloo)
    return x.unique().item(), total.item()


def test_subgroups_and_gloo_work_before_and_after_a_cable_is_cut(ring):
    def sum_in_own_group(ctx):
        with Group.from_process_group(ctx.pp) as group:
            return group.all_reduce(torch.tensor([ctx.rank])).item()

    expected = [(3, 10), (3, 10), (6, 10), (6, 10)]
    ranks = ring.spawn_ranks(range(4))
    ranks.run(start_groups)
    assert ranks.run(run_pipeline_step) == expected
    assert ranks.run(lambda ctx: get_first_hops(ctx.pp)) == [[[2, 3]]] * 4
    assert ranks.run(lambda ctx: get_first_hops(ctx.tp)) == [[]] * 4
    assert ranks.run(sum_in_own_group) == [2, 4, 2, 4]
    assert ranks.get_logs() == [[]] * 4
    ring.run_shell(0, "ip link set next down")
    assert ranks.run(run_pipeline_step) == expected
    assert ranks.run(lambda ctx: get_first_hops(ctx.tp), on=[0, 1]) == [[[3]], [[2]]]


# The pair connects while the other ranks are exiting, and sums again after the world has closed.
PAIR_PROGRAM = """
import os, sys, time, torch, torch.distributed as dist, allrail.torch
store_url, *namespaces = sys.argv[1:]
for rank, namespace in enumerate(namespaces):
    if os.fork() == 0:
        break
else:
    sys.exit(any([os.wait()[1] for _ in namespaces]))
os.setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY))
dist.init_process_group("allrail", store_url, rank=rank, world_size=4)
pair, world = dist.new_group([0, 2]), allrail.torch.connect()
if rank in (0, 2):
    time.sleep(0.3)
    dist.all_reduce(x := torch.ones(1), group=pair)
    world.close()
    time.sleep(0.5)
    dist.all_reduce(x, group=pair)
    os.write(1, b"%d " % x.item())
"""


def test_ranks_that_finish_first_keep_relaying_until_the_members_exit(network, tmp_path):
    network.add_ring(4)
    namespaces = map(network.ensure_namespace, range(4))
    output = subprocess.check_output(
        [sys.executable, "-c", PAIR_PROGRAM, f"file://{tmp_path}/store", *namespaces],
        env=os.environ | {"ALLRAIL_TRANSPORT": "tcp", "ALLRAIL_TIMEOUT": "60"},
    )
    assert output == b"4 4 "
