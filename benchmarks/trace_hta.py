"""`railcheck trace` beside HolisticTraceAnalysis: the same answers, and the time and memory for them.

    python -m benchmarks.trace_hta --hta-python VENV/bin/python speed TRACE.json.gz
    python -m benchmarks.trace_hta --hta-python VENV/bin/python agreement FOLDER...

`speed` copies one real trace to enough ranks to make 250 MB.
"""

import argparse
import gzip
import json
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Run, measure

TARGET_BYTES = 250e6
FIELDS = ("idle_us", "compute_us", "non_compute_us", "overlap_pct")
PEER = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
times = analysis.get_temporal_breakdown(visualize=False).set_index("rank")
try:
    overlap = analysis.get_comm_comp_overlap(visualize=False).set_index("rank").iloc[:, 0].dropna()
except ZeroDivisionError:
    overlap = {}
names = ["idle_time(us)", "compute_time(us)", "non_compute_time(us)"]
rows = [[*times.loc[rank, names].astype(float), overlap.get(rank)] for rank in sorted(times.index)]
print(json.dumps(rows))
"""


def ours(folder: Path, *options: str) -> tuple[Run, list[list[float | None]]]:
    run = measure(sys.executable, "-m", "railcheck", "trace", folder, "--json", *options)
    return run, [[rank[name] for name in FIELDS] for rank in json.loads(run.stdout)["ranks"]]


def theirs(python: str, folder: Path, **environment: str) -> tuple[Run, list[list[float | None]]]:
    run = measure(python, "-c", PEER, folder, **environment)
    return run, json.loads(run.stdout.splitlines()[-1])


def difference_pct(mine: list[list[float | None]], peer: list[list[float | None]]) -> float:
    pairs = [pair for rows in zip(mine, peer, strict=True) for pair in zip(*rows, strict=True)]
    return max(100 * abs((a or 0) - b) / b for a, b in pairs if b)


def agreement(python: str, folders: list[Path]) -> None:
    for folder in folders:
        mine = ours(folder)[1]
        print(f"{folder.name}: railcheck {mine}")
        for label, setting in (("as it comes", "0"), ("not rounding", "1")):
            peer = theirs(python, folder, HTA_DISABLE_NS_ROUNDING=setting)[1]
            print(f"  HTA, {label}: {peer}, largest difference {difference_pct(mine, peer):.2f}%")


def speed(python: str, trace: Path, packed: bool) -> None:
    text = gzip.decompress(trace.read_bytes()) if trace.suffix == ".gz" else trace.read_bytes()
    ranks = int(TARGET_BYTES // len(text)) + 1
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for rank in range(ranks):
            copy = re.sub(rb'"rank": *\d+', b'"rank": %d' % rank, text, count=1)
            copy = re.sub(rb'"world_size": *\d+', b'"world_size": %d' % ranks, copy, count=1)
            (folder / f"rank{rank}.json{'.gz' * packed}").write_bytes(
                gzip.compress(copy, 6) if packed else copy
            )
        print(f"{ranks} ranks, {ranks * len(text) / 1e6:.0f} MB{', gzip' * packed}")
        before = [ours(folder) for _ in range(2)]
        peer, expected = theirs(python, folder)
        runs = sorted([*before, ours(folder)], key=lambda result: result[0].wall_s)
    mine, found = runs[1]
    print(f"HolisticTraceAnalysis    {peer}\nrailcheck, median of 3   {mine}")
    print(
        f"{peer.wall_s / mine.wall_s:.1f} times faster (target 10), {peer.cpu_s / mine.cpu_s:.1f} by CPU time"
    )
    print(f"{mine.peak_mib / peer.peak_mib:.0%} of the memory (target 25%)")
    print(f"Largest difference in the answers: {difference_pct(found, expected):.2f}%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hta-python", required=True, help="an interpreter with HolisticTraceAnalysis")
    parser.add_argument("--gzip", action="store_true", help="compress the copies")
    parser.add_argument("what", choices=["speed", "agreement"])
    parser.add_argument("paths", nargs="+", type=Path)
    options = parser.parse_args()
    if options.what == "speed":
        speed(options.hta_python, options.paths[0], options.gzip)
    else:
        agreement(options.hta_python, options.paths)
