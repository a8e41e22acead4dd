"""Tokens, users and the networks on which nodes listen."""

import ctypes
import os
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from allrail import Blocks, Config, ConfigError, Identity, Node, PullError
from allrail.cli import main
from harness import weights
from harness.ranks import spawn_local_ranks
from harness.weights import MIB, TOKEN

KV = Identity("org/model", kind="kv")
SETTINGS = {"token": TOKEN}


@pytest.mark.parametrize(
    "token",
    [
        "...",
        "none",
        False,
        "x" * 40,
        "password" * 3,
        "<a long random secret>",
        "${ALLRAIL_TOKEN_FROM_VAULT}",
        "$(allrail token)",
        "your-secret-token-1234",
        "please_change_me_1234",
    ],
)
def test_a_weak_token_is_rejected_for_a_non_loopback_address(token):
    with pytest.raises(ConfigError, match="Generate one with `allrail token`"):
        Node(":0", config=Config(token=token))


def test_generated_tokens_differ_and_are_accepted(network):
    tokens = {CliRunner().invoke(main, ["token"]).stdout.strip() for _ in range(50)}
    assert len(tokens) == 50
    network.spawn_ranks([0]).run(
        lambda ctx: [Node(":0", config=Config(token=x)).close() for x in tokens]
    )


def test_two_users_that_both_map_to_the_overflow_uid_are_distinguished(namespaces):
    def enter_user_namespace(ctx):
        with Node(
            "127.0.0.1:0"
        ) as node:  # Completes the imports while the files are still readable.
            weights.publish_and_pull(node, weights.make_model(), weights.make_model(seed=0))
        weights.wait_until(lambda: len(os.listdir("/proc/self/task")) == 1)  # noqa: PTH208
        os.setuid(host_uid := 1001 + ctx.rank)
        ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, so that it may write its own map.
        os.unshare(os.CLONE_NEWUSER)
        Path("/proc/self/uid_map").write_text(f"65534 {host_uid} 1")
        return os.geteuid()

    with spawn_local_ranks(2) as ranks:
        assert ranks.run(enter_user_namespace) == [65534] * 2
        (error,) = ranks.try_run(
            weights.start_pull, ranks.run(weights.start_source, on=[0]), on=[1]
        )
    assert "only its own user" in str(error)


def test_the_wildcard_address_includes_ipv6(network):
    network.add_veth_pair((0, "rail0", "2001:db8::1/64"), (1, "rail0", "2001:db8::2/64"))
    ranks = network.spawn_ranks()
    addresses = ranks.run(weights.start_source, ":7400", 3 * MIB, 1, None, SETTINGS, on=[1])
    assert addresses == ["[2001:db8::2]:7400"]
    ranks.run(weights.start_pull, addresses, 3 * MIB, SETTINGS, on=[0])
    ranks.run(weights.finish_pull, on=[0])


@pytest.mark.parametrize("variable", ["ALLRAIL_IFNAME", "NCCL_SOCKET_IFNAME"])
def test_the_suggested_address_respects_the_interface_filter(network, variable):
    def get_address(ctx):
        os.environ[variable] = "rail1"
        return Node(":7400", config=Config(**SETTINGS)).address

    assert network.add_rails(2).spawn_ranks([0]).run(get_address) == ["198.18.1.1:7400"]


def forward_port(ctx):
    """Relays 127.0.0.1:9000 to the source, as `ssh -L` does."""

    def relay_bytes(source, destination):
        while data := source.recv(1 << 16):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)

    def accept_clients():
        while True:
            sockets = server.accept()[0], socket.create_connection(("198.18.0.2", 7400))
            for pair in (sockets, sockets[::-1]):
                threading.Thread(target=relay_bytes, args=pair, daemon=True).start()

    server = socket.create_server(("127.0.0.1", 9000))
    threading.Thread(target=accept_clients, daemon=True).start()


def start_firewalled_source(network):
    ranks = network.add_rails(1).spawn_ranks()
    network.drop_packets(1, "rail0", "tcp dport != 7400")
    ranks.run(weights.start_source, ":7400", 3 * MIB, 1, None, SETTINGS, on=[1])
    return ranks


def test_a_pull_uses_a_tunnel_through_a_firewall(network):
    ranks = start_firewalled_source(network)
    ranks.run(weights.start_pull, ["198.18.0.2"], 3 * MIB, SETTINGS, on=[0])
    (report,) = ranks.run(weights.finish_pull, on=[0])
    assert [(link["rail"], link["transport"]) for link in report.links] == [("node port", "tcp")]
    assert "has no failover" in str(ranks.get_logs(on=[0]))
    assert network.stop_dropping(1, "rail0") > 0


def test_blocks_are_fetched_through_a_port_forward(network):
    def offer_blocks(ctx):
        ctx.node.publish_blocks(KV, {"kv": np.ones((4, MIB))}).offer("r", [3])

    def fetch_blocks(ctx):
        with Node(config=Config(**SETTINGS)) as node:
            reader = node.block_reader(KV, {"kv": (cache := np.zeros((2, MIB)))})
            reader.fetch("r", Blocks("127.0.0.1:9000", [1]))
            return reader.poll(30)[0].errors, cache.mean(axis=1).tolist()

    ranks = start_firewalled_source(network)
    ranks.run(offer_blocks, on=[1])
    ranks.run(forward_port, on=[0])
    assert ranks.run(fetch_blocks, on=[0]) == [({}, [0, 1])]


def test_the_tunnel_does_not_mask_faulty_rails(network):
    ranks = network.add_rails(1).spawn_ranks()
    ranks.run(weights.start_source, ":7400", 3 * MIB, 1, None, SETTINGS, on=[1])
    settings = SETTINGS | {"ifname": "absent0"}
    (error,) = ranks.try_run(weights.start_pull, ["198.18.0.2"], 3 * MIB, settings, on=[0])
    assert isinstance(error, PullError)
    assert "matches no interface" in str(error)


@pytest.mark.parametrize(
    ("text", "bytes_per_second"),
    [
        ("5Gb/s", 625_000_000),
        ("5 Gbps", 625_000_000),
        ("800mbit/s", 100_000_000),
        ("5GB/s", 5 << 30),
        ("5G", 5 << 30),
        ("1.5MiB", 3 << 19),
        (1000, 1000),
    ],
)
def test_max_rate_accepts_bits_and_bytes(text, bytes_per_second):
    assert Config(max_rate=text).max_rate == bytes_per_second


@pytest.mark.parametrize(("text", "message"), [("5gb/s", "ambiguous"), ("0", "less than one byte")])
def test_ambiguous_or_zero_rates_are_rejected(text, message):
    with pytest.raises(ConfigError, match=message):
        Config(max_rate=text)
