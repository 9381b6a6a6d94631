from railcheck.checks.facts.host.memory import NODES
from railcheck.checks.facts.host.paging import BALANCING, HUGEPAGES, PLACEMENT, POOLS, THP
from railcheck.checks.model.check import WARN
from railcheck.fakes.sim.declare import fault, files, renders
from railcheck.fakes.sim.machine import Machine


class Paging:
    def __init__(self, machine: Machine) -> None:
        self.pages_2m: dict[int, int] = {}
        """By NUMA node."""
        self.balancing = False
        self.homeless: set[str] = set()


@renders(HUGEPAGES)
def hugepages(machine: Machine) -> str:
    pages, pool = machine.state(Paging).pages_2m, "hugepages-2048kB/nr_hugepages"
    return files(
        {
            "mm": "visible",
            **{f"{NODES}/node{node}/hugepages/{pool}": count for node, count in pages.items()},
            THP: "always [madvise] never",
            f"{POOLS}/hugepages-1048576kB/nr_hugepages": 0,
            f"{POOLS}/{pool}": sum(pages.values()),
        }
    )


@renders(PLACEMENT)
def placement(machine: Machine) -> str:
    paging = machine.state(Paging)
    nodes = {each.address: each.numa for each in (*machine.gpus, *machine.nics) if each.on_bus}
    devices = (f"{name} {-1 if name in paging.homeless else nodes[name]}" for name in sorted(nodes))
    return files({"device": "\n".join(devices), BALANCING: int(paging.balancing)})


@fault("uneven-hugepages", "host.hugepages", WARN)
def uneven_hugepages(machine: Machine) -> str:
    machine.state(Paging).pages_2m = {0: 8192, 1: 1210}
    return "hugepages-2048kB"


@fault("numa-balancing", "host.numa", WARN, designs=("hgx-h100", "gh200"))
def numa_balancing(machine: Machine) -> str:
    machine.state(Paging).balancing = True
    return "numa_balancing"


@fault("nic-without-numa-node", "host.numa", WARN)
def nic_without_numa_node(machine: Machine) -> str:
    machine.state(Paging).homeless.add(machine.nics[0].address)
    return machine.nics[0].address
