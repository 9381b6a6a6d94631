"""Doing one thing for many nodes at once, in a way that Ctrl-C can end."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

A = TypeVar("A")
R = TypeVar("R")


def in_threads(work: Callable[[A], R], items: Sequence[A], at_once: int) -> list[R]:
    """`map`. After an interruption or an error nothing more starts; cancel the transport to end the rest."""
    if at_once == 1:
        return list(map(work, items))
    pool = ThreadPoolExecutor(at_once)
    try:
        futures = [pool.submit(work, item) for item in items]
        pending = set(futures)
        while pending:
            # The kernel may hand Ctrl-C to a worker. Python then acts on it only when this thread wakes.
            done, pending = wait(pending, 0.2, FIRST_EXCEPTION)
            for future in done:
                future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
