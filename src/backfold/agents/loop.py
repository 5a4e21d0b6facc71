"""The agent loop, and all that it takes to embed backfold.

The transcript only grows, and it is valid whenever the task is cancelled: a reply joins it together with
a result for each of its calls. Each round hands the whole transcript to the session and sends the view.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, cast

from backfold import Event, Policy, Session, View
from backfold.agents.model import AgentSetup, ModelError
from backfold.agents.tools import Tool, run_call
from backfold.providers import FormatName, usage_of
from backfold.providers.plain import Json
from backfold.providers.replies import Reply, ToolCall
from backfold.text import quote
from backfold.transcript.counting import estimate

TOO_LARGE = ("frozen_zone", "newest_round")  # No summary could have prevented a failure for these reasons.
_NOTICEABLE_WAIT = 0.25  # A view that takes fewer seconds may only be waiting for the store.
_NO_ANSWER = "[This answer was not finished.]"
_NO_RESULT = "[The user interrupted this call.]"


class Listener:
    """Is told what an agent does. A subclass overrides the methods that it needs."""

    def event(self, event: Event) -> None:
        """The session reports an event."""

    def waiting(self) -> None:
        """The turn cannot go on until a summary is written."""

    def sending(self, view: View) -> None:
        """A view is about to go to the model."""

    def text(self, piece: str) -> None:
        """A piece of the answer has come."""

    def answered(self, view: View, reply: Reply) -> None:
        """The model's whole reply has come."""

    def calling(self, call: ToolCall) -> None:
        """A tool is about to run."""


class Agent:
    def __init__(
        self,
        setup: AgentSetup,
        system: str,
        policy: Policy,
        listener: Listener,
        tools: Sequence[Tool] = (),
        *,
        store: str | None = None,
        id: str | None = None,
    ) -> None:
        self._setup, self._listener = setup, listener
        self._system = setup.model.endpoint.without_key(system)
        self._model, self._form = setup.model, setup.model.endpoint.form
        self.session = Session(
            window=setup.window,
            summarizer=setup.summarizer,
            format=cast(FormatName, self._form.name),
            policy=policy,
            id=id,
            store=store,
            on_event=self._event,
        )
        self._tools = [*setup.workspace.tools(), *tools]
        self._told_of_wait = False
        self._cleared_outputs = self._last_summary_failed = False
        self.messages: list[Json] = []
        self.unanswered = False  # the model has yet to answer the last message
        self.tokens = 0  # about what the next view will take
        self.budget = setup.budget

    @property
    def summarizing(self) -> bool:
        return not self.session.wait(0)

    @property
    def degraded(self) -> bool:
        """Whether a summary failed, and either it cost the model tool outputs or no later one succeeded."""
        return self._cleared_outputs or self._last_summary_failed

    def say(self, text: str) -> None:
        if self.unanswered:  # Some providers insist that the two sides alternate.
            self.messages.append(self._unfinished(""))
        self.messages.append(self._form.user_message(self._model.endpoint.without_key(quote(text))))
        self.unanswered = True

    async def run(self, max_rounds: int) -> Reply | None:
        """Goes on until the model answers with no tool call. Gives None if `max_rounds` came first."""
        for _ in range(max_rounds):
            reply = await self._ask()
            if not reply.calls:
                self.messages += reply.messages or [self._unfinished(reply.text)]
                self.unanswered = False
                return reply
            await self._use_tools(reply)
        return None

    async def compress(self, focus: str | None) -> View:
        return await self._view(self.session.acompress(self._request(), focus))

    def _request(self) -> Json:
        form = self._form
        tools = [form.tool(tool.name, tool.description, tool.schema) for tool in self._tools]
        tools.append(self.session.recall_tool(cast(FormatName, form.name)))
        model, window = self._model.endpoint.model, self._setup.window
        return form.turn_request(model, self._system, tools, self.messages, window)

    def _unfinished(self, text: str) -> Json:
        return self._form.model_message(f"{text}\n\n{_NO_ANSWER}".lstrip(), self._model.endpoint.model)

    async def _ask(self) -> Reply:
        shown: list[str] = []

        def show(piece: str) -> None:
            shown.append(piece)
            self._listener.text(piece)

        while True:
            view = await self._view(self.session.aprepare(self._request()))
            self._listener.sending(view)
            try:
                reply = await self._model.ask(view.request, show)
            except asyncio.CancelledError:
                if shown:  # The user has read this text, and may refer to it.
                    self.messages.append(self._unfinished("".join(shown)))
                    self.unanswered = False
                raise
            except ModelError as error:
                if error.said is None or not self.session.observe_error(error.said):
                    raise
            else:
                self._listener.answered(view, reply)
                self.session.observe(reply.response)
                self.tokens = (usage_of(reply.response).prompt or view.tokens) + estimate(reply.text)
                return reply

    async def _view(self, preparing: Coroutine[Any, Any, View]) -> View:
        """Awaits a view. It polls, since no event tells of a wait for a summary that was already running."""
        self._told_of_wait = False
        task = asyncio.create_task(preparing)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=_NOTICEABLE_WAIT)
                if not task.done() and self.summarizing:
                    self._tell_of_wait()
        finally:
            task.cancel()  # This ends only the wait. The summary goes on, and a later round uses it.
        view = task.result()
        self.tokens = view.tokens
        return view

    async def _use_tools(self, reply: Reply) -> None:
        outputs = [_NO_RESULT] * len(reply.calls)
        try:
            for index, call in enumerate(reply.calls):
                self._listener.calling(call)
                outputs[index] = await run_call(call, self._tools, self.session)
        finally:
            self.messages += [*reply.messages, *self._form.results(reply.calls, outputs)]
            self.tokens += sum(map(estimate, outputs))

    def _event(self, event: Event) -> None:
        self.tokens, self.budget = event.tokens_after, event.budget or self.budget
        if event.kind == "degraded":
            self._cleared_outputs = True
        elif event.kind == "compressed":
            self._last_summary_failed = False
        elif event.kind == "failed" and event.reason not in TOO_LARGE:
            self._last_summary_failed = True
        if event.kind == "started" and event.reason != "soft":
            self._tell_of_wait()
        else:
            self._listener.event(event)

    def _tell_of_wait(self) -> None:
        if not self._told_of_wait:
            self._told_of_wait = True
            self._listener.waiting()
