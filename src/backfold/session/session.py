"""`Session`: the public face of one conversation."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from backfold import providers
from backfold.core import fold_tool
from backfold.core.events import Event, View
from backfold.core.feedback import Sent
from backfold.core.policy import Policy
from backfold.errors import SettingError
from backfold.providers import FormatName, usage_of
from backfold.providers.rejections import rejection_of_view, status_of
from backfold.recall import answering
from backfold.session.config import Config, Runtime
from backfold.session.driver import Driver
from backfold.store.scope import Scope
from backfold.summarizers.model import beside, is_own_model
from backfold.summarizers.request import Summarizer
from backfold.waiting import Waits, adrive, drive, running_loop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

R = TypeVar("R")


class Closable:
    """It can be closed, or used in a `with` block, by sync and async callers."""

    def _close(self) -> Waits[None]:
        raise NotImplementedError

    def close(self) -> None:
        """Stop the running summaries, finish writing to the store, and refuse further requests."""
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


class Session(Closable):
    """Keeps one conversation inside its window. It is safe to share between threads and tasks.

    Args:
        window: The model's context size in tokens. None looks each request's model up, or its family.
        summarizer: "FORMAT:MODEL", a `ModelSummarizer`, or a sync or async function from a
            `SummaryRequest` to a string. None is the digest, which needs no model.
        format: "openai", "responses", "anthropic", "gemini", "converse" or "ollama". None detects it.
        id: Names the conversation, in the store and in log records.
        store: "sqlite:///relative.db", "sqlite:////absolute.db" or "postgresql://…", where a later session
            with the same id finds the folds, pins and originals. None keeps them in memory.
        counter: A function from text to tokens, in place of the built-in estimate.
        on_event: Called with each event, on the thread or task that is preparing a request.
        redact: A function from text to text. Summarizers, the memory text, the store and recall get only
            what it returns.
    """

    _sent: Sent | None = None  # the view that `observe` is about; None is the conversation's latest

    def __init__(
        self,
        *,
        window: int | None = None,
        summarizer: str | Summarizer | None = None,
        format: FormatName | None = None,
        policy: Policy | None = None,
        id: str | None = None,
        store: str | None = None,
        counter: Callable[[str], int] | None = None,
        on_event: Callable[[Event], object] | None = None,
        redact: Callable[[str], str] | None = None,
    ) -> None:
        self._config = Config.of(
            window=window,
            summarizer=summarizer,
            format=format,
            policy=policy,
            store=store,
            counter=counter,
            on_event=on_event,
            redact=redact,
        )
        self._summarizer = self._config.make_summarizer()
        self.id = id or os.urandom(8).hex()
        is_storable = isinstance(self.id, str) and self.id.isprintable() and len(self.id) <= 500
        if self._config.store is not None and not is_storable:
            raise SettingError("with a store, an id must be a printable string of at most 500 characters")
        runtime = Runtime.open(self._config, shared=False)
        self._store_client = runtime.store_client
        self._driver = Driver(self.id, runtime, Scope(id=self.id), named=bool(id))
        self._driver.room = window  # until a request shows how much the frozen zone takes

    def prepare(self, request: R) -> View[R]:
        """The view to send for a request body or a list of messages, which is left unchanged."""
        return drive(self._turn(request, None))

    async def aprepare(self, request: R) -> View[R]:
        return await adrive(self._turn(request, running_loop()))

    def compress(self, request: R, focus: str | None = None) -> View[R]:
        """Fold now, whatever the size and the breaker say. `focus` tells the summarizer what matters."""
        return drive(self._turn(request, None, manual=True, focus=focus))

    async def acompress(self, request: R, focus: str | None = None) -> View[R]:
        return await adrive(self._turn(request, running_loop(), manual=True, focus=focus))

    def observe(self, response: Any) -> None:
        """Anchor the count on the response to the last view, or on its usage."""
        self._driver.answered(usage_of(response), self._sent)

    def observe_error(self, error: Any) -> bool:
        """Whether preparing and sending again may help. If so, the next `prepare` adjusts."""
        refused = rejection_of_view(error)
        self._driver.ended(self._sent, error=status_of(error))
        return refused is not None and self._driver.rejected(refused, self._sent)

    def pin(self, text: str, *, key: str | None = None) -> None:
        """Keep a text, verbatim, in the memory text of every fold. It replaces the pin that has its `key`."""
        if not isinstance(text, str) or not text.strip():
            raise SettingError("a pin must be a string with some text in it")
        self._driver.pin(text, None if key is None else _key(key))

    def unpin(self, key: str) -> None:
        """Remove the pin that has this key, if there is one."""
        self._driver.pin("", _key(key))

    def memory(self) -> str:
        """The memory text that stands for the earlier conversation. It is empty before a fold."""
        return drive(self._driver.memory())

    async def amemory(self) -> str:
        return await adrive(self._driver.memory())

    def recall(self, query: str) -> str:
        """Search the originals of earlier messages and tool outputs, or read one by its reference."""
        return drive(self._recall(query))

    async def arecall(self, query: str) -> str:
        return await adrive(self._recall(query))

    def recall_tool(self, format: FormatName) -> dict[str, Any]:
        """The definition of the `recall` tool, for a request's list of tools."""
        return answering.tool(providers.named(format))

    def recall_result(self, call: Any) -> dict[str, Any]:
        """Answer a model's call of `recall` with its format's tool result: a message, item, block or part."""
        return drive(self._recall_result(call))

    async def arecall_result(self, call: Any) -> dict[str, Any]:
        return await adrive(self._recall_result(call))

    def fold_tool(self, format: FormatName) -> dict[str, Any]:
        """The definition of the `fold_context` tool, with which the model asks for a fold."""
        return fold_tool.tool(providers.named(format))

    def fold_result(self, call: Any) -> dict[str, Any]:
        """Answer a call of `fold_context`. The fold starts when `prepare` sees the call in the transcript."""
        return providers.of_call(call).tool_result(call, fold_tool.RESULT)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the background summary, which the next `prepare` uses. False if it is still running."""
        return drive(self._driver.wait(timeout))

    async def await_(self, timeout: float | None = None) -> bool:
        """The twin of `wait`; `await` is a keyword."""
        return await adrive(self._driver.wait(timeout))

    def cancel(self) -> None:
        """Stop the running summary. It can no longer land."""
        self._driver.cancel()

    def _turn(self, request: Any, loop: AbstractEventLoop | None, **how: Any) -> Waits[View[Any]]:
        return (yield from self._take_turn(request, loop, **how))[0]

    def _take_turn(
        self, request: Any, loop: AbstractEventLoop | None, *, manual: bool = False, focus: str | None = None
    ) -> Waits[tuple[View[Any], Sent | None]]:
        config, driver = self._config, self._driver
        if providers.held_by_server(request, config.form):
            event = driver.pass_through("server_held")
            return View(request=providers.copied(*providers.unpack(request)), tokens=0, events=[event]), None
        turn = yield from driver.read(request, config.form, on_loop=loop is not None)
        envelope, form = turn.request.envelope, turn.request.transcript.form
        turn.policy, turn.manual, turn.focus, turn.loop = config.policy, manual, focus, loop
        turn.window = config.window_for(envelope.model, config.window, served=envelope.window)
        if self._summarizer:
            turn.summarizer = beside(self._summarizer, form, turn.request.body)
            turn.own_model = is_own_model(self._summarizer, form, envelope.model)
        return (yield from driver.take(turn))

    def _recall_result(self, call: Any) -> Waits[dict[str, Any]]:
        form = providers.of_call(call)
        try:
            text = yield from self._recall(json.loads(form.read_call(call).text)["query"])
        except (ValueError, LookupError, TypeError):  # the model's mistake, so the model is told
            text = answering.BAD_ARGUMENTS
        return form.tool_result(call, text)

    def _recall(self, query: str) -> Waits[str]:
        if not isinstance(query, str):
            raise SettingError(f"a query must be a string, found {type(query).__name__}")
        return self._driver.recall(query, self._sent)

    def _close(self) -> Waits[None]:
        self._driver.close()
        if self._store_client:
            yield from self._store_client.close()


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise SettingError(f"a pin's key must be a string, found {type(key).__name__}")
    return key
