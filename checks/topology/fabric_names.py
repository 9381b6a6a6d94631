"""Naming switches and adapters as an admin knows them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from railcheck.checks.model.fact import derives
from railcheck.checks.model.snapshot import Manifest

_HOST_AND_DEVICE = re.compile(r"([A-Za-z0-9][\w.-]*) +([A-Za-z][\w-]*\d\w*)", re.ASCII)
_MANAGED_SWITCH = re.compile(r"MF\d+;([^:]+):[^/]*((?:/[LS]\d+)?)/U(\d+)")
_NOT_A_NAME = re.compile(r"[^A-Za-z0-9_.-]+")
_FACTORY_WORDS = ("Mellanox Technologies", "NVIDIA", "Voltaire", "QLogic")
_UNSET_HOSTS = ("localhost", "ubuntu")


class Owner(NamedTuple):
    host: str | None
    device: str | None
    audited: bool
    """Whether the host is one that this run judges."""


@dataclass(frozen=True)
class Owners:
    """Tells whose an adapter is: by GUID where its node was read, otherwise by its description."""

    by_guid: Mapping[int, Owner]
    by_name: Mapping[str, str]
    """The nodes of the run, by the name that they would put in a description."""
    saved: bool
    """Saved output has no list of nodes, so every host that it names is judged."""

    def of(self, guid: int, description: str) -> Owner:
        if guid in self.by_guid:
            return self.by_guid[guid]
        match = _HOST_AND_DEVICE.fullmatch(description.strip())
        if not match or _short(match[1]) in _UNSET_HOSTS:
            return Owner(None, None, False)
        node = self.by_name.get(_short(match[1]))
        return Owner(node or match[1], match[2], self.saved or node is not None)


@derives
def owners(manifest: Manifest) -> Owners:
    return Owners({}, {_short(name): name for name in manifest.nodes}, manifest.saved)


def _short(host: str) -> str:
    return host.partition(".")[0].lower()


def is_aggregation_node(description: str) -> bool:
    """SHARP's reduction engine, which is inside a switch and shows as an adapter."""
    return "Aggregation Node" in description


def switch_name(guid: int, description: str) -> str:
    """Its host name if it has one, fit to stand as the `node` of a result."""
    if managed := _MANAGED_SWITCH.fullmatch(description):
        description = managed[1] + managed[2] + (f"/U{managed[3]}" if managed[3] != "1" else "")
    elif any(words in description for words in _FACTORY_WORDS):
        description = ""
    return _NOT_A_NAME.sub("-", description).strip("-.") or f"switch-{guid:016x}"


def switch_names(descriptions: Mapping[int, str]) -> dict[int, str]:
    """Names that differ, whatever the descriptions."""
    names = {guid: switch_name(guid, description) for guid, description in descriptions.items()}
    uses = Counter(names.values())
    return {guid: name if uses[name] == 1 else f"{name}-{guid:016x}" for guid, name in names.items()}
