"""Communication calls in a PyTorch trace. What one event leaves out, the call that launched it may say."""

import math
import re
from collections import defaultdict, deque
from typing import Any

import msgspec
import numpy as np

from railcheck.checks.traces.model import CALL, UNKNOWN, Table, table
from railcheck.checks.traces.operations import OTHER, element_bytes, operation
from railcheck.checks.traces.readers.chrome import Args
from railcheck.checks.traces.readers.pytorch_events import Events, Role
from railcheck.checks.traces.spans import Floats, Ints, innermost

_PEER_IN_NAME = re.compile(r"\d+ ?(?:->|<-) ?(\d{1,9})$")


def whole(value: object, limit: int = 2**31) -> int:
    """A count or rank from a file, as a number or as text; unknown if it is anything else."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    return value if type(value) is int and 0 <= value < limit else UNKNOWN


def read_calls(events: Events, rows: Ints, launcher: Ints) -> Table:
    """`launcher` gives, for every event, the row of the host call that launched it, or -1."""
    askers = _askers(events, rows, launcher)
    launch = events.start[np.where(launcher[rows] >= 0, launcher[rows], rows)]
    calls = table(CALL, start=events.start[rows], end=events.end[rows], launch=launch)
    for call, row, sources in zip(calls, rows.tolist(), askers, strict=True):
        if events.role[row] == Role.HOST_COMM and sources:
            call["launch"] = events.start[sources[0]]
        _describe(
            call, [events.name(r) for r in (*sources, row)], [events.comm_args[r] for r in (row, *sources)]
        )
    calls["region"] = _regions(events, calls["launch"])
    return calls[np.argsort(calls["launch"], kind="stable")]


def _askers(events: Events, rows: Ints, launcher: Ints) -> list[list[int]]:
    """For each call, the torch.distributed events behind it."""
    askers: list[list[int]] = [[] for _ in rows]
    api = np.flatnonzero(events.having(Role.COMM_API))
    api = api[np.argsort(events.start[api], kind="stable")]
    launched = np.flatnonzero(launcher[rows] >= 0)
    launched = launched[np.argsort(events.start[launcher[rows[launched]]], kind="stable")]
    launches = launcher[rows[launched]]
    first, past = (np.searchsorted(events.start[launches], edge[api]) for edge in (events.start, events.end))
    for row, low, high in zip(api.tolist(), first.tolist(), past.tolist(), strict=True):
        for index in range(low, high):
            if events.thread[launches[index]] == events.thread[row]:
                askers[launched[index]].append(row)

    # A host backend takes work from a queue, so each operation runs in the order asked.
    queues: dict[str, deque[int]] = defaultdict(deque)
    for row in api.tolist():
        if events.name(row).startswith("c10d::"):
            queues[operation(events.name(row))].append(row)
    for index in np.argsort(events.start[rows], kind="stable").tolist():
        row = rows[index]
        queue = queues[operation(events.name(row))]
        if events.role[row] == Role.HOST_COMM and queue and events.start[queue[0]] <= events.start[row]:
            askers[index].append(queue.popleft())
    return askers


def _describe(call: Any, names: list[str], sources: list[Args]) -> None:
    # The outermost name says what was meant: an all-to-all runs as SendRecv, a barrier as an all-reduce.
    spelled = [operation(text) for text in (*names[:-1], *(str(a.collective) for a in sources), names[-1])]
    op = call["op"] = next((op for op in spelled if op != OTHER), OTHER)
    sizes = [*map(_declared_bytes, sources), *map(_shape_bytes, sources)]
    call["bytes"] = 0 if op == "barrier" else next((size for size in sizes if size >= 0), UNKNOWN)
    grouped = next((args for args in sources if args.group is not None), sources[0])
    members = _listed(grouped.group_ranks)
    if grouped.group is not None:
        # Older releases give disjoint groups the same name.
        call["group"] = f"{grouped.group}@{members[0]}" if members else str(grouped.group)
    call["group_size"] = whole(grouped.group_size)
    call["sequence"] = whole(grouped.sequence, 2**62)
    if op in ("send", "recv"):
        peer = _peer(op, names, sources)
        call["peer"] = whole(members[peer]) if 0 <= peer < len(members) else peer


def _declared_bytes(args: Args) -> int:
    """The larger buffer, which is the size that nccl-tests and the tuners use."""
    elements = max(whole(args.elements_in, 2**56), whole(args.elements_out, 2**56))
    width = element_bytes(str(args.dtype))
    return elements * width if elements >= 0 and width else UNKNOWN


def _shape_bytes(args: Args) -> int:
    dims, types = _listed(args.dims), _listed(args.types)
    width = element_bytes(str(types[0])) if types else None
    if not width or not dims or not isinstance(dims[0], list) or UNKNOWN in map(whole, dims[0]):
        return UNKNOWN
    return whole(math.prod(map(whole, dims[0][:64])) * width, 2**60)


def _peer(op: str, names: list[str], sources: list[Args]) -> int:
    """The other end's rank within the group."""
    candidates = [args.destination if op == "send" else args.source for args in sources]
    for name, args in zip(names[:-1], sources[1:], strict=True):
        if name in ("c10d::send", "c10d::recv_"):
            candidates += _listed(args.inputs)[2:3]
    candidates += [found[1] for found in map(_PEER_IN_NAME.search, names) if found]
    return next((peer for peer in map(whole, candidates) if peer >= 0), UNKNOWN)


def _listed(value: object) -> list[Any]:
    if isinstance(value, (str, msgspec.Raw)):
        try:
            value = msgspec.json.decode(value)
        except (ValueError, RecursionError):
            return []
    return value if isinstance(value, list) else []


def _regions(events: Events, moments: Floats) -> Any:
    """The innermost annotation or Python frame around each launch; failing that, the operator."""
    regions = np.full(len(moments), "", object)
    for roles in ((Role.HOST_OP,), (Role.REGION, Role.IO, Role.FRAME)):
        rows = np.flatnonzero(events.having(*roles))
        holder = innermost(events.start[rows], events.end[rows], moments)
        regions[holder >= 0] = events.names[events.label[rows[holder[holder >= 0]]]]
    return regions
