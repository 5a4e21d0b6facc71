"""Replaying many files, on all the cores. A file that fails does not stop the others."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import click

from backfold.cli import shared
from backfold.clients import history
from backfold.providers import named
from backfold.replay.comparison import Result, compare
from backfold.replay.recording import Recording
from backfold.replay.simulation import Setup
from backfold.text import one_line

_PER_WORKER = 2 << 20  # bytes of logs that repay the start of a process
_WORKERS = 8


@dataclass(frozen=True, slots=True)
class Work:
    window: int | None
    format: str | None
    strategies: Sequence[str]
    setup: Setup

    def replayed(self, file: str) -> Result | str:
        """The result, or why there is none."""
        try:
            with shared.blaming(file):
                loaded = shared.loaded(file, self.format)
                limits = partial(history.limits, loaded.client, loaded.replies)
                form = named(self.format) if self.format else None
                recording = Recording(
                    loaded.request, self.window, form, loaded.replies, limits, loaded.client_texts
                )
                return compare(shared.shown(file), loaded, recording, self.strategies, self.setup)
        except click.ClickException as problem:
            return problem.message
        except Exception as error:  # a fault of ours, which must not cost the user the other logs
            return f"{shared.shown(file)}: could not be replayed ({one_line(repr(error))})"

    def each(self, files: Sequence[str]) -> Iterator[Result | str]:
        done = 0
        if (workers := _workers(files)) > 1:
            # Where no process can start, or one is killed, this one does the rest.
            with suppress(OSError, NotImplementedError, BrokenExecutor):
                pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start)
                try:
                    for outcome in pool.map(self.replayed, files):
                        done += 1
                        yield outcome
                finally:
                    pool.shutdown(cancel_futures=True)
        yield from map(self.replayed, files[done:])


def _workers(files: Sequence[str]) -> int:
    # Another process cannot read our standard input, or a pipe of ours such as /dev/fd/63.
    if not all(os.path.isfile(file) and not file.startswith(("/dev/", "-")) for file in files):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError):
        return min(cores, _WORKERS, len(files), sum(map(os.path.getsize, files)) // _PER_WORKER)
    return 1


def _start() -> None:
    logging.getLogger("backfold").addHandler(logging.NullHandler())  # the events are only simulated
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback
    gc.set_threshold(50_000)  # a parsed log is many objects, and none of them is garbage yet
