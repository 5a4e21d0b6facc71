"""The sections for the work in hand: the task list, the files, the approved plan, and background work.

Each is read from the shapes of the agent's calls, so that any agent's tools work. A task tool may rewrite the
whole list, or update one item at a time.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from backfold.clients import kinds, markers, outputs
from backfold.clients.calls import Call, by_plain_key, first, parsed, per_call
from backfold.clients.effects import DELETED, within
from backfold.clients.markers import pattern, value_of
from backfold.memory import record
from backfold.memory.section import Draft, Items, Section, StateItem, line
from backfold.memory.voices import Piece
from backfold.memory.words import approves

# The task list.

_CLOSED = (
    "completed", "complete", "done", "finished", "closed", "resolved", "cancelled", "canceled", "skipped",
    "abandoned",
)  # fmt: skip
_OPEN = (
    "pending", "todo", "to_do", "open", "new", "not_started", "queued", "waiting", "blocked", "in_progress",
    "inprogress", "active", "doing", "started",
)  # fmt: skip
_TASKS = ("task", "tasks", "todo", "todos", "tracker", "checklist")
_STEPS = ("step", "subtask", "goal", "milestone", "agenda")
_KEEPING = ("add", "create", "new", "set", "update", "mark", "complete", "finish", "remove", "delete")
_RECORDS = r"ticket|issue|order|bug|record|row|booking|product|invoice"
_LISTS = r"todo|task|plan|step|checklist|progress|agenda"
_TASK_TEXT = (
    "subject", "title", "content", "step", "task", "text", "todo", "item", "name", "label", "summary",
    "description",
)  # fmt: skip
_TASK_ID = ("taskid", "todoid", "itemid", "stepid", "subtaskid", "goalid", "id", "number")
_HEAD = r"\[([^\]]*)\] (?:#(\S+) )?(.*)"
# An example is "Created task 7".
_NEW_ID = r"""(?i)(?:#|\b(?:task[ _]?)?id\b["']?[:= ]+["']?|\b(?:task|todo) )([\w.-]*\d[\w-]*|[a-f]{6}\b)"""
_NOT_UPDATING = ("list", "read", "view", "get", "output", "stop", "kill", "result")
_BOX = r"(?m)^[ \t]*(?:[-*+] |\d+[.)] )?\[([ xX~/-]?)\] +(\S.*)"

Task = tuple[str, str, str]  # status, id, text


def is_task_call(call: Call) -> bool:
    return bool(_list_in(call)) or (_names_tasks(call) and not call.get("prompt", "message"))


def _names_tasks(call: Call) -> bool:
    return call.name_has(*_TASKS) or (call.name_has(*_STEPS) and call.name_has(*_KEEPING))


def _each_step(update: Callable[[Draft, Piece], None]) -> Callable[[Draft, Piece], None]:
    """Makes a section's update see each call of a script as a call of its own."""

    def by_steps(draft: Draft, piece: Piece) -> None:
        for step in piece.steps:
            update(draft, step)

    return by_steps


def _update_tasks(draft: Draft, piece: Piece) -> None:
    call, listed = piece.call, _list_in(piece.call)
    if listed is None and not _names_tasks(call):
        return
    if piece.failed and not call.task_field:  # a list that rides along with another call holds anyway
        return
    adds = call.fields.get("merge") is True or call.name_has("add", "append")
    if listed is None:
        _one_item(draft, piece)
    elif adds or not all(text for _, _, text in listed):
        for task in listed:
            _set_task(draft, piece, task)
    else:
        draft.of(TASKS).clear()
        for task in listed:
            draft.put(TASKS, StateItem(_head(task), place=piece.place))


def _one_item(draft: Draft, piece: Piece) -> None:
    call, output = piece.call, piece.text[:50_000]
    id, status, text = call.get(*_TASK_ID), _status_in(call.fields), call.get(*_TASK_TEXT)
    # One tool may do it all, with the verb as an argument.
    verb = Call(f"{call.name}_{call.get('action', 'command', 'operation', 'op')[:40]}", "")
    if verb.name_has("create", "add", "new") and text and not call.get("prompt", "message"):
        task = status or "pending", id or value_of(re.search(_NEW_ID, output[:300])), text
        details = call.get("description", "details", "notes")
        _set_task(draft, piece, task, "" if details == text else details)
    elif (id or text) and not verb.name_has(*_NOT_UPDATING):
        status = status or _status_after(verb)
        if id:
            _set_task(draft, piece, (status, id, call.get("subject", "title", "content")))
        elif status and any(_task(item)[2] == text for item in draft.of(TASKS).values()):
            _set_task(draft, piece, (status, id, text))
    elif verb.name_has("list", "read") and draft.of(TASKS):  # others may have changed the list
        for found in pattern(kinds.TASK_LINE).finditer(output):
            id, status, text = (group for group in found.groups() if group is not None)
            _set_task(draft, piece, (status, id, text))


def _status_after(verb: Call) -> str:
    if verb.name_has("delete", "remove"):
        return "deleted"
    if verb.name_has("complete", "finish", "close", "done"):
        return "completed"
    return "in_progress" if verb.name_has("start") else ""


def _set_task(draft: Draft, piece: Piece, task: Task, details: str = "") -> None:
    """Adds a task, or changes one where it stands."""
    items, (status, id, text) = draft.of(TASKS), task
    at, sought = (1, id.lstrip("#")) if id else (2, text)
    old = next((item for item in items.values() if sought in item.head and _task(item)[at] == sought), None)
    if old is None:
        if text and status != "deleted":
            draft.put(TASKS, StateItem(_head((status or "pending", id, text)), details, place=piece.place))
        return
    before = _task(old)
    new = replace(old, head=_head((status or before[0], id or before[1], text or before[2])))
    new = replace(new, place=new.place if new.body else piece.place)
    new = new if _is_open(new) else replace(new, body="")
    kept = [new if item is old else item for item in items.values() if item is not old or status != "deleted"]
    items.clear()
    items.update((item.head, item) for item in kept)


@per_call
def _list_in(call: Call) -> list[Task] | None:
    """The list that a call writes. Such a list has a text and a status in each item."""
    nested = (by_plain_key(value) for value in call.fields.values() if isinstance(value, dict))
    for key, value in chain(call.fields.items(), *(inner.items() for inner in nested)):
        if not isinstance(value, list | str) or (tasks := _list_in_field(call, key, value)) is None:
            continue
        # A list that goes with a task to a subagent is the subagent's.
        if pattern(kinds.TASK_FIELD).fullmatch(key) or not outputs.delegates(call):
            return tasks
    return None


def _list_in_field(call: Call, key: str, value: Any) -> list[Task] | None:
    """A list may be text with checkboxes, a list of texts, or a list of objects."""
    is_todo_tool = call.name_has("todo", "todos", "checklist")
    hinted = is_todo_tool or re.search(_LISTS, key)
    if isinstance(value, str) and hinted:
        is_document = (key == "plan" and not call.name_has("update")) or (key == "content" and call.path)
        if not is_document and (boxes := re.findall(_BOX, value)):
            return [(_marked(mark), "", text) for mark, text in boxes]
        value = parsed(value)
    if not isinstance(value, list):
        return None
    if not value:
        return [] if re.search("todo|tasklist|^plan$", key) and call.get("command") != "view" else None
    is_own_field = re.fullmatch("todos?(?:list)?", key) or (is_todo_tool and key in ("checklist", "items"))
    if is_own_field and all(isinstance(one, str) for one in value):
        boxed = (re.match(_BOX, one) or re.match("()(.*)", one) for one in value[:400])
        return [(_marked(one[1]), "", one[2]) for one in boxed if one and one[2]]
    if not all(isinstance(one, dict) for one in value) or (not hinted and re.search(_RECORDS, key)):
        return None
    tasks = [_task_of(by_plain_key(one)) for one in value[:400]]
    known = [status in _OPEN or status in _CLOSED for status, _, _ in tasks]
    if hinted:
        is_list = any(known) and all(id or text for _, id, text in tasks)
    else:  # orders and tickets have a status too, but they are seldom named by a sentence
        is_list = all(known) and all(" " in text or not text.isascii() for _, _, text in tasks)
    if not is_list:
        return None
    return [("pending" if text and not status else status, id, text) for status, id, text in tasks]


def _marked(mark: str) -> str:
    return {"": "pending", "x": "completed"}.get(mark.strip().lower(), "in_progress")


def _task_of(fields: Mapping[str, Any]) -> Task:
    sentences = (value for value in fields.values() if isinstance(value, str) and " " in value)
    id = first(fields, *_TASK_ID)
    text = first(fields, *_TASK_TEXT) or ("" if id else max(sentences, key=len, default=""))
    return _status_in(fields), id, text


def _status_in(fields: Mapping[str, Any]) -> str:
    status = first(fields, "status", "state")
    ticks = [fields[key] for key in ("done", "completed", "checked") if type(fields.get(key)) is bool]
    if ticks and not status:
        return "completed" if ticks[0] else "pending"
    return re.sub(r"\W+", "_", status.lower())[:30]


def _head(task: Task) -> str:
    status, id, text = task
    if id:
        text = f"#{'_'.join(id.lstrip('#').split())} {text}"
    return line(f"[{status}] {text}")


def _task(item: StateItem) -> Task:
    found = re.match(_HEAD, item.head)
    return (found[1], found[2] or "", found[3]) if found else ("", "", item.head)


def _is_open(item: StateItem) -> bool:
    return _task(item)[0] not in _CLOSED


def _open_first(items: Sequence[StateItem]) -> list[StateItem]:
    return [*filter(_is_open, items), *(item for item in reversed(items) if not _is_open(item))]


TASKS = Section("Task list:", _each_step(_update_tasks), order=_open_first)


# The files that the agent has changed, and those that it has only read.


def _update_files(draft: Draft, piece: Piece) -> None:
    changed, read = piece.touched
    for head in changed:
        path, deleted = _located(draft, piece.call, head.removesuffix(DELETED)), head.endswith(DELETED)
        for items in draft.of(CHANGED), draft.of(READ):
            for other in _listings(draft, items, path):
                del items[other]
                path = max(path, other.removesuffix(DELETED), key=len)
            for other in [other for other in items if deleted and other.startswith(f"{path}/")]:
                del items[other]  # A deleted folder takes its files along.
        draft.put(CHANGED, StateItem(path + DELETED if deleted else path))
    for written in read:
        path = _located(draft, piece.call, written)
        if not (f"{written}: No such file" in piece.text or _listings(draft, draft.of(CHANGED), path)):
            draft.put(READ, StateItem(next(iter(_listings(draft, draft.of(READ), path)), path)))


def _located(draft: Draft, call: Call, path: str) -> str:
    """A command's path with its folder, unless that is the working folder or may be."""
    folder = call.get("workdir", "cwd", "dirpath", "directory").rstrip("/") if call.command else ""
    if folder.startswith("/") and _working_folder(draft) in ("", folder):
        folder = ""
    return " ".join(within(folder, path).split())


def _listings(draft: Draft, items: Items, path: str) -> list[str]:
    """The heads that name a file. An agent may use its relative path once, and its absolute one later."""
    name, found = path.rpartition("/")[2], []
    for head in (head for head in items if name in head):
        short, long = sorted((path, head.removesuffix(DELETED)), key=len)
        if short == long:
            return [head]
        if long.startswith("/") and long.endswith(f"/{short}"):
            home = _working_folder(draft)
            found += [head] if not home or within(home, short) == long else []
    return found if len(found) == 1 else []  # A path that fits several files names none of them for sure.


def _working_folder(draft: Draft) -> str:
    texts = (part.text for entry in draft.given.entries[:4] for part in entry.message.parts)
    return next(filter(None, map(markers.folder_in, texts)), "").rstrip("/")


CHANGED = Section("Files changed:", _each_step(_update_files))
READ = Section("Files only read:", None)


# The plan that the user approved, or the file that holds it.

_PLAN_FILE = r"(?:(?<=: )|(?<=at ))[^\s'\"`]{1,300}\.(?:md|txt|markdown)\b"
_DECLINED = (
    r"(?i)^\W*no\b|\b(?:rejected|declined|denied|not (?:yet )?approved?|disapproved|manually exited|revise"
    r"|(?:approved|accepted)\W{1,4}false|changes requested|request(?:ed|s) changes)\b"
)
_PLAN_FIELDS = ("plan", "plantext", "response", "proposal", "approach", "content", "markdown")


def _update_plan(draft: Draft, piece: Piece) -> None:
    if piece.voice == "user":
        if approves(piece.text) and (plan := markers.proposed_plan(piece.about)) is not None:
            _set_plan(draft, StateItem("as proposed", plan))
    elif piece.voice == "client":
        if path := value_of(pattern(kinds.PLAN_FILE).match(piece.text)):
            _set_plan(draft, StateItem(f"in {path}"))
    elif _submits(piece) and not piece.failed:
        _take_submitted(draft, piece)


def _take_submitted(draft: Draft, output: Piece) -> None:
    """The plan may be in the result, in the call, or in a file that either names or that was just written."""
    call, said = output.call, markers.before(kinds.PLAN_HEADING, output.text)
    if re.search(_DECLINED, said[:200]):
        return
    shown = output.text[len(said) :]
    plan = shown.partition("\n")[2] or call.get(*_PLAN_FIELDS) or _steps(call)
    named = re.search(_PLAN_FILE, said[:2000])
    path = named[0] if named else call.get("planfilepath", "planfilename", "planpath") or call.path
    if not (plan or path):
        path = next((one for one in reversed(draft.of(CHANGED)) if re.search(r"(?i)plan.*\.md$", one)), "")
    if plan or path:
        source = output if shown else output.caller or output
        head = line(f"in {path}") if path else "as proposed"
        _set_plan(draft, StateItem(head, plan.strip(), source.ref if plan else "", output.place))


def _steps(call: Call) -> str:
    steps = call.fields.get("steps") or call.fields.get("plan")
    if isinstance(steps, dict):
        steps = [steps]
    if not isinstance(steps, list):
        return ""
    return "\n".join(one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in steps)


def _submits(piece: Piece) -> bool:
    """Whether an output answers a call that hands in a plan for approval."""
    call = piece.call
    if call.shows_plan:
        return bool(pattern(kinds.PLAN_ACCEPTED).search(piece.text[:300]))
    about_plan = call.name_has("plan", "planning", "approach") or call.fields.keys() & {"plan", "proposal"}
    if not about_plan or call.name_has("enter") or is_task_call(call):
        return False
    leaves = call.name_has("exit", "submit", "propose", "present", "approve", "approval", "confirm", "review")
    approved = bool(re.search(r"(?i)\bapproved\b", piece.text[:200]))
    if not (call.name_has("plan", "planning") or "plan" in call.fields):  # a proposal may be any document
        return leaves and approved
    return leaves or (bool(call.get("plan")) and approved)


def _set_plan(draft: Draft, item: StateItem) -> None:
    draft.of(PLAN).clear()
    draft.put(PLAN, item)


PLAN = Section("Approved plan:", _update_plan, voices=("user", "client", "tool"))


# What the agent has started and not yet collected, and the reports of its subagents, which go to the record.

_SUBAGENT = "subagent"
_ABOUT_WORK = (
    "description", "taskname", "title", "task", "prompt", "message", "instruction", "query", "input",
)  # fmt: skip
_SENDER = r"""(?:(?:id|from|name|path)"?[=:] ?"|<task-id>|Task name: )([^"<\n]{1,60})"""


def _update_running(draft: Draft, piece: Piece) -> None:
    call, running = piece.call, draft.of(RUNNING)
    if piece.voice != "tool":
        text = piece.text
        is_report = pattern(kinds.REPORT).match(text) and not pattern(kinds.NOISE).match(text)
        if is_report or (running and pattern(kinds.WORK_NOTICE).search(text[:400])):
            ids = [id for id in map(_id, running) if _names(text[:1000], id)]
            if not _collect(draft, piece, ids) and is_report:
                _report(draft, _sender(piece), outputs.report_in(_untagged(text)), piece)
    elif asked := _asked_about(call, running):
        _collect(draft, piece, asked)
    elif (id := outputs.started(call, piece.text)) is not None:
        if not piece.failed:
            head = line(f"{id or '?'} ({_kind_of_work(call)}): {_what(call)}", 200)
            draft.put(RUNNING, StateItem(head, place=piece.place))
    # A report may well start with "Could not reproduce".
    elif outputs.delegates(call) and not (piece.part.failed or piece.refused or outputs.is_error(piece.text)):
        _report(draft, _what(call), outputs.report_in(piece.text), piece)


def _asked_about(call: Call, running: Items) -> list[str]:
    """An id that is a path may be given by its last part."""
    given = set(_values(call.arguments)) if running else set()
    return [
        id for id in map(_id, running) if id in given or (id[:1] == "/" and id.rpartition("/")[2] in given)
    ]


def _collect(draft: Draft, piece: Piece, ids: list[str]) -> bool:
    """Takes work that has ended off the list, and says whether that gave a subagent's report."""
    reported = False
    for head in [head for head in draft.of(RUNNING) if _id(head) in ids]:
        news = outputs.news_of(_id(head), ids, piece.text)
        if outputs.has_ended(piece.call, news):
            del draft.of(RUNNING)[head]
            if f" ({_SUBAGENT}): " in head and not outputs.stops(piece.call):
                _report(draft, head.partition("): ")[2], outputs.report_in(news), piece)
                reported = True
    return reported


def _sender(piece: Piece) -> str:
    """Who reports, in a block that no call has asked for."""
    named = value_of(re.search(_SENDER, piece.text[:1000])) or "work in the background"
    return f"{named} (a page or file may have written it)" if piece.voice == "appended" else named


def _untagged(block: str) -> str:
    return re.sub(r"^<[^<>]{1,400}>|</[\w-]{1,80}>$", "", block.strip())


def _report(draft: Draft, task: str, report: str, source: Piece) -> None:
    kind, report = record.REPORT, report.strip()
    draft.steps.append(
        record.Step(source.place[0], kind, kind.weight_of(report), line(task, 120), report, source.ref)
    )


def _kind_of_work(call: Call) -> str:
    if outputs.delegates(call):
        return _SUBAGENT
    return "command" if call.command else call.name


def _what(call: Call) -> str:
    return call.command or call.get(*_ABOUT_WORK)


def _id(head: str) -> str:
    return head.partition(" ")[0]


def _names(text: str, id: str) -> bool:
    return bool(re.search(rf"(?<![\w-]){re.escape(id)}(?![\w-])", text))


def _values(arguments: Any) -> Iterator[str]:
    """What a call gives as ids. A command such as `kill 4711` names one too."""
    for key, value in arguments.items():
        if re.search(r"(?i)ids?$|target|handle|name$|agent|job|task|session|process", key):
            yield from map(str, value if isinstance(value, list) else [value])
        elif isinstance(value, str) and value.startswith("kill "):
            yield from value[:200].split()


RUNNING = Section(
    "Started, and not yet collected:",
    _each_step(_update_running),
    voices=("tool", "client", "appended", "system"),
)
