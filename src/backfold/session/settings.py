"""The settings that `Session`, `Sessions` and the other fronts share, and their checks."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from functools import lru_cache, partial

from backfold import providers
from backfold.core.events import Event
from backfold.core.policy import Policy
from backfold.errors import SettingError
from backfold.providers.base import Provider
from backfold.providers.models import window_for
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import Summarizer
from backfold.transcript.redaction import Redact
from backfold.transcript.request import Request

IN_MEMORY = (None, "memory")  # with these, the driver keeps everything itself
_LONGEST_NAME = 500


class Setup:
    def __init__(
        self,
        window: int | None,
        summarizer: str | Summarizer | None,
        format: str | None,
        policy: Policy | None,
        counter: Callable[[str], int] | None,
        on_event: Callable[[Event], object] | None,
        redact: Redact | None,
    ) -> None:
        self.summarizer = summarizer_from(summarizer)
        check_window(window)
        check_arguments(policy, summarizer=self.summarizer, counter=counter, on_event=on_event, redact=redact)
        self.given_summarizer = summarizer
        self.window, self.counter, self.redact = window, counter, redact
        self.policy = policy or Policy()
        self.form = None if format is None else providers.named(format)
        self.window_of = lru_cache(256)(
            partial(window_for, given=window, tell=logging.getLogger("backfold").warning)
        )

    def blank(self, form: Provider | None = None) -> Request:
        return Request.blank(form or self.form, self.counter, redact=self.redact)


def summarizer_from(given: str | Summarizer | None) -> Summarizer | None:
    """Turns the `summarizer` argument into a summarizer, or into None for the digest."""
    return (None if given == "digest" else ModelSummarizer(given)) if isinstance(given, str) else given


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
