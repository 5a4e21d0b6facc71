"""Connects an agent to its model.

`connect` turns the command's options into an `AgentSetup`: the model, its window, the summarizer and the
tools. `Model` wraps the shared client, so that its errors can be told in the user's language.
"""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import click
import httpx2

from backfold import ModelSummarizer, providers
from backfold.agents.choice import Choice
from backfold.agents.display import AgentError
from backfold.agents.tools import Files, Workspace
from backfold.providers import client
from backfold.providers.asking import ask_provider, ask_window, is_hosted
from backfold.providers.client import CallError, ModelClient
from backfold.providers.endpoint import Endpoint, EndpointError, resolve
from backfold.providers.models import Window, window_for, window_of
from backfold.providers.plain import Json
from backfold.providers.replies import Reply
from backfold.text import one_line


class ModelError(AgentError):
    """A call failed. `said` is the server's own error, for `Session.observe_error`."""

    said: object = None


def endpoint_of(name: str, base_url: str | None) -> Endpoint:
    formats = ", ".join(providers.PROVIDERS)
    if not name.isprintable():  # The name is shown on the terminal.
        raise AgentError("model.name", name=name, formats=formats)
    try:
        return resolve(name, base_url)
    except EndpointError as error:
        facts = {fact: one_line(text) for fact, text in error.facts.items()}
        raise AgentError(f"model.{error.kind}", name=name, formats=formats, **facts) from None


class Model:
    def __init__(self, client: ModelClient) -> None:
        self.endpoint = endpoint = client.endpoint
        # A gateway may translate the request, so only OpenAI's own address is refused.
        if endpoint.url == endpoint.form.api.url and endpoint.form.refuses_tools(endpoint.model):
            raise AgentError("model.needs_responses", model=endpoint.model)
        self.has_answered = False
        self._client = client

    async def ask(self, request: Json, on_text: Callable[[str], None]) -> Reply:
        form = self.endpoint.form
        try:
            response = await self._client.call(*form.turn_call(request), on_text)
            if form.reply_field and form.reply_field not in response:
                raise self._error("unreadable")
            reply = form.reply(response, self.endpoint.model)
        except CallError as error:
            kind = {401: "unauthorized", 404: "not_found"}.get(error.status, error.kind)
            raise self._error(kind, str(error), error.said) from None
        except (TypeError, LookupError, AttributeError):  # The events have some other shape.
            raise self._error("unreadable") from None
        self.has_answered = True
        return reply

    async def window(self, lang: str) -> int:
        """Asks a local server, then the table of models, then the provider, and last the model's family."""
        url, headers, model = httpx2.URL(self.endpoint.url), self.endpoint.headers, self.endpoint.model
        try:
            if stated := await ask_window(self._client.send, url, headers, model):
                return stated
        except httpx2.TransportError as error:
            raise self._error("unreachable", type(error).__name__) from None
        found = window_of(model)
        # A local server may run a model with far less than its family has, and cut prompts silently.
        if found is None and is_hosted(url.host, model):
            found = await self._stated_window()
            found = found or window_for(model, tell=lambda notice: click.echo(notice.message(lang), err=True))
        if found is None:
            raise AgentError("model.window", name=f"{self.endpoint.form.name}:{model}")
        return found.input_limit

    async def _stated_window(self) -> Window | None:
        endpoint = self.endpoint
        url = endpoint.url_for(endpoint.form.call_path(endpoint.model))  # Models are listed beside it.
        like = httpx2.Request("POST", url, headers=endpoint.headers)
        with suppress(httpx2.TransportError):  # The first turn will meet this error, and report it.
            return await ask_provider(self._client.send, like, like.headers.multi_items(), endpoint.model)
        return None

    def _error(self, kind: str, detail: str = "", said: object = None) -> ModelError:
        host, variable = self._client.host, self.endpoint.key_variable
        error = ModelError(f"model.{kind}", host=host, detail=one_line(detail), variable=variable)
        error.said = said
        return error


@dataclass(frozen=True)
class AgentOptions:
    """The options that both commands take."""

    choice: Choice
    summary_timeout: float
    lang: str

    @property
    def model(self) -> str:
        return self.choice.model or ""


@dataclass(frozen=True)
class AgentSetup:
    """What all the conversations of one command share."""

    options: AgentOptions
    model: Model
    window: int
    budget: int  # the window, less the room for the answer
    summarizer: ModelSummarizer | None  # None is the digest
    workspace: Workspace


@asynccontextmanager
async def connect(options: AgentOptions, output_share: float, files: Files) -> AsyncIterator[AgentSetup]:
    """`output_share` is how much of the budget one tool output may take."""
    choice = options.choice
    async with client.connect(endpoint_of(options.model, choice.base_url)) as connected:
        model = Model(connected)
        window = choice.window or await model.window(options.lang)
        budget = window - model.endpoint.form.output_limit(window)
        workspace = Workspace(files, int(budget * output_share), model.endpoint.without_key)
        yield AgentSetup(options, model, window, budget, _summarizer(choice, window), workspace)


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


def cancel_on_signals(on_signal: Callable[[int], object] = lambda number: None) -> None:
    """Lets SIGTERM and a closed terminal cancel this task, as Ctrl-C does, so that its work can be kept."""
    task = asyncio.current_task()
    if task is None or sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return

    def cancel(number: int) -> None:
        on_signal(number)
        task.cancel()

    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP must stay ignored.
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
