from railcheck.checks.engine.judge import Judge
from railcheck.fakes.sim.cluster import Cluster
from railcheck.fakes.sim.simulator import faults, plant_apart, snapshot_of


def test_subnets_that_are_parsed_early_are_judged_the_same():
    cluster = Cluster(12)
    names = [x.name for x in faults().values() if x.check.startswith("fabric.") and "hgx-h100" in x.designs]
    plant_apart(cluster, names[:4])
    snapshot = snapshot_of(cluster)
    early = Judge(snapshot)
    early.parse_subnets()
    results = early.all()
    assert any(
        each.check.startswith("fabric.") and each.status in ("fail", "warn") for each in results.results
    )
    assert results == Judge(snapshot).all()
