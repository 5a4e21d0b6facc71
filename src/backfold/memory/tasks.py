"""The agent's task list, whether its tool rewrites the list or updates items one by one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from backfold.clients import background
from backfold.clients.calls import Call, by_plain_key, first, parsed
from backfold.memory.section import Item, Section, Work, line
from backfold.memory.voices import Piece

_CLOSED = "completed complete done finished closed resolved cancelled canceled skipped abandoned"
_OPEN = (
    "pending todo to_do open new not_started queued waiting blocked in_progress inprogress active doing"
    " started"
)
_TASKS = "task tasks todo todos tracker checklist"
_STEPS = "step subtask goal milestone agenda"
_KEEPING = "add create new set update mark complete finish remove delete"
_RECORDS = r"ticket|issue|order|bug|record|row|booking|product|invoice"
_LISTS = r"todo|task|plan|step|checklist|progress|agenda"
_TEXT = "subject title content step task text todo item name label summary description"
_ID = "taskid todoid itemid stepid subtaskid goalid id number"
_HEAD = r"\[([^\]]*)\] (?:#(\S+) )?(.*)"
_BOX = r"(?m)^[ \t]*(?:[-*+] |\d+[.)] )?\[([ xX~/-]?)\] +(\S.*)"
_LISTED = r"(?m)^#(\w+)\.? \[(\w+)\] (.+)"

Task = tuple[str, str, str]  # status, id, text


def is_task_call(call: Call) -> bool:
    return bool(_list_in(call)) or (_names_tasks(call) and not call.get("prompt message"))


def _names_tasks(call: Call) -> bool:
    return call.named(_TASKS) or (call.named(_STEPS) and call.named(_KEEPING))


def _update(work: Work, piece: Piece) -> None:
    call = piece.call
    if piece.voice != "tool":
        return
    listed = _list_in(call)
    # Cline adds its list to any call, so that list holds even if the call fails.
    if (listed is None and not _names_tasks(call)) or ("taskprogress" not in call.fields and piece.failed):
        return
    if listed is None:
        _one_item(work, piece)
    elif call.fields.get("merge") is True or call.named("add append") or any(not task[2] for task in listed):
        for task in listed:
            _set(work, piece, task)
    else:
        work.of(TASKS).clear()
        for task in listed:
            work.put(TASKS, Item(_head(task), place=piece.place))


def _one_item(work: Work, piece: Piece) -> None:
    call, output = piece.call, piece.text[:50_000]
    id, status, text = call.get(_ID), _status(call.fields), call.get(_TEXT)
    # One tool may do it all, with the verb as an argument.
    verb = Call(f"{call.name}_{call.get('action command operation op')[:40]}", "")
    if verb.named("create add new") and text and not call.get("prompt message"):
        made = re.search(
            r"""(?i)(?:#|\b(?:task[ _]?)?id\b["']?[:= ]+["']?|\b(?:task|todo) )([\w.-]*\d[\w-]*"""
            r"""|[a-f]{6}\b)""",
            output[:300],
        )
        details = call.get("description details notes")
        _set(
            work,
            piece,
            (status or "pending", id or (made[1] if made else ""), text),
            details * (details != text),
        )
    elif (id or text) and not verb.named("list read view get output stop kill result"):
        verbs = (
            ("delete remove", "deleted"),
            ("complete finish close done", "completed"),
            ("start", "in_progress"),
        )
        status = status or next((means for words, means in verbs if verb.named(words)), "")
        if id or (status and any(_task(item)[2] == text for item in work.of(TASKS).values())):
            _set(work, piece, (status, id, call.get("subject title content") if id else text))
    elif verb.named("list read") and work.of(TASKS):  # others may have changed the list
        for number, status, text in re.findall(_LISTED, output):
            _set(work, piece, (status, number, re.sub(r" \[blocked by [^\]]*\]$", "", text)))


def _set(work: Work, piece: Piece, task: Task, details: str = "") -> None:
    """Adds a task, or changes one where it stands."""
    items, (status, id, text) = work.of(TASKS), task
    at, sought = (1, id.lstrip("#")) if id else (2, text)
    old = next((item for item in items.values() if sought in item.head and _task(item)[at] == sought), None)
    if old is None:
        if text and status != "deleted":
            work.put(TASKS, Item(_head((status or "pending", id, text)), details, place=piece.place))
        return
    before = _task(old)
    new = replace(old, head=_head((status or before[0], id or before[1], text or before[2])))
    new = new if _is_open(new) else replace(new, body="")
    kept = [new if item is old else item for item in items.values() if item is not old or status != "deleted"]
    items.clear()
    items.update((item.head, item) for item in kept)


def _list_in(call: Call) -> list[Task] | None:
    """The list that a call writes. Such a list has a text and a status in each item."""
    nested = (by_plain_key(value) for value in call.fields.values() if isinstance(value, dict))
    for key, value in chain(call.fields.items(), *(inner.items() for inner in nested)):
        # A list that goes with a task to a subagent is the subagent's.
        if not isinstance(value, list | str) or (key != "taskprogress" and background.delegates(call)):
            continue
        hinted = re.search(_LISTS, key) or call.named("todo todos checklist")
        if isinstance(value, str) and hinted:
            boxes = re.findall(_BOX, value) if key != "plan" or call.named("update") else []
            if boxes and not (call.path and key == "content"):
                return [(_marked(mark), "", text) for mark, text in boxes]
            value = parsed(value)
        if value == [] and re.search("todo|tasklist|^plan$", key) and call.get("command") != "view":
            return []
        if not (isinstance(value, list) and value):
            continue
        own = re.fullmatch("todos?(?:list)?", key) or (
            key in ("checklist", "items") and call.named("todo todos checklist")
        )
        if own and all(isinstance(one, str) for one in value):
            boxed = (re.match(_BOX, one) or re.match("()(.*)", one) for one in value[:400])
            return [(_marked(one[1]), "", one[2]) for one in boxed if one and one[2]]
        if all(isinstance(one, dict) for one in value) and (hinted or not re.search(_RECORDS, key)):
            tasks = [_read(by_plain_key(one)) for one in value[:400]]
            known = [status in f"{_OPEN} {_CLOSED}".split() for status, _, _ in tasks]
            if (
                any(known) and all(id or text for _, id, text in tasks)
                if hinted
                else _is_plainly(tasks, known)
            ):
                return [(status or "pending" * bool(text), id, text) for status, id, text in tasks]
    return None


def _marked(mark: str) -> str:
    return {"": "pending", "x": "completed"}.get(mark.strip().lower(), "in_progress")


def _is_plainly(tasks: Sequence[Task], known: Sequence[bool]) -> bool:
    """Orders and tickets have a status too, but they are seldom named by a sentence."""
    return all(known) and all(" " in text or not text.isascii() for _, _, text in tasks)


def _read(fields: Mapping[str, Any]) -> Task:
    sentences = (value for value in fields.values() if isinstance(value, str) and " " in value)
    id = first(fields, _ID)
    text = first(fields, _TEXT) or ("" if id else max(sentences, key=len, default=""))
    return _status(fields), id, text


def _status(fields: Mapping[str, Any]) -> str:
    ticked = next(
        (fields[key] for key in ("done", "completed", "checked") if type(fields.get(key)) is bool), None
    )
    status = first(fields, "status state") or {None: "", True: "completed", False: "pending"}[ticked]
    return re.sub(r"\W+", "_", status.lower())[:30]


def _head(task: Task) -> str:
    status, id, text = task
    return line(f"[{status}] {'#' + '_'.join(id.lstrip('#').split()) + ' ' if id else ''}{text}")


def _task(item: Item) -> Task:
    found = re.match(_HEAD, item.head)
    return (found[1], found[2] or "", found[3]) if found else ("", "", item.head)


def _is_open(item: Item) -> bool:
    return _task(item)[0] not in _CLOSED.split()


def _open_first(items: Sequence[Item]) -> list[Item]:
    return [*filter(_is_open, items), *(item for item in reversed(items) if not _is_open(item))]


TASKS = Section("Task list:", _update, order=_open_first)
