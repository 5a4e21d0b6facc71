"""A `Rewrite` says how a view differs from its request. A `Layout` measures one, and builds its view."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate, pairwise
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from backfold import providers
from backfold.clients.markers import memory_in, setting_of
from backfold.core import zones
from backfold.core.learned import Calibration, Scale
from backfold.core.policy import Policy
from backfold.core.zones import Frozen, Limits, Thresholds
from backfold.memory.index import Tally
from backfold.memory.section import Given
from backfold.memory.shares import Shares
from backfold.memory.text import Memory, parse
from backfold.memory.voices import Piece, Voices
from backfold.memory.working import Tracked
from backfold.providers.base import MEDIA_NOTE
from backfold.providers.message import Marker, Part
from backfold.providers.models import Window
from backfold.transcript.notes import REPEATED
from backfold.transcript.request import Request
from backfold.transcript.seal import Seal
from backfold.transcript.transcript import Place, Transcript, is_unkeyed, within

_ENDED = "[This call has ended since. The summary above covers its result]"
_EMPTIED = "[The summary above covers the result that stood here]"  # since no message may be empty

EditKind = Literal["cleared", "shortened", "paste", "media", "restored", "repeated"]


class Repeat(Struct, frozen=True, array_like=True):
    """The later output that has a dropped one's lines."""

    place: Place
    key: bytes  # of its message


class Edit(Struct, frozen=True):
    """New content for one result or text, or a note for one piece of media."""

    kind: EditKind
    text: str
    tokens: int
    source: str = ""  # the ref of the part that it was made from, where its text does not show that
    repeat: Repeat | None = None  # of a "repeated" edit


class Fold(Struct, frozen=True, eq=False):
    """Messages from `start` up to `cut` are replaced by the memory text and the `carried` messages."""

    start: int
    cut: int
    key: bytes
    carried: tuple[int, ...]
    memory: Memory
    texts: tuple[str, str]  # without and with the mention of the recall tool
    tokens: tuple[int, int]
    tally: Tally
    budget: int  # of the request that needed it
    seal: Seal
    tracked: Tracked = field(default_factory=Tracked)
    owed: int = 0  # if it was made ahead of its summary: the first message that no summary covers

    def text_for(self, *, recall: bool) -> str:
        """The memory text for a request that offers the recall tool, or does not."""
        return self.texts[1] if recall else self.texts[0]

    def tokens_for(self, *, recall: bool) -> int:
        return self.tokens[1] if recall else self.tokens[0]

    def stands(self, transcript: Transcript, frozen: Frozen) -> bool:
        return stands(transcript, frozen, self.start, self.cut, self.seal)


def stands(transcript: Transcript, frozen: Frozen, start: int, cut: int, seal: Seal) -> bool:
    """Whether this request may use a summary, and a round still starts where that ends."""
    return start == frozen.end and transcript.is_cut(cut) and seal.admits(transcript, frozen.preamble)


def in_view(place: Place, fold: Fold | None) -> bool:
    return fold is None or place[0] >= fold.cut or place[0] in fold.carried


class Rewrite(Struct, frozen=True):
    """All by which a view differs from its request. It is false if it has neither a fold nor an edit."""

    fold: Fold | None = None
    edits: Mapping[Place, Edit] = field(default_factory=dict)
    stale: int = 0  # reasoning before this message was signed over another prefix

    def __bool__(self) -> bool:
        return bool(self.fold or self.edits)

    @property
    def reach(self) -> int:
        """How many leading messages hold all that it replaces."""
        return max([self.fold.cut if self.fold else 0, *(index + 1 for index, _ in self.edits)])


class Layout(Struct, frozen=True):
    """One request, ready to be measured or built under any rewrite."""

    transcript: Transcript
    frozen: Frozen
    binds_reasoning: bool  # a change to the view makes the reasoning after it invalid
    needs_lead: bool  # see `lead`
    has_recall: bool  # the request offers the recall tool
    scale: Scale
    limits: Limits
    policy: Policy
    suffix_of: Callable[[bytes], str] | None = None  # set where a store can serve recall
    has_session: bool = True  # the application can reach the conversation as a `Session`

    @classmethod
    def of(
        cls, request: Request, policy: Policy, window: Window | None, learned: Calibration | None = None
    ) -> Layout:
        transcript, envelope, learned = request.transcript, request.envelope, learned or Calibration()
        scale = Scale(learned, transcript.form.density(envelope.model) if request.estimated else 1.0)
        budget = zones.budget_of(request, window, learned, scale)
        frozen = zones.frozen_zone(transcript, policy, request.preamble)
        point = window.compacts_at if window else 0
        limits = zones.limits(
            budget, frozen.tokens, scale, policy, estimated=request.estimated, compacts_at=point
        )
        binds = envelope.binds_reasoning or learned.binds_reasoning
        has_recall = request.preamble.has_recall
        return cls(transcript, frozen, binds, envelope.needs_lead, has_recall, scale, limits, policy)

    @property
    def opens_refs(self) -> bool:
        """Whether anything can open a `ref:`. If nothing can, one would only cost tokens and mislead.

        The model can, with the recall tool. A store can, for a tool that the request need not show. A
        `Session` can, in `recall`, and to get the originals back if its caller stores a view.
        """
        return self.has_recall or self.suffix_of is not None or self.has_session

    @property
    def voices(self) -> Voices:
        return Voices(self.transcript.entries, self.policy.is_observation, self.transcript.has_calls)

    @property
    def redacted(self) -> Voices:
        """The voices for all that a summarizer, the memory text or a store gets."""
        return replace(self.voices, entries=self.transcript.redacted)

    def inherited(self) -> Memory:
        """The memory text of a stored view, read back."""
        if not self.frozen.inherited or self.frozen.host is None:
            return Memory()
        parts = self.transcript.redacted[self.frozen.host].message.parts
        blocks = (memory_in(part.text) for part in parts if part.slot == self.frozen.inherited_slot)
        block = next(filter(None, blocks), "")
        return parse(block) if block else Memory()

    def opening(self, *, redacted: bool = True) -> list[Piece]:
        """The frozen zone's user messages. Unkeyed text is left out, since other users may share the fold."""
        pieces = (self.redacted if redacted else self.voices).read(self.frozen.live, self.frozen.end)
        return [one for one in pieces if one.entry.message.role == "user" and not is_unkeyed(one.part)]

    def given(self, *, redacted: bool = True) -> Given:
        opening = self.opening(redacted=redacted)
        blocks = {setting_of(one.text)[0]: one.text for one in opening if one.voice in ("client", "appended")}
        return Given(self.transcript.redacted if redacted else self.transcript.entries, self._carries, blocks)

    def _carries(self, tool: str) -> bool:
        tools = self.policy.carry_tools
        return self.policy.profile == "support" if tools is None else tool in tools

    @property
    def shares(self) -> Shares:
        return Shares.of(self.limits.room, self.limits.target - self.frozen.tokens, self.limits.recent)

    @property
    def thresholds(self) -> Thresholds:
        limits, tokens = self.limits, self.scale.tokens
        return Thresholds(limits.budget_tokens, tokens(limits.soft), tokens(limits.hard))

    def active(self, rewrite: Rewrite) -> int:
        """The first message after the fold."""
        return rewrite.fold.cut if rewrite.fold else self.frozen.end

    def part(self, place: Place) -> Part:
        self.transcript.tokens_at(place[0])  # this sets the part's `tokens`, if they are not counted yet
        return self.transcript.entries[place[0]].message.parts[place[1]]

    def holds_source(self, place: Place, edit: Edit) -> bool:
        """Whether the request has, at this place, the text that an edit quotes or refers to.

        Equal keys do not show that, since a part that they leave out moves the others.
        """
        entry = self.transcript.entries[place[0]]
        if place[1] >= len(entry.message.parts):
            return False
        if edit.repeat and not self._holds(edit.repeat):
            return False
        if self.transcript.whose != "anyone" or edit.kind in ("media", "restored"):  # those quote keyed text
            return True
        return entry.ref(place[1]) in (edit.source or edit.text)

    def _holds(self, repeat: Repeat) -> bool:
        index, position = repeat.place
        return any(
            entry.key == repeat.key and any(not part.collapsed for part in entry.message.parts[position:][:1])
            for entry in self.transcript.entries[index : index + 1]
        )

    def noted_ref(self, place: Place, noted_at: Place | None = None) -> str:
        """What follows a note: its ref, if anything can open that.

        A long one finds its original in a store with no fold's reference. Stores know the suffixes of edited
        messages only, so a note that stands elsewhere uses its own.
        """
        if not self.opens_refs:
            return ""
        suffix = self.suffix_of(self.transcript.keys[(noted_at or place)[0] + 1]) if self.suffix_of else ""
        return f" ref:{self.transcript.entries[place[0]].ref(place[1])}{suffix}"

    def part_tokens(self, place: Place, rewrite: Rewrite) -> int:
        return (rewrite.edits.get(place) or self.part(place)).tokens

    def revised(
        self, old: Rewrite, fold: Fold | None = None, edits: Mapping[Place, Edit] | None = None
    ) -> Rewrite:
        """`old` with another fold or more edits."""
        fold = fold or old.fold
        edits = {
            place: edit for place, edit in {**old.edits, **(edits or {})}.items() if in_view(place, fold)
        }
        for place, edit in list(edits.items()):
            if edit.repeat and (edit.repeat.place in edits or not in_view(edit.repeat.place, fold)):
                text = "".join(edit.text.rsplit(REPEATED, 1))  # a note must not point at what is gone
                edits[place] = Edit("cleared", text, self.transcript.count(text), edit.source)
        differing = [place[0] for place, edit in edits.items() if old.edits.get(place) is not edit]
        first = 0 if fold is not old.fold else min(differing, default=len(self.transcript))
        return Rewrite(fold, edits, self.stale_after(first, old.stale))

    def stale_after(self, first_change: int, stale: int) -> int:
        """The new `Rewrite.stale` after a change at `first_change`.

        A change makes the reasoning after it stale. Providers accept only an unbroken run of reasoning, so
        the reasoning before the change must go too.
        """
        length = len(self.transcript)
        return length if within(self.transcript.signed, max(first_change, stale), length) else stale

    def size(self, rewrite: Rewrite) -> int:
        """The units of the view."""
        transcript, fold = self.transcript, rewrite.fold
        size = self.frozen.tokens + transcript.tokens(self.active(rewrite))
        if fold:
            size += fold.tokens_for(recall=self.has_recall) + sum(map(transcript.tokens_at, fold.carried))
            if self.frozen.host is None:  # the memory text gets a message of its own
                size += transcript.form.framing[1]
            else:  # it takes the place of any that the host already has
                size -= self.inherited_tokens()
            size -= self._trimmed_tokens(fold, rewrite)
        size -= sum(self.part(place).tokens - edit.tokens for place, edit in rewrite.edits.items())
        for index in self.stripped(rewrite):
            size -= sum(p.tokens for p in transcript.entries[index].message.parts if p.kind == "reasoning")
        return size

    def saves(self, fold: Fold) -> bool:
        """Whether it hides more than it adds. It counts no more of the folded messages than it must."""
        hidden = (
            self.transcript.tokens_at(at) for at in range(fold.start, fold.cut) if at not in fold.carried
        )
        sums = accumulate(hidden, initial=self.inherited_tokens())
        return any(tokens > fold.tokens_for(recall=self.has_recall) for tokens in sums)

    def tokens_from(self, start: int, rewrite: Rewrite) -> int:
        """The units of the messages from `start` on, which must all be in view."""
        edited = (self.part(at).tokens - edit.tokens for at, edit in rewrite.edits.items() if at[0] >= start)
        return self.transcript.tokens(start) - sum(edited)

    def inherited_tokens(self) -> int:
        return self.transcript.count(self.frozen.inherited) if self.frozen.inherited else 0

    def stripped(self, rewrite: Rewrite) -> list[int]:
        """The messages in view that lose their reasoning."""
        if not self.binds_reasoning or not rewrite.stale:
            return []
        signed = self.transcript.signed
        carried = [i for i in rewrite.fold.carried if within(signed, i, i + 1)] if rewrite.fold else []
        in_frozen = within(signed, self.frozen.live, min(self.frozen.end, rewrite.stale))
        return [*in_frozen, *carried, *within(signed, self.active(rewrite), rewrite.stale)]

    def shown(self, cut: int, carried: Collection[int]) -> list[int]:
        """The carried messages, less the items that held only a result which is left out."""
        gone = self._emptied(self._trims(cut, carried)) if self.transcript.form.item_per_message else ()
        return [index for index in carried if index not in gone]

    def _trims(self, cut: int, carried: Collection[int]) -> dict[Place, str]:
        """New texts for the carried results of open calls. An empty one leaves the result out.

        A round that is carried for one open call may hold traces of others, which would mislead the model or
        be rejected. So a result whose call is out of view is left out, and a call that has ended is closed.
        """
        if not carried:
            return {}
        carried, found = set(carried), dict[Place, str]()
        for call in self.transcript.open_calls.values():
            shown = [place for place in call.results if place[0] in carried]
            if call.at >= self.frozen.end and call.at not in carried:
                found |= dict.fromkeys(shown, "")
            elif shown and call.ended and shown[-1] != call.results[-1] and not call.is_answered_from(cut):
                found[shown[-1]] = _ENDED
        return found

    def _emptied(self, trims: Mapping[Place, str]) -> set[int]:
        gone = Counter(index for (index, _), text in trims.items() if not text)
        return {at for at, parts in gone.items() if parts == len(self.transcript.entries[at].message.parts)}

    def _trimmed_tokens(self, fold: Fold, rewrite: Rewrite) -> int:
        form, count, trims = self.transcript.form, self.transcript.count, self._trims(fold.cut, fold.carried)
        if not trims:
            return 0
        _, per_message, per_result = form.framing
        per_emptied = per_message if form.item_per_message else -count(_EMPTIED)
        return per_emptied * len(self._emptied(trims)) + sum(
            self.part_tokens(place, rewrite) - (count(text) if text else -per_result)
            for place, text in trims.items()
        )

    def lead(self, cut: int, *, carried: bool = False) -> list[int]:
        """The earlier round that must stay in view because the round at `cut` needs its signed reasoning.

        A `carried` round may come to open the final turn, since the user's later messages may be folded.
        """
        transcript = self.transcript
        entries = transcript.entries
        first = entries[cut].message
        if not self.needs_lead or self.binds_reasoning or first.signed or not first.follower:
            return []
        signed = within(transcript.signed, self.frozen.end, cut)
        start = within(transcript.starts, 0, signed[-1] + 1)[-1] if signed else cut
        if transcript.form.item_per_message:  # only the reply that follows the reasoning needs it
            ended = any(entry.message.spoken for entry in entries[start:cut])
        else:  # only the final turn is checked, and text after tool results does not start one
            following = pairwise(entries[start : cut + 1 if carried else None])
            ended = any(a.message.role == "model" and b.message.starts_turn for a, b in following)
        if not signed or ended:
            return []
        end = next(index for index in range(start + 1, cut + 1) if transcript.is_cut(index))
        return list(range(start, end)) if transcript.is_cut(start) else []

    def view(self, request: Request, rewrite: Rewrite) -> Any:
        """What to send, in the shape that the caller gave."""
        if not (rewrite or self.stripped(rewrite) or self.frozen.inherited):
            return providers.copied(request.body, request.messages)
        messages = self._messages(request.messages, rewrite)
        if request.body is None:
            return messages
        body = self.transcript.form.finish(request.body, messages)
        spend = request.envelope.spend
        return spend(body, spent) if spend and rewrite.fold and (spent := self._spent(rewrite.fold)) else body

    def _spent(self, fold: Fold) -> int:
        """The tokens that a fold removes of the current turn. Each turn has a fresh task budget.

        Usage is not consulted, since a figure that moved between folds would lose the cache.
        """
        transcript, tokens = self.transcript, 0
        for index in reversed(range(fold.start, len(transcript))):
            if transcript.entries[index].message.starts_turn:
                break
            if not in_view((index, 0), fold):
                tokens += transcript.tokens_at(index)
        return round(tokens * self.scale.density)

    def _messages(self, messages: list[Any], rewrite: Rewrite) -> list[Any]:
        """Untouched messages stay the caller's own objects. Edited ones are new on every turn."""
        form, fold, frozen = self.transcript.form, rewrite.fold, self.frozen
        view = list(messages)
        for place, edit in rewrite.edits.items():
            index, slot = place[0], self.part(place).slot
            if self.part(place).kind == "result":
                view[index] = form.with_result(view[index], slot, edit.text)
            elif edit.text == MEDIA_NOTE:
                view[index] = form.without_media(view[index], slot)
            else:
                view[index] = form.with_words(view[index], slot, edit.text)
        for index in self.stripped(rewrite):
            view[index] = form.without_reasoning(view[index])
        if fold is None:
            return view
        # The memory text takes the first folded cache marker. That one has the longest lifetime, and
        # providers require longer lifetimes to come first.
        marked = within(self.transcript.marked, frozen.end, fold.cut)
        marker = self.transcript.entries[marked[0]].message.marker if marked else None
        text = fold.text_for(recall=self.has_recall)
        between = list(map(form.without_markers, self._carried(view, fold)))
        if frozen.host is None:
            between.insert(0, form.user_message(text, marker))
        else:
            host = view[frozen.host]
            if frozen.inherited:
                host, held = self._without_inherited(host, frozen.host)
                marker = held or marker
            view[frozen.host] = form.with_text(host, text, marker)
        view[frozen.end : fold.cut] = between
        return view

    def _without_inherited(self, host: Any, index: int) -> tuple[Any, Marker | None]:
        """The host without its old memory text, and any cache marker that went with that."""
        form, slot, block = self.transcript.form, self.frozen.inherited_slot, self.frozen.inherited
        text = next(
            part.text
            for part in self.transcript.entries[index].message.parts
            if part.slot == slot and block in part.text
        )
        if text.endswith(block):
            return form.without_tail(host, slot, len(block))
        return form.with_words(host, slot, text.replace(block, "")), None

    def _carried(self, view: list[Any], fold: Fold) -> list[Any]:
        form, trims = self.transcript.form, self._trims(fold.cut, fold.carried)
        carried = {index: view[index] for index in self.shown(fold.cut, fold.carried)}
        # From the end, since removing a block moves those after it.
        for place, text in sorted(trims.items(), reverse=True):
            index, slot = place[0], self.part(place).slot
            if text:
                carried[index] = form.with_last_result(carried[index], slot, text)
            elif index in carried:
                carried[index] = form.without_result(carried[index], slot)
        for index in self._emptied(trims).intersection(carried):
            carried[index] = form.with_text(carried[index], _EMPTIED)
        return list(carried.values())
