"""Reading back what a conversation has folded away. The caller holds the driver's lock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from backfold.memory.text import Memory, standing_pins

if TYPE_CHECKING:
    from backfold.core.feedback import Sent
    from backfold.core.rewrite import Rewrite
    from backfold.core.state import State
    from backfold.recall.archive import Original
    from backfold.store.conversation import Line


def memory_text(state: State, stored: Rewrite | None) -> str:
    """With the pins as they stand now. A `stored` rewrite takes the place of the state's own."""
    layout, fold = state.history.layout, state.rewrite.fold
    if stored is not None:
        layout, fold = None, stored.fold
    if not (fold or (layout and layout.frozen.inherited)):
        return ""
    memory = fold.memory if fold else layout.inherited() if layout else Memory()
    wanted, has_recall = standing_pins(memory.pins, state.pins), bool(layout and layout.has_recall)
    if fold and wanted == memory.pins:
        return fold.texts[has_recall]
    return replace(memory, pins=wanted).render(recall=has_recall)


def recallable(state: State, sent: Sent | None, line: Line | None) -> list[Original]:
    """The originals of this history, without those that a rewind left behind. Raises if `redact` fails."""
    layout = sent.layout if sent and state.history.layout else state.history.layout
    if layout:  # an inherited fold's originals are not archived yet
        state.archive_hidden(sent.rewrite if sent else state.rewrite, layout.transcript)
    originals, held = state.archive.originals(), line.refs if line else None
    if layout and (sent or not (line and line.is_newer)):
        held = state.history.held(layout, held or set())
    return originals if held is None else [original for original in originals if original.ref in held]
