"""Step times with a rhythm: a feedback loop, or just something that runs every so many steps."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from railcheck.checks.traces.detectors.culprit import UNTRACED, work_during
from railcheck.checks.traces.job import Job
from railcheck.checks.traces.model import Finding, Kind
from railcheck.checks.traces.spans import Floats, Mask, Spans
from railcheck.checks.traces.wording import duration

MIN_STEPS = 12
MAX_PERIOD = 500
SWING_GPU, SWING_HOST = 0.1, 0.3
COUPLING = 0.6
# Each side of a loop must move by this share of the swing in step time.
MIN_PART = 0.15


def rhythms(job: Job) -> Iterator[Finding]:
    start, end = job.windows
    if len(start) < MIN_STEPS:
        return
    step_us = end - start
    period, strength = _period(step_us)
    if not period:
        return
    phases_us = np.array([np.median(step_us[phase::period]) for phase in range(period)])
    swing_us = float(np.ptp(phases_us))
    slow = step_us > phases_us.min() + swing_us / 2
    if swing_us < (SWING_GPU if job.on_gpu else SWING_HOST) * np.median(step_us) or slow.sum() < 3:
        return
    when = Spans.of(start[slow], end[slow])
    cost_us = float(np.maximum(step_us - np.median(step_us[~slow]), 0)[slow].sum())
    facts = {"period_steps": period, "swing_us": round(swing_us, 1), "autocorrelation": round(strength, 2)}
    rhythm = f"Step time swings by {duration(swing_us)} every {period} steps"

    pausing = _pausing(job, slow, swing_us)
    loops = {
        job.ranks[lane]: found for lane in range(len(job.traces)) if (found := _loop(job, lane, swing_us))
    }
    writes = any(io for _, io in pausing.values())
    occasional = any(_occasional(job, lane, name, slow) for lane, (name, _) in pausing.items())
    if 2 * len(loops) >= len(job.traces) and not writes and not occasional:
        forth, back = np.median(list(loops.values()), axis=0).round(2).tolist()
        message = (
            f"{rhythm}, and no checkpoint explains it. Communication delay moves the next launch "
            f"(r = {forth:+.2f}), and launch timing moves the delay (r = {back:+.2f})."
        )
        yield job.finding(
            "timing-feedback",
            message,
            list(loops),
            cost_us,
            when,
            delay_to_launch=forth,
            launch_to_delay=back,
            **facts,
        )
    elif pausing:
        operation = Counter(name for name, _ in pausing.values()).most_common(1)[0][0]
        cause = "a checkpoint or other periodic I/O" if writes else "periodic work"
        message = f"{rhythm} because of {cause}, in {operation}."
        ranks = [job.ranks[lane] for lane in pausing]
        yield job.finding(
            "periodic-pause", message, ranks, cost_us, when, operation=operation, io=writes, **facts
        )


def _correlation(left: Floats, right: Floats) -> float:
    left, right = left - left.mean(), right - right.mean()
    scale = float(np.sqrt((left @ left) * (right @ right)))
    return float(left @ right) / scale if scale > 1e-6 else 0


def _period(step_us: Floats) -> tuple[int, float]:
    """The shortest lag at which the series repeats, three times or more, better than chance would have it."""
    index = np.arange(len(step_us))
    # One outlier must not hide a rhythm, nor a slow drift make one.
    series = np.minimum(step_us, np.sort(step_us)[-3])
    series = series - np.polyval(np.polyfit(index, series, 1), index)
    lags = range(1, min(len(series) // 3, MAX_PERIOD) + 2)
    found = [1.0, *(_correlation(series[:-lag], series[lag:]) for lag in lags)]
    for lag in lags[1:-1]:
        needed = min(max(0.7, 3.5 / np.sqrt(len(series) - lag)), 0.95)
        if found[lag] >= max(needed, found[lag - 1], found[lag + 1]) and min(found[:lag]) < 0:
            return lag, found[lag]
    return 0, 0


def _pausing(job: Job, slow: Mask, swing_us: float) -> dict[int, tuple[str, bool]]:
    """Lanes that spend the slow steps on work of their own: in what, and whether it is I/O."""
    start, end = job.windows
    pausing = {}
    for lane, trace in enumerate(job.traces):
        own_us = end - start - job.exposed[lane].within(start, end)
        io = trace.activity[Kind.IO] - trace.activity[Kind.COMPUTE]
        io_us = io.within(start, end)
        if _rise(io_us, slow) >= swing_us / 2:
            pausing[lane] = (work_during(job, lane, io & Spans.of(start[slow], end[slow])), True)
        elif _rise(own_us, slow) >= swing_us / 2:
            pausing[lane] = (_grows_most(job, lane, slow, swing_us), False)
    # A rank may write at the end of one step and keep the others waiting in the next.
    for lane, trace in enumerate(job.traces):
        io = trace.activity[Kind.IO] - trace.activity[Kind.COMPUTE]
        if lane not in pausing and _rise(io.within(start, end), np.roll(slow, -1)) >= swing_us / 2:
            pausing[lane] = (work_during(job, lane, io), True)
    return pausing


def _rise(series: Floats, slow: Mask) -> float:
    return float(np.median(series[slow]) - np.median(series[~slow]))


def _time_in(job: Job, lane: int, name: str) -> Floats:
    work = job.traces[lane].work
    named = work[work["name"] == name]
    return Spans.of(named["start"], named["end"]).within(*job.windows)


def _grows_most(job: Job, lane: int, slow: Mask, swing_us: float) -> str:
    totals = job.traces[lane].work_us
    names = sorted((name for name in totals if totals[name] >= swing_us), key=totals.__getitem__)
    return next((name for name in names if _rise(_time_in(job, lane, name), slow) >= swing_us / 2), UNTRACED)


def _occasional(job: Job, lane: int, name: str, slow: Mask) -> bool:
    """Whether an operation runs in the slow steps only."""
    return name != UNTRACED and float(np.median(_time_in(job, lane, name)[~slow])) == 0


def _loop(job: Job, lane: int, swing_us: float) -> tuple[float, float] | None:
    """How one rank's delay predicts its next launch, and its launch the delay; None unless both do."""
    calls, steps = job.calls[job.rows[lane]], job.traces[lane].steps
    numbers, first = np.unique(calls["step"], return_index=True)
    steps = steps[np.isin(steps["number"], numbers)]
    if len(steps) < MIN_STEPS:
        return None
    launch_us = calls["start"][first[np.searchsorted(numbers, steps["number"])]] - steps["start"]
    delay_us = job.exposed[lane].within(steps["start"], steps["end"])
    if min(np.ptp(np.quantile(series, [0.1, 0.9])) for series in (launch_us, delay_us)) < MIN_PART * swing_us:
        return None
    forth = _correlation(delay_us[:-1], launch_us[1:])
    back = max(_correlation(launch_us, delay_us), _correlation(launch_us[:-1], delay_us[1:]), key=abs)
    return (forth, back) if min(abs(forth), abs(back)) >= COUPLING else None
