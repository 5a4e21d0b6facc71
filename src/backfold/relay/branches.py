"""Recognising a conversation by its content.

A request goes to the branch whose last request it extends. Any other request that shares rounds with
a branch (a side request, a fork, a rewind) gets a copy of it, so the original is never disturbed.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from backfold.core.events import View
from backfold.core.feedback import Sent
from backfold.core.policy import Policy
from backfold.core.transcript import Entry, read_entry
from backfold.core.turn import Failure, Turn, Written
from backfold.formats.base import Format
from backfold.formats.models import Window
from backfold.formats.rejections import Rejection
from backfold.session.keeper import Keeper
from backfold.session.link import Link
from backfold.session.runner import Runner
from backfold.session.session import Session
from backfold.session.shelf import Scope
from backfold.session.waiting import Waits
from backfold.summarizers.request import Summarizer

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from backfold.relay.metrics import Metrics

_TWIGS = 16  # of one conversation
_FEW = 4  # messages
_MOST_BYTES = 256 << 20  # of all branches' last requests
_LEAST_BYTES = 16 << 10  # what a branch costs, however small its request
_MOST_STORED = 1_000  # branches, where a store can bring one back


class Branch(Session):
    """A session that can be copied, and told which of several requests in flight an answer is for."""

    _saves_behind = True  # while the upstream works

    def __init__(
        self,
        lookup: Callable[[str], Window | None],
        slots: threading.Semaphore,
        link: Link | None,
        scope: Scope,
        metrics: Metrics | None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._conversation.lookup = lookup
        self._slots = slots
        self._metrics = metrics
        self.family = self.id  # shared by a conversation's copies, and by those with its examples
        self.opening = 0  # messages in the conversation's first request
        if link:
            self._keeper = Keeper(link, self.id, scope, self._ladder, self._lock, self._now)

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def length(self) -> int:
        return len(self._conversation.transcript)

    def breaker_is_open(self, now: float) -> bool:
        return self._ladder.breaker.is_open(now)

    def shared(self, messages: list[Any], entry_at: Callable[[int], Entry]) -> tuple[int, bool]:
        """How many leading messages a request has in common with it, and whether any is a model's."""
        with self._lock:
            transcript = self._conversation.transcript
            common = transcript.common(messages, entry_at)
            return common, bool(transcript.starts) and common > transcript.starts[0]

    def copy_from(self, other: Branch, common: int, *, kin: bool) -> None:
        with other._lock:
            self._conversation.copy_from(other._conversation, common)
            if kin:
                self._ladder.copy_from(other._ladder)
                self._runner, self.family = other._runner, other.family
            if self.id == other.id and self._keeper and other._keeper:
                self._keeper.shelf.copy_from(other._keeper.shelf)

    def summarize_with(self, summarizer: Summarizer | None) -> None:
        with self._lock:
            self._use(summarizer)

    def take(self, turn: Turn, loop: AbstractEventLoop | None) -> Waits[View]:
        return self._turn(turn, loop)

    def saved(self) -> Waits[None]:
        if self._keeper:
            yield from self._keeper.saved()

    def measured(self, sent: Sent, tokens: int) -> None:
        with self._lock:
            self._ladder.active_at = self._now()
            self._ladder.feedback.measured(sent, tokens)
            self._amend()

    def rejected(self, sent: Sent, rejection: Rejection) -> bool:
        with self._lock:
            helps = self._ladder.feedback.rejected(rejection, sent)
            self._amend()
            return helps

    def _finish(self, runner: Runner, outcome: Written | Failure) -> None:
        cancelled = isinstance(outcome, Failure) and not outcome.counts
        if self._metrics and runner.seconds is not None and not cancelled:
            self._metrics.summary(runner.seconds, written=isinstance(outcome, Written))
        super()._finish(runner, outcome)


def _copy(parent: Branch, common: int, new: Callable[[str | None], Branch]) -> Branch:
    # A shared greeting or a few examples do not make it the same conversation.
    kin = common == parent.length or common > max(_FEW, parent.length // 2)
    same = kin and common >= parent.opening
    branch = new(parent.id if same else None)
    branch.copy_from(parent, common, kin=kin)
    branch.opening = parent.opening if same else 0
    return branch


@dataclass(slots=True)
class _Held:
    root: Hashable
    size: int
    used_at: float


class Branches:
    def __init__(self, forget_after: float, *, stored: bool) -> None:
        self._least_bytes = _MOST_BYTES // _MOST_STORED if stored else _LEAST_BYTES
        self._forget_after = forget_after
        self._lock = threading.Lock()
        self._by_root: dict[Hashable, list[Branch]] = {}
        self._held: OrderedDict[Branch, _Held] = OrderedDict()  # the longest unused first
        self._twigs: set[Branch] = set()  # that have had only one request
        self._size = 0

    def __len__(self) -> int:
        return len(self._held)

    def find(
        self,
        tenant: Hashable,
        form: Format,
        messages: list[Any],
        policy: Policy,
        new: Callable[[str | None], Branch],
        size: int,
        now: float,
    ) -> Branch:
        entry_at = cache(lambda index: read_entry(form, messages[index], index))
        opening = (entry for entry in map(entry_at, range(len(messages))) if entry.message.role != "system")
        root = tenant, form.name, next((entry.key for entry in opening), b"")
        with self._lock:
            self._forget(now)
            parent, common = self._nearest(root, messages, entry_at)
            if parent and common == parent.length and parent.policy == policy:
                branch = parent
                self._twigs.discard(branch)
            else:
                branch = _copy(parent, common, new) if parent else new(None)
                branch.opening = branch.opening or len(messages)
                self._add(root, branch)
            size = max(size, self._least_bytes)
            self._size += size - self._held.pop(branch, _Held(root, 0, now)).size
            self._held[branch] = _Held(root, size, now)
            return branch

    def all(self) -> list[Branch]:
        """The longest unused first."""
        with self._lock:
            return list(self._held)

    def forget_idle(self, now: float) -> None:
        with self._lock:
            self._forget(now)

    def close(self) -> None:
        with self._lock:
            for branch in list(self._held):
                branch.close()
                self._drop(branch)

    def _add(self, root: Hashable, branch: Branch) -> None:
        twigs = [
            other
            for other in self._by_root.get(root, ())
            if other.family == branch.family and other in self._twigs
        ]
        self._by_root.setdefault(root, []).append(branch)
        self._twigs.add(branch)
        if len(twigs) >= _TWIGS:
            self._drop(twigs[0])

    def _nearest(
        self, root: Hashable, messages: list[Any], entry_at: Callable[[int], Entry]
    ) -> tuple[Branch | None, int]:
        """The branch with the longest common start, and that length. One that is extended wins a tie."""
        best, most = None, (0, False)
        # The newest first among equals, and none that is too short to beat the best.
        for branch in sorted(reversed(self._by_root.get(root, [])), key=lambda branch: -branch.length):
            if branch.length < most[0] or (most[1] and branch.length == most[0]):
                break
            common, has_rounds = branch.shared(messages, entry_at)
            found = common, common == branch.length
            if found > most and (has_rounds or found[1]):
                best, most = branch, found
        return best, most[0]

    def _forget(self, now: float) -> None:
        while self._held:
            branch, held = next(iter(self._held.items()))
            if now - held.used_at < self._forget_after and self._size <= _MOST_BYTES:
                return
            self._drop(branch)

    def _drop(self, branch: Branch) -> None:
        """Its job is left to finish: a copy, or a request in flight, may be waiting for it."""
        held = self._held.pop(branch)
        self._size -= held.size
        self._twigs.discard(branch)
        self._by_root[held.root].remove(branch)
        if not self._by_root[held.root]:
            del self._by_root[held.root]
