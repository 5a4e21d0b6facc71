"""What the adapters share: their settings, one model call, and recall."""

from __future__ import annotations

import json
import logging
import math
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from backfold import Event, InvalidRequestError, Policy, SummaryRequest, View, providers
from backfold.core.feedback import Sent
from backfold.core.turn import Progress
from backfold.errors import RedactionError, UnknownWindowError
from backfold.integrations._translator import Json, Translated, Translator
from backfold.providers.models import window_for
from backfold.providers.rejections import Rejection, rejection, status_of
from backfold.providers.replies import Usage
from backfold.recall import archive
from backfold.session.driver import Driver
from backfold.session.inputs import Arrival, Options, Services
from backfold.session.pool import Caller, Pool
from backfold.session.sessions import Sessions, shared
from backfold.session.settings import IN_MEMORY, check_arguments, check_window, name_from, summarizer_from
from backfold.store.client import StoreClient
from backfold.store.scope import Scope
from backfold.transcript.request import Request
from backfold.waiting import Waits, adrive, drive, running_loop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
Summarizer = Callable[[SummaryRequest], str | Awaitable[str]]

_USUAL_WINDOW = 128_000
_MESSAGE_BYTES = 2_600  # so that the pool holds about 100,000 messages
_LONGEST_ID = 400
_TRANSLATED = 256, 100_000  # histories whose translation is kept, and their messages


class Who(NamedTuple):
    """Whose run it is."""

    id: str | None = None
    owner: object = None
    tenant: bytes | None = None  # a hash of the key or the app that made the call, where there are several
    agent: str = ""  # one of several that share the id and the opening


@dataclass
class ModelCall:
    """One model call, with its retries."""

    adapter: Adapter
    translator: Translator
    caller: Caller
    entries: list[Translated]
    request: Json
    window: int | None
    summarizer: Summarizer | None
    fold_now: bool = False
    resumed: bool = False  # the history is new to us, so we do not know how it was sent before
    _found: tuple[Driver, Arrival] | None = None
    _sent: Sent | None = None

    def prepare(self) -> View:
        return drive(self._turn(None))

    async def aprepare(self) -> View:
        return await adrive(self._turn(running_loop()))

    def messages(self, view: View) -> list[Any]:
        return [
            self.translator.restored(self.entries, message)
            for message in view.request[self.translator.list_field]
        ]

    def answered(self, usage: Usage) -> None:
        if self._found:
            self._found[0].answered(usage, self._sent)

    def may_retry(self, error: Exception, overflow: type[Exception] | tuple[()] = ()) -> bool:
        """`overflow` is the framework's overflow error, which counts even if its wording is unknown to us."""
        refused = rejection(error) or (Rejection("overflow") if isinstance(error, overflow) else None)
        if self._found:
            self._found[0].note_answer(self._found[1], given=False)
            self._found[0].ended(self._sent, error=status_of(error))
        if not (refused and self._found):
            return False
        helps = self._found[0].rejected(refused, self._sent)
        # The thinking may have been signed over a view that is lost. A fold removes it.
        self.fold_now, self.resumed = not helps and self.resumed and refused.kind == "signature", False
        return helps or self.fold_now

    def _turn(self, loop: AbstractEventLoop | None) -> Waits[View]:
        adapter = self.adapter
        if self._found and self._found[1].request.body is self.request:
            driver, arrival = self._found
            driver.note_answer(arrival, given=True)
        else:
            first = not self._found
            driver, arrival = yield from adapter.pool.find(self.caller, self.request)
            self._found, self.resumed = (driver, arrival), self.resumed or (first and not driver.state.sent)
        window = adapter.window_of(arrival.request.envelope.model, self.window)
        options = Options(adapter.policy, window, self.summarizer, self.fold_now, loop=loop)
        with _asking_for_the_window():
            view, self._sent = yield from driver.turn(arrival, options, Progress())
        yield from driver.rest()
        return view


class Adapter:
    def __init__(
        self,
        window: int | None,
        summarizer: str | Summarizer | None,
        policy: Policy | None,
        store: str | None,
        counter: Callable[[str], int] | None,
        on_event: Callable[[Event], object] | None,
        redact: Callable[[str], str] | None = None,
        sessions: Sessions | None = None,
        *,
        copied: bool = False,
    ) -> None:
        """`copied`: each call brings new message objects, so it is no use to keep their translation."""
        self.summarizer = summarizer_from(summarizer)
        self.chose_summarizer = summarizer is not None
        self._copied = copied
        check_window(window)
        check_arguments(policy, summarizer=self.summarizer, counter=counter, on_event=on_event, redact=redact)
        self._lent = sessions is not None
        if sessions is None:
            store_client = None if store in IN_MEMORY else StoreClient(store, shared=True)
            self.pool = Pool(Services(store_client, on_event=on_event), forget_after=math.inf)
        else:
            setup, self.pool = shared(
                sessions, store=store, counter=counter, on_event=on_event, redact=redact
            )
            self.summarizer = setup.summarizer if summarizer is None else self.summarizer
            self.chose_summarizer |= setup.given_summarizer is not None
            window, policy = window or setup.window, policy or setup.policy
            counter, redact = setup.counter, setup.redact
        self._unread = Driver("", Request.blank(), self.pool.services)  # speaks for no conversation
        self._redact = redact
        self.window_of = lru_cache(256)(partial(window_for, tell=logging.getLogger("backfold").warning))
        self.recall_tool = archive.tool(providers.ANTHROPIC)
        self._window = window
        self._windows = frozenset([window])  # every window that a call has used
        self.policy = policy or Policy()
        self._counter = counter
        self._translated: OrderedDict[int, list[Translated]] = OrderedDict()

    def call(
        self,
        translator: Translator,
        who: Who,
        sources: Sequence[Any],
        envelope: Json,
        window: int | None,
    ) -> ModelCall:
        """`envelope` is the request without its messages, and `window` is the framework's figure."""
        entries, window = self._translate(translator, sources), self._window or window
        self._windows |= {window}
        caller, request = (
            self._caller(translator, who, entries, window),
            envelope | _body(translator, entries),
        )
        return ModelCall(self, translator, caller, entries, request, window, self.summarizer)

    def pass_through(self) -> None:
        """Tells of a call whose history the server holds."""
        self._unread.passed_through("server_held")

    def recall(self, translator: Translator, who: Who, sources: Sequence[Any], query: str) -> str:
        entries = self._translate(translator, sources)
        callers = [self._caller(translator, who, entries, window) for window in self._windows]
        found = [drive(self.pool.latest(caller, _body(translator, entries))) for caller in callers]
        drivers, transcript = [driver for driver, _ in found if driver], found[0][1].transcript
        if drivers and callers[0].scope.name:
            return drive(drivers[0].recall(query))
        # The history has all its originals, so they are taken from there. A conversation in memory tells only
        # how many are out of view. There is none if a restart came between the model's call and the tool.
        end = max((driver.state.rewrite.reach for driver in drivers), default=transcript.newest_round())
        room = min((driver.room or 0 for driver in drivers), default=self._window or _USUAL_WINDOW)
        start = min(
            (driver.state.rewrite.fold.start for driver in drivers if driver.state.rewrite.fold), default=0
        )
        try:
            originals = archive.Archive.of(transcript.redacted[start:end]).originals()
        except RedactionError as error:
            return archive.UNAVAILABLE.format(error)
        return archive.recall(originals, query, archive.result_tokens(room), transcript.count)

    def _caller(
        self, translator: Translator, who: Who, entries: Sequence[Translated], window: int | None
    ) -> Caller:
        """Subagents and forks share an id, so a stored conversation is named by its first model turn too."""
        blank = Request.blank(providers.named(translator.format), self._counter, redact=self._redact)
        id, owner, size = who.id, name_from(who.owner, "an owner"), len(entries) * _MESSAGE_BYTES
        # An id that a store accepts.
        fit = id and (id if id.isprintable() and len(id) <= _LONGEST_ID else _hash(ascii(id)))
        if fit and (owner or who.tenant or self._lent):
            scope = Scope.named(fit, owner, who.tenant, who.agent and _hash(ascii(who.agent)))
            return Caller(scope, blank, size, branches=not who.agent)
        if who.tenant:  # as in the relay: its conversations are told apart, and stored, by their content
            return Caller(Scope(who.tenant, owner=owner), blank, size, on_loop=True)
        first = next((entry for entry in entries if entry.kind == "model"), None)
        name = None
        if fit and first:
            name = f"{fit}/{_hash(json.dumps(first.mark, sort_keys=True, default=repr))}"
        # Before that turn there is nothing to fold, so nothing is stored. A run that moves between models
        # has a conversation for each window, so that a large model is not sent a small one's fold.
        scope = Scope(id=ascii((id, bool(name), window)), owner=owner)
        return Caller(scope, blank, size, name)

    def _translate(self, translator: Translator, sources: Sequence[Any]) -> list[Translated]:
        """The last translation is found by the history's first object, which stays the same between turns."""
        if self._copied:
            return translator.entries(sources)
        key = id(sources[0]) if sources else 0
        entries = self._translated[key] = translator.entries(sources, self._translated.pop(key, ()))
        histories, messages = _TRANSLATED
        while (kept := [*self._translated.values()])[histories:] or sum(map(len, kept[:-1])) > messages:
            self._translated.popitem(last=False)
        return entries


def described(summarize: Summarizer, name: str, listed: int | None, given: int | None) -> Summarizer:
    """Gives a summarizer the name that events show, and the window that bounds its chunks."""
    summarize.__name__ = name
    vars(summarize)["window"] = min(listed, given) if listed and isinstance(given, int) else listed
    return summarize


def keep_with(holder: object, value: T) -> T:
    """Keeps a value alive for as long as a framework's object is, which the value must not refer to."""
    weakref.finalize(holder, id, value)
    return value


@contextmanager
def _asking_for_the_window() -> Iterator[None]:
    try:
        yield
    except UnknownWindowError as error:
        raise InvalidRequestError(f"{error.cause}: give the adapter a window, as in window=128_000") from None


def _body(translator: Translator, entries: Sequence[Translated]) -> Json:
    return {translator.list_field: [entry.message for entry in entries]}


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
