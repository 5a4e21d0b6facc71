"""Which items of a recorded agent's task list are open, for the scorer."""

from __future__ import annotations

import re
from typing import Any

from backfold.providers.message import Part
from backfold.replay.text import fields, flat

_OPEN = frozenset(("pending", "in_progress", "in-progress", "todo", "open", "not_started", "blocked"))
_TEXTS = ("content", "step", "subject", "title", "task", "text", "description")
_IDS = ("taskId", "task_id", "id")
_TOOL = re.compile(r"todo|task|plan|checklist", re.IGNORECASE)
_ADDS = re.compile(r"create|add", re.IGNORECASE)
_REMOVES = re.compile(r"delete|remove|complete|close", re.IGNORECASE)
_NEW_ID = re.compile(r"(?:#|\bid\W{1,4}|\btask (?=[a-f]*\d|[a-f]{6}\b))([\w-]+)", re.IGNORECASE)
_CHECKBOX = re.compile(r"(?:[-*] |\d+\. )?\[([ xX~-])\] (.+)")


class TaskList:
    def __init__(self) -> None:
        self._whole: list[str] = []  # open in the newest list that was written whole
        self._texts: dict[str, str] = {}  # by id, of the items that were added one by one
        self._closed: set[str] = set()

    def open(self) -> tuple[str, ...]:
        single = (text for id, text in self._texts.items() if id not in self._closed)
        return tuple(dict.fromkeys(filter(None, [*self._whole, *single])))

    def read(self, call: Part, result: Part) -> None:
        if result.failed or not _TOOL.search(call.name):
            return
        arguments = fields(call.text)
        # A list beside a message is a subagent's, and the one in a "view" is a placeholder.
        if arguments.get("command") == "view" or {"message", "todos"} <= arguments.keys():
            return
        lists = (_open_in(name, value) for name, value in arguments.items())
        if (whole := next((found for found in lists if found is not None), None)) is not None:
            self._whole = whole
        elif _ADDS.search(call.name):
            if found := _NEW_ID.search(result.text):
                self._texts[found[1]] = _text(arguments)
                self._closed.discard(found[1])
        else:
            self._update(call.name, arguments)

    def _update(self, tool: str, arguments: dict[str, Any]) -> None:
        id = next((str(arguments[name]) for name in _IDS if name in arguments), "")
        if id not in self._texts:
            return
        # A new description is a note on the item, and not its new text.
        self._texts[id] = _text(arguments | {"description": None}) or self._texts[id]
        if _is_open(arguments):
            self._closed.discard(id)
        elif arguments.get("status") or _REMOVES.search(tool):
            self._closed.add(id)


def _open_in(name: str, value: object) -> list[str] | None:
    """The open items, if this argument is a whole task list."""
    if name == "todos" and isinstance(value, str):
        boxes = (_CHECKBOX.match(line.strip()) for line in value.splitlines())
        return [flat(box[2]) for box in boxes if box and box[1] not in "xX"]
    if not isinstance(value, list) or not (value or name in ("todos", "plan", "task_list")):
        return None
    if all(isinstance(item, dict) and "status" in item for item in value):
        return [_text(item) for item in value if _is_open(item)]
    return None


def _is_open(item: dict[str, Any]) -> bool:
    return str(item.get("status")).lower() in _OPEN


def _text(item: dict[str, Any]) -> str:
    return next((flat(item[name]) for name in _TEXTS if isinstance(item.get(name), str)), "")
