"""Reads a tool's output: where it stands in a text, whether its call failed, and what it has left running.

Each client's own wording is a marker. The patterns here describe what any tool or home-made agent may write.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from backfold.clients import effects, kinds
from backfold.clients.calls import Call, by_plain_key, first, parsed, per_call
from backfold.clients.markers import before, pattern, value_of
from backfold.text import regex

_LONGEST_JSON = 200_000  # characters

# Agents that have no tool calling send an output in the user's role, in a wrapper.

# An example is `<tool_response name="fetch">`.
_ELEMENT = (
    r"(?im)^[ \t]*<((?:tool|function|command|execution|action)[_-]?(?:use_|call_)?"
    r"(?:response|result|output|error)s?|observation)(?: [^<>\n]{0,300})?>\n?"
)
# A person might write "Observation:" or "Tool output:" too, so such a label counts only after a call.
_LABEL = (
    r"(?i)\s*(?:observation(?: \d+)?"
    r"|(?:tool|function|command|execution|code|shell) (?:output|result|response)s?"
    r"(?: (?:of|for|from) [^:\n]{1,80}| ?[(\[][^:\n]{1,80})?|观察(?:结果)?|工具(?:结果|输出|返回))[:：]\s*"
)
# A home-made heading, such as "## Search results" or `{"stdout":`, needs more evidence than a label does.
_OUTCOME = r"results?|outputs?|response|returned|observation|std(?:out|err)|(?:exit|return)[ _]?code"
_HEADING = (
    rf"(?i)\s*(?:[^\w\n]{{0,4}}(?:[\w.()'`-]{{1,40}}[ _]){{0,3}}(?:{_OUTCOME})"
    r"(?: (?:of|for|from) [^:\n]{1,80}| ?[(\[][^:\n]{1,80}| \d+)?(?:[:：\]]|[*=# -]{0,9}\n|>>)"
    rf'|\{{(?s:.{{0,300}}?)"(?:{_OUTCOME})": ?)'
)
_MACHINE_WORD = r"(?i)tool|function|command|observation|stdout|(?:exit|return)[ _]?code|result (?:of|from)"
# A person who pastes an output writes "Here is the output:" or "Still the same result:".
_PERSON_WORD = r"(?i)\b(?:i|my|the|this|that|here|it|same|still|now|got|get|expected|wrong|your)\b"
# The whole text is one element, such as `<page>`, whose name does not suggest the user.
_WHOLE_ELEMENT = (
    r"(?is)\s*<(?![\w-]{0,40}(?:user|human|message|msg|request|query|question|input|task|answer|feedback))"
    r"([\w-]{1,40})(?: [^<>\n]{0,300})?>.*</\1>\s*$"
)
_CLEARED = "[Tool output was cleared"  # the start of our own note, in a view that the caller has stored


class Wrapped(Struct, frozen=True):
    """Where an output stands in a text."""

    start: int  # of its wrapper
    body: tuple[int, int]
    end: int  # of its wrapper
    tool: str = ""
    sure: bool = True  # False if a person may have typed it
    goes_on: bool = False  # the output is in the message's next text


def framed(text: str, *, after_call: bool = True) -> bool:
    """Whether a text opens as outputs do. With no call before it, the opening must name a machine."""
    if heading := re.match(_HEADING, text):
        if re.search(_PERSON_WORD, re.split(r'(?i) (?:of|for|from) |[("]', heading[0])[0]):
            return False
        return after_call or bool(re.search(_MACHINE_WORD, heading[0]))
    return after_call and bool(re.match(_WHOLE_ELEMENT, text))


def after_action(text: str) -> Wrapped | None:
    """The output that a ReAct agent, such as CrewAI's, appends to the model's own turn.

    A format that merges neighbouring messages of one role makes one round of several such turns. That round
    can be shortened, but not split.
    """
    action = text.find("\nAction Input:")
    label = re.compile(r"\nObservation: ?").search(text, action) if action >= 0 else None
    # A turn that goes on after the output is a whole scratchpad, which holds the model's conclusions too.
    if not label or re.compile(r"\n(?:Thought|Final Answer):").search(text, label.end()):
        return None
    return Wrapped(label.start(), (label.end(), len(text)), len(text))


def wrapped(text: str, *, after_call: bool) -> Wrapped | None:
    """The output in a text in the user's role, if the text has a known wrapper."""
    length = len(text)
    if text.lstrip().startswith(_CLEARED):
        return Wrapped(0, (text.index(_CLEARED), length), length)
    if header := pattern(kinds.OUTPUT_HEADER).match(text):
        return Wrapped(0, (header.end(), length), length, value_of(header), goes_on=header.end() == length)
    if whole := pattern(kinds.OUTPUT_WHOLE).match(text):
        return Wrapped(0, (0, whole.end()), whole.end())
    if label := re.match(_LABEL, text):
        return Wrapped(0, (label.end(), length), length, sure=after_call, goes_on=label.end() == length)
    opened = re.search(_ELEMENT, text[:4000])
    if opened and (after_call or not text[: opened.start()].strip()):
        return _in_element(text, opened)
    return Wrapped(0, (0, length), length) if pattern(kinds.OUTPUT_ENDING).search(text[-400:]) else None


def _in_element(text: str, opened: re.Match[str]) -> Wrapped:
    """An output may hold its own wrapper's closing tag, so only the last one counts."""
    closer = f"</{opened[1]}>"
    closed = text.rfind(closer, opened.end())
    if closed < 0:
        return Wrapped(opened.start(), (opened.end(), len(text)), len(text), goes_on=True)
    body_end = closed - 1 if text[closed - 1] == "\n" else closed
    tool = value_of(re.search(r"""\b(?:name|tool)=["']([\w.-]{1,80})""", opened[0]))
    return Wrapped(opened.start(), (opened.end(), max(body_end, opened.end())), closed + len(closer), tool)


# Some APIs have no flag for a failed call, and some clients do not set it.

# An edit's result may say "Updated cart.py", or "The text was not found".
_DID = r"(?i)success|\b(?:ok|applied|updated|edited|wrote|written|created|replaced|saved|deleted|inserted)\b"
_DID_NOT = (
    r"(?i)\b(?:not|nothing|cannot|unable|must|denied|failed|read-only|ambiguous|refus\w+"
    r"|multiple (?:match|occurrence)\w*"
    r"|no (?:match|such|occurrence|change)\w*|0 (?:match|occurrence|replacement)\w*|found \d+ \w+)\b|n't\b"
    r"|未找到|找不到|不存在|无法"
)


_PRINTED = ("output", "stdout", "stderr", "error", "message")  # the fields of JSON that wraps an output
_CUT_SHORT = ("timedout", "timeout", "interrupted", "killed", "aborted", "cancelled", "canceled")
_NOTHING_FOUND = (
    r"(?i)\W{0,3}(?:no|found 0|0) (?:\w+ )?(?:match(?:es)?|files?|results?)(?: (?:were )?found|\W*$| for)"
)
_EDGE = 5  # lines at the end of an output, among which its client's notes stand


def unwrapped(output: str) -> str:
    """What a command or a script printed, without its client's frame. A note that it was cut short stays."""
    if header := pattern(kinds.SCRIPT_HEADER).match(output):
        body = output[header.end() :]
        return "\n".join(filter(None, [_stop_note(header[0]), *map(_printed, _results(body) or [body])]))
    return _printed(output)


def _printed(output: str) -> str:
    fields, header = _fields(output), pattern(kinds.COMMAND_HEADER).match(output)
    texts = [fields[key] for key in _PRINTED if isinstance(fields.get(key), str)]
    if texts and (
        len(texts) == len(fields) or fields.keys() & {"exitcode", "returncode", "stdout", "chunkid"}
    ):
        text = "\n".join(filter(None, texts))
    elif fields:
        return output
    else:
        lines = output[header.end() if header else 0 :].rsplit("\n", 2 * _EDGE)
        while lines and (not lines[-1].strip() or pattern(kinds.COMMAND_FOOTER).match(lines[-1])):
            lines.pop()
        text = "\n".join(lines)
    note = _stop_note(output)
    return text if note in text else f"{text}\n{note}".lstrip("\n")


def _fields(output: str) -> Mapping[str, Any]:
    """The fields of an output that is a JSON object, with those that it has about its command's end."""
    found = parsed(output) if len(output) < _LONGEST_JSON else None
    if not isinstance(found, dict):
        return {}
    about = (found[key] for key in ("metadata", "outcome") if isinstance(found.get(key), dict))
    return by_plain_key(found | next(about, {}))


def _stop_note(output: str) -> str:
    """The client's note that it has killed a command, or that the command timed out or was interrupted."""
    if fields := _fields(output):
        said = re.sub("[_ ]", "", first(fields, "status", "type").lower())
        how = next((word for word in _CUT_SHORT if fields.get(word) is True or word == said), "")
        if how:
            return "[timed out]" if how.startswith("time") else f"[{how}]"
        output = "\n".join(first(fields, key) for key in _PRINTED)
    start, end = (list(filter(str.strip, part.splitlines())) for part in (output[:1000], output[-1500:]))
    notes = (line for line in (*start[:2], *end[-_EDGE:]) if pattern(kinds.STOPPED).match(line))
    return next(notes, "").strip()


def exit_code(output: str, *, command: bool = True) -> str:
    """The code that an output gives, or an empty string. Only a command's may stand at the end."""
    if fields := _fields(output):
        return first(fields, "exitcode", "returncode")
    header, codes = pattern(kinds.COMMAND_HEADER).match(output), pattern(kinds.EXIT_CODE)
    found = codes.search(header[0]) if header else None
    if command and not found:
        found = next(reversed([*codes.finditer(output, max(len(output) - 400, 0))]), None)
    return value_of(found or codes.search(output[:200]))


@per_call
def failed(call: Call, output: str, *, flagged: bool = False) -> bool:
    """Whether a call failed or was cut short. `flagged` says that the API marks its output as an error."""
    stated = stated_failure(call, output, flagged=flagged)
    if stated is not None:
        return stated
    if fields := _fields(output):
        return bool(fields.get("error")) and str(fields["error"]).lower() not in ("none", "null", "ok", "0")
    return bool(pattern(kinds.FAILURE).match(output))


def stated_failure(call: Call, output: str, *, flagged: bool = False) -> bool | None:
    """What a flag, an exit code, a field or the client's note says. None if only the wording could tell."""
    code, fields = exit_code(output, command=bool(call.command)), _fields(output)
    if _found_nothing(call, output, code):
        return False
    # A command may print anything, so its exit code decides. Only the client's own fields count for more.
    if flagged or code not in ("", "0"):
        return True
    if (fields or not code) and _runs_something(call, output) and _stop_note(output):
        return True
    if code:
        return False
    if fields.get("success") is False or fields.get("ok") is False or fields.get("status") == "error":
        return True
    return None


def _runs_something(call: Call, output: str) -> bool:
    """Whether words such as "timed out" are about the call, and not about something that it shows."""
    if stops(call):
        return False
    if call.command or call.name_has("bash", "shell", "terminal", "stdin", "exec", "execute", "run"):
        return True
    return len(output) < 300 and not (call.path or _fields(output))


def _found_nothing(call: Call, output: str, code: str) -> bool:
    """Some clients report a search with no match as an error, and `grep` exits with 1."""
    if not call.command:
        return bool(re.match(_NOTHING_FOUND, output[:300])) and not effects.touched_by(call).changed
    if code != "1" or not effects.ends_in_search(call.command) or _stop_note(output):
        return False
    lines = _printed(output)[-2000:].splitlines()
    return not lines or (effects.only_looks(call.command) and not any(map(tells_of_trouble, lines)))


def made(calls: Sequence[Call], output: str) -> Sequence[Call]:
    """The calls of a script that have run. One under a condition counts only if each has printed a result."""
    header = pattern(kinds.SCRIPT_HEADER).match(output)
    sure = [call for call in calls if call.sure]
    if len(sure) < len(calls) != len(_results(output[header.end() if header else 0 :])):
        return sure
    return calls


def of_steps(calls: Sequence[Call], output: str) -> list[str]:
    """The part of a script's output that belongs to each of its calls. If that is unclear, they share it."""
    header = pattern(kinds.SCRIPT_HEADER).match(output)
    body = output[header.end() :] if header else output
    if pattern(kinds.FAILURE).match(output):
        # If a command's exit code ended the script, the calls before the first command have gone well.
        error = pattern(kinds.SCRIPT_ERROR).split(body, maxsplit=1)[-1]
        reached = next((at for at, call in enumerate(calls) if call.command), 0) if exit_code(error) else 0
        return [""] * reached + [output] * (len(calls) - reached)
    if header and pattern(kinds.STILL_RUNNING).search(header[0]):
        return [output if call is calls[-1] else "" for call in calls]
    if len(results := _results(body)) == len(calls):
        return results
    return [body if len(calls) == 1 else _share(call, body) for call in calls]


def _share(call: Call, body: str) -> str:
    """Some calls print nothing but their own failure, so a command's errors say nothing about them."""
    if call.command or not call.name_has("patch", "edit", "plan", "fold"):
        return body
    return value_of(re.search(rf"({re.escape(call.name)} (?:\w+ )?failed.*)", body))


def _results(body: str) -> list[str]:
    """The results that a script printed, if it printed nothing but JSON objects or lists of them."""
    found, at, decoder = list[Any](), 0, json.JSONDecoder(strict=False)
    while len(body) < _LONGEST_JSON and (start := re.compile(r"\s*(?=[{\[])").match(body, at)):
        try:
            value, at = decoder.raw_decode(body, start.end())
        except (ValueError, RecursionError):
            return []
        found += value if isinstance(value, list) else [value]
    if body[at:].strip() or not all(isinstance(one, dict) for one in found):
        return []
    # `Promise.allSettled` wraps each result.
    values = (one.get("value", one) if one.get("status") == "fulfilled" else one for one in found)
    return [one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in values]


def is_error(output: str) -> bool:
    """This is stricter than `failed`, since a person or a subagent may well answer "cannot say"."""
    return output.startswith("[Tool output was") or bool(pattern(kinds.ERROR).match(output))


def changed_nothing(output: str) -> bool:
    """Whether an edit's result has an objection, and reports nothing as done."""
    output = output.lstrip()[:300]
    if re.match(r'[{#/*"<]|\[\{|--|\d+[\t:|→]', output[:20]):  # some tools answer with the file's text
        return False
    opening = re.sub(r"`[^`]*`|\S*(?:/|\.\w)\S*", "", output.partition("\n")[0])  # without code and paths
    for clause in re.split("[,;.]", opening):
        if did := re.search(_DID, clause):
            lead = clause[: did.start()]
            if not re.search(_DID_NOT, lead) or re.match(r"(?i)\s*found", lead):
                return False
    return bool(re.search(_DID_NOT, opening))


_TROUBLE = regex(
    r"Error:|Exception:|command not found|No such file|Permission denied"
    r"|\b(?=[\dEFIKPTefikpt])"  # The first letters of what follows. They make the search twice as fast.
    r"(?:(?i:(?:error|fatal|panic)(?:\[\w+\]| [A-Z]+\d+)?:)|(?:FAIL(?:ED)?|ERROR|FATAL)\b"
    r"|[1-9]\d* (?:failed|failing|errors?)\b|(?i:(?:timed out|killed|terminated|interrupted)\b))"
)


def tells_of_trouble(line: str) -> bool:
    """Whether a line of an output reads like an error. Such lines are the last to be cut."""
    return bool(_TROUBLE.search(line[:300]))


def is_pointer(output: str) -> bool:
    """Whether a result only points back to an earlier one."""
    return len(output) <= 400 and bool(pattern(kinds.UNCHANGED).search(output))


def is_same_picture(output: str) -> bool:
    """Whether a result says that its picture would be the same as an earlier one."""
    return bool(pattern(kinds.SAME_PICTURE).search(output[:300]))


# Agents start work in the background, hand it to subagents, and hear later that it has ended.

# fmt: off
_BACKGROUND_FLAGS = (
    "runinbackground", "isbackground", "background", "async", "runasync", "detach", "detached",
)
_TASK_FIELDS = (
    "prompt", "task", "message", "instruction", "instructions", "description", "query", "input", "brief",
    "goal", "objective",
)
# fmt: on
_HELPERS = ("agent", "subagent", "subagents", "delegate", "helper", "worker", "specialist", "researcher")
_HANDLE = r"""["']?[:=]? ?["']?([\w./:-]*\w)"""
# An example is "task_id: a1".
_NAMED_ID = (
    r"(?i)(?:\b(?:agent|teammate|task|job|shell|bash|process|session|run|cell)?[ _-]?id"
    rf"|\bpids?|\bhandle)\b{_HANDLE}"
)
# Clients say "Process running with session ID 7" even of a command that was not meant for the background.
_WENT_ON = (
    r"(?m)^(?:Process|Script|Command|Async agent)[^\n]{0,60}?(?:running with|background|launched)"
    rf"[^\n]{{0,200}}?\s?(?:\bID|PID|agentId){_HANDLE}"
)
_WORKER = r"(?:(?:sub-?)?agents?|teammates?|task|worker|helper)"
_SET_OFF = r"(?:spawned|launched|started|dispatched|queued|running|working)"
# A receipt opens as "Spawned successfully." does. A report may open as "Started the server and…".
_RECEIPT = (
    rf"(?i)\W{{0,3}}(?:(?:successfully )?{_SET_OFF}(?: (?:[\w-]+ ){{0,3}}{_WORKER}(?: \S+)??)?"
    rf"|(?:[\w-]+ ){{0,2}}{_WORKER}(?: \S+)?? (?:(?:was|is|has|been|now|successfully) ){{0,3}}{_SET_OFF})"
    r"(?: successfully| in (?:the )?background| with (?:\w+ )?id\b| and (?:is )?running| ?[.:!(\n]|$)"
    rf"""|[{{<][^\n]{{0,200}}?\b(?:status|state)["':= ]+(?:\w+_)?(?:{_SET_OFF}|pending)\b"""
    r"|.{0,20}?(?:已在后台|已(?:成功)?(?:启动|创建|派出).{0,6}(?:代理|智能体|队友)"
    r"|(?:代理|智能体|队友|任务)\S{0,20}已启动)"
)
# Any tool may answer "Job 17 queued" in place of a result.
_JOB = r"""(?i)\b(?:job|run|operation|execution)(?:[ _-]?id)?["']?[:= ] ?["'#]?([\w./:-]{0,80}\d[\w-]*)"""
_UNDER_WAY = r"(?i)\b(?:started|queued|launched|submitted|running|in.progress)\b"
_ENDED = (
    r"(?i)complete|exited|exit[ _]code|finished|killed|failed|errored"
    r"|\b(?:done|success|succeeded|cancelled|not running)\b"
)


@per_call
def delegates(call: Call) -> bool:
    """Whether a call hands a task to a subagent."""
    if call.get("url") or not call.get(*_TASK_FIELDS):
        return False
    if call.name_has("task") and call.name_has("create", "update"):
        return False
    if call.name_has("send", "wait", "close", "list", "transfer", "human", "image"):
        return False
    return bool(
        call.name_has(*_HELPERS)
        or call.words in ({"task"}, {"new", "task"})
        or call.get("subagenttype", "agenttype", "agentname", "agent", "subagent")
        or (call.get("prompt") and call.get("description"))
        or (call.get("role", "persona") and call.get("task", "instructions", "goal"))
    )


@per_call
def started(call: Call, output: str) -> str | None:
    """The id of what a call has left running, which may be empty. None if it has left nothing."""
    ends = output if len(output) < 1000 else f"{output[:400]}\n{output[-600:]}"
    flagged = any(call.fields.get(flag) in (True, "true") for flag in _BACKGROUND_FLAGS)
    meant = flagged or call.name_has("async", "background")
    if (meant or call.command or delegates(call)) and (said := re.search(_WENT_ON, ends)):
        return said[1]
    if delegates(call) and len(output) < 1500 and re.match(_RECEIPT, output):
        return value_of(re.search(_NAMED_ID, ends)) or "_".join(call.get("name", "taskname").split())
    if call.command and (session := _open_session(output)):
        return session
    if meant and not call.name_has("list", "read", "check", "get", "cancel"):
        number = re.search(r"([\w-]*\d[\w-]*)", ends[:200])
        return value_of(re.search(_NAMED_ID, ends) or number)
    # Some tools with such a name wait for the report, and then their output is longer than an id.
    if call.name_has("spawn", "start", "launch", "submit") and len(output) < 300:
        return value_of(re.search(_NAMED_ID, ends)) or first(_fields(output), "taskname") or None
    if call.command:
        return _printed_pid(call.command, ends)
    if len(output) < 300 and not (call.path or call.name_has("list", "read", "get", "search", "fetch")):
        job = re.search(_UNDER_WAY, output) and not re.search(_ENDED, output) and re.search(_JOB, output)
        return job[1] if job else None
    return None


def _open_session(output: str) -> str:
    """A command that goes on gives its session's id in place of an exit code."""
    fields = _fields(output)
    return first(fields, "sessionid") if "output" in fields and not exit_code(output) else ""


def _printed_pid(command: str, output: str) -> str | None:
    """A background process whose id is not printed can never be collected, so it does not count."""
    label = r"(?:\[\d+\] |[^\n]{0,40}\bpid\W{1,3})"
    if "$!" in command:  # the command prints the id itself, perhaps with no label
        label += "?"
    pid = re.search(rf"(?im)^{label}(\d{{2,8}})$", output)
    return pid[1] if pid and effects.in_background(command) else None


def stops(call: Call) -> bool:
    by_name = call.name_has("kill", "stop", "cancel", "close", "terminate", "abort")
    return by_name or call.command.startswith("kill ")


def news_of(id: str, ids: Sequence[str], output: str) -> str:
    """The part of an output that is about one of several ids."""
    if len(ids) == 1:
        return output
    if (start := output.find(id)) < 0:
        return "still running"
    ends = (at for other in ids if other != id and (at := output.find(other, start + len(id))) >= 0)
    return output[start + len(id) : min(ends, default=len(output))]


def has_ended(call: Call, news: str) -> bool:
    if stops(call):
        return True
    # The client's own lines come before what the work has printed.
    header = re.split(r"\nOutput:|<std(?:out|err)>|<output>|<(?:task_)?result>", news[:1000], maxsplit=1)[0]
    if pattern(kinds.STILL_RUNNING).search(header[:300]) or _open_session(news):
        return False
    waits = call.name_has("wait", "collect", "result", "join", "await")
    return bool(waits or re.search(_ENDED, header) or first(_fields(news), "exitcode"))


def report_in(output: str) -> str:
    """A subagent's own words, without its client's frame."""
    if opened := re.search(r"<(task_result|result|output)>", output[:2000]):
        return output[opened.end() :].rpartition(f"</{opened[1]}>")[0] or output[opened.end() :]
    if quoted := re.search(r'"(?:completed|errored|result|report|output)": ?("(?:[^"\\]|\\.)*+")', output):
        return str((parsed(f"[{quoted[1]}]") or [output])[0])
    return before(kinds.AFTER_REPORT, output)
