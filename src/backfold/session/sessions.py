"""`Sessions`: the public face of the pool."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict

from backfold.core.events import Event, View
from backfold.core.policy import Policy
from backfold.errors import BackfoldError, SettingError
from backfold.providers import FormatName
from backfold.session.config import Config, Runtime, name_from
from backfold.session.pool import Pool
from backfold.session.session import Closable, Session
from backfold.store import retention
from backfold.store.scope import Scope
from backfold.summarizers.request import Summarizer
from backfold.waiting import Waits, adrive, drive

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from uuid import UUID

    Name = str | int | UUID


class Sessions(Closable):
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
        if not isinstance(background, bool):
            raise SettingError(f"background must be True or False, found {background!r}")
        config = Config.of(
            window=window,
            summarizer=summarizer,
            format=format,
            policy=policy,
            store=store,
            counter=counter,
            on_event=on_event,
            redact=redact,
            background=background,
        )
        if config.policy.never_wait and not background:
            raise SettingError("never_wait needs summaries in the background")
        self._summarizer = config.make_summarizer()
        self._pool = Pool(Runtime.open(config))
        self._closed = False

    def get(self, id: Name, *, owner: Name | None = None) -> Session:
        """The conversation with this id and owner, for a `with` block. Leaving that cancels no summary."""
        if self._closed:
            raise BackfoldError("these sessions are closed")
        scope = Scope.named(name_from("" if id is None else id, "an id"), name_from(owner, "an owner"))
        return _Borrowed(self._pool, scope, self._summarizer)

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

    def _delete(self, id: Name | None, owner: Name | None) -> Waits[int]:
        if id is None and owner is None:
            raise SettingError("say what to delete: an id, an owner, or both")
        return self._pool.delete(name_from(id, "an id"), name_from(owner, "an owner"))

    def _close(self) -> Waits[None]:
        self._closed = True
        return self._pool.close()


class _Borrowed(Session):
    """One request's hold on a conversation, which other requests may use at the same time."""

    def __init__(self, pool: Pool, scope: Scope, summarizer: Summarizer | None) -> None:
        self.id, self._pool = scope.name, pool
        self._config, self._summarizer = pool.runtime.config, summarizer
        self._driver = pool.named.driver(scope)
        self._driver.room = self._driver.room or self._config.window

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


class FrontSettings(TypedDict, total=False):
    """The keyword arguments that every adapter takes, beside its `summarizer`. `Session` explains them."""

    window: int | None
    policy: Policy | None
    store: str | None
    counter: Callable[[str], int] | None
    on_event: Callable[[Event], object] | None
    redact: Callable[[str], str] | None
    sessions: Sessions | None  # whose conversations and settings are used


def configured(summarizer: str | Summarizer | None, settings: FrontSettings) -> tuple[Config, Pool | None]:
    """The config of an adapter or an HTTP client, and the pool of the `sessions` that it is given, if any."""
    if unknown := sorted(settings.keys() - FrontSettings.__optional_keys__):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    own: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    if summarizer is not None:
        own["summarizer"] = summarizer
    if (sessions := own.pop("sessions", None)) is None:
        return Config.of(**own), None
    if not isinstance(sessions, Sessions):
        raise SettingError(f"sessions must be a Sessions, found {type(sessions).__name__}")
    if taken := [name for name in ("store", "counter", "on_event", "redact") if name in own]:
        raise SettingError(f"with sessions, give {' and '.join(taken)} to the Sessions")
    pool = sessions._pool  # noqa: SLF001 (a method would be a public promise)
    return replace(pool.runtime.config, **own), pool
