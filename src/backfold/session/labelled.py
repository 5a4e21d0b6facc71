"""The conversations in memory that have no id of their own. The caller holds the pool's lock."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from backfold.core.labels import Tip
from backfold.session.driver import Driver
from backfold.store.scope import Scope

_CANDIDATES = 64  # conversations compared for each key; a common opening can have thousands
_ASKED = 10_000  # requests whose labels are remembered
_SEVERAL = ""  # stands for more than one label


class Held(Struct, eq=False):
    driver: Driver
    tip: Tip
    size: int
    used_at: float
    keys: set[tuple[Scope, bytes]]  # under which it is filed


class Labelled:
    def __init__(self, most_bytes: int) -> None:
        self.by_label: OrderedDict[str, Held] = OrderedDict()  # least recently used first
        self._by_key: dict[tuple[Scope, bytes], dict[Held, None]] = {}  # in the same order
        self._asked: OrderedDict[tuple[Scope, bytes], str] = OrderedDict()
        self._size, self._most_bytes = 0, most_bytes

    def near(self, scope: Scope, keys: Iterable[bytes]) -> list[Held]:
        filed = (self._by_key.get((scope, key), {}) for key in keys)
        return list(dict.fromkeys(held for some in filed for held in islice(reversed(some), _CANDIDATES)))

    def keep(self, held: Held) -> None:
        self.by_label[held.tip.label] = held
        self._size += held.size
        for key in held.keys:
            self._by_key.setdefault(key, {})[held] = None

    def drop(self, held: Held) -> None:
        """Forgets a conversation. Its job goes on, since a fork or a request in flight may wait for it."""
        del self.by_label[held.tip.label]
        self._size -= held.size
        for key in held.keys:
            del self._by_key[key][held]
            if not self._by_key[key]:
                del self._by_key[key]

    def forget(self, oldest: float) -> None:
        """Drops those not used since then, and as many more as the memory's bound asks for."""
        while self.by_label:
            held = next(iter(self.by_label.values()))
            if held.used_at > oldest and (self._size <= self._most_bytes or len(self.by_label) == 1):
                return
            self.drop(held)

    def note_asked(self, scope: Scope, tip: Tip) -> None:
        key = scope, tip.last.key
        self._asked[key] = tip.label if self._asked.pop(key, tip.label) == tip.label else _SEVERAL
        if len(self._asked) > _ASKED:
            self._asked.popitem(last=False)

    def asked_under_another(self, scope: Scope, key: bytes, label: str) -> bool:
        """Whether these messages were sent under another label, which may have gone on since."""
        return self._asked.get((scope, key), label) != label
