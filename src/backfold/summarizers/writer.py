"""One summary job: the zone's summary, as a follow-up or in chunks, and beside it any merge of older ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from backfold.core.feedback import LEAST_SUSPECT
from backfold.core.folding import Failure, FollowUp, Plan, Spent, Written
from backfold.core.policy import Policy
from backfold.errors import RedactionError
from backfold.memory.text import Memory, said_lines, summary_lines
from backfold.memory.voices import Piece
from backfold.memory.words import said_in
from backfold.providers.rejections import rejection, rejection_of_view
from backfold.providers.replies import Usage
from backfold.summarizers import prompts
from backfold.summarizers.answers import accepted, goes_on_working
from backfold.summarizers.prompts import Block
from backfold.summarizers.request import (
    ChunkRequest,
    FollowUpRequest,
    ProviderDownError,
    Summarizer,
    Summary,
    SummaryError,
    SummaryRequest,
)
from backfold.text import Count, head, one_line, quote
from backfold.transcript.redaction import Redact, cleaned

Ask = Callable[[SummaryRequest], object]
# Starts some work beside the caller's, and returns the function that waits for its result.
Beside = Callable[[Callable[[], str]], Callable[[], str]]
_FILL = 0.9  # of a window; its model counts differently from us
_OUTPUT = 2  # times `max_tokens`, the least room for an answer
_LEAST_CHUNK = 100
_LEAST_SHARE = 200  # tokens, for one chunk's summary


class Meter:
    """Adds up what the calls of one job use."""

    def __init__(self, ask: Ask, count: Count) -> None:
        """`count` estimates the calls that report no usage."""
        self._ask, self._count = ask, count
        self._calls: list[Usage] = []
        self._estimated = False

    def ask(self, request: SummaryRequest) -> object:
        try:
            answer = self._ask(request)
        except SummaryError as error:
            self._calls.append(error.usage)
            raise
        if isinstance(answer, Summary) and answer.usage.prompt:
            self._calls.append(answer.usage)
        elif isinstance(answer, str):
            view = request.view.tokens if isinstance(request, FollowUpRequest) else 0
            prompt = view + self._count(request.instructions) + self._count(request.transcript)
            self._calls.append(Usage(prompt, None, self._count(answer)))
            self._estimated = True
        return answer

    def spent(self) -> Spent:
        return Spent(
            input_tokens=sum(call.prompt for call in self._calls),
            output_tokens=sum(call.output for call in self._calls),
            cached_tokens=sum(call.cached or 0 for call in self._calls),
            estimated=self._estimated,
            written=sum(call.written for call in self._calls),
        )


class Leftovers(Struct):
    """What a conversation keeps from one job to the next."""

    finished: dict[bytes, str] = {}  # the chunks of a job that failed
    narrowed: int | None = None  # a window that the summarizer's own overflow taught us


class Writer(Struct):
    summarizer: Summarizer | None  # None is the digest
    name: str
    policy: Policy
    count: Count
    leftovers: Leftovers
    redact: Redact | None = None

    def write(self, plan: Plan, ask: Ask, beside: Beside) -> Written | Failure:
        meter = Meter(ask, self.count)
        return replace(self._write(plan, meter.ask, beside), spent=meter.spent())

    def finished(self, plan: Plan, summaries: Sequence[str]) -> Written:
        return Written.of(plan, summaries, self.name, self.count)

    def _write(self, plan: Plan, ask: Ask, beside: Beside) -> Written | Failure:
        try:
            if self.summarizer is None:
                return Written.by_record(plan, self.count)
            old, rest = self._to_merge(plan)
            merge = partial(self._condense, plan, ask, plan.shares.merged, summaries=old)
            merged = beside(merge) if old else lambda: ""
            try:
                new, cached = self._new(plan, ask)
            except Exception:
                # No call outlives its job, and a finished merge is kept for the next.
                with suppress(Exception):
                    merged()
                raise
            summaries = list(filter(None, [self._cleaned(merged()), *rest, self._cleaned(new)]))
            self.leftovers.finished = {}
            return replace(self.finished(plan, summaries), cached=cached)
        except SummaryError as error:
            return Failure(error.reason, error.detail and one_line(error.detail))
        except RedactionError as error:
            return Failure("redaction", str(error))
        except Exception as error:
            return Failure("error", one_line(f"{type(error).__name__}: {error}"))

    def _cleaned(self, summary: str) -> str:
        return cleaned(summary, self.redact) if self.redact else summary

    def _to_merge(self, plan: Plan) -> tuple[Sequence[str], Sequence[str]]:
        """The summaries that must be merged to make room for the new one, and the others."""
        shares, summaries = plan.shares, plan.memory.summaries
        sizes = [self.count(summary_lines(summary)) for summary in summaries]
        # A fold that a request waits for may go over the share by its own summary. The next one merges.
        new = 0 if plan.awaited else plan.max_tokens
        if sum(sizes) + new <= shares.summaries:
            return (), summaries
        # The newest are spared, as long as that leaves room for two more before the next merge.
        old = len(summaries)
        while old > 2 and shares.merged + sum(sizes[old - 1 :]) + 2 * plan.max_tokens <= shares.summaries:
            old -= 1
        if sum(sizes[:old]) <= 1.2 * shares.merged:  # merging them would save little
            return (), summaries
        return summaries[:old], summaries[old:]

    def _new(self, plan: Plan, ask: Ask) -> tuple[str, bool | None]:
        """The zone's summary, and `Written.cached`."""
        view = plan.follow_up
        if view and view.tokens > (getattr(self.summarizer, "window", None) or view.tokens):
            view = None
        if view and (answer := self._follow_up(plan, view, ask)):
            return answer
        return self._condense(plan, ask, plan.max_tokens, pieces=plan.unread), False if view else None

    def _follow_up(self, plan: Plan, view: FollowUp, ask: Ask) -> tuple[str, bool] | None:
        """None if a transcript is worth a try."""
        first = plan.memory == Memory()
        text = prompts.follow_up(self.policy, plan.focus, plan.max_tokens, view, first=first)
        try:
            answer = ask(FollowUpRequest(text, "", plan.max_tokens, view))
            if goes_on_working(str(answer)):
                return None
            summary = accepted(answer, _most(plan, plan.max_tokens), self.count)
        except SummaryError as error:
            if isinstance(error, ProviderDownError) or error.reason in ("timeout", "cancelled"):
                raise
            return None
        usage = answer.usage if isinstance(answer, Summary) else Usage()
        return summary, 2 * (usage.cached or 0) >= (usage.prompt or view.tokens)

    def _condense(
        self, plan: Plan, ask: Ask, tokens: int, pieces: Sequence[Piece] = (), summaries: Sequence[str] = ()
    ) -> str:
        """One text of about `tokens` for the pieces or for the summaries, however many calls that takes."""
        size = None
        while blocks := list(prompts.blocks(pieces, summaries)):
            parts = self._in_chunks(plan, ask, blocks, tokens, merge=bool(summaries))
            text = "\n\n".join(parts)
            before, size = size, self.count(text)
            if len(parts) == 1 or size <= tokens * 1.25:
                return text
            if before is not None and size >= before:
                raise SummaryError("oversized")
            pieces, summaries = (), parts
        return ""

    def _in_chunks(self, plan: Plan, ask: Ask, blocks: list[Block], tokens: int, *, merge: bool) -> list[str]:
        """A summary of each chunk. If the summarizer's window overflows, it tries smaller chunks."""
        proven = self.leftovers.narrowed  # and not only suspected, after a refusal in unknown words
        while True:
            window = self._window(plan)
            most = max(20, min(tokens, window // 16))
            known = self._known(plan, window // 8, merge=merge)
            fixed = self.count(prompts.instructions(self.policy, plan.focus, most, merge=merge) + known)
            fixed += _OUTPUT * most
            room = max(int(window * _FILL) - fixed, window // 4, _LEAST_CHUNK)
            chunks = list(self._chunks(blocks, room))
            sizes = list(map(self.count, chunks))
            left = max(room, *sizes) + _OUTPUT * most
            shares = (min(most, max(tokens * size // sum(sizes), _LEAST_SHARE)) for size in sizes)
            instructions = partial(prompts.instructions, self.policy, plan.focus, merge=merge)
            parts = []
            try:
                for chunk, size, share in zip(chunks, sizes, shares, strict=True):
                    request = ChunkRequest(instructions(share), known + chunk, share, left - size)
                    parts.append(self._one(plan, ask, request))
                return parts
            except Exception as error:
                sent = int((fixed + max(sizes)) / _FILL)
                # A refusal in unknown words may be an overflow, unless a chunk of this size has been taken.
                is_suspect = sent >= LEAST_SUSPECT and not parts
                refused = rejection_of_view(error) if is_suspect else rejection(error)
                if refused is None or refused.kind == "signature" or room == _LEAST_CHUNK:
                    self.leftovers.narrowed = proven
                    raise
                self.leftovers.narrowed = min(refused.limit or sent // 2, min(sent, window) * 2 // 3)
                if refused.kind != "unexplained":
                    proven = self.leftovers.narrowed

    def _one(self, plan: Plan, ask: Ask, request: SummaryRequest) -> str:
        key = sha256(f"{plan.focus}\0{request.transcript}".encode("utf-8", "replace")).digest()
        finished = self.leftovers.finished
        if key not in finished:
            finished[key] = accepted(ask(request), _most(plan, request.max_tokens), self.count)
        return finished[key]

    def _window(self, plan: Plan) -> int:
        own = getattr(self.summarizer, "window", None)
        window = own if isinstance(own, int) else plan.window
        return min(window, self.leftovers.narrowed or window)

    def _known(self, plan: Plan, tokens: int, *, merge: bool) -> str:
        """The background: the opening request, the latest ones, and for a new summary the earlier ones."""
        each = min(tokens // 8, 600)
        said = said_in(plan.pieces, plan.memory.words)
        requests = [one for at, one in enumerate(said, 1) if one.latest or at > len(said) - 3][-4:]
        lines = [
            said_lines(replace(one, shown=head(one.shown, each, self.count), about="")) for one in requests
        ]
        if plan.opening:
            lines.insert(0, f"The opening request: {quote(head(plan.opening, 2 * each, self.count))}")
        left = tokens - self.count("\n".join(lines))
        for summary in () if merge else reversed(plan.memory.summaries):
            if left > 0 and (shown := head(summary, left, self.count)):
                lines.insert(1 if plan.opening else 0, quote(shown))
                left -= self.count(shown)
        return prompts.written(("already_known", "", "\n".join(lines))) + "\n" if lines else ""

    def _chunks(self, blocks: Iterable[Block], room: int) -> Iterator[str]:
        """Filled from the start, so that a longer zone begins with the same chunks."""
        chunk: list[str] = []
        used = 0
        for block in blocks:
            for text, tokens in self._split(block, room):
                if chunk and used + tokens > room:
                    yield "\n".join(chunk)
                    chunk, used = [], 0
                chunk.append(text)
                used += tokens
        yield "\n".join(chunk)

    def _split(self, block: Block, room: int) -> Iterator[tuple[str, int]]:
        tag, attributes, text = block
        frame = self.count(prompts.written((tag, attributes, ""))) + 1
        at = 0
        while at == 0 or at < len(text):
            ahead = text[at : at + room * 8]
            piece = head(ahead, max(room - frame, room // 2), self.count) or ahead[:1]
            if at + len(piece) < len(text):  # end between lines or words where there are any
                ends = (piece.rfind(gap, len(piece) // 2) + 1 for gap in "\n ")
                piece = piece[: next(filter(None, ends), len(piece))]
            yield prompts.written((tag, attributes, piece)), self.count(piece) + frame
            at += len(piece) or 1


def _most(plan: Plan, tokens: int) -> int:
    """The longest answer that is accepted where `tokens` were asked for. The view must still shrink."""
    return max(2 * tokens + 32, plan.tokens // 2)
