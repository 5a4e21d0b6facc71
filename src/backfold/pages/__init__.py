"""HTML and SVG. Templates escape every value, so a transcript's text stays text."""

from __future__ import annotations

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


class Pages:
    def __init__(self) -> None:
        loader = PackageLoader("backfold.pages")
        self._environment = Environment(
            loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        self._environment.filters["number"] = "{:,.0f}".format

    def render(self, template: str, **values: Any) -> bytes:
        return self._environment.get_template(template).render(values).encode("utf-8", "replace")
