"""A conversation's stored messages. Each names the prefix before it, so with forks they form a tree."""

from __future__ import annotations

import hmac
from collections import defaultdict
from collections.abc import Iterable

from backfold.core.clearing import is_edited
from backfold.core.reference import conversation_of
from backfold.stores import reading, records
from backfold.stores.records import StoredMessage
from backfold.stores.store import Item, Store


def exported(store: Store, id: str) -> list[StoredMessage]:
    """The oldest line whole, and then what each fork, edit or stored view adds to it."""
    found: list[StoredMessage] = []
    seen: set[bytes] = set()
    for line in _lines(store.items(id, "message")):
        messages = _loaded(store, (item for item in line if item.hash not in seen))
        edited = (any(map(is_edited, entry.message.parts)) for entry in records.entries_of(messages))
        found += [one for one, ours in zip(messages, edited, strict=True) if not ours] if seen else messages
        seen.update(item.hash for item in line)
    return found


def recallable(store: Store, reference: str) -> list[StoredMessage] | None:
    """What leads up to the reference's fold, and what follows from it. None for an unknown reference."""
    id = conversation_of(reference)
    if not reading.conversation(store, id):
        return None
    references, given = store.references(id), reference.encode("utf-8", "replace")
    keys = reading.fold_keys(store, id)
    first = next((key for key in keys if hmac.compare_digest(references.of(key).encode(), given)), None)
    if first is None:
        return None
    items = store.items(id, "message")
    by_key, children = {item.key: item for item in items}, _children(items)
    before, key = [], first
    while key in by_key:
        before.append(by_key[key])
        key = by_key[key].parent
    after = list(children[first])
    for item in after:  # which grows
        after += children[item.key]
    return _loaded(store, [*reversed(before), *after])


def _lines(items: list[Item]) -> list[list[Item]]:
    children, keys = _children(items), {item.key for item in items}
    lines, taken = [], set()
    for item in sorted(items, key=lambda item: item.parent in keys):  # those with no parent first
        line = []
        while item.key not in taken:
            taken.add(item.key)
            line.append(item)
            item = next(iter(children[item.key]), item)
        lines += [line] if line else []
    return sorted(lines, key=lambda line: min(item.number for item in line))


def _children(items: list[Item]) -> defaultdict[bytes, list[Item]]:
    children = defaultdict(list)
    for item in items:
        children[item.parent].append(item)
    return children


def _loaded(store: Store, items: Iterable[Item]) -> list[StoredMessage]:
    return list(map(records.load_message, store.contents([item.hash for item in items])))
