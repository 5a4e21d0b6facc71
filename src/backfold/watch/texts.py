"""Every text of a conversation that can still be had, and where it stands in the latest view."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from backfold.core.rewrite import Fold
from backfold.errors import RedactionError
from backfold.providers.message import Part
from backfold.providers.plain import plain
from backfold.recall.archive import Original
from backfold.store import records
from backfold.store.reading import Listed
from backfold.store.records import StoredEdit
from backfold.store.store import Item
from backfold.transcript.notes import noted_in
from backfold.transcript.request import Request
from backfold.transcript.transcript import Entry, Place

Where = Literal["frozen", "memory", "active", "cleared", "shortened", "stripped", "folded", "dropped"]


@dataclass(frozen=True, slots=True)
class Text:
    """One part of a message."""

    message: str  # the prefix key after it, or "system" or "memory"
    position: int
    number: int | None  # of its message in the latest request
    original: Original
    where: Where
    fold: bytes = b""  # the key of the one that took it
    shown: str | None = None  # what the view has in its place


@dataclass(frozen=True, slots=True)
class Stored:
    """What the store has."""

    listed: Listed
    items: Sequence[Item]  # all its messages, the oldest first
    held: Sequence[Item]  # those that the client's history still stands for
    data: Mapping[bytes, bytes]  # by hash
    fold_keys: Sequence[bytes]
    fold: Fold | None
    edits: Mapping[Place, StoredEdit]


@dataclass(frozen=True, slots=True)
class Texts:
    all: list[Text]  # the oldest first
    missing: int  # messages in view that are neither stored nor in this process's memory


@dataclass(frozen=True, slots=True)
class _Message:
    key: bytes
    entry: Entry
    index: int | None = None
    fold: bytes = b""


def texts_of(stored: Stored, live: Request | None) -> Texts:
    """The store has only what was folded or edited. The rest is in `live`, the last request."""
    listed, fold = stored.listed, stored.fold
    messages = _stored(stored)
    length = listed.latest.messages if listed.latest else 0
    known = {message.index for message in messages if message.index is not None}
    texts = [Text("memory", 0, None, _own(fold.texts[0]), "memory")] if fold else []
    if live and live.transcript.has(*listed.about.reach):
        transcript = live.transcript
        wanted = [index for index in range(min(length, len(transcript))) if index not in known]
        try:
            system = transcript.cleaned(
                "\n\n".join(transcript.form.system_texts(plain(live.envelope.system)))
            )
            messages += [_Message(transcript.keys[at + 1], transcript.redacted[at], at) for at in wanted]
        except RedactionError:
            system, wanted = "", []
        texts += [Text("system", 0, None, _own(system), "frozen")] if system else []
        known.update(wanted)
    noted = {*noted_in(message.entry for message in messages if message.index is not None)}
    frozen = fold.start if fold and not listed.about.last else listed.about.frozen
    messages.sort(key=lambda one: -1 if one.index is None else one.index)
    texts += (text for message in messages for text in _parts(message, stored, noted, frozen))
    return Texts(texts, max(length - len(known), 0))


def _stored(stored: Stored) -> list[_Message]:
    about, folds = stored.listed.about, set(stored.fold_keys)
    entries = records.entries_of(records.load_message(stored.data[item.hash]) for item in stored.items)
    by_key = {item.key: item for item in stored.held}
    indexes, key = {}, about.reach[1] if about.last else stored.fold.key if stored.fold else b""
    for index in reversed(range(about.reach[0] if about.last else stored.fold.cut if stored.fold else 0)):
        if key in by_key:
            indexes[key], key = index, by_key[key].parent
    takers, taker = dict[bytes, bytes](), b""
    for item in reversed(stored.held):  # each line is in order, and an earlier one ends in its fold
        beyond = item.key in indexes and not (stored.fold and indexes[item.key] < stored.fold.cut)
        takers[item.key] = taker = b"" if beyond else item.key if item.key in folds else taker
    # An edit early in the history stores all that follows it again.
    seen, found = {item.hash for item in stored.held}, []
    for item, entry in zip(stored.items, entries, strict=True):
        if item.key in by_key or item.hash not in seen:
            seen.add(item.hash)
            found.append(_Message(item.key, entry, indexes.get(item.key), takers.get(item.key, b"")))
    return found


def _parts(message: _Message, stored: Stored, noted: set[str], frozen: int) -> Iterator[Text]:
    entry, index, fold, about = message.entry, message.index, stored.fold, stored.listed.about
    kept = index is not None and (index < frozen or (fold and index in fold.carried))
    taker = b"" if kept else message.fold
    for position, part in enumerate(entry.message.parts):
        original = Original(entry.ref(position), entry.message.role, part, entry.message.author)
        edit = stored.edits.get((index, position)) if index is not None else None
        where: Where
        if edit and edit.kind != "restored":
            where = "shortened" if edit.kind in ("shortened", "paste") else "cleared"
        elif taker or index is None:
            where = "folded" if taker else "cleared" if original.ref in noted else "dropped"
        elif part.kind == "reasoning" and index < about.stripped:
            where = "stripped"
        else:
            where = "frozen" if index < frozen else "active"
        if part.text:
            number, shown = None if index is None else index + 1, edit.shown(part.text) if edit else None
            yield Text(message.key.hex(), position, number, original, where, taker, shown)


def _own(text: str) -> Original:
    return Original("", "system", Part("text", text))
