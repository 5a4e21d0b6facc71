"""HTML and SVG. Templates escape every value, so a transcript's text stays text."""

from __future__ import annotations

from typing import Any


class Pages:
    def __init__(self) -> None:
        from jinja2 import Environment, PackageLoader, StrictUndefined  # slow, so not at the start

        loader = PackageLoader("backfold.watch")
        self._environment = Environment(
            loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        self._environment.filters["number"] = "{:,.0f}".format
        self._environment.filters["dollars"] = _dollars

    def render(self, template: str, **values: Any) -> bytes:
        return self._environment.get_template(template).render(values).encode("utf-8", "replace")


def _dollars(amount: float) -> str:
    places = 3 if 0.0005 <= abs(amount) < 0.1 else 2
    return f"{'-' if round(amount, places) < 0 else ''}${abs(amount):,.{places}f}"
