"""Coupling-risk scores, as results.json holds them."""

from typing import Literal

from msgspec import Struct

Basis = Literal["predicted", "measured"]


class Factor(Struct, frozen=True):
    name: str
    detail: str


class RailRisk(Struct, frozen=True):
    port: str
    score: float | None


class NodeRisk(Struct, frozen=True, kw_only=True):
    node: str
    score: float | None
    basis: Basis | None
    predicted: float | None
    measured: float | None
    factors: tuple[Factor, ...]
    rails: tuple[RailRisk, ...] = ()


class LinkRisk(Struct, frozen=True, kw_only=True):
    ends: tuple[str, str]
    """A PCIe link's lower end comes first, by its address."""
    node: str | None = None
    """None for a cable between switches."""
    kind: Literal["pcie", "nvlink", "cpu", "fabric"]
    score: float | None
    basis: Basis | None
    predicted: float | None
    measured: float | None
    factors: tuple[Factor, ...]


class Risk(Struct):
    nodes: list[NodeRisk]
    links: list[LinkRisk]
