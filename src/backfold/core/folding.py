"""Planning a fold before its summary is written, and making the fold afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from backfold.core import names, words
from backfold.core.memory import Memory, parse, said_line, summary_lines
from backfold.core.names import Tally
from backfold.core.recall import Archive
from backfold.core.rewrite import Fold, Layout, Rewrite, stands
from backfold.core.text import Count
from backfold.core.transcript import Entry, is_unkeyed
from backfold.core.zones import Limits
from backfold.formats.message import Message

# Shares of the room that the frozen zone leaves.
_SUMMARY = 0.025
_SUMMARIES = 0.10
_MORE_SUMMARIES = 0.15  # if six summaries would not fit otherwise, since merging costs a second call
_WORDS = 0.09
_SYSTEM = 0.10
_WORTHWHILE = 0.05  # a fold costs a call and a cold cache, so it must save this much
_NAMES = 0.09  # a share of the budget, since a large frozen zone does not reduce the need for names
_FRAME = Memory(names=("-",), opening_past=True, current="quoted").render(recall=True)


class Shares(Struct, frozen=True):
    summary: int
    summaries: int
    words: int
    names: int
    system: int

    @classmethod
    def of(cls, limits: Limits) -> Shares:
        room, budget = limits.room, limits.budget
        summary = max(min(round(room * _SUMMARY), 3000), min(256, room // 12), 20)
        return cls(
            summary,
            max(round(room * _SUMMARIES), min(round(room * _MORE_SUMMARIES), 6 * summary), 2 * summary),
            round(room * _WORDS),
            min(round(budget * _NAMES), room // 4, 12_000),
            round(room * _SYSTEM),
        )

    def summary_of(self, zone: int) -> int:
        """The tokens for one zone's summary: fewer for a small zone, more for a huge one."""
        usual = min(self.summary, max(zone // 5, 40))
        return max(usual, min(zone // 24, self.summaries - self.summary, 3 * self.summary))


class Plan(Struct, frozen=True):
    """All that a summary job needs. It shares nothing that later turns change."""

    start: int
    cut: int
    key: bytes
    zone: Sequence[Entry]  # the compress zone
    messages: Sequence[Message]  # the zone's messages, with the originals of outputs that a stored view lacks
    active: Sequence[Entry]
    opening: str
    memory: Memory  # the one that this fold adds to
    tally: Tally
    shares: Shares
    max_tokens: int
    window: int  # units
    budget: int  # tokens
    focus: str | None

    @property
    def name(self) -> bytes:
        return sha256(self.key + ascii((self.start, len(self.zone), self.focus)).encode()).digest()

    def stands(self, layout: Layout) -> bool:
        return stands(layout.transcript, layout.frozen, self.start, self.cut, self.key)


class Failure(Struct, frozen=True):
    reason: str
    detail: str | None = None

    @property
    def counts(self) -> bool:
        """Whether it counts towards opening the breaker."""
        return self.reason != "cancelled"


class Written(Struct, frozen=True):
    summarizer: str | None  # who wrote it; a store of version 1 does not say
    tally: Tally
    memory: Memory  # the part of the new memory text that later turns cannot change
    shown: frozenset[str]  # the names in it

    @classmethod
    def of(cls, plan: Plan, summaries: Sequence[str], summarizer: str | None, count: Count) -> Written:
        """Does the slow part of a fold, so that the turn on which it lands need not."""
        for entry in plan.active:
            names.found_in(entry)
        tally = names.tally(plan.tally, plan.memory.names, plan.zone, plan.shares.names, count)
        base = plan.memory
        said, left_out = words.choose(words.said_in(plan.zone, base.words), plan.shares.words, count)
        memory = Memory(tuple(summaries), base.pins, words=said, left_out=base.left_out + left_out)
        return cls(summarizer, tally, memory, frozenset(names.names_in(memory.render(recall=False))))


def choose_cut(layout: Layout, rewrite: Rewrite, target: int, pins: Sequence[str]) -> tuple[int, int]:
    """Where the active zone starts, and how large the view is expected to be then."""
    transcript, count = layout.transcript, layout.transcript.count
    first = layout.active(rewrite)
    cuts = transcript.cuts(first)
    if not cuts:
        return len(transcript), layout.size(rewrite)
    memory, shares = memory_of(layout, rewrite), Shares.of(layout.limits)
    most = transcript.tokens(first, cuts[-1])
    said = words.said_in(transcript.entries[first : cuts[-1]], memory.words)
    summaries = sum(count(summary_lines(summary)) for summary in (*memory.summaries, ""))
    summaries += shares.summary_of(most)
    size = (
        layout.frozen.tokens
        - layout.inherited_tokens()
        + count(_FRAME)
        + min(shares.summaries, summaries)
        + min(shares.words, sum(count(said_line(one.text[: shares.words * 8])) for one in said))
        + _names_share(memory, shares, most, count)
        + sum(map(count, {*memory.pins, *pins}))
        + sum(map(transcript.tokens_at, _system_messages(layout, rewrite, cuts[-1], shares.system)))
    )
    tokens = list(map(transcript.tokens_at, range(first, len(transcript))))
    for place, edit in rewrite.edits.items():
        if place[0] >= first:
            tokens[place[0] - first] -= layout.part(place).tokens - edit.tokens
    sizes: dict[int, int] = {}
    end = len(transcript)
    for cut in reversed(cuts):
        size += sum(tokens[cut - first : end - first])
        if sizes and size > target:
            break
        sizes[cut], end = size, cut
    # Prefer a cut whose round needs no earlier reasoning, which the fold would have to carry.
    cut = next((cut for cut in reversed(sizes) if not layout.lead(cut)), end)
    lead = (index for index in layout.lead(cut) if transcript.entries[index].message.role == "model")
    return cut, sizes[cut] + sum(map(transcript.tokens_at, lead))


def plan(
    layout: Layout,
    rewrite: Rewrite,
    archive: Archive,
    pins: Sequence[str],
    *,
    manual_target: float | None = None,
    focus: str | None = None,
) -> Plan | None:
    """Plans the next fold. Returns None if it would save too little."""
    frozen, limits = layout.frozen, layout.limits
    size, target = layout.size(rewrite), limits.target
    if manual_target is not None:  # a manual fold shrinks even a view that is already under the target
        target = min(target, frozen.tokens + round(manual_target * (size - frozen.tokens)))
    cut, expected = choose_cut(layout, rewrite, target, pins)
    urgent = manual_target is not None or size > limits.safe
    if size - expected < (1 if urgent else _WORTHWHILE * limits.room):
        return None
    return plan_at(layout, rewrite, archive, cut, focus)


def plan_at(layout: Layout, rewrite: Rewrite, archive: Archive, cut: int, focus: str | None) -> Plan:
    transcript, frozen, first = layout.transcript, layout.frozen, layout.active(rewrite)
    zone, limits = transcript.entries[first:cut], layout.limits
    shares = Shares.of(limits)
    # Users with one opening may share this summary, so the summarizer sees only what is in its key.
    asked = (
        entry.message
        for entry in transcript.entries[frozen.live : frozen.end]
        if entry.message.role == "user"
    )
    texts = (
        part.text
        for message in asked
        for part in message.parts
        if part.kind == "text" and not is_unkeyed(part)
    )
    return Plan(
        start=frozen.end,
        cut=cut,
        key=transcript.keys[cut],
        zone=zone,
        messages=[replace(e.message, parts=list(map(archive.restore, e.message.parts))) for e in zone],
        active=transcript.entries[cut:],
        opening="\n".join(filter(None, map(words.typed, texts))),
        memory=memory_of(layout, rewrite),
        tally=rewrite.fold.tally if rewrite.fold else Tally(),
        shares=shares,
        max_tokens=shares.summary_of(transcript.tokens(first, cut)),
        window=limits.budget,
        budget=limits.budget_tokens,
        focus=focus,
    )


def make_fold(
    layout: Layout,
    rewrite: Rewrite,
    plan: Plan,
    written: Written,
    pins: Sequence[str],
    reference_of: Callable[[bytes], str] | None,
) -> Fold:
    """Builds the fold as it lands, so that it reflects what happened while the summary was written."""
    transcript, count = layout.transcript, layout.transcript.count
    base, active = plan.memory, transcript.entries[plan.cut :]
    said, spoke_since = written.memory.words, bool(words.said_in(active))
    memory = replace(
        written.memory,
        pins=tuple(dict.fromkeys([*base.pins, *pins])),
        opening_past=bool(plan.opening) and (bool(said) or spoke_since or base.opening_past),
        current="below" if spoke_since else "quoted" if said else "opening" if plan.opening else None,
        reference=reference_of(plan.key) if reference_of else "",
    )
    edited = {index for index, _ in rewrite.edits}
    in_view = [entry for index, entry in enumerate(active, plan.cut) if index not in edited]
    folded = transcript.tokens(plan.cut - len(plan.zone), plan.cut)
    share = _names_share(base, plan.shares, folded, count)
    shown = written.shown.union(names.names_in(" ".join(pins)))
    memory = replace(memory, names=names.index(written.tally, in_view, shown, share))
    carried = {
        *_system_messages(layout, rewrite, plan.cut, plan.shares.system),
        *layout.lead(plan.cut),
    }
    return Fold(
        plan.start,
        plan.cut,
        plan.key,
        tuple(sorted(carried)),
        memory,
        *_rendered(memory, count),
        written.tally,
        plan.budget,
    )


def inherited(layout: Layout) -> Fold | None:
    """The memory text of a stored view, as a fold that replaces no round."""
    transcript, start = layout.transcript, layout.frozen.end
    if not layout.frozen.inherited or not (cuts := transcript.cuts(start)):
        return None
    memory, cut = parse(layout.frozen.inherited), cuts[0]
    texts = _rendered(memory, transcript.count)
    return Fold(start, cut, transcript.keys[cut], tuple(range(start, cut)), memory, *texts, Tally(), 0)


def with_memory(fold: Fold, memory: Memory, count: Count) -> Fold:
    texts, tokens = _rendered(memory, count)
    return replace(fold, memory=memory, texts=texts, tokens=tokens)


def memory_of(layout: Layout, rewrite: Rewrite) -> Memory:
    if rewrite.fold:
        return rewrite.fold.memory
    return parse(layout.frozen.inherited) if layout.frozen.inherited else Memory()


def _rendered(memory: Memory, count: Count) -> tuple[tuple[str, str], tuple[int, int]]:
    bare, with_recall = memory.render(recall=False), memory.render(recall=True)
    return (bare, with_recall), (count(bare), count(with_recall))


def _names_share(memory: Memory, shares: Shares, folded: int, count: Count) -> int:
    """The tokens for the name index. It grows by at most a quarter of what is folded."""
    return min(shares.names, count(" ".join(memory.names)) + folded // 4)


def _system_messages(layout: Layout, rewrite: Rewrite, cut: int, share: int) -> list[int]:
    """The system messages that a fold carries, since folding one would cancel its effect.

    Those with settings always stay. The others stay while they fit the share, the newest first, and each text
    only once.
    """
    transcript = layout.transcript
    earlier = rewrite.fold.carried if rewrite.fold else ()
    kept, seen = [], set()
    for index in reversed([*earlier, *range(layout.active(rewrite), cut)]):
        message = transcript.entries[index].message
        if message.role != "system":
            continue
        text = tuple(part.text for part in message.parts)
        if message.settings:
            kept.append(index)
        elif not message.expired and text not in seen and transcript.tokens_at(index) <= share:
            kept.append(index)
            seen.add(text)
            share -= transcript.tokens_at(index)
    return kept
