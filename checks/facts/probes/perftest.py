"""The output of perftest: `ib_write_bw`, `ib_send_lat` and their siblings."""

import re
from dataclasses import dataclass, field

from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import Unseen, reads
from railcheck.checks.model.snapshot import Scope

PERFTEST = Command("perftest", ("ib_write_bw",), scope=Scope.PROBE, collected=False)
GBPS_PER_MIB_S = 8 * 2**20 / 1e9

_TITLE = re.compile(r"(?:RDMA_Write|RDMA_Read|Send|Atomic)[\w ]{0,40} (BW|Latency) Test")
_DEVICE = re.compile(r"Device +: (\S+)")
_ROW = re.compile(r" *\d{1,12}(?:[ \t]+\d{1,15}(?:\.\d{1,9})?){3,12}[ \t]*")
_FROM_GPU = ("initializing CUDA", "allocated GPU buffer", "cuMemAlloc()")
_NO_MEMORY = re.compile(r"Couldn't allocate MR|[Ff]ailed to create [mM][rR]|Couldn't create CQ|to create QP")
_NO_DEVICE = re.compile(r"Unable to find the Infiniband|Port number \d+ state is|Couldn't get context")
_BROKEN = re.compile(
    r"Completion with error|Failed status \d|Failed to complete run_iter|Failed to modify QP"
)
_NO_CUDA = re.compile(r"unrecognized option .--use_cuda|Unsupported memory type|Unsupported DMA-BUF")
_ANY_TROUBLE = re.compile("|".join(x.pattern for x in (_NO_MEMORY, _NO_DEVICE, _BROKEN, _NO_CUDA)))


@dataclass(frozen=True, slots=True)
class Row:
    size_bytes: int
    value: float
    """Average Gb/s in one direction, or the typical half round trip in microseconds."""
    tail_us: float | None
    """The 99th percentile."""
    line: str


@dataclass(slots=True)
class Test:
    __test__ = False

    latency: bool = False
    device: str = ""
    from_gpu: bool = False
    both_ways: bool = False
    rows: list[Row] = field(default_factory=list)
    closed: bool = False
    """The rule under the table was printed."""
    no_memory: str = ""
    """The line that says that this end could not register memory. The next three are such lines too."""
    no_device: str = ""
    broken: str = ""
    no_cuda: str = ""

    @property
    def error(self) -> str:
        return self.no_memory or self.no_device or self.broken

    @property
    def row(self) -> Row:
        """The size that the test is judged at: the smallest for latency, the largest for bandwidth."""
        if self.latency:
            return min(self.rows, key=lambda row: (row.size_bytes, -row.value))
        return max(self.rows, key=lambda row: (row.size_bytes, -row.value))


@dataclass(frozen=True)
class Perftests:
    tests: list[Test]


def _row(line: str, header: str, both_ways: bool) -> Row | None:
    values = [float(word) for word in line.split()]
    if "BW average" in header:
        scale = (1.0 if "Gb/sec" in header else GBPS_PER_MIB_S) / (2 if both_ways else 1)
        return Row(int(values[0]), values[3] * scale, None, line) if len(values) >= 5 else None
    if "t_typical" not in header:
        return Row(int(values[0]), values[2], None, line)
    if len(values) < (9 if "percentile" in header else 5):
        return None
    return Row(int(values[0]), values[4], values[7] if len(values) >= 9 else None, line)


def _note_trouble(test: Test, line: str) -> None:
    kinds = {"no_memory": _NO_MEMORY, "no_device": _NO_DEVICE, "broken": _BROKEN, "no_cuda": _NO_CUDA}
    for name, pattern in kinds.items():
        if pattern.search(line) and not getattr(test, name):
            setattr(test, name, line.strip())


def parse_perftest(text: str) -> list[Test]:
    """Every test in the text; one with no rows if there is none."""
    tests, header, troubled = [Test()], "", bool(_ANY_TROUBLE.search(text))
    for line in text.split("\n"):
        test, line = tests[-1], line[:500]
        from_gpu, title = line.startswith(_FROM_GPU), _TITLE.search(line) if "Test" in line else None
        # Into a pipe, its errors come out before the rest of its text.
        if (from_gpu or title) and (test.rows or (test.error and test.device)):
            tests.append(test := Test())
            header = ""
        if from_gpu:
            test.from_gpu = True
        elif title:
            test.latency, test.both_ways = title[1] == "Latency", "Bidirectional" in title[0]
        elif line.startswith("-----"):
            test.closed = bool(test.rows)
        elif "#bytes" in line:
            header, test.latency = line, "usec" in line
        elif header and _ROW.fullmatch(line):
            test.rows += filter(None, [_row(line, header, test.both_ways)])
            test.closed = False
        elif "Device" in line and (device := _DEVICE.search(line)):
            test.device = device[1]
        elif troubled:
            _note_trouble(test, line)
    return tests


@reads(PERFTEST, recognise=rf"{_TITLE.pattern}[ \t]*$|^ ?#bytes +#iterations +(?:BW peak|t_min|t_avg)")
def perftests(text: str) -> Perftests:
    tests = parse_perftest(text)
    if not any(test.rows or test.error for test in tests):
        raise Unseen("perftest printed no result")
    return Perftests(tests)
