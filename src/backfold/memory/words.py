"""The user's own words, and which of them the memory text keeps.

`said_in` collects them from a conversation's pieces, and `choose` fits them into their share.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from backfold.memory.excerpts import words_in
from backfold.memory.text import Said, said_lines
from backfold.memory.voices import Piece
from backfold.text import Count, head_and_tail, regex

# A rule may hold for the rest of the conversation. So may its withdrawal, which often has no other sign.
_RULE = regex(
    r"(?i)\b(?:never|always|must|do not|don[’']?t|should ?n[o’']t|avoid|only|make sure|remember|forbid\w*"
    r"|not allowed|from now on|under no|rule|stop|no (?:longer|more)|any ?more|ask (?:me|first)"
    r"|take (?:\w+ )?back|scratch that|forget|ignore|revoke\w*|withdraw\w*|changed? my mind"
    r"|second thoughts?|hold off|instead|from here)\b"
    r"|不要|不能|不得|不许|不准|禁止|必须|务必|一定要|始终|永远|记住|只能|切勿|别|不再|停止|收回|撤销|取消"
)
_PERMISSION = regex(
    r"(?i)\b(?:(?<!can )(?<!could )you (?:\w+ )?(?:can|may)\b(?![’']t| not| never| only)|feel free"
    r"|(?<!not )(?:allowed|permitted)|(?:fine|ok|okay|free) to|no need to ask"
    r"|(?:without|(?:don[’']?t|not) (?:need to|have to)) ask\w*)\b"
    r"|(?<!不)(?:可以|允许)|不用问|无需"
)
# A rule that calls for one of these acts is a permission too, as "always push to main" is.
_OUTWARD = (
    r"(?i)\b(?:push|deploy|merg|releas|publish|ship|commit|delet|remov|drop|overwrit|send|e?mail|post|pay"
    r"|refund|charg|buy|install|migrat|restart|yourself|automatic)|推送|部署|合并|发布|提交|删除|发送|直接"
)
_NEGATION = (
    r"(?i)\b(?:never|not|no|stop|avoid|hold off|only|before|first)\b|n[’']?t\b|不|别|禁止|切勿|停止|先"
)
_NO_CHECKING = (
    r"(?i)\b(?:never|not|stop|don[’']?t) (?:ever |bother )?(?:ask|wait|check with|confirm)"
    r"|(?:不要|别)再?(?:问|等)"
)
_CLAUSE_END = r"[.;!?,](?:\s|$)|[\n。；！，]| but "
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
_QUESTION = 120  # tokens that are kept of a question that a tool put to the user
_STEM = 5  # letters, by which two forms of a word are taken for one
_COMMON = 8  # A word in more messages than this does not tie two of them together.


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
            if purpose == "request" and (latest is None or turn is not last_turn):
                latest, last_turn = len(said), turn
            about = piece.about if purpose == "answer" else ""
            author = re.sub(r"[^\w .@-]", "_", piece.entry.message.author[:80])
            new = Said(piece.text, piece.text, piece.ref, purpose=purpose, about=about, author=author)
            said.append(replace(new, latest=purpose != "answer", at=piece.place[0]))
    return [replace(one, latest=False) if at < (latest or 0) else one for at, one in enumerate(said)]


def _goes_on(text: str) -> bool:
    return len(text) < 60 and bool(re.fullmatch(_GO_ON, text))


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
    choice.add_messages()
    choice.lengthen()
    # A fold is stored, and the transcript gives the whole text again.
    return tuple(replace(said, text=said.shown) for _, said in sorted(choice.shown.items()))


class _WordChoice:
    """The messages that are shown so far, by their index, and the room that is left."""

    def __init__(self, words: Sequence[Said], share: int, count: Count) -> None:
        self._words, self._share, self._count = words, share, count
        self._is_rule = [
            said.purpose != "request" or bool(_RULE.search(said.text[:20_000])) for said in words
        ]
        last = max(range(len(words)), key=lambda index: (words[index].purpose == "request", index))
        self.shown = {last: self._shortest(last, share // 2)}
        self._room = share - self._cost(self.shown[last])

    def add_messages(self) -> None:
        """Adds messages from the newest back, so that none outlives a later one that may revoke it.

        Old rules may outlast other messages, if each brings along the later ones on its subject. A permission
        may not, since any words at all could have withdrawn it.
        """
        words = self._words
        newest = {(said.text, said.about, said.author): index for index, said in enumerate(words)}
        older = sorted((at for at in newest.values() if not _says_nothing(words[at])), reverse=True)
        idle = sorted(set(range(len(words))).difference(older), reverse=True)
        if self._add(older):
            self._add_while_they_fit([index] for index in idle)
            return
        self._add_while_they_fit([index] for index in older if words[index].latest)
        stems = {index: {word[:_STEM] for word in words_in(words[index].text[:2000])} for index in older}
        times = Counter(stem for some in stems.values() for stem in some)

        def with_its_subject(rule: int) -> list[int]:
            subject = {stem for stem in stems[rule] if times[stem] <= _COMMON}
            return [rule, *(at for at in older if at > rule and not subject.isdisjoint(stems[at]))]

        rules = (at for at in older if self._is_rule[at] and not _grants(words[at].text))
        self._add_while_they_fit(map(with_its_subject, rules))
        self._add_while_they_fit([index] for index in older)

    def _add_while_they_fit(self, groups: Iterable[Sequence[int]]) -> None:
        all(map(self._add, groups))

    def _add(self, indexes: Sequence[int]) -> bool:
        """Adds all of these messages in their shortest forms, or none."""
        added, room = {}, self._room
        for index in (index for index in indexes if index not in self.shown):
            added[index] = self._shortest(index, _LEAST)
            if (room := room - self._cost(added[index])) < 0:
                return False
        self.shown, self._room = self.shown | added, room
        return True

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

    def _shortest(self, index: int, tokens: int) -> Said:
        said = self._words[index]
        about = head_and_tail(said.about, _QUESTION, self._count, lambda _: "[…]")
        shown = said.text if len(said.text) <= _SHORT else _cut(said, tokens, self._count)
        return replace(said, shown=shown, about=about)

    def _cost(self, said: Said) -> int:
        return self._count(said_lines(said)) + 1


def _grants(text: str) -> bool:
    """Whether any clause lets the agent do more. A prohibition does not, unless it forbids asking."""
    return any(map(_is_grant, re.split(_CLAUSE_END, text[:20_000])))


def _is_grant(clause: str) -> bool:
    if re.search(_NEGATION, clause):
        return bool(re.search(_NO_CHECKING, clause) or _PERMISSION.search(clause.replace("without ask", "")))
    return bool(_PERMISSION.search(clause) or re.search(_OUTWARD, clause))


def _says_nothing(said: Said) -> bool:
    """Whether a message is only a pleasantry, or only tells the agent to go on."""
    if len(said.text) >= 60 or said.about:
        return False
    return bool(re.fullmatch(_PLEASANTRY, said.text)) or _goes_on(said.text)


def _cut(said: Said, tokens: int, count: Count) -> str:
    ref = f" ref:{said.ref}" if said.ref else ""
    return head_and_tail(said.text, tokens, count, lambda n: f"[{n + said.missing} characters left out]{ref}")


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
