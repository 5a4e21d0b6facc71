"""A recorded conversation as a series of turns, and what each turn needs from the past."""

from __future__ import annotations

import operator
import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

from msgspec.structs import replace

from backfold import providers
from backfold.clients.logs import LoggedReply
from backfold.core.calibration import Calibration
from backfold.core.policy import Policy
from backfold.core.rewrite import Layout, Rewrite
from backfold.errors import InvalidRequestError
from backfold.memory.names import strings
from backfold.providers.base import Format
from backfold.providers.calling.lookup import window_for
from backfold.providers.message import Part
from backfold.providers.models import Window
from backfold.providers.prices import lifetime_of
from backfold.replay import usage
from backfold.replay.answers import answers, asks
from backfold.replay.edits import old_texts
from backfold.replay.pairing import Pairing
from backfold.replay.tasks import TaskList
from backfold.replay.text import flat
from backfold.replay.typed import typed_in
from backfold.replay.usage import Logged
from backfold.transcript.counting import estimate
from backfold.transcript.request import Request
from backfold.transcript.transcript import Entry, Transcript

# Kept apart from the index's own patterns, so that the index does not mark its own work.
_NAME = re.compile(
    r"[\w.~-]*(?:/[\w.@-]+)+\.[A-Za-z]\w{0,5}\b"  # a path to a file
    r"|[\w.~-]*(?:/[\w.@-]+){2,}"  # to a folder
    r"|\b[\w-]{2,}\.(?:py|js|jsx|ts|tsx|go|rs|java|rb|c|h|cpp|cs|md|txt|json|ya?ml|toml|html|css|sh|sql)\b"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"  # ids
    r"|\b(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{6,}\b"
    r"|\b_*[A-Za-z][A-Za-z\d]*(?:_[A-Za-z\d]+)+\b"  # symbols
    r"|\b[A-Za-z][a-z\d]+(?:[A-Z][A-Za-z\d]*)+\b",
    re.ASCII,
)
_OLDER = 10  # messages
_FAR = 10**8  # units; more than any request has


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
        form: Format | None = None,
        replies: Sequence[LoggedReply] = (),
        client_window: Callable[[str], Window | None] = lambda model: None,
        client_texts: frozenset[str] = frozenset(),
    ) -> None:
        """`replies` are a log's own records. `client_window` gives its client's limits for a model."""
        if providers.held_by_server(request, form):
            raise InvalidRequestError(
                "the server holds this request's history, so there is nothing to replay"
            )
        self._count = cache(estimate)  # every run counts the same texts
        read = self._blank(form).read(request)
        transcript = read.transcript
        self.form, self.entries = transcript.form, transcript.entries
        self.model = read.envelope.model
        self.window = window
        self.client_window = None if window else client_window(self.model)
        self.listed = self.client_window or window_for(
            self.model, window, lambda notice: None, served=read.envelope.window
        )
        self._read = read
        self.user_messages = typed_in(self.entries, client_texts)
        self.moments = list(_moments(read, replies))
        self.counted = any(moment.logged.prompt for moment in self.moments)  # by the provider
        self.density, self.unseen = usage.fitted(
            [moment.units for moment in self.moments],
            [moment.logged for moment in self.moments],
            self.form.density(self.model),
        )
        self.marker = {"type": "ephemeral"} | ({"ttl": "1h"} if any(r.hour_cache for r in replies) else {})
        self.lifetime = lifetime_of(read.body or {}, self.model, self.marker)
        layout = self.layout(self.completed(read))
        self.thresholds, self.scale, self.frozen = layout.thresholds, layout.scale, layout.frozen
        self.full_tokens = layout.limits.full_tokens

    def blank(self) -> Request:
        return self._blank(self.form)

    def request(self, moment: Moment) -> Any:
        return _prefix(self._read, moment.length)

    def is_whole(self, moment: Moment, request: Any) -> bool:
        """Whether a view holds the recording's own messages, all of them."""
        messages = request[self.form.list_field] if isinstance(request, dict) else request
        return len(messages) == moment.length and all(map(operator.is_, messages, self._read.messages))

    def completed(self, request: Request) -> Request:
        """With room taken for the tools and the system text that the provider counted and the log lacks."""
        system, tools = request.preamble.tokens
        return replace(request, preamble=replace(request.preamble, tokens=(system, tools + self.unseen)))

    def calibration(self) -> Calibration:
        point = (_FAR, round(_FAR * self.density)) if self.counted else None
        return Calibration(point, point)

    def layout(self, request: Request) -> Layout:
        return Layout.of(request, Policy(), self.listed, self.calibration())

    def _blank(self, form: Format | None) -> Request:
        blank = Request.blank(form)
        return replace(blank, transcript=Transcript(blank.transcript.form, self._count))


def _moments(read: Request, replies: Sequence[LoggedReply]) -> Iterator[Moment]:
    transcript = read.transcript
    entries = transcript.entries
    lengths = [start for start in transcript.starts if start]
    lengths += [len(entries)] if entries and entries[-1].message.role != "model" else []
    ends = [
        next((i for i in range(start, len(entries)) if entries[i].message.role != "model"), len(entries))
        for start in lengths
    ]
    turns = [entries[start:end] for start, end in zip(lengths, ends, strict=True)]
    texts, flats = _Past(entries, text_of), _Past(entries, flat_text_of)
    pairing, units, before = Pairing(transcript.form), sum(read.preamble.tokens), 0
    every = zip(lengths, turns, _standing(entries, lengths), usage.matched(turns, replies), strict=True)
    for start, turn, (tasks, answered), logged in every:
        new = [entry.message for entry in entries[before:start]]
        for message in new:
            pairing.add(message)
        units, before = units + transcript.tokens(before, start), start
        live = units
        if transcript.compactions:  # the server's own summary stands for what is before it
            live = Layout.of(read.read(_prefix(read, start)), Policy(), Window(_FAR, _FAR)).size(Rewrite())
        older = (name for name in _names(turn) if 0 <= texts.last(name, start) < start - _OLDER)
        edits = (
            lines
            for call in _calls(turn)
            for lines in old_texts(call)
            if all(flats.last(line, start) >= 0 for line in lines)
        )
        yield Moment(
            start,
            live,
            pairing.is_valid,
            transcript.tokens(start, start + len(turn)),
            tuple(older),
            tasks,
            answered,
            tuple(edits),
            tuple(part.text for message in new for part in message.parts if part.kind == "result"),
            logged,
        )


def _prefix(read: Request, length: int) -> Any:
    messages = read.messages[:length]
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
        """Its index, or -1."""
        whole, starts = self._joined
        return bisect_right(starts, whole.rfind(text, 0, starts[before])) - 1


def text_of(entry: Entry) -> str:
    """Unescaped, so that a name is found the same way in a call and in an output."""
    parts = entry.message.parts
    return "".join(f"{text}\n" for p in parts for text in (strings(p.text) if p.kind == "call" else [p.text]))


def flat_text_of(entry: Entry) -> str:
    """Questions are left out: the options that one offers do not tell which was chosen."""
    return "".join(f"{flat(p.text)}\n" for p in entry.message.parts if not (p.kind == "call" and asks(p)))


def _standing(
    entries: Sequence[Entry], lengths: list[int]
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """The open tasks and the user's answers after each of these numbers of messages."""
    tasks = TaskList()
    answered: tuple[str, ...] = ()
    waiting: defaultdict[str, deque[Part]] = defaultdict(deque)  # Gemini's calls may share an id
    for start, end in pairwise([0, *lengths]):
        for part in (part for entry in entries[start:end] for part in entry.message.parts):
            if part.kind == "call":
                waiting[part.id].append(part)
            elif part.kind == "result" and waiting[part.id]:
                call = waiting[part.id].popleft()
                tasks.read(call, part)
                answered += tuple(answers(call, part))
        yield tasks.open(), answered


def _calls(reply: list[Entry]) -> list[Part]:
    return [part for entry in reply for part in entry.message.parts if part.kind == "call"]


def _names(reply: list[Entry]) -> list[str]:
    words = (
        word
        for call in _calls(reply)
        for text in strings(call.text)
        for word in text.split()
        if 6 <= len(word) < 500 and not (word.isalpha() and word.islower())
    )
    return list(
        dict.fromkeys(name for word in dict.fromkeys(words) for name in _NAME.findall(word) if len(name) >= 6)
    )
