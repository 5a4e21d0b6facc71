"""`Session`: one conversation's folds, job and breaker."""

from __future__ import annotations

import inspect
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from backfold import formats
from backfold.core import recall
from backfold.core.conversation import Conversation
from backfold.core.events import CompressionError, Event, View
from backfold.core.ladder import Ladder
from backfold.core.policy import Policy
from backfold.core.turn import Failure, Turn, Written
from backfold.errors import BackfoldError, SettingError
from backfold.formats.models import window_of
from backfold.formats.rejections import rejection
from backfold.session.runner import Runner
from backfold.session.waiting import Waits, adrive, drive, running_loop
from backfold.summarizers.digest import Digest
from backfold.summarizers.job import Writer
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import Summarizer

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from backfold.session.keeper import Keeper
    from backfold.session.link import Call, Link

log = logging.getLogger("backfold")

IN_MEMORY = (None, "memory", "memory://")  # a session is its own store then
_GRACE = 0.25  # seconds
_A_DAY = 86_400


class Session:
    """Keeps one conversation inside its window. It is safe to share between threads and tasks.

    Args:
        window: The model's context size in tokens. None looks each request's model up.
        summarizer: "FORMAT:MODEL", a `ModelSummarizer`, or a sync or async function from a
            `SummaryRequest` to a string. None is the digest, which needs no model.
        format: "openai", "responses", "anthropic" or "gemini". None detects it.
        id: Names the conversation, in the store and in log records.
        store: "sqlite:///relative.db", "sqlite:////absolute.db" or "postgresql://…", where a later session
            with the same id finds the folds, pins and originals. None keeps them in memory.
        counter: A function from text to tokens, in place of the built-in estimate.
        on_event: Called with each event, on the thread or task that is preparing a request.
    """

    _saves_behind = False  # whether a turn with no event leaves it to the caller to wait for the store

    def __init__(
        self,
        *,
        window: int | None = None,
        summarizer: str | Summarizer | None = None,
        format: str | None = None,
        policy: Policy | None = None,
        id: str | None = None,
        store: str | None = None,
        counter: Callable[[str], int] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        if isinstance(summarizer, str):
            summarizer = None if summarizer == "digest" else ModelSummarizer(summarizer)
        check_window(window)
        check_arguments(policy, summarizer=summarizer, counter=counter, on_event=on_event)
        self.id = id or os.urandom(8).hex()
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
        self._keeper: Keeper | None = None
        self._own_link: Link | None = None
        if store not in IN_MEMORY:
            self._open(store)

    def prepare(self, request: Any) -> View:
        """The view to send for a request body or a list of messages, which is left unchanged."""
        return drive(self._turn(Turn(request), None))

    async def aprepare(self, request: Any) -> View:
        return await adrive(self._turn(Turn(request), running_loop()))

    def compress(self, request: Any, focus: str | None = None) -> View:
        """Fold now, whatever the size and the breaker say. `focus` tells the summarizer what matters."""
        return drive(self._turn(Turn(request, manual=True, focus=focus), None))

    async def acompress(self, request: Any, focus: str | None = None) -> View:
        return await adrive(self._turn(Turn(request, manual=True, focus=focus), running_loop()))

    def observe(self, response: Any) -> None:
        """Anchor the count on the response to the last view, or on its usage."""
        tokens = formats.prompt_tokens(response)
        with self._lock:
            self._ladder.active_at = self._now()
            self._ladder.feedback.usage(tokens)
            self._amend()

    def observe_error(self, error: Any) -> bool:
        """Whether preparing and sending again may help. If so, the next `prepare` adjusts."""
        refused = rejection(error)
        with self._lock:
            helps = refused is not None and self._ladder.feedback.rejected(refused)
            self._amend()
            return helps

    def pin(self, text: str) -> None:
        """Keep a text, verbatim, in the memory text of every fold."""
        if not isinstance(text, str) or not text.strip():
            raise SettingError("a pin must be a string with some text in it")
        with self._lock:
            self._conversation.pin(text)
            if self._keeper:
                self._keeper.pin()

    def recall(self, query: str) -> str:
        """Search the originals of earlier messages and tool outputs, or read one by its reference."""
        return drive(self._recall(query))

    async def arecall(self, query: str) -> str:
        return await adrive(self._recall(query))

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
            if self._runner and self._runner.lease:
                self._runner.lease.withdraw()
            self._stop_job()

    def close(self) -> None:
        """Stop the running summary, and finish writing to the store."""
        drive(self._close())

    async def aclose(self) -> None:
        await adrive(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _open(self, url: object) -> None:
        from backfold.session.keeper import Keeper
        from backfold.session.link import Link
        from backfold.session.shelf import Scope

        if not (isinstance(self.id, str) and self.id.isprintable() and len(self.id) <= 500):
            raise SettingError("with a store, an id must be a printable string of at most 500 characters")
        self._own_link = Link(url)
        self._keeper = Keeper(self._own_link, self.id, Scope(), self._ladder, self._lock, self._now)

    def _close(self) -> Waits[None]:
        with self._lock:
            self._closed = True
            self._stop_job()
        if self._own_link:
            yield from self._own_link.close()

    def _recall(self, query: str) -> Waits[str]:
        if not isinstance(query, str):
            raise SettingError(f"a query must be a string, found {type(query).__name__}")
        if self._keeper:
            yield from self._keeper.load(None)
        with self._lock:
            originals, tokens = self._conversation.archive.originals(), self._conversation.recall_tokens
        return recall.recall(originals, query, tokens, self._conversation.count)

    def _amend(self) -> None:
        if self._keeper:
            self._keeper.amend()

    def _stop_job(self) -> None:
        self._ladder.cancel()
        self._follow_job(None)

    def _use(self, summarizer: Summarizer | None) -> None:
        self._writer.summarizer = Digest(self._conversation.count) if summarizer is None else summarizer
        self._ladder.summarizer = _name(summarizer)

    def _compress_to_the_end(self, request: Any, focus: str | None) -> View:
        """For a command with no next turn: each call has its timeout, but a job of many may take longer."""
        return drive(self._turn(Turn(request, manual=True, focus=focus), None, _A_DAY))

    def _turn(self, turn: Turn, loop: AbstractEventLoop | None, patience: float | None = None) -> Waits[View]:
        if self._keeper and not self._closed:
            yield from self._keeper.load(turn)
            self.id = self._keeper.shelf.id
        began = None
        while True:
            step, saving = self._step(turn, loop)
            if self._keeper and saving and (turn.events or not self._saves_behind):
                yield from self._keeper.link.outcome(saving)  # first, so that a restart sends the same
            if isinstance(step, CompressionError):
                raise step
            if isinstance(step, View):
                return step
            began = began or time.monotonic()
            finished = yield step, max(0.0, began + (patience or self._policy.timeout) - time.monotonic())
            # A call that began with this wait times out a moment after it; the breaker should hear first.
            turn.expired = not (finished or (yield step, step.grace(_GRACE)))
            turn.waited = time.monotonic() - began

    def _step(
        self, turn: Turn, loop: AbstractEventLoop | None
    ) -> tuple[View | Runner | CompressionError, Call[None] | None]:
        told = len(turn.events)
        try:
            with self._lock:
                if self._closed:
                    raise BackfoldError("the session is closed")
                step: View | Runner | CompressionError | None
                try:
                    found = self._ladder.step(turn, self._now())
                    step = found if isinstance(found, View) else None
                except CompressionError as error:
                    step = error
                finally:
                    self._follow_job(loop)
                keeper, scene = self._keeper, turn.scene
                saving = keeper.save(turn, scene, ended=step is not None) if keeper and scene else None
                step = step or self._runner
                assert step is not None
                return step, saving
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
            lease = self._keeper.lease(job) if self._keeper else None
            self._runner = Runner(job, self._writer, loop, self._finish, self._slots, lease)
        if self._runner:
            self._runner.start()

    def _finish(self, runner: Runner, outcome: Written | Failure) -> None:
        with self._lock:
            self._ladder.finish(runner.job, outcome, self._now())
            self._amend()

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


def _name(summarizer: Summarizer | None) -> str:
    if summarizer is None:
        return "digest"
    if isinstance(summarizer, ModelSummarizer):
        return summarizer.name
    return getattr(summarizer, "__name__", type(summarizer).__name__)
