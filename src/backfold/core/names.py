"""The index of names: the paths, symbols, ids and URLs that the agent is likely to need again."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from backfold.core.text import Count
from backfold.core.transcript import Entry

_RUN = re.compile(r"https?://[^\s\"'`<>()\[\]{}\\|]+|(?:[A-Za-z]:\\)?[\w@~./-]+(?:\\[\w.-]{2,})*", re.ASCII)
_WIDE_PATH = re.compile(r"(?<![\w.~/-])[\w.~-]{0,80}+(?:/[\w.-]{1,80}){1,20}\.[A-Za-z]{1,5}\b")
_SHAPED = re.compile(r"[A-Za-z\d][_/.\\-]+\w|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]\d|\d[A-Za-z]|^_|^\d{5,}$")
_PATH = re.compile(r"[^\n]{0,300}(?:[/\\][^\s/\\]+|\w\.[A-Za-z]\w{0,7})")
_WRITTEN = re.compile(
    r"(?m)(?:^\*\*\* (?:Update|Add|Delete) File: |^\+\+\+ (?:b/)?|\btee (?:-a )?|(?<=\s)>>? ?"
    r"|\bsed -i\b(?:(?!sed -i)[^\n|;&]){0,300} )['\"]?([\w@~./-]+\.[A-Za-z]\w*)"
)
_LINE_NUMBER = re.compile(r"(?<=\.[a-z])([a-z]{0,4})-\d+(?:-.*)?$")  # grep's context lines
_DEFINED = re.compile(
    r"\b(?:def|class|func(?: \([^)\n]{0,60}\))?|function|fn|type|interface|struct|enum) (\w{4,})"
)
_SHORTEST, _LONGEST = 4, 200
_READ = 60_000  # characters read from each end of a huge text

# Added to a name's worth, by its shape. The first match counts.
_SHAPES = (
    (re.compile(r"https?:.*"), 0.0),
    (re.compile(r".*[/\\].*\.[A-Za-z]\w{0,5}"), 0.3),  # a path to a file
    (re.compile(r"\d{5,}"), -0.5),
    (re.compile(r"[\d.:_/TZ-]+[A-Za-z]{0,3}"), -3.0),  # 42ms, 3.11, a date
    (re.compile(r"[A-Za-z]+(?:-[A-Za-z]+)+|[A-Za-z]+/[A-Za-z]+"), -2.0),  # built-in, and/or
    (re.compile(r"[\w-]+\.[a-z]{1,4}|.*/.*"), 0.0),  # a file's name, a folder
    (re.compile(r".*\..*"), -2.5),  # a dotted name, whose members are listed by themselves
)


class Use(NamedTuple):
    """How a name was used, in one message or in all."""

    calls: int
    mentions: int  # uses outside a call's arguments
    salience: float  # one of few names in a text stands out more than one of hundreds
    defined: bool
    changed: bool
    last: int = 0
    worth: float = 0

    def then(self, later: Use, clock: int) -> Use:
        return Use(
            self.calls + later.calls,
            self.mentions + later.mentions,
            self.salience + later.salience,
            self.defined or later.defined,
            self.changed or later.changed,
            clock,
        )


_UNUSED = Use(0, 0, 0, False, False)


class Found(NamedTuple):
    uses: list[tuple[str, Use]]
    shown: frozenset[str]  # the names outside reasoning, since a view may lose its reasoning


class Tally(Struct):
    """Carried from fold to fold, so that each message is read once."""

    uses: Mapping[str, Use] = field(default_factory=dict)
    clock: int = 0  # messages tallied
    ranked: Sequence[tuple[str, int]] = ()  # the best names first, each with its tokens
    # For each ranked name, the ranked names inside it. Only landing needs this, so it is not stored.
    inner: Mapping[str, Collection[str]] = field(default_factory=dict)

    # Loads a stored tally on demand, since it is large and only the next summary needs it.
    unread: Callable[[], Tally] | None = None

    def read(self) -> Tally:
        """Returns a loaded copy, since the conversation may release this tally meanwhile."""
        return unread() if (unread := self.unread) else replace(self)

    def release(self) -> None:
        self.uses, self.ranked, self.inner, self.unread = {}, (), {}, None


def found_in(entry: Entry) -> Found:
    found: Found = entry.names or _read(entry)
    entry.names = found
    return found


def _read(entry: Entry) -> Found:
    uses: list[tuple[str, Use]] = []
    shown: set[str] = set()
    for part in entry.message.parts:
        call, result = part.kind == "call", part.kind in ("result", "other")
        texts = list(strings(part.text)) if call or result else [part.text]
        changed = dict.fromkeys(_changed(texts) if call else ())
        names = {**changed, **dict.fromkeys(name for text in texts for name in names_in(text))}
        defined = {name for text in texts for name in _DEFINED.findall(text[:_READ])}
        use = Use(call, not call, 1 / (len(names) + 4), False, False)
        for name in names:
            special = name in defined or name in changed
            uses.append(
                (name, use._replace(defined=name in defined, changed=name in changed) if special else use)
            )
        shown.update(names if part.kind != "reasoning" else ())
    return Found(uses, frozenset(shown))


def names_in(text: str) -> list[str]:
    if len(text) > 2 * _READ:
        text = f"{text[:_READ].rpartition(' ')[0]} {text[-_READ:].partition(' ')[2]}"
    runs = dict.fromkeys(_RUN.findall(text) + ([] if text.isascii() else _WIDE_PATH.findall(text)))
    names = []
    for run in runs:
        name = _LINE_NUMBER.sub(r"\1", run) if "-" in run and "://" not in run else run
        name = name.rstrip(".,:;-/").lstrip("-")
        if _SHORTEST <= len(name) <= _LONGEST and _SHAPED.search(name):
            names.append(name)
            if "." in name and "/" not in name:  # the members of a dotted name are used by themselves too
                names += [member for member in name.split(".") if len(member) > 3 and _SHAPED.search(member)]
    return names


def strings(text: str) -> Iterator[str]:
    """The values in JSON text, unescaped; any other text as it is."""

    def walk(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from walk(item)
        elif isinstance(value, str | int) and not isinstance(value, bool):
            yield str(value)

    try:
        yield from list(walk(json.loads(text))) if text[:1] in ("{", "[") and len(text) < 1e6 else [text]
    except (ValueError, RecursionError):
        yield text


def _changed(values: list[str]) -> Iterator[str]:
    """Files that a call writes, told by its shape alone: a path beside content, a patch, a redirect."""
    paths = [v for v in values if len(v) <= _LONGEST and " " not in v and _PATH.fullmatch(v)]
    others = set(values) - set(paths)
    content = any("\n" in value for value in others) or sum(" " in value for value in others) > 1
    yield from (path for path in paths[:1] if content and "." in path.rpartition("/")[2])
    for value in values:
        yield from _WRITTEN.findall(value[:_READ])


def tally(base: Tally, inherited: Iterable[str], entries: Sequence[Entry], share: int, count: Count) -> Tally:
    """Add the rounds that are being folded. This is the slow part, and runs beside the summary."""
    base = base.read()
    touched = {} if base.uses else dict.fromkeys(inherited, _UNUSED._replace(calls=1, salience=0.05))
    clock = base.clock
    for entry in entries:
        clock += 1
        # The names are not cached, since a zone can be huge.
        for name, use in (entry.names or _read(entry)).uses:
            touched[name] = (touched.get(name) or base.uses.get(name, _UNUSED)).then(use, clock)
    uses = {**base.uses, **{name: use._replace(worth=_worth(name, use)) for name, use in touched.items()}}

    def rank(name: str) -> float:
        use = uses[name]
        return 0.6 * math.log(10 + clock - use.last) - use.worth - 1000 * use.changed

    # Keep more names than fit the share, since `index` skips those that the view already shows.
    order = sorted(uses, key=rank)[: 300 + min(3 * share, 15_000)]
    known = dict(base.ranked)
    ranked = [(name, known.get(name) or count(" " + name)) for name in order[: 100 + min(share, 5_000)]]
    return Tally({name: uses[name] for name in order}, clock, ranked, _inner([name for name, _ in ranked]))


def _worth(name: str, use: Use) -> float:
    """How likely a name is to be needed, for the room that it takes: on a log scale, and its age aside."""
    shape = (
        0.0 if name.isidentifier() else next((bonus for form, bonus in _SHAPES if form.fullmatch(name)), 0.0)
    )
    return (
        shape
        + 0.8 * math.log1p(use.calls)
        + 0.5 * math.log1p(use.mentions)
        + 0.25 * math.log(use.salience)
        + 0.7 * use.defined
        - math.log(len(name) + 4)
    )


def _inner(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """For each name that contains others, those others."""
    known = set(names)
    lengths: dict[str, set[int]] = {}
    for name in names:
        lengths.setdefault(name[:_SHORTEST], set()).add(len(name))
    found = {}
    for name in names:
        pieces = (
            name[at : at + length]
            for at in range(len(name) - _SHORTEST + 1)
            for length in lengths.get(name[at : at + _SHORTEST], ())
            if at + length <= len(name)
        )
        if inner := known.intersection(pieces) - {name}:
            found[name] = tuple(inner)
    return found


def index(counted: Tally, in_view: Iterable[Entry], known: Iterable[str], share: int) -> tuple[str, ...]:
    """The best names that fit, less those that the view shows anyway or another name contains."""
    shown = set(known).union(*(found_in(entry).shown for entry in in_view))
    chosen: dict[str, int] = {}
    for name, tokens in counted.ranked:
        if share < 2:
            break
        if name in shown:
            continue
        inner = counted.inner.get(name, ())
        needed = tokens
        for piece in inner:
            needed -= chosen.get(piece, 0)
        if needed <= share:
            for piece in inner:
                chosen.pop(piece, None)
            shown.update(inner)
            chosen[name], share = tokens, share - needed
    return tuple(chosen)
