"""The part of gpu.nvlink that judges Fabric Manager and the GPUs' place in its fabric."""

from collections.abc import Iterator

from railcheck.checks.facts.gpu.fabric_manager import FabricManager
from railcheck.checks.facts.gpu.smi import Complaints, Gpu, Gpus
from railcheck.checks.facts.platform import Platform
from railcheck.checks.model.check import FAIL, WARN, Finding, unknown
from railcheck.checks.rules.gpu.common import listed, lost_names
from railcheck.checks.rules.gpu.nvlink import nvlink

START = "Run `systemctl enable --now nvidia-fabricmanager`; /var/log/fabricmanager.log says why it stopped."
MATCH = (
    "Install the Fabric Manager package of exactly the driver's version, then restart nvidia-fabricmanager."
)


@nvlink.also
def service(manager: FabricManager, gpus: Gpus | None, node: Platform | None) -> Iterator[Finding]:
    devices = gpus.devices if gpus else ()
    # Blackwell's switches are not on the PCI bus. A guest's and a Grace rack's are managed elsewhere.
    own_fabric = node and not node.virtual and not node.grace and any(map(_has_fabric, devices))
    if not (manager.switches or (own_fabric and manager.version)):
        return
    stale = bool(gpus and manager.version and manager.version != gpus.driver)
    versions = f"is version {manager.version}, and the driver is {gpus.driver if gpus else ''}"
    evidence = [f"unit:{manager.unit}", f"Fabric Manager version is : {manager.version}" if stale else ""]
    if manager.running is None:
        yield unknown("the nvidia-fabricmanager unit is not active, and processes are hidden from this user")
    elif not manager.running:
        message = "Fabric Manager is not running, so new jobs cannot use the GPUs"
        yield Finding(
            f"{message}; it {versions}" if stale else message,
            observed=manager.unit or "not running",
            expected="active",
            evidence=evidence,
            status=WARN if devices and all(gpu.mig for gpu in devices) else FAIL,
            fix=MATCH if stale else START,
        )
    elif stale and gpus and manager.unit == "active":
        message = f"the installed Fabric Manager {versions}, so it will not start again"
        yield Finding(message, "fabricmanager", manager.version, gpus.driver, evidence, WARN, fix=MATCH)


def _has_fabric(gpu: Gpu) -> bool:
    return gpu.fabric_state not in ("", "Not Supported")


@nvlink.also
def registration(gpus: Gpus | None, said: Complaints | None) -> Iterator[Finding]:
    members = [gpu for gpu in gpus.devices if _has_fabric(gpu) and not gpu.mig] if gpus else []
    outside = [x for x in members if x.fabric_state != "Completed" or x.fabric_status not in ("", "Success")]
    fields = ("fabric_state", "fabric_status", "fabric_health", "fabric_bandwidth")
    if outside:
        first, alone = outside[0], len(outside) == 1
        state = first.fabric_status if first.fabric_state == "Completed" else first.fabric_state
        yield Finding(
            f"{listed(gpu.label for gpu in outside)} did not join the NVLink fabric: {state}",
            first.label if alone else None,
            observed=state,
            expected="Completed, Success",
            evidence=first.evidence(*fields),
            status=FAIL if len(members) > 1 else WARN,
            related=[*(name for gpu in outside for name in gpu.names), *lost_names(said)],
            fix="Stop nvidia-fabricmanager, reset the GPUs with `nvidia-smi -r` and start it, or reboot.",
        )
    for gpu in members:
        if gpu.fabric_health in ("Unhealthy", "Limited Capacity") or gpu.fabric_bandwidth == "Degraded":
            health = gpu.fabric_health or gpu.fabric_bandwidth
            yield Finding(
                f"the NVLink fabric of {gpu.label} is impaired: {health}",
                gpu.label,
                observed=health,
                expected="Healthy",
                evidence=gpu.evidence(*fields),
                status=FAIL if health == "Unhealthy" else WARN,
                related=[*gpu.names, *lost_names(said)],
            )
