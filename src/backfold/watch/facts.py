"""Stored records as the plain values that the API returns and the live page draws."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from backfold.core.events import Event
from backfold.providers.plain import Json
from backfold.store.reading import Listed
from backfold.watch.chart import Chart, Point, thinned
from backfold.watch.health import answer_text, states_of
from backfold.watch.journal import Answered, Outcome, StoredTurn, Summarized
from backfold.watch.paging import Paging
from backfold.watch.reader import Reader, iso
from backfold.watch.savings import savings_of, was_taken
from backfold.watch.view_parts import Outline


@dataclass(frozen=True, slots=True)
class Story:
    """What has happened in one conversation."""

    turns: Sequence[StoredTurn]  # the oldest first
    answers: Mapping[int, Answered]  # by the turn's tag
    summaries: Sequence[Summarized]

    @classmethod
    def of(cls, turns: Sequence[StoredTurn], outcomes: Sequence[Outcome]) -> Story:
        answers = {one.turn: one for one in outcomes if isinstance(one, Answered)}
        summaries = [one for one in outcomes if isinstance(one, Summarized)]
        return cls(sorted(turns, key=lambda turn: turn.at), answers, summaries)

    def error(self, turn: StoredTurn) -> int | None:
        return answer.error if (answer := self.answers.get(turn.tag)) else None

    def told(self) -> Iterator[tuple[float, Event]]:
        """The events, with the provider's errors, and a summary's failure that no request has met yet."""
        for turn in self.turns:
            yield from ((turn.at, event) for event in turn.events)
            if (status := self.error(turn)) is not None:
                yield turn.at, Event(kind="provider_error", reason=str(status))
        tokens, since = (self.turns[-1].tokens, self.turns[-1].at) if self.turns else (0, 0)
        for one in self.summaries[-1:]:
            if one.reason not in (None, "cancelled") and one.at > since:
                failure = Event(kind="failed", reason=one.reason, detail=one.detail)
                yield one.at, replace(failure, tokens_before=tokens, tokens_after=tokens)


def row(listed: Listed, reader: Reader) -> Json:
    names = ("format", "model", "messages", "tokens", "budget", "soft", "hard", "shadow")
    about, breaker, states = listed.about, listed.breaker_state(reader.now), states_of(listed, reader)
    until = breaker == "open" and listed.breaker.open_until - reader.now < 1e9
    return {
        "id": listed.id,
        "title": reader.text(about.title),
        "client": about.client or None,
        "project": reader.text(about.project),
        "tenant": listed.tenant or None,
        "created": iso(listed.created),
        "updated": iso(listed.updated),
        **{name: getattr(listed.latest, name, None) for name in names},
        "requests": listed.requests,
        "tokens_sent": listed.sent,
        "tokens_saved": listed.original - listed.sent,
        "state": states[0]["state"] if states else "ok",
        "states": states,
        "failures": listed.breaker.failures,
        "breaker": breaker,
        "breaker_open": breaker == "open",
        "open_until": iso(listed.breaker.open_until) if until else None,
    }


def conversation(listed: Listed, story: Story, page: int, reader: Reader) -> Json:
    money, last, told = (
        savings_of(story.turns, story.answers, story.summaries),
        listed.latest,
        [*story.told()],
    )
    events, amounts = Paging.of(len(told), page), ("saved", "without", "prompts", "summaries", "answers")
    points = thinned(list(_points(story, reader)))
    return {
        "conversation": row(listed, reader),
        "waited": round(sum(turn.waited for turn in story.turns), 3),
        "failed_requests": len(story.turns) - money.billed,
        "summaries_tried": bool(story.summaries) or any(event.kind == "started" for _, event in told),
        "dollars": {name: round(getattr(money, name), 6) for name in amounts}
        | {name: getattr(money, name) for name in ("estimated", "listed_prices", "billed", "reported")},
        "chart": last and Chart(points, last.budget, last.soft, last.hard, reader.lang),
        "events": events.holding(
            [
                {"number": number, "time": iso(at), **_event(event, reader)}
                for number, (at, event) in events.part([*enumerate(told, 1)][::-1])
            ]
        ),
    }


def folds(
    story: Story, shown: Sequence[tuple[int, bytes]], outlines: Mapping[bytes, Outline], reader: Reader
) -> list[Json]:
    landed, rows = _landings(story), []
    for number, key in shown:
        turn, outline = landed.get(key), outlines[key]
        event = next((e for e in reversed(turn.events) if e.kind == "compressed"), None) if turn else None
        rows.append(
            {"number": number, "key": key.hex(), "time": turn and iso(turn.at)}
            | {"first": outline.first, "cut": outline.cut, "topic": reader.text(outline.topic)}
            | {name: getattr(event, name, None) for name in ("tokens_before", "tokens_after", "summarizer")}
        )
    return rows


def _landings(story: Story) -> dict[bytes | None, StoredTurn]:
    """The first turn that was sent under each fold."""
    return {turn.fold: turn for turn in reversed(story.turns)}


def _points(story: Story, reader: Reader) -> Iterator[Point]:
    landed = _landings(story)
    for turn in story.turns:
        if not turn.side:
            link = turn.fold.hex() if reader.with_text and turn.fold and landed[turn.fold] is turn else ""
            events, status = tuple(map(reader.event, turn.events)), story.error(turn)
            error = "" if status is None else answer_text(status, reader)
            taken = was_taken(turn, story.answers.get(turn.tag))
            yield Point(turn.at, turn.tokens, turn.original, turn.waited, events, link, taken, error)


def _event(event: Event, reader: Reader) -> Json:
    event = reader.event(event)
    ours = event.kind != "provider_error"
    message = event.message(reader.lang) if ours else answer_text(int(event.reason or 0), reader)
    return {"label": reader.label(event.kind), "message": message} | vars(event)
