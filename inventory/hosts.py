"""Host ranges such as `gpu[001-512]`."""

from collections.abc import Iterable

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet


def expand(pattern: str) -> list[str]:
    """The names in a range."""
    return list(NodeSet(pattern, resolver=RESOLVER_NOGROUP))


def fold(names: Iterable[str]) -> str:
    """Any names, host names or not, as a short range."""
    return str(NodeSet.fromlist(list(names), resolver=RESOLVER_NOGROUP))
