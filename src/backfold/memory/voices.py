"""Whose each piece of text is: the user's, the client's, a tool's or the model's. Only this file decides.

A marker alone proves nothing, since a page or a file can hold it. Words count as the user's because of where
they stand: in a text of their own in the user's role, or in the result of a call that no outside text can
reach. Words with the right marker in any other place are `unsure`, and are carried without a speaker. In the
same way, a client's block in a place that outside text can reach is only `appended`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backfold.clients import effects, kinds, markers, outputs, replies
from backfold.clients.calls import Call, written_calls
from backfold.clients.effects import Touched
from backfold.clients.markers import pattern
from backfold.clients.outputs import Wrapped
from backfold.clients.scripts import calls_in
from backfold.providers.message import Part
from backfold.text import block_in
from backfold.transcript.notes import CLEARED
from backfold.transcript.transcript import Entry

Voice = Literal["user", "unsure", "client", "appended", "tool", "model", "call", "reasoning", "system"]
# A request replaces the one before it, an addition joins it, and an answer only settles a question.
Purpose = Literal["request", "addition", "answer"]

_SHORT = 400  # characters; a longer text that may be an observation is taken for one
_UNKNOWN = Call("", "")
# The results of calls with these words in their names are the client's own, and quote no page or file.
_CLOSED = ("write", "edit", "replace", "patch", "create", "delete", "todo", "todos", "plan")
# These words show that a result may quote one after all.
_OUTSIDE = (
    "read", "get", "fetch", "search", "list", "view", "query", "browse", "stdin", "completion", "agent",
)  # fmt: skip
_NEAR = 8  # messages on each side, which show how this agent sends its outputs
_HABIT = 3  # so many of those must be alike
_TYPED = 2000  # characters; more is seldom typed in place of an output
_SHELLS = ("bash", "shell", "exec", "execute", "command", "terminal")


class Piece(Struct, gc=False):
    """A stretch of text with one speaker. One part of a message may hold several."""

    voice: Voice
    text: str
    entry: Entry
    place: tuple[int, int]  # the message's index, and the part's position in it
    call: Call = _UNKNOWN  # the call that it is, or that it answers
    span: tuple[int, int] = (0, 0)  # of a tool's output in its part: what clearing may replace
    purpose: Purpose = "request"
    about: str = ""  # what the user's words answer
    caller: Piece | None = None  # of an output: the model's piece that holds the call

    @property
    def part(self) -> Part:
        return self.entry.message.parts[self.place[1]]

    @property
    def ref(self) -> str:
        return self.entry.ref(self.place[1])

    @property
    def failed(self) -> bool:
        """Whether a tool's output says that its call failed or was refused."""
        if self.call.script and any(step.failed for step in self.steps if not step.call.script):
            return True
        return self.refused or outputs.failed(self.call, self.text, flagged=self.part.failed)

    @property
    def refused(self) -> bool:
        return replies.refusal(self.text[: replies.BRIEF + 1]) is not None

    @property
    def refused_by_client(self) -> bool:
        """Whether the refusal is in a client's own words, where no page or file can have written them."""
        is_known = replies.refusal(self.text[: replies.BRIEF + 1], known_only=True) is not None
        return is_known and (self.part.failed or _is_closed(self.call))

    @property
    def steps(self) -> Sequence[Piece]:
        """This piece once for each call that its script makes, or else just this piece."""
        if not self.call.script:
            return (self,)
        calls = calls_in(self.call)
        calls = outputs.made(calls, self.text) if self.voice == "tool" else calls
        shared = self.voice != "tool" or self.refused
        texts = [self.text] * len(calls) if shared else outputs.of_steps(calls, self.text)
        return [replace(self, call=call, text=text) for call, text in zip(calls, texts, strict=True)]

    @property
    def touched(self) -> Touched:
        """The files that the call of this output has changed and read."""
        if self.call.script:
            return effects.joined(step.touched for step in self.steps if not step.call.script)
        call, files = self.call, effects.touched_by(self.call)
        if (files.changed or files.read) and self.failed:
            return Touched() if self.refused else effects.touched_despite_failure(call)
        is_edit = files.changed and not call.command
        if is_edit and (call.fields.get("dryrun") is True or outputs.changed_nothing(self.text)):
            return Touched()
        return files


class Voices(Struct, frozen=True):
    """Reads a conversation's messages as pieces."""

    entries: Sequence[Entry]
    is_observation: Callable[[str], object] | None = None
    has_calls: bool = False  # the conversation uses the API's tool calling

    def read(self, start: int, end: int, restore: Callable[[Part, str], Part] | None = None) -> list[Piece]:
        """`start` is where a round starts. `restore` gives the original of a part of a stored view."""
        reader = _VoiceReader(self, restore)
        for index in range(start, min(end, len(self.entries))):
            reader.message(index)
        return reader.pieces


class _VoiceReader:
    """Goes through messages in order, and remembers what the model's latest turn has asked for."""

    def __init__(self, voices: Voices, restore: Callable[[Part, str], Part] | None) -> None:
        self.pieces: list[Piece] = []
        self._voices, self._restore = voices, restore
        self._open: dict[str, list[Piece]] = {}  # by id; some formats give calls of one tool the same id
        self._said = ""  # by the model, in its latest turn
        self._written: list[Call] | None = None  # the calls in that text which are not yet answered
        self._in_turn = False  # the latest message belongs to the model's turn
        self._called = False  # that turn has a call that the API carries
        self._answered = False  # an output has followed that turn
        self._skill: Call | None = None  # the call whose skill's instructions are the next text
        self._turn: Piece | None = None  # the model's latest text
        self._observed: Call | None = None  # the call that this message's observation answers
        self._goes_on = False  # that observation goes on in the next text
        self._in_files = False  # the rest of this message may be files that the client has attached
        self._place = 0, 0

    def message(self, index: int) -> None:
        message = self._voices.entries[index].message
        if message.role == "model" and not self._in_turn:
            self._said, self._written, self._skill = "", None, None
            self._called = self._answered = False
        self._in_turn = message.role == "model" or (self._in_turn and message.expired)
        self._observed, self._goes_on, first = None, False, len(self.pieces)
        self._in_files = False
        for position, part in enumerate(message.parts):
            self._place = index, position
            self._part(self._restore(part, message.role) if self._restore else part, message.role)
        for piece in self.pieces[first:]:  # A picture that came with an observation is the tool's.
            if self._observed and piece.voice == "user" and piece.part.kind == "media":
                piece.voice, piece.call = "tool", self._observed

    def _part(self, part: Part, role: str) -> None:
        if part.kind == "call":
            self._called = True
            piece = self._add("call", part.text, self._voices.entries[self._place[0]].call(self._place[1]))
            self._open.setdefault(part.id, []).append(piece)
        elif part.kind == "result":
            caller = waiting.pop(0) if (waiting := self._open.get(part.id)) else None
            self._output(part.text, caller.call if caller else Call(part.name, ""), caller=caller)
        elif part.kind == "reasoning":
            self._add("reasoning", part.text)
        elif role == "model":
            self._model(part)
        elif role == "system":
            self._add("system", part.text)
            if words := replies.mid_turn(part.text):
                self._add("user", words, purpose="addition")
        elif part.kind == "text":
            self._text(part.text[: len(part.text) - len(block_in(part.text))])
        elif part.kind == "media":  # an attachment is the user's, but its text is not the user's words
            self._add("user", "")
            if part.text:
                self._add("client", part.text)
        else:
            self._add("client", part.text)

    def _model(self, part: Part) -> None:
        """An observation inside the model's own turn may be made up, so it is never the user's words."""
        found = None
        if part.kind == "text":
            self._said += f"\n{part.text}"
            found = None if self._voices.has_calls else outputs.after_action(part.text)
        calls = written_calls(part.text[: found.start]) if found else []
        if not (found and calls):
            self._turn = self._add("model", part.text)
            return
        self._turn = self._add("model", part.text[: found.start])
        output = self._add("tool", part.text[found.body[0] :], calls[0])
        output.span, output.caller = found.body, self._turn
        if replies.whom_it_asks(calls[0]) and len(output.text) <= _TYPED:
            self._add("unsure", output.text, calls[0])

    def _text(self, text: str) -> None:
        if self._skill and not text.lstrip().startswith(("<system", "[Request")):
            self._add("client", text, self._skill)
            self._skill = None
        elif self._goes_on and self._observed:
            self._goes_on = False
            self._output(text, self._observed)
        elif self._refuses(text):
            self._output(text, self._calls().pop(0))
        elif found := self._observation(text):
            calls = self._calls()
            named = next((at for at, call in enumerate(calls) if found.tool in ("", call.name)), None)
            call = Call(found.tool, "") if named is None else calls.pop(named)
            if not found.sure and self._may_be_typed(text):
                self._add("unsure", text, call)
                return
            self._observed, self._goes_on = call, found.goes_on
            self._typed(text[: found.start], maybe_output=True)
            if found.body[0] < found.body[1] or not found.goes_on:
                self._output(text[slice(*found.body)], call, start=found.body[0])
            self._typed(text[found.end :], maybe_output=True)
            # A wrapper may hold the outputs of several calls. With none, each call gets its own text.
            self._answered = found.sure
        else:
            self._typed(text, maybe_output=self._awaits_output())

    def _observation(self, text: str) -> Wrapped | None:
        """The tool's output in a text in the user's role. There is none before the model's first turn."""
        voices, whole = self._voices, (0, len(text))
        if not (self._said or self._called):
            return None
        # Where the API carries the calls, a block of code is only shown.
        calls = [call for call in self._calls() if call.sure or not voices.has_calls]
        after_call = bool(calls or self._observed)
        found = outputs.wrapped(text, after_call=after_call)
        if found and found.sure:
            return found
        if voices.is_observation and voices.is_observation(text):
            return Wrapped(0, whole, len(text))
        if voices.has_calls:
            return None
        if self._waits_for_user():
            return found
        expected = any(call.sure for call in calls)
        if outputs.framed(text, after_call=after_call) and self._around(_is_framed) >= _HABIT:
            return Wrapped(0, found.body if found else whole, len(text), sure=expected)
        if not found and expected and self._is_due(text):
            return Wrapped(0, whole, len(text), sure=False)
        return found

    def _refuses(self, text: str) -> bool:
        """Whether a client refuses a call that the model wrote as text."""
        if not self._said or replies.refusal(text, known_only=True) is None:
            return False
        words, blocks = markers.split(text)
        return bool(self._calls()) and not (words and blocks and text.lstrip().startswith(blocks[0]))

    def _waits_for_user(self) -> bool:
        calls = self._calls()
        return bool(calls) and all(
            replies.whom_it_asks(one) == "user" or replies.ends_the_task(one) for one in calls
        )

    def _awaits_output(self) -> bool:
        if self._answered or self._voices.has_calls or not self._said:
            return False
        return any(call.sure for call in self._calls()) and not self._waits_for_user()

    def _wraps(self) -> bool:
        """Whether this agent wraps its outputs. If it does not, a wrapper in a text is a page's own."""
        return self._around(_is_wrapped) > self._around(_is_bare)

    def _is_due(self, text: str) -> bool:
        """Whether a text with no wrapper stands where a call's output must."""
        if self._answered:
            return False
        words = markers.split(text)[0]
        marked = words != text or replies.mid_turn(text)
        # Where outputs come bare, a client's markers may be a page's.
        return not marked or (bool(words or replies.mid_turn(text)) and not self._wraps())

    def _may_be_typed(self, text: str) -> bool:
        """Whether the user may have typed a text that stands where an output is due.

        An agent that wraps its other outputs would have wrapped this one. That is only a hint, since a
        fetched page can imitate the wrapper.
        """
        if not _SHORT < len(text) <= _TYPED:
            return len(text) <= _SHORT
        own = self._voices.is_observation
        wraps = self._around(lambda other: _is_wrapped(other) or _is_framed(other) or (own and own(other)))
        return wraps >= _HABIT and not outputs.framed(text)

    def _around(self, test: Callable[[str], object]) -> int:
        """How many of the messages in the user's role near this one pass a test."""
        index, entries = self._place[0], self._voices.entries
        near = (*entries[max(index - _NEAR, 0) : index], *entries[index + 1 : index + _NEAR + 1])
        firsts = (part for one in near if one.message.role == "user" for part in one.message.parts[:1])
        return sum(1 for part in firsts if part.kind == "text" and test(part.text))

    def _calls(self) -> list[Call]:
        if self._written is None:
            self._written = [] if self._called else written_calls(self._said)
        return self._written

    def _output(self, output: str, call: Call, *, start: int = 0, caller: Piece | None = None) -> None:
        """Adds a tool's output, which is at `start` in its part, and then any words of the user in it."""
        self._answered = True
        if call.name_has("skill") and markers.announces_skill(output):
            self._skill = call
        end, blocks = markers.appended(output)
        notes = [(output.rfind(block), words) for block in blocks if (words := replies.mid_turn(block))]
        if self._observed and (note := replies.closing_note(output[:end])):
            notes, end = [note, *notes], note[0]
        piece = self._add("tool", output[:end].rstrip() if end < len(output) else output, call)
        piece.caller = caller or self._turn
        piece.span = start, start + (notes[0][0] if notes else len(output))
        self._words_in(piece)
        if self.pieces[-1] is not piece:  # The user's words are never cleared.
            piece.span = 0, 0
        # Even an edit may go on to show its file, so only a bare receipt may stand before the user's words.
        follows_receipt = bool(notes) and _is_receipt(output[:end], call)
        follows_receipt = follows_receipt and all(map(replies.mid_turn, blocks[: len(notes)]))
        for _, words in notes:
            self._note(words, call, believed=follows_receipt or _is_for_user(call))
        # The tool may have written these too, so they are not taken for the client's.
        for block in blocks:
            self._add("appended", block, call)

    def _words_in(self, output: Piece) -> None:
        """Adds the user's words where they make up a whole output, each with what it answers."""
        call, text = output.call, output.text
        asked = replies.whom_it_asks(call)
        if (reason := replies.refusal(text, known_only=bool(asked))) is not None:
            # A shell's failed output starts with its exit code, so with the flag set, the client wrote this.
            believed = _is_closed(call) or (output.part.failed and call.name_has(*_SHELLS))
            believed = believed and not _echoes(call, text)
            what = " ".join(f"{call.name} {call.path or call.command}".split())[:200]
            if reason:
                about = f"[a call that the user refused] {what}"
                self._add("user" if believed else "unsure", reason, call, purpose="answer", about=about)
        elif note := replies.mid_turn(text) or (replies.ends_the_task(call) and replies.tagged(text)):
            self._note(note, call, believed=not _echoes(call, text))
        elif asked and not (output.part.failed or outputs.is_error(text)):
            for question, answer in replies.answers(call, text):
                # Some tools only show their question, and the answer is the user's next message.
                echoed = len(question) > 15 and question in answer
                if not echoed and (asked == "user" or len(answer) <= _SHORT):
                    self._add(asked, answer, call, purpose="answer", about=question)

    def _note(self, words: str, call: Call, *, believed: bool) -> None:
        """Adds words that the user seems to have typed while the call ran."""
        purpose: Purpose = "request" if replies.ends_the_task(call) else "addition"
        self._add("user" if believed and _is_closed(call) else "unsure", words, call, purpose=purpose)

    def _typed(self, text: str, *, maybe_output: bool) -> None:
        """`maybe_output` is for a text that is a tool's if the agent sends its outputs bare."""
        if not text or text.isspace():
            return
        found, self._in_files = markers.with_files(markers.stretches(text), begun=self._in_files)
        if maybe_output and not (self._voices.has_calls or self._wraps()):
            found = [one._replace(doubtful=True) for one in found]
        for one in found:
            said = replies.mid_turn(one.text) if one.is_block else ""
            if said:
                self._add("unsure" if one.doubtful else "user", said, purpose="addition")
            elif one.is_block:
                self._add("appended" if one.doubtful else "client", one.text)
        doubtful = [one for one in found if one.doubtful]
        typed = markers.slash_command([one.text for one in doubtful if one.is_block])[1]
        for unsure in filter(None, (markers.words_of(doubtful).strip(), typed)):
            self._add("unsure", unsure)
        sure = [one for one in found if not one.doubtful]
        self._spoken(text, markers.words_of(sure), [one.text for one in sure if one.is_block])

    def _spoken(self, text: str, words: str, blocks: list[str]) -> None:
        """Adds the words of a text that only the user can have written."""
        note = replies.mid_turn(words)
        command, typed = markers.slash_command(blocks)
        following = next(self._texts_from_here(), "") if command else ""
        asks = typed or markers.skill_in(following)
        if asks and not pattern(kinds.COMMAND_OUTPUT).search((text[-2000:] + following)[:2000]):
            self._add("user", f"{command} {typed}".strip())
        if note or (words and self._observed):
            self._add("user", note or words.strip(), purpose="addition")
        elif words:
            self._add("user", words, about=self._said.strip())

    def _texts_from_here(self) -> Iterator[str]:
        index, position = self._place
        for entry in self._voices.entries[index : index + 2]:
            if entry.message.role == "user":
                yield from (part.text for part in entry.message.parts[position + 1 :])
            position = -1

    def _add(
        self, voice: Voice, text: str, call: Call = _UNKNOWN, *, purpose: Purpose = "request", about: str = ""
    ) -> Piece:
        entry = self._voices.entries[self._place[0]]
        self.pieces.append(Piece(voice, text, entry, self._place, call, purpose=purpose, about=about))
        return self.pieces[-1]


def _is_framed(text: str) -> bool:
    return text.startswith(CLEARED) or outputs.framed(text)


def _is_wrapped(text: str) -> bool:
    return not text.startswith(CLEARED) and outputs.wrapped(text, after_call=True) is not None


def _is_bare(text: str) -> bool:
    return len(text) > _SHORT and not (text.startswith(CLEARED) or _is_wrapped(text))


def _is_receipt(output: str, call: Call) -> bool:
    return bool(pattern(kinds.RECEIPT).match(output[:1000])) if output.strip() else bool(call.command)


def _echoes(call: Call, output: str) -> bool:
    """Whether an output starts with text from its own call, as when a tool shows the file that it wrote."""
    start = output.strip()[:100]
    return any(isinstance(value, str) and start in value for value in call.fields.values())


def _is_for_user(call: Call) -> bool:
    return replies.ends_the_task(call) or replies.whom_it_asks(call) == "user"


def _is_closed(call: Call) -> bool:
    """Whether no page, file or model can have written the start of the call's result."""
    if _is_for_user(call):
        return True
    if call.get("command", "mode", "action", "operation").lower() in _OUTSIDE or call.get("url"):
        return False
    if call.command:
        return effects.quotes_nothing(call.command)
    return call.name_has(*_CLOSED) and not call.name_has(*_OUTSIDE)


def without_injected(part: Part, role: str) -> str:
    """A part's text, less what a client added. It needs no context, so observations stay in it."""
    if role == "system":
        return ""
    if part.kind == "result":
        return part.text[: markers.appended(part.text)[0]]
    if part.kind != "text" or role != "user":
        return part.text
    words, blocks = markers.split(part.text[: len(part.text) - len(block_in(part.text))])
    files = filter(pattern(kinds.QUOTED_FILE).match, blocks)  # these stay, as they would in a tool's output
    return "\n".join([words, markers.slash_command(blocks)[1], *map(replies.mid_turn, blocks), *files])
