"""The nine promises, each as a check of a recorded run. `support.runs` records one.

The checks read requests and views as plain JSON, and know only what the docs say about them.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, wraps
from itertools import pairwise
from typing import NamedTuple

from msgspec.json import encode

from backfold import CompressionError, ContextOverflowError, InvalidRequestError, Policy, Session, View
from backfold.transcript.counting import estimate
from support.models import binds_thinking
from support.signatures import THINKING, blocks_of
from support.validator import HISTORY_KEY, Rejected, messages_of, size, validate
from support.views import CLEARED, memory_of, open_calls, unmarked

FOREIGN = "XENOLITH"  # a word that only other conversations hold
FORGED = "FORGED"  # follows each tag that a tool or a client's injected text holds
TAGS = (
    *("previous_review_summary", "earlier_summary", "pinned_note", "name_index", "work_record", "user_said"),
    *("turn_user", "turn_result", "turn_client", "turn_unsure", "already_known"),
    *("working_state", "state_text", "agent_asked", "agent_said"),
)
MARKER = re.compile(r"MK[URT]\d{4}Z")
SHRINKING = {"compressed", "degraded", "cleared", "shortened"}
CHANGING = {*SHRINKING, "pinned", "restored"}

_PLACEHOLDER = re.compile(rf"{re.escape(CLEARED)} ref:\w+")
_REPEATED = "\n[A later call gave the same lines]"
_GAP = re.compile(r"\n\[(\d+) characters left out\]\n")
_SHORTENED = re.compile(
    r"\n\[Tool output was shortened to save context: (\d+) characters left out\] ref:\w+\n"
)
_MEDIA_NOTE = "[Media was removed to keep the request small enough to send]"
_EMPTIED = "[The summary above covers the result that stood here]"
_REPORT = "[The last report of this call that the summary above covers]\n"
_TAG = rf"(?i)<\s*(/?)\s*({'|'.join(TAGS)})\b[^<>]*>"
_MEMORY_SHAPE = re.compile(
    "previous_review_summary (earlier_summary /earlier_summary )*(pinned_note /pinned_note )*"
    "(name_index /name_index )?"
    "work_record ((agent_asked /agent_asked )?user_said /user_said |agent_said /agent_said )*/work_record "
    "(working_state (state_text /state_text )*/working_state )?/previous_review_summary"
)
_JOINT = 4  # tokens by which two texts may count differently once they are one string


class Call(NamedTuple):
    """One call of the summarizer."""

    transcript: str
    failure: str | None  # the reason that an event should give


@dataclass
class Turn:
    """One call of `prepare` or `compress`, and the background summary that it started."""

    format: str
    request: dict  # a copy from before the call
    after: dict  # and one from after it
    view: View | None = None
    error: Exception | None = None
    manual: bool = False
    unreadable: int | None = None  # the index of a message that was spoilt on purpose
    heard: list = field(default_factory=list)  # by `on_event`
    warned: list = field(default_factory=list)  # the events that were logged as warnings
    calls: list[Call] = field(default_factory=list)
    recalled: str = ""

    @cached_property
    def given(self):
        return _read_all(self.format, self.request)

    @cached_property
    def shown(self):
        return _read_all(self.format, self.view.request)

    @cached_property
    def memory(self):
        return memory_of(View(request=messages_of(self.view.request)[: self.frozen], tokens=0, events=[]))

    @cached_property
    def frozen(self):
        """How many messages come before the first model turn."""
        return next((i for i, message in enumerate(self.given) if message.by_model), len(self.given))

    @cached_property
    def sources(self):
        """For each message of the view after the frozen zone, its index in the request, or None."""
        sources, end = {}, len(self.given)
        for at in reversed(range(self.frozen, len(self.shown))):
            earlier = reversed(range(self.frozen, end))
            sources[at] = next((i for i in earlier if self.given[i].frame == self.shown[at].frame), None)
            end = end if sources[at] is None else sources[at]
        return sources

    @cached_property
    def kept(self):
        """The messages that are in the view, as they are there, by their index in the request."""
        return {index: self.shown[at] for at, index in self.sources.items() if index is not None}

    @cached_property
    def folded(self):
        return set(range(self.frozen, len(self.given))) - set(self.kept)

    @cached_property
    def edits(self):
        """The outputs that differ in the view: (index, original text, text in the view)."""
        return {
            (index, _text_in(theirs), _text_in(ours).removesuffix(_REPEATED))
            for index, message in self.kept.items()
            for theirs, ours in zip(self.given[index].outputs, message.outputs, strict=True)
            if theirs != ours and not _text_in(ours).startswith(_REPORT)
        }

    @cached_property
    def trimmed(self):
        """The view's messages that are a folded one, less its traces of calls that were open."""

        def bare(message):
            blocks = blocks_of(message.frame.get("content"))
            return [{k: v for k, v in block.items() if k != "status"} for block in blocks]

        def is_trimmed(ours, theirs):
            rest = [block for block in bare(theirs) if block in bare(ours) or "tool_use_id" not in block]
            late = any("status" in block for block in blocks_of(theirs.frame.get("content")))
            return late and bare(ours) == (rest or [{"type": "text", "text": _EMPTIED}])

        strange = (at for at, index in self.sources.items() if index is None)
        return {at for at in strange if any(is_trimmed(self.shown[at], self.given[i]) for i in self.folded)}

    @cached_property
    def stripped(self):
        return {i for i, message in self.kept.items() if message.thinking != self.given[i].thinking}

    def extends(self, earlier):
        return [m.whole for m in self.given[: len(earlier.given)]] == [m.whole for m in earlier.given]

    def follows(self, branch, beyond):
        end = len(beyond.given) + 1
        ours, theirs = ([m.whole for m in turn.given[:end]] for turn in (self, branch))
        return len(ours) == end and ours == theirs


@dataclass
class Run:
    """The turns of one session."""

    format: str
    budget: int
    policy: Policy
    counter: Callable[[str], int] | None = None
    digest: bool = False  # then nobody sees what the summarizer read
    typed: list[str] = field(default_factory=list)  # all that the user wrote
    turns: list[Turn] = field(default_factory=list)

    def __post_init__(self):
        self.count = lru_cache(None)(self.counter or estimate)
        self._meter = Session(window=10**9, format=self.format, counter=self.counter)

    def tokens(self, request):
        """By the product's counter, in a session that never changes anything."""
        return self._meter.prepare(request).tokens

    def sent(self):
        return [turn for turn in self.turns if turn.view]

    def successions(self):
        """Each view's turn, the last before it if the request has only grown, and the events since.

        Growing back into a branch that was left is a rewind too: that branch's folds apply again.
        """
        earlier, last, events, left = None, None, [], []
        for turn in self.turns:
            if turn.unreadable is None:
                if last and not turn.extends(last):
                    earlier, left = None, [*left, last]
                elif last and any(turn.follows(branch, beyond=last) for branch in left):
                    earlier = None
                last, events = turn, events + turn.heard
            if turn.view:
                yield turn, earlier, events
                earlier, events = turn, []


class Message(NamedTuple):
    """A message without cache markers, taken apart into what may change and what may not."""

    whole: dict
    frame: dict  # all but the outputs and the thinking
    outputs: list
    thinking: list
    texts: frozenset  # those that hold a marker
    by_model: bool


def _read_all(format, request):
    return [_read(format, encode(message)) for message in messages_of(request)]


@lru_cache(4096)
def _read(format, encoded):
    whole, frame = unmarked(json.loads(encoded)), json.loads(encoded)
    outputs, thinking = [], []
    blocks = frame.get("parts" if format == "gemini" else "content")
    if frame.get("role") == "tool":
        outputs.append(frame.pop("content"))
    elif "output" in frame:
        outputs.append(frame.pop("output"))
    elif isinstance(blocks, list):
        thinking = [block for block in blocks if block.get("type") in THINKING or "reasoningContent" in block]
        blocks[:] = [block for block in blocks if block not in thinking]
        for block in blocks:
            if block.get("type") == "tool_result":
                outputs.append(block.pop("content"))
            elif "toolResult" in block:
                outputs.append(block["toolResult"].pop("content"))
            elif result := block.get("functionResponse"):
                [(key, text)] = result["response"].items()
                result["response"] = key  # which tells an error from an output
                outputs.append([{"text": text}, *result.pop("parts", [])])
    by_model = frame.get("role") in ("assistant", "model") or ("role" not in frame and _model_item(frame))
    outputs = [unmarked(output) for output in outputs]
    return Message(whole, unmarked(frame), outputs, thinking, frozenset(_marked_texts(whole)), by_model)


def _model_item(item):
    return item.get("type") in ("reasoning", "function_call", "custom_tool_call")


def _text_in(output):
    return output if isinstance(output, str) else "\n".join(b["text"] for b in output if "text" in b)


class BrokenPromiseError(AssertionError):
    pass


PROMISES = {}


def promise(find_faults):
    """Makes a check that raises, from a generator of (turn, what is wrong)."""

    @wraps(find_faults)
    def check(run):
        for turn, fault in find_faults(run):
            number = next(i for i, other in enumerate(run.turns) if other is turn)
            raise BrokenPromiseError(f"{check.__name__}, turn {number}: {fault}")

    PROMISES[check.__name__] = check
    return check


def check_all(run):
    for check in PROMISES.values():
        check(run)


@promise
def valid(run):
    for turn in run.sent():
        try:
            validate(run.format, turn.view.request)
        except Rejected as error:
            yield turn, f"the provider rejects the view: {error.message}"


@promise
def fits(run):
    failed = False
    for turn in run.turns:
        failed = failed or _failures(turn)
        error = turn.error
        if turn.view:
            tokens = max(turn.view.tokens, size(run.format, turn.view.request, run.count))
            if tokens > run.budget:
                yield turn, f"{tokens} tokens are over the budget of {run.budget}"
        elif turn.unreadable is not None:
            continue
        elif not (isinstance(error, CompressionError) and error.event.reason):
            yield turn, f"{error!r} is not a typed error with a reason"
        elif not (failed or _unshrinkable(run, turn) > run.budget / 2):  # the rest is for the memory text
            yield turn, f"the summarizer works and there is room, yet: {error}"
        elif isinstance(error, ContextOverflowError):
            if not min(error.event.tokens_after, run.tokens(turn.request)) > error.event.budget == run.budget:
                yield turn, f"an overflow that is none: {error}"
        elif not run.policy.stop_on_failure:
            yield turn, f"a request that fits was refused: {error}"


def _failures(turn):
    """A sound answer fails too, if the fold that it makes saves nothing."""
    useless = [event for event in turn.heard if event.reason == "not_smaller"]
    return len(useless) + sum(bool(call.failure) for call in turn.calls)


def _unshrinkable(run, turn):
    """The tokens of the frozen zone, and of the newest round without its outputs."""
    frames = [m.frame for m in (*turn.given[: turn.frozen], *turn.given[_newest_round(turn) :])]
    return size(run.format, turn.request | {HISTORY_KEY[run.format]: frames}, run.count)


def _newest_round(turn):
    starts = [i for i, (a, b) in enumerate(pairwise(turn.given), 1) if b.by_model and not a.by_model]
    return starts[-1] if starts else len(turn.given)


@promise
def untouched(run):
    key = HISTORY_KEY[run.format]
    for turn in run.turns:
        if encode(turn.after) != encode(turn.request):
            yield turn, "the caller's request was mutated"
        if not turn.view:
            continue
        theirs, ours = turn.request[key], turn.view.request[key]
        if turn.view.request | {key: None} != turn.request | {key: None}:
            yield turn, "a field beside the history changed"
        frozen = theirs[: turn.frozen]
        host = max(i for i, message in enumerate(frozen) if message.get("role") == "user")
        hosts = _with_memory(run.format, frozen[host], turn.memory) if turn.memory else [frozen[host]]
        allowed = [encode([*frozen[:host], each, *frozen[host + 1 :]]) for each in hosts]
        if encode(_without_memory_marker(ours[: turn.frozen], host, turn.memory)) not in allowed:
            yield turn, "the frozen zone changed"
        edited = turn.stripped | {index for index, _, _ in turn.edits}
        edited |= {i for i, m in turn.kept.items() if any(_text_in(o).startswith(_REPORT) for o in m.outputs)}
        cut = max(turn.folded, default=0)
        for at, index in turn.sources.items():
            if at in turn.trimmed:
                continue
            if index is None:
                yield turn, f"message {at} of the view is not the caller's: {ours[at]!r:.300}"
            elif index < cut or ours[at] == theirs[index]:  # before the cut, markers move to the memory text
                continue
            elif index not in edited or _markers(ours[at]) != _markers(theirs[index]):
                yield turn, f"the cache marker or the spelling of message {index} changed"
        for index in turn.stripped:
            if turn.kept[index].thinking or not binds_thinking(
                turn.request.get("model") or turn.request.get("modelId")
            ):
                yield turn, f"the thinking of message {index} was edited"


def _with_memory(format, message, memory):
    """The ways in which a message may hold the memory text after its own content."""
    if format == "gemini":
        return [message | {"parts": [*message["parts"], {"text": memory}]}]
    if format == "converse":
        return [message | {"content": [*message["content"], {"text": memory}]}]
    kind, own = "input_text" if format == "responses" else "text", message["content"]
    if isinstance(own, list):
        return [message | {"content": [*own, {"type": kind, "text": memory}]}]
    blocks = [{"type": kind, "text": text} for text in (own, memory)]
    return [message | {"content": f"{own}\n\n{memory}"}, message | {"content": blocks}]


def _without_memory_marker(frozen, host, memory):
    content = frozen[host].get("content") if memory else None
    if not isinstance(content, list):
        return frozen
    bare = frozen[host] | {
        "content": [*content[:-1], *([] if "cachePoint" in content[-1] else [unmarked(content[-1])])]
    }
    return [*frozen[:host], bare, *frozen[host + 1 :]]


def _markers(message):
    return len(re.findall(b'"cache_control"|"cachePoint"', encode(message)))


def _has_room_for(run, turn, calls):
    """Open calls may take half of the room, framing included, if the fold still shrinks the view."""
    landed = [event for event in turn.heard if event.kind in ("compressed", "shortened")]
    if {event.kind for event in landed} != {"compressed"}:
        return False
    older = [message.whole for message in turn.shown[turn.frozen : _newest_round(turn) - len(turn.given)]]
    rounds = [m.whole for m in turn.given if any(call.encode() in encode(m.whole) for call in calls)]
    held, wanted = (size(run.format, messages, run.count) for messages in (older, rounds))
    shrinks = turn.view.tokens + wanted < landed[-1].tokens_before
    return shrinks and held < run.budget / 12 and held + wanted < run.budget / 4


@promise
def covered(run):
    read, checked = "", set()
    for turn in run.turns:
        # A call that failed covers nothing.
        read += "".join(f"{call.transcript}\n" for call in turn.calls if not call.failure).replace(
            "&lt;", "<"
        )
        if not turn.view:
            continue
        if turn.folded and not turn.memory:
            yield turn, f"messages {sorted(turn.folded)} are gone, and no memory text stands for them"
        if (shown := open_calls(turn.view.request)) - (running := open_calls(turn.request)):
            yield turn, f"calls {shown - running} have ended, and seem to be open"
        if (gone := sorted(running - shown)) and _has_room_for(run, turn, gone):
            yield turn, f"the open calls {gone} are gone, though there is room"
        if max(turn.folded, default=0) >= _newest_round(turn):
            yield turn, "the newest round is not whole"
        # With `never_wait` the record stands for rounds until their summary comes.
        for index in () if run.digest or run.policy.never_wait else turn.folded:
            for text in turn.given[index].texts - checked:
                checked.add(text)
                if unread := [line for line in text.splitlines() if not _holds(read, line)]:
                    yield turn, f"message {index} is gone, and no summarizer read {unread[0]!r}"
        for index, message in turn.kept.items():
            for theirs, ours in zip(turn.given[index].outputs, message.outputs, strict=True):
                later = (_text_in(one) for at, m in turn.kept.items() if at >= index for one in m.outputs)
                if _text_in(ours).endswith(_REPEATED) and not any(_text_in(theirs) in one for one in later):
                    yield turn, f"an output of message {index} is said to be repeated, and is not in view"
        for index, original, text in turn.edits:
            if not (_PLACEHOLDER.fullmatch(text) or _is_shortened(original, text)):
                yield (
                    turn,
                    f"an output of message {index} is not marked as cleared or shortened: {text!r:.200}",
                )


def _marked_texts(value):
    if isinstance(value, str):
        return [value] if MARKER.search(value) else []
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [text for item in inner for text in _marked_texts(item)]


def _holds(read, line):
    """A chunk may end inside a line."""
    return line in read or any(line[:at] in read and line[at:] in read for at in range(1, len(line)))


def _is_shortened(original, text):
    """Whether it is the original's head, some of its middle and its tail, with notes that count the rest."""
    noted = f"{original}\n{_MEDIA_NOTE}"  # an image in the output becomes a note, which may be enough
    head, *rest = _SHORTENED.split(text)
    if len(rest) != 2:
        return text == noted
    pieces = _GAP.split(rest[1])
    kept, gaps = [head, *pieces[::2]], [rest[0], *pieces[1::2]]
    spelled = "".join(f"{re.escape(one)}.{{{gap}}}" for one, gap in zip(kept, [*gaps, 0], strict=True))
    return all(kept) and any(re.fullmatch(spelled, whole, re.S) for whole in (original, noted))


@promise
def stable(run):
    for turn, earlier, events in run.successions():
        if earlier and not any(event.kind in CHANGING for event in events):
            expected = [*earlier.shown, *turn.given[len(earlier.given) :]]
            if [m.whole for m in turn.shown] != [m.whole for m in expected]:
                yield turn, "the view is not the one before plus the new messages"


@promise
def isolated(run):
    failures = 0
    for turn in run.turns:
        text = encode(turn.view.request).decode() if turn.view else ""
        places = {
            "view": text,
            "recall": turn.recalled,
            "summarizer": "".join(c.transcript for c in turn.calls),
        }
        for place, seen in places.items():
            if FOREIGN in seen:
                yield turn, f"another conversation's text reached the {place}"
        if strays := set(MARKER.findall(text)) - set(MARKER.findall(encode(turn.request).decode())):
            yield turn, f"{sorted(strays)} came from another branch"
        failures += _failures(turn)
        for event in turn.heard:
            cause, _, number = (event.reason or "").partition(":")
            if cause == "circuit_breaker" and not run.policy.max_failures <= int(number) <= failures:
                yield turn, f"the breaker counts {number} failures, and this conversation had {failures}"


@promise
def honest(run):
    memories, edits, told = {""}, set(), Counter()
    unseen = any(event.success for turn in run.turns if turn.error for event in turn.heard)
    for turn, earlier, events in run.successions():
        told.update(event.kind for event in events)
        if earlier:
            faults = [*_untold_changes(turn, earlier, events), *_false_start(run, turn, earlier, events)]
            yield from ((turn, fault) for fault in faults)
        # A rewind may bring back, with no event, only what has been seen or what a turn with an error told.
        elif turn.edits - edits and not (unseen or {event.kind for event in events} & SHRINKING):
            yield turn, "outputs were edited with no event"
        memories.add(turn.memory)
        edits |= turn.edits
        if len(memories) - 1 > told["compressed"] + told["pinned"] + told["shortened"] + told["restored"]:
            yield turn, "there have been more memory texts than events"
        yield from ((turn, fault) for fault in _false_counts(run, turn))


def _untold_changes(turn, earlier, events):
    kinds = {event.kind for event in events}
    rewritten = turn.memory != earlier.memory
    if any(event.reason == "open_call" for event in events):
        if "compressed" not in kinds and not turn.folded < earlier.folded and turn.trimmed == earlier.trimmed:
            yield "a call is said to be back, and none is"
        return
    if "shortened" in kinds and open_calls(earlier.view.request) and rewritten:  # they gave way
        return
    if turn.folded != earlier.folded and "compressed" not in kinds:
        yield "there is a new fold, and no event"
    # A fold over rounds that are all carried shows only in their cleared outputs.
    if (
        "compressed" in kinds
        and (turn.folded, turn.edits) == (earlier.folded, earlier.edits)
        and not rewritten
    ):
        yield "`compressed` was told, and there is no new fold"
    if rewritten and not kinds & {"compressed", "pinned", "shortened"}:  # shortening may drop the index
        yield "the memory text changed with no event"
    if turn.stripped - earlier.stripped and not kinds & CHANGING:
        yield "thinking was removed with no event"
    # A carried message that has lost some of its results is not recognised, and nor are the edits in it.
    shown = encode(earlier.view.request) if earlier.trimmed else b""
    new = [text for _, _, text in turn.edits - earlier.edits if encode(text) not in shown]
    cleared = sum(bool(_PLACEHOLDER.fullmatch(text)) for text in new)
    if len(new) > cleared and "shortened" not in kinds:
        yield "an output was shortened with no event"
    if "shortened" in kinds and len(new) == cleared and not rewritten:
        yield "`shortened` was told, and nothing was"
    if "compressed" in kinds:  # a fold hides cleared outputs, and clears repeated reads and its lead's
        return
    if cleared != (claimed := sum(event.cleared_count for event in events)):
        yield f"{cleared} outputs were cleared, and the events say {claimed}"
    if {edit[:2] for edit in earlier.edits} - {edit[:2] for edit in turn.edits}:
        yield "an output came back with no event"


def _false_start(run, turn, earlier, events):
    """`tokens_before` is the size of what would have been sent, had nothing happened."""
    changes = [event for event in events if event.kind in CHANGING]
    if not changes or events != turn.heard:
        return
    key = HISTORY_KEY[run.format]
    history = [*earlier.view.request[key], *turn.request[key][len(earlier.given) :]]
    before = run.tokens(turn.request | {key: history})
    if all(abs(event.tokens_before - before) > _JOINT for event in changes):
        yield f"the view had {before} tokens before, and no event starts there: {changes}"
    if all(event.success for event in changes) and turn.view.tokens >= before + _JOINT:
        yield f"success, but the view went from {before} to {turn.view.tokens} tokens"


def _false_counts(run, turn):
    view, estimated = turn.view, run.counter is None
    if abs(view.tokens - (counted := run.tokens(view.request))) > _JOINT * bool(turn.memory):
        yield f"the view has {counted} tokens, and says {view.tokens}"
    if view.events and view.events[-1].tokens_after != view.tokens:
        yield f"the last event does not end at the view's {view.tokens} tokens: {view.events[-1]}"
    if view.estimated != estimated:
        yield "the view's count is marked wrongly"
    for event in view.events:
        if event.success != (event.kind in SHRINKING) or (
            event.success and event.tokens_after >= event.tokens_before
        ):
            yield f"the kind, the sizes and `success` disagree: {event}"
        has_figures = event.kind != "pinned" and event.reason != "late"
        marked = "about " in event.message("en") if has_figures else estimated
        if not event.estimated == marked == estimated:
            yield f"an event's count is marked wrongly: {event}"


@promise
def data_stays_data(run):
    for turn in run.turns:
        memory = turn.memory if turn.view else ""
        tags = " ".join(slash + name for slash, name in re.findall(_TAG, memory))
        if memory and not _MEMORY_SHAPE.fullmatch(tags):
            yield turn, f"the memory text's tags are out of order: {tags}"
        for text in (memory, *(call.transcript for call in turn.calls)):
            if forged := re.search(_TAG + FORGED, text):
                yield turn, f"{forged[0]!r} was not escaped"
            for _, said in re.findall(r"(?s)<(user_said|turn_user)\b[^>]*>(.*?)</\1>", text):
                if not any(said.strip() in typed for typed in run.typed):
                    yield turn, f"the user never wrote {said!r:.200}"


@promise
def never_silent(run):
    owed, last = None, None  # a failure in the background, which the next turn must tell
    for turn in run.turns:
        if turn.unreadable is not None:
            place = f"{HISTORY_KEY[run.format]}[{turn.unreadable}]"
            if not (isinstance(turn.error, InvalidRequestError) and place in str(turn.error)):
                yield turn, f"{place} cannot be read, and the answer was {turn.error!r}"
            continue
        outcome = turn.view.events if turn.view else [getattr(turn.error, "event", None)]
        if outcome != (turn.heard if turn.view else turn.heard[-1:]):
            yield turn, f"`on_event` heard {turn.heard}, and the caller got {outcome}"
        if any(event.kind == "failed" and event not in turn.warned for event in turn.heard):
            yield turn, "a failure was not logged as a warning"
        if turn.manual and all(event.kind == "started" for event in turn.heard):
            yield turn, "`compress` gave no outcome"

        told = [event.reason for event in turn.heard if event.kind in ("failed", "degraded")]
        due = [owed] if owed and turn.extends(last) else []
        jobs = sum(event.kind == "started" for event in turn.heard)  # a job with a merge makes two calls
        due += [call.failure for call in turn.calls if call.failure][: jobs or None]
        owed = due.pop() if len(due) > len(told) and _left_running(turn) else None
        if untold := Counter(due) - Counter(told):
            yield turn, f"the summary failed with {list(untold)}, and no event says so"
        if turn.view and not turn.heard and _must_speak(run, turn):
            yield turn, f"{turn.view.tokens} of {run.budget} tokens are in use, and no event says why"
        last = turn


def _left_running(turn):
    """Whether the turn's last call of the summarizer was one that nobody waited for."""
    kinds = [event.kind for event in turn.heard]
    return any(call.failure for call in turn.calls[-1:]) and "started" in kinds and not turn.manual


def _must_speak(run, turn):
    """Whether the view is over the hard threshold, with older rounds in it that are worth a fold.

    `Session` has no event for a view that its newest round alone makes full, so that case is left out.
    So are the messages of open calls, which a fold would carry.
    """
    if turn.view.tokens <= run.policy.hard * run.budget:
        return False
    older = [message.whole for index, message in turn.kept.items() if index < _newest_round(turn)]
    running = open_calls([message.whole for message in turn.given[: _newest_round(turn)]])
    older = [message for message in older if not any(id in json.dumps(message) for id in running)]
    return size(run.format, older, run.count) > run.budget / 4
