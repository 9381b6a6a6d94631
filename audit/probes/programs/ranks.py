"""One of the two ranks of an all-reduce that repeats until it is stopped. Rank 0 prints each one's time."""

import datetime
import json
import sys
import time

NOT_FOUND = 127


def main() -> None:
    order = json.loads(sys.argv[1])
    try:
        import torch
        import torch.distributed as distributed
    except ImportError as error:
        print(error)
        sys.exit(NOT_FOUND)
    print("ready")
    on_gpu = order["gpu"] is not None
    if on_gpu:
        torch.cuda.set_device(order["gpu"])
    torch.set_num_threads(1)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=order["meeting"],
        timeout=datetime.timedelta(seconds=order["patience_s"]),
        world_size=2,
        rank=order["rank"],
    )
    values = torch.empty(order["bytes"] // 4, dtype=torch.float32, device="cuda" if on_gpu else "cpu")
    settle = torch.cuda.synchronize if on_gpu else lambda: None
    turn = 0
    while True:
        # New values each turn, so that a stale buffer is a wrong one.
        turn = (turn + 1) % 1000
        values.fill_(turn + order["rank"])
        settle()
        began = time.perf_counter()
        distributed.all_reduce(values)
        settle()
        elapsed_us = (time.perf_counter() - began) * 1e6
        wrong = int(torch.count_nonzero(values != 2 * turn + 1))
        if order["rank"] == 0:
            print(f"sample {elapsed_us:.1f} {wrong}")


if __name__ == "__main__":
    main()
