"""The skills that the agent has loaded: instructions that it must go on following."""

from __future__ import annotations

import re

from backfold.clients import markers, outcomes
from backfold.memory.files import touched
from backfold.memory.section import Item, Section, Work
from backfold.memory.voices import Piece


def _update(work: Work, piece: Piece) -> None:
    call, items = piece.call, work.of(SKILLS)
    if piece.voice == "client":
        # Its instructions follow the result that announced it.
        name = call.get("skill name command") if call.named("skill") else markers.skill_in(piece.text)
        if name:
            work.put(SKILLS, Item.of(name, piece.text, piece))
    elif piece.voice == "tool" and (name := _loaded(piece)) and not piece.failed:
        announced = markers.announces_skill(piece.text)
        # A later read of the same file may be of a few lines only.
        if not (name in items and len(items[name].body) > len(piece.text) and not call.named("skill")):
            work.put(
                SKILLS, Item(name) if announced else Item.of(name, outcomes.unwrapped(piece.text), piece)
            )


def _loaded(piece: Piece) -> str:
    call = piece.call
    by_shape = call.get("skill skillname skillid") and call.named("load use activate invoke open")
    if (by_shape or call.named("skill skills playbook runbook")) and not call.named(
        "list search find create write delete install"
    ):
        return " ".join(call.get("skill skillname skillid name id command playbook runbook slug").split())[
            :200
        ]
    if named := re.match(r"""\s*<(?:activated_)?skill\w{0,10} name=["']([^"'\n]{1,200})""", piece.text):
        return named[1] if named[1] in call.text and not call.path else ""
    paths = touched(piece)[1] if "SKILL.md" in call.text[:5000] else ()
    return " and ".join(found[1] for path in paths if (found := re.search(r"([^/\\]+)[/\\]SKILL\.md$", path)))


SKILLS = Section(
    "Skills loaded (load one again if only its name is here and you need it):", _update, whole=True
)
