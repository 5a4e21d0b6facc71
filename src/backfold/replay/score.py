"""Measures the views of one run from the outside, whoever made them.

A `Scorer` is shown each view in turn. It bills the view, counts in a `Score` what the view holds of the
things that its request needed, and lists each thing that the view lacks as a `Loss`.

A turn whose edits lacked their old text is billed one more request, which reads those files again. A new
output that was cut is a loss too, but is not billed. A very short answer, such as "yes", may be found in a
view by chance.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from backfold.core.rewrite import Rewrite
from backfold.providers.price_list import prices_of
from backfold.providers.replies import Usage
from backfold.replay.readers import (
    Pairing,
    Typed,
    Words,
    flat,
    flat_text_of,
    left_out,
    missing,
    text_of,
    words_of,
)
from backfold.replay.recording import Moment, Recording
from backfold.transcript.transcript import Entry

Kind = Literal["dropped", "cut", "answer", "task", "name", "output", "edit"]
KINDS: tuple[Kind, ...] = ("dropped", "cut", "answer", "task", "name", "output", "edit")  # the gravest first
Recall = Callable[[str], str]

_SHOWN = 300  # characters of a lost text
_QUERY = 80  # characters
_REREAD, _REREAD_CALL = 2_000, 100  # tokens of a file that is read again, and of the call for it


@dataclass(frozen=True, slots=True)
class Loss:
    kind: Kind
    text: str  # its start
    request: int  # the first that lacked it, from 1
    last_request: int
    characters: int
    missing: int  # the most characters that were gone at once
    recalled: bool  # whether the recall tool finds it


def finds(recall: Recall, text: str) -> bool:
    """Whether a search for a line from the middle of the text returns that line."""
    lines = text[max(len(text) // 2 - 1000, 0) :][:2000].splitlines() or [text]
    query = max(lines, key=lambda line: len(line.strip())).strip()[:_QUERY]
    return flat(query) in flat(recall(query).partition("\n")[2])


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
    rereads: int = 0  # the edits whose old text was not in view
    summary_tokens: int = 0  # of the summary calls' prompts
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
        """With `as_logged`, the cache hits where the log says that it did, whatever the clock says."""
        self.score = Score(user_messages=len(recording.user_messages))
        self.usage = Usage()  # as the provider would have reported it for the last view
        self._recording, self._as_logged = recording, as_logged
        self._prices, self._sent_at, self._hit_rate = prices_of(recording.model), 0.0, 1.0
        self._view = _LastView(recording)
        self._losses: dict[object, Loss] = {}  # one for each thing, however many requests lacked it

    def view(self, moment: Moment, request: Any, now: float, recall: Recall | None = None) -> int:
        """Counts one request as sent, and returns its tokens."""
        recording, score, view = self._recording, self.score, self._view
        repeated = view.follow(moment, request)
        score.requests += 1
        if not view.is_valid:
            score.invalid += 1
        lost = Counter[Kind]() if view.is_whole else self._find_losses(moment, recall)
        score.older_names += len(moment.older_names)
        score.older_names_in_view += len(moment.older_names) - lost["name"]
        score.open_tasks += len(moment.open_tasks)
        score.open_tasks_in_view += len(moment.open_tasks) - lost["task"]
        score.answers += len(moment.answers)
        score.answers_in_view += len(moment.answers) - lost["answer"]
        score.edits += len(moment.edits)
        score.edits_in_view += len(moment.edits) - lost["edit"]
        tokens = recording.scale.tokens(view.units)
        self.bill(moment, tokens, recording.scale.tokens(repeated), now)
        if files := lost["edit"]:  # The agent makes one more request, which reads them all again.
            score.rereads += files
            prompt, cached = tokens + files * _REREAD, round(tokens * self._hit_rate)
            score.cost += self._prices.turn(
                prompt, files * _REREAD_CALL, repeated=cached, lifetime=recording.lifetime
            )
        return tokens

    def bill(self, moment: Moment, tokens: int, repeated: int, now: float) -> None:
        """Of the request's `tokens`, the first `repeated` also opened the request before."""
        recording, logged, score = self._recording, moment.logged, self.score
        lifetime = recording.lifetime
        pause, self._sent_at = now - self._sent_at, now
        if logged.model:
            self._prices = prices_of(logged.model)
        if self._as_logged and logged.hit_rate is not None:
            if pause <= lifetime.least:  # A miss after a pause says nothing of the next call.
                self._hit_rate += (logged.hit_rate - self._hit_rate) / 3
            repeated, pause = round(repeated * logged.hit_rate), 0
        reply = max(recording.scale.tokens(moment.reply_tokens), logged.output)
        if tokens > recording.thresholds.budget:
            score.oversized += 1
        score.tokens_sent += tokens
        score.cost += self._prices.turn(tokens, reply, repeated=repeated, pause=pause, lifetime=lifetime)
        self.usage = Usage(tokens, repeated if pause <= lifetime.least else 0, reply)

    def summary(self, prompt_units: int, output_units: int, *, cached: int = 0) -> None:
        """Bills one summary call. `cached` is the tokens of the view that a follow-up repeats."""
        density = self._recording.density
        prompt, score = cached + round(prompt_units * density), self.score
        cached = round(cached * self._hit_rate)
        score.summary_calls += 1
        score.summary_tokens += prompt
        score.summary_tokens_cached += cached
        score.cost += self._prices.summary(prompt, round(output_units * density), cached=cached)

    def losses(self) -> list[Loss]:
        return sorted(self._losses.values(), key=lambda loss: (KINDS.index(loss.kind), loss.request))

    def finish(self) -> Score:
        score, kinds = self.score, Counter(loss.kind for loss in self._losses.values())
        score.user_messages_cut, score.user_messages_dropped = kinds["cut"], kinds["dropped"]
        score.user_messages_kept = score.user_messages - kinds["cut"] - kinds["dropped"]
        score.outputs_shortened = kinds["output"]
        return score

    def _find_losses(self, moment: Moment, recall: Recall | None) -> Counter[Kind]:
        """Lists what the view lacks of this request's needs, and counts it by kind."""
        view, request = self._view, self.score.requests
        lost: Counter[Kind] = Counter()

        def lose(kind: Kind, text: str, gone: str, at: int = -1, recalled: bool | None = None) -> None:
            """`gone` is the part of the text that is lacking, and `at` tells apart equal texts."""
            lost[kind] += 1
            key = "cut" if kind == "dropped" else kind, text, at  # A message may be cut and later dropped.
            if (known := self._losses.get(key)) and known.kind in (kind, "dropped"):
                most_gone = max(known.missing, len(gone))
                self._losses[key] = replace(known, last_request=request, missing=most_gone)
                return
            if recalled is None:
                recalled = bool(recall and finds(recall, gone))
            self._losses[key] = Loss(kind, text[:_SHOWN], request, request, len(text), len(gone), recalled)

        for typed, gone in view.missing_words(moment):
            lose("dropped" if gone == typed.text else "cut", typed.text, gone, typed.at)
        for output in moment.outputs:
            if output and output not in view.texts:
                lose("output", output, view.left_out_of(output) or output, moment.length)
        for name in moment.older_names:
            if name not in view.texts:
                if recalled := bool(recall and name in recall(name).partition("\n")[2]):
                    self.score.older_names_recalled += 1
                lose("name", name, name, recalled=recalled)
        for task in moment.open_tasks:
            if task not in view.flat_texts:
                lose("task", task, task)
        for answer in moment.answers:
            if answer not in view.flat_texts:
                lose("answer", answer, answer)
        for lines in moment.edits:
            if line := next((line for line in lines if line not in view.flat_texts), None):
                lose("edit", line, line, moment.length)
        return lost


class _LastView:
    """The last view's size and texts. Only what differs from the view before is read again."""

    def __init__(self, recording: Recording) -> None:
        self.units, self.is_valid = 0, True
        self.is_whole = True  # No view so far has lacked anything, so none has been read.
        self._recording, self._request = recording, recording.blank(recording.form)
        self._entries: Sequence[Entry] = ()
        self._pairing = Pairing(recording.form)
        self.texts, self.flat_texts = _Texts(text_of), _Texts(flat_text_of)
        self._words: list[Words] = []
        self._missing: dict[int, list[tuple[Typed, str]]] = {}  # by the number of messages typed so far

    def follow(self, moment: Moment, request: Any) -> int:
        """Takes the next view, and returns the units of its start that the view before had too."""
        recording, before = self._recording, self._entries
        self.is_whole = self.is_whole and recording.is_whole(moment, request)
        if self.is_whole:
            units_before, self.units = self.units, moment.units + recording.unseen
            self._entries, self.is_valid = recording.entries[: moment.length], moment.valid
            return units_before if units_before <= self.units else 0
        self._request = self._request.read(request)
        layout = recording.layout(recording.completed(self._request))
        self._entries = entries = layout.transcript.entries
        same = min([len(entries), len(before), *layout.transcript.changed[:1]])
        while same < min(len(entries), len(before)) and _is_same(entries[same], before[same]):
            same += 1
        known = unpaired = min(same, len(self._words))
        if known < len(self._words):  # The view was rewritten, and did not only grow.
            self._pairing, self._missing, unpaired = Pairing(layout.transcript.form), {}, 0
        for entry in entries[unpaired:]:
            self._pairing.add(entry.message)
        self._words[known:] = (words_of(entry.message) for entry in entries[known:])
        self.texts.follow(entries, known)
        self.flat_texts.follow(entries, known)
        self.units, self.is_valid = layout.size(Rewrite()), self._pairing.is_valid
        return max(self.units - layout.transcript.tokens(same), 0) if before else 0

    def missing_words(self, moment: Moment) -> list[tuple[Typed, str]]:
        """Each of the user's messages that the view does not hold whole, with the part that is gone."""
        typed = [one for one in self._recording.user_messages if one.at < moment.length]
        if len(typed) not in self._missing:
            self._missing = {len(typed): list(missing(typed, self._words))}
        return self._missing[len(typed)]

    def left_out_of(self, output: str) -> str:
        """The part of a new output that the view lacks, going by the most similar of its last outputs."""
        parts = (part for entry in self._entries[-50:] for part in entry.message.parts)
        shown = (part.text for part in parts if part.kind == "result")
        return min((left_out(output, text) for text in shown), key=len, default="")


class _Texts:
    """A view's messages in one spelling. While the view only grows, none is searched twice for one text."""

    def __init__(self, spelled: Callable[[Entry], str]) -> None:
        self._spelled = spelled
        self._entries: Sequence[Entry] = ()
        self._texts: list[str] = []  # These are made only when needed, and so may lag behind.
        self._found: set[str] = set()
        self._searched: dict[str, int] = {}  # how many messages are known to lack each text

    def follow(self, entries: Sequence[Entry], unchanged: int) -> None:
        self._entries = entries
        if unchanged < len(self._texts):
            del self._texts[unchanged:]
            self._found, self._searched = set(), {}

    def __contains__(self, text: str) -> bool:
        if text not in self._found:
            self._texts += map(self._spelled, self._entries[len(self._texts) :])
            if not any(text in one for one in reversed(self._texts[self._searched.get(text, 0) :])):
                self._searched[text] = len(self._texts)
                return False
            self._found.add(text)
        return True


def _is_same(a: Entry, b: Entry) -> bool:
    """Whether a prompt cache would take two messages for the same."""
    return a is b or (a.key, a.unkeyed, a.message.signed) == (b.key, b.unkeyed, b.message.signed)
