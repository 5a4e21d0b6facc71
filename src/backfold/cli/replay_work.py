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
from rich.console import Console
from rich.progress import track

from backfold.cli import shared
from backfold.clients import history
from backfold.phrases import phrase
from backfold.providers import named
from backfold.replay.comparison import FileResult, compare
from backfold.replay.recording import Recording
from backfold.replay.simulation import ReplaySetup
from backfold.text import one_line

_PER_WORKER = 2 << 20  # bytes of logs that repay the start of a process
_MOST_WORKERS = 8


@dataclass(frozen=True, slots=True)
class Replayer:
    window: int | None
    format: str | None
    strategies: Sequence[str]
    setup: ReplaySetup

    def run(self, files: Sequence[str], lang: str) -> list[FileResult | str]:
        """Each file's result, or why it has none. A terminal shows the progress."""
        console, label = Console(stderr=True), phrase("replay.working", lang)
        hidden = not console.is_terminal
        return list(
            track(self._each(files), label, len(files), console=console, transient=True, disable=hidden)
        )

    def replayed(self, file: str) -> FileResult | str:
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
        except Exception as error:  # A fault of ours must not cost the user the other logs.
            return f"{shared.shown(file)}: could not be replayed ({one_line(repr(error))})"

    def _each(self, files: Sequence[str]) -> Iterator[FileResult | str]:
        done = 0
        if (workers := _workers(files)) > 1:
            # If no worker can start, or one is killed, this process does the rest.
            with suppress(OSError, NotImplementedError, BrokenExecutor):
                pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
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
        return min(cores, _MOST_WORKERS, len(files), sum(map(os.path.getsize, files)) // _PER_WORKER)
    return 1


def _start_worker() -> None:
    logging.getLogger("backfold").addHandler(logging.NullHandler())  # The events are only simulated.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback
    gc.set_threshold(50_000)  # A parsed log is many objects, and none of them is garbage yet.
