"""How clients pass on what the user types outside a message: answers, refusals, and words in mid-turn.

These functions only read the markers. Anyone can write a marker, so `core/voices.py` decides whether to
believe one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

from backfold.clients.calls import Call, by_plain_key, first, parsed

_PEOPLE = "user users human customer operator person followup clarification clarify"
_ASKING = (
    "ask question questions input prompt request confirm confirmation clarification clarify feedback approval"
)
# A tool with one of these in its name handles questions as data, or puts them to a machine.
_NOT_ASKING = (
    "list search create add save submit record log update delete generate answer email"
    " db database sql docs kb bot llm api simulator"
)
_MACHINES = (
    "llm model ai gpt claude gemini codex agent subagent assistant bot expert oracle docs doc documents"
    " documentation wiki kb knowledge rag search retrieve query db database sql repo code codebase web pdf"
)
_CHOICES = ("options", "choices", "followup", "suggestions")
_OF_A_QUESTION = frozenset({"question", "header", "context", "taskprogress", "multiselect", *_CHOICES})
_ENDINGS = tuple(
    frozenset(name.split())
    for name in ("attempt completion", "final answer", "finish", "done", "task complete")
)
BRIEF = 2000  # characters; a longer output in no known client's words is no refusal
_LONGEST = 100_000  # characters; nobody types more

_REFUSED = (
    r"(?:Error: |<tool_use_error>|Tool execution failed: )?"
    r"(?:The user (?:doesn't want to (?:proceed|take)|denied this operation|rejected permission|dismissed)"
    r"|Permission for this tool use was denied|Commands? not executed\. |User rejected the |Action rejected: "
    r"|Plan rejected\. |The agent proposed a plan that was rejected|\[Operation Cancelled\]|User dismissed"
    r"|\[Request interrupted by user|The tool call was denied|[\w ]{0,20}(?:rejected|aborted) by user"
    r'|\{"status": ?"denied")'
)
_IN_PASSING = r"[\w ]{0,20}(?:rejected|aborted) by user(?:\w| (?!with))"  # "Jobs aborted by users are…"
_REASON = (
    r"(?s)(?:[Tt]he user said|reason for the rejection|following (?:feedback|message)|User feedback"
    r"|with reason"
    r"|^Action rejected):(.*)"
)
# Home-made approval steps. A page or a person may say the same, so the sentence must end where theirs do.
_DECLINED = (
    r"(?is)(?:Error: )?(?:(?:the )?(?:user|operator|human) (?:has )?(?:declined|denied|rejected|refused)"
    r"(?: (?:this|the|to) [\w ]{1,40}?)?"
    r"|[\w ]{0,30}(?:declined|denied|rejected|refused) by (?:the )?(?:user|operator|human))"
    r"(?:(?:[.,]?\s{1,4}(?:reason|feedback|comment))?:(.*)|\.|$)"
)
_MID_TURN = (
    r"(?s)\s*(?:<system[-_]reminder[^<>]{0,80}>\s*)?"
    r"(?:The user sent (?:a new message while you were working|the following message)|User steering update"
    r"|Interrupted by user|The user added a new task|New instructions for task continuation"
    r"|(?:You seem to be having trouble proceeding\. )?The user (?:has provided|provided|approved this"
    r" operation and provided) (?:the following (?:feedback|context)[\w ]{0,30}"
    r"|feedback on the results[^<]{0,200}"
    r"(?=<feedback>))|New message to respond to with [^\n]{0,120})(?::|(?=<))(.*)"
)
# What clients write after the user's words.
_AFTERWORD = (
    r"\n\n(?:Please address this message and continue|IMPORTANT: After completing your current task"
    r"|This is how Claude Code surfaces messages the user|Note: The user's next message may contain"
    r"|The plan is stored at:|<environment_details>)|\nInternal instruction: |</system[-_]reminder"
    r"|</tool_use_error>"
)
_ANSWERED = r"User has answered|Your questions have been answered|The user answered"
_UNANSWERED = (
    r"(?:The u|U)ser (?:did not answer|skipped|declined to answer)|No response after"
    r"|\(The user did not provide|Unanswered$"
)


def whom_it_asks(call: Call) -> Literal["user", "unsure"] | None:
    """None for a call that puts no question, or puts it to a machine."""
    fields = call.fields
    if call.named(_NOT_ASKING) or (call.named("get send") and not call.named("input approval")):
        return "unsure" if call.named("ask") and call.named(_PEOPLE) and question_of(call) else None
    by_name = (call.named(_PEOPLE) and call.named(_ASKING)) or call.words - {"consult"} == {"human"}
    if by_name or call.words >= {"plan", "respond"}:
        return "user" if question_of(call) else None
    listed = [by_plain_key(one) for one in _listed(fields.get("questions")) if isinstance(one, dict)]
    asks = call.named("ask confirm approval") and question_of(call)
    if not (listed or asks or call.get("question")) or call.named(_MACHINES):
        return None
    if any(key in one for one in listed for key in _CHOICES):
        return "user"
    offers = any(key in fields for key in _CHOICES) and fields.keys() <= _OF_A_QUESTION
    return "user" if offers and call.named("ask question") else "unsure"


def question_of(call: Call) -> str:
    questions = "\n".join(question for question, _ in _questions(call))
    return questions or call.get("question prompt message query text response input")


def answers(call: Call, output: str) -> list[tuple[str, str]]:
    """Each question of a call with its answer. A choice among options comes with that option's meaning."""
    output, questions = output[:_LONGEST].strip(), list(_questions(call))
    given = found.get("answers") if isinstance(found := parsed(output), dict) else None
    if isinstance(given, dict | list):
        pairs = list(_from_json(questions, given))
    elif re.match(_ANSWERED, output):
        pairs = list(_from_sentence(questions, output))
    else:
        pairs = [(question_of(call), _bare(output))]
    asked = dict(questions)
    return [
        (question + _meaning(asked.get(question, call.fields), answer), answer)
        for question, answer in pairs
        if answer.strip() and not re.match(_UNANSWERED, answer)
    ]


def refusal(output: str, *, known_only: bool = False) -> str | None:
    """The reason that the user typed with a refusal, which may be empty. None if the output is no refusal.

    `known_only` is for a text that a person may have typed: it must be in a known client's words.
    """
    brief, output = len(output) <= BRIEF, output[:_LONGEST].lstrip()
    declined = re.match(_DECLINED, output) if brief else None
    own = _bare(declined[1] or "") if declined else None
    if not re.match(_REFUSED, output) or (known_only and not declined and re.match(_IN_PASSING, output)):
        return None if known_only else own
    if isinstance(found := parsed(output), dict):
        return first(found, "feedback")
    reason = _bare(typed[1]) if (typed := re.search(_REASON, output)) else own or ""
    return (
        "" if re.match(r"The user (?:wants to clarify|has indicated)|User rejected the", reason) else reason
    )


def mid_turn(text: str) -> str:
    """The words in a client's note that the user has typed something while the agent worked."""
    if text.startswith('{"status"') and len(text) < _LONGEST and isinstance(found := parsed(text), dict):
        return first(found, "feedback") if found["status"] in ("approved", "guidance") else ""
    return _bare(note[1]) if (note := re.match(_MID_TURN, text)) else ""


def closing_note(output: str) -> int:
    """Where a note with the user's words starts that ends an output and has no block of its own, or -1."""
    tail = output[-5000:]
    if re.search(r"</(?:feedback|user_message)>\s*$", tail[-100:]):
        at = max(tail.rfind("The user provided the following"), tail.rfind("The user approved this"))
    else:
        at = tail.rfind("\nNew task:\n")
    return at + len(output) - len(tail) if at >= 0 else -1


def in_closing_note(note: str) -> str:
    return mid_turn(note) or note.strip().removeprefix("New task:").strip()


def ends_the_task(call: Call) -> bool:
    """After such a call the agent waits for the user, so no page or file can be the answer."""
    if call.name in ("code", "python_interpreter"):
        return bool(re.search(r"(?m)^final_answer\(", call.get("code input")))
    return call.words in _ENDINGS


def tagged(text: str) -> str:
    """The words in a text that is one element for the user's words."""
    wrapped = re.fullmatch(r"(?s)<(feedback|answer|user_message|user_input)>(.*)</\1>", text.strip())
    return wrapped[2].strip() if wrapped else ""


def _bare(text: str) -> str:
    text = re.split(_AFTERWORD, text, maxsplit=1)[0].strip()
    return tagged(text) or text


def _listed(value: Any) -> list[Any]:
    value = parsed(value) if isinstance(value, str) else value
    return value if isinstance(value, list) else []


def _questions(call: Call) -> Iterator[tuple[str, dict[str, Any]]]:
    for one in _listed(call.fields.get("questions"))[:50]:
        fields = by_plain_key(one) if isinstance(one, dict) else {"question": one}
        yield first(fields, "question prompt text title header"), fields


def _from_json(questions: list[tuple[str, dict[str, Any]]], given: Any) -> Iterator[tuple[str, str]]:
    """Answers are filed under a question's number, id, header or text."""
    known = {
        str(key): question
        for number, (question, fields) in enumerate(questions)
        for key in (number, fields.get("id"), fields.get("header"))
    }
    for key, answer in given.items() if isinstance(given, dict) else enumerate(given):
        if isinstance(answer, dict):
            answer = answer.get("answers") or answer.get("answer") or [*answer.values()]
        chosen = answer if isinstance(answer, list) else [answer]
        yield known.get(str(key), str(key)), ", ".join(str(one) for one in chosen if one is not None)


def _from_sentence(questions: list[tuple[str, dict[str, Any]]], output: str) -> Iterator[tuple[str, str]]:
    """Pairs of "question"="answer". Quotes in them are not escaped, so the questions serve as landmarks."""
    output = re.split(r"\. (?:You can now continue with|Read the answers carefully)", output)[0]
    starts = sorted(
        (at, question) for question, _ in questions if (at := output.find(f'"{question}"="')) >= 0
    )
    if not starts:
        yield "\n".join(question for question, _ in questions), output.partition(":")[2].strip()
    for (at, question), end in zip(starts, [*(at for at, _ in starts[1:]), len(output)], strict=False):
        yield question, output[at + len(question) + 4 : end].rstrip(",. ").removesuffix('"')


def _meaning(question: Any, answer: str) -> str:
    options = [
        by_plain_key(one) for key in _CHOICES for one in _listed(question.get(key)) if type(one) is dict
    ]
    chosen = ((first(one, "label"), first(one, "description")) for one in options)
    return "".join(f" ({label}: {means})" for label, means in chosen if label and means and label in answer)
