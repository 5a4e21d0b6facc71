"""Token counts with no vocabulary: a linear model over pairs of neighbouring bytes."""

from __future__ import annotations

from backfold.providers.base import Provider
from backfold.providers.message import Envelope, Message
from backfold.providers.plain import plain
from backfold.text import Count
from backfold.transcript import weights

_PIECE = 1 << 18
_ASCII = bytes(range(0x80))


def estimate(text: str) -> int:
    """Estimates a text's tokens. The result is close to o200k_base's count."""
    if not text:
        return 0
    if len(text) > _PIECE:  # in pieces, so that other threads get their turn
        return sum(estimate(text[at : at + _PIECE]) for at in range(0, len(text), _PIECE))
    data = text.encode("utf-8", "surrogatepass")
    pairs = _pairs(data)
    cost = (
        sum(pairs.translate(weights.PAIRS))
        + _runs(pairs, *weights.DIGITS)
        + _runs(pairs, *weights.CAPITALS)
        + _runs(data.translate(weights.SPACING), *weights.PADDING)
    )
    if not text.isascii():
        cost += _beyond_ascii(text, data.translate(None, _ASCII))
    return -(-cost // 100) or 1  # up, so that joined lines never cost more than their sum and a token each


def _pairs(data: bytes) -> bytes:
    """For each byte, its class plus 16 times the class of the one before. A text starts as a line does."""
    classes = (b"\n" + data).translate(weights.CLASSES)
    # One multiplication adds each class to its neighbour, many times faster than a loop.
    return (int.from_bytes(classes, "little") * 0x1001).to_bytes(len(classes) + 1, "little")[1:-1]


def _runs(data: bytes, run: bytes, cost: int) -> int:
    return cost * data.count(run)


def _beyond_ascii(text: str, wide: bytes) -> int:
    cost = sum(wide.translate(weights.SCRIPTS))
    if b"\xe2" in wide:
        cost -= sum(_runs(wide, *symbol) for symbol in weights.SYMBOLS)
        chars, saving = weights.LINES
        cost -= saving * sum(text.count(char * 2) for char in chars if char in text)
    return cost


def message_tokens(message: Message, form: Provider, model: str, count: Count) -> int:
    """Counts a message's tokens, and sets `tokens` on each of its parts."""
    _, tokens, per_call = form.framing
    for part in message.parts:
        part.tokens = count(part.text) if part.text else 0
        # The readable text only summarizes the encrypted reasoning, so the two are not added up.
        part.tokens = max(part.tokens, part.hidden) if part.kind == "reasoning" else part.tokens + part.hidden
        part.tokens += sum(form.media_tokens(media, model) for media in part.media)
        tokens += part.tokens + (per_call if part.kind in ("call", "result") else 0)
        tokens += count(part.name) if part.kind == "call" else 0
    return tokens


def envelope_tokens(envelope: Envelope, form: Provider, count: Count) -> tuple[int, int]:
    """The tokens of the system text, with the request's framing, and of the tools."""
    system = form.framing[0] + sum(map(count, form.system_texts(plain(envelope.system))))
    if not envelope.tools:
        return system, 0
    tools = count(form.tools_text(plain(envelope.tools)))
    return system, tools + form.tools_framing(envelope.model)
