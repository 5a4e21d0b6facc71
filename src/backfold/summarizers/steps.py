"""What happened in a stretch of a conversation, a line for each step. The digest chooses among them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import Struct

from backfold.clients import outputs, replies, shell
from backfold.clients.calls import Call, parsed
from backfold.memory.files import touched
from backfold.memory.quoted import bare
from backfold.memory.section import line
from backfold.memory.tasks import conclusion, is_task_call
from backfold.memory.voices import Piece

_ERROR = (
    r"(?m)^.{0,200}?(?:\w*(?:Error|Exception)\b:|\berror(?:\[\w+\]| TS\d+)?:|\bFAIL(?:ED)?\b|\bfatal:"
    r"|\bpanic:"
    r"|\b[1-9]\d* (?:failed|errors?)\b|command not found|No such file).*"
)
_VERDICT = (
    r"(?im)^.{0,200}?(?:\d+ (?:passed|pass\b|passing|tests?\b|issues?\b|files? changed)|^ok\b|^PASS\b"
    r"|success|all checks).*"
)
INTENT = (
    r"(?i)\W*(?:(?:now|next|first|then|so|also|ok(?:ay)?|finally)\W+)*(?:let(?: me|'s| us)"
    r"|i(?:[’']ll| will|[’']m (?:going|now|\w+ing)"
    r"| am (?:going|\w+ing)| (?:also |just |still )?(?:need|want) to| should)|we need to"
    r"|(?:update|add|fix|run|check)\w* "
    r"|i (?:now )?(?:have|understand|see) (?:a |the |enough )?(?:\w+ )?(?:understanding|picture|context"
    r"|issue\.)|step \d)"
    r"|现在|让我|接下来|我将|我来|我需要|首先"
)
_CHEER = (
    r"(?i)^(?:\W*(?:perfect|great|excellent|good|done|ok(?:ay)?|i see|got it"
    r"|you're (?:absolutely )?right)[!.,]+\s*)+"
)
_FINDING = (
    r"(?i)\b(?:because|cause|issue|problem|bug|found|turns out|instead|fails?|missing|wrong|means"
    r"|reason)\b|原因|问题|发现"
)
_ESCAPE = r"\x1b\[[\d;?]*[A-Za-z]"
_PLUMBING = "description timeout yieldtimems maxoutputtokens outputmode limit headlimit taskprogress workdir"


class Step(Struct):
    kind: str
    text: str
    ref: str = ""
    weight: float = 0  # among the steps of its kind


def steps_of(pieces: Sequence[Piece], carries: Callable[[str], bool]) -> list[Step]:
    """`carries` names the tools whose results the working state has."""
    reader = _Steps()
    acted = {id(piece.caller) for piece in pieces if piece.voice == "tool"}
    for at, piece in enumerate(pieces):
        if piece.voice == "user" and piece.text and piece.purpose != "answer":
            reader.asked(piece)
        elif piece.voice == "model" and piece.part.kind == "text" and piece.text.strip():
            after = (one.voice for one in pieces[at + 1 : at + 6] if one.voice not in ("model", "reasoning"))
            reader.said(piece, final=id(piece) not in acted and next(after, "") != "call")
        elif piece.voice == "tool" and piece.part.kind != "media" and not carries(piece.call.name):
            reader.did(piece)
    return [step for step in reader.steps if step.text]


class _Steps:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._lists: dict[str, tuple[Step, Counter[str]]] = {}  # since the last request
        self._latest: dict[str, Step] = {}  # of each command or call, since only its last outcome holds
        self._failing: dict[str, Step] = {}

    def asked(self, piece: Piece) -> None:
        text, author = line(piece.text, 120), line(piece.entry.message.author, 40)
        self._lists = {}
        self.steps.append(
            Step("asked", f'{author} "{text}"'.lstrip(), piece.ref * text.endswith("…"), len(text) > 20)
        )

    def said(self, piece: Piece, *, final: bool) -> None:
        text = re.sub(_CHEER, "", re.sub(r"</?think(?:ing)?>", "", piece.text[:50_000]).strip())
        if final:
            self.steps.append(
                Step(
                    "concluded", _prose(conclusion(_without_code(text), 500), 520), piece.ref, len(text) > 150
                )
            )
            return
        text = re.split(
            r"```|<tool_call>|<function=|\n<[a-z_]+>\n|\nAction\b|\nCalling tools:", text, maxsplit=1
        )[0]
        sentences = re.split(r"(?<=[.!?:])\s+|(?<=[。！？：])", text[:2000].removeprefix("Thought:"))
        found = _prose(" ".join(one for one in sentences if not re.match(INTENT, one)), 240).rstrip(":")
        if len(found.encode("utf-8", "replace")) > 40:
            self.steps.append(
                Step("noted", found, piece.ref * found.endswith("…"), bool(re.search(_FINDING, found)))
            )

    def did(self, piece: Piece) -> None:
        call, (changed, read) = piece.call, touched(piece)
        for path in changed:
            self._solve(path, piece)
            self._list("changed", path)
        looks = (read and not call.command) or (call.command and shell.only_looks(call.command))
        if piece.refused:
            self.steps.append(Step("refused", _spelled(call), piece.ref))
        elif looks:
            for path in read:
                self._list("looked", path)
        elif is_task_call(call) and not (call.command or call.path):
            return  # the working state has these
        elif not (
            replies.whom_it_asks(call) == "user"
            or call.name_has("skill", "plan", "think")
            or (changed and not call.command)
        ):
            self._outcome(piece)

    def _outcome(self, piece: Piece) -> None:
        call, what = piece.call, _spelled(piece.call)
        output = re.sub(_ESCAPE, "", _ends(outputs.unwrapped(piece.text)))
        errors = re.findall(_ERROR, output) if call.command or piece.failed else []
        aim = shell.aim(call.command) if call.command else call.path or what
        # A search that finds nothing exits with 1 too.
        silent = call.command and not _gist(output, last=True)
        if (piece.failed and not silent) or (errors and not re.search(r"(?i)\b0 (?:failed|errors)", output)):
            telling = [one for one in errors if re.search(r"(?i)(?:error|exception)\S*:", one)] or errors
            step = Step(
                "unsolved",
                f"{what} → {line(telling[-1] if telling else _gist(output, last=bool(call.command)), 160)}",
                piece.ref,
            )
            step.weight = bool(call.command or call.path)
            if earlier := self._failing.get(aim):
                earlier.text = ""
            self._failing[aim] = step
        else:
            if not piece.failed:
                self._solve(aim, piece)
            verdicts = re.findall(_VERDICT, output) if call.command else []
            gist = outputs.report_in(output) if outputs.delegates(call) else output
            shown = line(verdicts[-1], 100) if verdicts else _gist(gist, last=bool(call.command))
            step = Step(
                "ran" if call.command else "called",
                f"{what} → {shown or ('no output, not ok' if piece.failed else 'ok')}",
                piece.ref * bool(shown),
            )
            searches = call.name_has("grep", "glob", "ls", "list", "find") or call.name_has(
                "output", "stdin", "wait"
            )
            step.weight = (
                bool(verdicts)
                + bool(re.search(r"git (?:commit|push)|gh pr|install", call.command))
                - searches
            )
            if earlier := self._latest.get(what):
                earlier.text = ""
            self._latest[what] = step
        self.steps.append(step)

    def _solve(self, aim: str, piece: Piece) -> None:
        if step := self._failing.pop(aim, None):
            # An edit that worked at the second try is not worth a line.
            step.kind, step.text = "solved", step.text * bool(piece.call.command or not piece.call.path)

    def _list(self, kind: str, path: str) -> None:
        if kind not in self._lists or (len(self._lists[kind][1]) >= 6 and path not in self._lists[kind][1]):
            self._lists[kind] = Step(kind, ""), Counter()
            self.steps.append(self._lists[kind][0])
        step, paths = self._lists[kind]
        paths[line(path, 300)] += 1
        step.text = ", ".join(
            f"{one} (×{n})" if n > 1 and kind == "changed" else one for one, n in paths.items()
        )


def _spelled(call: Call) -> str:
    if call.command:
        return f"`{line(shell.brief(call.command), 160)}`"
    given = [
        (key, value)
        for (key, value), plain in zip(call.arguments.items(), call.fields, strict=False)
        if plain not in _PLUMBING.split() and not key.startswith("-")
    ]
    given = sorted(
        given or call.arguments.items(), key=lambda pair: (pair[1] != call.path, len(str(pair[1])) > 100)
    )
    values = (f"{key}={line(str(value), 300 if value == call.path else 70)}" for key, value in given[:4])
    return f"{call.name or 'a tool'}({', '.join(values)})"


def _ends(output: str) -> str:
    return output if len(output) < 8000 else f"{output[:3000]}\n{output[-5000:]}"


def _gist(output: str, *, last: bool) -> str:
    """A command tells its outcome last, and any other tool first."""
    with suppress(RecursionError):
        if (value := parsed(output)) is not None:
            return line(bare(value), 120)
    if not last:
        return line(output, 120)
    lines = [one for one in output.splitlines() if re.search(r"\w", one) and not outputs.is_frame(one)]
    return line(" ".join(lines) if sum(map(len, lines)) < 100 else lines[-1], 100)


def _without_code(text: str) -> str:
    """A block of a line or two is often part of its sentence, so it stays."""
    return re.sub(
        r"(?s)```[^\n`]*(.*?)(?:```|$)", lambda block: block[1] if len(block[1]) < 100 else "[code]", text
    )


def _prose(text: str, length: int) -> str:
    return line(re.sub(r"(?m)^#+ |\*\*|^[-|: ]{4,}$", "", text), length)
