"""Reads what the user types outside a message: answers to questions, refusals, and words in mid-turn.

A tool that asks the user is told by its name and its arguments, whichever client has it. The user's words are
found by the clients' markers. Anyone can write a marker, so `memory/voices.py` decides what to believe.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

from backfold import clients
from backfold.clients import kinds
from backfold.clients.calls import Call, by_plain_key, first, parsed, per_call
from backfold.clients.markers import before, pattern, value_of

# fmt: off
_PEOPLE = ("user", "users", "human", "customer", "operator", "person", "followup", "clarification", "clarify")
_ASKING = (
    "ask", "question", "questions", "input", "prompt", "request", "confirm", "confirmation", "clarification",
    "clarify", "feedback", "approval",
)
# A tool with one of these in its name handles questions as data, or puts them to a machine.
_NOT_ASKING = (
    "list", "search", "create", "add", "save", "submit", "record", "log", "update", "delete", "generate",
    "answer", "email", "db", "database", "sql", "docs", "kb", "bot", "llm", "api", "simulator",
)
_MACHINES = (
    "llm", "model", "ai", "gpt", "agent", "subagent", "assistant", "bot", "expert", "oracle", "docs", "doc",
    "documents", "documentation", "wiki", "kb", "knowledge", "rag", "search", "retrieve", "query", "db",
    "database", "sql", "repo", "code", "codebase", "web", "pdf",
)
# fmt: on
_CHOICES = ("options", "choices", "followup", "suggestions")
_QUESTION_FIELDS = frozenset({"question", "header", "context", "multiselect", *_CHOICES})
_FINAL_TOOLS = ({"attempt", "completion"}, {"final", "answer"}, {"finish"}, {"done"}, {"task", "complete"})
BRIEF = 2000  # characters; a longer output is a refusal only if it has a known client's marker
_LONGEST = 100_000  # characters; nobody types more

# A sentence may start like a refusal and go on, as in "Jobs aborted by users are listed below".
_IN_PASSING = r"[\w ]{0,20}(?:rejected|aborted) by user(?:\w| (?!with))"
# Home-made approval steps say "The user declined this call. Reason: ...". A page or a person may start in the
# same way, so the sentence must also end as theirs do.
_DECLINED = (
    r"(?is)(?:Error: )?(?:(?:the )?(?:user|operator|human) (?:has )?(?:declined|denied|rejected|refused)"
    r"(?: (?:this|the|to) [\w ]{1,40}?)?"
    r"|[\w ]{0,30}(?:declined|denied|rejected|refused) by (?:the )?(?:user|operator|human))"
    r"(?:(?:[.,]?\s{1,4}(?:reason|feedback|comment))?:(.*)|\.|$)"
)


@per_call
def whom_it_asks(call: Call) -> Literal["user", "unsure"] | None:
    """Who answers a call's question. None if the call puts no question, or puts it to a machine."""
    names_person = call.name_has(*_PEOPLE)
    moves_data = call.name_has("get", "send") and not call.name_has("input", "approval")
    if moves_data or call.name_has(*_NOT_ASKING):
        return "unsure" if call.name_has("ask") and names_person and question_of(call) else None
    if (names_person and call.name_has(*_ASKING)) or call.words - {"consult"} == {"human"} or call.shows_plan:
        return "user" if question_of(call) else None
    listed = _objects(call.fields.get("questions"))
    asks = call.name_has("ask", "confirm", "approval") and question_of(call)
    if not (listed or asks or call.get("question")):
        return None
    if call.name_has(*_MACHINES, *(client.command for client in clients.CLIENTS)):
        return None
    if any(key in one for one in listed for key in _CHOICES):
        return "user"
    own_fields = call.fields.keys() - {call.task_field}
    offers_choices = not own_fields.isdisjoint(_CHOICES) and own_fields <= _QUESTION_FIELDS
    return "user" if offers_choices and call.name_has("ask", "question") else "unsure"


def question_of(call: Call) -> str:
    questions = "\n".join(question for question, _ in _questions(call))
    return questions or call.get("question", "prompt", "message", "query", "text", "response", "input")


def answers(call: Call, output: str) -> list[tuple[str, str]]:
    """Each question of a call with its answer. A choice among options comes with that option's meaning."""
    output, questions = output[:_LONGEST].strip(), list(_questions(call))
    given = found.get("answers") if isinstance(found := parsed(output), dict) else None
    if isinstance(given, dict | list):
        pairs = list(_from_json(questions, given))
    elif pattern(kinds.ANSWERS).match(output):
        pairs = list(_from_sentence(questions, output))
    else:
        pairs = [(question_of(call), _bare(output))]
    asked = dict(questions)
    return [
        (question + _meaning(asked.get(question, call.fields), answer), answer)
        for question, answer in pairs
        if answer.strip() and not pattern(kinds.NO_ANSWER).match(answer)
    ]


def refusal(output: str, *, known_only: bool = False) -> str | None:
    """The reason that the user typed with a refusal, which may be empty. None if the output is no refusal.

    `known_only` is for a text that a person may have typed: it must have a known client's marker.
    """
    is_brief, output = len(output) <= BRIEF, output[:_LONGEST].lstrip()
    declined = re.match(_DECLINED, output) if is_brief else None
    reason = _bare(declined[1] or "") if declined else ""
    if not pattern(kinds.REFUSAL).match(output):
        return reason if declined and not known_only else None
    if known_only and not declined and re.match(_IN_PASSING, output):
        return None
    if isinstance(found := parsed(output), dict):
        return first(found, "feedback")
    if labelled := pattern(kinds.REASON).search(output):
        reason = _bare(value_of(labelled))
    return "" if pattern(kinds.STOCK_REASON).match(reason) else reason


def mid_turn(text: str) -> str:
    """The words in a client's note that the user has typed something while the agent worked."""
    if note := pattern(kinds.MID_TURN).match(text):
        return _bare(value_of(note))
    if pattern(kinds.MID_TURN_JSON).match(text) and len(text) < _LONGEST:
        return first(parsed(text) or {}, "feedback")
    return ""


def closing_note(output: str) -> tuple[int, str] | None:
    """The start and the user's words of a note that follows an output and has no block of its own."""
    found = list(pattern(kinds.CLOSING_NOTE).finditer(output, max(len(output) - 5000, 1)))
    if not found:
        return None
    start, end = found[-1].span()
    return start, mid_turn(output[start:]) or output[end:].strip()


def ends_the_task(call: Call) -> bool:
    """After such a call the agent waits for the user, so no page or file can be the answer."""
    if call.name in ("code", "python_interpreter"):
        return bool(re.search(r"(?m)^final_answer\(", call.get("code", "input")))
    return call.words in _FINAL_TOOLS


def tagged(text: str) -> str:
    """The user's words, if the text is one element that holds them."""
    return value_of(pattern(kinds.USER_ELEMENT).fullmatch(text.strip())).strip()


def _bare(text: str) -> str:
    """The user's words without what the client has put after them and around them."""
    text = before(kinds.AFTERWORD, text).strip()
    return tagged(text) or text


def _listed(value: Any) -> list[Any]:
    value = parsed(value) if isinstance(value, str) else value
    return value if isinstance(value, list) else []


def _objects(value: Any) -> list[dict[str, Any]]:
    return [by_plain_key(one) for one in _listed(value) if isinstance(one, dict)]


def _questions(call: Call) -> Iterator[tuple[str, dict[str, Any]]]:
    for one in _listed(call.fields.get("questions"))[:50]:
        fields = by_plain_key(one) if isinstance(one, dict) else {"question": one}
        yield first(fields, "question", "prompt", "text", "title", "header"), fields


def _from_json(questions: list[tuple[str, dict[str, Any]]], given: Any) -> Iterator[tuple[str, str]]:
    """Answers are filed under a question's number, id, header or text."""
    known = {
        str(key): question
        for number, (question, fields) in enumerate(questions)
        for key in (number, fields.get("id"), fields.get("header"))
    }
    filed = given.items() if isinstance(given, dict) else enumerate(given)
    for key, answer in filed:
        if isinstance(answer, dict):
            answer = answer.get("answers") or answer.get("answer") or [*answer.values()]
        chosen = answer if isinstance(answer, list) else [answer]
        yield known.get(str(key), str(key)), ", ".join(str(one) for one in chosen if one is not None)


def _from_sentence(questions: list[tuple[str, dict[str, Any]]], output: str) -> Iterator[tuple[str, str]]:
    """Reads pairs of "question"="answer". Quotes in them are not escaped, so the questions are looked for."""
    output = before(kinds.AFTER_ANSWERS, output)
    starts = sorted(
        (at, question) for question, _ in questions if (at := output.find(f'"{question}"="')) >= 0
    )
    if not starts:
        yield "\n".join(question for question, _ in questions), output.partition(":")[2].strip()
    for (at, question), end in zip(starts, [*(at for at, _ in starts[1:]), len(output)], strict=False):
        yield question, output[at + len(question) + 4 : end].rstrip(",. ").removesuffix('"')


def _meaning(question: Any, answer: str) -> str:
    """The descriptions of the options that an answer names."""
    options = (option for key in _CHOICES for option in _objects(question.get(key)))
    chosen = ((first(one, "label"), first(one, "description")) for one in options)
    return "".join(f" ({label}: {means})" for label, means in chosen if label and means and label in answer)
