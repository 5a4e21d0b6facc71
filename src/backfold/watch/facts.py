"""Stored records as the plain values that the API returns and the page's templates draw.

`row` describes a conversation in a list. `conversation`, `fold_row` and `view_parts` make up its own page,
and `message_start` shows a message that a fold replaced. A `Viewer` decides the language, and whether text
is shown.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from backfold.core.events import Event
from backfold.core.rewrite import Fold
from backfold.memory import index, record, working
from backfold.memory.text import Memory, pin_lines, said_lines
from backfold.phrases import catalogue, phrase
from backfold.providers.message import Part
from backfold.providers.plain import Json
from backfold.store import records
from backfold.text import headline, one_line
from backfold.transcript.counting import estimate
from backfold.watch import baseline
from backfold.watch.drawing import Chart, Point, thinned
from backfold.watch.journal import Answered, Outcome, StoredTurn, Summarized
from backfold.watch.reading import Listed, StoredFold
from backfold.watch.savings import savings_of, was_taken

T = TypeVar("T")

ROWS_PER_PAGE = 50
CHARACTERS_PER_PAGE = 20_000  # of one text
_TOPIC = 90  # characters, for the work and again for the request
_DONE = re.compile(r"(?m)^[\s#*-]*(?:Done|Changed|Concluded|修改|结论)\b[\s:：*-]*(\S.*)")
_NOT_A_HEADING = re.compile(r"\w.*[^:：\s]\s*$")
_FOREVER = 1e9  # seconds


@dataclass(frozen=True, slots=True)
class Viewer:
    """Who is looking, and when."""

    lang: str
    now: float
    with_text: bool
    summarizing: Collection[str] = ()  # the conversations for which a summary is being written now

    def say(self, name: str, /, **facts: object) -> str:
        return phrase(f"page.{name}", self.lang, **facts)

    def text(self, text: str) -> str | None:
        return text if text and self.with_text else None

    def event(self, event: Event) -> Event:
        """A summarizer's error may quote the conversation, so it is hidden when the text is."""
        return replace(event, detail=None) if event.detail and not self.with_text else event

    def provider_error(self, status: int) -> str:
        return self.say("status", status=status) if status else self.say("no_answer")


class Paging:
    """One page of a long list. A page past the end stands for the last one."""

    def __init__(self, total: int, page: int, size: int = ROWS_PER_PAGE) -> None:
        self.total, self.pages = total, max(math.ceil(total / size), 1)
        self.page = min(page, self.pages)
        self.start, self.end = (self.page - 1) * size, min(self.page * size, total)

    def part(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[self.start : self.end]

    def newest_first(self, rows: Sequence[T]) -> list[tuple[int, T]]:
        """This page of the reversed list. Each row has its number, where the oldest is 1."""
        return [(self.total - at, rows[-1 - at]) for at in range(self.start, self.end)]

    def holding(self, rows: list[Json]) -> Json:
        return {"total": self.total, "page": self.page, "pages": self.pages, "rows": rows}


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def row(listed: Listed, viewer: Viewer) -> Json:
    about, breaker, totals = listed.about, listed.breaker, listed.totals
    of_latest = ("format", "model", "messages", "tokens", "budget", "soft", "hard", "shadow")
    states = [
        {"state": state, "level": level, "label": viewer.say(f"state_{state}"), "message": message}
        for state, level, message in _states(listed, viewer)
    ]
    if is_open := breaker.is_open(viewer.now):
        breaker_state = "open"
    else:  # After its cool-down the breaker is half open, until a summary succeeds.
        breaker_state = "half_open" if breaker.open_until else "closed"
    reopens = is_open and breaker.open_until - viewer.now < _FOREVER
    return {
        "id": listed.id,
        "title": viewer.text(about.title),
        "asked": viewer.text(about.asked),
        "client": about.client or None,
        "project": viewer.text(about.project),
        "tenant": listed.tenant or None,
        "created": iso(listed.created),
        "updated": iso(listed.updated),
        **{name: getattr(listed.latest, name, None) for name in of_latest},
        "requests": totals.requests,
        "tokens_sent": totals.sent,
        "summary_tokens": totals.summaries,
        "tokens_saved": baseline.claimed(totals.saved, totals.baseline, _compacting(listed)),
        "requests_unfit": totals.unfit,
        **_comparison(listed, viewer.lang),
        "state": states[0]["state"] if states else "ok",
        "states": states,
        "failures": breaker.failures,
        "breaker": breaker_state,
        "breaker_open": is_open,
        "open_until": iso(breaker.open_until) if reopens else None,
    }


def _comparison(listed: Listed, lang: str) -> Json:
    """What the savings are measured against: as a key, by name, and in a sentence with the result."""
    if not (listed.latest and listed.latest.baseline):
        return {"baseline": None, "against": None, "saving": phrase("saving.unknown", lang)}
    client = _compacting(listed)
    return {
        "baseline": "whole_history" if client is None else "client_alone",
        "against": baseline.name_of(client, lang),
        "saving": baseline.verdict(listed.totals, client, lang),
    }


def _compacting(listed: Listed) -> str | None:
    """The client, if it compacts by itself."""
    known = listed.latest.baseline if listed.latest else None
    return listed.about.client if known and known.compacts_at else None


def _failure(listed: Listed, viewer: Viewer) -> str:
    """Why the last summary failed, as a sentence to append."""
    if not listed.about.failure:
        return ""
    reason, detail = listed.about.failure
    cause = catalogue(viewer.lang).get(f"cause.{reason}", reason)
    if detail and viewer.with_text:
        cause = f"{cause} ({one_line(detail)})"
    return f" {viewer.say('last_failure', cause=cause)}"


def _states(listed: Listed, viewer: Viewer) -> Iterator[tuple[str, str, str]]:
    """The name, level and message of each state that holds, the gravest first. With none, all is well."""
    about, latest, breaker, say = listed.about, listed.latest, listed.breaker, viewer.say
    event = viewer.event(latest.events[-1]) if latest and latest.events else None
    message = event.message(viewer.lang) if event else ""
    over_budget = latest and latest.tokens > latest.budget
    if over_budget and about.last and about.trouble != "refused":
        yield "over", "bad", say("is_over")
    elif over_budget:
        yield "refused", "bad", say("is_refused", why=message)
    if about.trouble == "error":
        yield "error", "bad", say("is_error", what=viewer.provider_error(about.status), count=about.count)
    # A process that dies leaves `waiting_since` set, so a request waits only while a summary is running.
    summarizing = listed.id in viewer.summarizing
    if summarizing and about.waiting_since is not None:
        yield "waiting", "warn", say("is_waiting", seconds=f"{max(viewer.now - about.waiting_since, 0):,.0f}")
    if breaker.is_open(viewer.now):
        yield "paused", "bad", say("is_paused", count=breaker.failures) + _failure(listed, viewer)
    elif breaker.failures:
        yield "failing", "bad", say("is_failing", count=breaker.failures) + _failure(listed, viewer)
    if event and event.kind in ("degraded", "failed", "shortened", "unused") and not over_budget:
        yield "reduced", "warn", message
    if summarizing and about.waiting_since is None:
        yield "summarizing", "fine", say("is_summarizing")


class Story:
    """What has happened in one conversation."""

    def __init__(self, turns: Collection[StoredTurn], outcomes: Collection[Outcome]) -> None:
        self.turns = sorted(turns, key=lambda turn: turn.at)
        self.answers = {one.turn: one for one in outcomes if isinstance(one, Answered)}  # by the turn's tag
        self.summaries = [one for one in outcomes if isinstance(one, Summarized)]
        self.first_under = {turn.fold: turn for turn in reversed(self.turns)}  # by the fold's key

    @property
    def failed_requests(self) -> int:
        return sum(not was_taken(turn, self.answers.get(turn.tag)) for turn in self.turns)

    def events(self) -> Iterator[tuple[float, Event]]:
        """The turns' events, the provider's errors, and a summary's failure that no turn has reported yet."""
        for turn in self.turns:
            yield from ((turn.at, event) for event in turn.events)
            if (answer := self.answers.get(turn.tag)) and answer.error is not None:
                yield turn.at, Event(kind="provider_error", reason=str(answer.error))
        tokens, since = (self.turns[-1].tokens, self.turns[-1].at) if self.turns else (0, 0)
        last = self.summaries[-1] if self.summaries else None
        if last and last.reason not in (None, "cancelled") and last.at > since:
            failure = Event(kind="failed", reason=last.reason, detail=last.detail)
            yield last.at, replace(failure, tokens_before=tokens, tokens_after=tokens)


def conversation(listed: Listed, story: Story, page: int, viewer: Viewer) -> Json:
    """The figures, the chart and one page of the events."""
    money, events = savings_of(story.turns, story.answers, story.summaries), list(story.events())
    dollars = {"saved": round(baseline.claimed(money.saved, money.without, _compacting(listed)), 6) or 0.0}
    dollars |= {
        name: round(getattr(money, name), 6) for name in ("without", "prompts", "summaries", "answers")
    }
    counts = ("estimated", "listed_prices", "billed", "reported", "compactions")
    dollars |= {name: getattr(money, name) for name in counts}
    points = thinned([_point(turn, story, viewer) for turn in story.turns if not turn.side])
    latest, paging = listed.latest, Paging(len(events), page)
    rows = [event_row(number, at, event, viewer) for number, (at, event) in paging.newest_first(events)]
    return {
        "conversation": row(listed, viewer),
        "waited": round(sum(turn.waited for turn in story.turns), 3),
        "failed_requests": story.failed_requests,
        "summaries_tried": bool(story.summaries) or any(event.kind == "started" for _, event in events),
        "dollars": dollars,
        "chart": Chart(points, latest.budget, latest.soft, latest.hard, viewer.lang) if latest else None,
        "events": paging.holding(rows),
    }


def _point(turn: StoredTurn, story: Story, viewer: Viewer) -> Point:
    answer, fold, error = story.answers.get(turn.tag), "", ""
    if viewer.with_text and turn.fold and story.first_under[turn.fold] is turn:
        fold = turn.fold.hex()
    if answer and answer.error is not None:
        error = viewer.provider_error(answer.error)
    events, taken = tuple(map(viewer.event, turn.events)), was_taken(turn, answer)
    alone = turn.baseline.prompt if turn.baseline else turn.original
    return Point(turn.at, turn.tokens, alone, turn.waited, events, fold, taken, error)


def chart_points(chart: Chart) -> list[Json]:
    """What the API gives in place of a chart."""
    return [
        {"time": iso(p.at), "tokens": p.tokens, "original": p.original, "waited": p.waited, "sent": p.sent}
        for p in chart.points
    ]


def event_row(number: int, at: float, event: Event, viewer: Viewer) -> Json:
    event = viewer.event(event)
    if event.kind == "provider_error":
        message = viewer.provider_error(int(event.reason or 0))
    else:
        message = event.message(viewer.lang)
    # A later release may have stored a kind of event that has no label here.
    label = catalogue(viewer.lang).get(f"page.event_{event.kind}", event.kind)
    return {"number": number, "time": iso(at), "label": label, "message": message} | vars(event)


class Outline(NamedTuple):
    """What the list of folds shows of one. It is small enough to keep between refreshes."""

    first: int
    cut: int
    topic: str


def outline_of(fold: StoredFold) -> Outline:
    """The topic is what the newest summary or else the record says was done, and the latest request."""
    summary = fold.parts.summaries[-1] if fold.parts.summaries else ""
    if found := _DONE.search(summary):
        done = found[1]
    elif summary:
        done = next(filter(_NOT_A_HEADING.search, (one[:400] for one in summary.split("\n"))), "").lstrip(
            "#*- "
        )
    else:
        step = max(reversed(record.read(fold.parts.record)), key=lambda one: one.weight, default=None)
        done = f"{step.kind.verb} {step.head or step.body}" if step else ""
    asked = next((said.shown for said in fold.parts.words if said.latest), "")
    topic = " · ".join(headline(text, _TOPIC) for text in (done, asked) if text.strip())
    return Outline(fold.first, fold.cut, topic)


def fold_row(number: int, key: bytes, outline: Outline, story: Story, viewer: Viewer) -> Json:
    turn = story.first_under.get(key)
    event = next((one for one in reversed(turn.events) if one.kind == "compressed"), None) if turn else None
    return {
        "number": number,
        "key": key.hex(),
        "time": iso(turn.at) if turn else None,
        "first": outline.first,
        "cut": outline.cut,
        "topic": viewer.text(outline.topic),
        **{name: getattr(event, name, None) for name in ("tokens_before", "tokens_after", "summarizer")},
    }


def view_parts(turn: StoredTurn | None, fold: Fold | None, viewer: Viewer) -> list[Json]:
    """The tokens of the latest view by part. Each section of the memory text gets its estimated share."""
    if turn is None or not turn.tag:  # Version 1 of the store kept no sizes.
        return []

    def part(zone: str, name: str, tokens: int, text: str = "") -> Json:
        label = viewer.say(f"part_{name}")
        return {"zone": zone, "part": name, "label": label, "tokens": tokens, "text": viewer.text(text)}

    memory = []
    if fold:
        sections = [(name, text, estimate(text)) for name, text in _sections(fold.memory) if text]
        whole = max(estimate(fold.texts[0]), sum(size for _, _, size in sections), 1)
        memory = [part("memory", name, turn.memory * size // whole, text) for name, text, size in sections]
    memory.append(part("memory", "frame", turn.memory - sum(one["tokens"] for one in memory)))
    return [
        part("frozen", "frozen", turn.frozen),
        *(one for one in memory if one["tokens"]),
        part("active", "active", max(turn.tokens - turn.frozen - turn.memory, 0)),
    ]


def _sections(memory: Memory) -> Iterator[tuple[str, str]]:
    yield "summaries", "\n\n".join(memory.summaries)
    yield "pins", "\n".join(map(pin_lines, memory.pins))
    yield "names", index.written(memory.names) if memory.names else ""
    yield "record", "\n".join(text for _, text in memory.record)
    yield from working.by_section(memory.working)
    yield "words", "\n".join(said_lines(said, outdated=memory.current == "below") for said in memory.words)


def message_start(data: bytes, is_whole: bool) -> Json:
    """The start of each part of a stored message. One that is cut off shows only the start of its JSON."""
    if is_whole:
        message = records.entries_of([records.load_message(data)])[0].message
        role, parts = message.role, message.parts
    else:
        start = data.partition(b'"message":')[2][:CHARACTERS_PER_PAGE]  # No parser takes half a record.
        role, parts = None, [Part("other", start.decode("utf-8", "ignore"))]
    return {"role": role, "parts": list(map(_part_start, parts)), "too_large": not is_whole}


def _part_start(part: Part) -> Json:
    return {
        "kind": part.kind,
        "name": part.name,
        "text": part.text[:CHARACTERS_PER_PAGE],
        "left_out": max(len(part.text) - CHARACTERS_PER_PAGE, 0),
        "media": [media.mime for media in part.media],
    }
