"""Reads a conversation's pieces as the steps of the record."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from backfold.clients import effects, kinds, outputs, replies
from backfold.clients.calls import Call, parsed, per_call
from backfold.clients.changes import changed_lines, deed_of
from backfold.clients.effects import DELETED
from backfold.clients.markers import pattern, value_of
from backfold.clients.scripts import calls_in
from backfold.memory import record
from backfold.memory.excerpts import claims_in, words_in
from backfold.memory.quoted import bare
from backfold.memory.record import Step, StepKind
from backfold.memory.section import Draft, line
from backfold.memory.tasks import PLAN, TASKS, is_task_call
from backfold.memory.text import Memory, Said
from backfold.memory.voices import Piece
from backfold.memory.words import approves

_MOST_STEPS = 3000  # With more, the lightest third is forgotten, since no record could show them.
_LONGEST_JSON = 200_000  # characters
_NEWS = 10  # words that the agent has not used lately; a remark with so many has its usual weight
_LATELY = 20  # steps
_BRIEF_REPLY = 250  # characters; a longer message of the user's explains itself
_LOOKED_BACK = 200  # steps in which the list that a user picks from is looked for
# What these multiply a step's weight by:
_FAILED = 1.5
_REFERRED_TO = 3
_PICKED_FROM = 8
_FIRST_LOOK = 5
_TERMINAL_ESCAPE = r"\x1b\[[\d;?]*[A-Za-z]"
_WRITTEN_CALL = r"<tool_call>|<function=|<invoke |\n<[a-z_]+>\n|\nAction\b|\nCalling tools:|```[^`]*```\s*$"
_LABEL = r"(?m)^\W{0,6}(?:\w+ )?(\d{1,3}|[A-Z])[.):|]\W"  # of a list's item
_PICK = r"(?:(?i:option|item|point|number|step|suggestion|except|and|do) |#|第|方案 ?)(\d{1,3}|[A-Z])\b"
# These arguments say how a call runs, and not what it does. They are spelled as in `Call.fields`.
_DULL_ARGUMENTS = (
    "timeout", "yieldtimems", "maxoutputtokens", "outputmode", "limit", "headlimit", "workdir",
    "securityrisk",
)  # fmt: skip


def add(draft: Draft, piece: Piece) -> None:
    """Adds a piece's steps. The working state has read it first, and may have added a report."""
    steps = draft.steps
    if piece.voice == "model" and piece.part.kind == "text" and (text := _spoken(piece.text)):
        steps.append(_step(piece, record.REPLY, "", text))
    elif piece.voice == "model" and (hosted := _hosted(piece)):
        _add_calls(draft, hosted)
    elif piece.voice == "client" and (path := value_of(pattern(kinds.ATTACHES).match(piece.text))):
        steps.append(_step(piece, record.ATTACHED, line(path, 200)))
    elif piece.voice == "call":
        _as_remark(draft, piece)
    elif piece.voice == "user" and piece.part.kind == "media":
        steps.append(_attachment(piece))
    elif piece.voice == "user":
        _note_what_is_referred_to(steps, piece.text, follows=True)
    elif piece.voice == "tool" and piece.part.kind != "media":
        if piece.caller and piece.caller.voice == "model":
            _as_remark(draft, piece.caller, written=True)
        is_report = steps and steps[-1].kind is record.REPORT and steps[-1].ref == piece.ref
        if not (is_report or draft.given.carries(piece.call.name)):
            _add_calls(draft, piece)
    if len(steps) > _MOST_STEPS:
        light = set(sorted(steps, key=lambda step: step.weight)[: _MOST_STEPS // 3])
        steps[:] = (step for step in steps if step not in light)


def weighed_for(steps: Sequence[Step], later: Sequence[Piece]) -> list[Step]:
    """The steps, with more weight for those that the `later` pieces, which stay in view, depend on."""
    steps = list(steps)
    last = next((at for at in reversed(range(len(steps))) if not steps[at].head), None)
    if last is not None and not any(piece.voice == "model" and piece.text for piece in later):
        # These are the last words in view, so they say which step the agent has decided on.
        steps[last] = replace(steps[last], weight=max(steps[last].weight, record.REPLY.weight))
    for said in (piece for piece in later if piece.voice == "user"):
        _note_what_is_referred_to(steps, said.text, follows=False)
    return steps


def shown_in(memory: Memory) -> list[Step]:
    """The steps of a memory text, weighed again by the user's words among them."""
    steps: list[Step] = []
    told: list[Step | Said] = [*record.read(memory.record), *memory.words]
    for one in sorted(told, key=lambda one: one.at):
        if isinstance(one, Step):
            steps.append(one)
        else:
            _note_what_is_referred_to(steps, one.text, follows=True)
    return steps


def _step(piece: Piece, kind: StepKind, head: str, body: str = "", times: float = 1) -> Step:
    return Step(piece.place[0], kind, kind.weight_of(body) * times, head, body, piece.ref)


def _attachment(piece: Piece) -> Step:
    """A picture or a PDF can only be named. An attached text is quoted too."""
    part = piece.part
    names = (f"{name} ({one.mime})" if (name := one.name or one.source) else one.mime for one in part.media)
    return _step(piece, record.ATTACHED, line(", ".join(names) or part.name or "a text", 200), part.text)


def _spoken(text: str) -> str:
    return re.sub(r"</?think(?:ing)?>", "", text).strip()


def _hosted(piece: Piece) -> Piece | None:
    """The output of a tool that the provider has run, where one item holds both the call and its result."""
    item = parsed(piece.text) if piece.part.kind != "text" and len(piece.text) < _LONGEST_JSON else None
    if not (isinstance(item, dict) and item.get("name") and isinstance(item.get("arguments"), str)):
        return None
    output = f"Error: {item['error']}" if item.get("error") else str(item.get("output") or "")
    return replace(piece, voice="tool", text=output, call=Call(str(item["name"]), item["arguments"]))


def _as_remark(draft: Draft, caller: Piece, *, written: bool = False) -> None:
    """What the agent says on its way to a call weighs by what is new in it, and less than a reply."""
    steps, at = draft.steps, len(draft.steps) - 1
    while at >= 0 and steps[at].kind is record.REPLY and steps[at].at >= caller.place[0] - 1:
        step = steps[at]
        text = re.split(_WRITTEN_CALL, step.body, maxsplit=1)[0].strip() if written else step.body
        said_lately = (one.body[:1000] for one in steps[max(at - _LATELY, 0) : at] if not one.head)
        news = len(words_in(claims_in(text)).difference(*map(draft.words_in, said_lately)))
        weight = record.REMARK.weight * min(news / _NEWS, 2)
        steps[at], at = replace(step, kind=record.REMARK, weight=weight, body=text), at - 1


def _note_what_is_referred_to(steps: list[Step], words: str, *, follows: bool) -> None:
    """A message that picks from a list, or a short one that `follows` a reply, means nothing without that."""

    def weigh(at: int, times: float) -> None:
        steps[at] = replace(
            steps[at], weight=max(steps[at].weight, record.REPLY.weight_of(steps[at].body) * times)
        )

    if follows and steps and not steps[-1].head and len(words) <= _BRIEF_REPLY:
        weigh(-1, _REFERRED_TO if approves(words) or len(words) < _BRIEF_REPLY / 4 else _REFERRED_TO / 2)
    if picked := set(re.findall(_PICK, words[:2000])):
        for at in reversed(range(len(steps))[-_LOOKED_BACK:]):
            if steps[at].kind.genre == "prose" and picked & set(re.findall(_LABEL, steps[at].body[:20_000])):
                weigh(at, _PICKED_FROM)
                return


def _add_calls(draft: Draft, output: Piece) -> None:
    """A script may make several calls, which share one output."""
    steps, others, made = draft.steps, [], output.steps
    for one in made:
        call, changed = one.call, one.touched.changed
        lines = changed_lines(call, tuple(path.removesuffix(DELETED) for path in changed)) if changed else []
        for path, its in zip(changed, lines, strict=True):
            _add_change(steps, one, path, its)
        is_told = any(lines) or all(path.endswith(DELETED) for path in changed)
        says_more = call.command and (not is_told or effects.runs_a_program(call.command))
        if not ((changed and not says_more) or _is_told_elsewhere(draft, one)):
            others.append(call)
    unsure = [call for call in calls_in(output.call) if not call.sure] if output.call.script else []
    unsure = [] if any(not one.call.sure for one in made) else unsure
    if not (others or unsure):
        return
    kind = max((record.DEEDS[deed_of(call)] for call in (*others, *unsure)), key=lambda kind: kind.weight)
    head, printed = line("; ".join(map(_spelled, others[:10])), 500), _printed(output)
    if unsure:
        maybe = line("; ".join(map(_spelled, unsure[:5])), 300)
        head = f"{head or 'a script'}, and only if a condition held: {maybe}"
    if output.refused_by_client:
        steps.append(_step(output, record.REFUSED, head))
    elif output.failed:
        steps.append(_step(output, kind, head + _outcome(output, printed), printed, _FAILED))
    else:
        times = _for_its_place(steps) if kind is record.DEEDS["look"] else 1
        steps.append(_step(output, kind, head, printed, times))


def _outcome(output: Piece, printed: str) -> str:
    """An output may only read like a failure, as a log does. Then its first line has to speak for itself."""
    if any(
        outputs.stated_failure(one.call, one.text, flagged=one.part.failed) for one in (output, *output.steps)
    ):
        return ", which failed"
    first = printed.partition("\n")[0]
    return f'{record.GAVE}"{line(first, 80)}"'


def _for_its_place(steps: Sequence[Step]) -> float:
    """The first things that an agent looks at for a request are often what it is about: a ticket, a brief."""
    calls = 0
    for step in reversed(steps[-_LATELY:]):
        if step.kind is record.REPLY:
            break
        calls += bool(step.head)
    return 1 + _FIRST_LOOK / (1 + calls)


def _add_change(steps: list[Step], output: Piece, path: str, changed: list[str]) -> None:
    """Changes of one file in a row are one step."""
    lines = "\n".join(_dedented(changed))
    step = _step(output.caller or output, record.CHANGE, line(path, 300), lines)
    if steps and steps[-1].kind is record.CHANGE and steps[-1].head == step.head:
        last = steps.pop()
        weight = min(last.weight + step.weight / 2, 3 * record.CHANGE.weight)
        step = replace(step, weight=weight, body=f"{last.body[-20_000:]}\n{lines}".strip("\n"))
    steps.append(replace(step, at=output.place[0]))


def _dedented(lines: list[str]) -> list[str]:
    lines = [one.rstrip() for one in lines if one[1:].strip()]
    indent = min((len(one) - 1 - len(one[1:].lstrip()) for one in lines), default=0)
    return [one[0] + one[1 + indent :] for one in lines]


def _is_told_elsewhere(draft: Draft, output: Piece) -> bool:
    """Other parts of the memory text carry answers, skills, and the agent's own tasks and plans."""
    call = output.call
    if replies.whom_it_asks(call) == "user" or call.name_has("skill") or call.path.endswith("SKILL.md"):
        return True
    if call.command or call.path or not (is_task_call(call) or call.name_has("plan")):
        return False
    # A business has tasks and plans too, so a call that does something counts only if a section has taken it.
    items = (item for section in (TASKS, PLAN) for item in draft.sections.get(section.heading, {}).values())
    return deed_of(call) != "act" or any(item.place == output.place for item in items)


@per_call
def _spelled(call: Call) -> str:
    """Writes a call as its command, or as its name and its arguments, the short ones first."""
    if call.command:
        return f"`{line(effects.brief(call.command), 200)}`"
    if changed := effects.touched_by(call).changed:  # It has failed, so the lines do not matter.
        return f"{call.name}({line(', '.join(changed), 200)})"
    is_look = deed_of(call) == "look"
    dull = (*_DULL_ARGUMENTS, call.task_field, "description" if is_look else "")
    values = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for (key, value), plain_key in zip(call.arguments.items(), call.fields, strict=False)
        if plain_key not in dull and not key.startswith("-")
    }
    if is_look and len(values) == 1:
        return f"{call.name or 'a tool'}({line(''.join(values.values()), 200)})"
    ordered = sorted(values.items(), key=lambda pair: len(pair[1]) > 100)
    return (
        f"{call.name or 'a tool'}({line(', '.join(f'{key}={line(one, 200)}' for key, one in ordered), 400)})"
    )


def _printed(output: Piece) -> str:
    text = outputs.unwrapped(output.text)
    with suppress(RecursionError):
        if len(text) < _LONGEST_JSON and (value := parsed(text)) is not None:
            return bare(value)
    return re.sub(_TERMINAL_ESCAPE, "", text).strip()
