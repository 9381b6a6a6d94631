"""The journal that an acceptance test keeps in its snapshot, and the contract that a run was judged by."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from railcheck.checks.model.acceptance import JOURNAL_FORMAT, Attempt, Contract, Journal, Terms
from railcheck.checks.model.fact import ProbeCaptures, Unseen, derives, publishes
from railcheck.checks.model.snapshot import Capture, Manifest, Scope
from railcheck.inventory.hosts import fold
from railcheck.inventory.model import Inventory, Node
from railcheck.inventory.section import Section

JOURNAL = "acceptance"
"""The name of its capture, and of the label that holds it."""
WORKFLOW_LABEL = "staged"
"""In the manifest of a run that must have a journal."""


class _Header(msgspec.Struct):
    format: int


def journal_capture(journal: Journal) -> Capture:
    return Capture(Scope.PROBE, JOURNAL, labels={JOURNAL: msgspec.json.encode(journal).decode()})


def journal_in(captures: Iterable[Capture]) -> Journal:
    text = next((each.labels[JOURNAL] for each in captures if JOURNAL in each.labels), None)
    if text is None:
        raise Unseen("the journal of the acceptance test is missing or damaged")
    try:
        if msgspec.json.decode(text, type=_Header).format > JOURNAL_FORMAT:
            raise Unseen("a newer railcheck kept the journal of the acceptance test")
        found = msgspec.json.decode(text, type=Journal)
    except msgspec.DecodeError as error:
        raise Unseen(f"the journal of the acceptance test is damaged: {error}") from error
    if not found.attempts:
        raise Unseen("the journal of the acceptance test is empty")
    return found


@derives
def journal(probes: ProbeCaptures, manifest: Manifest) -> Journal:
    if WORKFLOW_LABEL not in manifest.labels and all(each.name != JOURNAL for each in probes.captures):
        raise Unseen("not asked for", not_asked=True)
    return journal_in(probes.captures)


@publishes("acceptance")
def attempts(kept: Journal) -> list[Attempt]:
    return [msgspec.structs.replace(each, boots={}, parts_before={}) for each in kept.attempts]


@publishes("contract")
def contract(inventory: Inventory, manifest: Manifest) -> Contract:
    alike: dict[tuple[str | None, str], list[Node]] = {}
    for node in map(inventory.node, manifest.nodes):
        alike.setdefault((node.hardware, repr(node.thresholds)), []).append(node)
    terms = [
        Terms(first.hardware, fold(x.name for x in nodes), _settings(first.profile), first.thresholds)
        for nodes in alike.values()
        for first in nodes[:1]
    ]
    return Contract(terms, _settings(inventory.fabric), manifest.only, list(inventory.checks.skip))


def _settings(section: Section) -> dict[str, object]:
    return dict(_dotted(section.model_dump(mode="json", exclude_defaults=True)))


def _dotted(document: dict[str, Any], above: str = "") -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{above}{name}.")
        else:
            yield f"{above}{name}", value
