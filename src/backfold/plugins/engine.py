"""What all plugins share: taking a turn, getting its summaries from the client, and telling the user."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from backfold.clients.logs import UNKNOWN_SHAPE
from backfold.core.events import CompressionError, Event, View
from backfold.core.feedback import Sent
from backfold.core.folding import DIGEST, FollowUp
from backfold.core.turn import Turn
from backfold.errors import InvalidRequestError
from backfold.phrases import Notice, phrase
from backfold.plugins.link import Calls, Link
from backfold.providers.base import Provider
from backfold.providers.endpoint import resolve
from backfold.providers.models import Window
from backfold.providers.plain import Json, positive
from backfold.providers.rejections import rejection
from backfold.providers.replies import Usage, stop_of
from backfold.recall import answering
from backfold.relay.settings import Settings
from backfold.session.config import Runtime
from backfold.session.driver import Driver
from backfold.session.pool import Caller, Pool
from backfold.store.retention import prune
from backfold.store.scope import LOCAL, Scope
from backfold.summarizers.model import ASK_AGAIN, LateSummarizer
from backfold.summarizers.request import (
    FollowUpRequest,
    Summary,
    SummaryError,
    SummaryRequest,
    output_limit,
)
from backfold.text import one_line
from backfold.waiting import drive, spawn

_BEAT_SECONDS = 3
_SESSIONS = 64  # whose last view is remembered
# From a follow-up's view, its text and its output limit to what the shim needs for that call.
FollowsUp = Callable[[FollowUp, str, int], Json]


@dataclass(frozen=True)
class ClientModel:
    """The summarizer that has the client call its own model, with its own login."""

    link: Link
    session: str
    model: str
    seconds: float
    follows_up: FollowsUp | None  # None if the client can only start a new conversation

    @property
    def __name__(self) -> str:
        return one_line(self.model)

    def __call__(self, request: SummaryRequest) -> str:
        limit = output_limit(request)
        if isinstance(request, FollowUpRequest) and self.follows_up:
            asked = self.follows_up(request.view, request.instructions, limit)
        else:
            asked = {"system": request.instructions, "text": f"{request.transcript}\n\n{ASK_AGAIN}"}
        answer = self.link.ask(self.seconds, session=self.session, model=self.model, limit=limit, **asked)
        if "error" in answer:
            raise SummaryError("error", one_line(str(answer["error"])))
        stop = "refused" if answer.get("calls") else stop_of(answer.get("stop"))
        outcome = Summary(answer["text"]) if stop == "done" else SummaryError(stop)
        outcome.usage = usage_in(answer)
        if isinstance(outcome, SummaryError):
            raise outcome
        return outcome


def usage_in(message: Json) -> Usage:
    """A shim gives usage as four counts: fresh input, cache reads, cache writes and output."""
    fresh, read, written, output = map(positive, message.get("usage") or (0, 0, 0, 0))
    return Usage(fresh + read + written, read, output, written)


class Engine:
    def __init__(self, client: str, link: Link, settings: Settings, owner: str, lang: str) -> None:
        self.client, self.link, self.settings, self.lang = client, link, settings, lang
        self._owner = owner
        self._last: OrderedDict[str, tuple[Driver, Sent]] = OrderedDict()  # by the client's session
        self._told: set[object] = set()
        logging.getLogger("backfold").addHandler(_Telling(self))
        self._pool = Pool(Runtime.open(settings.default), settings.forget_after)
        self._unstored = Pool(Runtime.open(replace(settings.default, store=None)))
        if store := self._pool.runtime.store_client:
            now = self._pool.runtime.clock.now()
            store.spare.submit(lambda opened: prune(opened, settings.retention, now), "write")

    def serve(self, calls: Calls, in_order: Iterable[str] = ()) -> None:
        spawn(self._beat)
        self.link.serve(calls, in_order)

    def _beat(self) -> None:
        """A shim gives up on a silent engine. A running summary is worth waiting for, and has a timeout."""
        while True:
            time.sleep(_BEAT_SECONDS)
            jobs = [one.state.job for pool in (self._pool, self._unstored) for one in pool.drivers()]
            if any(job and job.outcome is None for job in jobs):
                self.link.send(busy=True)

    def close(self) -> None:
        drive(self._pool.close())

    # Turns

    def read(
        self, request: Json, form: Provider, size: int, *, name: str = "", stored: bool = True
    ) -> tuple[Driver, Turn]:
        """With no `name`, a conversation is known by its messages, so that a fork keeps its folds."""
        scope = Scope.named(name, "") if name else Scope(LOCAL, owner=self._owner)
        return drive((self._pool if stored else self._unstored).find(Caller(scope, form, size), request))

    def set_up(self, turn: Turn, session: str, window: Window, follows_up: FollowsUp | None = None) -> None:
        """Fills in the turn from what the client says and from the user's settings, which count for more."""
        model = turn.request.envelope.model
        config = self.settings.of(model)
        if config.window and config.window < window.size:
            window = Window(config.window, min(config.window, window.input_limit), window.compacts_at)
        turn.window = replace(window, compacts_at=config.compacts_at or window.compacts_at)
        turn.policy, turn.client = config.policy, self.client
        if config.summarizer is None:
            turn.summarizer = ClientModel(self.link, session, model, config.policy.timeout, follows_up)
            turn.own_model = follows_up is not None
        elif isinstance(name := config.summarizer, str) and name != DIGEST:
            turn.summarizer = LateSummarizer(name, partial(resolve, name, config.summarizer_url))

    def take(self, session: str, driver: Driver, turn: Turn) -> tuple[View[Any], Sent]:
        self._last.pop(session, None)
        view, sent = drive(driver.take(turn))
        self._last[session] = driver, sent
        if len(self._last) > _SESSIONS:
            self._last.popitem(last=False)
        return view, sent

    def changed_view(self, session: str, driver: Driver, turn: Turn) -> tuple[View[Any], Sent] | None:
        """Takes the turn, and shows the user what changed. None if the request goes as it is."""
        try:
            view, sent = self.take(session, driver, turn)
        except CompressionError:  # the user has been told, and the client has its own cure for an overflow
            return None
        self._show_change(view.events)
        return (view, sent) if sent.rewritten else None

    def has_view(self, session: str) -> bool:
        """Whether the session's last turn ended with one."""
        return session in self._last

    def answered(self, message: Json) -> None:
        """Learns from what the provider said about a session's last view."""
        if last := self._last.get(message["session"]):
            driver, sent = last
            if not (error := message.get("error")):
                driver.answered(usage_in(message), sent)
                return
            driver.ended(sent, error=0)
            if refused := rejection(error):
                driver.rejected(refused, sent)

    def recall(self, message: Json) -> str:
        if not isinstance(query := message.get("query"), str):
            return answering.BAD_ARGUMENTS
        if not (last := self._last.get(message["session"])):
            return answering.UNAVAILABLE.format("backfold has just been restarted. Ask again")
        return drive(last[0].recall(query, last[1]))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For data in the client's own shape, which a new version of it may change."""
        try:
            yield
        except UNKNOWN_SHAPE as error:
            raise InvalidRequestError(self.say("unknown_shape")) from error

    # The user

    def say(self, key: str, **facts: object) -> str:
        return phrase(f"plugin.{key}", self.lang, client=self.client, **facts)

    def tell_once(self, text: str, about: object = None) -> None:
        if (about := about or text) not in self._told:
            self._told.add(about)
            self.link.send(tell=text)

    def _show_change(self, events: Sequence[Event]) -> None:
        if events and events[-1].degraded:
            self.tell_once(events[-1].message(self.lang), events[-1].reason)
        if events and events[-1].success:
            self.link.send(status=events[-1].message(self.lang))


class _Telling(logging.Handler):
    """Passes warnings on, such as a failed summary or a store that is down, since nobody reads our log."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(logging.WARNING)
        self._engine = engine

    def emit(self, record: logging.LogRecord) -> None:
        source, engine = getattr(record, "event", record.msg), self._engine
        text = source.message(engine.lang) if isinstance(source, Event | Notice) else record.getMessage()
        about = source.reason if isinstance(source, Event) else str(source)
        engine.tell_once(one_line(text, 600), about)


def spliced(originals: Sequence[object], view: Sequence[object]) -> list[object]:
    """The view with an index for each untouched message, so that the client sends its own object."""
    places = {id(message): index for index, message in enumerate(originals)}
    return [places.get(id(message), message) for message in view]
