"""One page of a long list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from backfold.providers.plain import Json

T = TypeVar("T")

ROWS = 50


@dataclass(frozen=True, slots=True)
class Paging:
    total: int
    page: int
    pages: int
    size: int

    @classmethod
    def of(cls, total: int, page: int, size: int = ROWS) -> Self:
        pages = max(1, -(-total // size))
        return cls(total, min(page, pages), pages, size)

    @property
    def start(self) -> int:
        return (self.page - 1) * self.size

    def part(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[self.start : self.start + self.size]

    def holding(self, rows: list[Json]) -> Json:
        return {"total": self.total, "page": self.page, "pages": self.pages, "rows": rows}
