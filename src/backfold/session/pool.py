"""Holds many conversations, and finds a request's: by its name, or else by the rules in `labels.py`."""

from __future__ import annotations

import math
import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from heapq import nlargest
from itertools import islice
from typing import Any
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from backfold import providers
from backfold.core.learned import Learned
from backfold.core.turn import Turn
from backfold.providers.base import Provider
from backfold.session.config import Runtime
from backfold.session.driver import Driver, is_heavy
from backfold.session.held import Held, Labelled, Named
from backfold.store import lookup, records, retention
from backfold.store.lookup import Candidates, with_whole_keys
from backfold.store.retention import Retention
from backfold.store.scope import Scope
from backfold.transcript import labels
from backfold.transcript.labels import Match, Sender, Tip
from backfold.transcript.request import Request
from backfold.transcript.seal import Seal
from backfold.transcript.succession import Recent, opened, turn_ends
from backfold.transcript.transcript import Transcript, read_entry
from backfold.waiting import Waits, after_forks, aside

MOST_BYTES = 256 << 20  # of all conversations' last requests
_LEAST_BYTES = 16 << 10  # what a conversation costs, however small its request
_MOST_STORED = 1_000  # conversations in memory, where a store can bring one back
_CHECKED = 4  # the best candidates, whose rows are also read from the store
_TAIL = 16  # messages in which to look for the last request's model turn


class Caller(Struct, frozen=True):
    """Who is asking, as far as the front can tell."""

    scope: Scope  # requests are matched only within it
    form: Provider
    size: int  # bytes, roughly
    # The id under which a new conversation is stored. It is given only where the scope is one user's.
    name: str | None = None
    on_loop: bool = False  # others share the caller's event loop, so heavy work is kept off it
    branches: bool = False  # subagents share the scope's name, and each needs a conversation of its own
    # Whom its access token says that it is for. This stays the same when the token is replaced.
    token_subject: bytes | None = None

    @property
    def is_owned(self) -> bool:
        return bool(self.scope.owner or self.name)

    @property
    def wider_scope(self) -> Scope:
        """The scope with all its earlier tokens. Anyone can claim to be in it, so it grants nothing."""
        return replace(self.scope, tenant=self.token_subject) if self.token_subject else self.scope


class Pool:
    def __init__(self, runtime: Runtime, forget_after: float = math.inf) -> None:
        self.runtime = runtime
        self._forget_after = forget_after
        self._least_bytes = MOST_BYTES // _MOST_STORED if runtime.store_client else _LEAST_BYTES
        self.named = Named(runtime, MOST_BYTES, self._least_bytes)
        self._start_empty()
        after_forks(self._start_empty)

    def _start_empty(self) -> None:
        """A forked process also starts empty, since another thread may have held the lock."""
        self._made: WeakSet[Driver] = WeakSet()  # also those that are forgotten, while their jobs run
        self._lock = threading.Lock()
        self._labelled = Labelled(MOST_BYTES)

    def find(self, caller: Caller, request: Any) -> Waits[tuple[Driver, Turn]]:
        """The request's conversation, which may be a new one. The request becomes that one's latest."""
        store_client, scope = self.runtime.store_client, caller.scope
        if scope.name:
            return (yield from self._find_named(caller, request))
        read, heavy = yield from self._read(caller, request)
        if store_client and (scope.tenant or caller.name):
            yield from store_client.probe()
            own = Scope(id=caller.name) if caller.name else scope
            read = yield from with_whole_keys(read, store_client, store_client.lane(), own)
        recent, sender = Recent(read.transcript), Sender.of(read, caller.wider_scope.tenant)
        stored = Candidates()
        if store_client and scope.tenant:
            with self._lock:
                matches = self._matches(caller, recent, sender, stored)
            known = [one.tip for one in nlargest(_CHECKED, matches, lambda one: one.closeness)]
            search = partial(lookup.candidates, scope, recent, known)
            stored = (yield from store_client.read(store_client.lane(), search)) or stored
        return (
            yield from aside(partial(self._label, caller, read, recent, sender, stored, heavy), heavy=heavy)
        )

    def latest(self, caller: Caller, request: Any) -> Waits[tuple[Driver | None, Request]]:
        """A conversation in memory whose latest request these messages start with. Nothing changes."""
        if caller.scope.name:
            driver = yield from self._named(caller, request)
            read, drivers = replace(driver.latest, given=caller.form).read(request), [driver]
        else:
            read, _ = yield from self._read(caller, request)
            keys = [read.transcript.keys[end] for end in turn_ends(read.transcript, 2)]
            with self._lock:
                drivers = [held.driver for held in self._labelled.near(caller.scope, keys)]
        for driver in drivers:
            if (last := driver.state.learned.last) and read.transcript.has(last.length, last.key):
                return driver, read
        return None, read

    def drivers(self) -> list[Driver]:
        with self._lock:
            return [held.driver for held in self._labelled.by_label.values()] + self.named.drivers()

    def drain(self, seconds: float | None) -> Waits[bool]:
        """False if a summary is still running."""
        elapsed = self.runtime.clock.elapsed
        deadline = elapsed() + (seconds or 0)
        for driver in self._alive():
            if not (yield from driver.wait(None if seconds is None else max(deadline - elapsed(), 0))):
                return False
        if client := self.runtime.store_client:
            yield from client.flush()
        return True

    def delete(self, name: str, owner: str) -> Waits[int]:
        """An empty name stands for all of that owner's conversations."""
        held = self._erase(lambda scope, _: scope.is_of(name, owner))
        if not (client := self.runtime.store_client):
            return held
        yield from client.flush()
        return len((yield from client.must(partial(retention.delete_of, name, owner))))

    def prune(self, limits: Retention) -> Waits[int]:
        now = self.runtime.clock.now()
        if not (client := self.runtime.store_client):
            return self._erase(lambda _, used_at: used_at < retention.oldest(limits.given, now))
        ids = set((yield from client.must(lambda store: retention.prune(store, limits, now))))
        self._forget_all({driver for driver in self._alive() if driver.id in ids})
        self.named.forget_pins(lambda scope, _: scope.id in ids)
        return len(ids)

    def forget_idle(self) -> None:
        with self._lock:
            self._forget()

    def close(self) -> Waits[None]:
        for driver in self._alive():
            driver.cancel(for_good=True)
        self.named = Named(self.runtime, MOST_BYTES, self._least_bytes)
        self._start_empty()
        if self.runtime.store_client:
            yield from self.runtime.store_client.close()

    def _alive(self) -> list[Driver]:
        with self._lock:
            return [*self._made, *self.named.drivers()]

    def _erase(self, unwanted: Callable[[Scope, float], bool]) -> int:
        """Returns how many conversations there were."""
        drivers = {driver for driver in self._alive() if unwanted(driver.scope, driver.used_at)}
        used = [driver.scope for driver in drivers if driver.state.learned.last or driver.state.pins]
        self._forget_all(drivers)
        return len(used) + len(self.named.forget_pins(unwanted).difference(used))

    def _forget_all(self, drivers: set[Driver]) -> None:
        with self._lock:
            for held in [held for held in self._labelled.by_label.values() if held.driver in drivers]:
                self._labelled.drop(held)
        for driver in drivers:
            driver.forget()
            self.named.forget(driver)

    def _find_named(self, caller: Caller, request: Any) -> Waits[tuple[Driver, Turn]]:
        driver = yield from self._named(caller, request)
        turn = yield from driver.read(request, caller.form, on_loop=caller.on_loop, size=caller.size)
        self.named.keep(driver, driver.size())
        return driver, turn

    def _named(self, caller: Caller, request: Any) -> Waits[Driver]:
        """The first history that comes under a name has that name's conversation. Others are its branches."""
        scope, form = caller.scope, caller.form
        driver = self.named.driver(scope, form)
        if not caller.branches:
            return driver
        entries = (read_entry(form, one, at)[0] for at, one in enumerate(providers.unpack(request, form)[1]))
        opening = next((entry.key for entry in entries if entry.message.role != "system"), b"")
        if (yield from driver.opening()) in (b"", opening):
            return driver
        return self.named.driver(Scope.named(scope.name, scope.owner, scope.tenant, opening.hex()[:16]), form)

    def _read(self, caller: Caller, request: Any) -> Waits[tuple[Request, bool]]:
        """Returns the request, read with the likeliest earlier one as a cache, and whether it is heavy."""
        form, messages = caller.form, providers.unpack(request, caller.form)[1]
        heavy = caller.on_loop and is_heavy(caller.size, len(messages))

        def keys(indexes: Iterable[int], wanted: Callable[[str], bool]) -> Iterator[bytes]:
            entries = (read_entry(form, messages[index], index)[0] for index in indexes)
            return (entry.key for entry in entries if wanted(entry.message.role))

        def likeliest() -> tuple[Request, list[int]]:
            turns = keys(reversed(range(len(messages))[-_TAIL:]), lambda role: role == "model")
            opening = islice(keys(range(len(messages)), lambda role: role != "system"), 1)
            for key in (key for some in (turns, opening) for key in some):
                with self._lock:
                    near = [held.driver.latest for held in self._labelled.near(caller.scope, [key])]
                if near := [one for one in near if one.given is form]:
                    best = max(near, key=lambda one: one.transcript.likeness(messages))
                    return best, best.transcript.differences(messages)
            blank = self.runtime.config.blank(form, "owner" if caller.is_owned else "anyone")
            return blank, list(range(len(messages)))

        cache, changed = yield from aside(likeliest, heavy=heavy)
        heavy = caller.on_loop and is_heavy(caller.size, len(messages), len(changed))
        return (yield from aside(partial(cache.read, request, changed), heavy=heavy)), heavy

    def _label(
        self,
        caller: Caller,
        request: Request,
        recent: Recent,
        sender: Sender,
        stored: Candidates,
        heavy: bool,
    ) -> tuple[Driver, Turn]:
        """Picks or makes the conversation under one lock, so that two requests never continue one tip."""

        def asked_under_another(key: bytes, label: str) -> bool:
            in_memory = self._labelled.asked_under_another(caller.scope, key, label)
            return in_memory or stored.asked_under_another(key, label)

        number = int.from_bytes(os.urandom(4))
        with self._lock:
            self._forget()
            found, is_alone = labels.closest(self._matches(caller, recent, sender, stored))
            held = self._labelled.by_label.get(found.tip.label) if found else None
            if found is None or not self._may_continue(caller, held):
                same = False
            elif caller.name and found.turns:  # the application has said that this is one conversation
                same = True
            else:
                same = is_alone and found.keeps_label(asked_under_another, owned=caller.is_owned)
            label = found.tip.label if found and same else os.urandom(8).hex()
            asked_before = asked_under_another(request.transcript.keys[-1], label)
            tip = labels.next_tip(label, request.transcript, sender, found, asked_before=asked_before)
            tip.note_answer(number, given=True)
            if not tip.relayed:
                self._labelled.note_asked(caller.scope, tip)
            if held and same:
                driver = held.driver
                self._labelled.drop(held)
            else:
                scope = replace(caller.scope, id=caller.name or "")
                driver = Driver(caller.name or label, self.runtime, scope, caller.form)
                self._made.add(driver)
                if not same:  # with the same label, it loads itself from the store
                    self._inherit(driver, caller, request, recent, found, stored)
            driver.latest, driver.tip = request.as_cache(), tip
            self._keep(driver, tip, caller)
        turn = Turn(request, heavy=heavy, number=number)
        turn.stamp = stored.heads[label].stamp if label in stored.heads else None
        turn.needs_reply = not tip.relayed or bool(found and found.edited)
        if found and same and not caller.name:
            turn.trims = not found.tip.stored.starts(request.transcript)
        return driver, turn

    def _may_continue(self, caller: Caller, held: Held | None) -> bool:
        """Whether the caller may keep the label. With nothing `held`, only the store has it."""
        if held:
            return held.driver.scope.tenant == caller.scope.tenant
        # With the store down, the process that holds it would never learn that we have answered it too.
        return not (self.runtime.store_client and self.runtime.store_client.problem)

    def _near(self, caller: Caller, keys: Iterable[bytes]) -> list[Held]:
        """The conversations under these keys, also those of the caller's earlier tokens.

        Another token counts only once the provider has taken it. Else a forged one could spoil views.
        """
        near = self._labelled.near(caller.wider_scope, keys)
        return [
            one for one in near if one.driver.was_answered or one.driver.scope.tenant == caller.scope.tenant
        ]

    def _matches(self, caller: Caller, recent: Recent, sender: Sender, stored: Candidates) -> list[Match]:
        latest = {}
        for label, tip in stored.tips.items():
            held = self._labelled.by_label.get(label)
            # Ours is the newer one, unless another process has taken a turn since or has gone another way.
            if (
                held
                and held.tip.requests >= tip.requests
                and (held.tip == tip or labels.match(tip, recent, sender))
            ):
                tip = held.tip
            latest[label] = labels.match(tip, recent, sender)

        def among(keys: Iterable[bytes]) -> list[Match]:
            tips = (held.tip for held in self._near(caller, keys) if held.tip.label not in latest)
            return list(
                filter(None, [*(labels.match(tip, recent, sender) for tip in tips), *latest.values()])
            )

        close = among(recent.transcript.keys[end] for end in turn_ends(recent.transcript, 2))
        usual = any(one.succession and not one.edited and one.turns <= 1 for one in close)
        return close if usual else among(_all_keys(recent))

    def _inherit(
        self,
        driver: Driver,
        caller: Caller,
        request: Request,
        recent: Recent,
        found: Match | None,
        stored: Candidates,
    ) -> None:
        """Gives a new conversation the folds that it can use, and what is known of its client."""
        transcript, preamble = request.transcript, request.preamble.hash

        def usable_from(held: Held) -> Callable[[Seal], bool]:
            if held.driver.scope.tenant == caller.scope.tenant:
                return lambda seal: seal.admits(transcript, preamble)
            return lambda seal: seal.is_held_by(transcript, preamble)

        def worth(held: Held) -> tuple[int, int, bool]:
            furthest = next(filter(usable_from(held), held.driver.state.seals()), None)
            is_found = bool(found and held.tip is found.tip)
            return furthest.length if furthest else 0, _common(held, transcript), is_found

        parent = max(self._near(caller, _all_keys(recent)), key=worth, default=None)
        if parent and _common(parent, transcript) >= opened(transcript):
            driver.inherit(parent.driver, transcript, usable_from(parent))
        if found and (before := self._learned_by(found.tip.label, stored)):
            ours = driver.state.learned
            if found.is_same_client:
                driver.state.learned = before.inherited(successor=True)
            elif found.turns or found.changes <= {"tail", "history"}:
                # This is enough to notice a client whose changes void its summaries.
                ours.last, ours.waste, ours.cache = before.last, before.waste, replace(before.cache)

    def _learned_by(self, label: str, stored: Candidates) -> Learned | None:
        held, tip = self._labelled.by_label.get(label), stored.tips.get(label)
        if held and not (tip and tip.requests > held.tip.requests):
            return held.driver.state.learned
        return records.learned_in(stored.heads[label].state) if label in stored.heads else None

    def _keep(self, driver: Driver, tip: Tip, caller: Caller) -> None:
        last, entries = tip.last, driver.latest.transcript.entries
        turn = entries[last.settled - 1].key if entries else b""  # by which `_read` finds its cache
        keys = {(caller.wider_scope, key) for key in (last.opening, last.round, last.settled_key)}
        keys |= {(caller.scope, key) for key in (last.opening, turn, last.settled_key)}
        size, now = max(caller.size, self._least_bytes), self.runtime.clock.now()
        self._labelled.keep(Held(driver, tip, size, now, keys))

    def _forget(self) -> None:
        self._labelled.forget(self.runtime.clock.now() - self._forget_after)


def _all_keys(recent: Recent) -> list[bytes]:
    """Every key under which an earlier request of the same user may be filed."""
    transcript = recent.transcript
    opening = [entry.key for entry in transcript.entries[: opened(transcript)][-1:]]
    return [*(transcript.keys[end] for end in recent.ends), *recent.rounds, *opening]


def _common(held: Held, transcript: Transcript) -> int:
    keys = held.driver.latest.transcript.keys
    return (
        bisect_left(range(len(keys)), True, key=lambda length: not transcript.has(length, keys[length])) - 1
    )
