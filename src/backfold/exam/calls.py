"""The exam's calls of a model: each is paid for once, and all of them together stay under a cap.

`Examiner` makes them. `Rehearsal` has the same `ask`, but makes none, so running the exam with it first gives
the estimate. Answers are kept on disk under a hash of their prompt, which is how an interrupted run resumes.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from backfold import providers
from backfold.errors import BackfoldError
from backfold.files import write_private
from backfold.providers.client import CallError, connect
from backfold.providers.endpoint import Endpoint
from backfold.providers.prices import Prices
from backfold.transcript.counting import estimate

T = TypeVar("T")

# The output limit of a first and a second try. It counts reasoning too, so it is far more than any answer.
_OUTPUT_LIMITS = (8_000, 16_000)
_AGAIN = "\n\nAn earlier answer to this could not be used: {problem}. Keep to the form that was asked for."
_UNCERTAINTY = 1.3  # a prompt may have this many times the tokens that we count
_FULL = 0.95  # of a small window, what a prompt and its output limit may take together
_LEAST_OUTPUT = 1_000
_TRIES = 3  # of a call that the server did not answer
_REFUSED = (400, 413, 422)  # These statuses are about one prompt. Any other would fail every call.
_KEPT_SECONDS = 30 * 86_400


class ExamError(BackfoldError):
    """One conversation cannot be examined. The others go on."""


class UnusableError(ValueError):
    """An answer is not what was asked for. The message says how."""


class StoppedError(BackfoldError):
    """No more calls are made. `reason` is "cap", "interrupted" or "error", which has a `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason, self.detail = reason, detail


@dataclass(frozen=True)
class Prompt(Generic[T]):
    purpose: str  # completes "the model's ...", as in "questions"
    instructions: str
    text: str
    read: Callable[[str], T]  # raises `UnusableError`
    usual_tokens: int  # of the answer
    stand_in: T  # what a rehearsal goes on with


class Response(NamedTuple):
    text: str  # empty if the model refused, or was cut off
    prompt_tokens: int = 0  # 0 if the model does not say
    output_tokens: int = 0
    dollars: float | None = None


@dataclass(frozen=True)
class ExamModel:
    """The one model that writes, summarizes, answers and marks."""

    name: str
    place: str  # where the text goes
    call: Callable[[str, str, int], Response]  # from the instructions, the text and an output limit
    window: int  # the most tokens in a prompt, by our count
    prices: Prices
    density: float = 1.0  # its tokens for each of ours

    def tokens(self, text: str) -> int:
        return round(estimate(text) * self.density)

    def most_dollars(self, tokens: int, output_limit: int) -> float:
        return self.prices.summary(round(tokens * _UNCERTAINTY), output_limit)


def over_http(endpoint: Endpoint) -> Callable[[str, str, int], Response]:
    async def call(instructions: str, text: str, limit: int) -> Response:
        form, model = endpoint.form, endpoint.model
        async with connect(endpoint, max_retries=0) as client:  # `Examiner` counts each try.
            body = form.summary_request(model, instructions, text, limit)
            response = await client.call(form.call_path(model), body)
        answer, usage = form.answer(response), providers.usage_of(response)
        return Response(answer.text if answer.stop == "done" else "", usage.prompt, usage.output)

    return lambda instructions, text, limit: asyncio.run(call(instructions, text, limit))


class KeptAnswers:
    """The answers that have been paid for. They quote conversations, so the files are private."""

    def __init__(self, folder: Path, model: ExamModel) -> None:
        self.folder, self._model = folder, model

    def open(self) -> None:
        """Makes the folder, deletes the answers that are a month old, and tries a write."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        for path in self.folder.glob("*.answer"):
            with suppress(FileNotFoundError):  # Another run may be doing the same.
                if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    path.unlink()
        self.put(trial := self.folder / "test.answer", "Nothing is paid for unless it can be kept.")
        trial.unlink(missing_ok=True)

    def path(self, instructions: str, text: str) -> Path:
        key = ascii((self._model.name, self._model.place, instructions, text))
        return self.folder / f"{sha256(key.encode()).hexdigest()[:32]}.answer"

    def get(self, path: Path) -> str | None:
        try:
            return path.read_bytes().decode("utf-8", "replace")
        except FileNotFoundError:
            return None

    def put(self, path: Path, answer: str) -> None:
        write_private(path, answer.encode("utf-8", "replace"))


class Rehearsal:
    """Adds up the calls that have not been paid for yet. It is safe to share between threads."""

    def __init__(self, model: ExamModel, kept: KeptAnswers) -> None:
        self.model, self._kept = model, kept
        self.calls = self.prompt_tokens = 0
        self.dollars = 0.0
        self.dearest_call = 0.0  # the most that one call can cost
        self._lock = threading.Lock()

    def ask(self, prompt: Prompt[T]) -> T:
        text = prompt.text
        for _ in _OUTPUT_LIMITS:
            if (answer := self._kept.get(self._kept.path(prompt.instructions, text))) is None:
                break
            try:
                return prompt.read(answer)
            except UnusableError as problem:
                text = prompt.text + _AGAIN.format(problem=problem)
        tokens = self.model.tokens(prompt.instructions + text)
        with self._lock:
            self.calls += 1
            self.prompt_tokens += tokens
            # Most models think for about as long as they answer.
            self.dollars += self.model.prices.summary(tokens, 2 * prompt.usual_tokens)
            self.dearest_call = max(self.dearest_call, self.model.most_dollars(tokens, _OUTPUT_LIMITS[-1]))
        return prompt.stand_in

    def add(self, other: Rehearsal) -> None:
        self.calls += other.calls
        self.prompt_tokens += other.prompt_tokens
        self.dollars += other.dollars
        self.dearest_call = max(self.dearest_call, other.dearest_call)


class Examiner:
    """Makes the calls, at most `jobs` at once. It is safe to share between threads."""

    def __init__(
        self, model: ExamModel, kept: KeptAnswers, cap: float, jobs: int, on_paid: Callable[[], None]
    ) -> None:
        self.model, self._kept, self._cap, self._jobs, self._on_paid = model, kept, cap, jobs, on_paid
        self.calls = 0
        self.dollars = 0.0
        self.stopped: StoppedError | None = None
        self._held: list[float] = []  # for each call in flight, the most that it can cost
        self._changed = threading.Condition()

    def ask(self, prompt: Prompt[T]) -> T:
        """Tries twice. If neither answer can be used, neither is kept, so that a later run asks again."""
        text, paths = prompt.text, []
        for limit in _OUTPUT_LIMITS:
            paths.append(path := self._kept.path(prompt.instructions, text))
            if (answer := self._kept.get(path)) is None:
                answer = self._call(prompt.instructions, text, limit, path)
            try:
                return prompt.read(answer)
            except UnusableError as error:
                problem = str(error)
                text = prompt.text + _AGAIN.format(problem=problem)
        for path in paths:
            path.unlink(missing_ok=True)
        raise ExamError(f"the model's {prompt.purpose} cannot be used: {problem}")

    def stop(self, why: StoppedError) -> None:
        """Starts no more calls. Those in flight are paid for, so they finish and are kept."""
        with self._changed:
            self.stopped = self.stopped or why
            self._changed.notify_all()

    def _call(self, instructions: str, text: str, limit: int, path: Path) -> str:
        tokens = self.model.tokens(instructions + text)
        room = round(self.model.window * self.model.density * _FULL) - tokens
        limit = min(limit, max(room, _LEAST_OUTPUT))
        for tries_left in reversed(range(_TRIES)):
            with self._holding(most := self.model.most_dollars(tokens, limit)):
                try:
                    return self._keep(self.model.call(instructions, text, limit), tokens, path)
                except CallError as error:
                    if error.kind in ("broken", "unreadable"):  # The model may have written all of it.
                        self._pay(most)
                    if error.status in _REFUSED:
                        raise ExamError(
                            f"the server refused a prompt of {tokens:,} tokens: {error}"
                        ) from None
                    if error.pause is None or not tries_left:
                        raise self._failed(error) from None
                    pause = error.pause
                except ExamError:
                    raise
                except (BackfoldError, OSError) as error:
                    raise self._failed(error) from None
            time.sleep(pause)
        raise AssertionError("the last try returns or raises")

    def _keep(self, response: Response, tokens: int, path: Path) -> str:
        read = response.prompt_tokens or tokens
        written = response.output_tokens or self.model.tokens(response.text)
        self._pay(self.model.prices.summary(read, written) if response.dollars is None else response.dollars)
        if read < tokens / 2:
            raise ExamError(f"the server read only {read:,} tokens of about {tokens:,}")
        self._kept.put(path, response.text)
        return response.text

    def _pay(self, dollars: float) -> None:
        with self._changed:
            self.calls += 1
            self.dollars += dollars
            self._on_paid()

    def _failed(self, error: Exception) -> StoppedError:
        """A wrong key, a server that is down or a full disk would fail every other call too."""
        self.stop(stopped := StoppedError("error", str(error)))
        return stopped

    @contextmanager
    def _holding(self, dollars: float) -> Iterator[None]:
        """Waits for a free place, and until the cap has room for the most that this call can cost."""

        def fits() -> bool:
            return self.dollars + sum(self._held) + dollars <= self._cap

        with self._changed:
            self._changed.wait_for(
                lambda: self.stopped or not self._held or (len(self._held) < self._jobs and fits())
            )
            if not fits():
                self.stop(StoppedError("cap"))
            if self.stopped:
                raise self.stopped
            self._held.append(dollars)
        try:
            yield
        finally:
            with self._changed:
                self._held.remove(dollars)
                self._changed.notify_all()


Asker = Examiner | Rehearsal
