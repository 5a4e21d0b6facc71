"""Searching a conversation's texts, and reading one of them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from backfold.providers.plain import Json
from backfold.recall.archive import REF
from backfold.watch.journal import StoredTurn
from backfold.watch.paging import Paging
from backfold.watch.reader import Reader, iso
from backfold.watch.texts import Text, Texts

CHARACTERS = 20_000  # of one text, on a page
_AROUND = 90
_PLACES = 100  # looked at in one text
_HITS = 20
_IN_VIEW = ("frozen", "memory", "active")

Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Finder:
    texts: Texts
    turns: Sequence[StoredTurn]
    fold_keys: Sequence[bytes]
    reader: Reader

    def search(self, query: str, page: int) -> Json:
        """Texts that have the query as it stands, in any case; failing that, those with all its words."""
        words = query.split()[:20]
        ref = re.fullmatch(REF, query, re.IGNORECASE)
        found = [(text, [(0, 0)]) for text in self.texts.all if ref and text.original.ref == ref[2].lower()]
        found = found or list(self._having([query]))
        found = found or (list(self._having(words)) if len(words) > 1 else [])
        return self._listed(found, page) | {"missing": self.texts.missing}

    def edited(self, page: int) -> Json:
        """What the view holds cleared or shortened."""
        return self._listed(
            [(one, [(0, 0)]) for one in self.texts.all if one.where in ("cleared", "shortened")], page
        )

    def read(self, message: str, position: int, at: int, page: int | None, query: str) -> Json | None:
        """The page of a text that holds the character `at`, unless another is asked for."""
        parts = [one for one in self.texts.all if one.message == message]
        found = next((one for one in parts if one.position >= position), None)
        if found is None:
            return None
        text = found.original.text
        paging = Paging.of(len(text), page or at // CHARACTERS + 1, CHARACTERS)
        start, end = paging.start, min(paging.start + CHARACTERS, len(text))
        patterns = (_pattern(one) for one in (query, *query.split()[:20]) if one)
        match = next(filter(None, (pattern.match(text, at) for pattern in patterns)), None)
        span = match.span() if match and start <= at < end else None
        marked, after = span or (end, end)
        pieces = {"before": text[start:marked], "match": text[marked:after], "after": text[after:end]}
        facts = self._facts(found, span or (0, 0)) | pieces | {"text": "".join(pieces.values())}
        shown = found.shown[:CHARACTERS] if found.shown is not None else None
        return {
            "original": facts
            | {
                "start": start,
                "page": paging.page,
                "pages": paging.pages,
                "shown": shown,
                "parts": [one.position for one in parts],
            }
        }

    def _having(self, needles: Sequence[str]) -> Iterator[tuple[Text, list[Span]]]:
        """The places are those of the longest needle."""
        patterns = [_pattern(needle) for needle in sorted(needles, key=len, reverse=True)]
        for text in self.texts.all:
            whole = text.original.text
            if all(pattern.search(whole) for pattern in patterns):
                yield text, [found.span() for found in islice(patterns[0].finditer(whole), _PLACES)]

    def _listed(self, found: list[tuple[Text, list[Span]]], page: int) -> Json:
        paging, rows = Paging.of(len(found), page, _HITS), []
        for text, spans in paging.part(found):
            start, end = span = next((span for span in spans if _is_seen(text, span)), spans[0])
            whole = text.original.text
            before, after = (
                whole[max(start - _AROUND, 0) : start],
                whole[end : end + _AROUND * (2 - bool(end))],
            )
            around = {"before": before, "match": whole[start:end], "after": after}
            rows.append(self._facts(text, span) | around | {"at": start, "count": len(spans)})
        return {"hits": paging.holding(rows)}

    def _facts(self, text: Text, span: Span) -> Json:
        original, seen = text.original, _is_seen(text, span)
        fold = self.fold_keys.index(text.fold) + 1 if text.fold else None
        place = text.number and (text.number - 1, text.position)
        turn = next((turn for turn in reversed(self.turns) if place in turn.edited), None)
        return {
            "message": text.message,
            "part": text.position,
            "number": text.number,
            "role": original.role,
            "kind": original.part.kind,
            "name": original.part.name[:200],
            "ref": original.ref or None,
            "characters": len(original.text),
            "in_view": seen,
            "where": text.where,
            "label": self.reader.say(
                f"where_{'kept' if seen and text.where == 'shortened' else text.where}", fold=fold
            ),
            "fold": {"number": fold, "key": text.fold.hex()} if fold else None,
            "edited": turn and {"time": iso(turn.at), "message": self._why(turn)},
        }

    def _why(self, turn: StoredTurn) -> str:
        return " ".join(event.message(self.reader.lang) for event in turn.events if event.kind != "started")


def _pattern(needle: str) -> re.Pattern[str]:
    """A call's arguments are JSON, where quotes and backslashes are escaped."""
    spellings = dict.fromkeys((needle, json.dumps(needle, ensure_ascii=False)[1:-1]))
    return re.compile("|".join(map(re.escape, spellings)), re.IGNORECASE)


def _is_seen(text: Text, span: Span) -> bool:
    if text.where != "shortened" or not text.shown:
        return text.where in _IN_VIEW
    return span[0] < span[1] and text.original.text[span[0] : span[1]] in text.shown
