"""A model's window, for the fronts that have no provider to ask."""

from __future__ import annotations

import logging
from collections.abc import Callable

from backfold.phrases import Notice
from backfold.providers.families import nearest
from backfold.providers.models import Window, window_of
from backfold.providers.ollama import LEAST_DEFAULT
from backfold.text import one_line

log = logging.getLogger("backfold")


def window_for(
    model: str,
    given: int | None = None,
    tell: Callable[[Notice], None] = log.warning,
    *,
    served: Window | None = None,
) -> Window | None:
    """As given, listed, or assumed from the model's family. Callers cache it, so that is said once.

    `served` is the request's own `Envelope.window`, which replaces the model's.
    """
    window = within(served, given) if served else window_of(model, given) or nearest(model)
    if window and window.assumed_from:
        tell(assumption(model, window))
    return window


def within(served: Window, given: int | None) -> Window:
    """A given window replaces an assumed one, but cannot exceed the one that a request sets."""
    return Window(given, given) if given and (served.assumed_from or given < served.size) else served


def assumption(model: str, window: Window) -> Notice:
    if window == LEAST_DEFAULT:
        return Notice("notice.no_num_ctx", model=one_line(model, 100), tokens=f"{window.size:,}")
    return Notice(
        "notice.assumed", model=one_line(model, 100), tokens=f"{window.size:,}", like=window.assumed_from
    )
