"""What the adapters share: their settings, one model call, and recall."""

from __future__ import annotations

import json
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from backfold import InvalidRequestError, View, providers
from backfold.core.feedback import Sent
from backfold.core.turn import Turn
from backfold.errors import RedactionError, UnknownWindowError
from backfold.integrations._translator import Translated, Translator
from backfold.providers.plain import Json
from backfold.providers.rejections import Rejection, rejection, rejection_of_view, status_of
from backfold.providers.replies import Usage
from backfold.recall import answering, archive
from backfold.session.config import Runtime, check_function, name_from
from backfold.session.driver import Driver
from backfold.session.pool import Caller, Pool
from backfold.session.sessions import FrontSettings, configured
from backfold.store.scope import Scope
from backfold.summarizers.request import Summarizer
from backfold.waiting import Waits, adrive, drive, running_loop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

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
    _found: tuple[Driver, Turn] | None = None
    _sent: Sent | None = None

    def prepare(self) -> View:
        return drive(self._turn(None))

    async def aprepare(self) -> View:
        return await adrive(self._turn(running_loop()))

    def messages(self, view: View) -> list[Any]:
        sent = view.request[self.translator.form.list_field]
        return [self.translator.restored(self.entries, message) for message in sent]

    def answered(self, usage: Usage) -> None:
        if self._found:
            self._found[0].answered(usage, self._sent)

    def may_retry(self, error: Exception, overflow: type[Exception] | tuple[()] = ()) -> bool:
        """`overflow` is the framework's overflow error, which counts even if its wording is unknown to us."""
        if not self._found:
            return False
        driver, turn = self._found
        driver.note_answer(turn, given=False)
        driver.ended(self._sent, error=status_of(error))
        refused = rejection_of_view(error)
        if isinstance(error, overflow):
            refused = rejection(error) or Rejection("overflow")
        if not refused:
            return False
        helps = driver.rejected(refused, self._sent)
        # The thinking may have been signed over a view that is lost. A fold removes it.
        self.fold_now, self.resumed = not helps and self.resumed and refused.kind == "signature", False
        return helps or self.fold_now

    def _turn(self, loop: AbstractEventLoop | None) -> Waits[View]:
        config = self.adapter.config
        if self._found and self._found[1].request.body is self.request:
            driver, turn = self._found
            driver.note_answer(turn, given=True)
        else:
            driver, turn = yield from self.adapter.pool.find(self.caller, self.request)
            if not self._found and not driver.state.sent:
                self.resumed = True
            self._found = driver, turn
        turn.policy, turn.summarizer = config.policy, self.summarizer
        turn.manual, turn.loop = self.fold_now, loop
        turn.window = config.window_for(turn.request.envelope.model, self.window)
        try:
            view, self._sent = yield from driver.take(turn)
        except UnknownWindowError as error:
            advice = "give the adapter a window, as in window=128_000"
            raise InvalidRequestError(f"{error.cause}: {advice}") from None
        yield from driver.rest()
        return view


class Adapter:
    def __init__(
        self,
        summarizer: str | Summarizer | None,
        owner: Callable[[Any], object] | None,
        settings: FrontSettings,
        *,
        copied: bool = False,
    ) -> None:
        """`copied`: each call brings new message objects, so it is no use to keep their translation."""
        self.config, pool = configured(summarizer, settings)
        check_function("owner", owner)
        self.summarizer = self.config.make_summarizer()
        self.in_sessions = pool is not None
        self.pool = pool or Pool(Runtime.open(self.config))
        self.recall_tool = answering.tool(providers.ANTHROPIC)
        self._owner = owner
        self._copied = copied
        self._unread = Driver("", self.pool.runtime)  # speaks for no conversation
        self._windows = frozenset([self.config.window])  # every window that a call has used
        self._translated: OrderedDict[int, list[Translated]] = OrderedDict()

    def owner_of(self, context: Any) -> object:
        """What the application's `owner` function makes of a framework's context, or None."""
        return self._owner(context) if self._owner else None

    def call(
        self, translator: Translator, who: Who, sources: Sequence[Any], envelope: Json, window: int | None
    ) -> ModelCall:
        """`envelope` is the request without its messages, and `window` is the framework's figure."""
        entries, window = self._translate(translator, sources), self.config.window or window
        self._windows |= {window}
        caller = self._caller(translator, who, entries, window)
        request = envelope | _body(translator, entries)
        return ModelCall(self, translator, caller, entries, request, window, self.summarizer)

    def pass_through(self) -> None:
        """Tells of a call whose history the server holds."""
        self._unread.pass_through("server_held")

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
        room = min((driver.room or 0 for driver in drivers), default=self.config.window or _USUAL_WINDOW)
        start = min(
            (driver.state.rewrite.fold.start for driver in drivers if driver.state.rewrite.fold), default=0
        )
        try:
            originals = archive.Archive.of(transcript.redacted[start:end]).originals()
        except RedactionError as error:
            return answering.UNAVAILABLE.format(error)
        return answering.recall(originals, query, answering.result_tokens(room), transcript.count)

    def _caller(
        self, translator: Translator, who: Who, entries: Sequence[Translated], window: int | None
    ) -> Caller:
        """Subagents and forks share an id, so a stored conversation is named by its first model turn too."""
        form, id, owner = translator.form, who.id, name_from(who.owner, "an owner")
        size = len(entries) * _MESSAGE_BYTES
        # An id that a store accepts.
        fit = id and (id if id.isprintable() and len(id) <= _LONGEST_ID else _hash(ascii(id)))
        if fit and (owner or who.tenant or self.in_sessions):
            scope = Scope.named(fit, owner, who.tenant, who.agent and _hash(ascii(who.agent)))
            return Caller(scope, form, size, branches=not who.agent)
        if who.tenant:  # as in the relay: its conversations are told apart, and stored, by their content
            return Caller(Scope(who.tenant, owner=owner), form, size, on_loop=True)
        first = next((entry for entry in entries if entry.from_model), None)
        name = None
        if fit and first:
            name = f"{fit}/{_hash(json.dumps(translator.mark(first.message), sort_keys=True, default=repr))}"
        # Before that turn there is nothing to fold, so nothing is stored. A run that moves between models
        # has a conversation for each window, so that a large model is not sent a small one's fold.
        scope = Scope(id=ascii((id, bool(name), window)), owner=owner)
        return Caller(scope, form, size, name)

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


def _body(translator: Translator, entries: Sequence[Translated]) -> Json:
    return {translator.form.list_field: [entry.message for entry in entries]}


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
