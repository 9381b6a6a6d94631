"""The part of gpu.nvlink that judges error counters."""

from collections.abc import Iterator

from railcheck.checks.facts.gpu.nvlink import RETRAININGS, Counter, NvLinkErrors, NvLinks
from railcheck.checks.facts.gpu.smi import Complaints, Gpus
from railcheck.checks.facts.platform import Platform
from railcheck.checks.facts.rates import HOUR_S, Growth, growths
from railcheck.checks.model.check import FAIL, WARN, Finding, passed, unknown
from railcheck.checks.model.fact import Samples, Unseen
from railcheck.checks.model.result import Status
from railcheck.checks.rules.gpu.common import lost_names, names_of
from railcheck.checks.rules.gpu.nvlink import nvlink


@nvlink.also
def errors(
    reads: Samples[NvLinkErrors] | Unseen,
    status: NvLinks | None,
    gpus: Gpus | None,
    said: Complaints | None,
    node: Platform | None,
    *,
    errors_per_hour: float = 3600,
    errors_of_unknown_age: float = 1000,
) -> Iterator[Finding]:
    in_use = status is not None and any(gpu.links.gbyte_s for gpu in status.gpus)
    if isinstance(reads, Unseen):
        if in_use:
            raise reads
        return
    latest = reads[-1].value
    if in_use and not latest.counters_read:
        yield unknown("nvidia-smi nvlink -e showed no error counter", "counters")

    def counts(reading: NvLinkErrors) -> dict[Counter, int]:
        seen = reading.headings if reading.counters_read else ()
        return {each: reading.counts.get(each, 0) for each in latest.counts if each.heading in seen}

    for counter, growth in growths(reads, counts, node).items():
        if verdict := _growing(counter, growth, errors_per_hour, errors_of_unknown_age):
            yield Finding(
                f"NVLink {counter.link} of {counter.label} counts {counter.name}: {verdict[0]}",
                counter.label,
                observed={counter.name: growth.total},
                expected="no growth",
                evidence=[counter.heading, latest.lines[counter]],
                status=verdict[1],
                related=[*names_of([counter.label], gpus), *lost_names(said)],
            )
    if status is None and latest.counters_read and not gpus:
        yield passed(f"{latest.counters_read} NVLink error counters are low; link states were not read")


def _growing(
    counter: Counter, growth: Growth, per_hour: float, of_unknown_age: float
) -> tuple[str, Status] | None:
    went_down = counter.name in RETRAININGS
    if not growth.windows:
        too_many = went_down or growth.total > of_unknown_age
        return (f"{growth.total} of unknown age", WARN) if too_many else None
    if not went_down:
        window = growth.over(per_hour)
        return (str(window), WARN) if window else None
    window = next((each for each in reversed(growth.windows) if each.grew), None)
    return (str(window), FAIL if window.seconds < HOUR_S else WARN) if window else None
