"""The index of names in the memory text: the paths, symbols, ids and URLs that the agent may need again.

1. `tally` adds up how the folded messages use each name, and ranks the names by their tokens and their odds
   of being used again.
2. `chosen` takes the best names that the view does not show.
3. `written` lays them out as text, which `read` reads back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from math import exp, log, log1p
from types import MappingProxyType

from msgspec import Struct, field
from msgspec.structs import replace

from backfold.memory.names import (
    FILES,
    IDS,
    SHORTEST,
    SYMBOLS,
    URLS,
    MessageUses,
    Use,
    is_built_in,
    kind_of,
    salience_among,
    with_pieces,
)
from backfold.text import Count, regex

# The odds of a name

# Each weight multiplies the feature of that name. `benchmarks/fit_names.py` fits such a table.
WEIGHTS = MappingProxyType(
    {
        "path": -0.3,
        "file": -0.7,
        "id": -1.0,
        "url": -1.4,
        "dots": -0.3,
        "joined words": -1.3,
        "called": 1.0,
        "aimed at a path": 0.9,
        "aimed at another name": 0.45,
        "mentions": 0.4,
        "repeats": 0.4,
        "salience": 0.2,
        "age": -0.8,
    }
)


def _odds_of(name: str, use: Use, clock: int) -> float:
    """How likely the agent is to use a name again. Only the ratio between two names' odds has a meaning."""
    return exp(sum([WEIGHTS[feature] * value for feature, value in features_of(name, use, clock).items()]))


def features_of(name: str, use: Use, clock: int) -> dict[str, float]:
    """Describes a name and its use in numbers. A feature that is left out is zero."""
    shape = _shape_of(name)
    return shape | {
        "called": min(use.calls, 1),
        "aimed at a path" if "path" in shape else "aimed at another name": log1p(use.aimed),
        "mentions": log1p(use.mentions),
        "repeats": log1p(use.repeats),
        "salience": use.salience,
        "age": log(10 + clock - use.last),
    }


def _shape_of(name: str) -> dict[str, float]:
    """A plain identifier has no feature, so the weights of the other shapes are relative to it."""
    kind = kind_of(name)
    if kind == FILES:
        return {"path": 1} if "/" in name or "\\" in name else {"file": 1}
    if kind != SYMBOLS:
        return {"id": 1} if kind == IDS else {"url": 1}
    if "." in name:
        return {"dots": 1 + name.count(".")}
    return {} if name.isidentifier() else {"joined words": 1}


# Tallying and ranking

_UNUSED = Use()
_AMONG_DOZENS = salience_among(64)
_INHERITED = Use(mentions=1, salience=8)  # This is assumed for a name in an index whose tally was lost.


class Tally(Struct):
    """The uses of each name so far. Each fold hands it to the next, so that a message is read only once."""

    uses: Mapping[str, Use] = field(default_factory=dict)
    clock: int = 0  # messages tallied

    # Only `chosen` needs these two, so they are not stored.
    ranked: Sequence[tuple[str, float]] = ()  # the best names first, each with its tokens
    inner: Mapping[str, Collection[str]] = field(default_factory=dict)  # the ranked names inside each name

    # A stored tally is loaded by this on demand, because it is large and only the next fold needs it.
    unread: Callable[[], Tally] | None = None

    def read(self) -> Tally:
        """Returns a loaded copy, because the conversation may release this tally while it is in use."""
        unread = self.unread
        return unread() if unread else replace(self)

    def release(self) -> None:
        self.uses, self.ranked, self.inner, self.unread = {}, (), {}, None


def tally(
    base: Tally, inherited: Iterable[str], folded: Iterable[MessageUses], share: int, count: Count
) -> Tally:
    """Adds the messages that are being folded to `base`, and ranks the names for an index of `share` tokens.

    `inherited` holds the names of the previous index, which stand in for `base` if that is empty.
    """
    base = base.read()
    uses, clock = dict(base.uses or dict.fromkeys(inherited, _INHERITED)), base.clock
    for parts in folded:
        clock += 1
        for in_part in parts:
            for name, use in in_part.items():
                uses[name] = uses.get(name, _UNUSED).then(use, clock)
    odds = {name: _odds_of(name, use, clock) for name, use in uses.items()}

    # A rough order by length spares counting the tokens of every name. More names are ranked than can fit,
    # because `chosen` skips those that the view shows.
    rough = sorted(uses, key=lambda name: ((len(name) + 4) / odds[name], name))
    remembered = rough[: 300 + min(share, 15_000)]
    worthy = (name for name in rough if _is_worth_listing(name, uses[name]))
    candidates = list(islice(worthy, 300 + min(share, 5_000)))
    counted = dict(base.ranked)
    tokens = {name: counted.get(name) or _tokens_of(name, count) for name in candidates}
    inner = _inner_names(candidates)
    candidates.sort(key=lambda name: _price(name, inner.get(name, ()), tokens, odds))
    ranked = [(name, tokens[name]) for name in candidates]
    return Tally({name: uses[name] for name in remembered}, clock, ranked, inner)


def _is_worth_listing(name: str, use: Use) -> bool:
    """A name that came once among dozens is what a search or a listing happened to print."""
    if use.mentions + use.repeats <= 1 and use.salience <= _AMONG_DOZENS and not use.calls:
        return False
    return not is_built_in(name)


def _price(name: str, inner: Sequence[str], tokens: Mapping[str, float], odds: Mapping[str, float]) -> float:
    """Returns the tokens that a name costs for each chance that it is used. The cheapest name is the best.

    A listed name replaces the names inside it, as `src/cart.py` does `cart.py`. Those that are cheaper are
    listed before it, so it pays only for the tokens that it adds. It gains the odds of the others.
    """
    own_price = tokens[name] / odds[name]
    cheaper = [piece for piece in inner if tokens[piece] / odds[piece] < own_price]
    gained = odds[name] + sum(odds[piece] for piece in inner if piece not in cheaper)
    already_paid = max((tokens[piece] for piece in cheaper), default=0)
    price = max(tokens[name] - already_paid, 1) / gained
    return max([price, *(tokens[piece] / odds[piece] for piece in cheaper)])


def _tokens_of(name: str, count: Count) -> float:
    """Counts four copies, because rounding each name up would waste a tenth of the index's share."""
    return max(count(f" {name}" * 4) - 0.5, 1) / 4


def _inner_names(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Maps each name that contains other names to those names."""
    known = set(names)
    lengths_by_start = defaultdict[str, set[int]](set)
    for name in names:
        lengths_by_start[name[:SHORTEST]].add(len(name))
    found = {}
    for name in names:
        pieces = [
            name[at : at + length]
            for at in range(len(name) - SHORTEST + 1)
            if (lengths := lengths_by_start.get(name[at : at + SHORTEST]))
            for length in lengths
            if at + length <= len(name)
        ]
        if inner := known.intersection(pieces) - {name}:
            found[name] = tuple(sorted(inner))  # A set's order would differ between processes.
    return found


# Choosing


def most_tokens(tallied: Tally) -> int:
    """The tokens of an index that lists every name."""
    return round(sum(tokens + 1 for _, tokens in tallied.ranked)) + 4 * len(_HEADINGS)


def chosen(tallied: Tally, in_view: Iterable[str], share: int, count: Count) -> tuple[str, ...]:
    """Returns the best names that fit in `share` tokens, in the order in which they are written.

    A name is left out if one that is `in_view` or chosen contains it.
    """
    shown = set(with_pieces(in_view))
    taken: dict[str, float] = {}  # the tokens of each name
    left = float(share)
    for name, tokens in tallied.ranked:
        if left < 2:
            break
        if name in shown:
            continue
        inner = tallied.inner.get(name, ())
        needed = tokens - sum(taken.get(piece, 0) for piece in inner)
        if needed <= left:
            for piece in inner:
                taken.pop(piece, None)
            shown.update(inner)
            taken[name] = tokens
            left -= needed

    # Headings and line ends take room too, so the last names are dropped until the text fits.
    while taken:
        text = written(taken)
        excess = float(count(text) - share)
        if excess <= 0:
            return read(text)
        while taken and excess > 0:
            _, tokens = taken.popitem()
            excess -= max(tokens, 1)
    return ()


# The index as text

_HEADINGS = MappingProxyType({FILES: "Files and folders:", SYMBOLS: "Symbols:", IDS: "Ids:", URLS: "URLs:"})
_WRITTEN_NAME = regex(r'"([^"\n]+)"|(\S+)')


def written(names: Iterable[str]) -> str:
    """Writes a heading for each kind of name, and a line for each folder.

    Every path is written in full, because a model copies a path more reliably than it joins one.
    """
    folders: dict[int, dict[str, list[str]]] = {}  # by kind
    for name in sorted(names):
        kind = kind_of(name)
        folder = name[: max(name.rfind("/"), name.rfind("\\")) + 1] if kind == FILES else ""
        folders.setdefault(kind, {}).setdefault(folder, []).append(f'"{name}"' if " " in name else name)
    lines = []
    for kind in sorted(folders):
        lines.append(_HEADINGS[kind])
        lines += (" ".join(group) for _, group in sorted(folders[kind].items()))
    return "\n".join(lines)


def read(text: str) -> tuple[str, ...]:
    """Returns the names in a written index, in its order. The headings may be missing."""
    lines = (line for line in text.split("\n") if line.strip() not in _HEADINGS.values())
    return tuple(quoted or bare for line in lines for quoted, bare in _WRITTEN_NAME.findall(line))
