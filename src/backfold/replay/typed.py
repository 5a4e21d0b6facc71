"""What the user typed, and how much of it a view holds.

This reading is the scorer's own, and shares nothing with the one that builds the memory text. When in doubt
it takes a text for the user's, so a doubt shows as a loss. A new client needs no pattern here, since its log
reader says which texts are the client's.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from backfold.providers.message import Message
from backfold.replay.readers import left_out
from backfold.text import CLOSE, OPEN
from backfold.transcript.transcript import Entry

_CLIENT_TAG = re.compile(
    r"^[ \t]*<(system[-_]reminder|ide_\w+|(?:local-)?command-\w+|bash-\w+|environment_(?:context|details)"
    r"|user_instructions|user_shell_command|skill|turn_aborted|session_context|hook_context|state_snapshot"
    r"|[\w-]{1,40}[-_](?:notification|hook)|teammate-message|\w{1,20}_internal_context)(?: [^<>\n]*)?>",
    re.MULTILINE,
)
_CLIENT_TEXT = re.compile(
    r"Caveat: The messages below|Base directory for this skill:|# AGENTS\.md instructions"
    r"|This session is being continued from|Another language model started|Operation stopped by hook"
    r"|(?:Stop|\w+ToolUse\S*) hook |System: Please continue|Tool loaded\.$|Warning: apply_patch was"
    r"|\[(?:ERROR\] You did not use a tool|TASK RESUMPTION\])|# task_progress RECOMMENDED"
)
_INTERRUPTED = re.compile(r"\A\s*\[Request interrupted by user[^\]\n]*\]")
_WRAPPED = re.compile(
    r"<(task|user_message|feedback|user_query)>(.*)</\1>|# Context from my IDE.*## My request for \w+:(.*)",
    re.DOTALL,
)
_COMMAND = re.compile(r"<command-name>([^<]*)<.*?<command-args>(.+?)</command-args>", re.DOTALL)
# How an agent that writes its calls as text is answered.
_OUTPUT = re.compile(
    r"(?i)(?:observation|execution result[^\n]{0,80}|exit code|\[[^\n]{1,300}\] result"
    r"|tool (?:result|output)):"
    r"|<(?:returncode|output|observation|tool_(?:response|result)|function_results?)>"
)
_INSIDE = re.compile(
    r"(?:\AThe user doesn't want to [^\n]{0,300}?the user said|<system-reminder>\s*The user sent "
    r"(?:the following message|a new message while you were working)):(.*?)"
    r"(?:\n\n(?:Please address this|IMPORTANT: After completing|Note: The user's next|This is how Claude)"
    r"|</?system-reminder>|\Z)",
    re.DOTALL,
)
_QUOTED = re.compile(r"<user_said [^<>\n]*>(.*?)</user_said>", re.DOTALL)
_GAP = re.compile(r"\d characters|truncated|omitted|shortened|…|\.\.\.")  # what a cut leaves in the middle
_TELLING = 20  # characters; a shorter text may stand anywhere by chance
_SAME_START = 40


class Typed(NamedTuple):
    at: int  # the index of its message
    text: str


class Words(NamedTuple):
    """What one message holds of the user's words."""

    typed: list[str]
    around: str  # all its text in the user's role, in which another system may quote the user


def typed_in(entries: Sequence[Entry], client_texts: Container[str] = ()) -> list[Typed]:
    """`client_texts` are the texts of which a log shows that no user typed them."""
    words = (words_of(entry.message, client_texts) for entry in entries)
    return [Typed(at, text) for at, one in enumerate(words) for text in one.typed]


def words_of(message: Message, client_texts: Container[str] = ()) -> Words:
    if message.role == "model":
        return Words([], "")
    typed: list[str] = []
    around = []
    for part in message.parts:
        text = part.text
        if part.kind == "text" and text in client_texts:
            continue
        if part.kind == "text" and OPEN in text and text.rstrip().endswith(CLOSE):
            text, _, memory = text.rpartition(OPEN)
            typed += (one for quoted in _QUOTED.findall(memory) for one in list(_typed(quoted)) or [quoted])
            around.append(memory)
        if "The user " in text and part.kind in ("text", "result"):
            typed += _INSIDE.findall(text)
        if part.kind == "text" and message.role == "user":
            typed += _typed(text)
            around.append(text)
    return Words([plain for text in typed if (plain := _plain(text))], _plain("\n".join(around)))


def _plain(text: str) -> str:
    return text.strip().replace("&lt;", "<")  # as a memory text spells a tag of its own


def _typed(text: str) -> Iterator[str]:
    if "<command-args>" in text and (command := _COMMAND.search(text)) and command[2].strip():
        yield f"{command[1].strip()} {command[2].strip()}"
    text = _INTERRUPTED.sub("", text).strip()
    if text.startswith("# AGENTS.md") and "</INSTRUCTIONS>" in text:
        text = text.rpartition("</INSTRUCTIONS>")[2].strip()
    if _CLIENT_TEXT.match(text):
        return
    kept = []
    while (opened := _CLIENT_TAG.search(text)) and (end := text.find(f"</{opened[1]}>", opened.end())) > 0:
        kept.append(text[: opened.start()])
        text = text[end + len(opened[1]) + 3 :]
    text = "".join([*kept, text]).strip()
    if wrapped := _WRAPPED.fullmatch(text):
        yield wrapped[2] or wrapped[3] or ""
    elif text and not _OUTPUT.match(text):
        yield text


def missing(typed: Sequence[Typed], view: Sequence[Words]) -> Iterator[tuple[Typed, str]]:
    """Each message that the view does not hold whole, with the part of it that is gone.

    A text of the view stands for one message only, so one "yes" does not keep five.
    """
    shown = Counter(text for words in view for text in words.typed)
    lacking = []
    for one in reversed(typed):
        if shown[one.text]:
            shown[one.text] -= 1
        else:
            lacking.append(one)
    around = "\n".join(words.around for words in view) if lacking else ""
    wanted = Counter(one.text for one in typed)
    inside = {one.text for one in set(typed) - set(lacking)}
    for one in lacking:
        text = one.text
        if len(text) >= _TELLING and (copies := around.count(text)):
            # A copy does not count if it is inside another message, or has stood for this text already.
            others = sum(other.count(text) * wanted[other] for other in inside if other != text)
            if copies - others >= wanted[text]:
                continue
        wanted[text] -= 1
        start = text[:_SAME_START]
        alike = [other for other, count in shown.items() if count and other.startswith(start)]
        alike = [other for other in alike if text.startswith(other) or _GAP.search(left_out(other, text))]
        best = min(alike, key=lambda other: len(left_out(text, other)), default="")
        if best:
            shown[best] -= 1
        if gone := left_out(text, best):
            yield one, gone
