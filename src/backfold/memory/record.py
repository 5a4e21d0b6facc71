"""The record: what happened, step by step, in whatever room the rest of the memory text leaves.

One rule shares out that room. Each step gets characters in proportion to its weight, a short step leaves its
rest to the others, and a step whose share is too small to say anything is left out. `steps.py` makes the
steps. The record only quotes, so it cannot claim what the transcript does not show.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from types import MappingProxyType

from msgspec import Struct
from msgspec.structs import replace

from backfold.memory.excerpts import Excerpts, Genre, words_in
from backfold.text import Count, quote, regex

_LEAST_BODY = 140  # characters
_WHOLE = 1.5
_USUAL = 500  # characters of a step's body
_LONGEST = 16  # times that; a longer body weighs no more
_MOST = 1500  # characters for each unit of weight, however much room there is
_OLDEST = 0.8  # of its weight, what the oldest step keeps
_REPEATED = 0.4  # of its weight, what a call keeps when the same call comes again
_CHARACTERS = 3.4  # in a token, as a first guess
GAVE = ", which gave "  # in a head, before the first line of an output that reads like a failure
_ROOT = "- Paths that start with …/ are in "
_FOLDER = r"(?<![\w:/.…])(?:[A-Za-z]:)?(?:[/\\][\w.@-]{1,80}){2,20}[/\\]"
_HEAD = regex(r"(.*?)(?: ref:([0-9a-f]{10}))?(?:\n|$)")

Placed = tuple[int, str]  # a step as it is written, after its `at`


class StepKind(Struct, frozen=True, eq=False):
    verb: str  # opens its line; stored views are read back by it, so it never changes
    weight: float
    genre: Genre
    lasts: bool = False  # It has an effect, so a second such step is no repeat of the first.
    needs_body: bool = False  # Its head alone is not worth a line.
    least: int = 50  # characters; with a smaller share it is left out
    growth: float = 0  # A long one weighs more, by this power of its length.

    def weight_of(self, body: str) -> float:
        return self.weight * float(min(max(len(body) / _USUAL, 1), _LONGEST) ** self.growth)


REPLY = StepKind("", 10, "prose", needs_body=True, growth=0.7)
REMARK = StepKind("", 3, "prose", needs_body=True)
REPORT = StepKind("Got a subagent's report on", 10, "prose", growth=0.5)
CHANGE = StepKind("Changed", 3.5, "diff", lasts=True, growth=0.4)
REFUSED = StepKind("Was refused by the user:", 6, "output")
ATTACHED = StepKind("Got an attachment:", 10, "document")
DEEDS = MappingProxyType(
    {
        "act": StepKind("Called", 5, "output", lasts=True, least=10),
        "run": StepKind("Ran", 2.5, "output", growth=0.15),
        "look": StepKind("Looked up", 0.7, "document", needs_body=True, growth=0.25),
    }
)


class Step(Struct, frozen=True, eq=False):
    """The agent's words if it has no head, and otherwise a call or another event."""

    at: int  # the index of its message; it is negative if the step was read back from a stored view
    kind: StepKind
    weight: float
    head: str  # one line
    body: str = ""
    ref: str = ""

    def without_output(self) -> Step:
        """Only what the agent itself has said and done."""
        if not self.head or self.kind is CHANGE:
            return self
        call, gave, _ = self.head.partition(GAVE)
        return replace(self, head=f"{call}, which may have failed" if gave else call, body="")


def wanted(steps: Iterable[Step]) -> int:
    """About the tokens that the steps could fill."""
    return round(sum(_size(step, step.weight * _MOST) for step in steps) / _CHARACTERS)


def tokens_of(record: Iterable[Placed], count: Count) -> int:
    return count("\n".join(text for _, text in record))


def written(steps: Sequence[Step], tokens: int, count: Count, *, refs: bool = True) -> tuple[Placed, ...]:
    """The record within `tokens`. With `refs`, a step that has lost most of its text says where that is."""
    if tokens <= 0:
        return ()
    weights = _weights(steps)
    root = _common_folder(step.head for step in weights)
    topics = words_in(" ".join(step.head or step.body for step in steps[-300:]))

    @cache
    def excerpts(step: Step) -> Excerpts:
        return Excerpts(_shown(step, step.body, root), step.kind.genre, topics)

    def write(step: Step, share: float) -> str:
        head, body, room = _shown(step, step.head, root), "", _body_room(step, share)
        if room >= len(step.body):
            body = _shown(step, step.body, root)
        elif room:
            body = excerpts(step).within(room)
        return _lines(step, head, body, step.ref if refs and room < len(step.body) / 2 else "")

    @cache
    def characters_at(rate: int) -> int:
        return sum([_size(step, weight * rate / 10) for step, weight in weights.items()])

    best: tuple[Placed, ...] = ()
    characters, most, rates = tokens * _CHARACTERS, 0, range(1, _MOST * 10 + 1)
    for tries in range(8):
        rate = bisect_right(rates, characters, key=characters_at)
        shares = ((step, weight * rate / 10) for step, weight in weights.items())
        lines = [
            (step.at, text) for step, share in shares if _size(step, share) and (text := write(step, share))
        ]
        if root and any("…/" in text for _, text in lines):
            lines.insert(0, (lines[0][0], _ROOT + quote(root)))
        taken = tokens_of(lines, count) + 1
        if most < taken <= tokens:
            best, most = tuple(lines), taken
        if best and (most > 0.95 * tokens or rate == len(rates) or tries >= 2):
            break
        characters = characters_at(rate) * min(tokens / taken, 2) * 0.985 ** (tries + 1)
    return best


def _weights(steps: Sequence[Step]) -> dict[Step, float]:
    """Older steps weigh a little less. So does a call that came again, and an exact repeat weighs nothing."""
    weights, later = {}, dict[str, set[str]]()
    for age, step in enumerate(reversed(steps)):
        bodies = later.setdefault(step.head, set())
        weight = step.weight * (1 - (1 - _OLDEST) * age / len(steps))
        if step.kind.lasts or not bodies:
            weights[step] = weight
        elif step.body not in bodies:
            weights[step] = weight * (_REPEATED if step.head else 1)
        bodies.add(step.body)
    return dict(reversed(weights.items()))


def _body_room(step: Step, share: float) -> int:
    """A body that nearly fits is kept whole, since a cut would cost more than it saves."""
    if len(step.body) <= _WHOLE * share:
        return len(step.body)
    return int(share) if share >= _LEAST_BODY else 0


def _size(step: Step, share: float) -> int:
    """The characters that a step takes. One that is left out takes none."""
    if share < step.kind.least or (not (room := _body_room(step, share)) and step.kind.needs_body):
        return 0
    return len(step.head) + room + (12 if step.head else 25)


def _shown(step: Step, text: str, root: str) -> str:
    return text.replace(root, "…/") if root and step.kind.genre != "prose" else text


def _common_folder(texts: Iterable[str]) -> str:
    """The folder that saves the most characters if it is named only once, unless it saves few."""
    folders = Counter[str]()
    for path, times in Counter(re.findall(_FOLDER, "\n".join(texts))).items():
        for slash in re.finditer(r"[/\\]", path):
            folders[path[: slash.end()]] += times

    def saving(folder: str) -> int:
        return (folders[folder] - 1) * (len(folder) - 8)

    best = max(folders, key=saving, default="")
    return best if saving(best) > 100 else ""


def _lines(step: Step, head: str, body: str, ref: str) -> str:
    """Every line that comes from a tool is indented, so that it cannot pass for a step."""
    ref = f" ref:{ref}" if ref else ""
    if not head:
        return f"<agent_said{ref}>{quote(body)}</agent_said>" if body else ""
    mark = "  " if step.kind.genre == "diff" else "  > "
    return quote(
        "\n".join(
            [f"- {step.kind.verb} {head}{ref}", *(mark + line for line in body.splitlines() if line.strip())]
        )
    )


def read(record: Iterable[Placed]) -> list[Step]:
    """The inverse of `written`."""
    steps, root = [], "…/"
    for at, text in record:
        if text.startswith(_ROOT):
            root = text.removeprefix(_ROOT)
        elif said := re.fullmatch(r"(?s)<agent_said(?: ref:(\w+))?>(.*)</agent_said>", text):
            weight = min(max(len(said[2]) / 100, REMARK.weight), REPLY.weight_of(said[2]))
            steps.append(Step(at, REMARK, weight, "", said[2], said[1] or ""))
        for kind in (REPORT, CHANGE, REFUSED, ATTACHED, *DEEDS.values()):
            if text.startswith(lead := f"- {kind.verb} ") and (found := _HEAD.match(text, len(lead))):
                body = re.sub(r"(?m)^  (?:> )?", "", text[found.end() :]).replace("…/", root)
                steps.append(
                    Step(at, kind, kind.weight_of(body), found[1].replace("…/", root), body, found[2] or "")
                )
    return steps
