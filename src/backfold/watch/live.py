"""The proxy's page, and the same facts as JSON."""

from __future__ import annotations

import json
import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from urllib.parse import urlencode

from backfold.phrases import phrase
from backfold.providers.plain import Json
from backfold.watch import Pages
from backfold.watch.chart import Chart
from backfold.watch.reader import iso

_VIEWS = ("conversations", "hits", "original", "conversation", "fold")
_PARAMETERS = ("id", "fold", "q", "edited", "message", "part", "at", "page", "fold_page", "side_page", "lang")


class Live:
    def __init__(self) -> None:
        self._pages = Pages()
        # The allowed scripts and styles are hashed from blank pages, so no conversation can add to them.
        blank = self.as_html({"message": "", "store": "up"}, {}, "en")
        blank += self._pages.render("chart.svg", chart=Chart((), 1000, 600, 800))
        self.allowed = (
            f"; script-src {_hashes(b'script', blank)}; style-src {_hashes(b'style', blank)}"
            "; img-src data:; connect-src 'self'; form-action 'self'"
        )

    def as_json(self, facts: Json) -> bytes:
        if chart := facts.get("chart"):
            points = [
                {
                    "time": iso(p.seconds),
                    "tokens": p.tokens,
                    "original": p.original,
                    "waited": p.waited,
                    "sent": p.sent,
                }
                for p in chart.points
            ]
            facts = facts | {"chart": points}
        return json.dumps(facts).encode()

    def as_html(self, facts: Json, query: Mapping[str, str], lang: str) -> bytes:
        here = {name: query[name] for name in _PARAMETERS if name in query}

        def to(**parameters: object) -> str:
            """A relative link, which keeps a token that is in the path."""
            chosen = {"lang": lang} if "lang" in here else {}
            return "?" + urlencode(chosen | parameters, errors="replace")

        if chart := facts.get("chart"):
            id = facts["conversation"]["id"]
            points = [replace(p, link=to(id=id, fold=p.link)) if p.link else p for p in chart.points]
            facts = facts | {"chart": replace(chart, points=points)}
        view = next((name for name in _VIEWS if name in facts), "base")
        return self._pages.render(
            f"live/{view}.html",
            **facts,
            lang=lang,
            live=view in ("conversations", "conversation")
            or not here.keys() & {"fold", "q", "edited", "message"},
            say=lambda name, **fields: phrase(f"page.{name}", lang, **fields),
            here=here,
            to=to,
            but=lambda **changes: to(**here | changes),
        )


def _hashes(tag: bytes, page: bytes) -> str:
    texts = re.findall(rb"<%b>(.*?)</%b>" % (tag, tag), page, re.DOTALL)
    return " ".join(f"'sha256-{b64encode(sha256(text).digest()).decode()}'" for text in texts)
