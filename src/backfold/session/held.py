"""The conversations that a pool holds in memory, the least recently used being forgotten first.

`Named` has those that the application names itself, and `Labelled` those that have only our label.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice
from weakref import WeakValueDictionary

from msgspec import Struct

from backfold.providers.base import Provider
from backfold.session.config import Runtime
from backfold.session.driver import Driver
from backfold.store.scope import Scope
from backfold.transcript.labels import Tip
from backfold.waiting import after_forks

_CANDIDATES = 64  # conversations compared for each key; a common opening can have thousands
_ASKED = 10_000  # requests whose labels are remembered
_SEVERAL = ""  # stands for more than one label


class Named:
    def __init__(self, runtime: Runtime, most_bytes: int, least_bytes: int) -> None:
        self._runtime = runtime
        self._most_bytes, self._least_bytes = most_bytes, least_bytes
        self._held: OrderedDict[Scope, tuple[Driver, int]] = OrderedDict()  # least recently used first
        # One that was forgotten is still found while a request or a job uses it.
        self._in_use: WeakValueDictionary[Scope, Driver] = WeakValueDictionary()
        # What is left of those that were forgotten with pins that no store has, and when they were last used.
        self._pins: dict[Scope, tuple[list[str], float]] = {}
        self._size = 0
        self._renew_lock()
        after_forks(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def driver(self, scope: Scope, form: Provider | None = None) -> Driver:
        with self._lock:
            driver = self._in_use.get(scope)
            if driver is None:
                driver = self._in_use[scope] = Driver(scope.id, self._runtime, scope, form)
                if scope in self._pins:
                    driver.take_over_pins(self._pins[scope][0])
            return driver

    def keep(self, driver: Driver, size: int = 0) -> None:
        """Notes that it was used, and forgets the others for which there is no room."""
        with self._lock:
            before = self._drop(driver)
            self._pins.pop(driver.scope, None)
            self._held[driver.scope] = driver, (size := max(size or before, self._least_bytes))
            self._size += size
            while self._size > self._most_bytes and len(self._held) > 1:
                self._drop(oldest := next(iter(self._held.values()))[0])
                if pins := oldest.unstored_pins():
                    self._pins[oldest.scope] = pins, oldest.used_at

    def forget(self, driver: Driver) -> None:
        with self._lock:
            self._drop(driver)

    def forget_pins(self, unwanted: Callable[[Scope, float], bool]) -> set[Scope]:
        """Returns whose they were. `unwanted` is given a conversation's scope, and when it was last used."""
        with self._lock:
            scopes = {scope for scope, (_, used_at) in self._pins.items() if unwanted(scope, used_at)}
            for scope in scopes:
                del self._pins[scope]
            return scopes

    def drivers(self) -> list[Driver]:
        with self._lock:
            return list(self._in_use.values())

    def _drop(self, driver: Driver) -> int:
        size = self._held.pop(driver.scope, (driver, 0))[1]
        self._size -= size
        return size


class Held(Struct, eq=False):
    driver: Driver
    tip: Tip
    size: int
    used_at: float
    keys: set[tuple[Scope, bytes]]  # under which it is filed


class Labelled:
    """Its caller holds the pool's lock."""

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
