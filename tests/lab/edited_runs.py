"""Judging a few checks on a simulated cluster whose records are replaced."""

from railcheck.checks.engine.catalogue import Catalogue, builtin
from railcheck.checks.engine.judge import Judge
from railcheck.checks.model.fact import Provider
from railcheck.checks.model.snapshot import Capture, MemorySnapshot, Scope
from railcheck.fakes.sim.cluster import Cluster
from railcheck.fakes.sim.simulator import capture_node, manifest_of
from railcheck.inventory.model import Inventory


def judge_with(check, *records, cluster=None, profile=None):
    """One check's results, with these records in place of the first node's own."""
    cluster = cluster or Cluster(1)
    groups = {"all": {"hosts": ",".join(cluster.by_name), "hardware": "site"}}
    inventory = Inventory.model_validate({"profiles": {"site": profile or {}}, "groups": groups})
    first, *others = map(capture_node, cluster.machines)
    replaced = {each.command for each in records}
    kept = [each for each in first.records if each.command not in replaced]
    captures = [Capture(Scope.NODE, first.name, [*kept, *records]), *others]
    facts = [each for each in builtin().declared if isinstance(each, Provider) and not each.section]
    catalogue = Catalogue([*facts, builtin().checks[check]])
    return Judge(MemorySnapshot(manifest_of(cluster, inventory), captures), catalogue).all().results


def brief(results):
    return [(each.status.value, each.component) for each in results]
