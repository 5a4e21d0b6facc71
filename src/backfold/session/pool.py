"""Holds many conversations, and finds the one that a request belongs to, by `core/identity.py`'s rules."""

from __future__ import annotations

import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from heapq import nlargest
from itertools import islice
from typing import Any
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from backfold import formats
from backfold.core import identity, zones
from backfold.core.identity import Follower, Seals, Speaker, Tip
from backfold.core.policy import Policy
from backfold.core.request import Request
from backfold.core.state import Learned
from backfold.core.succession import Recent, opened, turn_ends
from backfold.core.transcript import Transcript, read_entry
from backfold.session.driver import Driver
from backfold.session.inputs import Arrival, Services, is_heavy
from backfold.session.named import Named
from backfold.session.unnamed import Held, Unnamed
from backfold.stores import lookup, records, retention
from backfold.stores.collapsed import with_whole_keys
from backfold.stores.retention import Retention
from backfold.stores.scope import Scope
from backfold.stores.store import Head
from backfold.waiting import Waits, around_forks, aside

MOST_BYTES = 256 << 20  # of all conversations' last requests
_LEAST_BYTES = 16 << 10  # what a conversation costs, however small its request
_MOST_STORED = 1_000  # conversations in memory, where a store can bring one back
_CHECKED = 4  # the best candidates, whose rows are also read from the store
_TAIL = 16  # messages in which to look for the last request's model turn


class Caller(Struct, frozen=True):
    """Who is asking, as far as the front can tell."""

    scope: Scope  # requests are matched only within it
    blank: Request  # an empty request with the caller's format and counter
    policy: Policy
    size: int  # bytes, roughly
    # The id under which a new conversation is stored. It is given only where the scope is one user's.
    name: str | None = None
    on_loop: bool = False  # others share the caller's event loop, so heavy work is kept off it
    branches: bool = False  # subagents share the scope's name, and each needs a conversation of its own
    kin: bytes | None = None  # the same for all tenants that may be this one under an earlier token


class Pool:
    def __init__(self, services: Services, forget_after: float) -> None:
        self.services = services
        self._forget_after = forget_after
        self._least_bytes = MOST_BYTES // _MOST_STORED if services.store_client else _LEAST_BYTES
        self._start_empty()
        around_forks(None, self._start_empty)

    def _start_empty(self) -> None:
        """A forked process does so too, since it has its parent's locks and jobs but not their threads."""
        self.named = Named(self.services, MOST_BYTES, self._least_bytes)
        self._made: WeakSet[Driver] = WeakSet()  # also those that are forgotten, while their jobs run
        self._lock = threading.Lock()
        self._unnamed = Unnamed(MOST_BYTES)

    def find(self, caller: Caller, request: Any) -> Waits[tuple[Driver, Arrival]]:
        """The request's conversation, which may be a new one. The request becomes that one's latest."""
        store_client, scope = self.services.store_client, caller.scope
        if scope.name:
            return (yield from self._find_named(caller, request))
        read, heavy = yield from self._read(caller, request)
        heads: dict[str, Head] = {}
        unused_id = os.urandom(8).hex()
        if store_client and (scope.tenant or caller.name):
            yield from store_client.probe()
            own = Scope(id=caller.name) if caller.name else scope
            read = yield from with_whole_keys(read, store_client, store_client.lane(), own)
        recent, speaker = Recent(read.transcript), identity.speaker_of(read, scope.tenant)
        if store_client and scope.tenant:
            with self._lock:  # another process may have taken these further
                likely = nlargest(
                    _CHECKED, self._followers(caller, recent, speaker, {}), lambda one: one.rank
                )
            known = [one.tip.conversation for one in likely]
            search = partial(lookup.candidates, scope, recent, speaker, known)
            heads, unused_id = (yield from store_client.read(store_client.lane(), search)) or (
                heads,
                unused_id,
            )
        settle = partial(self._settle, caller, read, recent, speaker, heads, unused_id, heavy)
        return (yield from aside(settle, heavy=heavy))

    def latest(self, caller: Caller, request: Any) -> Waits[tuple[Driver | None, Request]]:
        """The one conversation in memory whose latest request these messages start with. Nothing changes."""
        if caller.scope.name:
            driver = yield from self._named(caller, request)
            read, last = (
                replace(driver.latest, given=caller.blank.given).read(request),
                driver.state.learned.last,
            )
            return driver if last and read.transcript.has(last.length, last.key) else None, read
        read, _ = yield from self._read(caller, request)
        transcript = read.transcript
        with self._lock:
            near = self._unnamed.near(
                caller.scope, [transcript.keys[end] for end in turn_ends(transcript, 2)]
            )
        extended = [
            held.driver
            for held in near
            if transcript.has(held.tip.last.length, held.tip.last.key)
            and identity.unkeyed(transcript, held.tip.last.settled) == held.tip.unkeyed
        ]
        return extended[0] if len(extended) == 1 else None, read

    def drivers(self) -> list[Driver]:
        with self._lock:
            return [held.driver for held in self._unnamed.by_id.values()] + self.named.drivers()

    def drain(self, seconds: float | None) -> Waits[bool]:
        """False if a summary is still running."""
        elapsed = self.services.clock.elapsed
        deadline = elapsed() + (seconds or 0)
        for driver in self._alive():
            if not (yield from driver.wait(None if seconds is None else max(deadline - elapsed(), 0))):
                return False
        if client := self.services.store_client:
            yield from client.flush()
        return True

    def delete(self, name: str, owner: str) -> Waits[int]:
        """An empty name stands for all of that owner's conversations."""
        held = self._erase(lambda driver: driver.scope.is_of(name, owner))
        if not (client := self.services.store_client):
            return held
        yield from client.flush()
        return len((yield from client.must(partial(retention.delete_of, name, owner))))

    def prune(self, limits: Retention) -> Waits[int]:
        now = self.services.clock.now()
        if not (client := self.services.store_client):
            return self._erase(lambda driver: driver.used_at < retention.oldest(limits.given, now))
        ids = set((yield from client.must(lambda store: retention.prune(store, limits, now))))
        self._erase(lambda driver: driver.id in ids)
        return len(ids)

    def forget_idle(self) -> None:
        with self._lock:
            self._forget()

    def close(self) -> Waits[None]:
        for driver in self._alive():
            driver.cancel(for_good=True)
        self._start_empty()
        if self.services.store_client:
            yield from self.services.store_client.close()

    def _alive(self) -> list[Driver]:
        with self._lock:
            return [*self._made, *self.named.drivers()]

    def _erase(self, unwanted: Callable[[Driver], bool]) -> int:
        drivers = set(filter(unwanted, self._alive()))
        used = sum(bool(driver.state.learned.last or driver.state.pins) for driver in drivers)
        with self._lock:
            for held in [held for held in self._unnamed.by_id.values() if held.driver in drivers]:
                self._unnamed.drop(held)
        for driver in drivers:
            driver.forget()
            self.named.forget(driver)
        return used

    def _find_named(self, caller: Caller, request: Any) -> Waits[tuple[Driver, Arrival]]:
        driver = yield from self._named(caller, request)
        arrival = yield from driver.read(
            request, caller.blank.given, on_loop=caller.on_loop, size=caller.size
        )
        self.named.keep(driver, driver.size())
        return driver, arrival

    def _named(self, caller: Caller, request: Any) -> Waits[Driver]:
        """The first history that comes under a name has that name's conversation. Others are its branches."""
        scope, form = caller.scope, caller.blank.transcript.form
        driver = self.named.driver(scope, caller.blank)
        if not caller.branches:
            return driver
        entries = (read_entry(form, one, at)[0] for at, one in enumerate(formats.unpack(request, form)[1]))
        opening = next((entry.key for entry in entries if entry.message.role != "system"), b"")
        if (yield from driver.opening()) in (b"", opening):
            return driver
        return self.named.driver(
            Scope.named(scope.name, scope.owner, scope.tenant, opening.hex()[:16]), caller.blank
        )

    def _read(self, caller: Caller, request: Any) -> Waits[tuple[Request, bool]]:
        """Returns the request, read with the likeliest earlier one as a cache, and whether it is heavy."""
        form, messages = caller.blank.transcript.form, formats.unpack(request, caller.blank.given)[1]
        heavy = caller.on_loop and is_heavy(caller.size, len(messages))

        def keys(indexes: Iterable[int], wanted: Callable[[str], bool]) -> Iterator[bytes]:
            entries = (read_entry(form, messages[index], index)[0] for index in indexes)
            return (entry.key for entry in entries if wanted(entry.message.role))

        def likeliest() -> tuple[Request, list[int]]:
            turns = keys(reversed(range(len(messages))[-_TAIL:]), lambda role: role == "model")
            opening = islice(keys(range(len(messages)), lambda role: role != "system"), 1)
            for key in (key for some in (turns, opening) for key in some):
                with self._lock:
                    near = [held.driver.latest for held in self._unnamed.near(caller.scope, [key])]
                if near := [one for one in near if one.given is form]:
                    best = max(near, key=lambda one: one.transcript.likeness(messages))
                    return best, best.transcript.differences(messages)
            return caller.blank, list(range(len(messages)))

        cache, changed = yield from aside(likeliest, heavy=heavy)
        heavy = caller.on_loop and is_heavy(caller.size, len(messages), len(changed))
        return (yield from aside(partial(cache.read, request, changed), heavy=heavy)), heavy

    def _settle(
        self,
        caller: Caller,
        request: Request,
        recent: Recent,
        speaker: Speaker,
        heads: dict[str, Head],
        id: str,
        heavy: bool,
    ) -> tuple[Driver, Arrival]:
        """Picks or makes the conversation under one lock, so that two requests never continue one tip."""
        transcript, trusted = request.transcript, caller.name is not None
        start = zones.frozen_zone(transcript, caller.policy, request.preamble).end
        with self._lock:
            self._forget()
            found, same = identity.predecessor(self._followers(caller, recent, speaker, heads))
            same = same or bool(trusted and found and found.turns)
            stranger = not (same or (found and found.proof))
            earlier = self._before_rotation(caller, request, recent) if stranger else None
            found = earlier or found
            ever_sent = self._ever_sent(request, None if stranger else found) if caller.kin else None
            id = (
                found.tip.conversation
                if found and same
                else os.urandom(8).hex()
                if id in self._unnamed.by_id
                else id
            )
            tip = identity.next_tip(id, os.urandom(8), transcript, speaker, found)
            if earlier:  # so only a token that the provider has answered can pass folds on again
                tip.proof = None
            seals = None if trusted else Seals(transcript, start, identity.users(speaker, found), tip.proof)
            erases = bool(found and same and not found.holds_derived and not trusted)
            arrival = Arrival(request, tip, seals, heads.get(id), erases, heavy)
            if held := self._unnamed.by_id.get(id):
                self._unnamed.drop(held)
            if held and held.tip.birth == tip.birth:
                driver = held.driver
            else:
                scope = replace(caller.scope, id=caller.name or "")
                driver = Driver(caller.name or id, caller.blank, self.services, scope)
                self._made.add(driver)
                if earlier:
                    other = self._unnamed.by_id[earlier.tip.conversation].driver
                    driver.inherit(other, replace(arrival, seals=None))
                    driver.state.learned = other.state.learned.inherited(successor=True)
                elif not same:  # or else the conversation is in the store, and loads itself
                    self._inherit(driver, caller.scope, arrival, recent, found, heads)
            driver.latest = request.as_cache()
            self._keep(driver, tip, caller, ever_sent)
        return driver, arrival

    def _followers(
        self, caller: Caller, recent: Recent, speaker: Speaker, heads: dict[str, Head]
    ) -> list[Follower]:
        stored = {}
        for id, head in heads.items():
            with suppress(*records.DAMAGE):
                tip, held = records.load(head.tip or b"", Tip), self._unnamed.by_id.get(id)
                # Ours is the newer unless another process has taken a turn since.
                newer = held and held.tip.birth == tip.birth and held.tip.requests >= tip.requests
                stored[id] = held.tip if held and newer else tip

        def among(keys: Iterable[bytes]) -> list[Follower]:
            tips = {
                held.tip.conversation: held.tip for held in self._unnamed.near(caller.scope, keys)
            } | stored
            found = (
                identity.follower(tip, recent, speaker, trusted=bool(caller.name)) for tip in tips.values()
            )
            return list(filter(None, found))

        close = among(recent.transcript.keys[end] for end in turn_ends(recent.transcript, 2))
        usual = any(one.succession and not one.edited and one.turns <= 1 for one in close)
        return close if usual else among(_all_keys(recent))

    def _before_rotation(self, caller: Caller, request: Request, recent: Recent) -> Follower | None:
        """A conversation under an earlier token. The request may copy its folds, but never continues it."""
        passing = []
        for held in self._unnamed.near(_kin_of(caller), _all_keys(recent)) if caller.kin else ():
            if (tenant := held.driver.scope.tenant) != caller.scope.tenant:
                found = identity.follower(held.tip, recent, identity.speaker_of(request, tenant))
                if found and identity.outlives_token(request, found, held.ever_sent):
                    passing.append(found)
        return max(passing, key=lambda one: one.rank, default=None)

    def _ever_sent(self, request: Request, found: Follower | None) -> bytes | None:
        """`found` is a conversation whose folds the request may use without having sent their text."""
        held = found and self._unnamed.by_id.get(found.tip.conversation)
        if found and not (
            held and held.tip is found.tip and identity.holds_all(request, held.tip, held.ever_sent)
        ):
            return None
        return identity.all_text(request, len(request.transcript))

    def _inherit(
        self,
        driver: Driver,
        scope: Scope,
        arrival: Arrival,
        recent: Recent,
        found: Follower | None,
        heads: dict[str, Head],
    ) -> None:
        before = found.tip.conversation if found and found.is_successor else ""
        # The parent shares the longest prefix with the request. In a tie, the one that it follows wins.
        near = self._unnamed.near(scope, _all_keys(recent))
        transcript = recent.transcript
        parent = max(
            near, key=lambda held: (_common(held, transcript), held.tip.conversation == before), default=None
        )
        if parent and _common(parent, transcript) >= opened(transcript):
            driver.inherit(parent.driver, arrival)
        with suppress(*records.DAMAGE):
            if held := self._unnamed.by_id.get(before):
                learned = held.driver.state.learned.inherited(successor=True)
            elif head := heads.get(before):
                learned = records.load(head.state or b"", Learned)
            else:
                return
            # Two rounds in common may be chance. They are enough to notice a client's edits, and no more.
            guess = found and found.edited and not found.proof
            driver.state.learned = (
                replace(driver.state.learned, last=learned.last, waste=learned.waste) if guess else learned
            )

    def _keep(self, driver: Driver, tip: Tip, caller: Caller, ever_sent: bytes | None) -> None:
        last, entries = tip.last, driver.latest.transcript.entries
        turn = entries[last.settled - 1].key if entries else b""  # by which `_read` finds its cache
        keys = {(caller.scope, key) for key in (last.opening, turn, last.round, last.settled_key)}
        keys |= {(_kin_of(caller), last.settled_key)} if ever_sent else set()
        size, now = max(caller.size, self._least_bytes), self.services.clock.now()
        self._unnamed.keep(Held(driver, tip, size, now, keys, ever_sent))

    def _forget(self) -> None:
        self._unnamed.forget(self.services.clock.now() - self._forget_after)


def _kin_of(caller: Caller) -> Scope:
    return replace(caller.scope, tenant=caller.kin)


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
