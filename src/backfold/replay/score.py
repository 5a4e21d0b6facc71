"""Measures the views of one run from the outside, whoever made them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

from backfold.core.rewrite import Rewrite
from backfold.providers.price_list import prices_of
from backfold.providers.replies import Usage
from backfold.replay.losses import Kind, Losses, Recall
from backfold.replay.pairing import Pairing
from backfold.replay.recording import Moment, Recording, flat_text_of, text_of
from backfold.replay.text import left_out
from backfold.replay.typed import Typed, Words, missing, words_of
from backfold.transcript.transcript import Entry

_REREAD, _CALL = 2_000, 100  # tokens of a file that is read again, and of the call for it


@dataclass
class Score:
    requests: int = 0
    invalid: int = 0
    oversized: int = 0
    summary_calls: int = 0
    waiting_seconds: float = 0
    tokens_sent: int = 0
    cost: float = 0
    user_messages: int = 0
    user_messages_kept: int = 0
    older_names: int = 0
    older_names_in_view: int = 0
    older_names_recalled: int = 0  # of those that were not in view
    folds: int = 0
    open_tasks: int = 0  # an item counts once for each request, and so does an answer
    open_tasks_in_view: int = 0
    answers: int = 0
    answers_in_view: int = 0
    edits: int = 0
    edits_in_view: int = 0
    rereads: int = 0  # the other edits
    summary_tokens: int = 0  # of their prompts
    summary_tokens_cached: int = 0
    user_messages_cut: int = 0  # in any view; those that are kept were whole in all
    user_messages_dropped: int = 0
    outputs_shortened: int = 0  # before the model had read them
    outputs_cleared: int = 0


def total(scores: Iterable[Score]) -> Score:
    scores = list(scores)
    return Score(*(sum(getattr(score, field.name) for score in scores) for field in fields(Score)))


class Scorer:
    def __init__(self, recording: Recording, *, as_logged: bool = True) -> None:
        """`as_logged`: the cache hits where the log says that it did, whatever the clock says."""
        self.score = Score(user_messages=len(recording.user_messages))
        self.losses = Losses()
        self.usage = Usage()  # as the provider would have reported it for the last view
        self._recording, self._as_logged = recording, as_logged
        self._prices = prices_of(recording.model)
        self._last = recording.blank()  # the last view that was not whole
        self._entries: Sequence[Entry] = ()  # of the last view
        self._sent_at, self._units, self._whole, self._hits = 0.0, 0, True, 1.0
        self._pairing = Pairing(recording.form)
        self._texts: list[str] = []
        self._flat_texts: list[str] = []  # of the view's first messages; made only when needed
        self._words: list[Words] = []
        self._lacking: list[tuple[Typed, str]] = []
        self._typed = 0  # messages so far

    def view(self, moment: Moment, request: Any, now: float, recall: Recall | None = None) -> int:
        """Count one request as sent, and return its tokens."""
        recording, score = self._recording, self.score
        score.requests += 1
        score.older_names += len(moment.older_names)
        score.open_tasks += len(moment.open_tasks)
        score.answers += len(moment.answers)
        score.edits += len(moment.edits)
        if self._whole and recording.is_whole(moment, request):  # it lacks nothing, so it need not be read
            units = moment.units + recording.unseen
            repeated, valid = self._units * (self._units <= units), moment.valid
            self._entries = recording.entries[: moment.length]
            lacking = _Lacking()
        else:
            units, repeated = self._read(request)
            valid, lacking = self._pairing.is_valid, self._lacked(moment, recall)
        self._units, tokens = units, recording.scale.tokens(units)
        score.invalid += not valid
        score.older_names_in_view += len(moment.older_names) - lacking.names
        score.open_tasks_in_view += len(moment.open_tasks) - lacking.tasks
        score.answers_in_view += len(moment.answers) - lacking.answers
        score.edits_in_view += len(moment.edits) - lacking.edits
        score.rereads += lacking.edits
        self.bill(moment, tokens, recording.scale.tokens(repeated), now)
        if files := lacking.edits:  # one more request, which reads them all
            score.cost += self._prices.turn(
                tokens + files * _REREAD,
                files * _CALL,
                repeated=round(tokens * self._hits),
                lifetime=recording.lifetime,
            )
        return tokens

    def bill(self, moment: Moment, tokens: int, repeated: int, now: float) -> None:
        """Of the request's `tokens`, the first `repeated` also opened the request before."""
        recording, logged, score = self._recording, moment.logged, self.score
        pause, self._sent_at = now - self._sent_at, now
        self._prices = prices_of(logged.model) if logged.model else self._prices
        if self._as_logged and logged.hits is not None:
            if pause <= recording.lifetime.least:  # a miss after a pause says nothing of the next call
                self._hits += (logged.hits - self._hits) / 3
            repeated, pause = round(repeated * logged.hits), 0
        reply = max(recording.scale.tokens(moment.reply_tokens), logged.output)
        score.oversized += tokens > recording.thresholds.budget
        score.tokens_sent += tokens
        score.cost += self._prices.turn(
            tokens, reply, repeated=repeated, pause=pause, lifetime=recording.lifetime
        )
        self.usage = Usage(tokens, repeated * (pause <= recording.lifetime.least), reply)

    def summary(self, prompt_units: int, output_units: int, *, cached: int = 0) -> None:
        """`cached` is the tokens of the view that a follow-up repeats, before its own prompt."""
        density = self._recording.density
        prompt, score = cached + round(prompt_units * density), self.score
        cached = round(cached * self._hits)
        score.summary_calls += 1
        score.summary_tokens += prompt
        score.summary_tokens_cached += cached
        score.cost += self._prices.summary(prompt, round(output_units * density), cached=cached)

    def finish(self) -> Score:
        score, kinds = self.score, Counter(loss.kind for loss in self.losses.listed())
        score.user_messages_cut, score.user_messages_dropped = kinds["cut"], kinds["dropped"]
        score.user_messages_kept = score.user_messages - kinds["cut"] - kinds["dropped"]
        score.outputs_shortened = kinds["output"]
        return score

    def _read(self, request: Any) -> tuple[int, int]:
        """Returns the view's units, and those of its start that the last view had too."""
        self._last, self._whole = self._last.read(request), False
        layout = self._recording.layout(self._recording.completed(self._last))
        before, entries = self._entries, layout.transcript.entries
        pairs = enumerate(zip(entries, before, strict=False))
        same = next(
            (i for i, (a, b) in pairs if a is not b and not _is_same(a, b)), min(len(entries), len(before))
        )
        units = layout.size(Rewrite())
        repeated = max(0, units - layout.transcript.tokens(same)) if before else 0
        known = min(same, len(self._texts))
        if rewritten := known < len(self._texts):
            self._pairing, self._typed = Pairing(layout.transcript.form), -1
        for entry in entries[0 if rewritten else known :]:
            self._pairing.add(entry.message)
        self._texts[known:] = map(text_of, entries[known:])
        self._words[known:] = (words_of(entry.message) for entry in entries[known:])
        del self._flat_texts[known:]
        self._entries = entries
        return units, repeated

    def _lacked(self, moment: Moment, recall: Recall | None) -> _Lacking:
        add = partial(self.losses.add, request=self.score.requests, recall=recall)
        typed = [one for one in self._recording.user_messages if one.at < moment.length]
        if len(typed) != self._typed:
            self._typed, self._lacking = len(typed), list(missing(typed, self._words))
        for one, gone in self._lacking:
            add("dropped" if gone == one.text else "cut", one.text, gone=gone, at=one.at)
        for output in filter(None, moment.outputs):
            if not any(output in text for text in reversed(self._texts)):
                add("output", output, gone=_shortened(output, self._entries), at=moment.length)
        names = [name for name in moment.older_names if not any(name in text for text in self._texts)]
        for name in names:
            found = bool(recall and name in recall(name).partition("\n")[2])
            self.score.older_names_recalled += found
            add("name", name, recalled=found)
        if not (moment.open_tasks or moment.answers or moment.edits):
            return _Lacking(len(names))
        self._flat_texts += map(flat_text_of, self._entries[len(self._flat_texts) :])
        text = "".join(self._flat_texts)
        tasks = [task for task in moment.open_tasks if task not in text]
        answers = [answer for answer in moment.answers if answer not in text]
        edits = [line for lines in moment.edits if (line := next((x for x in lines if x not in text), ""))]
        gone_by_kind: tuple[tuple[Kind, list[str]], ...] = ("task", tasks), ("answer", answers)
        for kind, things in gone_by_kind:
            for thing in things:
                add(kind, thing)
        for line in edits:
            add("edit", line, at=moment.length)
        return _Lacking(len(names), len(tasks), len(answers), len(edits))


class _Lacking(NamedTuple):
    names: int = 0
    tasks: int = 0
    answers: int = 0
    edits: int = 0


def _is_same(a: Entry, b: Entry) -> bool:
    """To a prompt cache. Their parts may differ in whether they have been counted."""
    return (a.key, a.unkeyed, a.message.signed) == (b.key, b.unkeyed, b.message.signed)


def _shortened(output: str, view: Sequence[Entry]) -> str:
    """The part of a new output that the view lacks."""
    shown = (part.text for entry in view[-50:] for part in entry.message.parts if part.kind == "result")
    return min((left_out(output, text) for text in shown), key=len, default=output)
