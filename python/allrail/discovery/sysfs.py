"""Reads the kernel's attribute files, any of which may be missing in a container."""

from pathlib import Path

ROOT = Path("/sys")


def read_text(path: Path) -> str:
    """Return "" if `path` cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_integer(path: Path) -> int:
    """Return 0 if `path` cannot be read."""
    return int(read_text(path) or 0)


def count_bond_members(interface_name: str) -> int:
    """Return the number of links over which the interface spreads its flows. 1 unless a bond."""
    directory = ROOT / "class/net" / interface_name
    # A VLAN's only lower interface may be a bond.
    for candidate in (directory, *directory.glob("lower_*")):
        mode = read_text(candidate / "bonding/mode").partition(" ")[0]
        if mode == "802.3ad":
            return max(read_integer(candidate / "bonding/ad_num_ports"), 1)
        if mode == "balance-xor":
            states = [read_text(path) for path in candidate.glob("lower_*/operstate")]
            return max(states.count("up"), 1)
    return 1


def has_hot_plug_nic() -> bool:
    """Whether this is a DGX Spark, whose NIC is on the PCI bus only while it has a cable."""
    return (ROOT / "devices/platform/MTKP0001:00").exists()
