"""The plan that the user approved, or the file that holds it."""

from __future__ import annotations

import json
import re

from backfold.clients.calls import Call
from backfold.memory.files import CHANGED
from backfold.memory.section import Item, Section, Work, line
from backfold.memory.tasks import is_task_call
from backfold.memory.voices import Piece
from backfold.memory.words import approves

_FILE = r"(?:(?<=: )|(?<=at ))[^\s'\"`]{1,300}\.(?:md|txt|markdown)\b"
_DECLINED = (
    r"(?i)^\W*no\b|\b(?:rejected|declined|denied|not (?:yet )?approved?|disapproved|manually exited|revise"
    r"|(?:approved|accepted)\W{1,4}false|changes requested|request(?:ed|s) changes)\b"
)
_TEXT = "plan plantext response proposal approach content markdown"


def _update(work: Work, piece: Piece) -> None:
    call, text = piece.call, piece.text
    if piece.voice == "user" and "<proposed_plan>" in piece.about and approves(text):
        _set(
            work,
            Item("", piece.about.rpartition("<proposed_plan>")[2].partition("</proposed_plan>")[0].strip()),
        )
    elif piece.voice == "client" and (named := re.match(r"The plan at (\S+) has been approved", text)):
        _set(work, Item(f"in {named[1]}"))
    elif piece.voice == "tool" and _submits(piece) and not piece.failed:
        said, _, shown = text.partition("## Approved Plan")
        if re.search(_DECLINED, said[:200]):
            return
        plan = shown.partition("\n")[2] or call.get(_TEXT) or _listed(call)
        written = (path for path in reversed(work.of(CHANGED)) if re.search(r"(?i)plan.*\.md$", path))
        named = re.search(_FILE, said[:2000])
        path = named[0] if named else call.get("planfilepath planfilename planpath") or call.path
        path = path or ("" if plan else next(written, ""))
        if plan or path:
            ref = (piece if shown else piece.caller or piece).ref if plan else ""
            _set(work, Item(line(f"in {path}") if path else "", plan.strip(), ref, piece.place))


def _listed(call: Call) -> str:
    steps = call.fields.get("steps") or call.fields.get("plan")
    texts = (
        one if isinstance(one, str) else json.dumps(one, ensure_ascii=False)
        for one in (steps if isinstance(steps, list) else [steps] * isinstance(steps, dict))
    )
    return "\n".join(texts)


def _submits(piece: Piece) -> bool:
    call = piece.call
    if call.words >= {"plan", "respond"}:
        return "ACT MODE" in piece.text[:300]
    if (
        not (call.named("plan planning approach") or call.fields.keys() & {"plan", "proposal"})
        or call.named("enter")
        or is_task_call(call)
    ):
        return False
    leaves = call.named("exit submit propose present approve approval confirm review")
    approved = bool(re.search(r"(?i)\bapproved\b", piece.text[:200]))
    if not (call.named("plan planning") or "plan" in call.fields):  # a proposal may be any document
        return leaves and approved
    return leaves or (bool(call.get("plan")) and approved)


def _set(work: Work, item: Item) -> None:
    work.of(PLAN).clear()
    work.put(PLAN, Item(item.head or "as proposed", item.body, item.ref, item.place))


PLAN = Section("Approved plan:", _update)
