"""Start-up over TCP between network namespaces."""

import os
import re
import socket

import numpy as np
import pytest
from msgspec.structs import replace

from harness.rails import check_rail_joins
from harness.ranks import spawn_local_ranks
from harness.reference import check_all_reduce

TCP = {"transport": "tcp"}


def get_up_rails(stats, peer=None):
    return sorted(
        (link["rail"], link["peer_rail"])
        for link in stats["links"]
        if peer in (None, link["peer"]) and link["state"] == "up"
    )


def get_exclusion_reasons(stats):
    return {entry["rail"]: entry["reason"] for entry in stats["left_out"]}


def test_only_interfaces_that_reach_the_peer_become_rails(network):
    network.add_veth_pair((0, "left", "198.18.0.1/24"), (1, "right", "198.18.0.2/24"))
    network.add_veth_pair((0, "six", "fd00:1::1/64"), (1, "six", "fd00:1::2/64"))
    for host in (0, 1):
        network.add_veth_pair(
            (host, "docker0", "198.18.17.1/24"), (f"container{host}", "eth0", None)
        )
        network.run_shell(host, "ip link add name spare type bridge")
    ranks = network.spawn_ranks()
    first, _ = ranks.start_group(**TCP)
    assert get_up_rails(first) == [("left", "right"), ("six", "six")]
    assert "has the same address, 198.18.17.1" in get_exclusion_reasons(first)["docker0"]
    assert get_exclusion_reasons(first)["spare"] == "it is down or has no carrier"
    ranks.run(check_all_reduce)


def test_ranks_in_one_namespace_use_only_loopback(network):
    ranks = network.add_rails(2).spawn_ranks([0, 0])
    assert [link["address"] for link in ranks.start_group(**TCP)[0]["links"]] == ["127.0.0.1"]


def test_interface_filters(network):
    ranks = network.add_rails(3).spawn_ranks()
    first, _ = ranks.start_group(overrides={1: {"ifname": "^rail1"}}, **TCP)
    assert get_up_rails(first) == [("rail0", "rail0"), ("rail2", "rail2")]
    for error in ranks.expect_startup_errors(overrides={1: {"ifname": "eth"}}, **TCP):
        assert re.search(
            r"rank 1 .*matches no interface. Available interfaces: lo, .*rail0, rail1, rail2",
            str(error),
        )
    ranks.run(lambda ctx: os.environ.update(NCCL_SOCKET_IFNAME="=rail2"))
    assert get_up_rails(ranks.start_group(**TCP)[0]) == [("rail2", "rail2")]


@pytest.mark.parametrize(
    ("match", "expected_text"),
    [("", "connect: Connection timed out"), ("meta length gt 1000", "MTU fault")],
)
def test_failed_rail_starts_down_with_a_warning(network, match, expected_text):
    network.add_rails(2).drop_packets(1, "rail0", match)
    ranks = network.spawn_ranks()
    assert get_up_rails(ranks.start_group(**TCP)[0]) == [("rail1", "rail1")]
    for warning, *_ in ranks.get_logs():
        assert "rail0 [198.18.0.1]" in warning
        assert f"rank 0 -> rank 1: {expected_text}" in warning
    ranks.run(check_all_reduce)
    first, second = ranks.expect_startup_errors(min_rails=2, **TCP)
    assert str(first) == str(second)
    assert expected_text in str(first)
    assert network.stop_dropping(1, "rail0") > 0
    check_rail_joins(ranks, "rail0")


def test_rail_without_carrier_at_startup_joins(network):
    network.add_rails(2).run_shell(1, "ip link set rail0 down")
    ranks = network.spawn_ranks()
    for stats in ranks.start_group(**TCP):
        assert get_up_rails(stats) == [("rail1", "rail1")]
        assert "rail0" in get_exclusion_reasons(stats)
        assert stats["links"][1].items() >= {"rail": "rail0", "state": "down"}.items()
    network.run_shell(1, "ip link set rail0 up")
    check_rail_joins(ranks, "rail0")


def test_ring_link_that_is_dead_at_startup_replaces_the_relay(network):
    network.add_ring(3).drop_packets(1, "back")
    ranks = network.spawn_ranks(range(3))
    assert get_up_rails(ranks.start_group(**TCP)[0], 1) == [("relay", None)]
    assert network.stop_dropping(1, "back") > 0
    ranks.run(
        lambda ctx: ctx.wait_until(
            lambda: (
                get_up_rails(ctx.group.stats(), 1 - ctx.rank)
                in ([("next", "back")], [("back", "next")])
            )
        ),
        on=[0, 1],
    )
    ranks.run(check_all_reduce, 400_003)
    assert ranks.run(lambda ctx: ctx.get_link_field("bytes_sent"))[0]["next"] > 0


def test_advice_names_strict_reverse_path_filtering(network):
    network.add_switch(
        "switch",
        [
            (host, f"rail{index}", f"198.18.0.{10 * host + index + 1}/24")
            for host in (0, 1)
            for index in (0, 1)
        ],
    )
    for host in (0, 1):
        network.run_shell(
            host, "sysctl -q net.ipv4.conf.all.{rp_filter=1,arp_ignore=1,arp_announce=2}"
        )
    ranks = network.spawn_ranks()
    message = str(ranks.expect_startup_errors(min_rails=2, **TCP)[0])
    assert "arp_" not in message
    (fix,) = set(re.findall(r"`(sysctl .*?)`", message))
    for host in (0, 1):
        network.run_shell(host, fix)
    ranks.start_group(min_rails=2, **TCP)


def test_crossed_cables_in_one_subnet(network):
    network.add_veth_pair((0, "p0", "198.18.0.1/24"), (1, "p1", "198.18.0.4/24"))
    network.add_veth_pair((0, "p1", "198.18.0.2/24"), (1, "p0", "198.18.0.3/24"))
    ranks = network.spawn_ranks()
    assert get_up_rails(ranks.start_group(**TCP)[0]) == [("p0", "p1"), ("p1", "p0")]
    ranks.run(check_all_reduce)


def test_unpinned_path_follows_the_routing_table(network):
    network.add_veth_pair((0, "wire", None), (1, "wire", None))
    for host in (0, 1):
        network.add_veth_pair(
            (host, "service", f"198.18.{host}.1/32"), (f"unconnected{host}", "eth0", None)
        )
        network.run_shell(host, f"ip route add 198.18.{1 - host}.1 dev wire")
    ranks = network.spawn_ranks()
    assert get_up_rails(ranks.start_group(**TCP)[0]) == [("service", "service")]
    ranks.run(check_all_reduce)


def test_triangle_uses_one_rail_per_pair(network):
    for host in range(3):
        network.add_veth_pair(
            (host, "next", f"198.18.{host}.1/24"), ((host + 1) % 3, "back", f"198.18.{host}.2/24")
        )
    ranks = network.spawn_ranks(range(3))
    first, _, _ = ranks.start_group(**TCP)
    assert [get_up_rails(first, peer) for peer in (1, 2)] == [
        [("next", "back")],
        [("back", "next")],
    ]
    ranks.run(check_all_reduce)


def test_group_is_limited_to_eight_rails(network):
    ranks = network.add_rails(9).spawn_ranks()
    first, second = ranks.start_group(min_rails=8, **TCP)
    assert len(get_up_rails(first)) == 8
    assert get_up_rails(first) == get_up_rails(second)
    assert sum("limit is 8" in reason for reason in get_exclusion_reasons(first).values()) == 1
    ranks.run(check_all_reduce, 1_000_003)


def test_slow_rail_gets_a_warning_and_less_traffic(network):
    network.add_rails(2).limit_rate("rail0", 100)
    ranks = network.spawn_ranks()
    ranks.start_group(**TCP)
    assert all("rail0" in log[0] and "gets less traffic" in log[0] for log in ranks.get_logs())
    ranks.run(lambda ctx: ctx.group.all_reduce(np.ones(8 << 20, np.float32)).size)
    sent = {link["rail"]: link["bytes_sent"] for link in ranks.get_stats()[0]["links"]}
    assert sent["rail0"] < sent["rail1"] / 4


def test_slow_equal_rails_share_a_small_message_equally(network):
    network.add_rails(2).limit_rate("rail0", 100)
    network.limit_rate("rail1", 100)
    ranks = network.spawn_ranks()
    ranks.start_group(**TCP, compression="none")
    ranks.run(lambda ctx: ctx.group.all_reduce(np.ones(22_000, np.float32)).size)
    sent = [link["bytes_sent"] for link in ranks.get_stats()[0]["links"]]
    assert sent == [pytest.approx(44_000, rel=0.02)] * 2


def test_listeners_reject_unauthenticated_clients(network):
    def start_with_unauthenticated_clients(ctx):
        exchange, clients = ctx.exchange, []

        def connect_then_exchange(payload):
            """Connects to every listener before the peer has received its port."""
            for address, port in re.findall(
                r"(198\.18\.\d+\.\d+)\S*:(\d+)", ctx.run_shell("ss -Hltn")
            ):
                for first_bytes in (b"", b"GET / HTTP/1.0\r\n", bytes(32), os.urandom(4096)):
                    client = socket.socket()
                    client.bind((f"198.18.0.{ctx.rank + 1}", 0))
                    client.connect((address, int(port)))
                    client.sendall(first_bytes)
                    clients.append(client)
            return exchange(payload)

        ctx.exchange = connect_then_exchange
        ctx.start_group(**TCP)
        ctx.exchange = exchange
        responses = []
        for client in clients:
            with client:
                try:
                    client.sendall(bytes(32))  # Completes any partially sent token.
                    responses.append(client.recv(1))
                except ConnectionError:
                    responses.append(b"")
        return responses

    ranks = network.add_rails(1).spawn_ranks()
    for responses in ranks.run(start_with_unauthenticated_clients):
        assert len(responses) >= 8
        assert not any(responses)
    ranks.run(check_all_reduce)


def test_dev_shm_is_not_needed(namespaces):
    def start_without_dev_shm(ctx):
        import ctypes

        assert ctypes.CDLL(None).unshare(0x20000) == 0
        ctx.run_shell("mount --make-rprivate /; mount -t tmpfs -o ro,size=4k none /dev/shm")
        ctx.start_group()
        check_all_reduce(ctx)
        return ctx.group.stats()["links"][0]["transport"]

    with spawn_local_ranks(2) as ranks:
        assert ranks.run(start_without_dev_shm) == ["shm", "shm"]


def test_hosts_cloned_from_one_snapshot_are_distinct(network):
    def report_same_namespace(ctx):
        from allrail.startup import hello

        discover_host = hello.discover_host
        hello.discover_host = lambda *args: replace(discover_host(*args), network_namespace=1)

    ranks = network.add_rails(1).spawn_ranks([0, 1, 0, 1])
    ranks.run(report_same_namespace)
    for rank, stats in enumerate(ranks.start_group(transport="shm,tcp")):
        assert {link["peer"]: link["transport"] for link in stats["links"]} == {
            peer: "tcp" if (peer + rank) % 2 else "shm" for peer in range(4) if peer != rank
        }
    ranks.run(check_all_reduce)


def test_startup_and_reconnection_stay_within_port_range(network):
    ranks = network.add_rails(2).spawn_ranks()
    for host in (0, 1):
        for rail in ("rail0", "rail1"):
            network.drop_packets(host, rail, "tcp dport != 20000-20003 tcp flags == syn")
    for stats in ranks.start_group(port_range="20000-20003", min_rails=2, **TCP):
        assert len(get_up_rails(stats)) == 2
    assert network.reset_connections(0, "198.18.1.1") > 0

    def wait_for_reconnection(ctx):
        check_all_reduce(ctx)
        ctx.wait_until(
            lambda: (
                ctx.get_link_field("failovers")["rail1"]
                and ctx.get_link_field("state")["rail1"] == "up"
            )
        )

    ranks.run(wait_for_reconnection)
    assert [
        network.stop_dropping(host, rail) for host in (0, 1) for rail in ("rail0", "rail1")
    ] == [0] * 4
    for error in ranks.expect_startup_errors(port_range="20010", **TCP):
        assert "ports 20010-20010" in str(error)
        assert "Widen ALLRAIL_PORT_RANGE" in str(error)


@pytest.mark.parametrize("fault", ["down", "drops"])
def test_management_link_does_not_replace_a_failed_rail(network, fault):
    network.add_rails(2).add_veth_pair((0, "mgmt", "198.18.9.1/24"), (1, "mgmt", "198.18.9.2/24"))
    network.run_shell(0, "ip route add default dev mgmt")
    network.run_shell(1, "ip link set rail1 down") if fault == "down" else network.drop_packets(
        1, "rail1"
    )
    ranks = network.spawn_ranks()
    for error in ranks.expect_startup_errors(min_rails=2, **TCP):
        assert "1 tcp rails verified" in str(error)
        assert "mgmt [198.18.9.2] is a management link" in str(error)
    first, _ = ranks.start_group(min_rails=2, ifname="rail,mgmt", **TCP)
    assert get_up_rails(first) == [("mgmt", "mgmt"), ("rail0", "rail0")]
    assert all("rail1" in str(log) for log in ranks.get_logs())
