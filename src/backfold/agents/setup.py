"""From the options that both commands take to a model, a window and sessions."""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import click

from backfold import ModelSummarizer
from backfold.agents.choice import Choice
from backfold.agents.folder import Files
from backfold.agents.model import Model, endpoint_of
from backfold.agents.workspace import Workspace
from backfold.providers import client


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    base_url: str | None
    window: int | None
    summarizer: str | None
    summarizer_url: str | None
    summary_timeout: float
    lang: str

    @property
    def choice(self) -> Choice:
        return Choice(self.model, self.base_url, self.window, self.summarizer, self.summarizer_url)


@dataclass(frozen=True)
class Setup:
    options: Options
    model: Model
    window: int
    budget: int
    summarizer: ModelSummarizer | None
    workspace: Workspace


@asynccontextmanager
async def connect(options: Options, output_share: float, files: Files) -> AsyncIterator[Setup]:
    """`output_share` is how much of the budget one tool output may take."""
    async with client.connect(endpoint_of(options.model, options.base_url)) as connected:
        model = Model(connected)
        window = options.window or await model.window(
            lambda said: click.echo(said.message(options.lang), err=True)
        )
        budget = window - model.endpoint.form.output_limit(window)
        workspace = Workspace(files, int(budget * output_share), model.endpoint.without_key)
        yield Setup(options, model, window, budget, _summarizer(options.choice, window), workspace)


def cancel_on_signals(on_signal: Callable[[int], object] = lambda number: None) -> None:
    """SIGTERM and a closed terminal cancel this task, as Ctrl-C does, so that its work can be kept."""
    task = asyncio.current_task()
    if task is None or sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return

    def cancel(number: int) -> None:
        on_signal(number)
        task.cancel()

    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)


def check(choice: Choice) -> None:
    """Raises for a bad name, a bad URL or a missing key. It calls no server."""
    endpoint_of(choice.model or "", choice.base_url)
    _summarizer(choice, choice.window)


def _summarizer(choice: Choice, window: int | None) -> ModelSummarizer | None:
    if choice.summarizer == "digest":
        return None
    name = choice.summarizer or choice.model or ""
    endpoint = endpoint_of(name, choice.summarizer_url or choice.base_url)
    return ModelSummarizer(name, base_url=endpoint.url, window=window if name == choice.model else None)
