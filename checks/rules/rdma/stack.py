from collections.abc import Iterator

from railcheck.checks.facts.rdma.adapters import Adapters
from railcheck.checks.facts.rdma.listings import Verbs
from railcheck.checks.facts.rdma.rails import without_rdma
from railcheck.checks.model.check import FAIL, Finding, check, passed


@check("rdma.stack", severity=FAIL, drain=True, fix="Install the libibverbs providers.", unless=without_rdma)
def stack(adapters: Adapters, verbs: Verbs) -> Iterator[Finding]:
    """Jobs can reach every RDMA adapter through libibverbs."""
    for name, adapter in adapters.adapters.items():
        if name not in verbs.devices.adapters:
            yield Finding(f"libibverbs does not list {name}{verbs.complaint}", name, evidence=adapter.lines)
    yield passed(f"libibverbs lists {len(verbs.devices.adapters)} adapters")
