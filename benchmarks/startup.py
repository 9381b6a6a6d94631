"""`railcheck --help` beside a bare interpreter. The target is 3 times the bare one plus 100 ms."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time


def wall_s(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    repeats = parser.parse_args().repeats
    pairs = [(wall_s(["-c", "pass"]), wall_s(["-m", "railcheck", "--help"])) for _ in range(repeats)]
    bare_ms, help_ms = (1000 * statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"bare {bare_ms:.0f} ms; railcheck --help {help_ms:.0f} ms; limit {3 * bare_ms + 100:.0f} ms")
    with tempfile.TemporaryDirectory() as folder:
        demo_s = statistics.median(wall_s(["-m", "railcheck", "demo", "--out", folder]) for _ in range(3))
    print(f"railcheck demo {demo_s:.1f} s")


if __name__ == "__main__":
    main()
