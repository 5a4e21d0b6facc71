"""What a request would have been without backfold, and how to tell the user of the difference.

A client that compacts by itself would never have sent its whole history, so `Alone` follows what it would
have kept. Any other sends it all, until the model refuses it. Nobody could have paid for a request that is
refused, so such a request is not compared.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from backfold.core.turn import Turn
from backfold.core.zones import budget_of
from backfold.phrases import phrase
from backfold.providers.models import Window
from backfold.text import one_line

if TYPE_CHECKING:
    from backfold.store.store import Totals

Amount = TypeVar("Amount", int, float)
Listing = Callable[[str], Window | None]  # gives a model's listed window

CLIENT_SUMMARY = 3_000  # tokens that a client's own summary is taken to have
# The share by which the estimate of a client alone may be off. It may compact a round sooner or later.
_DOUBT = 0.05


class Alone(Struct, frozen=True, array_like=True):
    """One request of a client that has no backfold."""

    whole: int = 0  # the size of its history, had it never compacted
    prompt: int = 0  # what it sends
    compacted: int = 0  # the prompt that it had summarized just before, if it did

    def then(self, whole: int, frozen: int, limit: int) -> Alone:
        """The next request. At `limit`, unless that is 0, a summary replaces all but what is new."""
        least, added = frozen + CLIENT_SUMMARY, whole - self.whole
        if limit <= least or whole < limit:
            return Alone(whole, whole)
        if not self.prompt or self.prompt + added < least:
            # It was resumed or rewound, so its earlier compactions were not seen, and cost nothing here.
            return Alone(whole, least + (whole - least) % (limit - least))
        if self.prompt + added >= limit and self.prompt > least and added > 0:
            return Alone(whole, least + added, self.prompt)
        return Alone(whole, self.prompt + added)


class Baseline(Struct, frozen=True, array_like=True):
    """One request without backfold, in tokens."""

    prompt: int
    compacted: int = 0
    compacts_at: int = 0  # the client's limit, if it has one
    fits: bool = True  # the model's window


class Course(Struct, frozen=True, array_like=True):
    """What the next request's baseline needs of the last one."""

    alone: Alone = Alone()
    came: int = 0  # units of the request
    went: int = 0  # units of its view
    tokens: int = 0  # of its view
    steady: bool = False  # that view only grew


def baseline_of(turn: Turn, original: int, before: Course, listed: Listing) -> tuple[Baseline, Course]:
    """`original` is the tokens of the request itself.

    Usage tells the size of views only, and a whole history that is counted by them would jump at each fold.
    So the history is followed by what each request adds.
    """
    scale, inherited = turn.layout.scale, turn.layout.frozen.inherited
    tokens, came, steady = scale.tokens(turn.size), scale.units(original), turn.rewrite is turn.arrived
    # A caller may have stored the last view in place of its history.
    had = before.went if inherited and came < before.came else before.came
    is_exact = steady and before.steady and came >= had
    added = tokens - before.tokens if is_exact else original - scale.tokens(had)
    whole, limit = max(before.alone.whole + added, tokens), turn.window.compacts_at if turn.window else 0
    # This is what the client really does, whatever its limit.
    if (original == tokens and not inherited) or not turn.saves:
        alone, fits = Alone(tokens, tokens), True
    else:
        alone = before.alone.then(whole, scale.tokens(turn.layout.frozen.tokens), limit)
        fits = alone.prompt <= turn.limits.budget_tokens or alone.prompt <= _models_own_budget(turn, listed)
    return Baseline(alone.prompt, alone.compacted, limit, fits), Course(
        alone, came, turn.size, tokens, steady
    )


def _models_own_budget(turn: Turn, window_of: Listing) -> int:
    """A user may give backfold a smaller window than the model has. It is 0 if that one is not known."""
    envelope = turn.request.envelope
    if envelope.window or not (listed := window_of(envelope.model)):
        return 0
    return budget_of(turn.request, listed, turn.state.learned.calibration(envelope.model), turn.layout.scale)


def name_of(client: str | None, lang: str) -> str:
    """What the figures are compared with. `client` is None unless it compacts by itself."""
    if client is None:
        return phrase("saving.whole", lang)
    return (
        phrase("saving.alone", lang, client=one_line(client, 40))
        if client
        else phrase("saving.unnamed", lang)
    )


def claimed(saved: Amount, baseline: Amount, client: str | None) -> Amount:
    """A saving within the error of the estimate is none. A loss is always told."""
    return 0 if client is not None and 0 < saved <= _DOUBT * baseline else saved


def verdict(totals: Totals, client: str | None, lang: str) -> str:
    """The tokens that were saved or lost, as every display words it."""
    saved = claimed(totals.saved, totals.baseline, client)
    outcome = "fewer" if saved > 0 else "more" if saved else "same"
    text = phrase(f"saving.{outcome}", lang, tokens=short(abs(saved)), against=name_of(client, lang))
    return phrase("saving.unfit", lang, verdict=text, count=f"{totals.unfit:,}") if totals.unfit else text


def short(tokens: int) -> str:
    if tokens >= 999_500:
        return f"{tokens / 1e6:.1f}M"
    return f"{tokens / 1e3:.0f}k" if tokens >= 1_000 else str(tokens)
