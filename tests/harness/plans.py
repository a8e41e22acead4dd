"""Synthetic device tables, and plans that are built from them with made-up probe results."""

from ipaddress import ip_interface
from types import SimpleNamespace

from allrail import Config
from allrail.discovery import rdma
from allrail.discovery.interfaces import Interface
from allrail.discovery.table import Address, Device, Devices, Host
from allrail.plan.group_plan import Plan
from allrail.plan.path import EndpointResult, PathResult

PASSED = EndpointResult(
    small_write_received=True,
    large_write_received=True,
    is_data_intact=True,
    is_finished=True,
    bytes_per_second=12e9,
)
NO_DATA = EndpointResult()


def make_port(*gids, active=True, mtu=4096, lid=0, gigabits=200, link_layer=None):
    """Each GID is an address with its prefix, or (index, address, RoCE version)."""
    entries = [(3, gid, 2) if isinstance(gid, str) else gid for gid in gids]
    return SimpleNamespace(
        port_num=1,
        active=active,
        infiniband=bool(lid),
        link_layer=link_layer or ("InfiniBand" if lid else "RoCE"),
        lid=lid,
        mtu=mtu,
        max_message_size=1 << 30,
        nominal_gbps=gigabits,
        entries=entries,
    )


def make_host(rank, ports, **settings):
    """Applies the same port selection as real discovery."""
    interfaces = []
    for index, port_info in enumerate(ports.values()):
        addresses = [ip_interface(address) for _, address, _ in port_info.entries]
        interfaces.append(Interface(f"eth{index}", index, True, addresses))
        port_info.gids = [
            SimpleNamespace(
                index=slot,
                gid=f"{'::ffff:' * (address.version == 4)}{address.ip}",
                roce_version=version,
                interface_index=index,
            )
            for (slot, _, version), address in zip(port_info.entries, addresses, strict=True)
        ]
    config = Config(**settings)
    management = Devices([Device("mgmt", (Address(f"198.19.0.{rank + 1}", 24),))])
    verbs = rdma.select_ports(
        {name: [port_info] for name, port_info in ports.items()}, interfaces, config
    )
    verbs.down += rdma.list_absent_devices(list(ports), config)
    return Host(
        rank,
        f"spark{rank}",
        f"machine{rank}",
        1,
        [0],
        config.transports,
        config.min_rails,
        bool(ports),
        config.gid_hint,
        verbs,
        management,
        management,
        config.hca,
    )


def make_spark_pair(**settings):
    """Two DGX Sparks, each with two active ports on separate subnets and two ports down."""
    return [
        make_host(
            rank,
            {
                "rocep1s0f0": make_port(active=False),
                "rocep1s0f1": make_port(f"10.0.1.{rank + 1}/24"),
                "roceP2p1s0f0": make_port(active=False),
                "roceP2p1s0f1": make_port(f"10.0.2.{rank + 1}/24"),
            },
            **settings,
        )
        for rank in (0, 1)
    ]


def get_device_labels(path):
    return tuple(endpoint.device.label for endpoint in path.endpoints)


def build_plan(hosts, probe=lambda pair: None):
    """`probe` maps a pair of device names to its endpoint results, or to None if it passes."""
    plan = Plan(hosts)
    for phase in Plan.PHASES:
        plan.record_results(
            [
                PathResult(
                    path,
                    (path.purpose == "verbs" and probe(get_device_labels(path)))
                    or (PASSED, PASSED),
                )
                for path in plan.get_phase_paths(phase)
            ]
        )
    plan.finalize(0)
    return plan


def make_cabling_probe(*pairs):
    return lambda pair: None if pair in pairs else (NO_DATA, NO_DATA)


def get_rails(plan, ranks=(0, 1)):
    return sorted(get_device_labels(result.path) for result in plan.rails[ranks].selected)


def get_pending_rails(plan, ranks=(0, 1)):
    return sorted(get_device_labels(result.path) for result in plan.rails[ranks].pending)


def get_gid_indices(plan):
    (result,) = plan.rails[0, 1].selected
    return tuple(endpoint.address.gid_index for endpoint in result.path.endpoints)


def get_exclusion_reasons(plan, rank=0):
    return {device: reason for _, device, reason in plan.list_excluded_devices(rank)}
