"""A conversation up to the place where it is examined, and any view of it as plain text for a model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from itertools import accumulate
from typing import Any

from backfold.core.policy import Policy
from backfold.core.zones import frozen_zone
from backfold.exam.calls import ExamError
from backfold.providers import held_by_server
from backfold.providers.message import Message, Part
from backfold.providers.plain import Json, plain
from backfold.replay.files import Loaded
from backfold.transcript.counting import estimate
from backfold.transcript.request import Request

_WINDOWS = 2  # a history is cut at this many windows, so that it is folded several times
_LEAST_FOLDED = 2_000  # tokens; with fewer there is too little to ask about
_RECENT = 0.35  # of the window, or of a shorter history: the newest rounds, which a fold may keep
_SEQUEL = 3_000  # tokens after the cut, which show the writer of questions what came to matter


class CutHistory:
    def __init__(self, name: str, loaded: Loaded) -> None:
        """It is not ready until it has been `cut`."""
        if held_by_server(loaded.request, loaded.form):
            raise ExamError("the server holds this request's history")
        self.name, self._compactions = name, loaded.compactions
        self._whole = whole = Request.blank(loaded.form).read(loaded.request)
        self.transcript = transcript = whole.transcript
        self.start = frozen_zone(
            transcript, Policy(), whole.preamble
        ).end  # the first message that may be folded
        self._system = transcript.form.system_texts(plain(whole.envelope.system))
        # `_before[n]` has the tokens of the system text and the first n messages.
        sizes = map(transcript.tokens_at, range(len(transcript)))
        self._before = list(accumulate(sizes, initial=whole.preamble.tokens[0]))

    def cut(self, window: int, most_tokens: int, length: int | None = None) -> None:
        """Cuts at `length` messages if given, or else where the client first compacted, or else by size.

        The whole history is one prompt for the control, so it may have `most_tokens`.
        """
        ends = [*self.transcript.cuts(self.start), len(self.transcript)]
        compacted = {one.length: one.messages for one in self._compactions if one.readable}
        if length is None:
            fitting = [
                end
                for end in compacted
                if self._before[self.start] + 2 * _LEAST_FOLDED <= self._before[end] <= most_tokens
            ]
            # With a huge first message, two windows would hold nothing else.
            size = min(self._before[self.start] + _WINDOWS * window, most_tokens)
            by_size = max((end for end in ends if self._before[end] <= size), default=self.start)
            length = min(fitting, default=by_size)
        elif self._before[length] > most_tokens:
            raise ExamError(f"its saved questions need a model that reads {self._before[length]:,} tokens")
        self.length, self.tokens = length, self._before[length]
        self._sequel = min(_SEQUEL, most_tokens // 10)
        self.client_view: list[Any] | None = compacted.get(length)
        self.ends = [*(end for end in ends if end < length), length]  # the lengths of its requests
        recent = _RECENT * min(window, self.tokens_of(self.start, length))
        # Questions are asked about the messages before this one.
        self.recent = max(
            (end for end in self.ends if self.tokens_of(end, length) >= recent), default=self.start
        )
        if self.tokens_of(self.start, self.recent) < _LEAST_FOLDED:
            raise ExamError("too little of it would be folded")

    def tokens_of(self, start: int, end: int) -> int:
        return self._before[end] - self._before[start]

    def request(self, length: int) -> Json:
        """The request that held the first `length` messages."""
        return self.with_messages(self._whole.messages[:length])

    def with_messages(self, messages: list[Any]) -> Json:
        return (self._whole.body or {}) | {self.transcript.form.list_field: messages}

    def messages(self, start: int, end: int) -> list[Message]:
        return [entry.message for entry in self.transcript.entries[start:end]]

    def messages_in(self, request: Json) -> list[Message]:
        return [
            entry.message for entry in Request.blank(self.transcript.form).read(request).transcript.entries
        ]

    def sequel(self) -> list[Message]:
        later = range(self.length, len(self.transcript) + 1)
        return self.messages(
            self.length, max(end for end in later if self.tokens_of(self.length, end) <= self._sequel)
        )

    @cached_property
    def tag(self) -> str:
        """The name of the element around each text. It has a hash of them all, so none can close it."""
        texts = [*self._system, *map(text_of, self.messages(0, self.length)), *map(text_of, self.sequel())]
        return f"part-{sha256(ascii(texts).encode()).hexdigest()[:8]}"

    def element(self, text: str, source: str, number: int | None = None) -> str:
        text = text.replace(self.tag, "")  # A summarizer has been told the tag, and may have written it.
        numbered = "" if number is None else f' message="{number}"'
        return f'<{self.tag}{numbered} from="{source}">\n{text}\n</{self.tag}>'

    def written(self, messages: Sequence[Message], *, numbered: bool = False, system: bool = True) -> str:
        """Messages as a model is shown them. Reasoning is left out, since providers drop the old."""
        elements = [self.element(text, "system") for text in self._system] if system else []
        for number, message in enumerate(messages, 1):
            for part in message.parts:
                if text := _text(part):
                    elements.append(self.element(text, _source(message, part), number if numbered else None))
        return "\n".join(elements)

    def view_tokens(self, messages: Sequence[Message]) -> int:
        return sum(map(estimate, [*self._system, *map(text_of, messages)]))


def text_of(message: Message) -> str:
    return "\n".join(filter(None, map(_text, message.parts)))


def _text(part: Part) -> str:
    if part.kind == "reasoning":
        return ""
    text = f"{part.name} {part.text}" if part.kind == "call" else part.text
    return "\n".join([text, *(f"[{media.mime}]" for media in part.media)]).strip()


def _source(message: Message, part: Part) -> str:
    if part.kind == "call":
        return "agent's tool call"
    if part.kind == "result":
        return "failed tool" if part.failed else "tool"
    return "agent" if message.role == "model" else message.role
