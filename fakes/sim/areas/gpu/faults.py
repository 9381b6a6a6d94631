"""Faults that `nvidia-smi -q` and the kernel log show."""

from railcheck.checks.model.check import WARN
from railcheck.fakes.sim.areas.gpu.state import Card, card_of
from railcheck.fakes.sim.declare import fault
from railcheck.fakes.sim.machine import Gpu, Machine


def victim(machine: Machine) -> tuple[Gpu, Card]:
    gpu = machine.dice("gpu fault").choice(machine.gpus)
    return gpu, card_of(machine, gpu)


@fault("gpu-persistence-off", "gpu.settings", WARN, designs=("hgx-h100", "pcie-l40s"))
def persistence_off(machine: Machine) -> str:
    gpu, card = victim(machine)
    card.persistence = False
    return f"GPU{gpu.index}"
