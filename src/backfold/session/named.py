"""The pool's conversations that the application names itself."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from weakref import WeakValueDictionary

from backfold.session.driver import Driver
from backfold.session.inputs import Services
from backfold.store.scope import Scope
from backfold.transcript.request import Request
from backfold.waiting import after_forks


class Named:
    def __init__(self, services: Services, most_bytes: int, least_bytes: int) -> None:
        self._services = services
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

    def driver(self, scope: Scope, blank: Request) -> Driver:
        with self._lock:
            driver = self._in_use.get(scope)
            if driver is None:
                driver = self._in_use[scope] = Driver(scope.id, blank, self._services, scope)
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
