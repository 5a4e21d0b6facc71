"""The user's own words: which text they are, and which of them the memory text keeps."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from backfold.core.memory import Said, block_in, said_line
from backfold.core.text import Count, head_and_tail
from backfold.core.transcript import Entry
from backfold.formats.clients import without_injected

_RULE = re.compile(
    r"(?i)\b(?:never|always|must|do not|don[’']?t|should ?n[o’']t|avoid|only|make sure|remember|forbid\w*"
    r"|not allowed|from now on|under no|rule)\b"
    r"|不要|不能|不得|不许|不准|禁止|必须|务必|一定要|始终|永远|记住|只能|切勿|别"
)
_SHORT = 400  # characters; a message up to this long is kept whole or not at all
_LEAST = 110  # tokens that a longer message keeps, at least


def typed(text: str) -> str:
    """What the user typed: a message's text without the memory text and without injected text."""
    return without_injected(text[: len(text) - len(block_in(text))])


def said_in(entries: Iterable[Entry], before: Iterable[Said] = ()) -> list[Said]:
    """The user's words so far. The newest, with no model turn between them, are marked as the latest."""
    said, latest, answered = list(before), None, True
    for entry in entries:
        answered = answered or entry.message.role == "model"
        for position, part in enumerate(entry.message.parts if entry.message.role == "user" else ()):
            if part.kind == "text" and (text := typed(part.text)):
                latest, answered = len(said) if answered else latest, False
                said.append(Said(text, text, entry.ref(position)))
    return said if latest is None else [replace(one, latest=at >= latest) for at, one in enumerate(said)]


def choose(words: Sequence[Said], share: int, count: Count) -> tuple[tuple[Said, ...], int]:
    """The words that fit the share, in order, and how many were left out. The latest always stays."""

    def cut(said: Said, tokens: int) -> str:
        ref = f" ref:{said.ref}" if said.ref else ""
        return head_and_tail(
            said.text, tokens, count, lambda n: f"[{n + said.missing} characters left out]{ref}"
        )

    def cost(text: str) -> int:
        return count(said_line(text)) + 1

    if not words:
        return (), 0
    latest = len(words) - 1
    least = [said.text if len(said.text) <= _SHORT else cut(said, _LEAST) for said in words]
    shown = {latest: least[latest] if len(words[latest].text) <= _SHORT else cut(words[latest], share // 2)}
    room = share - cost(shown[latest])
    last_said = {said.text: index for index, said in enumerate(words)}
    rule = [bool(_RULE.search(said.text[:20_000])) for said in words]

    def rank(index: int) -> tuple[int, ...]:
        text = words[index].text
        # Among messages of similar length the newer wins, so that old trivia cannot crowd out new text.
        repeated = last_said[text] != index
        return (
            not words[index].latest,
            repeated,
            len(text) > _SHORT,
            not rule[index],
            len(text) // 100,
            -index,
        )

    for index in sorted(range(latest), key=rank):
        if (needed := cost(least[index])) <= room:
            shown[index], room = least[index], room - needed
    # Room that is left lengthens the messages that were cut: the latest, then rules, then the newest.
    for index in sorted(shown, key=lambda index: (not words[index].latest, not rule[index], -index)):
        if room > 20 and shown[index] != words[index].text:
            had = count(shown[index])
            longer = cut(words[index], min(had + room, share if words[index].latest else share // 3))
            if len(longer) > len(shown[index]):
                shown[index], room = longer, room + had - count(longer)
    kept = tuple(replace(words[index], shown=shown[index]) for index in sorted(shown))
    return kept, len(words) - len(kept)
