"""What a front is told (`Config`), and what it opens from that for all its conversations (`Runtime`).

A *front* is anything that users call: `Session`, `Sessions`, the relay or a framework's adapter.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from backfold import providers
from backfold.core.events import Event
from backfold.core.policy import Policy
from backfold.errors import SettingError
from backfold.providers.base import Provider
from backfold.providers.endpoint import split_name
from backfold.providers.models import Window, window_for
from backfold.session.jobs import JobQueue, JobThread
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import Summarizer
from backfold.text import Count
from backfold.transcript.redaction import Redact
from backfold.transcript.request import Request
from backfold.transcript.transcript import Whose
from backfold.waiting import Clock

if TYPE_CHECKING:
    from backfold.store.client import StoreClient
    from backfold.store.store import Totals

_LONGEST_NAME = 500


@dataclass(frozen=True)
class Config:
    """A front's settings, which are checked as it is made. `Session` documents most of them."""

    window: int | None = None
    summarizer: str | Summarizer | None = None  # None is the front's default
    format: str | None = None
    policy: Policy = field(default_factory=Policy)
    store: str | None = None
    counter: Count | None = None
    on_event: Callable[[Event], object] | None = None
    redact: Redact | None = None
    background: bool = True  # if not, a job runs only while a turn waits for it
    # Only the proxy has these.
    summarizer_url: str | None = None
    compacts_at: int | None = None  # where the client compacts by itself; None goes by its own rule

    @classmethod
    def of(cls, **arguments: Any) -> Config:
        """From the arguments of a public class or function, where None stands for the default."""
        if arguments.get("store") == "memory":  # a driver keeps all that it needs in memory anyway
            del arguments["store"]
        return cls(**{name: value for name, value in arguments.items() if value is not None})

    def __post_init__(self) -> None:
        if self.window is not None and (type(self.window) is not int or self.window < 1):
            raise SettingError(f"window must be a whole number of tokens above 0, found {self.window!r}")
        if not isinstance(self.policy, Policy):
            raise SettingError(f"policy must be a Policy, found {type(self.policy).__name__}")
        if self.format is not None:
            providers.named(self.format)
        for name in ("counter", "on_event", "redact"):
            check_function(name, getattr(self, name))
        self._check_summarizer()

    def _check_summarizer(self) -> None:
        given = self.summarizer
        if not isinstance(given, str):
            if given is not None and not callable(given):
                raise SettingError(f"summarizer must be a function, found {type(given).__name__}")
            if self.summarizer_url:
                raise SettingError("a summarizer's URL needs a summarizer, as FORMAT:MODEL")
        elif given != "digest":
            split_name(given)  # its key is not looked for yet, since the relay may use the caller's
            if self.summarizer_url:
                ModelSummarizer(given, base_url=self.summarizer_url)

    @property
    def form(self) -> Provider | None:
        return providers.named(self.format) if self.format else None

    @cached_property
    def window_for(self) -> Callable[..., Window | None]:
        """Looks a model's window up. It remembers the answer, so that an assumed one is logged only once."""
        return lru_cache(256)(partial(window_for, tell=logging.getLogger("backfold").warning))

    def make_summarizer(self) -> Summarizer | None:
        """For a front that has no credentials of the caller's to use. None is the digest."""
        if not isinstance(self.summarizer, str):
            return self.summarizer
        return None if self.summarizer == "digest" else ModelSummarizer(self.summarizer)

    def blank(self, form: Provider | None = None, whose: Whose = "conversation") -> Request:
        """An empty request, with which a conversation's first one is read."""
        return Request.blank(form or self.form, self.counter, whose=whose, redact=self.redact)


@dataclass(frozen=True)
class Runtime:
    """What the conversations of one front share."""

    config: Config
    store_client: StoreClient | None = None
    clock: Clock = field(default_factory=lambda: Clock())
    queue: JobQueue | None = None  # None lets any number of jobs run at once
    job_thread: Callable[..., JobThread] = JobThread  # a replay has one that needs no thread
    # It is given each summary's seconds, and whether the summary was written.
    on_summary: Callable[[float, bool], None] | None = None
    # With a store, it is given each change to a conversation's totals, and the client if that compacts.
    on_totals: Callable[[Totals, str | None], None] | None = None
    saves_behind: bool = False  # a turn with no event does not wait for its save; the front does so later

    @classmethod
    def open(cls, config: Config, *, shared: bool = True, **parts: Any) -> Runtime:
        """With its store, if it has one. A store that many conversations share gets more connections."""
        if config.store is None:
            return cls(config, **parts)
        from backfold.store.client import StoreClient  # a session with no store never loads it

        return cls(config, StoreClient(config.store, shared=shared, brief=not config.background), **parts)


def check_function(name: str, function: object) -> None:
    """For an optional callback, which is called with nothing to await it."""
    if function is not None and not callable(function):
        raise SettingError(f"{name} must be a function, found {type(function).__name__}")
    if inspect.iscoroutinefunction(function):
        raise SettingError(f"{name} must be a plain function; it may start a task of its own")


def name_from(given: object, what: str) -> str:
    """An id or an owner as text, which is empty for None. An empty one is refused: it may be a lost login."""
    if given is None:
        return ""
    if not isinstance(given, str):
        from uuid import UUID

        if type(given) is not int and not isinstance(given, UUID):
            raise SettingError(
                f"{what} must be a string, a whole number or a UUID, found {type(given).__name__}"
            )
    if not ((name := str(given)).strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
        raise SettingError(f"{what} must have from 1 to {_LONGEST_NAME} printable characters")
    return name
