"""The course and the terms of an acceptance test: the `acceptance` and `contract` sections of results."""

from datetime import datetime

from msgspec import Struct

from railcheck.checks.model.part import Part
from railcheck.checks.model.result import Result

JOURNAL_FORMAT = 1


class Sighting(Struct, frozen=True):
    """A finding of an earlier reading."""

    result: Result
    when: str


class Replacement(Struct, frozen=True):
    node: str
    old: Part
    new: Part


class Attempt(Struct, kw_only=True):
    """The first test of the nodes, or a retest of some."""

    started: datetime
    ended: datetime | None = None
    nodes: list[str]
    partners: list[str] = []
    """Nodes that had passed, and were loaded again as the other end of pairs and groups."""
    in_groups: list[str] = []
    """The other healthy nodes, where the fabric or a group had not passed: groups run on them all."""
    paths: list[str] = []
    """Earlier trials that did badly with no node to blame, and are run again."""
    terms: list[str] = []
    """The digest of each contract that it ran under."""
    first_cycle: int = 0
    passes: int = 0
    """How often all the stages were begun."""
    soak_s: float = 0
    probed_s: float = 0
    """The time spent in stages that ended. A pause does not count towards a soak."""
    steps: list[str] = []
    """Those that are done."""
    resumed: int = 0
    left_out: dict[str, str] = {}
    """Why, for each node that failed and was loaded no more."""
    boots: dict[str, str] = {}
    """Each node's boot id at its first reading."""
    restarted: dict[str, bool] = {}
    """True for a node that restarted under test, False for one that may have done so in a pause."""
    unread: list[str] = []
    """Nodes whose last reading failed."""
    called_for_by: list[Result] = []
    """What the attempt before had found on these nodes."""
    parts_before: dict[str, list[Part]] = {}
    """Those of each retested node, until it has been read."""
    replaced: list[Replacement] = []
    lost: dict[str, list[Part]] = {}
    """Parts that vanished under test, such as a GPU that fell off the bus and can no longer name itself."""

    @property
    def loaded(self) -> list[str]:
        return [*self.nodes, *self.partners, *self.in_groups]

    @property
    def cycles(self) -> range:
        return range(self.first_cycle, self.first_cycle + self.passes)


class Journal(Struct, kw_only=True):
    format: int = JOURNAL_FORMAT
    attempts: list[Attempt]
    standing: list[Sighting] = []
    """The passive findings of the last reading, for the next to be compared with."""
    faded: list[Sighting] = []
    """Passive findings that a later reading did not show."""


class Terms(Struct, frozen=True):
    """What nodes of one hardware profile are held to."""

    hardware: str | None
    nodes: str
    promises: dict[str, object]
    """The profile's settings by their dotted names."""
    thresholds: dict[str, dict[str, float]]
    """Those that replace the checks' own."""


class Contract(Struct):
    terms: list[Terms]
    fabric: dict[str, object]
    only: list[str]
    turned_off: list[str]
    digest: str
    """Changes with any profile, threshold or waiver."""
