"""Planning from synthetic device tables: the selected rails, exclusion reasons and warnings."""

import errno
import re
from ipaddress import ip_interface
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from allrail import Config, StartupError, _core
from allrail.discovery import rdma
from allrail.discovery.interfaces import Interface
from allrail.discovery.table import Address, Sysctls
from allrail.plan.path import EndpointResult
from allrail.plan.warnings import collect_warnings
from allrail.startup.arena import explain_registration_error
from harness.plans import (
    NO_DATA,
    PASSED,
    build_plan,
    get_device_labels,
    get_exclusion_reasons,
    get_gid_indices,
    get_pending_rails,
    get_rails,
    make_cabling_probe,
    make_host,
    make_port,
    make_spark_pair,
)


def test_active_ports_become_rails_and_down_ports_are_excluded():
    plan = build_plan(make_spark_pair())
    assert get_rails(plan) == [("roceP2p1s0f1",) * 2, ("rocep1s0f1",) * 2]
    assert get_exclusion_reasons(plan) == dict.fromkeys(
        ["rocep1s0f0", "roceP2p1s0f0"], "its port is down"
    )
    assert collect_warnings(plan, 0) == []
    assert len(plan.rails[0, 1].probe_results) == 2


def make_gid_table_port(host_id, *, first_index=0, ipv4="10.0.0", ipv6=None):
    """A typical GID table: each address as RoCE v1, then v2."""
    addresses = [
        f"fe80::{host_id}/64",
        ipv6 and f"{ipv6}::{host_id}/64",
        ipv4 and f"{ipv4}.{host_id}/24",
    ]
    entries = [(address, version) for address in addresses if address for version in (1, 2)]
    return make_port(*((first_index + slot, *entry) for slot, entry in enumerate(entries)))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        pytest.param(
            make_gid_table_port(1), make_gid_table_port(2), (3, 3), id="v2-and-ipv4-first"
        ),
        pytest.param(
            make_gid_table_port(1, first_index=1),
            make_gid_table_port(2),
            (4, 3),
            id="indices-differ",
        ),
        pytest.param(
            make_gid_table_port(1, first_index=6), make_gid_table_port(2), (9, 3), id="holes"
        ),
        pytest.param(
            make_gid_table_port(1, ipv6="fd00"),
            make_gid_table_port(2, ipv6="fd00"),
            (5, 5),
            id="ipv4-before-ipv6",
        ),
        pytest.param(
            make_gid_table_port(1, ipv6="fd00"),
            make_gid_table_port(2, ipv6="fd00", ipv4="10.9.9"),
            (3, 3),
            id="shared-ipv6-before-routed-ipv4",
        ),
        pytest.param(
            make_gid_table_port(1, ipv4=None, ipv6="fd00"),
            make_gid_table_port(2, ipv4=None, ipv6="fd01"),
            (3, 3),
            id="routed-before-link-local",
        ),
        pytest.param(
            make_gid_table_port(1, ipv4=None), make_gid_table_port(2), (1, 1), id="link-local-last"
        ),
        pytest.param(
            make_gid_table_port(1, ipv4="169.254.1"),
            make_gid_table_port(2, ipv4="169.254.7"),
            (3, 3),
            id="self-assigned",
        ),
        pytest.param(
            make_port((2, "10.0.0.1/24", 1)), make_gid_table_port(2), (2, 2), id="v1-only"
        ),
    ],
)
def test_gid_is_selected_per_device(first, second, expected):
    assert (
        get_gid_indices(build_plan([make_host(0, {"a": first}), make_host(1, {"b": second})]))
        == expected
    )


def test_stale_gid_hint_is_ignored_with_a_warning(monkeypatch):
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "3")
    plan = build_plan(
        [
            make_host(0, {"a": make_gid_table_port(1, first_index=4)}),
            make_host(1, {"b": make_gid_table_port(2)}),
        ]
    )
    assert get_gid_indices(plan) == (7, 3)
    assert "NCCL_IB_GID_INDEX=3 is ignored" in collect_warnings(plan, 0)[0]
    assert collect_warnings(plan, 1) == []


def test_gid_hint_breaks_ties(monkeypatch):
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "5")
    hosts = [
        make_host(rank, {"a": make_port(f"10.0.0.{rank + 1}/24", (5, f"10.0.5.{rank + 1}/24", 2))})
        for rank in (0, 1)
    ]
    assert get_gid_indices(build_plan(hosts)) == (5, 5)


def test_gid_index_is_used_or_the_error_lists_the_gid_table():
    assert get_gid_indices(
        build_plan(
            [make_host(rank, {"a": make_gid_table_port(rank + 1)}, gid_index=2) for rank in (0, 1)]
        )
    ) == (
        2,
        2,
    )
    with pytest.raises(
        StartupError,
        match=r"rank 1 .*gid_index=7 is an empty slot on b.* 3 = 10\.0\.0\.2 \(RoCE v2\)",
    ):
        build_plan(
            [
                make_host(0, {"a": make_gid_table_port(1)}),
                make_host(1, {"b": make_gid_table_port(2)}, gid_index=7),
            ]
        )


def test_devices_pair_by_subnet_not_by_position():
    first = {
        "c": make_port("10.0.3.1/24"),
        "auto": make_port("169.254.4.4/16"),
        "a": make_port("10.0.1.1/24"),
    }
    plan = build_plan([make_host(0, first), make_host(1, {"c": make_port("10.0.1.2/24")})])
    assert get_rails(plan) == [("a", "c")]
    assert get_exclusion_reasons(plan) == {
        "c": "rank 1 (spark1) has no device in the subnet of 10.0.3.1",
        "auto": "rank 1 (spark1) has no device in the subnet of 169.254.4.4",
    }
    crossed = [
        make_host(0, {"p0": make_port("10.0.1.1/24"), "p1": make_port("10.0.2.1/24")}),
        make_host(1, {"p0": make_port("10.0.2.2/24"), "p1": make_port("10.0.1.2/24")}),
    ]
    assert get_rails(build_plan(crossed)) == [("p0", "p1"), ("p1", "p0")]


def test_exclusion_reason_names_the_hca_filter():
    plan = build_plan(make_spark_pair(hca="^roceP2"))
    assert get_rails(plan) == [("rocep1s0f1",) * 2]
    assert get_exclusion_reasons(plan)["roceP2p1s0f1"] == "it is excluded by hca=^roceP2"


def test_unmatched_filter_error_lists_available_devices():
    with pytest.raises(
        StartupError, match=r"matches no RDMA device. Available devices: rocep1s0f0:1, rocep1s0f1:1"
    ):
        build_plan(make_spark_pair(hca="mlx5"))


def test_listed_down_device_is_an_error_only_below_min_rails():
    assert len(get_rails(build_plan(make_spark_pair(hca="rocep1")))) == 1
    with pytest.raises(StartupError, match=r"but 2 required .*rocep1s0f0, as its port is down"):
        build_plan(make_spark_pair(hca="rocep1", min_rails=2))


ONE_SUBNET = [["10.0.0.1/24", "10.0.0.2/24"], ["10.0.0.3/24", "10.0.0.4/24"]]
ROUTED = [["10.0.0.1/31", "10.0.1.1/31"], ["10.0.2.1/31", "10.0.3.1/31"]]


@pytest.mark.parametrize("addresses", [ONE_SUBNET, ROUTED])
def test_probe_pairs_devices_when_subnets_are_ambiguous(addresses):
    hosts = [
        make_host(
            rank, {f"p{index}": make_port(address) for index, address in enumerate(host_addresses)}
        )
        for rank, host_addresses in enumerate(addresses)
    ]
    assert get_rails(build_plan(hosts)) == [("p0", "p0"), ("p1", "p1")]
    crossed = build_plan(hosts, make_cabling_probe(("p0", "p1"), ("p1", "p0")))
    assert get_rails(crossed) == [("p0", "p1"), ("p1", "p0")]
    assert collect_warnings(crossed, 0) == []
    with pytest.raises(StartupError, match="ALLRAIL_TRANSPORT=tcp"):
        build_plan(hosts, make_cabling_probe())


def test_triangle_probes_one_rail_per_pair():
    hosts = [
        make_host(
            rank,
            {
                "next": make_port(f"10.0.{rank}.1/24"),
                "back": make_port(f"10.0.{(rank - 1) % 3}.2/24"),
            },
        )
        for rank in range(3)
    ]
    plan = build_plan(hosts)
    assert [get_rails(plan, pair) for pair in plan.rails] == [
        [("next", "back")],
        [("back", "next")],
        [("next", "back")],
    ]
    assert all(len(selector.probe_results) == 1 for selector in plan.rails.values())


def test_infiniband_pairs_by_probe_and_never_with_roce():
    hosts = [
        make_host(
            rank,
            {"roce": make_port(f"10.0.0.{rank + 1}/24")}
            | {
                f"ib{index}": make_port(
                    (0, f"fe80::{rank}{index}1/64", 0), lid=1 + 2 * rank + index
                )
                for index in (0, 1)
            },
        )
        for rank in (0, 1)
    ]
    plan = build_plan(hosts, make_cabling_probe(("ib0", "ib1"), ("ib1", "ib0"), ("roce", "roce")))
    assert get_rails(plan) == [("ib0", "ib1"), ("ib1", "ib0"), ("roce", "roce")]
    assert all(
        len({bool(endpoint.device.lid) for endpoint in path.endpoints}) == 1
        for path in plan.rails[0, 1].candidates
    )


@pytest.mark.parametrize(
    ("received", "expected_text"),
    [
        (NO_DATA, "no data arrived (check the cable, and that UDP port 4791"),
        (EndpointResult(small_write_received=True), "MTU fault"),
        (replace(PASSED, is_data_intact=False), "corrupted"),
    ],
)
def test_failed_rail_warning_names_the_direction(received, expected_text):
    plan = build_plan(
        make_spark_pair(), lambda pair: (PASSED, received) if pair[0] == "rocep1s0f1" else None
    )
    assert get_rails(plan) == [("roceP2p1s0f1",) * 2]
    (warning,) = collect_warnings(plan, 1)
    for fragment in ("rocep1s0f1", "10.0.1.1", "10.0.1.2", "rank 0 -> rank 1", expected_text):
        assert fragment in warning
    assert "rank 1 -> rank 0" not in warning


@pytest.mark.parametrize(
    ("slow_devices", "expected_text"),
    [(["rocep1s0f1"], "gets less traffic"), (["rocep1s0f1", "roceP2p1s0f1"], "on a 200 Gb/s link")],
)
def test_slow_rail_is_kept_with_a_warning(slow_devices, expected_text):
    slow_result = replace(PASSED, bytes_per_second=13e9 / 8)
    plan = build_plan(
        make_spark_pair(), lambda pair: (PASSED, slow_result) if pair[0] in slow_devices else None
    )
    assert len(get_rails(plan)) == 2
    matches = [
        "carried 13 Gb/s" in warning and expected_text in warning
        for warning in collect_warnings(plan, 0)
    ]
    assert matches == [True] * len(slow_devices)
    assert get_device_labels(plan.rails[0, 1].selected[-1].path)[0] in slow_devices


@pytest.mark.parametrize(("slow_device", "excluded_device"), [(None, "p2"), ("p5", "p5")])
def test_best_eight_of_nine_ports_are_kept(slow_device, excluded_device):
    hosts = [
        make_host(
            rank,
            {
                f"p{index}": make_port(
                    f"10.0.{index}.{rank + 1}/24", gigabits=100 if index == 2 else 400
                )
                for index in range(9)
            },
        )
        for rank in (0, 1)
    ]
    slow_result = replace(PASSED, bytes_per_second=1e9)
    plan = build_plan(hosts, lambda pair: pair[0] == slow_device and (slow_result, slow_result))
    assert len(get_rails(plan)) == 8
    assert len(plan.rails[0, 1].probe_results) == 9
    assert get_exclusion_reasons(plan) == {
        excluded_device: "the limit is 8 rails to a peer, and the others are faster"
    }
    assert collect_warnings(plan, 0) == []


@pytest.mark.parametrize("link_layer", ["other", "iWARP"])
def test_port_with_an_unsupported_link_layer_is_excluded(link_layer):
    hosts = [
        make_host(
            rank,
            {
                "efa": make_port((0, f"fe80::{rank + 1}/64", 0), link_layer=link_layer),
                "roce": make_port(f"10.0.0.{rank + 1}/24"),
            },
        )
        for rank in (0, 1)
    ]
    assert get_exclusion_reasons(build_plan(hosts)) == {"efa": "it is neither InfiniBand nor RoCE"}


def test_bond_gets_a_rail_for_each_member(monkeypatch):
    monkeypatch.setattr(rdma.sysfs, "count_bond_members", lambda name: 2)
    plan = build_plan(
        [make_host(rank, {"bond": make_port(f"10.0.0.{rank + 1}/24")}) for rank in (0, 1)]
    )
    assert get_rails(plan) == [("bond", "bond"), ("bond#1", "bond#1")]
    assert len(plan.rails[0, 1].probe_results) == 2
    assert collect_warnings(plan, 0) == []


def test_infiniband_loss_names_the_partition_key():
    assert Config().pkey_index is None
    hosts = [
        make_host(rank, {"ib": make_port((0, f"fe80::{rank + 1}/64", 0), lid=rank + 1)})
        for rank in (0, 1)
    ]
    with pytest.raises(StartupError, match="ALLRAIL_PKEY_INDEX") as error:
        build_plan(hosts, make_cabling_probe())
    assert "4791" not in str(error.value)


@pytest.mark.parametrize(
    ("addresses", "values", "expected_fix"),
    [
        (ONE_SUBNET, (0, 0, 0), "arp_ignore=1 arp_announce=2"),
        (ONE_SUBNET, (1, 2, 1), "rp_filter=2"),
        (ONE_SUBNET, (1, 2, 2), None),
        (ROUTED, (2, 0, 1), "arp_announce=2 rp_filter=2"),
        ([["10.0.0.1/24", "10.0.1.1/24"], ["10.0.0.2/24", "10.0.1.2/24"]], (0, 0, 1), None),
    ],
)
def test_advice_names_only_the_sysctls_that_are_wrong(addresses, values, expected_fix):
    hosts = [
        make_host(rank, {"p0": make_port(first), "p1": make_port(second)})
        for rank, (first, second) in enumerate(addresses)
    ]
    hosts[1].sysctls_by_ip = {
        address.partition("/")[0]: Sysctls(f"eth{index}", *values)
        for index, address in enumerate(addresses[1])
    }
    (warning,) = collect_warnings(build_plan(hosts, make_cabling_probe(("p0", "p0"))), 0)
    fixes = re.findall(
        r"rank (\d) \S+ has .*`sysctl (.*)`", warning.replace("net.ipv4.conf.all.", "")
    )
    assert fixes == ([("1", expected_fix)] if expected_fix else [])


@pytest.mark.parametrize(("port_rate", "is_slow"), [(12e9, False), (1e9, True)])
def test_ranks_that_share_a_port_share_its_rate(port_rate, is_slow):
    hosts = [make_host(rank, {"p0": make_port(f"10.0.0.{rank // 8 + 1}/24")}) for rank in range(16)]
    for host in hosts:
        host.machine_id = f"machine{host.rank // 8}"
    result = replace(PASSED, bytes_per_second=port_rate / 64)
    plan = build_plan(hosts, lambda pair: (result, result))
    assert bool(collect_warnings(plan, 0)) == is_slow


def test_shared_rail_is_not_slow_beside_an_exclusive_one():
    ports = [{"shared": make_port(f"10.0.0.{rank + 1}/24")} for rank in range(5)]
    for rank in (0, 1):
        ports[rank]["direct"] = make_port(f"10.0.1.{rank + 1}/24")
    result = replace(PASSED, bytes_per_second=PASSED.bytes_per_second / 4)
    plan = build_plan(
        [make_host(rank, rank_ports) for rank, rank_ports in enumerate(ports)],
        lambda pair: (result, result) if pair[0] == "shared" else None,
    )
    assert len(get_rails(plan)) == 2
    assert collect_warnings(plan, 0) == []


@pytest.mark.parametrize(
    ("received", "is_pending"),
    [(NO_DATA, True), (replace(PASSED, is_data_intact=False), False)],
)
def test_failed_rail_is_pending_unless_it_corrupted_data(received, is_pending):
    plan = build_plan(
        make_spark_pair(), lambda pair: pair[0] == "rocep1s0f1" and (PASSED, received)
    )
    assert get_pending_rails(plan) == [("rocep1s0f1",) * 2] * is_pending
    assert [result.passed for result in plan.get_links(0)] == [True, *[False] * is_pending, True]


DOWN, DOWN_WITH_ADDRESS, UP, ABSENT = "down", "down with an address", "up", "absent"


@pytest.mark.parametrize(
    ("states", "hca", "is_pending"),
    [
        ((DOWN_WITH_ADDRESS, DOWN_WITH_ADDRESS), None, True),
        ((UP, DOWN), None, True),
        ((DOWN, DOWN), None, False),
        ((DOWN, DOWN), "p", False),
        ((DOWN, DOWN), "p0,p1", True),
        ((UP, ABSENT), None, False),
        ((UP, ABSENT), "p", True),
        ((UP, ABSENT), "^p1", False),
        ((ABSENT, ABSENT), "p0,p1", True),
    ],
)
def test_unavailable_port_is_pending_only_if_it_is_expected(states, hca, is_pending):
    def make_ports(rank, state):
        addresses = [f"10.0.1.{rank + 1}/24"] * (state != DOWN)
        second = {} if state == ABSENT else {"p1": make_port(*addresses, active=state == UP)}
        return {"p0": make_port(f"10.0.0.{rank + 1}/24")} | second

    def make_hosts(**settings):
        return [
            make_host(rank, make_ports(rank, state), hca=hca, **settings)
            for rank, state in enumerate(states)
        ]

    plan = build_plan(make_hosts())
    assert get_pending_rails(plan) == [("p1", "p1")] * is_pending
    assert any("the rail p1" in warning for warning in collect_warnings(plan, 0)) == is_pending
    with pytest.raises(StartupError, match="1 verbs rails verified"):
        build_plan(make_hosts(min_rails=2))


def test_unused_port_at_the_end_of_a_chain_is_not_pending():
    ports = [
        {"p0": make_port("10.0.0.1/24"), "p1": make_port(active=False)},
        {"p0": make_port("10.0.0.2/24"), "p1": make_port("10.0.1.2/24")},
        {"p0": make_port(active=False), "p1": make_port("10.0.1.3/24")},
    ]
    plan = build_plan([make_host(rank, rank_ports) for rank, rank_ports in enumerate(ports)])
    assert plan.get_pending_paths() == []


def test_no_implicit_fallback_from_verbs_to_tcp():
    with pytest.raises(StartupError, match="0 verbs rails verified"):
        build_plan(make_spark_pair(), make_cabling_probe())
    plan = build_plan([make_spark_pair()[0], make_host(1, {})])
    assert plan.rails[0, 1].purpose == "tcp"
    assert "uses TCP to rank 1" in collect_warnings(plan, 0)[0]
    assert build_plan(make_spark_pair(transport="tcp")).rails[0, 1].purpose == "tcp"
    with pytest.raises(
        StartupError, match="no transport between them, as they are on different hosts"
    ):
        build_plan(make_spark_pair(transport="shm"))


def test_registration_error_includes_a_fix():
    error = OSError(errno.ENOMEM, "ibv_reg_mr: Cannot allocate memory")
    healthy, faulty = "CmaTotal: 128 kB\nCmaFree: 100 kB", "CmaTotal: 128 kB\nCmaFree: 9000 kB"
    assert "kho=off" in explain_registration_error(error, 100, 2, -1, faulty)
    text = explain_registration_error(error, 100, 2, 64, healthy)
    assert "kho" not in text
    assert (
        "needs 200 bytes of locked memory (100 on each of 2 devices) and the memlock limit is 64"
        in text
    )


def test_build_without_verbs_is_reported(monkeypatch):
    monkeypatch.setattr(_core, "HAS_VERBS", False)
    monkeypatch.setattr(rdma, "list_kernel_devices", lambda: ["mlx5_0"])
    assert "(mlx5_0) but allrail was built without verbs" in str(
        rdma.discover_devices([], Config()).problem
    )


@pytest.mark.parametrize(
    "text", ["::ffff:10.0.0.1", "::ffff:a00:1", "0000:0000:0000:0000:0000:ffff:0a00:0001"]
)
def test_ipv4_mapped_gid_notations_parse_to_one_address(text):
    gid = SimpleNamespace(index=3, gid=text, roce_version=2, interface_index=1)
    interface = Interface("eth0", 1, True, [ip_interface("10.0.0.1/24")])
    assert rdma.parse_gid_address(gid, [interface]) == Address("10.0.0.1", 24, 3, 2)
