"""The user's own words, with what they answer, and which of them the memory text keeps."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from backfold.memory.text import Said, said_lines
from backfold.memory.voices import Piece
from backfold.text import Count, head_and_tail

_RULE = re.compile(
    r"(?i)\b(?:never|always|must|do not|don[’']?t|should ?n[o’']t|avoid|only|make sure|remember|forbid\w*"
    r"|not allowed|from now on|under no|rule)\b"
    r"|不要|不能|不得|不许|不准|禁止|必须|务必|一定要|始终|永远|记住|只能|切勿|别"
)
_APPROVAL = (
    r"(?i)\W*(?:(?:great|perfect|good|thanks|please|let[’']?s)\W+){0,2}(?:(?:y|yes|yeah|yep|yup|ok|okay"
    r"|sure|agreed?|approved?"
    r"|confirm(?:ed)?|lgtm|gtg|proceed|correct|go(?: ahead| for it| with|\W*$)"
    r"|do (?:it|that|this|so|both|all|them)"
    r"|(?:that |this )?(?:sounds|looks) (?:good|great|right|fine)"
    r"|(?:implement|execute|apply) (?:it|that|this|(?:the|this|your) plan)"
    r"|option \w|the (?:first|second|third|last|former|latter)|s[ií]|oui|ja|sim|да)\b|[1-9a-d]\W*$"
    r"|好|是的|可以|行|对|同意|确认|就这|按这|はい|お願い|네)|\s*[👍✅]"
)
_GO_ON = (
    r"(?i)\W*(?:please )?(?:continue(?: from where you left off)?|go on|keep going|carry on|resume"
    r"|请?继续吧?)(?: please)?\W*"
)
_PLEASANTRY = (
    r"(?i)(?:\W*(?:thanks?(?: you)?|(?:so|very) much|great|perfect|nice|cool|ok|okay|hi|hello|谢谢))+\W*"
)
_SHORT = 400  # characters; a message up to this long is kept whole or not at all
_REPLY = 250  # characters; a longer message explains itself
_LEAST = 110  # tokens that a longer message keeps, at least
_QUESTION = 60  # tokens that are kept of what a reply answers, at least


def approves(text: str) -> bool:
    return len(text) <= _REPLY and bool(re.match(_APPROVAL, text))


def stands_alone(piece: Piece) -> bool:
    """Whether words are a new request that needs nothing before it."""
    return piece.purpose == "request" and not approves(piece.text) and not _goes_on(piece.text)


def asks_anew(pieces: Iterable[Piece]) -> bool:
    return any(said.purpose == "request" for said in said_in(pieces))


def said_in(pieces: Iterable[Piece], before: Iterable[Said] = ()) -> list[Said]:
    """The user's words so far. The newest request, and what was added to it, are marked as the latest."""
    said, latest, turn, last_turn = list(before), None, None, None
    for piece in pieces:
        if piece.voice in ("model", "call"):
            turn = piece
        elif piece.voice == "user" and piece.text:
            purpose = "addition" if piece.purpose == "request" and _goes_on(piece.text) else piece.purpose
            # Requests with no model turn between them are one.
            first = purpose == "request" and (latest is None or turn is not last_turn)
            if first:
                latest, last_turn = len(said), turn
            about = piece.about if purpose == "answer" else _answered(piece) if first else ""
            author = re.sub(r"[^\w .@-]", "_", piece.entry.message.author[:80])
            said.append(
                Said(piece.text, piece.text, piece.ref, purpose != "answer", 0, purpose, about, author)
            )
    return [replace(one, latest=False) if at < (latest or 0) else one for at, one in enumerate(said)]


def _goes_on(text: str) -> bool:
    return len(text) < 60 and bool(re.fullmatch(_GO_ON, text))


def _answered(reply: Piece) -> str:
    """What a short reply refers to: all that it approves, or else the question before it."""
    if "<proposed_plan>" in reply.about and approves(reply.text):  # the working state has that
        return ""
    asked = re.search(r"[?？]", reply.about[-400:])
    if approves(reply.text) or (asked and len(reply.text) <= 30):
        return reply.about
    if not (asked and len(reply.text) <= _REPLY):
        return ""
    questions = [line for line in reply.about[-400:].split("\n") if re.search(r"[?？]", line)]
    return "\n".join(questions).strip()


def needed(words: Sequence[Said], most: int, count: Count) -> int:
    """The tokens that would keep the latest request and every short message whole."""
    wanted = (said for said in words if said.latest or said.purpose == "answer" or len(said.text) <= _SHORT)
    return sum(
        count(said_lines(replace(said, shown=said.text[: most * 8], about=said.about[:300]))) + 1
        for said in wanted
    )


def choose(words: Sequence[Said], share: int, count: Count) -> tuple[Said, ...]:
    """The words that fit the share, in order. The latest request always stays."""

    def cut(said: Said, tokens: int) -> str:
        return _cut(said, tokens, count)

    def least(said: Said, tokens: int = _LEAST) -> Said:
        about = said.about and head_and_tail(
            said.about, _QUESTION * (1 + (said.purpose == "answer")), count, lambda _: "[…]"
        )
        return replace(said, shown=said.text if len(said.text) <= _SHORT else cut(said, tokens), about=about)

    def cost(said: Said) -> int:
        return count(said_lines(said)) + 1

    if not words:
        return ()
    last = max(range(len(words)), key=lambda index: (words[index].purpose == "request", index))
    shown = {last: least(words[last], share // 2)}
    room = share - cost(shown[last])
    last_said = {(said.text, said.about, said.author): index for index, said in enumerate(words)}
    rule = [said.purpose != "request" or bool(_RULE.search(said.text[:20_000])) for said in words]

    def rank(index: int) -> tuple[int, ...]:
        said = words[index]
        empty = (
            len(said.text) < 60
            and not said.about
            and (re.fullmatch(_PLEASANTRY, said.text) or _goes_on(said.text))
        )
        idle = bool(empty) or last_said[said.text, said.about, said.author] != index
        long = len(said.text) > _SHORT and said.purpose != "answer"
        # Among messages of similar length the newer wins, so that old trivia cannot crowd out new text.
        return idle, not said.latest, long, not rule[index], len(said.text) // 100, -index

    # What a reply answers goes before the reply itself does.
    ranked = [index for index in sorted(range(len(words)), key=rank) if index != last]
    for index in ranked:
        said = least(words[index])
        said = said if said.purpose == "answer" else replace(said, about="")
        if cost(said) <= room:
            shown[index], room = said, room - cost(said)
    approved = [
        index
        for index in sorted(shown, reverse=True)
        if words[index].purpose == "request" and words[index].about
    ]
    for number, index in enumerate(
        sorted(approved, key=lambda index: (index != last, not _is_plan(words[index].about)))
    ):
        needed = index == last or (number < 2 and _is_plan(words[index].about))
        most = share // 2 if needed else _QUESTION * (2 if number < 2 else 1)
        tokens = min(most, count(shown[index].about) + room - 12)
        longer = replace(
            shown[index], about=head_and_tail(words[index].about, tokens, count, lambda _: "[…]")
        )
        if tokens >= _QUESTION and cost(longer) - cost(shown[index]) <= room:
            shown[index], room = longer, room + cost(shown[index]) - cost(longer)
    # Room that is left lengthens the messages that were cut: the latest, then rules, then the newest.
    for index in sorted(shown, key=lambda index: (not words[index].latest, not rule[index], -index)):
        if room > 20 and shown[index].shown != words[index].text:
            had = count(shown[index].shown)
            longer = replace(
                shown[index],
                shown=cut(words[index], min(had + room, share if words[index].latest else share // 3)),
            )
            if len(longer.shown) > len(shown[index].shown):
                shown[index], room = longer, room + had - count(longer.shown)
    return tuple(shown[index] for index in sorted(shown))


def bounded(said: Said, tokens: int, count: Count) -> Said:
    """Without the middle of a paste that no later fold could show, since every fold is stored."""
    if len(said.text) <= max(tokens * 8, _SHORT):
        return said
    text = _cut(said, tokens, count)
    return replace(said, text=text, missing=said.missing + len(said.text) - len(text))


def _cut(said: Said, tokens: int, count: Count) -> str:
    ref = f" ref:{said.ref}" if said.ref else ""
    return head_and_tail(said.text, tokens, count, lambda n: f"[{n + said.missing} characters left out]{ref}")


def _is_plan(text: str) -> bool:
    return len(re.findall(r"(?m)^\W{0,6}\d+[.)] ", text[:20_000])) > 1
