"""Models' windows, from the table that genai-prices ships."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_OPENAI_OUTPUT = 128_000  # what OpenAI's large windows set aside for output, whatever the request asks
_GEMINI_WINDOW = 1_048_576


@dataclass(frozen=True, slots=True)
class Window:
    size: int
    input_limit: int
    compacts_at: int = 0  # the prompt's size at which the client compacts by itself, if it does
    assumed_from: str = ""  # the model or the client whose figure stands in for an unknown one


def window_of(model: str, given: int | None = None) -> Window | None:
    if given:
        return Window(given, given)
    if not model:
        return None
    size = next((info.context_window for info in entries(model) if info.context_window), None)
    if size is None and re.search(r"gemini-[\d.]+-(pro|flash)(?!.*(image|tts|audio|live))", model):
        size = _GEMINI_WINDOW  # the table has prices for these, but no window
    if size is None:
        return None
    if re.search(r"gpt-5.*-chat", model):
        size = min(size, 128_000)  # the table lists these under their larger namesakes
    reserved = _OPENAI_OUTPUT if size >= 400_000 and re.search(r"gpt-[5-9]", model) else 0
    return Window(size, size - reserved)


def entries(model: str) -> Iterator[ModelInfo]:
    """The table's entries for a model, under its own name and under a gateway's or a cloud's."""
    from genai_prices.data_snapshot import get_snapshot  # a third of a second

    short = model.rpartition("/")[2]
    for name, provider in ((model, None), (model, "openrouter"), (short, None), (short, "aws")):
        try:
            yield get_snapshot().find_provider_model(name, None, provider, None)[1]
        except LookupError:
            continue
