"""Bringing back what a result only points to, as in "unchanged since the last read" or "screen unchanged".

The client does not know about folds, so it believes that the model still sees the earlier result.
"""

from __future__ import annotations

from backfold.core import carrying, folding
from backfold.core.edits import of_carried, restored
from backfold.core.rewrite import Layout, Rewrite, in_view
from backfold.transcript.transcript import Place


def with_meant(layout: Layout, rewrite: Rewrite, start: int, ceiling: int) -> Rewrite:
    """The rewrite with what the results from message `start` on point to, or else the very same rewrite.

    The newest are served first, while the view stays under `ceiling` units.
    """
    if not rewrite:
        return rewrite
    for place in carrying.meant_pictures(layout, start):
        new = _with_picture(layout, rewrite, place)
        if new is not rewrite and layout.size(new) <= ceiling:
            rewrite = new
    edits = restored(layout, rewrite, start, ceiling)
    return layout.revised(rewrite, edits=edits) if edits else rewrite


def _with_picture(layout: Layout, rewrite: Rewrite, place: Place) -> Rewrite:
    """Not every API takes a picture in a result, so it comes back in its own round, as a carried one."""
    if rewrite.fold and not in_view(place, rewrite.fold):
        if not (added := carrying.picture_round(layout, place[0]).difference(rewrite.fold.carried)):
            return rewrite
        fold = folding.with_needed(layout, rewrite.fold, added)
        cleared = {at: edit for at, edit in of_carried(layout, rewrite, fold).items() if at[0] in added}
        rewrite = layout.revised(rewrite, fold, cleared)
    # A picture that made the request too large for the provider stays out.
    if place not in rewrite.edits or rewrite.edits[place].kind == "media":
        return rewrite
    others = {at: edit for at, edit in rewrite.edits.items() if at != place}
    return Rewrite(rewrite.fold, others, layout.stale_after(place[0], rewrite.stale))
