"""The second round of a simulated audit: the subnet, read from its first healthy port."""

from collections.abc import Iterator

from railcheck.checks.facts.fabric.cabling import IBNETDISCOVER
from railcheck.checks.facts.fabric.link_lines import LINK_STATES
from railcheck.checks.model.snapshot import Capture, Record, Scope
from railcheck.fakes.sim.areas.fabric import sweep
from railcheck.fakes.sim.areas.fabric.tree import Switch, Tree
from railcheck.fakes.sim.cluster import Cluster
from railcheck.fakes.sim.declare import captures

SUBNET = f"ib-{Switch('first', 1).guid:016x}"


@captures
def subnet(cluster: Cluster) -> Iterator[Capture]:
    if cluster.design.link_layer != "infiniband":
        return
    tree = cluster.state(Tree)
    origin = next(tree.cabled(), None)
    if origin is None:
        return
    machine, nic, _, _ = origin
    peers = tree.peers()
    outputs = {
        IBNETDISCOVER: sweep.ibnetdiscover(tree, peers, nic.guid),
        LINK_STATES: sweep.link_states(tree, peers),
    }
    records = [Record(each.name, text, started=cluster.now, as_root=True) for each, text in outputs.items()]
    yield Capture(
        Scope.SUBNET, SUBNET, records, labels={"node": machine.name, "device": nic.name, "port": "1"}
    )
