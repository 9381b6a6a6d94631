"""Explaining a job from its traces."""

from collections.abc import Sequence
from pathlib import Path

from railcheck.audit.workflows.trace_files import Reading, read_all
from railcheck.checks.traces.job import Job
from railcheck.checks.traces.traffic import TrafficProfile, profile


def traffic_profile(paths: Sequence[Path]) -> TrafficProfile:
    """Per collective its ranks, sizes, counts and time, and the share of wall time that is exposed."""
    return profile(Job(*read_all([Path(path) for path in paths], Reading())))
