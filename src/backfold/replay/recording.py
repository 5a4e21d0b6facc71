"""A recorded conversation as a series of requests, and what each request needs from the past.

A coding agent's log also has times and token counts. They are matched to the requests, and our own counts are
fitted to them, so that a replay is billed as the provider billed the real one.
"""

from __future__ import annotations

import dataclasses
import operator
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

from msgspec.structs import replace

from backfold import providers
from backfold.clients.logs import LoggedReply, mark
from backfold.core.learned import Calibration, plausible
from backfold.core.policy import Policy
from backfold.core.rewrite import Layout, Rewrite
from backfold.errors import InvalidRequestError
from backfold.providers.base import Provider
from backfold.providers.models import Window, window_for
from backfold.providers.prices import CACHE_LEAST, lifetime_of
from backfold.replay.files import Compaction
from backfold.replay.readers import (
    Pairing,
    TasksAndAnswers,
    edited_lines,
    flat,
    flat_text_of,
    names_used,
    text_of,
    typed_in,
)
from backfold.transcript.counting import estimate
from backfold.transcript.request import Request
from backfold.transcript.transcript import Entry, Transcript

_OLDER = 10  # messages
_FAR = 10**8  # units; more than any request has
_SHRUNK = 0.75  # A prompt under this share of the one before has lost some of its history.
_LEAST_GROWTH = 5_000  # units, summed over the requests; less says nothing of the tokenizer


@dataclass(frozen=True, slots=True)
class Logged:
    """What the log says of one request."""

    at: float | None = None  # seconds since 1970
    gap: float | None = None  # seconds since the request before
    model: str = ""
    prompt: int = 0
    cached: int = 0
    output: int = 0
    hit_rate: float | None = None  # the share of the prompt before that was read from the cache
    shrunk: bool = False  # The client had taken history out.
    compacted: bool = False  # It had done so with a summary.
    by_hand: bool = False  # The user had asked for that.


@dataclass(frozen=True, slots=True)
class Moment:
    """One request of the recording, and the model's reply to it."""

    length: int  # messages
    units: int  # of the whole request, by our own count
    valid: bool
    reply_tokens: int
    older_names: tuple[str, ...]  # in the reply's calls, and last seen over ten messages before
    open_tasks: tuple[str, ...]
    answers: tuple[str, ...]  # the user's to question tools, so far
    edits: tuple[tuple[str, ...], ...]  # the old lines of each edit in the reply, if all were shown before
    outputs: tuple[str, ...]  # of tools, which the model has not read yet
    logged: Logged


class Recording:
    def __init__(
        self,
        request: Any,
        window: int | None,
        form: Provider | None = None,
        replies: Sequence[LoggedReply] = (),
        client_window: Callable[[str], Window | None] = lambda model: None,
        client_texts: frozenset[str] = frozenset(),
    ) -> None:
        """`replies` are a log's own records. `client_window` gives its client's limits for a model."""
        if providers.held_by_server(request, form):
            raise InvalidRequestError(
                "the server holds this request's history, so there is nothing to replay"
            )
        # Every strategy counts and spells the same texts.
        self._count, self.flat_text_of = cache(estimate), partial(flat_text_of, flat=cache(flat))
        self._read = read = self.blank(form).read(request)
        self.form, self.entries = read.transcript.form, read.transcript.entries
        self.model, self.window = read.envelope.model, window
        self.client_window = self.model_window = own = client_window(self.model)
        if window or not own:
            found = window_for(self.model, window, tell=lambda notice: None, served=read.envelope.window)
            if found and own:  # As in the proxy, the client's limit counts in a window that is given too.
                found = dataclasses.replace(found, compacts_at=own.compacts_at)
            self.model_window = found
        self.user_messages = typed_in(self.entries, client_texts)
        self.moments = list(_moments(read, replies, self.flat_text_of))
        self.has_usage = any(moment.logged.prompt for moment in self.moments)
        self.density, self.unseen = _fitted(self.moments, self.form.density(self.model))
        self.cache_marker = {"type": "ephemeral"}
        if any(reply.hour_cache for reply in replies):
            self.cache_marker["ttl"] = "1h"
        self.lifetime = lifetime_of(read.body or {}, self.model, self.cache_marker)
        layout = self.layout(self.completed(read))
        self.thresholds, self.scale, self.frozen = layout.thresholds, layout.scale, layout.frozen

    def blank(self, form: Provider | None) -> Request:
        """An empty request, from which to read others with this recording's cache of counts."""
        blank = Request.blank(form)
        return replace(blank, transcript=Transcript(blank.transcript.form, self._count))

    def request(self, moment: Moment, after: Compaction | None = None) -> Any:
        """The whole history, or what the client sent after one of its own compactions."""
        if after is None:
            return _prefix(self._read, moment.length)
        return _with(self._read, [*after.messages, *self._read.messages[after.length : moment.length]])

    def messages_of(self, request: Any) -> list[Any]:
        return providers.unpack(request, self.form)[1]

    def is_whole(self, moment: Moment, request: Any) -> bool:
        """Whether a view holds the recording's own messages, all of them."""
        messages = self.messages_of(request)
        return len(messages) == moment.length and all(map(operator.is_, messages, self._read.messages))

    def completed(self, request: Request) -> Request:
        """The request with room taken for the tools and system text that were billed but not logged."""
        system, tools = request.preamble.tokens
        return replace(request, preamble=replace(request.preamble, tokens=(system, tools + self.unseen)))

    def layout(self, request: Request) -> Layout:
        point = (_FAR, round(_FAR * self.density)) if self.has_usage else None
        return Layout.of(request, Policy(), self.model_window, Calibration(point, point))


def _moments(
    read: Request, replies: Sequence[LoggedReply], flattened: Callable[[Entry], str]
) -> Iterator[Moment]:
    transcript, entries = read.transcript, read.transcript.entries
    # A request was made before each of the model's turns, and after a last message that has no reply.
    lengths = [start for start in transcript.starts if start]
    if entries and entries[-1].message.role != "model":
        lengths.append(len(entries))
    turns = []
    for start in lengths:
        others = (at for at in range(start, len(entries)) if entries[at].message.role != "model")
        turns.append(entries[start : next(others, None)])
    texts, flat_texts = _Past(entries, text_of), _Past(entries, flattened)
    pairing, standing = Pairing(transcript.form), TasksAndAnswers()
    units, before = sum(read.preamble.tokens), 0
    for length, turn, logged in zip(lengths, turns, _matched(turns, replies), strict=True):
        new = [entry.message for entry in entries[before:length]]
        for message in new:
            pairing.add(message)
            standing.add(message)
        units, before = units + transcript.tokens(before, length), length
        if transcript.compactions:  # The server's own summary stands for what is before it.
            units = Layout.of(read.read(_prefix(read, length)), Policy(), Window(_FAR, _FAR)).size(Rewrite())
        calls = [part for entry in turn for part in entry.message.parts if part.kind == "call"]
        older_names = [name for name in names_used(calls) if 0 <= texts.last(name, length) < length - _OLDER]
        edits = [lines for call in calls for lines in edited_lines(call)]
        yield Moment(
            length=length,
            units=units,
            valid=pairing.is_valid,
            reply_tokens=transcript.tokens(length, length + len(turn)),
            older_names=tuple(older_names),
            open_tasks=standing.open_tasks,
            answers=standing.answers,
            edits=tuple(lines for lines in edits if all(flat_texts.last(one, length) >= 0 for one in lines)),
            outputs=tuple(part.text for message in new for part in message.parts if part.kind == "result"),
            logged=logged,
        )


def _prefix(read: Request, length: int) -> Any:
    return _with(read, read.messages[:length])


def _with(read: Request, messages: Sequence[Any]) -> Any:
    return messages if read.body is None else read.body | {read.transcript.form.list_field: messages}


class _Past:
    """Finds the last message that holds a text."""

    def __init__(self, entries: Sequence[Entry], spelled: Callable[[Entry], str]) -> None:
        self._entries, self._spelled = entries, spelled

    @cached_property
    def _joined(self) -> tuple[str, list[int]]:
        texts = list(map(self._spelled, self._entries))
        return "".join(texts), [0, *accumulate(map(len, texts))]

    def last(self, text: str, before: int) -> int:
        """The index of that message among the first `before`, or -1."""
        whole, starts = self._joined
        return bisect_right(starts, whole.rfind(text, 0, starts[before])) - 1


def _matched(turns: Sequence[Sequence[Entry]], replies: Sequence[LoggedReply]) -> Iterator[Logged]:
    """What the log says of each of the model's turns. Replies that were rewound belong to none."""
    numbers: defaultdict[str, list[int]] = defaultdict(list)  # of the replies that have each mark
    for number, reply in enumerate(replies):
        for one in filter(None, reply.marks):
            numbers[one].append(number)
    start, before = 0, LoggedReply()  # The replies before `start` are used up.
    for turn in turns:
        parts = [part for entry in turn for part in entry.message.parts]
        # Ids are tried first, since a model may repeat a text.
        marks = [p.id for p in parts if p.kind == "call"] + [p.text for p in parts if p.kind == "text"]
        candidates = (numbers.get(mark(one), []) for one in marks)
        unused = next((some for some in candidates if some and some[-1] >= start), None)
        found = unused[bisect_left(unused, start)] if unused else None
        # The last request has no turn, since a log's last reply is left out of the request.
        if not turn and start < len(replies):
            found = start
        if found is None:
            yield Logged()
        else:
            yield _logged(before, replies[start : found + 1])
            start, before = found + 1, replies[found]


def _logged(before: LoggedReply, since: Sequence[LoggedReply]) -> Logged:
    reply, compacted = since[-1], any(one.compacted for one in since)
    shrunk = compacted or 0 < reply.prompt < before.prompt * _SHRUNK
    repeated, hit_rate = min(before.prompt, reply.prompt), None
    if reply.cached is not None and repeated >= CACHE_LEAST and not shrunk:
        hit_rate = min(reply.cached / repeated, 1)
    return Logged(
        at=reply.at,
        gap=None if reply.at is None or before.at is None else max(reply.at - before.at, 0),
        model=reply.model,
        prompt=reply.prompt,
        cached=min(reply.cached or 0, reply.prompt),
        output=reply.output,
        hit_rate=hit_rate,
        shrunk=shrunk,
        compacted=compacted,
        by_hand=any(one.by_hand for one in since),
    )


def _fitted(moments: Sequence[Moment], density: float) -> tuple[float, int]:
    """The model's tokens for each of our units, and the units of the tools and system text that logs omit.

    They are chosen so that the requests add up to what the provider counted. Growth is measured within each
    stretch of requests in which the client took no history out.
    """
    starts = [0, *(at for at, moment in enumerate(moments) if moment.logged.shrunk), len(moments)]
    stretches = [[one for one in moments[start:end] if one.logged.prompt] for start, end in pairwise(starts)]
    grown = sum(one.units - stretch[0].units for stretch in stretches for one in stretch)
    counted = sum(one.logged.prompt - stretch[0].logged.prompt for stretch in stretches for one in stretch)
    if grown >= _LEAST_GROWTH:
        density = plausible(counted / grown)
    opening = stretches[0]
    if not opening and len(stretches) > 1:  # The log opens with a compaction.
        opening = stretches[1][:1]
    unseen = sum(one.logged.prompt / density - one.units for one in opening) / max(len(opening), 1)
    return density, max(round(unseen), 0)
