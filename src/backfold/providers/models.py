"""A model's window, as far as it is known without asking a server. `asking` does the rest.

`window_of` looks a model up in the table that genai-prices ships. `nearest` guesses for a model that the
table lacks, from its family. `window_for` tries both.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from backfold.phrases import Notice
from backfold.text import one_line

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_OPENAI_OUTPUT = 128_000  # OpenAI's large windows set this aside for output, whatever a request asks.
_GEMINI_WINDOW = 1_048_576
_NOT_FOR_CHAT = frozenset(
    ("audio", "embedding", "guard", "image", "live", "ocr", "realtime", "transcribe", "translate", "tts")
)
_FILLERS = frozenset(("latest", "preview", "exp", "v"))


@dataclass(frozen=True, slots=True)
class Window:
    size: int
    input_limit: int
    compacts_at: int = 0  # the prompt's size at which the client compacts by itself, if it does
    assumed_from: str = ""  # the model or the client whose figure stands in for an unknown one
    notice: str = "notice.assumed"  # the phrase that tells the user of that assumption


def window_for(
    model: str, given: int | None = None, *, tell: Callable[[Notice], None], served: Window | None = None
) -> Window | None:
    """The window as given, as listed, or as assumed. Callers cache it, so that an assumption is told once.

    `served` is the request's own `Envelope.window`, which replaces the model's.
    """
    window = within(served, given) if served else window_of(model, given) or nearest(model)
    if window and window.assumed_from:
        tell(assumption(model, window))
    return window


def within(served: Window, given: int | None) -> Window:
    """A given window replaces an assumed one, but cannot exceed the one that a request sets."""
    if given and (served.assumed_from or given < served.size):
        return Window(given, given)
    return served


def assumption(model: str, window: Window) -> Notice:
    name, tokens = one_line(model, 100), f"{window.size:,}"
    return Notice(window.notice, model=name, tokens=tokens, like=window.assumed_from)


def window_of(model: str, given: int | None = None) -> Window | None:
    if given:
        return Window(given, given)
    if not model:
        return None
    size = next((info.context_window for info in entries(model) if info.context_window), None)
    if size is None and re.search(r"gemini-[\d.]+-(pro|flash)(?!.*(image|tts|audio|live))", model):
        size = _GEMINI_WINDOW  # The table has prices for these, but no window.
    if size is None:
        return None
    if re.search(r"gpt-5.*-chat", model):
        size = min(size, 128_000)  # The table lists these under their larger namesakes.
    reserved = _OPENAI_OUTPUT if size >= 400_000 and re.search(r"gpt-[5-9]", model) else 0
    return Window(size, size - reserved)


def entries(model: str) -> Iterator[ModelInfo]:
    """The table's entries for a model, under its own name and under a gateway's or a cloud's."""
    from genai_prices.data_snapshot import get_snapshot  # It takes a third of a second to load.

    short = model.rpartition("/")[2]
    for name, provider in ((model, None), (model, "openrouter"), (short, None), (short, "aws")):
        try:
            yield get_snapshot().find_provider_model(name, None, provider, None)[1]
        except LookupError:
            continue


class _ModelName(NamedTuple):
    family: str
    words: frozenset[str]
    version: tuple[int, ...]

    @classmethod
    def of(cls, model: str) -> _ModelName:
        # A gateway or a cloud puts its own names first: anthropic/claude-…, us.anthropic.claude-….
        name = re.sub(r"^([a-z]+\.)+(?=[a-z])", "", model[-200:].lower().rpartition("/")[2])
        family, *words = re.findall(r"\d*[a-z]+", name) or [""]
        # Dates and sizes, such as 20260101 and 70b, are no part of a version.
        version = re.search(r"(?<!\d)\d\d?(?![\da-z])([.-]\d\d?(?![\da-z]))?", name)
        numbers = tuple(map(int, re.findall(r"\d+", version[0]))) if version else ()
        return cls(family, frozenset(words) - _FILLERS, numbers)


def nearest(model: str) -> Window | None:
    """The window of the listed model of the same family whose name shares the most words with this one.

    Among equals, the newest version that is not newer than this model wins.
    """
    from genai_prices.data_snapshot import get_snapshot

    wanted = _ModelName.of(model)

    def likeness(name: _ModelName) -> tuple[int, bool, tuple[int, ...], int]:
        older = not wanted.version or name.version <= wanted.version
        version = name.version if older else tuple(-number for number in name.version)
        return len(name.words & wanted.words), older, version, -len(name.words)

    ids = {info.id for provider in get_snapshot().providers for info in provider.models}
    ids = {id for id in ids if wanted.family in id.lower()}
    names = {id: _ModelName.of(id) for id in sorted(ids, key=lambda id: (len(id), id))}
    members = [
        id
        for id, name in names.items()
        if name.family == wanted.family
        # A first word alone, as in "default" or "mock", shows no family.
        and ((name.version and wanted.version) or name.words & wanted.words)
        and not (name.words - wanted.words) & _NOT_FOR_CHAT
    ]
    for id in sorted(members, key=lambda id: likeness(names[id]), reverse=True):
        if window := window_of(id):
            return replace(window, assumed_from=id)
    return None


def claude_version(model: str) -> tuple[int, int]:
    """(4, 5) for claude-sonnet-4-5-20250929, and (0, 0) for a model that is not Claude."""
    found = re.search(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d{1,2})(?!\d))?", model)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def keeps_reasoning(model: str) -> bool:
    """Whether a model is known to read the reasoning of earlier turns. Most drop it once the user speaks."""
    if "claude" in model:
        return claude_version(model) >= ((4, 5) if "opus" in model else (4, 6))
    return bool(re.search(r"(?i)gpt-(?:5\.[6-9]|[6-9])|deepseek-v[4-9]|gemini", model))
