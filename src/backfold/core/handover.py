"""The memory text for a client that is about to replace its history with a summary of its own.

The text goes into that summary. From then on the client's history is a stored view, so the next fold adds to
it, and a resume needs nothing but the client's log.
"""

from __future__ import annotations

from msgspec.structs import replace

from backfold.clients import kinds
from backfold.clients.markers import pattern
from backfold.core import folding
from backfold.core.rewrite import Fold, Layout
from backfold.core.turn import Turn
from backfold.memory import words
from backfold.memory.text import new_pin
from backfold.transcript.transcript import Transcript

# A later fold has a reference of its own, which does not reach this far. A pin outlasts it.
_EARLIER = "To recall what came before the conversation was compacted, give the reference {}."


def is_asked_for(transcript: Transcript) -> bool:
    """Whether the request asks the model for the client's own summary."""
    newest = (entry.message for entry in transcript.entries[transcript.newest_round() :])
    texts = (part.text for one in newest if one.role == "user" for part in one.parts if part.kind == "text")
    return any(map(pattern(kinds.ASKS_SUMMARY).match, texts))


def fold_all(turn: Turn) -> None:
    """Folds up to the last model turn with the record alone, since the client's summary tells the rest."""
    layout, state = turn.layout, turn.state
    state.job = None
    plan = folding.plan_at(layout, turn.rewrite, state.archive, layout.transcript.newest_round(), None)
    written = folding.Written.by_record(plan, layout.transcript.count)
    fold = folding.make_fold(layout, turn.rewrite, plan, written, state.pins, turn.reference_of)
    turn.commit(layout.revised(turn.rewrite, fold))


def text_of(layout: Layout, fold: Fold) -> str:
    """The fold's memory text, for a history that no longer has the opening request or any carried round."""
    memory = fold.memory
    opening = words.choose(words.said_in(layout.opening()), layout.shares.total // 4, layout.transcript.count)
    is_current = memory.current == "opening"
    before_all = min([0, *(at for at, _ in memory.record), *(said.at for said in memory.words)]) - 1
    quoted = (replace(said, latest=is_current, at=before_all) for said in opening)
    return replace(
        memory,
        words=(*quoted, *memory.words),
        current="quoted" if is_current else memory.current,
        opening_past=False,
        kept=0,
        pins=(*memory.pins, new_pin(_EARLIER.format(memory.reference))) if memory.reference else memory.pins,
    ).render(recall=layout.has_recall)
