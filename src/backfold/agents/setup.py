"""From the options that both commands take to a model, a window and sessions."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx2

from backfold import ModelSummarizer
from backfold.agents.errors import AgentError
from backfold.agents.model import Endpoint, Model
from backfold.agents.workspace import Workspace
from backfold.formats.models import window_of
from backfold.relay.upstream import is_local


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    base_url: str | None
    window: int | None
    summarizer: str | None
    summarizer_url: str | None
    summary_timeout: float
    lang: str


@dataclass(frozen=True)
class Setup:
    options: Options
    model: Model
    window: int
    budget: int
    summarizer: ModelSummarizer | None
    workspace: Workspace


@asynccontextmanager
async def connect(options: Options, output_share: float) -> AsyncIterator[Setup]:
    """`output_share` is how much of the budget one tool output may take."""
    endpoint = Endpoint(options.model, options.base_url)
    limits = httpx2.Limits(max_connections=None)
    async with httpx2.AsyncClient(timeout=httpx2.Timeout(600, connect=10), limits=limits) as client:
        model = Model(endpoint, client)
        window = options.window or await _window(model)
        budget = window - model.turns.output_limit(window)
        workspace = Workspace(int(budget * output_share))
        yield Setup(options, model, window, budget, _summarizer(options, window), workspace)


async def _window(model: Model) -> int:
    # A local server often runs a listed model with far less than the table says.
    if is_local(model.endpoint.address.host) and (stated := await model.stated_window()):
        return stated
    if listed := window_of(model.turns.model):
        return listed.input_limit
    raise AgentError("model.window", name=model.endpoint.name)


def _summarizer(options: Options, window: int) -> ModelSummarizer | None:
    if options.summarizer == "digest":
        return None
    endpoint = Endpoint(options.summarizer or options.model, options.summarizer_url or options.base_url)
    same = endpoint.name == options.model
    return ModelSummarizer(endpoint.name, base_url=endpoint.url, window=window if same else None)
