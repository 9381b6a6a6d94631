from railcheck.checks.facts.host.configuration import CONFIGURATION, FOLDERS, GOVERNORS, TOOLS
from railcheck.checks.facts.host.paging import BALANCING
from railcheck.fakes.sim.areas.host.kernel import Boot
from railcheck.fakes.sim.areas.host.paging import Paging
from railcheck.fakes.sim.areas.stack.software import Software
from railcheck.fakes.sim.declare import files, renders
from railcheck.fakes.sim.machine import Machine


@renders(CONFIGURATION)
def configuration(machine: Machine) -> str:
    machine_id = f"{machine.dice('machine id').getrandbits(48):012x}"
    settings = machine.state(Software).settings
    return files(
        {
            "identity": f"{machine.name}, kernel {machine.state(Boot).release}, machine id {machine_id}",
            "guests": "none",
            "lifelines": "eno1 ",
            "root": "ext4",
            "tool": "\n".join(each for each in TOOLS if each != "grubby"),
            "fabric-manager": "enabled" if machine.gpus else "not-found",
            "folder": "\n".join(each for each in FOLDERS if not each.endswith(".service.d")),
            "setting": "\n".join(f"/etc/nccl.conf:{name}={value}" for name, value in settings.items()),
            BALANCING: int(machine.state(Paging).balancing),
            GOVERNORS: "performance powersave",
        }
    )
