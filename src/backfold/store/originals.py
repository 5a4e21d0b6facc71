"""A conversation's stored messages. Each names the prefix before it, so with forks they form a tree."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from msgspec.structs import replace

from backfold.core.rewrite import Fold
from backfold.recall.archive import Archive, Original, suffix_in
from backfold.store import legacy, records
from backfold.store.records import StoredMessage
from backfold.store.store import Item, Store
from backfold.transcript.notes import is_edited
from backfold.transcript.transcript import hash_of_unkeyed, is_unkeyed, keys_of

T = TypeVar("T")


class LastRead(Generic[T]):
    """Keeps what was last made of some stored messages, since one search is mostly followed by others.

    It decides nothing about access. Each search first asks the store which messages it may read.
    """

    def __init__(self) -> None:
        self._last: tuple[list[bytes], T] | None = None

    def of(self, items: Sequence[Item], read: Callable[[], T]) -> T:
        last, hashes = self._last, [item.hash for item in items]
        if last is None or last[0] != hashes:
            last = self._last = hashes, read()
        return last[1]

    def forget(self) -> None:
        self._last = None


# Some messages' originals, and a hash of the text in them that prefix keys leave out.
Opened = tuple[list[Original], bytes]


def exported(store: Store, id: str) -> list[StoredMessage]:
    """The messages to export: the oldest line whole, then what each fork, edit or stored view adds."""
    found: list[StoredMessage] = []
    seen: set[bytes] = set()
    for line in [store.items(id, "trimmed"), *_lines(store.items(id, "message"))]:
        items = added_by(line, seen)
        messages = _loaded(store, items)
        for item, message, entry in zip(items, messages, records.entries_of(messages), strict=True):
            parts = entry.message.parts
            # A stored view has our notes for results, and between them the calls, whose ids never recur.
            is_copy = any(map(is_edited, parts)) or (item.hash in seen and any(part.id for part in parts))
            if not (seen and is_copy):
                found.append(message)
        seen.update(item.hash for item in line)
    return found


def added_by(line: list[Item], seen: set[bytes]) -> list[Item]:
    """A line's messages, less those that have only moved. Between new ones, a "yes" is not the old "yes"."""
    known = [item.hash in seen for item in line]
    beside = [at == 0 or known[at - 1] or known[at + 1 : at + 2] == [True] for at in range(len(line))]
    return [item for at, item in enumerate(line) if not (known[at] and beside[at])]


def held(store: Store, id: str, key: bytes) -> list[Item]:
    """The messages up to this prefix key. For a stored view, also those that its memory text stands for."""
    items = store.items(id, "message")
    found = _leading_to(key, items)
    roots = {found[0].parent if found else key}
    if b"" in roots:  # it reaches back to the start, so it is no stored view
        return found
    # Each stored view has another opening, and so a line of its own. Its last fold is the one that was kept.
    for fold in reversed(store.items(id, "fold")):
        if b"" not in roots and (line := _leading_to(fold.parent, items)) and line[0].parent not in roots:
            roots.add(line[0].parent)
            found += line
    return found


def is_stored_view(store: Store, id: str, key: bytes) -> bool:
    """Its opening holds a memory text, and so was never stored."""
    line = _leading_to(key, store.items(id, "message"))
    return bool(line[0].parent if line else key)


def opened_by(
    store: Store, reference: str, query: str, last: LastRead[Opened]
) -> tuple[str, list[Original]] | None:
    """What a recall tool outside the session may search, and whose that is. None if the store does not know.

    `reference` is a fold's, or a long ref. It may be empty if the query is a long ref. Either opens only text
    that everyone who was shown it has sent, and so nothing that came later.
    """
    for suffix in filter(None, map(suffix_in, (query, reference))):
        for holder in store.holders(suffix):
            items = store.items(holder, "message")
            if end := _key_of(suffix, store.suffixes(store.tenant(holder)), items):
                return holder, _keyed(_opened(store, holder, _leading_to(end, items), last)[0])
    for holder in store.holders(reference) or [legacy.holder_of(reference)]:
        if fold := _fold_with(reference, holder, store):
            return holder, _replaced_by(fold, holder, store, last)
    last.forget()  # its conversation may have been deleted
    return None


def _opened(store: Store, holder: str, line: list[Item], last: LastRead[Opened]) -> Opened:
    def read() -> Opened:
        entries = records.entries_of(_loaded(store, items))
        unkeyed = [hash for entry in entries if (hash := keys_of(entry.message)[1])]
        return Archive.of(entries).originals(), hash_of_unkeyed(unkeyed)

    items = _unerased(store, holder, line)
    return last.of(items, read)


def _fold_with(reference: str, holder: str, store: Store) -> Fold | None:
    given = reference.encode("utf-8", "replace")
    for item in reversed(store.items(holder, "fold")):
        fold = records.load_fold(store.contents([item.hash])[0], len)[0]
        if given and hmac.compare_digest(fold.memory.reference.encode(), given):
            return fold
    return None


def _replaced_by(fold: Fold, holder: str, store: Store, last: LastRead[Opened]) -> list[Original]:
    line = _leading_to(fold.key, store.items(holder, "message"))[fold.start - fold.cut :]
    originals, unkeyed = _opened(store, holder, line, last)
    # A label may have passed from one user to another, so the seal must vouch for the stored unkeyed text.
    is_vouched_for = unkeyed == fold.seal.zone if fold.seal.zone else store.is_owned(holder)
    return originals if is_vouched_for else _keyed(originals)


def _keyed(originals: list[Original]) -> list[Original]:
    """Without the text that prefix keys leave out, which may be another user's."""
    keyed = (one for one in originals if one.role != "system" and not is_unkeyed(one.part))
    return [replace(one, author="") if one.author else one for one in keyed]


def _unerased(store: Store, id: str, items: list[Item]) -> list[Item]:
    """A conversation with its own id goes on when its caller erases a message. Any other starts anew."""
    head = store.head(id)
    if not (head and (line := records.line_in(head.state))):
        return items
    kept = {item.hash for item in held(store, id, line[0])}
    return [item for item in items if item.hash in kept]


def _key_of(secret: str, made_from: Callable[[bytes], str], items: list[Item]) -> bytes | None:
    given, keys = secret.encode("utf-8", "replace"), (item.key for item in items)
    return next((key for key in keys if hmac.compare_digest(made_from(key).encode(), given)), None)


def _leading_to(key: bytes, items: list[Item]) -> list[Item]:
    by_key, line = {item.key: item for item in items}, []
    while key in by_key:
        line.append(by_key[key])
        key = by_key[key].parent
    return line[::-1]


def _lines(items: list[Item]) -> list[list[Item]]:
    first_child, keys = {item.parent: item for item in reversed(items)}, {item.key for item in items}
    lines, taken = [], set()
    for item in sorted(items, key=lambda item: item.parent in keys):  # those with no parent first
        line = []
        while item.key not in taken:
            taken.add(item.key)
            line.append(item)
            item = first_child.get(item.key, item)
        if line:
            lines.append(line)
    return sorted(lines, key=lambda line: min(item.number for item in line))


def _loaded(store: Store, items: Iterable[Item]) -> list[StoredMessage]:
    return list(map(records.load_message, store.contents([item.hash for item in items])))
