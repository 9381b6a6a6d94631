"""Slurm's part in a nightly audit: which nodes to read, and which to drain or resume."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from railcheck.audit import slurm
from railcheck.audit.workflows.site import Site, load_site
from railcheck.checks.changes.change import Change
from railcheck.checks.changes.draining import plan_drains
from railcheck.checks.changes.ledger import Ledger
from railcheck.checks.changes.observation import Observation
from railcheck.inventory.errors import InputError
from railcheck.inventory.hosts import expand, fold
from railcheck.inventory.load import narrowed
from railcheck.inventory.model import Group

WHY = "audit"
CHECKS_IN_REASON = 3
_OUR_REASON = re.compile(rf"{slurm.MARKER} {WHY} (\S+):")


def partition_site(path: Path | None, partition: str, hosts: str | None, exclude: str | None) -> Site:
    """A partition's nodes. One that the inventory does not list is audited with no contract."""
    site = load_site(path, needs_hosts=False)
    try:
        names = set(slurm.partition_hosts(partition))
    except slurm.SlurmError as error:
        raise InputError(f"--partition: {error}") from error
    groups = dict(site.inventory.groups)
    if unlisted := names - site.inventory.nodes.keys():
        groups[f"--partition {partition}"] = Group(hosts=fold(unlisted))
    members = {"all": names, **{name: expand(group.hosts) for name, group in groups.items()}}
    names &= set(expand(hosts, members)) if hosts else names
    names -= set(expand(exclude, members)) if exclude else set()
    if not names:
        raise InputError(f"-w and --exclude leave no node of the partition {partition}")
    return Site(narrowed(site.inventory.model_copy(update={"groups": groups}), names), site.catalogue)


def busy_nodes() -> set[str]:
    try:
        return {name for name, state in slurm.states().items() if state.has_jobs}
    except slurm.SlurmError as error:
        raise InputError(f"--skip-busy: {error}") from error


@dataclass
class Drainer:
    limit: int
    max_share: float
    refusal: str | None = None

    def act(self, run: Observation, ledger: Ledger | None) -> Iterator[Change]:
        """Yields each act once it is done, so that a `SlurmError` loses none."""
        states = slurm.states()
        reasons = {name: _OUR_REASON.match(state.reason) for name, state in states.items()}
        held = {name: match[1].split(",") for name, match in reasons.items() if match}
        in_service = {name for name, state in states.items() if not state.out_of_service and not state.reason}
        plan = plan_drains(run, ledger, in_service, held, self.limit, self.max_share)
        self.refusal = plan.refusal
        resumed = slurm.resume(plan.resume, WHY) if plan.resume else []
        for node in resumed:
            yield Change("resumed", run.created, node, f"in Slurm, as {', '.join(held[node])} passed")
        for node, problems in plan.drain.items():
            checks = list(dict.fromkeys(each.check for each in problems))[:CHECKS_IN_REASON]
            if slurm.drain([node], f"{WHY} {','.join(checks)}: {problems[0].message}"):
                yield Change("drained", run.created, node, f"in Slurm, for {', '.join(checks)}")
