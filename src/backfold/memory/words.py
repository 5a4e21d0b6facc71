"""The user's own words, with what they answer, and which of them the memory text keeps.

`said_in` collects them from a conversation's pieces, and `choose` fits them into their share.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from backfold.clients import markers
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
    r"|sure|agreed?|approved?|confirm(?:ed)?|lgtm|gtg|proceed|correct|go(?: ahead| for it| with|\W*$)"
    r"|do (?:it|that|this|so|both|all|them)|(?:that |this )?(?:sounds|looks) (?:good|great|right|fine)"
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
            is_new = purpose == "request" and (latest is None or turn is not last_turn)
            if is_new:
                latest, last_turn = len(said), turn
                about = _answered(piece)
            else:
                about = piece.about if purpose == "answer" else ""
            author = re.sub(r"[^\w .@-]", "_", piece.entry.message.author[:80])
            new = Said(piece.text, piece.text, piece.ref, purpose=purpose, about=about, author=author)
            said.append(replace(new, latest=purpose != "answer"))
    return [replace(one, latest=False) if at < (latest or 0) else one for at, one in enumerate(said)]


def _goes_on(text: str) -> bool:
    return len(text) < 60 and bool(re.fullmatch(_GO_ON, text))


def _answered(reply: Piece) -> str:
    """What a short reply refers to: all that it approves, or else the question before it."""
    if approves(reply.text) and markers.proposed_plan(reply.about) is not None:
        return ""  # the working state has the plan
    questions = [line for line in reply.about[-400:].split("\n") if re.search(r"[?？]", line)]
    if approves(reply.text) or (questions and len(reply.text) <= 30):
        return reply.about
    return "\n".join(questions).strip() if len(reply.text) <= _REPLY else ""


def needed(words: Sequence[Said], most: int, count: Count) -> int:
    """The tokens that would keep the latest request and every short message whole."""
    wanted = (said for said in words if said.latest or said.purpose == "answer" or len(said.text) <= _SHORT)
    return sum(
        count(said_lines(replace(said, shown=said.text[: most * 8], about=said.about[:300]))) + 1
        for said in wanted
    )


def choose(words: Sequence[Said], share: int, count: Count) -> tuple[Said, ...]:
    """The words that fit the share, in order. The latest request always stays."""
    if not words:
        return ()
    choice = _WordChoice(words, share, count)
    # When room is short, the agent's question is dropped before the user's reply to it.
    choice.add_messages()
    choice.add_questions()
    choice.lengthen()
    return tuple(choice.shown[index] for index in sorted(choice.shown))


class _WordChoice:
    """The messages that are shown so far, by their index, and the room that is left."""

    def __init__(self, words: Sequence[Said], share: int, count: Count) -> None:
        self._words, self._share, self._count = words, share, count
        self._is_rule = [
            said.purpose != "request" or bool(_RULE.search(said.text[:20_000])) for said in words
        ]
        self._last = max(range(len(words)), key=lambda index: (words[index].purpose == "request", index))
        self.shown = {self._last: self._shortest(words[self._last], share // 2)}
        self._room = share - self._cost(self.shown[self._last])

    def add_messages(self) -> None:
        """Adds each message that fits in its shortest form, the most needed first."""
        words = self._words
        newest = {(said.text, said.about, said.author): index for index, said in enumerate(words)}

        def rank(index: int) -> tuple[int, ...]:
            said = words[index]
            idle = _says_nothing(said) or newest[said.text, said.about, said.author] != index
            long = len(said.text) > _SHORT and said.purpose != "answer"
            # Among messages of similar length the newer wins, so that old trivia cannot crowd out new text.
            return idle, not said.latest, long, not self._is_rule[index], len(said.text) // 100, -index

        for index in sorted(set(range(len(words))) - {self._last}, key=rank):
            said = self._shortest(words[index], _LEAST)
            if said.purpose != "answer":
                said = replace(said, about="")
            if (cost := self._cost(said)) <= self._room:
                self.shown[index] = said
                self._room -= cost

    def add_questions(self) -> None:
        """Adds what the requests reply to. The latest request comes first, then plans, then the newest."""
        words = self._words
        replying = [index for index in self.shown if words[index].purpose == "request" and words[index].about]
        replying.sort(key=lambda index: (index != self._last, not _is_plan(words[index].about), -index))
        for number, index in enumerate(replying):
            shown, about = self.shown[index], words[index].about
            if index == self._last or (number < 2 and _is_plan(about)):
                most = self._share // 2
            else:
                most = 2 * _QUESTION if number < 2 else _QUESTION
            tokens = min(most, self._count(shown.about) + self._room - 12)
            longer = replace(shown, about=self._ends(about, tokens))
            if tokens >= _QUESTION and (more := self._cost(longer) - self._cost(shown)) <= self._room:
                self.shown[index] = longer
                self._room -= more

    def lengthen(self) -> None:
        """Gives the room that is left to messages that were cut: the latest, then rules, then the newest."""
        words = self._words
        for index in sorted(self.shown, key=lambda at: (not words[at].latest, not self._is_rule[at], -at)):
            said, shown = words[index], self.shown[index].shown
            if self._room <= 20 or shown == said.text:
                continue
            had, most = self._count(shown), self._share if said.latest else self._share // 3
            longer = _cut(said, min(had + self._room, most), self._count)
            if len(longer) > len(shown):
                self.shown[index] = replace(self.shown[index], shown=longer)
                self._room -= self._count(longer) - had

    def _shortest(self, said: Said, tokens: int) -> Said:
        about = self._ends(said.about, 2 * _QUESTION if said.purpose == "answer" else _QUESTION)
        shown = said.text if len(said.text) <= _SHORT else _cut(said, tokens, self._count)
        return replace(said, shown=shown, about=about)

    def _ends(self, text: str, tokens: int) -> str:
        return head_and_tail(text, tokens, self._count, lambda _: "[…]")

    def _cost(self, said: Said) -> int:
        return self._count(said_lines(said)) + 1


def _says_nothing(said: Said) -> bool:
    """Whether a message is only a pleasantry, or only tells the agent to go on."""
    if len(said.text) >= 60 or said.about:
        return False
    return bool(re.fullmatch(_PLEASANTRY, said.text)) or _goes_on(said.text)


def bounded(said: Said, tokens: int, count: Count) -> Said:
    """Drops the middle of a paste that no later fold could show, since every fold is stored."""
    if len(said.text) <= max(tokens * 8, _SHORT):
        return said
    text = _cut(said, tokens, count)
    return replace(said, text=text, missing=said.missing + len(said.text) - len(text))


def _cut(said: Said, tokens: int, count: Count) -> str:
    ref = f" ref:{said.ref}" if said.ref else ""
    return head_and_tail(said.text, tokens, count, lambda n: f"[{n + said.missing} characters left out]{ref}")


def _is_plan(text: str) -> bool:
    return len(re.findall(r"(?m)^\W{0,6}\d+[.)] ", text[:20_000])) > 1


def current_pictures(pieces: Iterable[Piece]) -> list[int]:
    """The indexes of the messages with the current request's pictures. Text cannot carry those."""
    found: list[int] = []
    for by_model, group in groupby(pieces, lambda piece: piece.entry.message.role == "model"):
        if by_model:
            continue
        reply = list(group)
        users = [piece for piece in reply if piece.voice == "user"]
        said = [piece for piece in users if piece.text]
        attached = [one.place[0] for one in users if one.part.kind == "media" and one.part.media]
        # Some agents send a tool's screenshot as a user message, right after the tool's result.
        if said or not any(piece.voice == "tool" for piece in reply):
            replaces = any(map(stands_alone, said)) if said else bool(attached)
            found = attached if replaces else [*found, *attached]
    return list(dict.fromkeys(found))
