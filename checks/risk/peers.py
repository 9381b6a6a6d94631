"""What like nodes say is due. A node whose every rail is slow cannot tell so by itself."""

from collections import Counter
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from railcheck.checks.risk.read import EncodedServer
from railcheck.checks.risk.server import Server
from railcheck.inventory.model import Inventory


def among_peers(nodes: Mapping[str, EncodedServer], inventory: Inventory) -> dict[str, Server]:
    """Peers have the same profile and the same devices in the same slots."""
    kinds = {name: (inventory.node(name).hardware, encoded) for name, encoded in nodes.items()}
    counts = Counter(kinds.values())
    servers = {kind: msgspec.msgpack.decode(kind[1], type=Server) for kind in counts}
    groups: dict[object, list[tuple[str | None, EncodedServer]]] = {}
    for kind, server in servers.items():
        slots = tuple(each.address for each in (*server.gpus, *server.rails))
        gpus = tuple(each.hbm_gbyte_s for each in server.gpus)
        groups.setdefault((kind[0], slots, gpus), []).append(kind)
    for group in groups.values():
        peers = [(servers[kind], counts[kind]) for kind in group]
        gbps = _of_most(peers, lambda server: min(each.due_gbps for each in server.rails))
        channels = int(_of_most(peers, lambda server: server.memory[0].due_channels))
        mt_s = int(_of_most(peers, lambda server: server.memory[0].due_mt_s))
        servers.update({kind: _raised(servers[kind], gbps, channels, mt_s) for kind in group})
    return {name: servers[kind] for name, kind in kinds.items()}


def _of_most(peers: list[tuple[Server, int]], value_of: Callable[[Server], float]) -> float:
    """The value that more than half of the nodes have, or else 0."""
    votes: Counter[float] = Counter()
    for server, count in peers:
        votes[value_of(server)] += count
    value, count = votes.most_common(1)[0]
    return value if 2 * count > votes.total() else 0


def _raised(server: Server, gbps: float, channels: int, mt_s: int) -> Server:
    memory = (
        replace(x, due_channels=max(x.due_channels, channels), due_mt_s=max(x.due_mt_s, mt_s))
        if x.origin == "read"
        else x
        for x in server.memory
    )
    rails = (replace(rail, due_gbps=max(rail.due_gbps, gbps)) for rail in server.rails)
    return replace(server, rails=tuple(rails), memory=tuple(memory))
