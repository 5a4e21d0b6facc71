"""Where a detail went: searching a conversation's texts, and reading one of them.

The store has only the messages that were folded or edited, and the rest are in the last request, if this
process served it. `_texts` joins the two, and says where each text stands in the latest view. `TextFinder`
then answers the page's queries.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from msgspec import Struct

from backfold.errors import RedactionError
from backfold.providers.message import Part
from backfold.providers.plain import Json, plain
from backfold.recall.archive import REF, Original
from backfold.store.store import Item
from backfold.transcript.notes import noted_in
from backfold.transcript.request import Request
from backfold.transcript.transcript import Entry
from backfold.watch.facts import CHARACTERS_PER_PAGE, Paging, Viewer, iso
from backfold.watch.journal import StoredTurn
from backfold.watch.reading import LatestView, Listed

Where = Literal["frozen", "memory", "active", "cleared", "shortened", "stripped", "folded", "dropped"]
Span = tuple[int, int]

_NO_SPAN = (0, 0)
_CONTEXT = 90  # characters on each side of a match
_MOST_MATCHES = 100  # in one text
_MOST_WORDS = 20  # of a query
_HITS_PER_PAGE = 20
_TERM = re.compile(r'(?<!\S)["“「]([^"“”「」]+)["”」](?!\S)|(\S+)')


@dataclass(frozen=True, slots=True)
class TextSources:
    listed: Listed
    view: LatestView
    items: Sequence[Item]  # all stored messages, the oldest first
    held: Sequence[Item]  # those of them that the client's history still stands for
    entries: Sequence[Entry]  # one for each of the `items`
    fold_keys: Sequence[bytes]
    turns: Sequence[StoredTurn]
    request: Request | None  # the last one, if it is in this process's memory


class _PlacedMessage(Struct, frozen=True):
    key: bytes  # of the prefix that it ends
    entry: Entry
    index: int | None  # in the latest request, if it is there
    fold: bytes = b""  # the key of the fold that replaced it


class _PlacedText(Struct, frozen=True):
    """One part of a message, and where it stands in the latest view."""

    message: str  # its message's key in hex, or "system" or "memory"
    original: Original
    where: Where
    position: int = 0  # among its message's parts
    index: int | None = None  # of its message in the latest request
    fold: bytes = b""
    shown: str | None = None  # what the view has in its place

    def is_in_view(self, span: Span) -> bool:
        """Whether the model was sent this span of the text."""
        if self.where == "shortened" and self.shown:
            return span[0] < span[1] and self.original.text[span[0] : span[1]] in self.shown
        return self.where in ("frozen", "memory", "active")


_Hits = list[tuple[_PlacedText, list[Span]]]


class TextFinder:
    def __init__(self, sources: TextSources, viewer: Viewer) -> None:
        self._sources, self._viewer = sources, viewer
        self._texts, self._missing = _texts(sources)

    def search(self, query: str, page: int) -> Json:
        """Finds the text with this ref, or else those with the whole query, or else with all its terms."""
        hits: _Hits = []
        if ref := re.fullmatch(REF, query, re.IGNORECASE):
            hits = [(text, [_NO_SPAN]) for text in self._texts if text.original.ref == ref[2].lower()]
        terms = terms_of(query)
        hits = hits or self._having([_whole(query)])
        apart = terms if not hits and len(terms) > 1 else []
        hits = self._having(apart) if apart else hits
        found = self._page_of(hits, page, apart)
        return {"hits": found, "words_only": bool(apart and hits), "missing": self._missing}

    def edited(self, page: int) -> Json:
        """Lists the texts that the view holds cleared or shortened."""
        hits = [(text, [_NO_SPAN]) for text in self._texts if text.where in ("cleared", "shortened")]
        return {"hits": self._page_of(hits, page)}

    def read(self, message: str, position: int, at: int, page: int | None, query: str) -> Json | None:
        """One page of a text, by default the page with character `at`. A match there is marked."""
        parts = [one for one in self._texts if one.message == message]
        found = next((one for one in parts if one.position >= position), None)
        if found is None:
            return None
        text = found.original.text
        paging = Paging(len(text), page or at // CHARACTERS_PER_PAGE + 1, CHARACTERS_PER_PAGE)
        terms = terms_of(query)
        needles = filter(None, (_whole(query), *terms))
        apart = terms if len(terms) > 1 and not _pattern(query).search(text) else []
        match = next(filter(None, (_pattern(needle).match(text, at) for needle in needles)), None)
        span = match.span() if match and paging.start <= at < paging.end else None
        start, end = span or (paging.end, paging.end)
        before, marked, after = text[paging.start : start], text[start:end], text[end : paging.end]
        original = self._facts(found, span or _NO_SPAN, apart if span else ()) | {
            "before": before,
            "match": marked,
            "after": after,
            "text": before + marked + after,
            "start": paging.start,
            "page": paging.page,
            "pages": paging.pages,
            "shown": None if found.shown is None else found.shown[:CHARACTERS_PER_PAGE],
            "parts": [one.position for one in parts],
        }
        return {"original": original}

    def _having(self, needles: Sequence[str]) -> _Hits:
        """The texts that have all the needles, in any case, each with the spans of the longest needle."""
        patterns = [_pattern(needle) for needle in sorted(needles, key=len, reverse=True)]
        # A pattern that ignores case is slow, so it sees only the texts that a plain search has found.
        spellings, hits = list(map(_caseless, _spellings(max(needles, key=len)))), []
        for text in self._texts:
            caseless = _caseless(whole := text.original.text)
            if any(one in caseless for one in spellings) and all(
                pattern.search(whole) for pattern in patterns
            ):
                matches = islice(patterns[0].finditer(whole), _MOST_MATCHES)
                hits.append((text, [match.span() for match in matches]))
        return hits

    def _page_of(self, hits: _Hits, page: int, apart: Sequence[str] = ()) -> Json:
        paging, rows = Paging(len(hits), page, _HITS_PER_PAGE), []
        for text, spans in paging.part(hits):
            start, end = span = next(filter(text.is_in_view, spans), spans[0])
            whole, after = text.original.text, 2 * _CONTEXT if span == _NO_SPAN else _CONTEXT
            excerpt = {
                "before": whole[max(start - _CONTEXT, 0) : start],
                "match": whole[start:end],
                "after": whole[end : end + after],
            }
            rows.append(self._facts(text, span, apart) | excerpt | {"at": start, "count": len(spans)})
        return paging.holding(rows)

    def _facts(self, text: _PlacedText, span: Span, apart: Sequence[str]) -> Json:
        """`apart` are the query's terms, if the text has them only separately."""
        original, in_view = text.original, text.is_in_view(span)
        if text.where == "shortened":
            in_view = in_view and all(_pattern(term).search(text.shown or "") for term in apart)
        fold = self._sources.fold_keys.index(text.fold) + 1 if text.fold else None
        where = "kept" if in_view and text.where == "shortened" else text.where
        label = self._viewer.say(f"where_{where}", fold=fold)
        return {
            "message": text.message,
            "part": text.position,
            "number": None if text.index is None else text.index + 1,
            "role": original.role,
            "kind": original.part.kind,
            "name": original.part.name[:200],
            "ref": original.ref or None,
            "characters": len(original.text),
            "in_view": in_view,
            "where": text.where,
            "label": self._viewer.say("words_only", where=label) if apart else label,
            "words_only": bool(apart),
            "fold": {"number": fold, "key": text.fold.hex()} if fold else None,
            "edited": self._last_edit(text),
        }

    def _last_edit(self, text: _PlacedText) -> Json | None:
        """When and why the text was cleared or shortened."""
        for turn in reversed(self._sources.turns):
            if (text.index, text.position) in turn.edited:
                told = (event.message(self._viewer.lang) for event in turn.events if event.kind != "started")
                return {"time": iso(turn.at), "message": " ".join(told)}
        return None


def terms_of(query: str) -> list[str]:
    """Its words. Those within quotes are one term."""
    return [quoted or word for quoted, word in _TERM.findall(query)][:_MOST_WORDS]


def _whole(query: str) -> str:
    """The query as one phrase, without quotes that enclose all of it."""
    terms = terms_of(query)
    return terms[0] if len(terms) == 1 else query


def _spellings(needle: str) -> list[str]:
    """A call's arguments are JSON, so the needle also matches with its quotes and backslashes escaped."""
    return list(dict.fromkeys((needle, json.dumps(needle, ensure_ascii=False)[1:-1])))


def _pattern(needle: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, _spellings(needle))), re.IGNORECASE)


def _caseless(text: str) -> str:
    """Texts that a pattern takes for equal are equal in this form. It takes Turkish's letters I for one."""
    return text.replace("\u0130", "i").replace("\u0131", "i").casefold()


def _texts(sources: TextSources) -> tuple[list[_PlacedText], int]:
    """Every text that can still be had, the oldest first, and how many messages in view cannot be had."""
    listed, fold, request = sources.listed, sources.view.fold, sources.request
    length = listed.latest.messages if listed.latest else 0
    messages, system = _stored_messages(sources), ""
    if request and request.transcript.has(*listed.about.reach):
        transcript, stored = request.transcript, {message.index for message in messages}
        rest = [at for at in range(min(length, len(transcript))) if at not in stored]
        try:
            system_texts = transcript.form.system_texts(plain(request.envelope.system))
            system = transcript.cleaned("\n\n".join(system_texts))
            messages += [_PlacedMessage(transcript.keys[at + 1], transcript.redacted[at], at) for at in rest]
        except RedactionError:
            system = ""
    texts = []
    if fold:
        texts.append(_PlacedText("memory", Original("", "system", Part("text", fold.texts[0])), "memory"))
    if system:
        texts.append(_PlacedText("system", Original("", "system", Part("text", system)), "frozen"))
    in_request = [message for message in messages if message.index is not None]
    noted_refs = set(noted_in(message.entry for message in in_request))
    for message in sorted(messages, key=lambda one: -1 if one.index is None else one.index):
        texts += _parts_of(message, sources, noted_refs)
    return texts, max(length - len({message.index for message in in_request}), 0)


def _stored_messages(sources: TextSources) -> list[_PlacedMessage]:
    held, view = {item.key: item for item in sources.held}, sources.view
    # The parents lead back from the end of the stored prefix, which gives each message its index.
    indexes, (length, key) = {}, view.reach
    for index in reversed(range(length)):
        if key in held:
            indexes[key], key = index, held[key].parent
    # A message that is out of view was replaced by the first fold that ends at it or after it.
    fold_keys, cut = set(sources.fold_keys), view.fold.cut if view.fold else 0
    replaced_by, fold = {}, b""
    for item in reversed(sources.held):
        if item.key in indexes and indexes[item.key] >= cut:
            fold = b""
        elif item.key in fold_keys:
            fold = item.key
        replaced_by[item.key] = fold
    # When a client edits its history, all later messages are stored again. Only one copy of each is kept.
    seen, found = {item.hash for item in sources.held}, []
    for item, entry in zip(sources.items, sources.entries, strict=True):
        if item.key in held or item.hash not in seen:
            seen.add(item.hash)
            fold = replaced_by.get(item.key, b"")
            found.append(_PlacedMessage(item.key, entry, indexes.get(item.key), fold))
    return found


def _parts_of(message: _PlacedMessage, sources: TextSources, noted_refs: set[str]) -> Iterator[_PlacedText]:
    """`noted_refs` are the outputs that the caller's own history has replaced with our notes."""
    entry, index, view, about = message.entry, message.index, sources.view, sources.listed.about
    frozen = view.fold.start if view.fold and about.last is None else about.frozen
    outlasts_folds = index is not None and (index < frozen or (view.fold and index in view.fold.carried))
    fold = b"" if outlasts_folds else message.fold
    for position, part in enumerate(entry.message.parts):
        if not part.text:
            continue
        original = Original(entry.ref(position), entry.message.role, part, entry.message.author)
        edit = None if index is None else view.edits.get((index, position))
        where: Where
        if edit and edit.kind != "restored":
            where = "shortened" if edit.kind in ("shortened", "paste") else "cleared"
        elif fold:
            where = "folded"
        elif index is None:
            where = "cleared" if original.ref in noted_refs else "dropped"
        elif part.kind == "reasoning" and index < about.stripped:
            where = "stripped"
        else:
            where = "frozen" if index < frozen else "active"
        shown = edit.shown(part.text) if edit else None
        yield _PlacedText(message.key.hex(), original, where, position, index, fold, shown)
