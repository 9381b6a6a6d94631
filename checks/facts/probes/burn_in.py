"""The results of loading GPUs: the table of `dcgmi diag`, or the lines of our matrix multiplication."""

import re
from dataclasses import dataclass, field

from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import Unseen, reads
from railcheck.checks.model.snapshot import Scope

DCGMI = Command("dcgmi-diag", ("dcgmi", "diag"), scope=Scope.PROBE, collected=False)
MATMUL = Command("matmul", ("matmul.py",), scope=Scope.PROBE, collected=False)

# DCGM 3 prints `Fail - GPUs: 0, 3`. DCGM 4 prints `Fail`, then `GPU0: Fail` on a line of its own.
_VERDICT = re.compile(r"(?:GPU ?(\d{1,3}): )?(Pass|Fail|Warn|Skip)(?: - (?:All|GPUs?:? ([\d, ]{1,200})))?")
_MATMUL = re.compile(r"^gpu (\d{1,3}) tflops (\d{1,9}\.\d+) wrong (\d{1,15}) seconds \d+$", re.MULTILINE)


@dataclass(frozen=True)
class Verdict:
    test: str
    result: str
    gpu: int | None
    """None for all of them."""
    lines: list[str]
    """Its row, and the warnings under it."""


@dataclass(frozen=True)
class Diagnosis:
    verdicts: list[Verdict] = field(default_factory=list)


@dataclass(frozen=True)
class Matmul:
    gpu: int
    tflops: float
    wrong: int
    """Products that differed from the first one."""
    line: str


@reads(DCGMI, recognise=r"^\| Diagnostic +\| Result +\|")
def diagnosis(text: str) -> Diagnosis:
    verdicts: list[Verdict] = []
    test, first_of_test, closed = "", 0, False
    for line in text.split("\n"):
        if line.startswith(("+-", "|")):
            closed = line.startswith("+------") and line.rstrip().endswith("-+")
        if len(cells := [cell.strip() for cell in line.split("|")]) != 4:
            continue
        if verdict := _VERDICT.fullmatch(cells[2]):
            if cells[1]:
                test, first_of_test = cells[1], len(verdicts)
            gpus: list[int | None] = [
                int(each) for each in re.findall(r"\d{1,3}", verdict[1] or verdict[3] or "")
            ]
            verdicts += [Verdict(test, verdict[2], gpu, [line]) for gpu in gpus or [None]]
        elif cells[1] in ("", "Warning", "Error") or cells[1].startswith("Warning"):
            for each in verdicts[first_of_test:][-16:]:
                each.lines.extend([line] if each.result != "Pass" and len(each.lines) < 6 else [])
    if not verdicts or not closed:
        raise Unseen("dcgmi diag printed no whole table")
    named = {(each.test, each.result) for each in verdicts if each.gpu is not None}
    return Diagnosis([x for x in verdicts if x.gpu is not None or (x.test, x.result) not in named])


def parse_matmul(text: str) -> list[Matmul]:
    return [Matmul(int(x[1]), float(x[2]), int(x[3]), x[0]) for x in _MATMUL.finditer(text)]
