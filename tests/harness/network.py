"""Hosts as network namespaces, connected by veth pairs, with no route to any real network."""

import secrets
import time

from harness.ranks import LocalRanks
from harness.shell import run_command


class Network:
    def __init__(self):
        self._prefix = f"allrail-{secrets.token_hex(4)}"
        self._namespaces = []
        self._ranks = []

    def ensure_namespace(self, host):
        """Return the name of `host`'s namespace, which is created on first use."""
        name = f"{self._prefix}-{host}"
        if name not in self._namespaces:
            run_command(["ip", "netns", "add", name])
            self._namespaces.append(name)
            self.run_shell(host, "ip link set lo up; sysctl -q net.ipv6.conf.default.accept_dad=0")
        return name

    def run_shell(self, host, script):
        return run_command(
            ["ip", "netns", "exec", self.ensure_namespace(host), "bash", "-e"], script
        )

    def add_veth_pair(self, first, second, mtu=1500):
        """Connect two endpoints, each a (host, interface, address or None) tuple."""
        peer = f"name {second[1]} netns {self.ensure_namespace(second[0])}"
        self.run_shell(first[0], f"ip link add name {first[1]} type veth peer {peer}")
        for host, interface, address in (first, second):
            add_address = f"ip addr add {address} dev {interface}" if address else ""
            self.run_shell(host, f"ip link set {interface} mtu {mtu} up\n{add_address}")
        for host, interface, _ in (first, second):
            self.wait_until_up(host, interface)

    def wait_until_up(self, host, interface):
        while "state UP" not in self.run_shell(host, f"ip link show {interface}"):
            time.sleep(0.02)

    def add_switch(self, name, endpoints, mtu=1500):
        """Connect (host, interface, address) endpoints through a bridge on the host `name`."""
        self.run_shell(name, "ip link add name bridge0 up type bridge")
        for index, endpoint in enumerate(endpoints):
            self.add_veth_pair((name, f"port{index}", None), endpoint, mtu)
            self.run_shell(name, f"ip link set port{index} master bridge0")

    def add_rails(self, rail_count, host_count=2, mtu=1500):
        """Give every host the interfaces rail0, rail1 and so on, with one subnet for each rail."""
        for rail in range(rail_count):
            endpoints = [
                (host, f"rail{rail}", f"198.18.{rail}.{host + 1}/24") for host in range(host_count)
            ]
            if host_count == 2:
                self.add_veth_pair(*endpoints, mtu)
            else:
                self.add_switch(f"switch{rail}", endpoints, mtu)
        return self

    def add_ring(self, host_count, mtu=1500, *, closed=True):
        """Connect each host's `next` interface to the following host's `back` interface."""
        for host in range(host_count if closed else host_count - 1):
            endpoints = (host, "next", 1), ((host + 1) % host_count, "back", 2)
            self.add_veth_pair(
                *((owner, name, f"198.18.{host}.{octet}/24") for owner, name, octet in endpoints),
                mtu,
            )
        return self

    def drop_packets(self, host, interface, match=""):
        """Silently drop the IP packets that arrive on an interface."""
        self.run_shell(
            host,
            f"nft 'add table inet {interface}; "
            f"add chain inet {interface} faults {{ type filter hook prerouting priority 0; }}; "
            f"add rule inet {interface} faults iifname {interface} {match} counter drop'",
        )

    def stop_dropping(self, host, interface):
        """Undo `drop_packets`, and return the number of packets that were dropped."""
        ruleset = self.run_shell(
            host, f"nft list table inet {interface}; nft delete table inet {interface}"
        )
        return int(ruleset.split("counter packets ")[1].split()[0])

    def reset_connections(self, host, address=None):
        """Abort `host`'s TCP connections, or only those from `address`. Return their count."""
        selector = f"src {address}" if address else ""
        return len(self.run_shell(host, f"ss -HKtn state established {selector}").splitlines())

    def limit_rate(self, interface, rate_mbps, host_count=2):
        for host in range(host_count):
            self.run_shell(
                host,
                f"tc qdisc replace dev {interface} root tbf rate {rate_mbps}mbit burst 128k latency"
                " 50ms",
            )

    def spawn_ranks(self, hosts=(0, 1)):
        """Spawn one worker on each of `hosts`."""
        self._ranks.append(LocalRanks([self.ensure_namespace(host) for host in hosts]))
        return self._ranks[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for ranks in self._ranks:
            ranks.close()
        for name in self._namespaces:
            run_command(["ip", "netns", "delete", name])
