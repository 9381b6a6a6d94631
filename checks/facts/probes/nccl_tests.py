"""The output of nccl-tests: `all_reduce_perf` and its siblings."""

import math
import re
from dataclasses import dataclass, field

from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import Unseen, reads
from railcheck.checks.model.snapshot import Scope

ALL_REDUCE, ALL_TO_ALL, SEND_RECV = "all_reduce_perf", "alltoall_perf", "sendrecv_perf"
MAX_LINE_CHARS = 1000
MAX_ERRORS = 8

_RANK = re.compile(
    r"# +Rank +(\d{1,7}) (?:Group +\d+ )?Pid +\d+ on +(\S+) device +(\d{1,4}) \[([^\]]*)\](.*)"
)
_NAMED = re.compile(r"Collective test starting: (\w+)")
_TYPED = re.compile(r"\b((?:all_reduce|all_gather|reduce_scatter|broadcast|reduce|alltoall|sendrecv)_perf)")
_FAILURE = re.compile(r"Test (?:NCCL|CUDA) failure|Test timeout|Test failure|Segmentation fault")
_LOG = re.compile(r"(?<![\w.-])[\w.-]{1,253}:\d{1,10}:\d{1,10} \[\d{1,4}\] (?:\S{1,99} )?NCCL (?:INFO|WARN)")
_LAUNCHER_TAG = re.compile(r" *(?:\[\d+,\d+\]<std(?:out|err)>:|\d+: )")
_TIMESTAMP = re.compile(r" +\d{4}-\d\d-\d\d[ T][\d:.]+\s*$")
_TOLERATED_ERROR = 0.1
"""Older versions print the largest deviation, which rounding keeps above zero, in place of a count."""


@dataclass(frozen=True)
class Rank:
    rank: int
    host: str
    device: int
    bus: str
    model: str


@dataclass(frozen=True)
class Row:
    """One message size. The figures are out of place, the half whose results are always checked."""

    size_bytes: int
    time_us: float
    algorithm_gbyte_s: float
    bus_gbyte_s: float
    in_place_bus_gbyte_s: float
    wrong: int | None
    """Wrong elements in both halves; None if results were not checked."""
    line: str


@dataclass
class Benchmark:
    collective: str = ""
    """Such as `all_reduce_perf`; empty where an older version's output does not tell."""
    ranks: list[Rank] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    out_of_bounds: str = ""
    """The closing line that counts wrong values, if it counts any."""
    average_bus_gbyte_s: float | None = None
    """Printed last, so None if the run did not reach its end."""
    average_line: str = ""
    unreadable_rows: int = 0

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(rank.host for rank in self.ranks))

    @property
    def finished(self) -> bool:
        return self.average_bus_gbyte_s is not None and bool(self.rows) and not self.unreadable_rows

    @property
    def largest(self) -> Row:
        """The slowest row of the largest size."""
        return max(self.rows, key=lambda row: (row.size_bytes, -row.bus_gbyte_s))

    @property
    def wrong_lines(self) -> list[str]:
        return [*(row.line for row in self.rows if row.wrong), *filter(None, [self.out_of_bounds])]


@dataclass(frozen=True)
class NcclTests:
    benchmarks: list[Benchmark]


class _Reader:
    def __init__(self) -> None:
        self.benchmarks: list[Benchmark] = []
        self._name = ""
        self._columns: list[str] = []
        self._pending = ""

    def take(self, line: str) -> None:
        if tag := _LAUNCHER_TAG.match(line):
            line = line[tag.end() :]
        if "NCCL " in line and (log := _LOG.search(line)):
            # NCCL logs to the same stream, and may do so in the middle of a row.
            self._pending += line[: log.start()] if line[:1] == " " else ""
            return
        line, self._pending = self._pending + line, ""
        if line.lstrip().startswith("# nThread"):
            self.benchmarks.append(Benchmark(self._name))
            self._name, self._columns = "", []
        elif "_perf" in line and "concluded" not in line and (named := _name_in(line)):
            self._name = named
        elif self.benchmarks:
            self._take_within(self.benchmarks[-1], line)

    def _take_within(self, benchmark: Benchmark, line: str) -> None:
        words = line.split()
        if ("Test " in line or "fault" in line) and _FAILURE.search(line):
            benchmark.errors += [line.strip()][: MAX_ERRORS - len(benchmark.errors)]
        elif rank := _RANK.search(line):
            benchmark.ranks.append(Rank(int(rank[1]), rank[2], int(rank[3]), rank[4], rank[5].strip()))
        elif words[:3] == ["#", "size", "count"] and "busbw" in words:
            self._columns = [word for word in words[words.index("busbw") - 2 :] if word != "timestamp"]
        elif words[:4] == ["#", "Out", "of", "bounds"]:
            benchmark.out_of_bounds = line.strip() if "FAILED" in words else ""
        elif words[:5] == ["#", "Avg", "bus", "bandwidth", ":"] and len(words) > 5:
            benchmark.average_bus_gbyte_s, benchmark.average_line = _number(words[5]), line
        elif self._columns and len(words) > 2 and words[0].isdecimal() and words[1].isdecimal():
            self._take_row(benchmark, line)

    def _take_row(self, benchmark: Benchmark, line: str) -> None:
        words = _TIMESTAMP.sub("", line).split() if line.count(":") == 2 else line.split()
        values, half = words[3:][-len(self._columns) :], len(self._columns) // 2
        figures = [_number(word) for word in (*values[:3], *values[half + 2 : half + 3])]
        numbers = [each for each in figures if each is not None]
        if len(values) < len(self._columns) or len(numbers) < 4 or len(words[0]) > 20 or half < 4:
            benchmark.unreadable_rows += 1
            return
        checked = [_wrong(word, self._columns[3]) for word in (values[3], values[half + 3]) if word != "N/A"]
        wrong = sum(checked) if checked else None
        benchmark.rows.append(Row(int(words[0]), numbers[0], numbers[1], numbers[2], numbers[3], wrong, line))


def _name_in(line: str) -> str:
    match = _NAMED.search(line) or (None if _FAILURE.search(line) else _TYPED.search(line))
    return match[1].removesuffix("_mpi") if match else ""


def _number(word: str) -> float | None:
    try:
        value = float(word)
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def _wrong(word: str, column: str) -> int:
    value = _number(word)
    if value is None:
        return 1
    return int(value > _TOLERATED_ERROR) if column == "error" else math.ceil(value)


def _guess_collective(benchmark: Benchmark) -> str:
    """Of the collectives, all-reduce alone has a bus bandwidth of 2(n-1)/n times its algorithm's."""
    count, row = len(benchmark.ranks), benchmark.largest
    if count < 3 or not row.algorithm_gbyte_s:
        return ""
    return ALL_REDUCE if abs(row.bus_gbyte_s / row.algorithm_gbyte_s - 2 * (count - 1) / count) < 0.03 else ""


def parse_nccl_tests(text: str) -> list[Benchmark]:
    """Every benchmark in the text, finished or not."""
    reader = _Reader()
    for line in text.split("\n"):
        reader.take(line[:MAX_LINE_CHARS])
    for benchmark in reader.benchmarks:
        if benchmark.rows and not benchmark.collective:
            benchmark.collective = _guess_collective(benchmark)
    return reader.benchmarks


def hosts_in(text: str) -> list[str]:
    hosts = (host for benchmark in parse_nccl_tests(text) for host in benchmark.hosts)
    return [host for host in dict.fromkeys(hosts) if host != "localhost"]


NCCL_TESTS = Command("nccl-tests", (ALL_REDUCE,), scope=Scope.PROBE, collected=False, participants=hosts_in)


@reads(NCCL_TESTS, recognise=r"# nThread \d+ nGpus \d+ minBytes \d+")
def nccl_tests(text: str) -> NcclTests:
    if not (benchmarks := parse_nccl_tests(text)):
        raise Unseen("nccl-tests did not start")
    return NcclTests(benchmarks)
