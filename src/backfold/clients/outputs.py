"""Reads a tool's output: where it stands in a text, whether its call failed, and what it has left running.

Each client's own wording is a marker. The patterns here describe what any tool or home-made agent may write.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec import Struct

from backfold.clients import effects, kinds
from backfold.clients.calls import Call, by_plain_key, first, parsed
from backfold.clients.markers import before, pattern, value_of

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
    """The output that a ReAct agent, such as CrewAI's, appends to the model's own turn."""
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


def unwrapped(output: str) -> str:
    """What a command printed, where its client wraps that in JSON or puts its own lines first."""
    if len(output) < _LONGEST_JSON and isinstance(found := parsed(output), dict):
        return first(by_plain_key(found), "output", "stdout", "error", "message") or output
    header = pattern(kinds.COMMAND_HEADER).match(output)
    return output[header.end() :] if header else output


def failed(output: str, *, command: bool) -> bool:
    """Whether an output reports a failure. A command may print anything, so its exit code decides."""
    if output[:1] == "{" and len(output) < _LONGEST_JSON and isinstance(found := parsed(output), dict):
        fields, metadata = by_plain_key(found), found.get("metadata")
        more = by_plain_key(metadata) if isinstance(metadata, dict) else {}
        if code := first(fields | more, "exitcode", "returncode"):
            return code != "0"
        if fields.get("success") is False or fields.get("ok") is False:
            return True
        return fields.get("status") == "error" or bool(fields.get("error"))
    exited = pattern(kinds.EXIT_CODE).search(output[:200])
    if command and not exited:
        exited = pattern(kinds.EXIT_CODE).search(output[-300:])
    return value_of(exited) != "0" if exited else bool(pattern(kinds.FAILURE).match(output))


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


_TROUBLE = (
    r"(?:Error|Exception)\b:|(?i:\b(?:error|fatal|panic)(?:\[\w+\]| [A-Z]+\d+)?:)"
    r"|\b(?:FAIL(?:ED)?|ERROR|FATAL)\b"
    r"|\b[1-9]\d* (?:failed|failing|errors?)\b|command not found|No such file|Permission denied"
    r"|(?i:\b(?:timed out|killed|terminated|interrupted)\b)"
)


def tells_of_trouble(line: str) -> bool:
    """Whether a line of an output reads like an error. Such lines are the last to be cut."""
    return bool(re.search(_TROUBLE, line[:300]))


def is_frame(line: str) -> bool:
    """Whether a line of a command's output is the client's."""
    return bool(pattern(kinds.EXIT_CODE).match(line) or pattern(kinds.CLIENT_LINE).match(line))


def is_pointer(output: str) -> bool:
    """Whether a result only points back to an earlier one."""
    return len(output) <= 400 and bool(pattern(kinds.UNCHANGED).search(output))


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
    rf"(?i)(?:\b(?:agent|task|job|shell|bash|process|session|run|cell)?[ _-]?id|\bpids?|\bhandle)\b{_HANDLE}"
)
# Clients say "Process running with session ID 7" even of a command that was not meant for the background.
_WENT_ON = (
    r"(?m)^(?:Process|Script|Command|Async agent)[^\n]{0,60}?(?:running with|background|launched)"
    rf"[^\n]{{0,200}}?\s?(?:\bID|PID|agentId){_HANDLE}"
)
# Any tool may answer "Job 17 queued" in place of a result.
_JOB = r"""(?i)\b(?:job|run|operation|execution)(?:[ _-]?id)?["']?[:= ] ?["'#]?([\w./:-]{0,80}\d[\w-]*)"""
_UNDER_WAY = r"(?i)\b(?:started|queued|launched|submitted|running|in.progress)\b"
_ENDED = (
    r"(?i)complete|exited|exit[ _]code|finished|killed|failed|errored"
    r"|\b(?:done|success|succeeded|cancelled|not running)\b"
)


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


def started(call: Call, output: str) -> str | None:
    """The id of what a call has left running, which may be empty. None if it has left nothing."""
    ends = output if len(output) < 1000 else f"{output[:400]}\n{output[-600:]}"
    flagged = any(call.fields.get(flag) in (True, "true") for flag in _BACKGROUND_FLAGS)
    meant = flagged or call.name_has("async", "background")
    if (meant or call.command or delegates(call)) and (said := re.search(_WENT_ON, ends)):
        return said[1]
    if meant and not call.name_has("list", "read", "check", "get", "cancel"):
        number = re.search(r"([\w-]*\d[\w-]*)", ends[:200])
        return value_of(re.search(_NAMED_ID, ends) or number)
    # Some tools with such a name wait for the report, and then their output is longer than an id.
    if call.name_has("spawn", "start", "launch", "submit") and len(output) < 300:
        fields = by_plain_key(found) if isinstance(found := parsed(output), dict) else {}
        return value_of(re.search(_NAMED_ID, ends)) or first(fields, "taskname") or None
    if call.command:
        return _printed_pid(call.command, ends)
    if len(output) < 300 and not (call.path or call.name_has("list", "read", "get", "search", "fetch")):
        job = re.search(_UNDER_WAY, output) and not re.search(_ENDED, output) and re.search(_JOB, output)
        return job[1] if job else None
    return None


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
    if pattern(kinds.STILL_RUNNING).search(header[:300]):
        return False
    return bool(re.search(_ENDED, header)) or call.name_has("wait", "collect", "result", "join", "await")


def report_in(output: str) -> str:
    """A subagent's own words, without its client's frame."""
    if opened := re.search(r"<(task_result|result|output)>", output[:2000]):
        return output[opened.end() :].rpartition(f"</{opened[1]}>")[0] or output[opened.end() :]
    if quoted := re.search(r'"(?:completed|errored|result|report|output)": ?("(?:[^"\\]|\\.)*+")', output):
        return str((parsed(f"[{quoted[1]}]") or [output])[0])
    return before(kinds.AFTER_REPORT, output)
