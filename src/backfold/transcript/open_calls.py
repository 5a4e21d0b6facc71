"""Calls that stay open while the model goes on, and what they demand of a fold.

A cut may fall between such a call and its results. The fold then carries the call's round. That round may
hold traces of other such calls, which would mislead the model or be rejected, so it is trimmed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from msgspec import Struct

Place = tuple[int, int]  # a message, and a position among its parts

_ENDED = "[This call has ended since. The summary above covers its result]"
EMPTIED = "[The summary above covers the result that stood here]"  # since no message may be empty


class OpenCall(Struct, frozen=True):
    """A call that is open, or once was."""

    at: int  # its message
    since: int  # the message which says that it stays open
    results: tuple[Place, ...] = ()
    ended: bool = False  # by its last result

    def before(self, length: int) -> OpenCall:
        """As it stood after this many messages."""
        results = tuple(place for place in self.results if place[0] < length)
        return self if results == self.results else OpenCall(self.at, self.since, results)

    def is_answered_from(self, index: int) -> bool:
        return bool(self.results) and self.results[-1][0] >= index


def needed(calls: Iterable[OpenCall], start: int, cut: int) -> set[int]:
    """The messages from `start` up to `cut` whose calls have a result after them."""
    return {call.at for call in calls if start <= call.at < cut and call.is_answered_from(cut)}


def trims(calls: Iterable[OpenCall], start: int, cut: int, carried: Collection[int]) -> dict[Place, str]:
    """New texts for carried results. An empty one leaves the result out; any other ends its call."""
    found: dict[Place, str] = {}
    for call in calls if carried else ():
        shown = [place for place in call.results if place[0] in carried]
        if call.at >= start and call.at not in carried:
            found |= dict.fromkeys(shown, "")
        elif shown and call.ended and shown[-1] != call.results[-1] and not call.is_answered_from(cut):
            found[shown[-1]] = _ENDED
    return found
