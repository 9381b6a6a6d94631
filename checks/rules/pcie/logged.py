"""The part of pcie.errors that reads the kernel log, for what no counter of this boot shows."""

import re
from collections.abc import Iterator

from railcheck.checks.facts.host.kernel_log import KernelLog, LogEntry, ago
from railcheck.checks.model.check import FAIL, WARN, Finding
from railcheck.checks.model.snapshot import Manifest
from railcheck.checks.rules.pcie.context import PcieView
from railcheck.checks.rules.pcie.errors import errors, link_owners

_ADDRESS = r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])"
# Linux 6.9 changed `Corrected` to `Correctable`, and likewise the other two.
_ERROR = re.compile(
    rf"{_ADDRESS}: (?:AER: )?PCIe Bus Error: severity=(?:Correct\w+|Uncorrect\w+ \((Non-Fatal|Fatal)\))"
)
KINDS = {"Fatal": "fatal", "Non-Fatal": "uncorrectable", None: "correctable"}
"""Gravest first."""


@errors.also
def in_the_kernel_log(
    log: KernelLog,
    view: PcieView | None,
    manifest: Manifest,
    *,
    logged_correctable_count: float = 10,
    remembered_hours: float = 168,
) -> Iterator[Finding]:
    found: dict[str | None, dict[str, list[LogEntry]]] = {severity: {} for severity in KINDS}
    for entry, match in log.matching(_ERROR):
        earlier_boot = not entry.current_boot and (entry.age_s or 0) <= remembered_hours * 3600
        if manifest.saved or (earlier_boot and match[2]):
            found[match[2]].setdefault(match[1], []).append(entry)
    if not any(found.values()):
        return
    owners = link_owners(view) if view else {}
    for severity, by_address in found.items():
        for address, entries in by_address.items():
            elsewhere = view and view.tree.whole and address not in owners
            if elsewhere or not (severity or len(entries) >= logged_correctable_count):
                continue
            lower, last = owners.get(address, (address,))[0], entries[-1]
            errors_logged = f"{len(entries)} {KINDS[severity]} PCIe error{'s' * (len(entries) > 1)}"
            when = ago(last.age_s) + ("" if last.current_boot else ", before the last reboot")
            yield Finding(
                f"the kernel logged {errors_logged} on {address} {when}",
                lower,
                observed=len(entries),
                expected="no new errors",
                evidence=[each.line for each in entries[-4:]],
                status=FAIL if severity == "Fatal" and last.current_boot else WARN,
                related=[address, *(view.names(lower) if view else ())],
                drain=address in owners,
            )
