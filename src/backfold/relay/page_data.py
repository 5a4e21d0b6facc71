"""Fetches what the page shows. Each store call is small, and the work on its rows is done in a thread."""

from __future__ import annotations

from asyncio import to_thread
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from backfold.errors import BackfoldError
from backfold.formats.plain import Json
from backfold.pages import facts
from backfold.pages.facts import Paging
from backfold.phrases import phrase
from backfold.stores import reading, records
from backfold.stores.client import PATIENCE, StoreClient
from backfold.stores.records import StoredTurn
from backfold.stores.store import Store
from backfold.waiting import adrive

T = TypeVar("T")

_ROWS = 50  # on a page
_MESSAGES = 20
_TURNS_AT_ONCE = 500
_WATCHED = 4  # conversations whose turns are kept, so that a refresh reads only the new ones


class _UnreadError(Exception):
    def __init__(self, status: int, problem: str) -> None:
        self.status, self.problem = status, problem


@dataclass(slots=True)
class _Seen:
    turns: list[StoredTurn] = field(default_factory=list)
    number: int = 0  # the last turn's number


class PageData:
    """Reads the page's facts from the store. It serves one request at a time."""

    def __init__(self, store_client: StoreClient | None, now: Callable[[], float]) -> None:
        self._store_client = store_client
        self._now = now
        self._watched: OrderedDict[tuple[str, float], _Seen] = OrderedDict()

    async def facts(self, query: Mapping[str, str], lang: str, *, with_text: bool) -> tuple[int, Json]:
        """A status, and what the query asks for or why it cannot be had."""
        try:
            status, found = 200, await self._facts(query, lang, with_text)
        except _UnreadError as error:
            status = error.status
            found = {"error": error.problem, "message": phrase(f"page.{error.problem}", lang)}
        except (ValueError, LookupError, TypeError, BackfoldError):
            status, found = 500, {"error": "damaged", "message": phrase("page.damaged", lang)}
        problem = self._store_client.problem if self._store_client else None
        store = {"store": "down" if problem else "up", "problem": problem if with_text else None}
        return status, found | store | {"with_text": with_text}

    async def _facts(self, query: Mapping[str, str], lang: str, with_text: bool) -> Json:
        id, page = query.get("id", "").strip(), int(query.get("page", 1))
        if id and "fold" in query and not with_text:
            raise _UnreadError(403, "text_withheld")
        await self._await_lane()
        if not id:
            paging = Paging.of(await self._read(reading.count), page, _ROWS)
            rows = await self._read(partial(reading.conversations, limit=_ROWS, offset=paging.start))
            return facts.overview(rows, paging, self._now())
        listed = await self._read(partial(reading.conversation, id=id))
        if listed is None:
            raise _UnreadError(404, "no_conversation")
        if "fold" in query:
            return await self._fold(id, query["fold"], page)
        turns, keys = await self._turns(listed), await self._read(partial(reading.fold_keys, id=id))
        folds = Paging.of(len(keys), int(query.get("fold_page", 1)), _ROWS)
        events = Paging.of(sum(len(turn.events) for turn in turns), page, _ROWS)
        return await to_thread(
            facts.conversation, listed, turns, keys, folds, events, lang, self._now(), with_text=with_text
        )

    async def _fold(self, id: str, key: str, page: int) -> Json:
        found = await self._read(partial(reading.folds, id=id, only=key))
        if not found:
            raise _UnreadError(404, "no_fold")
        paging = Paging.of(len(found[0].originals), page, _MESSAGES)
        starts = [
            await self._read(partial(reading.packed_start, hash=hash))
            for hash in paging.part(found[0].originals)
        ]
        return await to_thread(facts.fold, id, found[0], starts, paging)

    async def _turns(self, listed: reading.Listed) -> list[StoredTurn]:
        name = listed.id, listed.created
        seen = self._watched.pop(name, None) or _Seen()
        await self._catch_up(listed.id, seen)
        if len(seen.turns) < listed.requests:  # two replicas committed out of order
            await self._catch_up(listed.id, seen := _Seen())
        self._watched[name] = seen
        if len(self._watched) > _WATCHED:
            self._watched.popitem(last=False)
        return seen.turns

    async def _catch_up(self, id: str, seen: _Seen) -> None:
        after = partial(reading.turns_after, id=id, limit=_TURNS_AT_ONCE)
        while rows := await self._read(partial(after, number=seen.number)):
            seen.turns += await to_thread(lambda: [records.load_turn(value) for _, value in rows])
            seen.number = rows[-1][0]

    async def _await_lane(self) -> None:
        """Waits for the spare lane. A read that timed out behind a long prune would mark the store down."""
        if self._store_client:
            await adrive(self._store_client.probe())
            if not await self._store_client.spare.submit(lambda store: None, writes=False).await_(PATIENCE):
                raise _UnreadError(503, "store_busy")

    async def _read(self, work: Callable[[Store], T]) -> T:
        store_client = self._store_client
        if store_client is None:
            raise _UnreadError(503, "store_unread")
        # The value is wrapped in a tuple, since None means that the call failed.
        found = await adrive(store_client.read(store_client.spare, lambda store: (work(store),)))
        if found is None:
            raise _UnreadError(503, "store_unread") if store_client.problem else _UnreadError(500, "damaged")
        return found[0]
