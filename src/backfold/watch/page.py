"""The live page: fetches the facts that a query asks for, and writes them as HTML.

A `Page` serves one request at a time, and blocks while it does. Each of its store calls is small, and the
rows are parsed afterwards, because the agents' requests may be waiting for the same connection.
"""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar
from urllib.parse import urlencode

from backfold.core.state import State
from backfold.errors import BackfoldError
from backfold.phrases import phrase
from backfold.providers.plain import Json
from backfold.store import originals, records
from backfold.store.client import PATIENCE, StoreClient
from backfold.store.store import Item, LogTable, Store
from backfold.transcript.request import Request
from backfold.transcript.transcript import Entry
from backfold.waiting import drive
from backfold.watch import facts, reading
from backfold.watch.drawing import Chart, Templates
from backfold.watch.facts import Outline, Paging, Story, Viewer, iso
from backfold.watch.journal import About, Outcome, StoredTurn, load_outcome, load_turn
from backfold.watch.reading import Listed
from backfold.watch.search import TextFinder, TextSources, terms_of

T = TypeVar("T")
P = ParamSpec("P")

_MESSAGES_PER_PAGE = 20
_SIDES_PER_PAGE = 10
_ROWS_AT_ONCE = 500
_TEXTS_AT_ONCE = 100
_LARGEST_MESSAGE = 1 << 20  # bytes; reading more of one would hold up every other thread
_LONGEST_QUERY = 500  # characters
_CACHED_CONVERSATIONS = 4
_TEXT_PARAMETERS = ("fold", "q", "edited", "message")  # these ask for text of a conversation
_PARAMETERS = ("id", "find", *_TEXT_PARAMETERS, "part", "at", "page", "fold_page", "side_page", "lang")
# The first of these keys that the facts have names their template.
_TEMPLATES = ("conversations", "hits", "original", "conversation", "fold")


class ConversationInMemory(Protocol):
    id: str
    latest: Request
    state: State


@dataclass(frozen=True, slots=True)
class Watched:
    """What the page and the metrics need of a running proxy."""

    store_client: StoreClient | None
    now: Callable[[], float]
    in_memory: Callable[[], Sequence[ConversationInMemory]]
    # The requests that went on as they came: for each cause and subject, how many, and the last one's time.
    passed: Callable[[], Iterable[tuple[str, str, int, float]]]

    @property
    def store_problem(self) -> str | None:
        return self.store_client.problem if self.store_client else None


class _PageError(Exception):
    def __init__(self, status: int, problem: str) -> None:
        self.status, self.problem = status, problem


class _Match(NamedTuple):
    updated: float
    id: str
    side: bool
    by_id: bool


@dataclass(slots=True)
class _Cached:
    """What has been read of one conversation, so that a refresh reads only what is new."""

    turns: dict[int, StoredTurn] = field(default_factory=dict)  # by the row's number, like `outcomes`
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    outlines: dict[bytes, Outline] = field(default_factory=dict)  # by the fold's key


class Page:
    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._templates = Templates()
        # The time is part of the key, since an id may be used again after a deletion.
        self._cached = lru_cache(_CACHED_CONVERSATIONS)(lambda id, created: _Cached())
        self._searched = originals.LastRead[list[Entry]]()

    def facts(self, query: Mapping[str, str], lang: str, *, with_text: bool) -> tuple[int, Json]:
        """An HTTP status, and what the query asks for or why it cannot be had."""
        viewer = Viewer(lang, self._watched.now(), with_text)
        try:
            status, found = 200, self._asked_for(query, viewer)
        except _PageError as error:
            status, found = error.status, {"error": error.problem, "message": viewer.say(error.problem)}
        except (*records.DAMAGE, BackfoldError):
            status, found = 500, {"error": "damaged", "message": viewer.say("damaged")}
        problem = self._watched.store_problem
        store: Json = {"store": "down" if problem else "up", "problem": problem if with_text else None}
        client = self._watched.store_client
        store["unsaved_requests"] = client.backlog.requests() if client and problem else 0
        return status, found | store | {"with_text": with_text}

    def as_html(self, found: Json, query: Mapping[str, str], lang: str) -> bytes:
        here = {name: query[name] for name in _PARAMETERS if name in query}

        def to(**parameters: object) -> str:
            """Links are relative, so they keep a token that is in the path."""
            chosen = {"lang": lang} if "lang" in here else {}
            return "?" + urlencode(chosen | parameters, errors="replace")

        template = next((name for name in _TEMPLATES if name in found), "base")
        return self._templates.render(
            f"live/{template}.html",
            **found,
            lang=lang,
            live=template in ("conversations", "conversation") or here.keys().isdisjoint(_TEXT_PARAMETERS),
            say=lambda name, **fields: phrase(f"page.{name}", lang, **fields),
            here=here,
            to=to,
            but=lambda **changes: to(**here | changes),
        )

    @cached_property
    def allowed(self) -> str:
        """What the HTML may use. The hashes come from blank pages, so no conversation can add to them."""
        blank = self.as_html({"message": "", "store": "up"}, {}, "en")
        blank += self._templates.render("chart.svg", chart=Chart((), 1000, 600, 800))
        return (
            f"; script-src {_hashes(b'script', blank)}; style-src {_hashes(b'style', blank)}"
            "; img-src data:; connect-src 'self'; form-action 'self'"
        )

    def _asked_for(self, query: Mapping[str, str], viewer: Viewer) -> Json:
        id, page = query.get("id", "").strip(), int(query.get("page", 1))
        texts = {name: query.get(name, "").strip()[:_LONGEST_QUERY] for name in _TEXT_PARAMETERS}
        if id and any(texts.values()) and not viewer.with_text:
            raise _PageError(403, "text_withheld")
        self._wait_for_store()
        viewer = replace(viewer, summarizing=self._read(reading.summarizing, viewer.now))
        if not id:
            wanted = query.get("find", "").strip()[:_LONGEST_QUERY]
            matches = self._matching(wanted, viewer) if wanted else None
            if not (matches and len(matches) == 1 and matches[0].by_id):
                return self._overview(matches, page, int(query.get("side_page", 1)), viewer)
            id = matches[0].id
        named = self._read(reading.named, id)
        if len(named) != 1:
            self._searched.forget()  # It may have been deleted.
            raise _PageError(404, "several_conversations" if named else "no_conversation")
        listed = named[0]
        if not any(texts.values()):
            return self._conversation(listed, page, int(query.get("fold_page", 1)), viewer)
        if texts["fold"]:
            return self._fold(listed.id, texts["fold"], texts["message"], page if "page" in query else None)
        finder = TextFinder(self._text_sources(listed), viewer)
        if texts["message"]:
            part, at = int(query.get("part", 0)), int(query.get("at", 0))
            found = finder.read(texts["message"], part, at, page if "page" in query else None, texts["q"])
        else:
            found = finder.search(texts["q"], page) if texts["q"] else finder.edited(page)
        if found is None:
            raise _PageError(404, "no_message")
        return {"conversation": facts.row(listed, viewer), "query": texts["q"]} | found

    def _matching(self, wanted: str, viewer: Viewer) -> list[_Match]:
        """The conversations whose ids start so, or whose rows have all its terms. The latest come first."""
        terms, matches, after = [term.casefold() for term in terms_of(wanted)], [], ""
        while rows := self._read(reading.abouts, after, _ROWS_AT_ONCE):
            for id, updated, side, data in rows:
                about = records.load(data, About) if data else About()
                texts = (about.title, about.asked, about.project) if viewer.with_text else ()
                text, by_id = "\n".join((about.client, *texts)).casefold(), id.startswith(wanted)
                if by_id or all(term in text for term in terms):
                    matches.append(_Match(updated, id, bool(side), by_id))
            after = rows[-1][0]
        return sorted(matches, reverse=True)

    def _overview(self, matches: list[_Match] | None, page: int, side_page: int, viewer: Viewer) -> Json:
        def listing(page: int, size: int, *, side: bool) -> Json:
            if matches is None:
                paging = Paging(self._read(reading.count, side=side), page, size)
                found = self._read(reading.conversations, size, paging.start, side=side)
            else:
                ids = [match.id for match in matches if match.side == side]
                paging = Paging(len(ids), page, size)
                found = [one for id in paging.part(ids) if (one := self._read(reading.conversation, id))]
            return paging.holding([facts.row(listed, viewer) for listed in found])

        passed = []
        for cause, subject, requests, at in list(self._watched.passed()):
            message = viewer.say(f"passed_{cause}", subject=subject)
            passed.append({"cause": cause, "requests": requests, "time": iso(at), "message": message})
        return {
            "conversations": listing(page, facts.ROWS_PER_PAGE, side=False),
            "side_requests": listing(side_page, _SIDES_PER_PAGE, side=True),
            "passed": passed,
            "unlogged_requests": self._read(reading.unlogged),
        }

    def _conversation(self, listed: Listed, page: int, fold_page: int, viewer: Viewer) -> Json:
        cached, keys = self._caught_up(listed), self._read(reading.fold_keys, listed.id)
        paging = Paging(len(keys), fold_page)
        shown = paging.newest_first(keys)
        if new := {key.hex() for _, key in shown if key not in cached.outlines}:
            for fold in self._read(reading.folds, listed.id, new):
                cached.outlines[fold.key] = facts.outline_of(fold)
        story = Story(cached.turns.values(), cached.outcomes.values())
        view = self._read(reading.latest_view, listed)
        folds = [facts.fold_row(number, key, cached.outlines[key], story, viewer) for number, key in shown]
        return facts.conversation(listed, story, page, viewer) | {
            "unlogged_requests": self._read(reading.unlogged),
            "folds": paging.holding(folds),
            "view": facts.view_parts(listed.latest, view.fold, viewer),
            "edited": sum(edit.kind not in ("restored", "media") for edit in view.edits.values()),
        }

    def _fold(self, id: str, key: str, message: str, page: int | None) -> Json:
        """One page of the messages that it replaced, by default the page with this message."""
        found = self._read(reading.folds, id, [key])
        if not found:
            raise _PageError(404, "no_fold")
        fold, messages = found[0], []
        at = next((at for at, item in enumerate(fold.originals) if item.key.hex() == message), 0)
        paging = Paging(len(fold.originals), page or at // _MESSAGES_PER_PAGE + 1, _MESSAGES_PER_PAGE)
        for number, item in enumerate(paging.part(fold.originals), fold.first + paging.start + 1):
            start = self._read(reading.content_start, item.hash, _LARGEST_MESSAGE)
            messages.append({"number": number, "key": item.key.hex(), **facts.message_start(*start)})
        about = {"conversation": id, "key": key, "first": fold.first, "cut": fold.cut, "memory": fold.memory}
        return {"fold": about, "messages": paging.holding(messages)}

    def _text_sources(self, listed: Listed) -> TextSources:
        id, view = listed.id, self._read(reading.latest_view, listed)
        held = self._read(originals.held, id, view.reach[1])
        items, fold_keys = self._read(Store.items, id, "message"), self._read(reading.fold_keys, id)
        entries = self._searched.of(items, lambda: records.entries_of(self._messages(items)))
        request = next((one.latest for one in self._watched.in_memory() if one.id == id), None)
        turns = list(self._caught_up(listed).turns.values())
        return TextSources(listed, view, items, held, entries, fold_keys, turns, request)

    def _messages(self, items: Sequence[Item]) -> Iterator[records.StoredMessage]:
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            hashes = [item.hash for item in items[start : start + _TEXTS_AT_ONCE]]
            yield from map(records.load_message, self._read(Store.contents, hashes))

    def _caught_up(self, listed: Listed) -> _Cached:
        cached = self._cached(listed.id, listed.created)
        self._read_new(listed.id, "turns", load_turn, cached.turns)
        self._read_new(listed.id, "outcomes", load_outcome, cached.outcomes)
        return cached

    def _read_new(self, id: str, table: LogTable, load: Callable[[bytes], T], rows: dict[int, T]) -> None:
        if self._read(reading.count_up_to, table, id, max(rows, default=0)) > len(rows):
            rows.clear()  # Two replicas committed out of order, so a row was missed.
        while new := self._read(reading.rows_after, table, id, max(rows, default=0), _ROWS_AT_ONCE):
            rows |= {number: load(value) for number, value in new}

    def _wait_for_store(self) -> None:
        """Waits for the spare lane. A read that timed out behind a long prune would mark the store down."""
        if client := self._watched.store_client:
            drive(client.probe())
            if not client.spare.submit(lambda store: None, "read").wait(PATIENCE):
                raise _PageError(503, "store_busy")
            drive(client.flush())  # The page should show what this process has just done.

    def _read(self, query: Callable[Concatenate[Store, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs `query(store, ...)` on the store's spare lane."""
        client = self._watched.store_client
        # The value is wrapped in a tuple, since None means that the call failed.
        if client and (found := drive(client.read(client.spare, lambda s: (query(s, *args, **kwargs),)))):
            return found[0]
        if client is None or client.problem:
            raise _PageError(503, "store_unread")
        raise _PageError(500, "damaged")


def _hashes(tag: bytes, page: bytes) -> str:
    texts = re.findall(rb"<%b>(.*?)</%b>" % (tag, tag), page, re.DOTALL)
    return " ".join(f"'sha256-{b64encode(sha256(text).digest()).decode()}'" for text in texts)
