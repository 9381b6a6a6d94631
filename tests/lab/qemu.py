"""Guests with a real Debian kernel, for what this machine's kernel cannot show: Soft-RoCE, an IOMMU, ACS.

with guests(tmp_path, count=2, roce=True) as lab:
    lab.run("g1", "ibv_devices")                       # as root; `user=USER` is an account with sudo
    railcheck("triage", "g1", "-F", lab.ssh_config)

A guest runs this machine's programs from /usr, shared read-only. All else lives in its memory.
Without KVM a boot takes a minute or so: mark such tests `full`.
"""

import contextlib
import fcntl
import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.lab import missing, require_tool

USER = "admin"
BOOT_TIMEOUT_S = 600
HOME = Path(pwd.getpwuid(os.getuid()).pw_dir)
CACHE = Path(os.environ.get("RAILCHECK_LAB_CACHE") or HOME / ".cache" / "railcheck-lab")
MODULES = ("virtio_pci", "virtio_net", "9pnet_virtio", "9p")
ROCE_MODULES = ("crc32_generic", "ib_uverbs", "rdma_rxe")
ETC = ("alternatives", "ld.so.cache", "libibverbs.d", "libnl-3", "login.defs", "os-release")

# A root port with a switch under it, and a device under each of the switch's two ports.
PCIE_SWITCH = (
    "pcie-root-port,id=root1,chassis=1,slot=1,addr=0x10",
    "x3130-upstream,id=up,bus=root1",
    "xio3130-downstream,id=down1,bus=up,chassis=2,slot=1",
    "xio3130-downstream,id=down2,bus=up,chassis=3,slot=1",
    "virtio-rng-pci,bus=down1",
    "virtio-rng-pci,bus=down2",
    "pcie-root-port,id=root2,chassis=4,slot=1,addr=0x11",
    "virtio-rng-pci,bus=root2",
)

INIT = """#!/busybox sh
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sys /sys
/busybox mount -t devtmpfs dev /dev
/busybox ln -s /proc/self/fd /dev/fd
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 usr /usr
export PATH=/usr/sbin:/usr/bin
/busybox hostname "g$number"
/busybox ip link set lo up
/busybox ip addr add 10.0.2.15/24 dev eth0
/busybox ip link set eth0 up
if [ -e /sys/class/net/eth1 ]; then
  /busybox ip addr add "10.77.0.$number/24" dev eth1
  /busybox ip link set eth1 up
  rdma link add rxe0 type rxe netdev eth1
  /busybox chmod 666 /dev/infiniband/*
fi
/busybox chown -R 0:0 /etc
exec /usr/sbin/sshd -D -e
"""

FILES = {
    "passwd": f"root:x:0:0::/root:/bin/sh\nsshd:x:100:65534::/run/sshd:/bin/false\n"
    f"{USER}:x:1000:1000::/:/bin/sh",
    "shadow": f"root:*:20000::::::\n{USER}:*:20000::::::",
    "group": f"root:x:0:\n{USER}:x:1000:",
    "hosts": "127.0.0.1 localhost\n10.77.0.1 g1\n10.77.0.2 g2",
    "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files",
    "sudoers": f"Defaults secure_path=/usr/sbin:/usr/bin\n{USER} ALL=(ALL) NOPASSWD: ALL",
    "security/limits.conf": "",
    "pam.d/other": "auth required pam_permit.so\naccount required pam_permit.so\n"
    "session required pam_limits.so",
    "ssh/sshd_config": "HostKey /etc/ssh/host_key\nAuthorizedKeysFile /etc/ssh/client_key.pub\nUsePAM yes\n"
    "StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    "KexAlgorithms curve25519-sha256,curve25519-sha256@libssh.org",
}


@dataclass(frozen=True)
class Guests:
    names: list[str]
    """`g1`, `g2`. With `roce` they reach each other under these names."""
    ssh_config: Path

    def run(self, name, script, user="root", timeout_s=300):
        argv = ["ssh", "-F", self.ssh_config, "-l", user, name, "sh -s"]
        return subprocess.run(argv, input=script, capture_output=True, text=True, timeout=timeout_s)


def kernel_root():
    """Debian's kernel package, unpacked in a cache and never installed."""
    root = CACHE / "kernel"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(root.glob("boot/vmlinuz-*")):
            _unpack_kernel(root)
        if not any(root.glob("lib/modules/*/modules.dep")):
            subprocess.run([require_tool("depmod"), "-b", root, _version(root)], check=True)
    return root


def _unpack_kernel(root):
    listed = subprocess.run([require_tool("apt-cache"), "depends", "linux-image-amd64"], capture_output=True)
    package = re.search(r"Depends: (linux-image-\S+)", listed.stdout.decode())
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        if not package or subprocess.run(["apt-get", "download", package[1]], cwd=folder).returncode:
            missing("Debian's kernel package cannot be downloaded")
        subprocess.run(["dpkg-deb", "-x", next(Path(folder).glob("*.deb")), f"{folder}/all"], check=True)
        if Path(f"{folder}/all/usr/lib/modules").is_dir():
            Path(f"{folder}/all/lib").symlink_to("usr/lib")
        os.rename(f"{folder}/all", root)


def _version(root):
    return next(root.glob("boot/vmlinuz-*")).name.removeprefix("vmlinuz-")


def _initramfs(folder, kernel, modules):
    tree = folder / "tree"
    for name in ("modules", "proc", "sys", "dev", "usr", "root", "tmp", "run/sshd", "var", "etc/sysctl.d"):
        (tree / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (tree / name).symlink_to(f"usr/{name}")
    _add_busybox(tree)
    asked = [require_tool("modprobe"), "-d", kernel, "-S", _version(kernel), "--show-depends", "-a", *modules]
    paths = re.findall(r"^insmod (\S+)", subprocess.check_output(asked, text=True), re.MULTILINE)
    for number, path in enumerate(dict.fromkeys(paths)):
        shutil.copy(path, tree / "modules" / f"{number:02d}-{Path(path).name}")
    ours = [f"/etc/{name}" for name in ETC if os.path.exists(f"/etc/{name}")]
    subprocess.run(["cp", "-a", *ours, tree / "etc"], check=True)
    (tree / "etc/security/limits.d").mkdir(parents=True)
    for name, text in FILES.items():
        (tree / "etc" / name).parent.mkdir(exist_ok=True)
        (tree / "etc" / name).write_text(f"{text}\n")
    for name in ("host_key", "client_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    shutil.copy(folder / "host_key", tree / "etc/ssh")
    shutil.copy(folder / "client_key.pub", tree / "etc/ssh")
    (tree / "init").write_text(INIT)
    subprocess.run(["chmod", "-R", "a+rX", tree], check=True)
    for name, mode in {"init": 0o755, "tmp": 0o1777, "etc/ssh/host_key": 0o600, "etc/sudoers": 0o440}.items():
        (tree / name).chmod(mode)
    archive = f"find . | {require_tool('cpio')} --quiet -o -H newc -R 0:0 > ../initramfs"
    subprocess.run(archive, shell=True, cwd=tree, check=True)


def _add_busybox(tree):
    """With its libraries, if it has any, under the /usr that the share will cover."""
    busybox = require_tool("busybox")
    shutil.copy(busybox, tree / "busybox")
    for library in re.findall(
        r"/\S+", subprocess.run(["ldd", busybox], capture_output=True, text=True).stdout
    ):
        target = tree / "usr" / library.removeprefix("/usr").lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _qemu(folder, kernel, number, port, cable, iommu, devices, cmdline):
    words = "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests"
    words += f" number={number} {cmdline}"
    argv = [
        *(require_tool("qemu-system-x86_64"), "-machine", "q35", "-m", "768", "-nodefaults", "-no-reboot"),
        *("-display", "none", "-serial", f"file:{folder}/g{number}.log"),
        *("-kernel", next(kernel.glob("boot/vmlinuz-*")), "-initrd", folder / "initramfs"),
        *("-append", f"{words} intel_iommu=on" if iommu else words),
        *(["-device", "intel-iommu"] if iommu else []),
        *("-virtfs", "local,path=/usr,mount_tag=usr,security_model=none,readonly=on,multidevs=remap"),
        *("-netdev", f"user,id=ssh,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
        *("-device", "virtio-net-pci,netdev=ssh,romfile="),
    ]
    if cable:
        ends = f"local.path={cable}/{number},remote.type=unix,remote.path={cable}/{3 - number}"
        argv += ["-netdev", f"dgram,id=roce,local.type=unix,{ends}"]
        argv += ["-device", f"virtio-net-pci,netdev=roce,romfile=,mac=52:54:00:77:00:0{number}"]
    return [*argv, *(word for device in devices for word in ("-device", device))]


@contextlib.contextmanager
def guests(folder, count=1, roce=False, iommu=False, devices=(), cmdline=""):
    """`roce` cables two guests together as `rxe0`. `devices` are QEMU's, such as `PCIE_SWITCH`."""
    require_tool("qemu-system-x86_64"), require_tool("sshd"), roce and require_tool("rdma")
    kernel, folder = kernel_root(), folder / "guests"
    _initramfs(folder, kernel, [*MODULES, *(ROCE_MODULES if roce else ())])
    ports = {f"g{number}": _free_port() for number in range(1, count + 1)}
    host_key = (folder / "host_key.pub").read_text()
    (folder / "known_hosts").write_text("".join(f"[127.0.0.1]:{port} {host_key}" for port in ports.values()))
    lab = Guests(list(ports), folder / "ssh_config")
    lab.ssh_config.write_text(
        "".join(f"Host {name}\n Port {port}\n" for name, port in ports.items())
        + f"Host *\n HostName 127.0.0.1\n User root\n IdentityFile {folder}/client_key\n IdentityAgent none\n"
        + f" UserKnownHostsFile {folder}/known_hosts\n GlobalKnownHostsFile /dev/null\n BatchMode yes\n"
    )
    with contextlib.ExitStack() as stack:
        # A socket's path must be short.
        cable = stack.enter_context(tempfile.TemporaryDirectory()) if roce else None
        running = []
        for number, port in enumerate(ports.values(), 1):
            argv = _qemu(folder, kernel, number, port, cable, iommu, devices, cmdline)
            running.append(stack.enter_context(subprocess.Popen(argv, stdin=subprocess.DEVNULL)))
            stack.callback(running[-1].kill)
        for name, process in zip(ports, running, strict=True):
            _await_sshd(process, folder / f"{name}.log")
        yield lab


def _await_sshd(process, log):
    until = time.monotonic() + BOOT_TIMEOUT_S
    while "Server listening" not in (said := log.read_text(errors="replace") if log.exists() else ""):
        assert process.poll() is None and time.monotonic() < until, f"the guest did not boot:\n{said}"
        time.sleep(0.5)
