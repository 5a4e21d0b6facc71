"""Spreads the work on many files over the cores."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")

_PER_WORKER = 2 << 20  # bytes of logs that repay the start of a process
_MOST_WORKERS = 8
_OBJECTS = 50_000  # between collections. A parsed log is many objects, and none of them is garbage yet.


def each(work: Callable[[str], T], files: Sequence[str]) -> Iterator[T]:
    """The results in the order of the files. `work` may be sent to other processes."""
    done = 0
    if (workers := _workers(files)) > 1:
        # If no worker can start, or one is killed, this process does the rest.
        with suppress(OSError, NotImplementedError, BrokenExecutor):
            pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
            try:
                for outcome in pool.map(partial(_tidily, work), files):
                    done += 1
                    yield outcome
            finally:
                pool.shutdown(cancel_futures=True)
    gc.set_threshold(_OBJECTS)
    yield from (_tidily(work, file) for file in files[done:])


def _tidily(work: Callable[[str], T], file: str) -> T:
    """Collections are rare, so one comes before each file, or what the earlier ones left would pile up."""
    gc.collect(1)
    return work(file)


def _workers(files: Sequence[str]) -> int:
    # Another process cannot read our standard input, or a pipe of ours such as /dev/fd/63.
    if not all(os.path.isfile(file) and not file.startswith(("/dev/", "-")) for file in files):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError):
        return min(cores, _MOST_WORKERS, len(files), sum(map(os.path.getsize, files)) // _PER_WORKER)
    return 1


def _start_worker() -> None:
    logging.getLogger("backfold").addHandler(logging.NullHandler())  # The events are only simulated.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback
    gc.set_threshold(_OBJECTS)
