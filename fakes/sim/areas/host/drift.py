from railcheck.checks.model.check import WARN
from railcheck.fakes.sim.areas.host.kernel import Boot
from railcheck.fakes.sim.areas.platform import Firmware
from railcheck.fakes.sim.declare import fault
from railcheck.fakes.sim.machine import Machine


@fault("bios-drift", "fleet.drift", WARN, demo=True)
def bios_drift(machine: Machine) -> str:
    machine.state(Firmware).bios = "1.9.3"
    return "bios"


@fault("kernel-drift", "fleet.drift", WARN)
def kernel_drift(machine: Machine) -> str:
    machine.state(Boot).release = "6.8.0-45-generic"
    return "kernel"


@fault("cmdline-drift", "fleet.drift", WARN)
def cmdline_drift(machine: Machine) -> str:
    machine.state(Boot).parameters.append("processor.max_cstate=0")
    return "cmdline"
