"""Which conversation a transcript belongs to, among a bounded number.

An id is not enough: subagents and forks share one, and many runs have none. So a transcript belongs to
the conversation whose last transcript it extends. Any other starts a new one, and so parallel runs
share a session only for as long as they say the same.
"""

from __future__ import annotations

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from backfold import Session
from backfold.integrations._mirror import Entry, Mirror

_MOST_MESSAGES = 100_000  # of all conversations' last transcripts
_LEAST_MESSAGES = 100  # what a conversation costs, however short
_LONGEST_ID = 400


@dataclass(eq=False)
class Conversation:
    root: str  # the id, if there is one, and a hash of the first model turn
    entries: Sequence[Entry] = ()
    marks: list[object] = field(default_factory=list)  # what its next transcript will start with
    # A session has one window, and a conversation may move between models.
    sessions: dict[int | None, Session] = field(default_factory=dict)
    latest: Session | None = None


class Conversations:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_root: dict[str, list[Conversation]] = {}
        self._sizes: OrderedDict[Conversation, int] = OrderedDict()  # the longest unused first
        self._size = 0

    def find(
        self, mirror: Mirror, id: str | None, sources: Sequence[Any], *, advance: bool
    ) -> tuple[Conversation, list[Entry]]:
        """The conversation, and the transcript read. With `advance`, it becomes the conversation's last."""
        root = _root(mirror, id, sources)
        with self._lock:
            known = [other.entries for other in self._by_root.get(root, ())]
        entries = mirror.entries(sources, max(known, key=lambda old: _likeness(old, sources), default=()))
        # Under an id the model's turns tell forks apart, and other hooks are free to edit the rest.
        marks = [entry.mark for entry in entries if id is None or entry.kind == "model"]
        with self._lock:
            extended = (c for c in self._by_root.get(root, ()) if c.marks == marks[: len(c.marks)])
            found = max(extended, key=lambda c: len(c.marks), default=None) or Conversation(root)
            if advance and root:
                found.entries, found.marks = entries, marks if id else marks[: _settled(entries)]
                self._keep(found)
        return found, entries

    def _keep(self, conversation: Conversation) -> None:
        if conversation not in self._sizes:
            self._by_root.setdefault(conversation.root, []).append(conversation)
        size = max(len(conversation.entries), _LEAST_MESSAGES)
        self._size += size - self._sizes.pop(conversation, 0)
        self._sizes[conversation] = size
        while self._size > _MOST_MESSAGES and len(self._sizes) > 1:
            # Its sessions are not closed: a call in flight may be using one.
            oldest, size = self._sizes.popitem(last=False)
            self._size -= size
            self._by_root[oldest.root].remove(oldest)
            if not self._by_root[oldest.root]:
                del self._by_root[oldest.root]


def _root(mirror: Mirror, id: str | None, sources: Sequence[Any]) -> str:
    """Empty before the first model turn, when there is nothing to fold and so nothing to keep."""
    for index, source in enumerate(sources):
        if (entry := mirror.entry(source, index)).kind == "model":
            said = json.dumps(entry.mark, sort_keys=True, default=repr)
            return f"{_fit(id or '')}/{_hash(said)}"
    return ""


def _fit(id: str) -> str:
    """A framework takes ids that a store does not."""
    return id if id.isprintable() and len(id) <= _LONGEST_ID else _hash(ascii(id))


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def _likeness(known: Sequence[Entry], sources: Sequence[Any]) -> int:
    """A cheap guess at how many entries can be used again."""
    length = min(len(known), len(sources))
    return length if known[length - 1].source is sources[length - 1] else 0


def _settled(entries: Sequence[Entry]) -> int:
    """Where the answer to the last model turn ends. Other hooks add notes after it, for one request."""
    end = next(index for index in range(len(entries), 0, -1) if entries[index - 1].kind == "model") + 1
    while end < len(entries) and entries[end].kind == "result":
        end += 1
    return end
