from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from railcheck.checks.facts.rdma.adapters import DOWN, INFINIBAND, Port
from railcheck.checks.facts.rdma.rails import Rails, is_unused, without_rdma
from railcheck.checks.model.check import FAIL, Finding, check, passed, unknown
from railcheck.checks.model.fact import Peers, derives
from railcheck.checks.rules.peers import consensus
from railcheck.inventory.profile import Profile

CABLE_FIX = (
    "Reseat the cable at both ends and check that the switch port is enabled, then swap the cable. "
    "If the port is not meant to be used, list it under `rdma.unused_ports` in the profile."
)
DISABLED_FIX = (
    "Bring the port up with `ip link set {netdev} up` (Ethernet) or `ibportstate` (InfiniBand). "
    "If it stays down, `mlxlink -d {adapter}` says why. " + CABLE_FIX
)
MANAGER_FIX = "Start the subnet manager, or find in its log why it does not configure this port (`sminfo`)."
MISSING_FIX = "Find the missing adapter with `lspci -d 15b3:` and in the kernel log; reseat it if it is gone."
MISSING = "missing RDMA port"
"""Ties a count that is short to the finding that names the adapter."""


@check(
    "rdma.port",
    severity=FAIL,
    drain=True,
    fix=CABLE_FIX,
    follows=("rdma.stack", "rdma.link-layer", "fabric.sm"),
    unless=without_rdma,
)
def port(rails: Rails, want: Profile) -> Iterator[Finding]:
    """Every RDMA port that is due to be up is active.

    Reads sysfs, or saved `ibstat`, `ibstatus` or `ibv_devinfo`. It fails for a compute port that is
    Down, or Initializing because no subnet manager has configured it; for fewer compute ports than the
    contract or the peers have; and for a node with no active port at all.

    The contract's `rdma.ports` names the compute ports. Otherwise they are the ports of the model that
    carries the node's fastest active ports, those of a faster model, and each GPU's own NIC. Any port that
    is active on most peers is due too. Other down ports are listed as presumed unused, as are the ports
    that manage a B200's NVSwitches.
    """
    for gap in rails.adapters.gaps:
        yield unknown(f"not every port was seen: {gap}")
    for name in rails.absent if not rails.adapters.gaps else ():
        yield Finding(f"{name} is missing", name, "absent", "Active", _listing(rails), fix=MISSING_FIX)
    due = want.rdma.rails or 0
    if not rails.adapters.gaps and not rails.absent and len(rails.ports) < max(due, 1):
        yield _too_few(rails, due)
    for each in rails.ports:
        if not each.active:
            yield _inactive(each, rails, bool(due or want.rdma.ports))
    unused = [each.name for each in rails.others if not each.active]
    note = f"; presumed unused: {', '.join(unused)}" if unused else ""
    yield passed(
        f"{len(rails.active)} compute ports are active{note}",
        {"active": [each.name for each in rails.active], "unused": unused},
    )


def _listing(rails: Rails) -> list[str]:
    return [each.lines[0] for each in rails.adapters.ports] or ["no device in /sys/class/infiniband"]


def _too_few(rails: Rails, due: int) -> Finding:
    found = len(rails.ports)
    message = f"{found} compute ports, where {due} are due" if due else "there is no RDMA port"
    return Finding(message, None, found, due or 1, _listing(rails), related=[MISSING], fix=MISSING_FIX)


def _inactive(port: Port, rails: Rails, promised: bool) -> Finding:
    state = f"{port.state} ({port.physical_state})" if port.physical_state else port.state
    unmanaged = port.state != DOWN and port.link_layer == INFINIBAND
    if unmanaged:
        why, fix = "the link is up, but no subnet manager has configured it", MANAGER_FIX
    else:
        why = f"{len(rails.active)} of {len(rails.ports)} compute ports are active"
        disabled = port.physical_state == "Disabled"
        fix = (
            DISABLED_FIX.format(netdev=port.netdev or "NETDEV", adapter=port.adapter)
            if disabled
            else CABLE_FIX
        )
    # The second port of a card often has no cable: only a contract or the peers can justify a drain for it.
    address, guid = rails.adapter(port).address[:-2], rails.adapter(port).system_guid
    twin_is_up = any(
        (address and each.address[:-2] == address) or (guid and each.system_guid == guid)
        for each in map(rails.adapter, rails.active)
    )
    return Finding(
        f"{port.name} is {state}: {why}",
        port.name,
        observed=state,
        expected="Active",
        evidence=port.lines,
        related=[*rails.adapters.names_of(port), *["fabric.sm"] * unmanaged],
        fix=fix,
        drain=promised or not twin_is_up,
    )


class PortStates(Struct, frozen=True):
    active: tuple[str, ...]
    active_rails: tuple[str, ...]
    inactive: dict[str, tuple[str, ...]]
    """The evidence of each port that is not active and that the contract does not excuse."""
    rails: int | None
    """None where the list may be incomplete."""


@derives
def port_states(rails: Rails, want: Profile) -> PortStates:
    ports = rails.adapters.ports
    return PortStates(
        tuple(each.name for each in ports if each.active),
        tuple(each.name for each in rails.active),
        {each.name: each.lines[:2] for each in ports if not each.active and not is_unused(each, want.rdma)},
        None if rails.adapters.gaps else len(rails.ports),
    )


@port.also
def like_peers(peers: Peers[PortStates], want: Profile) -> Iterator[Finding]:
    counts = {node: each.rails for node, each in peers.seen.items() if each.rails is not None}
    usual = consensus(counts).usual
    for node, count in counts.items() if usual and not (want.rdma.rails or want.rdma.ports) else ():
        if usual and 0 < count < usual:
            yield Finding(
                f"{count} compute ports, where its peers have {usual}",
                observed=count,
                expected=usual,
                evidence=[f"active: {' '.join(peers.seen[node].active)}"],
                node=node,
                related=[MISSING],
                fix=MISSING_FIX,
            )
    # A lost adapter renumbers the others, so names compare only between nodes with as many ports.
    by_size: dict[int, dict[str, PortStates]] = {}
    for node, each in peers.seen.items():
        by_size.setdefault(len(each.active) + len(each.inactive), {})[node] = each
    for alike in by_size.values():
        yield from _down_here_only(alike)


def _down_here_only(peers: dict[str, PortStates]) -> Iterator[Finding]:
    up = Counter(name for each in peers.values() for name in each.active)
    carrying = Counter(name for each in peers.values() for name in each.active_rails)
    for node, each in peers.items():
        for name, lines in each.inactive.items():
            if 2 * up[name] > len(peers) - 1:
                yield Finding(
                    f"{name} is active on most peers, but not here",
                    name,
                    observed="not active",
                    expected="Active",
                    evidence=lines,
                    node=node,
                    related=[name.partition("/")[0]],
                    drain=2 * carrying[name] > len(peers) - 1,
                )
