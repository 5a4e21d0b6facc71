"""`Session`: one conversation's folds, job and breaker."""

from __future__ import annotations

import inspect
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self

from backfold import formats
from backfold.core import recall
from backfold.core.conversation import Conversation
from backfold.core.events import Event, View
from backfold.core.ladder import Ladder
from backfold.core.policy import Policy
from backfold.core.turn import Failure, Job, Turn, Written
from backfold.errors import BackfoldError, SettingError
from backfold.formats.models import window_of
from backfold.formats.rejections import rejection
from backfold.session.runner import Runner
from backfold.summarizers.digest import Digest
from backfold.summarizers.job import Writer
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import Summarizer

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

log = logging.getLogger("backfold")

_GRACE = 0.25  # seconds
_A_DAY = 86_400

Waits = Generator[tuple[Runner, float], bool, View]


class Session:
    """Keeps one conversation inside its window. It is safe to share between threads and tasks.

    Args:
        window: The model's context size in tokens. None looks each request's model up.
        summarizer: "FORMAT:MODEL", a `ModelSummarizer`, or a sync or async function from a
            `SummaryRequest` to a string. None is the digest, which needs no model.
        format: "openai", "responses", "anthropic" or "gemini". None detects it.
        id: Names the session in log records.
        counter: A function from text to tokens, in place of the built-in estimate.
        on_event: Called with each event, on the thread or task that is preparing a request.
    """

    def __init__(
        self,
        *,
        window: int | None = None,
        summarizer: str | Summarizer | None = None,
        format: str | None = None,
        policy: Policy | None = None,
        id: str | None = None,
        counter: Callable[[str], int] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        if isinstance(summarizer, str):
            summarizer = None if summarizer == "digest" else ModelSummarizer(summarizer)
        check_window(window)
        check_arguments(policy, summarizer=summarizer, counter=counter, on_event=on_event)
        self.id = id or os.urandom(6).hex()
        self._policy = policy or Policy()
        form = None if format is None else formats.named(format)
        self._conversation = Conversation(self._policy, window, window_of, form, counter)
        self._ladder = Ladder(self._conversation)
        self._writer = Writer(Digest(self._conversation.count), self._policy, self._conversation.count)
        self._use(summarizer)
        self._slots: threading.Semaphore | None = None  # shared with other sessions, to limit their jobs
        self._on_event = on_event
        self._lock = threading.RLock()  # never held while waiting, or while calling `on_event`
        self._runner: Runner | None = None
        self._closed = False

    def prepare(self, request: Any) -> View:
        """The view to send for a request body or a list of messages, which is left unchanged."""
        return drive(self._turn(Turn(request), None))

    async def aprepare(self, request: Any) -> View:
        return await adrive(self._turn(Turn(request), _running_loop()))

    def compress(self, request: Any, focus: str | None = None) -> View:
        """Fold now, whatever the size and the breaker say. `focus` tells the summarizer what matters."""
        return drive(self._turn(Turn(request, manual=True, focus=focus), None))

    async def acompress(self, request: Any, focus: str | None = None) -> View:
        return await adrive(self._turn(Turn(request, manual=True, focus=focus), _running_loop()))

    def observe(self, response: Any) -> None:
        """Anchor the count on the response to the last view, or on its usage."""
        tokens = formats.prompt_tokens(response)
        with self._lock:
            self._ladder.active_at = self._now()
            self._ladder.feedback.usage(tokens)

    def observe_error(self, error: Any) -> bool:
        """Whether preparing and sending again may help. If so, the next `prepare` adjusts."""
        refused = rejection(error)
        with self._lock:
            return refused is not None and self._ladder.feedback.rejected(refused)

    def pin(self, text: str) -> None:
        """Keep a text, verbatim, in the memory text of every fold."""
        if not isinstance(text, str) or not text.strip():
            raise SettingError("a pin must be a string with some text in it")
        with self._lock:
            self._conversation.pin(text)

    def recall(self, query: str) -> str:
        """Search the originals of earlier messages and tool outputs, or read one by its reference."""
        if not isinstance(query, str):
            raise SettingError(f"a query must be a string, found {type(query).__name__}")
        with self._lock:
            originals, tokens = self._conversation.archive.originals(), self._conversation.recall_tokens
        return recall.recall(originals, query, tokens, self._conversation.count)

    def recall_tool(self, format: str) -> dict[str, Any]:
        """The definition of the `recall` tool, for a request's list of tools."""
        query = {"type": "string", "description": recall.QUERY_DESCRIPTION}
        schema = {"type": "object", "properties": {"query": query}, "required": ["query"]}
        return formats.named(format).tool(recall.TOOL_NAME, recall.TOOL_DESCRIPTION, schema)

    def recall_result(self, call: Any) -> dict[str, Any]:
        """Answer a model's call of `recall` with its format's tool result: a message, item, block or part."""
        form = formats.of_call(call)
        try:
            text = self.recall(json.loads(form.read_call(call).text)["query"])
        except (ValueError, LookupError, TypeError):  # the model's mistake, so the model is told
            text = 'The arguments must be like {"query": "some words"}.'
        return form.tool_result(call, text)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the background summary, which the next `prepare` uses. False if it is still running."""
        runner = self._runner
        return runner is None or runner.wait(timeout)

    async def await_(self, timeout: float | None = None) -> bool:
        """The twin of `wait`; `await` is a keyword."""
        runner = self._runner
        return runner is None or await runner.await_(timeout)

    def cancel(self) -> None:
        """Stop the running summary. It can no longer land."""
        with self._lock:
            self._ladder.cancel()
            self._follow_job(None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.cancel()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _use(self, summarizer: Summarizer | None) -> None:
        self._writer.summarizer = Digest(self._conversation.count) if summarizer is None else summarizer
        self._ladder.summarizer = _name(summarizer)

    def _compress_to_the_end(self, request: Any, focus: str | None) -> View:
        """For a command with no next turn: each call has its timeout, but a job of many may take longer."""
        return drive(self._turn(Turn(request, manual=True, focus=focus), None, _A_DAY))

    def _turn(self, turn: Turn, loop: AbstractEventLoop | None, patience: float | None = None) -> Waits:
        """One turn, for both drivers: it yields what to wait for, and is told whether that finished."""
        deadline = None
        while not isinstance(step := self._step(turn, loop), View):
            deadline = deadline or time.monotonic() + (patience or self._policy.timeout)
            finished = yield step, max(0.0, deadline - time.monotonic())
            # A call that began with this wait times out a moment after it; the breaker should hear first.
            turn.expired = not (finished or (yield step, step.grace(_GRACE)))
        return step

    def _step(self, turn: Turn, loop: AbstractEventLoop | None) -> View | Runner:
        told = len(turn.events)
        try:
            with self._lock:
                if self._closed:
                    raise BackfoldError("the session is closed")
                try:
                    step = self._ladder.step(turn, self._now())
                finally:
                    self._follow_job(loop)
                if isinstance(step, View):
                    return step
                assert self._runner is not None
                return self._runner
        finally:
            for event in turn.events[told:]:
                self._report(event)

    def _follow_job(self, loop: AbstractEventLoop | None) -> None:
        job = self._ladder.job
        if self._runner and self._runner.job is not job:
            if self._runner.job.owner is self._ladder:
                self._runner.cancel()
            self._runner = None
        if job and not self._runner:
            self._runner = Runner(job, self._writer, loop, self._finish, self._slots)
        if self._runner:
            self._runner.start()

    def _finish(self, job: Job, outcome: Written | Failure) -> None:
        with self._lock:
            self._ladder.finish(job, outcome, self._now())

    def _report(self, event: Event) -> None:
        level = {"failed": logging.WARNING, "started": logging.DEBUG}.get(event.kind, logging.INFO)
        if log.isEnabledFor(level):
            extra = {"session": self.id, "event": event}
            log.log(level, "%s [%s: %s]", event.message(), event.kind, event.reason, extra=extra)
        try:
            if self._on_event:
                self._on_event(event)
        except Exception:
            log.exception("on_event raised; the turn goes on")

    def _now(self) -> float:
        return time.time()  # unlike a monotonic clock, it goes on while a laptop sleeps and caches expire


def check_window(window: object) -> None:
    if window is not None and (type(window) is not int or window < 1):
        raise SettingError(f"window must be a whole number of tokens above 0, found {window!r}")


def check_arguments(policy: object, **functions: object) -> None:
    if policy is not None and not isinstance(policy, Policy):
        raise SettingError(f"policy must be a Policy, found {type(policy).__name__}")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise SettingError(f"{name} must be a function, found {type(function).__name__}")
        if name != "summarizer" and inspect.iscoroutinefunction(function):
            raise SettingError(f"{name} must be a plain function; it may start a task of its own")


def drive(waits: Waits) -> View:
    try:
        runner, seconds = next(waits)
        while True:
            runner, seconds = waits.send(runner.wait(seconds))
    except StopIteration as finished:
        view: View = finished.value
        return view


async def adrive(waits: Waits) -> View:
    try:
        runner, seconds = next(waits)
        while True:
            runner, seconds = waits.send(await runner.await_(seconds))
    except StopIteration as finished:
        view: View = finished.value
        return view


def _running_loop() -> AbstractEventLoop:
    import asyncio  # slow to import, and sync callers never need it

    return asyncio.get_running_loop()


def _name(summarizer: Summarizer | None) -> str:
    if summarizer is None:
        return "digest"
    if isinstance(summarizer, ModelSummarizer):
        return summarizer.name
    return getattr(summarizer, "__name__", type(summarizer).__name__)
