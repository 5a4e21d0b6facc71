"""Fetches what the page shows. Each store call is small, and the work on its rows is done in a thread."""

from __future__ import annotations

from asyncio import to_thread
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from backfold.errors import BackfoldError
from backfold.providers.plain import Json
from backfold.store import originals, reading, records
from backfold.store.client import PATIENCE
from backfold.store.reading import Listed
from backfold.store.store import Store
from backfold.waiting import adrive
from backfold.watch import facts, rounds
from backfold.watch.facts import Story
from backfold.watch.finding import Finder
from backfold.watch.journal import Outcome, StoredTurn, load_outcome, load_turn
from backfold.watch.paging import Paging
from backfold.watch.reader import Reader, iso
from backfold.watch.texts import Stored, texts_of
from backfold.watch.view_parts import Outline, outline_of, parts_of

if TYPE_CHECKING:
    from backfold.relay.pipeline import Relay

T = TypeVar("T")

_MESSAGES = 20  # on a page
_SIDES = 10
_ROWS_AT_ONCE = 500
_TEXTS_AT_ONCE = 100
_QUERY = 500  # characters
_WATCHED = 4  # conversations whose turns are kept, so that a refresh reads only the new ones
_OF_TEXT = ("fold", "q", "message", "edited")


class _UnreadError(Exception):
    def __init__(self, status: int, problem: str) -> None:
        self.status, self.problem = status, problem


@dataclass(slots=True)
class _Log(Generic[T]):
    table: reading.Log
    load: Callable[[bytes], T]
    rows: list[T] = field(default_factory=list)
    number: int = 0  # the last row's


@dataclass(slots=True)
class _Seen:
    turns: _Log[StoredTurn] = field(default_factory=lambda: _Log("turns", load_turn))
    outcomes: _Log[Outcome] = field(default_factory=lambda: _Log("outcomes", load_outcome))
    outlines: dict[bytes, Outline] = field(default_factory=dict)


class PageData:
    """Reads the page's facts from the store. It serves one request at a time."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._store_client = relay.store_client
        self._watched: OrderedDict[tuple[str, float], _Seen] = OrderedDict()

    async def facts(self, query: Mapping[str, str], lang: str, *, with_text: bool) -> tuple[int, Json]:
        """A status, and what the query asks for or why it cannot be had."""
        reader = Reader(lang, self._relay.now(), with_text)
        try:
            status, found = 200, await self._facts(query, reader)
        except _UnreadError as error:
            status, found = error.status, {"error": error.problem, "message": reader.say(error.problem)}
        except (*records.DAMAGE, BackfoldError):
            status, found = 500, {"error": "damaged", "message": reader.say("damaged")}
        problem = self._store_client.problem if self._store_client else None
        store = {"store": "down" if problem else "up", "problem": problem if with_text else None}
        return status, found | store | {"with_text": with_text}

    async def _facts(self, query: Mapping[str, str], reader: Reader) -> Json:
        id, page = query.get("id", "").strip(), int(query.get("page", 1))
        asked = {name: text for name in _OF_TEXT if (text := query.get(name, "").strip()[:_QUERY])}
        if id and asked and not reader.with_text:
            raise _UnreadError(403, "text_withheld")
        await self._await_lane()
        reader = replace(reader, summarizing=await self._read(partial(reading.summarizing, now=reader.now)))
        if not id:
            return await self._overview(page, int(query.get("side_page", 1)), reader)
        named = await self._read(partial(reading.named, start=id))
        if len(named) != 1:
            raise _UnreadError(404, "several_conversations" if named else "no_conversation")
        listed = named[0]
        if "fold" in asked:
            return await self._fold(listed.id, asked["fold"], page)
        if not asked:
            return await self._conversation(listed, page, int(query.get("fold_page", 1)), reader)
        finder, text = await self._finder(listed, reader), asked.get("q", "")
        if "message" in asked:
            place = int(query.get("part", 0)), int(query.get("at", 0)), page if "page" in query else None
            found = await to_thread(finder.read, asked["message"], *place, text)
        else:
            found = await to_thread(partial(finder.search, text) if text else finder.edited, page)
        if found is None:
            raise _UnreadError(404, "no_message")
        return {"conversation": facts.row(listed, reader), "query": text} | found

    async def _overview(self, page: int, side_page: int, reader: Reader) -> Json:
        async def listed(page: int, *, side: bool, **size: int) -> Json:
            paging = Paging.of(await self._read(partial(reading.count, side=side)), page, **size)
            rows = partial(reading.conversations, limit=paging.size, offset=paging.start, side=side)
            return paging.holding([facts.row(one, reader) for one in await self._read(rows)])

        passed = [
            {"cause": one.cause, "requests": one.requests, "time": iso(one.last_at)}
            | {"message": reader.say(f"passed_{one.cause}", subject=one.subject)}
            for one in list(self._relay.notices.passed.values())
        ]
        return {
            "conversations": await listed(page, side=False),
            "side_requests": await listed(side_page, side=True, size=_SIDES),
            "passed": passed,
        }

    async def _conversation(self, listed: Listed, page: int, fold_page: int, reader: Reader) -> Json:
        seen, keys = await self._seen(listed), await self._read(partial(reading.fold_keys, id=listed.id))
        paging = Paging.of(len(keys), fold_page)
        shown = paging.part([*enumerate(keys, 1)][::-1])
        if new := {key.hex() for _, key in shown if key not in seen.outlines}:
            folds = await self._read(partial(reading.folds, id=listed.id, only=new))
            seen.outlines |= {fold.key: outline_of(fold) for fold in folds}
        fold, edits = await self._read(partial(reading.viewed, listed=listed))

        def build() -> Json:
            story = Story.of(seen.turns.rows, seen.outcomes.rows)
            return facts.conversation(listed, story, page, reader) | {
                "folds": paging.holding(facts.folds(story, shown, seen.outlines, reader)),
                "view": parts_of(listed.latest, fold, reader) if listed.latest else [],
                "edited": sum(edit.kind not in ("restored", "media") for edit in edits.values()),
            }

        return await to_thread(build)

    async def _fold(self, id: str, key: str, page: int) -> Json:
        found = await self._read(partial(reading.folds, id=id, only=[key]))
        if not found:
            raise _UnreadError(404, "no_fold")
        paging = Paging.of(len(found[0].originals), page, _MESSAGES)
        starts = [
            await self._read(partial(reading.packed_start, hash=item.hash))
            for item in paging.part(found[0].originals)
        ]
        return await to_thread(rounds.fold, id, found[0], starts, paging)

    async def _finder(self, listed: Listed, reader: Reader) -> Finder:
        id, about = listed.id, listed.about
        fold, edits = await self._read(partial(reading.viewed, listed=listed))
        end = about.reach[1] if about.last else fold.key if fold else b""
        held = await self._read(partial(originals.held, id=id, key=end))
        items = await self._read(lambda store: store.items(id, "message"))
        keys, hashes = await self._read(partial(reading.fold_keys, id=id)), list({one.hash for one in items})
        data: dict[bytes, bytes] = {}
        for start in range(0, len(hashes), _TEXTS_AT_ONCE):
            some = hashes[start : start + _TEXTS_AT_ONCE]
            data.update(zip(some, await self._read(partial(Store.contents, hashes=some)), strict=True))
        live = next((driver.latest for driver in self._relay.pool.drivers() if driver.id == id), None)
        texts = await to_thread(texts_of, Stored(listed, items, held, data, keys, fold, edits), live)
        return Finder(texts, (await self._seen(listed)).turns.rows, keys, reader)

    async def _seen(self, listed: Listed) -> _Seen:
        name = listed.id, listed.created
        seen = self._watched.pop(name, None) or _Seen()
        await self._catch_up(listed.id, seen.turns)
        await self._catch_up(listed.id, seen.outcomes)
        self._watched[name] = seen
        if len(self._watched) > _WATCHED:
            self._watched.popitem(last=False)
        return seen

    async def _catch_up(self, id: str, log: _Log[T]) -> None:
        if await self._read(partial(reading.rows_up_to, table=log.table, id=id, number=log.number)) > len(
            log.rows
        ):
            log.rows, log.number = [], 0  # two replicas committed out of order
        after = partial(reading.rows_after, table=log.table, id=id, limit=_ROWS_AT_ONCE)
        while rows := await self._read(partial(after, number=log.number)):
            log.rows += await to_thread(lambda: [log.load(value) for _, value in rows])
            log.number = rows[-1][0]

    async def _await_lane(self) -> None:
        """Waits for the spare lane. A read that timed out behind a long prune would mark the store down."""
        if self._store_client:
            await adrive(self._store_client.probe())
            if not await self._store_client.spare.submit(lambda store: None, "read").await_(PATIENCE):
                raise _UnreadError(503, "store_busy")
            await adrive(self._store_client.flush())  # so that it shows what this process has just done

    async def _read(self, work: Callable[[Store], T]) -> T:
        store_client = self._store_client
        if store_client is None:
            raise _UnreadError(503, "store_unread")
        # The value is wrapped in a tuple, since None means that the call failed.
        found = await adrive(store_client.read(store_client.spare, lambda store: (work(store),)))
        if found is None:
            raise _UnreadError(503, "store_unread") if store_client.problem else _UnreadError(500, "damaged")
        return found[0]
