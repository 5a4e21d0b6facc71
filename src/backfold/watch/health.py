"""How a conversation is doing."""

from __future__ import annotations

from collections.abc import Iterator

from backfold.providers.plain import Json
from backfold.store.reading import Listed
from backfold.watch.reader import Reader


def states_of(listed: Listed, reader: Reader) -> list[Json]:
    """All that hold, the gravest first. With none, all is well."""
    return [
        {"state": state, "level": level, "label": reader.say(f"state_{state}"), "message": message}
        for state, level, message in _states(listed, reader)
    ]


def answer_text(status: int, reader: Reader) -> str:
    return reader.say("status", status=status) if status else reader.say("no_answer")


def _states(listed: Listed, reader: Reader) -> Iterator[tuple[str, str, str]]:
    about, latest, say = listed.about, listed.latest, reader.say
    outcome = reader.event(latest.events[-1]) if latest and latest.events else None
    told = outcome.message(reader.lang) if outcome else ""
    # A process that died while a request waited has left no live lease.
    summarizing = listed.id in reader.summarizing
    if over := bool(latest and latest.tokens > latest.budget):
        sent_anyway = about.last and about.trouble != "refused"
        yield (
            ("over", "bad", say("is_over"))
            if sent_anyway
            else ("refused", "bad", say("is_refused", why=told))
        )
    if about.trouble == "error":
        yield "error", "bad", say("is_error", what=answer_text(about.status, reader), count=about.count)
    if about.waiting_since is not None and summarizing:
        yield "waiting", "warn", say("is_waiting", seconds=f"{max(reader.now - about.waiting_since, 0):,.0f}")
    if listed.breaker_state(reader.now) == "open":
        yield "paused", "bad", say("is_paused", count=listed.breaker.failures)
    elif listed.breaker.failures:
        yield "failing", "bad", say("is_failing", count=listed.breaker.failures)
    if outcome and outcome.kind in ("degraded", "failed", "shortened", "unused") and not over:
        yield "reduced", "warn", told
    if summarizing and about.waiting_since is None:
        yield "summarizing", "fine", say("is_summarizing")
