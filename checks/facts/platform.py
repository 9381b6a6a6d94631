"""What kind of machine a node is."""

from msgspec import Struct

from railcheck.checks.facts.sysfs import parse_files, read_files
from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import Unseen, reads

DMI = "/sys/class/dmi/id"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
GRACE_SOC = "jep106:036b:0241"

PLATFORM = Command(
    "platform",
    read_files(
        "/proc/sys/kernel/hostname",
        BOOT_ID,
        "/proc/uptime",
        "/sys/devices/soc0/soc_id",
        *(f"{DMI}/{name}" for name in ("sys_vendor", "product_name", "bios_version")),
        before=r"""
echo "arch:$(uname -m)"
echo "time:$(date +%s)"
sed -n '/^$/q; s/^model name[^:]*: */cpu:/p; s/^flags.* hypervisor.*/hypervisor:yes/p' /proc/cpuinfo
echo "virt:$(systemd-detect-virt --vm 2>/dev/null)"
""",
    ),
)


class Platform(Struct, frozen=True):
    hostname: str
    arch: str
    cpu: str
    vendor: str
    product: str
    bios: str
    virtual: bool
    grace: bool
    boot_id: str
    uptime_s: float
    now: float
    """Seconds since the epoch by the node's clock."""


@reads(PLATFORM)
def platform(text: str) -> Platform:
    files = parse_files(text)
    try:
        arch, now, uptime_s = files["arch"], float(files["time"]), float(files["/proc/uptime"].split()[0])
    except (KeyError, IndexError, ValueError) as error:
        raise Unseen("the node's architecture, time or uptime is unreadable") from error
    return Platform(
        hostname=files.get("/proc/sys/kernel/hostname", ""),
        arch=arch,
        cpu=files.get("cpu", ""),
        vendor=files.get(f"{DMI}/sys_vendor", "").strip(),
        product=files.get(f"{DMI}/product_name", "").strip(),
        bios=files.get(f"{DMI}/bios_version", "").strip(),
        # systemd's answer comes first: it knows that a cloud's bare-metal instance is no guest.
        virtual=files["virt"] != "none" if files.get("virt") else "hypervisor" in files,
        grace=files.get("/sys/devices/soc0/soc_id") == GRACE_SOC,
        boot_id=files.get(BOOT_ID, ""),
        uptime_s=uptime_s,
        now=now,
    )
