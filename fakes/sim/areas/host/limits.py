from railcheck.checks.facts.host.limits import MEMLOCK, SECURITY
from railcheck.fakes.sim.declare import fault, files, renders
from railcheck.fakes.sim.machine import Machine


class Limits:
    """Locked memory in KiB; None is unlimited."""

    def __init__(self, machine: Machine) -> None:
        self.login_kib: int | None = None
        self.daemons_kib: dict[str, int | None] = {"slurmd": None}


def _daemon(name: str, kib: int | None) -> str:
    limit = str(kib * 1024) if kib else "unlimited"
    return f"{name} Max locked memory         {limit:<20} {limit:<20} bytes     "


@renders(MEMLOCK)
def memlock(machine: Machine) -> str:
    limits = machine.state(Limits)
    login = limits.login_kib or "unlimited"
    return files(
        {
            "uid": 0,
            "login": login,
            "processes": "visible",
            f"{SECURITY}/limits.d/90-rdma.conf": f"* soft memlock {login}\n* hard memlock {login}",
            "daemon": "\n".join(_daemon(*each) for each in limits.daemons_kib.items()),
        }
    )


@fault("slurmd-memlock", "host.memlock", demo=True)
def slurmd_memlock(machine: Machine) -> str:
    machine.state(Limits).daemons_kib["slurmd"] = 8192
    return "slurmd"


@fault("login-memlock", "host.memlock")
def login_memlock(machine: Machine) -> str:
    machine.state(Limits).login_kib = 64
    return "login"
