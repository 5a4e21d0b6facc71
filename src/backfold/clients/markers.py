"""Finds markers in a text, and tells what a client has added to the user's messages.

`pattern` joins the markers of all clients, since a conversation does not say which client wrote it. The other
functions only read markers. Anyone can write one, so `memory/voices.py` decides whether to believe it.
"""

from __future__ import annotations

import re
from functools import cache

from backfold import clients
from backfold.clients import kinds
from backfold.clients.client import Client
from backfold.clients.kinds import MarkerKind

_MOST_BLOCKS = 200  # in one text
_TAIL = 20_000  # characters at the end of an output in which a client's additions are looked for


def pattern(kind: MarkerKind) -> re.Pattern[str]:
    """The regular expression for any client's marker of this kind. It is built when first needed."""
    return _joined_markers(clients.CLIENTS, kind)


@cache
def _joined_markers(table: tuple[Client, ...], kind: MarkerKind) -> re.Pattern[str]:
    return kind.compiled(marker.regex for client in table for marker in client.markers if marker.kind is kind)


def value_of(found: re.Match[str] | None) -> str:
    """The text of the last group that took part in a match, or an empty string."""
    if found is None:
        return ""
    return next((group for group in reversed(found.groups()) if group is not None), "")


def before(kind: MarkerKind, text: str) -> str:
    """The text up to the first marker of this kind."""
    found = pattern(kind).search(text)
    return text[: found.start()] if found else text


def split(text: str) -> tuple[str, list[str]]:
    """A user message's text without what the client added to it, and the additions."""
    if preface := pattern(kinds.PREFACE).match(text):
        at, added = preface.end(), [preface[0]]
    elif pattern(kinds.OPENING).match(text):
        return "", [text]
    else:
        at, added = 0, []
    kept = []
    while len(added) < _MOST_BLOCKS and (opened := _next_block(text, at)):
        if not (end := _end_of(opened[1], text, opened.end())):
            break
        kept.append(text[at : opened.start()])
        added.append(text[opened.start() : end].strip())
        at = end
    rest = "".join([*kept, text[at:]])
    if request := pattern(kinds.REQUEST).match(rest):
        return value_of(request).strip(), added
    return rest.strip() if added or rest.isspace() else rest, added


def _next_block(text: str, at: int) -> re.Match[str] | None:
    """A block starts a line, or follows the block that ends at `at`."""
    if text.find("<", at) < 0:
        return None
    tag = pattern(kinds.TAG)
    return tag.match(text, at) or re.compile(f"(?m)^{tag.pattern}").search(text, at)


def _end_of(tag: str, text: str, at: int) -> int:
    """Where a block ends, or 0. A second closing tag in a row shows that the first was quoted."""
    end = 0
    for found in re.compile(rf"<(/?){re.escape(tag)}(?: [^<>\n]{{0,300}})?>").finditer(text, at):
        if found[1]:
            end = found.end()
        elif end:
            break
    return end


def appended(output: str) -> tuple[int, list[str]]:
    """Where the blocks start that a client has put after a tool's output, and those blocks."""
    end, blocks = len(output), list[str]()
    while closed := re.search(r"</([\w:-]{1,40})(?: [^<>\n]{0,80})?>\s*$", output[max(end - 150, 0) : end]):
        start = output.rfind(f"<{closed[1]}", max(len(output) - _TAIL, 0), end)
        if start < 0 or output[start - 1 : start].strip() or not pattern(kinds.TAG).match(output, start, end):
            break
        blocks.insert(0, output[start:end].strip())
        end = start
    return end, blocks


def slash_command(blocks: list[str]) -> tuple[str, str]:
    """The command in a client's markup, and what was typed after it."""

    def first_value(kind: MarkerKind) -> str:
        return value_of(next(filter(None, map(pattern(kind).match, blocks)), None)).strip()

    return first_value(kinds.COMMAND_NAME), first_value(kinds.COMMAND_WORDS)


def skill_in(block: str) -> str:
    """The name of the skill whose instructions an injected block holds."""
    return value_of(pattern(kinds.SKILL_TEXT).match(block))


def announces_skill(output: str) -> bool:
    """Whether a result only says that a skill's instructions come in the next text."""
    return len(output) < 300 and bool(pattern(kinds.SKILL_FOLLOWS).match(output))


def proposed_plan(text: str) -> str | None:
    """The plan in a model's text, for a client that has no tool for plans."""
    found = pattern(kinds.PLAN_PROPOSED).match(text)
    return value_of(found).strip() if found else None


def setting_of(block: str) -> tuple[str, bool]:
    """What an injected block is about, and whether it is known to describe the environment."""
    if known := pattern(kinds.SETTING).match(block):
        return known[1].lstrip("<# "), True
    tag, _, inside = block[:400].lstrip().partition(">")
    if not tag.startswith("<"):
        return "", False
    label = inside.strip().partition("\n")[0].partition(":")[0]
    opening = " ".join(re.findall(r"[^\W\d]+", label)[:5])
    return f"{tag[1:].partition(' ')[0]} {opening}", False


def folder_in(text: str) -> str:
    """The working folder, where a text tells it to the model."""
    return value_of(pattern(kinds.FOLDER).search(text[:100_000])).strip()


def without_run_id(user: str) -> str:
    return pattern(kinds.RUN_ID).sub("", user)
