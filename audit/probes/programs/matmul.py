"""Multiplies the same matrices on every GPU for a time, and counts products that differ from the first."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

NOT_FOUND = 127
PRODUCTS_PER_CHECK = 20


def burn(torch: Any, device: str, side: int, seconds: float) -> str:
    a, b = (torch.randn(side, side, device=device, dtype=torch.bfloat16) for _ in range(2))
    first, wrong, batches, began = a @ b, 0, [], time.monotonic()
    while time.monotonic() - began < seconds:
        start = time.monotonic()
        differing = [(a @ b != first).any() for _ in range(PRODUCTS_PER_CHECK)]
        wrong += int(torch.stack(differing).sum())
        batches.append(time.monotonic() - start)
    # The second half, by when a GPU with poor cooling has slowed down.
    warm = batches[len(batches) // 2 :]
    tflops = 2 * side**3 * PRODUCTS_PER_CHECK * len(warm) / sum(warm) / 1e12
    return f"tflops {tflops:.3f} wrong {wrong} seconds {time.monotonic() - began:.0f}"


def main() -> None:
    order = json.loads(sys.argv[1])
    try:
        import torch
    except ImportError as error:
        print(error)
        sys.exit(NOT_FOUND)
    with ThreadPoolExecutor(len(order["devices"])) as pool:
        runs = [pool.submit(burn, torch, each, order["side"], order["seconds"]) for each in order["devices"]]
        for number, run in enumerate(runs):
            print(f"gpu {number} {run.result()}")


if __name__ == "__main__":
    main()
