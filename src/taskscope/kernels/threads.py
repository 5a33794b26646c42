"""Spread a kernel over the cores.

Kernels release the GIL and run on plain threads. Numba's own parallel loops compile several times slower and
don't survive the fork of a data loader.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from threading import current_thread

import torch

_THREAD_NAME = "taskscope-kernel"


def thread_count() -> int:
    """How many threads kernels use: PyTorch's setting, so `torch.set_num_threads` and OMP_NUM_THREADS rule both."""
    # Work that is already spread stays on its thread: waiting for the pool from inside it could deadlock.
    return 1 if current_thread().name.startswith(_THREAD_NAME) else torch.get_num_threads()


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Run PyTorch and the kernels on `count` threads. None leaves the number as it is."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_in_parallel(work: Callable[[int, int], object], count: int, *, grain: int = 1) -> None:
    """Call `work(start, stop)` on disjoint ranges that cover `range(count)`, one range per thread.

    A thread gets at least `grain` items: waking one costs about 50 microseconds.
    """
    threads = min(thread_count(), count // grain) if count >= 2 * grain else 1
    if threads <= 1:
        work(0, count)
        return
    edges = [count * index // threads for index in range(threads + 1)]
    others = [_pool(os.getpid()).submit(work, edges[index], edges[index + 1]) for index in range(1, threads)]
    try:
        work(edges[0], edges[1])
    finally:
        wait(others)
    for other in others:
        other.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, as a forked child inherits the parent's pool without its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=_THREAD_NAME)
