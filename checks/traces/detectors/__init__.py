"""Detectors: each looks at a `Job` and says what it found, where, when, and at what cost."""

from railcheck.checks.traces.detectors import chatter, memory, oscillation, overlap, pipeline, stalls
from railcheck.checks.traces.job import Job
from railcheck.checks.traces.model import Finding


def detect(job: Job) -> list[Finding]:
    """All findings, dearest first. A slow stage or a rhythm explains the stalls that it causes."""
    causes = [*pipeline.imbalance(job), *oscillation.rhythms(job)]
    findings = [
        *causes,
        *stalls.stalls(job, causes),
        *pipeline.weak_boundaries(job),
        *chatter.barrier_storm(job),
        *chatter.tiny_messages(job),
        *chatter.bursts(job),
        *overlap.exposed_communication(job),
        *overlap.exposed_copies(job),
        *overlap.dma_conflicts(job),
        *memory.held_while_waiting(job),
    ]
    return sorted(findings, key=lambda finding: -finding.cost_us)
