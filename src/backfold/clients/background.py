"""How agents start work in the background, hand it to subagents, and hear that it has ended."""

from __future__ import annotations

import re
from collections.abc import Sequence

from backfold.clients import shell
from backfold.clients.calls import Call, by_plain_key, first, parsed

_FLAGS = ("runinbackground", "isbackground", "background", "async", "runasync", "detach", "detached")
_HANDLE = r"""["']?[:=]? ?["']?([\w./:-]*\w)"""
_NAMED_ID = (
    rf"(?i)(?:\b(?:agent|task|job|shell|bash|process|session|run|cell)?[ _-]?id|\bpids?|\bhandle)\b{_HANDLE}"
)
# A client says this of a command that was not meant for the background.
_WENT_ON = (
    r"(?m)^(?:Process|Script|Command|Async agent)[^\n]{0,60}?(?:running with|background|launched)"
    rf"[^\n]{{0,200}}?\s?(?:\bID|PID|agentId){_HANDLE}"
)
# Any tool may answer with a job in place of a result.
_JOB = r"""(?i)\b(?:job|run|operation|execution)(?:[ _-]?id)?["']?[:= ] ?["'#]?([\w./:-]{0,80}\d[\w-]*)"""
_UNDER_WAY = r"(?i)\b(?:started|queued|launched|submitted|running|in.progress)\b"
_RUNNING = (
    r"""(?i)(?:status|state)["'>:= ]+(?:running|pending|in_progress|queued|waiting)"""
    r"""|(?:still|is|process|script) running"""
    r"|timed[ _]out(?!\W+false)|not_ready|interrupted by new input|waiting for interactive input"
)
_ENDED = (
    r"(?i)complete|exited|exit[ _]code|finished|killed|failed|errored"
    r"|\b(?:done|success|succeeded|cancelled|not running)\b"
)


def delegates(call: Call) -> bool:
    """Whether a call hands a task to a subagent."""
    if call.get("url") or (call.named("task") and call.named("create update")):
        return False
    task = call.get(
        "prompt task message instruction instructions description query input brief goal objective"
    )
    if not task:
        return False
    by_shape = (
        call.get("subagenttype agenttype agentname agent subagent")
        or (call.get("prompt") and call.get("description"))
        or (call.get("role persona") and call.get("task instructions goal"))
    )
    by_name = call.named(
        "agent subagent subagents delegate helper worker specialist researcher"
    ) or call.words in ({"task"}, {"new", "task"})
    return bool(by_shape or by_name) and not call.named("send wait close list transfer human image")


def started(call: Call, output: str) -> str | None:
    """The id of what a call has left running, which may be empty. None if it has left nothing."""
    ends = output if len(output) < 1000 else f"{output[:400]}\n{output[-600:]}"
    meant = any(call.fields.get(flag) in (True, "true") for flag in _FLAGS) or call.named("async background")
    if (meant or call.command or delegates(call)) and (said := re.search(_WENT_ON, ends)):
        return said[1]
    if meant and not call.named("list read check get cancel"):
        return _named_id(ends) or _first_number(ends)
    # Some tools of this name wait for the report, and so give more than a handle.
    if call.named("spawn start launch submit") and len(output) < 300:
        return _named_id(ends) or _field(output, "taskname") or None
    if call.command:
        # With no id, nothing could ever collect it.
        label = r"(?:\[\d+\] |[^\n]{0,40}\bpid\W{1,3})" + "?" * ("$!" in call.command)
        pid = re.search(rf"(?im)^{label}(\d{{2,8}})$", ends)
        return pid[1] if pid and shell.in_background(call.command) else None
    if len(output) < 300 and not (call.path or call.named("list read get search fetch")):
        job = re.search(_UNDER_WAY, output) and not re.search(_ENDED, output) and re.search(_JOB, output)
        return job[1] if job else None
    return None


def _named_id(text: str) -> str:
    found = re.search(_NAMED_ID, text)
    return found[1] if found else ""


def _first_number(text: str) -> str:
    found = re.search(r"[\w-]*\d[\w-]*", text[:200])
    return found[0] if found else ""


def stops(call: Call) -> bool:
    return call.named("kill stop cancel close terminate abort") or call.command.startswith("kill ")


def is_notice(text: str) -> bool:
    """Whether a client's text tells of background work."""
    return bool(
        re.search(r"notification|<task id=|Background execution|Message Type:", text[:400], re.IGNORECASE)
    )


def news_of(id: str, ids: Sequence[str], output: str) -> str:
    """The part of an output that is about one of several ids."""
    if len(ids) == 1:
        return output
    if (start := output.find(id)) < 0:
        return "still running"
    ends = (at for other in ids if other != id and (at := output.find(other, start + len(id))) >= 0)
    return output[start + len(id) : min(ends, default=len(output))]


def has_ended(call: Call, news: str) -> bool:
    # The client's own lines come before what the work has printed.
    header = re.split(r"\nOutput:|<std(?:out|err)>|<output>|<(?:task_)?result>", news[:1000], maxsplit=1)[0]
    if stops(call):
        return True
    if re.search(_RUNNING, header[:300]):
        return False
    return bool(re.search(_ENDED, header)) or call.named("wait collect result join await")


def report_in(output: str) -> str:
    """A subagent's own words, without its client's frame."""
    if opened := re.search(r"<(task_result|result|output)>", output[:2000]):
        return output[opened.end() :].rpartition(f"</{opened[1]}>")[0] or output[opened.end() :]
    if quoted := re.search(r'"(?:completed|errored|result|report|output)": ?("(?:[^"\\]|\\.)*+")', output):
        return str((parsed(f"[{quoted[1]}]") or [output])[0])
    return re.split(r"\n(?:agentId: \w+ \(|<usage>)", output, maxsplit=1)[0]


def _field(output: str, keys: str) -> str:
    return first(by_plain_key(found), keys) if isinstance(found := parsed(output), dict) else ""
