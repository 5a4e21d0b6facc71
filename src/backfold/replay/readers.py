"""The scorer's own reading of a conversation: names, edited text, answers, tasks, pairing and what was typed.

The engine reads the same things to write its memory text. These readers deliberately share no pattern with
it, because a scorer that shared the engine's guesses would mark its own work.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from backfold.memory.names import strings
from backfold.providers.base import Provider
from backfold.providers.message import Message, Part
from backfold.text import CLOSE, OPEN
from backfold.transcript.transcript import Entry

_BACKSLASHES = re.compile(r"\\\\+")
_CODE_UNITS = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")

_NAME = re.compile(
    r"[\w.~-]*(?:/[\w.@-]+)+\.[A-Za-z]\w{0,5}\b"  # a path to a file
    r"|[\w.~-]*(?:/[\w.@-]+){2,}"  # to a folder
    r"|\b[\w-]{2,}\.(?:py|js|jsx|ts|tsx|go|rs|java|rb|c|h|cpp|cs|md|txt|json|ya?ml|toml|html|css|sh|sql)\b"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"  # ids
    r"|\b(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{6,}\b"
    r"|\b_*[A-Za-z][A-Za-z\d]*(?:_[A-Za-z\d]+)+\b"  # symbols
    r"|\b[A-Za-z][a-z\d]+(?:[A-Z][A-Za-z\d]*)+\b",
    re.ASCII,
)
_SHORTEST_NAME = 6

_OLD_TEXT_FIELD = re.compile(r"old_?(?:str|string|text)", re.IGNORECASE)
_SEARCH_BLOCK = re.compile(r"^(?:<{7}|-{7}) SEARCH.*\n(?::\w+:.*\n)*(?:-{7}\n)?", re.MULTILINE)
_HUNK = re.compile(r"^(?:@@|\*\*\* Update File:).*\n((?:(?!--- )(?:[ +-].*)?(?:\n|\Z))*)", re.MULTILINE)
_LINES_PER_EDIT = 40  # The longest lines of an edit stand for the rest.
_SHORTEST_LINE = 8  # A shorter line may be in any view by chance.

_QUESTION_TOOL = re.compile(
    r"(?<![a-z])(?:ask_?(?:user|human|question|followup|clarification)|request_?user_?input)|^question$",
    re.IGNORECASE,
)
_ANSWER_END = re.compile(r'"(?:, "|\.?$|\. [A-Z]| user notes| selected preview)')
_NO_ANSWER = re.compile(r"(?i)(?:The )?user (?:dismissed|declined|cancell?ed)|Unanswered$|<tool_use_error>")

_TASK_TOOL = re.compile(r"todo|task|plan|checklist", re.IGNORECASE)
_ADDS_TASK = re.compile(r"create|add", re.IGNORECASE)
_CLOSES_TASK = re.compile(r"delete|remove|complete|close", re.IGNORECASE)
_NEW_TASK_ID = re.compile(r"(?:#|\bid\W{1,4}|\btask (?=[a-f]*\d|[a-f]{6}\b))([\w-]+)", re.IGNORECASE)
_CHECKBOX = re.compile(r"(?:[-*] |\d+\. )?\[([ xX~-])\] (.+)")
_OPEN_STATUSES = ("pending", "in_progress", "in-progress", "todo", "open", "not_started", "blocked")
_TASK_TEXT_FIELDS = ("content", "step", "subject", "title", "task", "text", "description")


def flat(text: str) -> str:
    """One spelling for a text, however it was quoted: JSON's escapes are undone and whitespace is collapsed.

    Nothing is parsed, so JSON may be nested in JSON or cut short. A backslash that escapes nothing is lost,
    which does no harm when both sides of a comparison lose it.
    """
    if "\\" in text:
        text = _CODE_UNITS.sub(lambda units: json.loads(f'"{units[0]}"'), _BACKSLASHES.sub(r"\\", text))
        text = text.replace("\\n", " ").replace("\\r", " ").replace("\\t", " ").replace("\\", "")
    return " ".join(text.split())


def text_of(entry: Entry) -> str:
    """A message's text. Arguments are unescaped, so that a name looks the same in a call and in an output."""
    texts: list[str] = []
    for part in entry.message.parts:
        texts += strings(part.text) if part.kind == "call" else [part.text]
    return "".join(f"{text}\n" for text in texts)


def flat_text_of(entry: Entry, flat: Callable[[str], str]) -> str:
    """Questions are left out, because the options that one offers do not tell which was chosen."""
    return "".join(f"{flat(part.text)}\n" for part in entry.message.parts if not _is_question(part))


def left_out(text: str, other: str) -> str:
    """What lies between the start and the end that the two share."""
    head = _shared_start(text, other)
    tail = _shared_start(text[head:][::-1], other[head:][::-1])
    return text[head : len(text) - tail]


def _shared_start(a: str, b: str) -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda at: a[: at + 1] != b[: at + 1])


def _fields(text: str) -> dict[str, Any]:
    """The JSON object in a call or an output. Any other text has no fields."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _named_strings(fields: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each string at any depth with the name of its field, the last one first."""
    waiting = list(fields.items())
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(name, item) for item in value]
        elif isinstance(value, str):
            yield name, value


def names_used(calls: Sequence[Part]) -> list[str]:
    """The paths, ids and symbols in these calls, each once."""
    words = dict.fromkeys(word for call in calls for text in strings(call.text) for word in text.split())
    names = []
    for word in words:
        if _SHORTEST_NAME <= len(word) < 500 and not (word.isalpha() and word.islower()):
            names += [name for name in _NAME.findall(word) if len(name) >= _SHORTEST_NAME]
    return list(dict.fromkeys(names))


def edited_lines(call: Part) -> Iterator[tuple[str, ...]]:
    """The old lines of each edit or hunk. They are compared one by one, since reads number their lines."""
    for text in _old_texts(call):
        if lines := dict.fromkeys(one for one in map(flat, text.splitlines()) if len(one) >= _SHORTEST_LINE):
            yield tuple(sorted(lines, key=len, reverse=True)[:_LINES_PER_EDIT])


def _old_texts(call: Part) -> Iterator[str]:
    for name, value in _named_strings(_fields(call.text) or {"input": call.text}):
        if _OLD_TEXT_FIELD.fullmatch(name):
            yield value
        elif name in ("diff", "patch") or "*** Begin Patch" in value:
            yield from (block.partition("\n=======")[0] for block in _SEARCH_BLOCK.split(value)[1:])
            for hunk in _HUNK.findall(value):
                yield "\n".join(line[1:] for line in hunk.splitlines() if not line.startswith("+"))


def _is_question(part: Part) -> bool:
    return part.kind == "call" and bool(_QUESTION_TOOL.search(part.name))


def _answers_to(question: Part, result: Part) -> list[str]:
    if "answers" in (fields := _fields(result.text)):
        return [flat(text) for _, text in _named_strings({"": fields["answers"]})][::-1]
    text = flat(result.text)
    if '"="' in text:  # The result lists pairs such as "Which colour?"="Blue".
        return [_ANSWER_END.split(rest, maxsplit=1)[0].strip() for rest in text.split('"="')[1:]]
    for tag in ("user_message", "answer"):
        if f"<{tag}>" in text:
            return [text.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()]
    # Some tools only show the question, and the answer is the next user message.
    asked = _fields(question.text).get("question")
    return [] if isinstance(asked, str) and flat(asked) in text else [text]


class TasksAndAnswers:
    """Reads one message after another, for the agent's open tasks and the user's answers to its questions."""

    def __init__(self) -> None:
        self.answers: tuple[str, ...] = ()
        self._calls: defaultdict[str, deque[Part]] = defaultdict(deque)  # Several calls may share an id.
        self._listed: list[str] = []  # the open tasks of the newest list that was written whole
        self._added: dict[str, str] = {}  # by id, the tasks that were added one by one
        self._closed: set[str] = set()  # the ids of those that are done

    @property
    def open_tasks(self) -> tuple[str, ...]:
        added = (text for id, text in self._added.items() if id not in self._closed)
        return tuple(dict.fromkeys(filter(None, [*self._listed, *added])))

    def add(self, message: Message) -> None:
        for part in message.parts:
            if part.kind == "call":
                self._calls[part.id].append(part)
            elif part.kind == "result" and self._calls[part.id]:
                call = self._calls[part.id].popleft()
                if _TASK_TOOL.search(call.name) and not part.failed:
                    self._read_task_call(call.name, _fields(call.text), part)
                if _is_question(call) and not part.failed:
                    given = filter(None, _answers_to(call, part))
                    self.answers += tuple(answer for answer in given if not _NO_ANSWER.match(answer))

    def _read_task_call(self, tool: str, arguments: dict[str, Any], result: Part) -> None:
        # A list beside a message is a subagent's, and the one in a "view" is a placeholder.
        if arguments.get("command") == "view" or {"message", "todos"} <= arguments.keys():
            return
        for name, value in arguments.items():
            if (listed := _open_tasks_in(name, value)) is not None:
                self._listed = listed
                return
        id = next((str(arguments[name]) for name in ("taskId", "task_id", "id") if name in arguments), "")
        if _ADDS_TASK.search(tool):
            if new_id := _NEW_TASK_ID.search(result.text):
                self._added[new_id[1]] = _task_text(arguments)
                self._closed.discard(new_id[1])
        elif id in self._added:
            # A new description is a note on the task, and not its new text.
            self._added[id] = _task_text(arguments | {"description": None}) or self._added[id]
            if _is_open(arguments):
                self._closed.discard(id)
            elif arguments.get("status") or _CLOSES_TASK.search(tool):
                self._closed.add(id)


def _open_tasks_in(name: str, value: object) -> list[str] | None:
    """None unless this argument is a whole task list."""
    if name == "todos" and isinstance(value, str):
        boxes = (_CHECKBOX.match(line.strip()) for line in value.splitlines())
        return [flat(box[2]) for box in boxes if box and box[1] not in "xX"]
    if value == []:
        return [] if name in ("todos", "plan", "task_list") else None
    if isinstance(value, list) and all(isinstance(task, dict) and "status" in task for task in value):
        return [_task_text(task) for task in value if _is_open(task)]
    return None


def _is_open(task: dict[str, Any]) -> bool:
    return str(task.get("status")).lower() in _OPEN_STATUSES


def _task_text(task: dict[str, Any]) -> str:
    return next((flat(task[name]) for name in _TASK_TEXT_FIELDS if isinstance(task.get(name), str)), "")


class Pairing:
    """Reads one message after another, to tell whether a provider would take them.

    The right side must speak first, and each call must have its result before the model speaks again.
    """

    def __init__(self, form: Provider) -> None:
        self._opens_with_user = form.opens_with_user
        self._open_calls: Counter[str] = Counter()
        self._last_role: str | None = None
        self._broken = False

    @property
    def is_valid(self) -> bool:
        return self._last_role is not None and not self._broken and not self._open_calls

    def add(self, message: Message) -> None:
        if message.role == "system":
            return
        if self._last_role is None:
            self._broken = self._opens_with_user and message.role != "user" and not message.compaction
        elif self._last_role == "user" and message.role == "model" and self._open_calls:
            self._broken = True
        self._last_role = message.role
        for part in message.parts:
            if part.kind == "call":
                self._open_calls[part.id] += 1
            elif part.kind == "result" and self._open_calls[part.id]:
                self._open_calls[part.id] -= 1
                if not self._open_calls[part.id]:
                    del self._open_calls[part.id]
            elif part.kind == "result":
                self._broken = True


# What the user typed. In doubt a text is taken for the user's, so that a doubt shows as a loss. A new client
# needs no pattern here, since its log reader says which texts are the client's.
_CLIENT_TAG = re.compile(
    r"^[ \t]*<(system[-_]reminder|ide_\w+|(?:local-)?command-\w+|bash-\w+|environment_(?:context|details)"
    r"|user_instructions|user_shell_command|skill|turn_aborted|session_context|hook_context|state_snapshot"
    r"|[\w-]{1,40}[-_](?:notification|hook)|teammate-message|\w{1,20}_internal_context)(?: [^<>\n]*)?>",
    re.MULTILINE,
)
_CLIENT_TEXT = re.compile(
    r"Caveat: The messages below|Base directory for this skill:|# AGENTS\.md instructions"
    r"|This session is being continued from|Another language model started|Operation stopped by hook"
    r"|(?:Stop|\w+ToolUse\S*) hook |System: Please continue|Tool loaded\.$|Warning: apply_patch was"
    r"|\[(?:ERROR\] You did not use a tool|TASK RESUMPTION\])|# task_progress RECOMMENDED"
)
_INTERRUPTED = re.compile(r"\A\s*\[Request interrupted by user[^\]\n]*\]")
_WRAPPED = re.compile(
    r"<(task|user_message|feedback|user_query)>(.*)</\1>|# Context from my IDE.*## My request for \w+:(.*)",
    re.DOTALL,
)
_COMMAND = re.compile(r"<command-name>([^<]*)<.*?<command-args>(.+?)</command-args>", re.DOTALL)
# How an agent that writes its calls as text is answered.
_OUTPUT = re.compile(
    r"(?i)(?:observation|execution result[^\n]{0,80}|exit code|\[[^\n]{1,300}\] result"
    r"|tool (?:result|output)):"
    r"|<(?:returncode|output|observation|tool_(?:response|result)|function_results?)>"
)
_INSIDE = re.compile(
    r"(?:\AThe user doesn't want to [^\n]{0,300}?the user said|<system-reminder>\s*The user sent "
    r"(?:the following message|a new message while you were working)):(.*?)"
    r"(?:\n\n(?:Please address this|IMPORTANT: After completing|Note: The user's next|This is how Claude)"
    r"|</?system-reminder>|\Z)",
    re.DOTALL,
)
_QUOTED = re.compile(r"<user_said [^<>\n]*>(.*?)</user_said>", re.DOTALL)
_GAP = re.compile(r"\d characters|truncated|omitted|shortened|…|\.\.\.")  # what a cut leaves in the middle
_TELLING = 20  # characters; a shorter text may stand anywhere by chance
_SAME_START = 40


class Typed(NamedTuple):
    at: int  # the index of its message
    text: str


class Words(NamedTuple):
    """What one message holds of the user's words."""

    typed: list[str]
    around: str  # all its text in the user's role, in which another system may quote the user


def typed_in(entries: Sequence[Entry], client_texts: Container[str] = ()) -> list[Typed]:
    """`client_texts` are the texts of which a log shows that no user typed them."""
    words = (words_of(entry.message, client_texts) for entry in entries)
    return [Typed(at, text) for at, one in enumerate(words) for text in one.typed]


def words_of(message: Message, client_texts: Container[str] = ()) -> Words:
    if message.role == "model":
        return Words([], "")
    typed: list[str] = []
    around = []
    for part in message.parts:
        text = part.text
        if part.kind == "text" and text in client_texts:
            continue
        if part.kind == "text" and OPEN in text and text.rstrip().endswith(CLOSE):
            text, _, memory = text.rpartition(OPEN)
            typed += (one for quoted in _QUOTED.findall(memory) for one in list(_typed(quoted)) or [quoted])
            around.append(memory)
        if "The user " in text and part.kind in ("text", "result"):
            typed += _INSIDE.findall(text)
        if part.kind == "text" and message.role == "user":
            typed += _typed(text)
            around.append(text)
    return Words([plain for text in typed if (plain := _plain(text))], _plain("\n".join(around)))


def _plain(text: str) -> str:
    return text.strip().replace("&lt;", "<")  # as a memory text spells a tag of its own


def _typed(text: str) -> Iterator[str]:
    if "<command-args>" in text and (command := _COMMAND.search(text)) and command[2].strip():
        yield f"{command[1].strip()} {command[2].strip()}"
    text = _INTERRUPTED.sub("", text).strip()
    if text.startswith("# AGENTS.md") and "</INSTRUCTIONS>" in text:
        text = text.rpartition("</INSTRUCTIONS>")[2].strip()
    if _CLIENT_TEXT.match(text):
        return
    kept = []
    while (opened := _CLIENT_TAG.search(text)) and (end := text.find(f"</{opened[1]}>", opened.end())) > 0:
        kept.append(text[: opened.start()])
        text = text[end + len(opened[1]) + 3 :]
    text = "".join([*kept, text]).strip()
    if wrapped := _WRAPPED.fullmatch(text):
        yield wrapped[2] or wrapped[3] or ""
    elif text and not _OUTPUT.match(text):
        yield text


def missing(typed: Sequence[Typed], view: Sequence[Words]) -> Iterator[tuple[Typed, str]]:
    """Each message that the view does not hold whole, with the part of it that is gone.

    A text of the view stands for one message only, so one "yes" does not keep five.
    """
    shown = Counter(text for words in view for text in words.typed)
    lacking = []
    for one in reversed(typed):
        if shown[one.text]:
            shown[one.text] -= 1
        else:
            lacking.append(one)
    around = "\n".join(words.around for words in view) if lacking else ""
    wanted = Counter(one.text for one in typed)
    inside = {one.text for one in set(typed) - set(lacking)}
    for one in lacking:
        text = one.text
        if len(text) >= _TELLING and (copies := around.count(text)):
            # A copy does not count if it is inside another message, or has stood for this text already.
            others = sum(other.count(text) * wanted[other] for other in inside if other != text)
            if copies - others >= wanted[text]:
                continue
        wanted[text] -= 1
        start = text[:_SAME_START]
        alike = [other for other, count in shown.items() if count and other.startswith(start)]
        alike = [other for other in alike if text.startswith(other) or _GAP.search(left_out(other, text))]
        best = min(alike, key=lambda other: len(left_out(text, other)), default="")
        if best:
            shown[best] -= 1
        if gone := left_out(text, best):
            yield one, gone
