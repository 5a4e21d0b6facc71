"""What a recorded user answered to question tools, for the scorer."""

from __future__ import annotations

import re

from backfold.providers.message import Part
from backfold.replay.text import fields, flat

_TOOL = re.compile(
    r"(?<![a-z])(?:ask_?(?:user|human|question|followup|clarification)|request_?user_?input)|^question$",
    re.IGNORECASE,
)
_PAIR_END = re.compile(r'"(?:, "|\.?$|\. [A-Z]| user notes| selected preview)')
_NO_ANSWER = re.compile(r"(?i)(?:The )?user (?:dismissed|declined|cancell?ed)|Unanswered$|<tool_use_error>")


def asks(call: Part) -> bool:
    return bool(_TOOL.search(call.name))


def answers(call: Part, result: Part) -> list[str]:
    if result.failed or not asks(call):
        return []
    return [answer for answer in _found(call, result) if answer and not _NO_ANSWER.match(answer)]


def _found(call: Part, result: Part) -> list[str]:
    if "answers" in (data := fields(result.text)):
        return _leaves(data["answers"])
    text = flat(result.text)
    if '"="' in text:
        return [_PAIR_END.split(rest, maxsplit=1)[0].strip() for rest in text.split('"="')[1:]]
    for tag in ("user_message", "answer"):
        if f"<{tag}>" in text:
            return [text.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()]
    # Some tools only show the question, and the answer is the next user message.
    question = fields(call.text).get("question")
    return [] if isinstance(question, str) and flat(question) in text else [text]


def _leaves(value: object) -> list[str]:
    found, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict | list):
            waiting += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str):
            found.append(flat(item))
    return found[::-1]
