"""Finds markers in a text, and tells what a client has added to the user's messages.

`pattern` joins the markers of all clients, since a conversation does not say which client wrote it. The other
functions only read markers. Anyone can write one, so `memory/voices.py` decides whether to believe it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from backfold import clients
from backfold.clients import kinds
from backfold.clients.client import Client
from backfold.clients.kinds import MarkerKind
from backfold.text import CLOSE, block_in

_MOST_BLOCKS = 200  # in one text
_TAIL = 20_000  # characters at the end of an output in which a client's additions are looked for
_OPENING = r"<([\w:-]{1,100})(?: [^<>\n]{0,300})?>"
_CLOSING = r"</([\w:-]{1,100})(?: [^<>\n]{0,300})?>"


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


def memory_in(text: str) -> str:
    """The memory text that ends this text, or that a client's own summary was given."""
    return block_in(text[: text.rfind(CLOSE) + len(CLOSE)] if pattern(kinds.SUMMARY).match(text) else text)


class Stretch(NamedTuple):
    """A block that a client has added to a user message's text, or the words between two blocks."""

    text: str
    is_block: bool
    doubtful: bool = False  # a file or a tool may have written it


def split(text: str) -> tuple[str, list[str]]:
    """A user message's text without what the client added to it, and the additions."""
    found = stretches(text)
    return words_of(found), [one.text for one in found if one.is_block]


def words_of(found: Sequence[Stretch]) -> str:
    rest = "".join(one.text for one in found if not one.is_block)
    if request := pattern(kinds.REQUEST).match(rest):
        return value_of(request).strip()
    return rest.strip() if rest.isspace() or any(one.is_block for one in found) else rest


def stretches(text: str) -> list[Stretch]:
    """The blocks and the words of a text, in order.

    A file that a block quotes can close that block and open another. It cannot write after the client's own
    closing tag, so all is doubtful up to the last tag that could be the client's.
    """
    preface = pattern(kinds.PREFACE).match(text)
    if not preface and pattern(kinds.OPENING).match(text):
        return [Stretch(text, True)]
    closings = {found[1]: found.end() for found in re.finditer(_CLOSING, text)}
    spans = [preface.span()] if preface else []
    at = preface.end() if preface else 0
    while closings and len(spans) < _MOST_BLOCKS and (opened := _next_block(text, at)):
        at = opened.end()
        if closings.get(opened[1], 0) > at and (end := _end_of(opened[1], text, at)):
            spans.append((opened.start(), end))
            at = end
    found, at, reach = list[Stretch](), 0, 0
    for start, end in [*spans, (len(text), len(text))]:
        if at < min(reach, start):
            found.append(Stretch(text[at : min(reach, start)], False, True))
        if max(at, reach) < start:
            found.append(Stretch(text[max(at, reach) : start], False))
        if start < end:
            block = text[start:end].strip()
            found.append(Stretch(block, True, start < reach))
            if start >= reach and not pattern(kinds.QUOTES_NOTHING).match(block):
                reach = _reach(text, start, end, closings)
        at = end
    return found


def _reach(text: str, start: int, end: int, closings: Mapping[str, int]) -> int:
    """How far a block may really go. Any opening tag on the way may be the client's, too."""
    for opened in re.compile(_OPENING).finditer(text, start):
        if opened.start() >= end:
            break
        if pattern(kinds.TAG).match(opened[0]):
            end = max(end, closings.get(opened[1], 0))
    return end


def with_files(found: Sequence[Stretch], *, begun: bool) -> tuple[list[Stretch], bool]:
    """Doubts what a client quotes with no block around it, and says whether that goes on in the next text."""
    words = [at for at, one in enumerate(found) if not (one.is_block or one.doubtful or one.text.isspace())]
    # A wrapper around the request may show files before it.
    wrapped = len(words) > 1 and pattern(kinds.REQUEST).match("".join(found[at].text for at in words))
    marked, follow = [], pattern(kinds.FILES_FOLLOW)
    for at, one in enumerate(found):
        if begun or (wrapped and one.is_block and words[0] < at < words[-1]):
            marked.append(one._replace(doubtful=True))
        elif one.is_block or wrapped or not (files := follow.search(one.text)):
            marked.append(one)
            begun = one.is_block and bool(follow.match(one.text))
        else:
            typed, quoted = one.text[: files.start()], one.text[files.start() :]
            marked += [one._replace(text=typed), Stretch(quoted, False, True)]
            begun = True
    return marked, begun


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
    if addendum := pattern(kinds.ADDENDUM).search(output, max(end - _TAIL, 0), end):
        return addendum.start(), [addendum[0].strip(), *blocks]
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
    """The kind of an injected block, and whether it is known to describe the environment.

    Clients put all sorts of things in one tag, so the kind is the tag with the first words inside it.
    """
    if known := pattern(kinds.SETTING).match(block):
        return known[1].lstrip("<# "), True
    tag, first = opening_of(block)
    if pattern(kinds.RULES).search(f"{tag} {first}"):
        return f"{tag} {first}".strip(), False
    if pattern(kinds.GOAL).search(f"<{tag}>") or pattern(kinds.MODE).search(tag):
        return tag, False
    label = re.findall(r"[^\W\d]+", first.partition(":")[0])
    words = label if len(label) > 2 else re.findall(r"[^\W\d]+", first)
    return f"{tag} {' '.join(words[:8])[:80]}".strip(), False


def opening_of(block: str) -> tuple[str, str]:
    """A block's tag with its attributes, which may be empty, and the first line after it."""
    start = block[:1000].lstrip()
    opened = re.match(_OPENING, start)
    inside = start[opened.end() :] if opened else start
    first, _, rest = inside.strip().partition("\n")
    if first.startswith("---"):  # a banner is the same for all that come under it
        first += " " + rest.strip().partition("\n")[0]
    return opened[0][1:-1] if opened else "", re.sub(_CLOSING, "", first)


def folder_in(text: str) -> str:
    """The working folder, where a text tells it to the model."""
    return value_of(pattern(kinds.FOLDER).search(text[:100_000])).strip()


def without_run_id(user: str) -> str:
    return pattern(kinds.RUN_ID).sub("", user)
