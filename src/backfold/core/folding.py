"""Planning a fold before its summary is written, and making the fold afterwards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from hashlib import sha256
from itertools import accumulate
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from backfold.core import carrying
from backfold.core.edits import repeats
from backfold.core.rewrite import Fold, Layout, Rewrite, stands
from backfold.memory import index, notices, record, steps, words
from backfold.memory.excerpts import Excerpts
from backfold.memory.index import Tally
from backfold.memory.names import Finder
from backfold.memory.section import Given
from backfold.memory.shares import Shares, Wants, divide
from backfold.memory.text import Memory, standing_pins, summary_lines
from backfold.memory.voices import Piece
from backfold.memory.working import Gathered, Tracked, updated
from backfold.providers.base import Provider
from backfold.providers.plain import Json
from backfold.recall.archive import Archive
from backfold.text import Count
from backfold.transcript.seal import Seal
from backfold.transcript.transcript import Entry

DIGEST = "digest"  # the name of the summarizer, where the record stands alone
# A fold costs a call and a cold cache, so it must save this share of the room, or half of it in a full view.
_WORTHWHILE = 0.12
_FEW_ROUNDS = 4  # The work in hand needs these, so the memory text gives way to them.
_WITH_REPEATS = 2  # times as many tokens as may stay
_MARGIN = 20  # tokens by which lines may count differently once they are joined
_RECORDED = 0.3  # of what is folded, the most by which the record grows
_LIKE_BEFORE = 0.25  # If no more of the messages in view have changed, the index is not chosen again.
_FRAME = Memory(names=("-",), record=((0, "-"),), opening_past=True, current="quoted").render(recall=True)


class FollowUp(Struct, frozen=True):
    """The view that was last sent, to which the request for a summary is appended."""

    form: Provider
    request: Json  # a private copy of the last view
    tokens: int  # of that
    room: int  # the tokens that the window leaves for the instruction and the answer
    length: int  # the transcript's messages that it stands for
    turns: int  # the model's turns at its end that stay in view
    landmark: Piece | None  # a text or call in the first of those, which tells the model where to stop


class Plan(Struct, frozen=True):
    """All that a summary job needs. It shares nothing that later turns change."""

    start: int
    cut: int
    key: bytes
    zone: Sequence[Entry]  # the compress zone
    pieces: Sequence[Piece]  # the zone's, with the originals of outputs that a stored view lacks
    unread: Sequence[Piece]  # for the summarizer: the zone's, after any that were folded without a summary
    first_unread: int
    active: Sequence[Entry]
    in_view: Sequence[Entry]  # those of the active zone that are shown whole
    later: Sequence[Piece]  # the active zone's
    first_new: int  # the first message that the memory text does not already cover
    opening: str  # the user's first request
    memory: Memory  # the one that this fold adds to
    tally: Tally
    gathered: Callable[[], Gathered]  # what it adds to
    given: Given
    shares: Shares
    spare: int  # the tokens that the memory text may take beyond its shares, or must give up
    refs: bool  # something can open a ref
    recalls: bool  # the request offers recall. Only then is a ref worth its tokens in the record
    tokens: int  # of the zone
    max_tokens: int
    window: int  # the budget in units, which bounds the chunks of a summary
    budget: int  # in tokens
    focus: str | None
    seal: Seal
    follow_up: FollowUp | None = None
    awaited: bool = False  # a request is waiting for it
    system: Sequence[int] = ()  # the system messages that stay in view

    @property
    def name(self) -> bytes:
        return sha256(ascii((self.seal, len(self.zone), self.focus)).encode()).digest()

    def stands(self, layout: Layout) -> bool:
        return stands(layout.transcript, layout.frozen, self.start, self.cut, self.seal)


class Spent(Struct, frozen=True, array_like=True):
    """What a summary took, over all its calls."""

    seconds: float = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False
    written: int = 0  # the tokens that it wrote to the cache

    def event_fields(self) -> dict[str, Any]:
        tokens = {name: value for name, value in asdict(self).items() if name.endswith("_tokens")}
        return tokens | {"duration": self.seconds, "usage_estimated": self.estimated}


class Failure(Struct, frozen=True):
    reason: str
    detail: str | None = None
    spent: Spent | None = None

    @property
    def counts(self) -> bool:
        """Whether it counts towards opening the breaker."""
        return self.reason != "cancelled"


class Written(Struct, frozen=True):
    """A finished summary, with all of its fold that can be made before that lands."""

    summarizer: str | None  # who wrote it, if that is known
    tally: Tally
    memory: Memory  # the new memory text, without the notes that depend on later turns
    shown: frozenset[str]  # the names in it, beside its index
    names: int  # the tokens that are left for the index
    gathered: Gathered
    cached: bool | None = None  # whether a follow-up gave the summary from the cache; None if none was tried
    spent: Spent | None = None

    @classmethod
    def of(cls, plan: Plan, summaries: Sequence[str], summarizer: str | None, count: Count) -> Written:
        """Does the slow part of a fold, so that the turn on which it lands need not."""
        base, shares, finder = plan.memory, plan.shares, Finder()
        tally = index.tally(plan.tally, base.names, map(finder.uses_in, plan.zone), shares.names, count)
        added = [piece for piece in plan.pieces if piece.place[0] >= plan.first_new]
        gathered = plan.gathered().then(added, plan.given)
        needed = gathered.before(plan.later, plan.given).without_carried(plan.system)
        needed = needed if plan.refs else needed.without_refs()
        taken = sum(count(summary_lines(summary)) for summary in summaries)
        wants = _wants(base, taken, plan.tokens, count)
        wants = replace(wants, names=min(wants.names, index.most_tokens(tally)))
        parts = divide(shares, needed, wants, count, plan.spare)
        memory = Memory(
            tuple(summaries),
            base.pins,
            words=parts.words,
            left_out=gathered.left_out + len(gathered.words) - len(parts.words),
            opening_past=base.opening_past or words.asks_anew(added),
            working=parts.working,
            record=record.written(needed.steps, parts.record, count, refs=plan.recalls),
        )
        shown = frozenset(finder.counts_in(memory.render(recall=False)))
        names = index.chosen(tally, shown | finder.shown(plan.in_view), parts.names, count)
        memory = replace(memory, names=names)
        return cls(summarizer, tally, memory, shown, parts.names, gathered)

    @classmethod
    def by_record(cls, plan: Plan, count: Count) -> Written:
        """The digest. With no model to merge earlier summaries, it cuts them if they are far too long."""
        summaries, share = plan.memory.summaries, plan.shares.summaries
        if (taken := sum(map(count, summaries))) > 2 * share:
            summaries = tuple(Excerpts(one, "prose").within(len(one) * share // taken) for one in summaries)
        return cls.of(plan, list(filter(None, summaries)), DIGEST, count)


def choose_cut(layout: Layout, rewrite: Rewrite, target: int, pins: Sequence[str]) -> tuple[int, int]:
    """Where the active zone starts, and how large the view is expected to be then.

    It adds up what any fold would keep, then takes rounds from the end while the view stays under `target`.
    """
    transcript, first = layout.transcript, layout.active(rewrite)
    cuts = transcript.cuts(first)
    if not cuts:
        return len(transcript), layout.size(rewrite)
    shares = layout.shares
    staying = carrying.pictured(layout, rewrite, shares.pictures) | carrying.lasting(layout, cuts[-1])
    system = carrying.system_messages(layout, rewrite, cuts[-1], shares.system)
    size = (
        layout.frozen.tokens
        - layout.inherited_tokens()
        + _memory_tokens(layout, rewrite, cuts[-1], pins)
        + sum(map(transcript.tokens_at, system))
        + sum(staying.values())
    )
    tokens = list(map(transcript.tokens_at, range(first, len(transcript))))
    # Repeats go only at a fold, so one round must be folded. They are not sought far beyond what may stay.
    after = list(accumulate(reversed(tokens), initial=0))[::-1]
    near = [cut for cut in cuts if after[cut - first] > _WITH_REPEATS * (target - size + shares.yielded)]
    if repeated := repeats(layout, rewrite, near[-1] if near else first):
        cuts = [cut for cut in cuts if cut > first]
    for place, edit in {**rewrite.edits, **repeated}.items():
        if place[0] >= first:
            tokens[place[0] - first] -= layout.part(place).tokens - edit.tokens
    for at in (at for at in staying if at >= first):
        tokens[at - first] -= staying[at]
    sizes: dict[int, int] = {}
    end, bare = len(transcript), size
    for cut in reversed(cuts):
        enough = 0 < layout.limits.recent <= size - bare
        size += sum(tokens[cut - first : end - first])
        if sizes and (size > target + (shares.yielded if len(sizes) < _FEW_ROUNDS else 0) or enough):
            break
        sizes[cut], end = size, cut
    # Prefer a cut whose round needs no earlier reasoning, which the fold would have to carry.
    cut = next((cut for cut in reversed(sizes) if not layout.lead(cut)), end)
    lead = (at for at in layout.lead(cut) if transcript.entries[at].message.role == "model")
    lasting = (size for at, size in carrying.lasting(layout, cut).items() if at not in staying)
    return cut, sizes[cut] + sum(transcript.tokens_at(i) for i in lead if i not in staying) + sum(lasting)


def plan(
    layout: Layout,
    rewrite: Rewrite,
    archive: Archive,
    pins: Sequence[str],
    *,
    manual_target: float | None = None,
    least: float | None = None,
    focus: str | None = None,
) -> Plan | None:
    """Plans the next fold. Returns None if it would save too little, which is under `least` if given."""
    frozen, limits = layout.frozen, layout.limits
    size, target = layout.size(rewrite), limits.target
    if manual_target is not None:  # a manual fold shrinks even a view that is already under the target
        target = min(target, frozen.tokens + round(manual_target * (size - frozen.tokens)))
    cut, expected = choose_cut(layout, rewrite, target, pins)
    if size > limits.safe:  # what the view is valid without can give way
        expected -= sum(carrying.optional(layout, cut).values())
    if least is None:
        worthwhile = _WORTHWHILE * limits.room / (2 if size >= limits.hard else 1)
        least = 1 if manual_target is not None or size > limits.safe else worthwhile
    if size - expected < least:
        return None
    return plan_at(layout, rewrite, archive, cut, focus)


def plan_at(layout: Layout, rewrite: Rewrite, archive: Archive, cut: int, focus: str | None) -> Plan:
    transcript, frozen, first = layout.transcript, layout.frozen, layout.active(rewrite)
    zone, limits = transcript.redacted[first:cut], layout.limits
    shares = layout.shares
    fold, given = rewrite.fold, layout.given()
    tracked = fold.tracked.gathered if fold else None
    pieces, first_unread = layout.redacted.read(first, cut, archive.restore), (fold and fold.owed) or first
    return Plan(
        start=frozen.end,
        cut=cut,
        key=transcript.keys[cut],
        zone=zone,
        pieces=pieces,
        unread=[*layout.redacted.read(first_unread, first, archive.restore), *pieces],
        first_unread=first_unread,
        active=transcript.redacted[cut:],
        in_view=_in_view(layout, rewrite, cut),
        later=layout.redacted.read(cut, len(transcript)),
        first_new=_first_new(layout),
        opening="\n".join(piece.text for piece in layout.opening() if piece.voice == "user" and piece.text),
        memory=memory_of(layout, rewrite),
        tally=fold.tally if fold else Tally(),
        gathered=partial(_gathered_anew, layout, first) if tracked is None else lambda: tracked,
        given=given,
        shares=shares,
        spare=_spare(layout, rewrite, cut),
        refs=layout.opens_refs,
        recalls=layout.has_recall,
        tokens=transcript.tokens(first, cut),
        max_tokens=shares.summary_of(transcript.tokens(first_unread, cut)),
        window=limits.budget,
        budget=limits.budget_tokens,
        focus=focus,
        seal=Seal.of(transcript, frozen.preamble, frozen.end, cut, fold.seal if fold else None),
        system=carrying.system_messages(layout, rewrite, cut, shares.system),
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
    later = layout.redacted.read(plan.cut, len(transcript))
    pictured = carrying.pictured(layout, rewrite, plan.shares.pictures)
    rounds = {*layout.lead(plan.cut), *(at for at in pictured if at < plan.cut)}
    rounds.update(carrying.lasting(layout, plan.cut))
    rounds.update(carrying.answers(layout, plan.cut, rounds))
    carried = {*rounds, *carrying.system_messages(layout, rewrite, plan.cut, plan.shares.system)}
    memory, asked_since = written.memory, words.asks_anew(later)
    quoted = any(said.purpose == "request" for said in memory.words)
    current: Literal["below", "quoted", "opening"] | None = None  # where the user's current request stands
    if asked_since:
        current = "below"
    elif quoted:
        current = "quoted"
    elif plan.opening and not notices.has_goal(updated(written.gathered.sections, later, plan.given)):
        current = "opening"
    memory = replace(
        memory,
        pins=standing_pins(memory.pins, pins),
        opening_past=bool(plan.opening) and (memory.opening_past or quoted or asked_since),
        current=current,
        reference=reference_of(plan.key + plan.seal.zone) if reference_of else "",
        kept=len(layout.shown(plan.cut, carried)) if rounds else 0,
    )
    in_view = _in_view(layout, rewrite, plan.cut)
    changes = {entry.key for entry in in_view} ^ {entry.key for entry in plan.in_view}
    if len(changes) > _LIKE_BEFORE * len(in_view) or memory.pins != written.memory.pins:
        finder = Finder()
        shown = written.shown.union(finder.counts_in(" ".join(pins)), finder.shown(in_view))
        memory = replace(memory, names=index.chosen(written.tally, shown, written.names, count))
    return Fold(
        plan.start,
        plan.cut,
        plan.key,
        tuple(sorted(carried)),
        memory,
        *_rendered(memory, count),
        written.tally,
        plan.budget,
        plan.seal,
        Tracked(written.gathered),
    )


def with_late_summary(layout: Layout, fold: Fold, plan: Plan, written: Written) -> Fold:
    """The fold with a summary that came after it. Its text stays until the view next changes anyway."""
    transcript, preamble = layout.transcript, layout.frozen.preamble
    seal = Seal.of(transcript, preamble, fold.start, fold.cut, fold.seal)
    return replace(
        fold,
        memory=replace(fold.memory, summaries=written.memory.summaries),
        owed=plan.cut if plan.cut < fold.cut else 0,
        seal=seal.widened(transcript, preamble, plan.seal.length, view=bool(plan.seal.view)),
    )


def with_needed(layout: Layout, fold: Fold, also: Collection[int] = ()) -> Fold:
    """The fold with the calls that have been answered since. An open call may have been too much to carry."""
    if not (missing := carrying.needed(layout, fold.cut).union(also).difference(fold.carried)):
        return fold
    return _carrying(layout, fold, missing.union(fold.carried))


def carries_more_than_needed(layout: Layout, fold: Fold) -> bool:
    """Whether it holds open calls or loaded tools that the view is valid without."""
    return not carrying.optional(layout, fold.cut).keys().isdisjoint(fold.carried)


def with_only_needed(layout: Layout, fold: Fold) -> Fold:
    """Without the open calls, loaded tools and pictures that the view is valid without."""
    entries = layout.transcript.entries
    system = (at for at in fold.carried if entries[at].message.role == "system")
    needed = {*system, *carrying.needed(layout, fold.cut), *layout.lead(fold.cut)}
    lighter = _carrying(layout, fold, needed)
    return fold if set(fold.carried) <= set(lighter.carried) else lighter


def _carrying(layout: Layout, fold: Fold, carried: set[int]) -> Fold:
    carried.update(carrying.answers(layout, fold.cut, carried))
    memory = replace(fold.memory, kept=len(layout.shown(fold.cut, carried)))
    return with_memory(replace(fold, carried=tuple(sorted(carried))), memory, layout.transcript.count)


def inherited(layout: Layout) -> Fold | None:
    """The memory text of a stored view, as a fold that replaces no round."""
    transcript, start = layout.transcript, layout.frozen.end
    if not layout.frozen.inherited or not (cuts := transcript.cuts(start)):
        return None
    memory, cut = layout.inherited(), cuts[0]
    texts = _rendered(memory, transcript.count)
    seal = Seal.of(transcript, layout.frozen.preamble, start, cut, None)
    return Fold(start, cut, seal.key, tuple(range(start, cut)), memory, *texts, Tally(), 0, seal)


def with_memory(fold: Fold, memory: Memory, count: Count) -> Fold:
    texts, tokens = _rendered(memory, count)
    return replace(fold, memory=memory, texts=texts, tokens=tokens)


def with_less_memory(layout: Layout, rewrite: Rewrite, most: int) -> Rewrite:
    """The rewrite without its index, and with only as much of its record as fits a view of `most` units.

    The next fold builds both again.
    """
    fold, count = rewrite.fold, layout.transcript.count
    if not fold:
        return rewrite

    def showing(memory: Memory) -> Rewrite:
        return rewrite if memory == fold.memory else layout.revised(rewrite, with_memory(fold, memory, count))

    memory = replace(fold.memory, names=())
    if (excess := layout.size(showing(memory)) - most) > 0:
        tokens = record.tokens_of(memory.record, count) - excess - _MARGIN
        memory = replace(memory, record=record.written(steps.shown_in(memory), tokens, count))
    return showing(memory)


def memory_of(layout: Layout, rewrite: Rewrite) -> Memory:
    return rewrite.fold.memory if rewrite.fold else layout.inherited()


def _in_view(layout: Layout, rewrite: Rewrite, cut: int) -> list[Entry]:
    edited = {at for at, _ in rewrite.edits}
    return [entry for at, entry in enumerate(layout.transcript.redacted[cut:], cut) if at not in edited]


def _rendered(memory: Memory, count: Count) -> tuple[tuple[str, str], tuple[int, int]]:
    bare, with_recall = memory.texts()
    return (bare, with_recall), (count(bare), count(with_recall))


def _wants(memory: Memory, summaries: int, folded: int, count: Count) -> Wants:
    """The index and the record grow by only a share of what is folded, so that every fold saves much."""
    recorded = record.tokens_of(memory.record, count)
    return Wants(
        summaries, count(index.written(memory.names)) + folded // 10, recorded + int(folded * _RECORDED)
    )


def _spare(layout: Layout, rewrite: Rewrite, cut: int) -> int:
    """What the target leaves. Below zero it is bounded, or one large round would empty the record."""
    fold, transcript, limits = rewrite.fold, layout.transcript, layout.limits
    carried = {*(fold.carried if fold else ()), *layout.lead(cut), *carrying.lasting(layout, cut)}
    older = sum(map(transcript.tokens_at, carried))
    staying = layout.tokens_from(cut, rewrite) + older
    pins = sum(map(transcript.count, memory_of(layout, rewrite).pins))
    fixed = layout.frozen.tokens - layout.inherited_tokens() + transcript.count(_FRAME) + pins
    spare = max(limits.target - fixed - layout.shares.total - staying, -layout.shares.yielded - older)
    return min(spare, 0) if limits.recent else spare


def _memory_tokens(layout: Layout, rewrite: Rewrite, cut: int, pins: Sequence[str]) -> int:
    """About the size of the memory text, if the fold were to end at `cut`."""
    count, memory, shares = layout.transcript.count, memory_of(layout, rewrite), layout.shares
    start = layout.active(rewrite)
    folded = layout.transcript.tokens(start, cut)
    summaries = sum(count(summary_lines(one)) for one in (*memory.summaries, "")) + shares.summary_of(folded)
    wants = _wants(memory, min(shares.summaries, summaries), folded, count)
    fixed = count(_FRAME) + sum(map(count, standing_pins(memory.pins, pins)))
    # The record takes all the room that it may, so after a long zone there is no need to read that here.
    if wants.summaries + min(wants.names, shares.names) + wants.record >= shares.total:
        return fixed + shares.total
    first = _first_new(layout)
    added = [piece for piece in layout.redacted.read(start, cut) if piece.place[0] >= first]
    # What the last fold shows is enough to go by, and is the same after a restart.
    gathered = Gathered.shown_in(memory).then(added, layout.given())
    gathered = gathered.without_carried(carrying.system_messages(layout, rewrite, cut, shares.system))
    return fixed + wants.summaries + divide(shares, gathered, wants, count).tokens


def _first_new(layout: Layout) -> int:
    """A stored view repeats the messages that its fold carried, and they are older than its memory text."""
    return layout.frozen.end + layout.inherited().kept


def _gathered_anew(layout: Layout, end: int) -> Gathered:
    """All that is known up to `end`, for a fold that did not keep its own, such as a stored one."""
    return Gathered.shown_in(layout.inherited()).then(
        layout.redacted.read(_first_new(layout), end), layout.given()
    )
