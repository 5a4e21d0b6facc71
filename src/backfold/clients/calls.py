"""A tool call, read by its shape, whether the API carries it or the model wrote it as text.

Tools are told by the words in their names and by their arguments, so a client's tools need no list.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from backfold.clients import kinds
from backfold.clients.markers import pattern

P = ParamSpec("P")
T = TypeVar("T")

# These are the tools that backfold offers a model.
RECALL_TOOL = "recall"
FOLD_TOOL = "fold_context"

_LENIENT = json.JSONDecoder(strict=False)
_READ = 1_000_000  # characters of a model's text in which calls are looked for
_PATH_KEY = (
    r"(?:target|absolute|relative|notebook|source|src|output|dest|destination)?(?:file)?(?:path"
    r"|file)(?:name)?"
)
_FILE = r"[^\s:]{0,300}\w\.[A-Za-z]\w{0,7}"
# Tags in which models think or answer. They are no tools.
_PROSE_TAGS = "think|thinking|thought|reasoning|analysis|answer|summary|details|proposed_plan|div|html|svg"


class Call(Struct, frozen=True, dict=True):
    name: str
    text: str  # the arguments
    sure: bool = True  # False for code that the model may only be showing, or that a script may skip

    @cached_property
    def answers(self) -> dict[object, object]:
        """What `per_call` keeps."""
        return {}

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        found = parsed(self.text)
        if isinstance(found, dict):
            return found
        return {"input": self.text} if self.text else {}

    @cached_property
    def fields(self) -> Mapping[str, Any]:
        """The arguments, with their names spelled as `by_plain_key` does."""
        return by_plain_key(self.arguments)

    @cached_property
    def words(self) -> frozenset[str]:
        """The words of the tool's name, without an MCP server's name before it."""
        name = self.name[-200:].rpartition("__")[2]
        return frozenset(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))

    def name_has(self, *words: str) -> bool:
        """Whether the tool's name has any of these words."""
        return not self.words.isdisjoint(words)

    def get(self, *keys: str) -> str:
        return first(self.fields, *keys)

    @property
    def task_field(self) -> str:
        """The field in which a client sends its task list along with any call, if this call has one."""
        return next(filter(pattern(kinds.TASK_FIELD).fullmatch, self.fields), "")

    @property
    def shows_plan(self) -> bool:
        """Whether the tool shows a plan, and waits for the user's reply."""
        return self.words >= {"plan", "respond"}

    @cached_property
    def script(self) -> str:
        """The JavaScript from which it calls other tools. Some clients' shell has the same name."""
        if not pattern(kinds.SCRIPT_TOOL).fullmatch(self.name) or self.fields.keys() & {"command", "cmd"}:
            return ""
        return self.get("input", "code", "source", "script")

    @cached_property
    def path(self) -> str:
        """The file that it names, by an argument's name or else by its value."""
        texts = {k: v for k, v in self.fields.items() if isinstance(v, str) and 0 < len(v) < 500}
        named = (value for key, value in texts.items() if re.fullmatch(_PATH_KEY, key))
        shaped = (value for value in texts.values() if "/" in value and re.fullmatch(_FILE, value))
        path = next(named, "") or next(shaped, "")
        return path if path.isprintable() else ""

    @cached_property
    def command(self) -> str:
        """The shell command that it runs."""
        command = self.fields.get("command") or self.fields.get("cmd") or self.fields.get("commands")
        if isinstance(command, list):
            words = [str(word) for word in command]
            if len(words) == 3 and words[1] in ("-c", "-lc", "-Command"):
                return words[2]
            return "\n".join(words) if "commands" in self.fields else " ".join(words)
        if isinstance(command, str):  # an editor's "command" is only its mode
            return "" if self.path and " " not in command else command
        is_shell = self.name_has("bash", "shell", "sh", "terminal", "exec")
        return self.get("input", "script", "code") if is_shell and not self.script else ""


def per_call(read: Callable[Concatenate[Call, P], T]) -> Callable[Concatenate[Call, P], T]:
    """Keeps a reader's answers on the call that it reads, since planning, folding and clearing all ask."""

    @wraps(read)
    def remembering(call: Call, /, *more: P.args, **named: P.kwargs) -> T:
        answers, question = call.answers, (read, *more, *named.items())
        if question not in answers:
            answers[question] = read(call, *more, **named)
        return cast("T", answers[question])

    return remembering


def is_our_tool(name: str, tool: str) -> bool:
    """Whether a call's `name` means our `tool`. MCP clients put the server's name before the tool's."""
    return name == tool or name.endswith((f"backfold_{tool}", f"backfold__{tool}"))


def parsed(text: str) -> Any:
    """The JSON object or list in a text, or None."""
    try:
        return _LENIENT.decode(text) if text[:20].lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def by_plain_key(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same values, with `filePath`, `file_path` and `file-path` all spelled "filepath"."""
    return {key.lower().replace("_", "").replace("-", ""): value for key, value in values.items()}


def first(fields: Mapping[str, Any], *keys: str) -> str:
    """The first of these fields that holds a text or a number."""
    for key in keys:
        if key in fields and type(value := fields[key]) in (str, int) and value != "":
            return str(value)
    return ""


def spelled(call: Call) -> str:
    """The call as `name(key=value, …)`. The order in which its arguments came makes no difference."""
    values = (
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)}"
        for key, value in sorted(call.arguments.items())
    )
    return f"{call.name}({', '.join(values)})"


def written_calls(text: str) -> list[Call]:
    """The calls in the text of a model that has no tool calling."""
    text = text[-_READ:]
    readers = (_tagged_json, _functions, _invocations, _actions, _element, _bare_json, _code)
    return next((calls for read in readers if (calls := list(read(text)))), [])


def _call(name: object, arguments: object) -> Call:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
    return Call(str(name)[:200], text)


def _tagged_json(text: str) -> Iterator[Call]:
    """Reads `<tool_call>{"name": …}</tool_call>`, as Hermes and Qwen models write it."""
    for piece in text.split("<tool_call>")[1:]:
        found = parsed(piece.partition("</tool_call>")[0].strip())
        if isinstance(found, dict) and found.get("name"):
            yield _call(found["name"], found.get("arguments") or found.get("parameters"))


def _functions(text: str) -> Iterator[Call]:
    """Reads `<function=bash><parameter=command>…`, as OpenHands, SWE-agent and Qwen Coder have it."""
    for piece in text.split("<function=")[1:]:
        name, _, rest = piece.partition(">")
        pairs = (one.partition("</parameter>")[0].partition(">") for one in rest.split("<parameter=")[1:])
        yield _call(name, {key: value.strip("\n") for key, _, value in pairs})


def _invocations(text: str) -> Iterator[Call]:
    """Reads `<invoke name="bash"><parameter name="command">…`, if that ends the turn."""
    if not re.search(r"</invoke>\s*(?:</[\w:]+>\s*)?$", text[-100:]):
        return
    for piece in text.split('<invoke name="')[1:]:
        name, _, rest = piece.partition('"')
        pairs = (
            one.partition("</parameter>")[0].partition('">') for one in rest.split('<parameter name="')[1:]
        )
        yield _call(name, {key: value for key, _, value in pairs})


def _bare_json(text: str) -> Iterator[Call]:
    """Reads `{"tool": "bash", "args": …}`, if that ends the turn."""
    fenced, text = text.rstrip().endswith("```"), text.rstrip("` \n")
    start = re.search(r"(?m)^(?:[A-Za-z_ ]{1,20}: ?)?(?=\{)", text) if text.endswith("}") else None
    if start and isinstance(found := parsed(text[start.end() :]), dict):
        fields = by_plain_key(found)
        given = [key for key in fields if re.fullmatch(r"arg(?:ument)?s|param(?:eter)?s|\w*input", key)]
        name = first(fields, "tool", "toolname")
        if given and not name:
            name = first(fields, "function", "action", "name")
        rest = {key: value for key, value in found.items() if value != name}
        if name:
            # In a fence, or with a description, it may be a schema or an example.
            shown = fenced or "description" in fields
            yield replace(_call(name, fields[given[0]] if given else rest), sure=not shown)


def _actions(text: str) -> Iterator[Call]:
    """Reads the `Action: search` of ReAct prompts, and the `Calling tools:` of smolagents."""
    if found := re.search(r"(?m)^Action(?: \d+)?: ?([\w.-]{1,80})(?:\s{1,9}Action Input:|\[|\()", text):
        rest = text[found.end() :].partition("\nObservation")[0].strip()
        yield Call(found[1], rest if found[0].endswith(":") else rest[:-1])
    elif (listed := text.rpartition("Calling tools:\n"))[1]:
        with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
            functions = [call["function"] for call in ast.literal_eval(listed[2])]
            yield from [_call(function["name"], function["arguments"]) for function in functions]


def _element(text: str) -> Iterator[Call]:
    """Cline, Roo and others end a turn with an element that is named after the tool."""
    closed = re.search(rf"</(?!(?:{_PROSE_TAGS})>)([a-z][a-z_]{{2,60}})>\s*$", text[-200:])
    if closed and (start := text.rfind(f"<{closed[1]}>")) >= 0:
        arguments, at = dict[str, str](), start + len(closed[1]) + 2
        while opened := re.compile(r"\s*<(\w{1,40})>").match(text, at):
            end = text.rfind(f"</{opened[1]}>", opened.end())
            if end < 0 or len(arguments) > 20:
                break
            arguments[opened[1]], at = text[opened.end() : end].strip("\n"), end + len(opened[1]) + 3
        if nested := re.search(r"<path>([^<\n]{1,500})</path>", arguments.get("args", "")):
            arguments["path"] = nested[1]
        if arguments:
            yield _call(closed[1], arguments)
        elif not re.search("^code$|answer|response|reply|result|output|message", closed[1]):
            yield Call(closed[1], text[at:].rpartition("</")[0].strip(), sure=False)


def _code(text: str) -> Iterator[Call]:
    """Reads a block of code, with which SWE-agent, mini-swe-agent and others act."""
    if len(pieces := text.rsplit("```", 2)) == 3:
        language, _, code = pieces[1].partition("\n")
        is_shell = not language.strip() or re.search(r"bash|^(?:sh|shell|zsh)\b", language)
        name, field = ("bash", "command") if is_shell else ("code", "code")
        yield Call(name, json.dumps({field: code.strip()}, ensure_ascii=False), sure=False)
    elif "</code>" in text[-40:] or re.search(r"(?m)^Action\b", text):
        yield Call("code", text.rpartition("<code>")[2].partition("</code>")[0].strip(), sure=False)
