"""The digest: a summarizer that needs no model, and writes a line for each step of the work.

`_StepReader` turns the pieces of a conversation into steps, such as a request, a changed file or a failed
command. `Digest` writes the best steps that fit, in their order. To merge earlier digests, it reads their
lines back as steps and chooses again.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from backfold.clients import effects, outputs, replies
from backfold.clients.calls import Call, parsed
from backfold.memory.quoted import bare
from backfold.memory.section import line
from backfold.memory.tasks import conclusion, is_task_call
from backfold.memory.voices import Piece
from backfold.summarizers.request import SummaryRequest
from backfold.text import Count


class _StepKind(NamedTuple):
    english: str
    chinese: str
    share: float  # When room is short, the kinds get lines in proportion to this.


_KINDS = MappingProxyType(
    {
        "asked": _StepKind("Asked", "请求", 4.0),
        "concluded": _StepKind("Concluded", "结论", 3.0),
        "changed": _StepKind("Changed", "修改", 4.0),
        "unsolved": _StepKind("Failed, not solved", "失败，未解决", 2.0),
        "refused": _StepKind("Refused by the user", "用户拒绝", 2.0),
        "solved": _StepKind("Failed, later passed", "失败，后已通过", 0.8),
        "ran": _StepKind("Ran", "运行", 1.5),
        "noted": _StepKind("Found", "发现", 1.5),
        "called": _StepKind("Called", "调用", 0.7),
        "looked": _StepKind("Looked at", "查看", 0.5),
    }
)
_SHARE_OF_OTHER_LINES = 4.0  # for the lines of a summary that a model wrote
_ROOT_IN_ENGLISH = "Paths that start with …/ are in"
_ROOT_IN_CHINESE = "以 …/ 开头的路径位于"
_FOLDER = r"(?<![\w:/.…])(?:[A-Za-z]:)?(?:[/\\][\w.@-]{1,80}){2,20}[/\\]"


class _DigestStep(Struct):
    kind: str  # a key of `_KINDS`, or empty for a line of a summary that a model wrote
    text: str
    ref: str = ""  # of the original, if that says more than the text
    priority: int = 0  # among the steps of its kind


@dataclass(frozen=True)
class DigestRequest(SummaryRequest):
    """The digest reads pieces, or earlier summaries. It needs neither instructions nor a transcript."""

    pieces: Sequence[Piece] = ()
    summaries: Sequence[str] = ()
    carries: Callable[[str], bool] = lambda tool: False  # whether the working state has a tool's results


# Choosing and writing the steps


@dataclass(frozen=True)
class Digest:
    count: Count

    def __call__(self, request: SummaryRequest) -> str:
        assert isinstance(request, DigestRequest)
        chinese = _is_chinese(request)
        steps = _steps_in_summary("\n".join(request.summaries)) or _steps_of(request.pieces, request.carries)
        root = _common_folder([step.text for step in steps])
        lines = {_written(step, root, chinese=chinese): step for step in steps}
        header = f"{_ROOT_IN_CHINESE if chinese else _ROOT_IN_ENGLISH} {root}"
        room = request.max_tokens - (self.count(header) + 1 if root else 0)
        kept = set()
        for text in _best_first(lines):
            if room > 8 and (needed := self.count(text) + 1) <= room:
                kept.add(text)
                room -= needed
        body = "\n".join(text for text in lines if text in kept)
        return f"{header}\n{body}" if root and "…/" in body else body


def _is_chinese(request: DigestRequest) -> bool:
    """Whether over a tenth of what was said is in Chinese characters."""
    said = "".join(piece.text[:200] for piece in request.pieces if piece.voice in ("user", "model"))
    said += "".join(summary[:2000] for summary in request.summaries)
    return len([char for char in said if "\u4e00" <= char <= "\u9fff"]) * 10 > len(said)


def _common_folder(texts: list[str]) -> str:
    """Returns the folder that saves the most characters if it is named only once, unless it saves few."""
    folders = Counter[str]()
    for text in texts:
        for path in re.findall(_FOLDER, text):
            folders.update(path[: slash.end()] for slash in re.finditer(r"[/\\]", path))

    def saving(folder: str) -> int:
        return (folders[folder] - 1) * (len(folder) - 8)

    best = max(folders, key=saving, default="")
    return best if saving(best) > 50 else ""


def _written(step: _DigestStep, root: str, *, chinese: bool) -> str:
    text = step.text.replace(root, "…/") if root else step.text
    if kind := _KINDS.get(step.kind):
        text = f"{kind.chinese if chinese else kind.english}: {text}"
    return f"- {text} ref:{step.ref}" if step.ref else f"- {text}"


def _best_first(lines: dict[str, _DigestStep]) -> list[str]:
    """The kinds take turns, so that none crowds out the rest. Within a kind, priority and then age decide."""
    taken = Counter[str]()
    turns = {}
    newest_first = reversed(lines.items())
    for text, step in sorted(newest_first, key=lambda pair: -pair[1].priority):
        share = _KINDS[step.kind].share if step.kind else _SHARE_OF_OTHER_LINES
        turns[text] = (taken[step.kind] + 0.3) / share
        taken[step.kind] += 1
    return sorted(turns, key=lambda text: turns[text])


def _steps_in_summary(summary: str) -> list[_DigestStep]:
    """Reads an earlier digest back. Each line of any other summary becomes a step with no kind."""
    kinds = {label: name for name, kind in _KINDS.items() for label in (kind.english, kind.chinese)}
    steps, root = [], ""
    for text in filter(str.strip, summary.splitlines()):
        if text.startswith((_ROOT_IN_ENGLISH, _ROOT_IN_CHINESE)):
            root = text.rpartition(" ")[2]
            continue
        text = text.removeprefix("- ").replace("…/", root or "…/")
        label, _, rest = text.partition(": ")
        steps.append(_DigestStep(kinds[label], rest) if label in kinds else _DigestStep("", line(text, 440)))
    return steps


# Reading the steps from a conversation

_ERROR_LINE = (
    r"(?m)^.{0,200}?(?:\w*(?:Error|Exception)\b:|\berror(?:\[\w+\]| TS\d+)?:|\bFAIL(?:ED)?\b|\bfatal:"
    r"|\bpanic:|\b[1-9]\d* (?:failed|errors?)\b|command not found|No such file).*"
)
_VERDICT_LINE = (
    r"(?im)^.{0,200}?(?:\d+ (?:passed|pass\b|passing|tests?\b|issues?\b|files? changed)|^ok\b|^PASS\b"
    r"|success|all checks).*"
)
# A sentence that starts like this says what the model is about to do, and not what it found.
INTENT = (
    r"(?i)\W*(?:(?:now|next|first|then|so|also|ok(?:ay)?|finally)\W+)*(?:let(?: me|'s| us)"
    r"|i(?:[’']ll| will|[’']m (?:going|now|\w+ing)| am (?:going|\w+ing)"
    r"| (?:also |just |still )?(?:need|want) to| should)|we need to|(?:update|add|fix|run|check)\w* "
    r"|i (?:now )?(?:have|understand|see) (?:a |the |enough )?(?:\w+ )?(?:understanding|picture|context"
    r"|issue\.)|step \d)|现在|让我|接下来|我将|我来|我需要|首先"
)
_CHEER = (
    r"(?i)^(?:\W*(?:perfect|great|excellent|good|done|ok(?:ay)?|i see|got it"
    r"|you're (?:absolutely )?right)[!.,]+\s*)+"
)
_FINDING = (
    r"(?i)\b(?:because|cause|issue|problem|bug|found|turns out|instead|fails?|missing|wrong|means"
    r"|reason)\b|原因|问题|发现"
)
_TERMINAL_ESCAPE = r"\x1b\[[\d;?]*[A-Za-z]"
_WRITTEN_CALL = r"```|<tool_call>|<function=|\n<[a-z_]+>\n|\nAction\b|\nCalling tools:"
# These arguments say how a call runs, and not what it does. They are spelled as in `Call.fields`.
_DULL_ARGUMENTS = (
    "description", "timeout", "yieldtimems", "maxoutputtokens", "outputmode", "limit", "headlimit", "workdir",
)  # fmt: skip
_PATHS_PER_LINE = 6


def _steps_of(pieces: Sequence[Piece], carries: Callable[[str], bool]) -> list[_DigestStep]:
    reader = _StepReader()
    callers = {id(piece.caller) for piece in pieces if piece.voice == "tool"}
    for at, piece in enumerate(pieces):
        if piece.voice == "user" and piece.text and piece.purpose != "answer":
            reader.read_request(piece)
        elif piece.voice == "model" and piece.part.kind == "text" and piece.text.strip():
            after = (one.voice for one in pieces[at + 1 : at + 6] if one.voice not in ("model", "reasoning"))
            if id(piece) in callers or next(after, "") == "call":
                reader.read_remark(piece)
            else:
                reader.read_conclusion(piece)
        elif piece.voice == "tool" and piece.part.kind != "media" and not carries(piece.call.name):
            reader.read_result(piece)
    return [step for step in reader.steps if step.text]


class _StepReader:
    """Collects steps in order. A step that a later one makes obsolete loses its text, and is left out."""

    def __init__(self) -> None:
        self.steps: list[_DigestStep] = []
        self._path_lists: dict[str, tuple[_DigestStep, Counter[str]]] = {}  # by kind, since the last request
        self._last_runs: dict[str, _DigestStep] = {}  # by the spelled call
        self._unsolved: dict[str, _DigestStep] = {}  # by the call's aim

    def read_request(self, piece: Piece) -> None:
        text, author = line(piece.text, 120), line(piece.entry.message.author, 40)
        self._path_lists = {}
        ref = piece.ref if text.endswith("…") else ""
        self._add("asked", f'{author} "{text}"'.lstrip(), ref, important=len(text) > 20)

    def read_conclusion(self, piece: Piece) -> None:
        """Reads a reply with which the model ended its turn."""
        text = _model_text(piece)
        shown = _prose(conclusion(_without_code(text), 500), 520)
        self._add("concluded", shown, piece.ref, important=len(text) > 150)

    def read_remark(self, piece: Piece) -> None:
        """Reads what the model said before a call, and keeps the sentences that are not about its plans."""
        text = re.split(_WRITTEN_CALL, _model_text(piece), maxsplit=1)[0]
        sentences = re.split(r"(?<=[.!?:])\s+|(?<=[。！？：])", text[:2000].removeprefix("Thought:"))
        found = _prose(" ".join(one for one in sentences if not re.match(INTENT, one)), 240).rstrip(":")
        if len(found.encode("utf-8", "replace")) > 40:  # Bytes are fairer to Chinese than characters.
            ref = piece.ref if found.endswith("…") else ""
            self._add("noted", found, ref, important=bool(re.search(_FINDING, found)))

    def read_result(self, piece: Piece) -> None:
        call = piece.call
        changed, read = piece.touched
        for path in changed:
            self._solve(path, call)
            self._list_path("changed", path)
        only_looks = effects.only_looks(call.command) if call.command else bool(read)
        only_edits = changed and not call.command
        if piece.refused:
            self._add("refused", _spelled(call), piece.ref)
        elif only_looks:
            for path in read:
                self._list_path("looked", path)
        elif not (only_edits or _needs_no_line(call)):
            self._read_outcome(piece)

    def _read_outcome(self, piece: Piece) -> None:
        call, spelled, output = piece.call, _spelled(piece.call), outputs.unwrapped(piece.text)
        if len(output) >= 8000:
            output = f"{output[:3000]}\n{output[-5000:]}"
        output = re.sub(_TERMINAL_ESCAPE, "", output)
        aim = effects.aim(call.command) if call.command else (call.path or spelled)
        if (error := _error_in(output, piece)) is not None:
            text = f"{spelled} → {line(error, 160)}"
            step = self._add("unsolved", text, piece.ref, important=bool(call.command or call.path))
            _supersede(self._unsolved, aim, step)
            return
        if not piece.failed:
            self._solve(aim, call)
        _supersede(self._last_runs, spelled, self._add_run(piece, spelled, output))

    def _add_run(self, piece: Piece, spelled: str, output: str) -> _DigestStep:
        call = piece.call
        verdicts = re.findall(_VERDICT_LINE, output) if call.command else []
        report = outputs.report_in(output) if outputs.delegates(call) else output
        shown = line(verdicts[-1], 100) if verdicts else _gist(report, call)
        outcome = shown or ("no output, not ok" if piece.failed else "ok")
        kind, ref = "ran" if call.command else "called", piece.ref if shown else ""
        step = self._add(kind, f"{spelled} → {outcome}", ref, important=bool(verdicts))
        if re.search(r"git (?:commit|push)|gh pr|install", call.command):
            step.priority += 1
        if call.name_has("grep", "glob", "ls", "list", "find", "output", "stdin", "wait"):
            step.priority -= 1
        return step

    def _solve(self, aim: str, call: Call) -> None:
        if step := self._unsolved.pop(aim, None):
            step.kind = "solved"
            if call.path and not call.command:  # An edit that worked at the second try is not worth a line.
                step.text = ""

    def _list_path(self, kind: str, path: str) -> None:
        """Adds a path to the newest line of this kind, or starts a line if that one is full."""
        step, paths = self._path_lists.get(kind, (None, Counter()))
        if step is None or (len(paths) >= _PATHS_PER_LINE and path not in paths):
            step, paths = self._add(kind, ""), Counter()
            self._path_lists[kind] = step, paths
        paths[line(path, 300)] += 1
        step.text = ", ".join(
            f"{one} (×{times})" if times > 1 and kind == "changed" else one for one, times in paths.items()
        )

    def _add(self, kind: str, text: str, ref: str = "", *, important: bool = False) -> _DigestStep:
        step = _DigestStep(kind, text, ref, 1 if important else 0)
        self.steps.append(step)
        return step


def _supersede(latest: dict[str, _DigestStep], key: str, step: _DigestStep) -> None:
    """Only the last outcome of a call still holds, so the one before it is left out."""
    if key in latest:
        latest[key].text = ""
    latest[key] = step


def _needs_no_line(call: Call) -> bool:
    """Other parts of the memory text carry tasks, answers, skills and plans. Thinking has no outcome."""
    if is_task_call(call) and not (call.command or call.path):
        return True
    return replies.whom_it_asks(call) == "user" or call.name_has("skill", "plan", "think")


def _error_in(output: str, piece: Piece) -> str | None:
    """Returns the words that best tell why a call failed, or None if it did not fail."""
    call = piece.call
    errors: list[str] = re.findall(_ERROR_LINE, output) if call.command or piece.failed else []
    reports_errors = errors and not re.search(r"(?i)\b0 (?:failed|errors)", output)
    # A command with no output is no failure, because a search that finds nothing also exits with 1.
    is_silent = call.command and not _gist(output, call)
    if not reports_errors and (is_silent or not piece.failed):
        return None
    telling = [error for error in errors if re.search(r"(?i)(?:error|exception)\S*:", error)] or errors
    return telling[-1] if telling else _gist(output, call)


def _spelled(call: Call) -> str:
    """Writes a call as its command, or as its name and a few arguments: the path, then the short ones."""
    if call.command:
        return f"`{line(effects.brief(call.command), 160)}`"
    dull = (*_DULL_ARGUMENTS, call.task_field)
    telling = {
        key: value
        for (key, value), plain_key in zip(call.arguments.items(), call.fields, strict=False)
        if plain_key not in dull and not key.startswith("-")
    }
    pairs = (telling or call.arguments).items()
    ordered = sorted(pairs, key=lambda pair: (pair[1] != call.path, len(str(pair[1])) > 100))
    arguments = (f"{key}={line(str(value), 300 if value == call.path else 70)}" for key, value in ordered[:4])
    return f"{call.name or 'a tool'}({', '.join(arguments)})"


def _gist(output: str, call: Call) -> str:
    """Returns the end of a command's output, where its outcome stands, and the start of any other output."""
    with suppress(RecursionError):
        if (value := parsed(output)) is not None:
            return line(bare(value), 120)
    if not call.command:
        return line(output, 120)
    lines = [one for one in output.splitlines() if re.search(r"\w", one) and not outputs.is_frame(one)]
    return line(" ".join(lines) if sum(map(len, lines)) < 100 else lines[-1], 100)


def _model_text(piece: Piece) -> str:
    """Returns what the model wrote, without thinking tags or an opening such as "Perfect!"."""
    return re.sub(_CHEER, "", re.sub(r"</?think(?:ing)?>", "", piece.text[:50_000]).strip())


def _without_code(text: str) -> str:
    """Replaces each long block of code. A short one stays, because it is often part of its sentence."""
    return re.sub(
        r"(?s)```[^\n`]*(.*?)(?:```|$)", lambda block: block[1] if len(block[1]) < 100 else "[code]", text
    )


def _prose(text: str, length: int) -> str:
    """Returns the text on one line, without Markdown's heading marks, bold marks and rules."""
    return line(re.sub(r"(?m)^#+ |\*\*|^[-|: ]{4,}$", "", text), length)
