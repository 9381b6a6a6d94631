"""A rare category among 50 million DFTracer events: exact, and within 2 GiB.

    python -m benchmarks.trace_dftracer [--events N] [--files N] [--dask]

The traces are made up, in DFTracer's format, with no two I/O events touching: the worst case for memory.
"""

import argparse
import gzip
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measure import measure

RARE_EVENTS = 3264
BATCH = 10_000
LIMIT_MIB = 2048
# A batch covers one second, so only the leading digits of its times change.
LINE = '{"id":%d,"name":"%s","cat":"%s","pid":%d,"tid":1,"ts":@%06d,"dur":%d,"ph":"X","args":{%s}}\n'
READ_ARGS = '"hhash":5692,"p_idx":-1,"level":1,"count":4096,"ret":4096,"fhash":46072,"fd":13'


def write(path: Path, rank: int, common: int, rare: int) -> tuple[int, int]:
    """Returns the summed durations of the common and the rare events."""
    lengths = [1 + index % 61 for index in range(BATCH)]
    reads = [
        LINE % (i, "read", "POSIX", rank + 1, 90 * i, length, READ_ARGS) for i, length in enumerate(lengths)
    ]
    whole, batches = "".join(reads).encode(), -(-common // BATCH)
    common_us = rare_us = 0
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.write(b"[\n")
        for batch in range(batches):
            count = min(BATCH, common - batch * BATCH)
            text = whole if count == BATCH else "".join(reads[:count]).encode()
            common_us += sum(lengths[:count])
            for index in range(batch * rare // batches, (batch + 1) * rare // batches):
                length = 17 + index % 13
                rare_us += length
                at = 900_000 + 30 * index
                text += (LINE % (0, "all_reduce", "comm", rank + 1, at, length, '"size":1048576')).encode()
            file.write(text.replace(b"@", b"%d" % (1_744_611_912 + batch)))
    return common_us, rare_us


def shares(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def main(events: int, files: int, dask: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"trace-{rank}-of-{files}.pfw.gz") for rank in range(files)]
        with ProcessPoolExecutor() as pool:
            counts = shares(events - RARE_EVENTS, files), shares(RARE_EVENTS, files)
            common_us, rare_us = map(sum, zip(*pool.map(write, paths, range(files), *counts), strict=True))
        run = measure(
            sys.executable, "-m", "railcheck", "trace", folder, "--json", *["--dask", "local"] * dask
        )
    found = json.loads(run.stdout)["categories"]
    exact = found == {
        "POSIX": {"events": events - RARE_EVENTS, "total_us": common_us},
        "comm": {"events": RARE_EVENTS, "total_us": rare_us},
    }
    print(f"{events:,} events in {files} files{' on Dask' * dask}: {run} (limit {LIMIT_MIB})")
    print(f"{found}: {'exact' if exact else 'WRONG'}")
    return 0 if exact and run.peak_mib <= LIMIT_MIB else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=50_000_000)
    parser.add_argument("--files", type=int, default=8)
    parser.add_argument("--dask", action="store_true", help="read on a local Dask cluster")
    sys.exit(main(**vars(parser.parse_args())))
