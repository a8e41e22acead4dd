"""QEMU virtual machines with Soft-RoCE, which needs a separate kernel for each host.

The VMs run Debian's kernel without hardware acceleration, and mount this machine's files read-only.
A pair has three links: eth0 and eth1, which tests turn into RDMA rails, and eth2, a plain Ethernet
port. In a ring, each VM's eth0 connects to the next VM's eth1. Each link is a Unix socket pair, so
no packet reaches a real network.
"""

import fcntl
import lzma
import platform
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from harness import load
from harness.capabilities import require_capability
from harness.ranks import Ranks
from harness.worker import PRELOADED_MODULES

ROOT = Path(__file__).resolve().parents[2]
IMAGE = (ROOT / "build" / "lab").resolve()
_MODULES = (
    "virtio_pci virtio_net virtio_console 9pnet_virtio 9p crc32_generic rdma_rxe ib_uverbs"
    " sch_netem sch_tbf nf_tables"
)
_DEBIAN_ARCH, _MACHINE, _CONSOLE = {
    "x86_64": ("amd64", "q35", "ttyS0"),
    "aarch64": ("arm64", "virt", "ttyAMA0"),
}[platform.machine()]
QEMU = f"qemu-system-{platform.machine()}"

# Soft-RoCE moves packets in kernel threads on the VM's one CPU. Workers get the lowest priority,
# since their polling would otherwise stall a rail for long enough to cause a failover.
_INIT_SCRIPT = """\
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=524288 files /files
cd /files
mount -t proc none proc
mount -t sysfs none sys
mount -t devtmpfs none dev
mount -t tmpfs none run
hostname "node$node"
ip link set lo up
until [ -e dev/vport*p1 ]; do sleep 0.1; done
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run OPENBLAS_NUM_THREADS=1
chroot . nice -n 19 env {worker_command} /dev/$(basename dev/vport*p1)
poweroff -f
"""

# Undoes the previous test's network configuration.
_RESET_SCRIPT = """
for device in /sys/class/infiniband/*; do [ ! -e $device ] || rdma link delete ${device##*/}; done
nft flush ruleset
for port in $(cd /sys/class/net; echo eth*); do
  tc qdisc del dev $port root 2>/dev/null || true
  ip link set $port down
  ip addr flush dev $port
  echo 0 > /proc/sys/net/ipv6/conf/$port/accept_dad
  ip link set $port mtu 9000 up
done
[ ! -e /sys/class/net/eth2 ] || ip addr add 198.18.9.$((node + 1))/24 dev eth2
"""

TWO_RAILS = """
ip addr add 198.18.0.$((node + 1))/24 dev eth0
ip addr add 198.18.1.$((node + 1))/24 dev eth1
rdma link add rxe0 type rxe netdev eth0
rdma link add rxe1 type rxe netdev eth1
"""

RING_OF_FOUR = """
ip addr add 198.18.$node.1/24 dev eth0
ip addr add 198.18.$(((node + 3) % 4)).2/24 dev eth1
rdma link add rxe0 type rxe netdev eth0
rdma link add rxe1 type rxe netdev eth1
"""


def require_qemu():
    require_capability(shutil.which(QEMU), QEMU)


def _check_output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def _fetch_kernel():
    """Download the kernel and the required modules into IMAGE, numbering modules in load order."""
    with tempfile.TemporaryDirectory(dir=IMAGE.parent) as name:
        work_directory = Path(name)
        packages = [f"linux-image-6.12-{_DEBIAN_ARCH}", f"linux-image-{_DEBIAN_ARCH}"]
        depends = _check_output("apt-cache", "depends", *packages, text=True)
        _check_output(
            "apt-get",
            "download",
            re.findall(r"Depends: (linux-image-\S+)", depends)[0],
            cwd=work_directory,
        )
        _check_output("dpkg", "-x", next(work_directory.glob("*.deb")), work_directory)
        base = (
            work_directory if (work_directory / "lib/modules").exists() else work_directory / "usr"
        )
        version = next((base / "lib/modules").iterdir()).name
        _check_output("depmod", "-b", base, version)
        insmod_commands = _check_output(
            "modprobe", "-d", base, "-S", version, "-D", "-a", *_MODULES.split(), text=True
        )
        modules = work_directory / "image/modules"
        modules.mkdir(parents=True)
        for index, path in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", insmod_commands))):
            data = Path(path).read_bytes()
            (modules / f"{index:03}.ko").write_bytes(
                lzma.decompress(data) if path.endswith(".xz") else data
            )
        next((work_directory / "boot").glob("vmlinuz-*")).rename(modules.parent / "vmlinuz")
        modules.parent.rename(IMAGE)


def _ensure_kernel():
    IMAGE.parent.mkdir(exist_ok=True)
    with IMAGE.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # Several pytest processes may get here at once.
        if not (IMAGE / "vmlinuz").exists():
            _fetch_kernel()


def _make_initrd(directory, preloaded_modules):
    initrd_root = directory / "initrd"
    shutil.copytree(IMAGE / "modules", initrd_root / "modules")
    for name in ("bin", "files"):
        (initrd_root / name).mkdir()
    shutil.copy("/bin/busybox", initrd_root / "bin")
    # Workers import the test modules whose top-level functions they are sent.
    test_directories = sorted({str(path.parent) for path in ROOT.glob("tests/*/test_*.py")})
    python_path = ":".join([str(ROOT / "tests"), *test_directories])
    worker_command = shlex.join(
        [f"PYTHONPATH={python_path}", sys.executable, "-m", "harness.worker", *preloaded_modules]
    )
    (initrd_root / "init").write_text(_INIT_SCRIPT.format(worker_command=worker_command))
    (initrd_root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(initrd_root)) for path in sorted(initrd_root.rglob("*")))
    (directory / "initrd.cpio").write_bytes(
        _check_output("cpio", "--quiet", "-o", "-H", "newc", input=names.encode(), cwd=initrd_root)
    )


class Lab:
    def __init__(self, directory, ring_size=0):
        """Boot a pair of VMs, or a ring of `ring_size`. Console logs are written to `directory`."""
        _ensure_kernel()
        # A ring's workers are used only once, so preloading would save no time.
        _make_initrd(directory, [] if ring_size else PRELOADED_MODULES)
        socket_pairs = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(ring_size or 3)]
        self._vms, self._connections = [], []
        for node in range(ring_size or 2):
            host_end, guest_end = socket.socketpair()
            ports = (
                [socket_pairs[node][0], socket_pairs[node - 1][1]]
                if ring_size
                else [pair[node] for pair in socket_pairs]
            )
            self._boot_vm(node, directory, guest_end, ports)
            self._connections.append(Connection(host_end.detach()))

    def _boot_vm(self, node, directory, serial, ports):
        command = [
            QEMU, "-M", _MACHINE, "-accel", "tcg", "-cpu", "max", "-m", "2G",
            "-nodefaults", "-display", "none", "-no-reboot",
            "-kernel", IMAGE / "vmlinuz", "-initrd", directory / "initrd.cpio",
            "-append", f"console={_CONSOLE} quiet panic=-1 mitigations=off node={node}",
            "-serial", f"file:{directory}/node{node}.log",
            "-virtfs",
            "local,path=/,mount_tag=files,security_model=none,readonly=on,multidevs=remap",
            "-chardev", f"socket,id=worker,fd={serial.fileno()}",
            "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=worker",
        ]  # fmt: skip
        for index, port in enumerate(ports):
            mac = f"52:54:00:00:0{index}:0{node + 1}"
            command += ["-netdev", f"dgram,id=eth{index},local.type=fd,local.str={port.fileno()}"]
            command += [
                "-device",
                f"virtio-net-pci,netdev=eth{index},romfile=,mac={mac}",
            ]
        sockets = [serial, *ports]
        self._vms.append(
            subprocess.Popen(command, pass_fds=[endpoint.fileno() for endpoint in sockets])
        )
        for endpoint in sockets:
            endpoint.close()

    def spawn_ranks(self, script=TWO_RAILS):
        """Return a new worker on each VM, configured by `script`, which may use $node."""
        ranks = Ranks(self._connections)
        ranks.run(lambda ctx: ctx.run_shell(f"node={ctx.rank}\n{_RESET_SCRIPT}{script}"))
        return ranks

    def close(self):
        for vm, connection in zip(self._vms, self._connections, strict=True):
            vm.kill()
            vm.wait()
            connection.close()


def replug_rxe0(ctx):
    """Delete and add rxe0 under load. Return the seconds from adding it until it carries data."""
    ctx.run_shell("rdma link delete rxe0")  # Returns only after all processes have closed it.
    load.wait_for_link_states(ctx, {"rxe0": "down"})
    bytes_sent = ctx.get_link_field("bytes_sent")["rxe0"]
    start_time = time.monotonic()
    ctx.run_shell("rdma link add rxe0 type rxe netdev eth0")
    ctx.wait_until(lambda: ctx.get_link_field("bytes_sent")["rxe0"] > bytes_sent or ctx.load.error)
    seconds = time.monotonic() - start_time
    load.wait_for_progress(ctx)
    return seconds


def count_verbs_resources(ctx):
    """Return the kernel's counts of RDMA objects, pinned memory and `load.count_resources()`."""
    pinned = re.search(r"VmPin:.*", Path("/proc/self/status").read_text())[0]
    lines = ctx.run_shell("rdma resource show").splitlines()
    return (
        sorted(line.split(maxsplit=1)[1].strip() for line in lines),
        pinned,
        load.count_resources(),
    )


def read_packets_sent(ctx):
    """Return the kernel's count of sent packets, by RDMA device."""
    return {
        device.name: int((device / "ports/1/hw_counters/sent_pkts").read_text())
        for device in Path("/sys/class/infiniband").iterdir()
    }
