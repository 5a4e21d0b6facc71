"""`Sessions`: the public face of the pool."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from backfold.core.events import Event, View
from backfold.core.feedback import Sent
from backfold.core.policy import Policy
from backfold.errors import BackfoldError, SettingError
from backfold.providers import FormatName
from backfold.session.inputs import Services
from backfold.session.pool import Pool
from backfold.session.session import Session
from backfold.session.settings import IN_MEMORY, Setup, name_from
from backfold.store import retention
from backfold.store.client import StoreClient
from backfold.store.scope import Scope
from backfold.summarizers.request import Summarizer
from backfold.waiting import Clock, Waits, adrive, drive

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from uuid import UUID

    Name = str | int | UUID


class Sessions:
    """The conversations of one process. It is safe to share between threads, tasks and forked workers.

    Args:
        background: False is for serverless functions: nothing outlives a block, and `view.fold_due` tells
            when a worker should call `compress`.

    The other arguments are those of `Session`.
    """

    def __init__(
        self,
        *,
        window: int | None = None,
        summarizer: str | Summarizer | None = None,
        format: FormatName | None = None,
        policy: Policy | None = None,
        store: str | None = None,
        counter: Callable[[str], int] | None = None,
        on_event: Callable[[Event], object] | None = None,
        redact: Callable[[str], str] | None = None,
        background: bool = True,
    ) -> None:
        self._setup = Setup(window, summarizer, format, policy, counter, on_event, redact)
        if not isinstance(background, bool):
            raise SettingError(f"background must be True or False, found {background!r}")
        if self._setup.policy.never_wait and not background:
            raise SettingError("never_wait needs summaries in the background")
        client = None if store in IN_MEMORY else StoreClient(store, shared=True, brief=not background)
        self._pool = Pool(Services(client, Clock(), on_event, background=background), math.inf)
        self._closed = False

    def get(self, id: Name, *, owner: Name | None = None) -> Session:
        """The conversation with this id and owner, for a `with` block. Leaving that cancels no summary."""
        if self._closed:
            raise BackfoldError("these sessions are closed")
        scope = Scope.named(name_from("" if id is None else id, "an id"), name_from(owner, "an owner"))
        return _Borrowed(self._setup, self._pool, scope)

    def drain(self, timeout: float | None = None) -> bool:
        """Wait until the running summaries are finished and stored. False if some are still running."""
        return drive(self._pool.drain(timeout))

    async def adrain(self, timeout: float | None = None) -> bool:
        return await adrive(self._pool.drain(timeout))

    def delete(self, id: Name | None = None, owner: Name | None = None) -> int:
        """Delete one conversation, or with no id all of an owner's. Returns how many there were."""
        return drive(self._delete(id, owner))

    async def adelete(self, id: Name | None = None, owner: Name | None = None) -> int:
        return await adrive(self._delete(id, owner))

    def prune(self, *, keep_days: float | None = None, keep_mb: float | None = None) -> int:
        """Delete the conversations unused for `keep_days`, and the oldest beyond `keep_mb`."""
        return drive(self._pool.prune(retention.Retention(keep_days, keep_mb)))

    async def aprune(self, *, keep_days: float | None = None, keep_mb: float | None = None) -> int:
        return await adrive(self._pool.prune(retention.Retention(keep_days, keep_mb)))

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

    def _delete(self, id: Name | None, owner: Name | None) -> Waits[int]:
        if id is None and owner is None:
            raise SettingError("say what to delete: an id, an owner, or both")
        return self._pool.delete(name_from(id, "an id"), name_from(owner, "an owner"))

    def _close(self) -> Waits[None]:
        self._closed = True
        return self._pool.close()


class _Borrowed(Session):
    """One request's hold on a conversation, which other requests may use at the same time."""

    def __init__(self, setup: Setup, pool: Pool, scope: Scope) -> None:
        self.id, self._setup, self._pool = scope.name, setup, pool
        self._driver = pool.named.driver(scope, setup.blank())
        self._driver.room = self._driver.room or setup.window
        self._sent: Sent | None = None

    def pin(self, text: str, *, key: str | None = None) -> None:
        super().pin(text, key=key)
        self._pool.named.keep(self._driver)

    def _turn(self, request: Any, loop: AbstractEventLoop | None, **how: Any) -> Waits[View[Any]]:
        self._sent = None
        try:
            view, self._sent = yield from self._take_turn(request, loop, **how)
        finally:
            self._pool.named.keep(self._driver, self._driver.size())
        return view

    def _close(self) -> Waits[None]:
        return self._driver.rest()


def shared(sessions: object, **own: object) -> tuple[Setup, Pool]:
    """What a front takes from the `Sessions` that it is given. `own` are its arguments that those replace."""
    if not isinstance(sessions, Sessions):
        raise SettingError(f"sessions must be a Sessions, found {type(sessions).__name__}")
    if given := [name for name, value in own.items() if value is not None]:
        raise SettingError(f"with sessions, give {' and '.join(given)} to the Sessions")
    return sessions._setup, sessions._pool  # noqa: SLF001 (a method would be a public promise)
