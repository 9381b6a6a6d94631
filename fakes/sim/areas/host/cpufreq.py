from railcheck.checks.facts.host.cpufreq import CPUFREQ
from railcheck.checks.model.check import WARN
from railcheck.fakes.sim.declare import fault, files, renders
from railcheck.fakes.sim.machine import Machine


class Scaling:
    def __init__(self, machine: Machine) -> None:
        self.governor = "performance"


@renders(CPUFREQ)
def cpufreq(machine: Machine) -> str:
    if machine.design.virtual:
        return files({})
    return files({"governor": f"{112 * machine.design.sockets} {machine.state(Scaling).governor}"})


@fault("powersave-governor", "host.governor", WARN, demo=True)
def powersave(machine: Machine) -> None:
    machine.state(Scaling).governor = "powersave"
