"""What results.json says of each subnet, under `details.fabric`."""

from msgspec import Struct

from railcheck.checks.facts.rdma.adapters import natural
from railcheck.checks.model.fact import Fleet, Unseen, derives, publishes
from railcheck.checks.topology.fabric import Fabric, Switch, guid_text

MAX_BUNDLES = 4096


class SwitchSummary(Struct, frozen=True):
    name: str
    guid: str
    level: int
    rail: int | None
    host_ports: int
    uplinks: int
    oversubscription: float | None


class FabricSummary(Struct, frozen=True):
    kind: str
    levels: int
    oversubscription: float | None
    rails: int
    """0 if it is not rail-optimised."""
    counts: dict[str, int]
    switches: list[SwitchSummary]
    """By level, then name."""
    bundles: list[tuple[int, int, int, float]]
    """Two indexes into `switches`, the lower first, then the cables between them and their Gb/s in all.

    Empty if there are too many to draw; `counts` has their number.
    """


@derives
def fabric_summary(fabric: Fabric) -> FabricSummary:
    switches = sorted(fabric.switches.values(), key=lambda each: (each.level, natural(each.name)))
    index = {switch.guid: number for number, switch in enumerate(switches)}
    bundles: dict[tuple[int, int], tuple[int, float]] = {}
    for cable in fabric.cables:
        if cable.far.guid in index:
            one, two = index[cable.near.guid], index[cable.far.guid]
            pair = (one, two) if one < two else (two, one)
            count, gbps = bundles.get(pair, (0, 0.0))
            bundles[pair] = count + 1, gbps + cable.rate_gbps
    return FabricSummary(
        fabric.kind,
        fabric.levels,
        _rounded(fabric.oversubscription),
        fabric.rails.count,
        {
            "switches": len(switches),
            "leaves": len(fabric.leaves),
            "hosts": len(fabric.hosts),
            "host_ports": len(fabric.adapters),
            "aggregation_nodes": len(fabric.aggregation_nodes),
            "cables": len(fabric.cables),
            "bundles": len(bundles),
        },
        [_summarised(switch, fabric) for switch in switches],
        [(*pair, *size) for pair, size in sorted(bundles.items())] if len(bundles) <= MAX_BUNDLES else [],
    )


def _summarised(switch: Switch, fabric: Fabric) -> SwitchSummary:
    return SwitchSummary(
        switch.name,
        guid_text(switch.guid),
        switch.level,
        fabric.rails.of_leaf.get(switch.guid),
        sum(cable.far.guid in fabric.adapters for cable in switch.downlinks),
        len(switch.uplinks),
        _rounded(switch.oversubscription),
    )


def _rounded(ratio: float | None) -> float | None:
    return None if ratio is None else round(ratio, 2)


@publishes("fabric")
def subnets(summaries: Fleet[FabricSummary]) -> dict[str, FabricSummary]:
    if not summaries.seen:
        raise Unseen("no subnet's cabling was read", not_asked=True)
    return summaries.seen
