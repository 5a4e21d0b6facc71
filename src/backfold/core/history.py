"""Which originals the caller's history still holds. What it has erased is not recalled."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from backfold.core.rewrite import Layout, Rewrite
from backfold.recall.archive import Archive
from backfold.transcript import notes
from backfold.transcript.transcript import Entry


class History(Struct):
    layout: Layout | None = None  # of the latest request
    replaced: set[str] = set()  # the refs of what the memory text of a stored view stands for

    def follow(self, layout: Layout, rewrite: Rewrite, archive: Archive) -> None:
        """`rewrite` is how the last request was sent."""
        last, self.layout, memory, fold = self.layout, layout, layout.frozen.inherited, rewrite.fold
        if not (last and memory) or memory == last.frozen.inherited:
            return
        if fold and memory.rstrip() in fold.texts:
            earlier = self.replaced if last.frozen.inherited else set()
            self.replaced = earlier | refs_of(last.transcript.entries[: fold.cut])
        else:  # it is not known what this one replaced
            self.replaced = {original.ref for original in archive.originals()}

    def held(self, layout: Layout, stored: set[str]) -> set[str]:
        """The refs for one request. `stored` is the store's answer, which knows of other processes' folds."""
        return refs_of(layout.transcript.entries).union(
            *(self.replaced, stored) if layout.frozen.inherited else ()
        )


def refs_of(entries: Iterable[Entry]) -> set[str]:
    entries = list(entries)
    own = (entry.ref(at) for entry in entries for at, part in enumerate(entry.message.parts) if part.text)
    return {*own, *noted_in(entries)}


def noted_in(entries: Iterable[Entry]) -> tuple[str, ...]:
    """The refs of what a stored view holds cleared or shortened."""
    texts = (part.text for entry in entries for part in entry.message.parts if "] ref:" in part.text)
    return tuple(note["ref"] for text in texts for note in notes.found_in(text))
