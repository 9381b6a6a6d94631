"""Memory that stays allocated while a rank waits on collectives."""

from collections.abc import Iterator

import numpy as np

from railcheck.checks.traces.job import Job
from railcheck.checks.traces.model import Finding
from railcheck.checks.traces.spans import Spans
from railcheck.checks.traces.wording import duration, size

MIN_HELD_BYTES = 64 * 2**20
MIN_WAIT_PCT = 10


def held_while_waiting(job: Job) -> Iterator[Finding]:
    """Held is what is allocated above the rank's lowest level, which leaves out the weights."""
    held: dict[int, tuple[float, Spans]] = {}
    for lane, trace in enumerate(job.traces):
        level, moment = trace.allocations["bytes"], trace.allocations["start"]
        blocked = job.exposed[lane]
        if job.matched[job.rows[lane]].any():
            blocked &= job.waiting[lane]
        if not len(level) or not blocked.total_us or job.pct(blocked.total_us) < MIN_WAIT_PCT:
            continue
        lasts_us = blocked.within(moment, np.append(moment[1:], max(trace.end_us, moment[-1])))
        mean_bytes = float((level - level.min()) @ lasts_us) / blocked.total_us
        if mean_bytes >= max(MIN_HELD_BYTES, (level.max() - level.min()) / 2):
            held[trace.rank] = (mean_bytes, blocked)
    if not held:
        return
    worst = max(held, key=lambda rank: held[rank][0] * held[rank][1].total_us)
    mean_bytes, blocked = held[worst]
    message = (
        f"Rank {worst} holds {size(mean_bytes)} of short-lived memory through {duration(blocked.total_us)} "
        "of waiting on collectives. Freeing what they do not need beforehand leaves room for other work."
    )
    gib_seconds = sum(count * spans.total_us for count, spans in held.values()) / 2**30 / 1e6
    yield job.finding(
        "memory-held",
        message,
        list(held),
        blocked.total_us,
        blocked,
        held_bytes=round(mean_bytes),
        gib_seconds=round(gib_seconds, 4),
    )
