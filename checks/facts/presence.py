"""Which GPUs and RDMA adapters are on the PCI bus, read with no tool, driver or privilege."""

from msgspec import Struct

from railcheck.checks.facts.sysfs import parse_files, read_files
from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import Unseen, reads
from railcheck.inventory.profile import Profile

NVIDIA, AMD, MELLANOX = "0x10de", "0x1002", "0x15b3"
DISPLAY_CLASS, ACCELERATOR_CLASS, NETWORK_CLASS, INFINIBAND_CLASS = "0x03", "0x12", "0x02", "0x0c06"

PRESENCE = Command(
    "presence",
    read_files(
        before=r"""
[ -d /sys/bus/pci/devices ] && echo bus:pci
for d in /sys/bus/pci/devices/*; do
  read -r class < "$d/class" || continue
  case $class in 0x02*|0x03*|0x0c06*|0x12*) ;; *) continue;; esac
  read -r vendor < "$d/vendor"; read -r device < "$d/device"
  echo "function:${d##*/} $class $vendor $device"
done 2>/dev/null
for d in /sys/class/infiniband/*; do [ -e "$d" ] && echo "verbs:${d##*/}"; done
"""
    ),
)


class Presence(Struct, frozen=True):
    gpus: dict[str, str]
    """NVIDIA GPUs: PCI address to device id."""
    other_accelerators: dict[str, str]
    """PCI address to `vendor:device`. The GPU checks cannot read these."""
    nics: dict[str, str]
    """Mellanox and InfiniBand functions: PCI address to device id."""
    verbs_devices: tuple[str, ...]
    """RDMA devices of any vendor, software ones included."""


@reads(PRESENCE)
def presence(text: str) -> Presence:
    files = parse_files(text)
    if "bus" not in files:
        raise Unseen("/sys/bus/pci is not visible")
    found = Presence({}, {}, {}, tuple(files.get("verbs", "").split()))
    for line in files.get("function", "").splitlines():
        if len(words := line.split()) != 4:
            raise Unseen("a PCI function's class, vendor or device is unreadable")
        address, kind, vendor, device = words
        if vendor == NVIDIA and kind.startswith(DISPLAY_CLASS):
            found.gpus[address] = device
        elif kind.startswith(ACCELERATOR_CLASS) or (vendor == AMD and kind.startswith("0x0380")):
            found.other_accelerators[address] = f"{vendor}:{device}"
        elif kind.startswith(INFINIBAND_CLASS) or (vendor == MELLANOX and kind.startswith(NETWORK_CLASS)):
            found.nics[address] = device
    return found


def no_gpus(want: Profile, bus: Presence | None) -> str | None:
    """Why GPU checks do not apply, for a check's `unless`."""
    if want.gpu.count == 0:
        return "no GPUs by contract"
    promised = want.gpu.count or want.gpu.model or want.gpu.interconnect
    if not promised and bus and not bus.gpus and not bus.other_accelerators:
        return "no GPU on the PCI bus"
    return None


def no_rdma(want: Profile, bus: Presence | None) -> str | None:
    """Why RDMA checks do not apply, for a check's `unless`."""
    if want.rdma.rails == 0:
        return "no RDMA by contract"
    promised = want.rdma.rails or want.rdma.rate_gbps or want.rdma.link_layer
    if not promised and bus and not bus.nics and not bus.verbs_devices:
        return "no RDMA adapter on the PCI bus"
    return None


def no_gpus_or_rdma(want: Profile, bus: Presence | None) -> str | None:
    return "no GPU and no RDMA adapter" if no_gpus(want, bus) and no_rdma(want, bus) else None
