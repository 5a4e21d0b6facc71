"""Counts the tokens of texts, messages and requests, with no tokenizer.

`estimate` adds up a cost for each pair of neighbouring bytes, and for a few longer runs. `weights.py` holds
those costs. The functions after it add what a provider bills beside the text, such as framing and media.
"""

from __future__ import annotations

import math

from backfold.providers.base import Provider
from backfold.providers.message import Envelope, Message
from backfold.providers.plain import plain
from backfold.text import Count
from backfold.transcript import weights

_PIECE = 1 << 18  # characters
_ASCII = bytes(range(0x80))


def estimate(text: str) -> int:
    """Estimates a text's tokens. The result is close to o200k_base's count."""
    if not text:
        return 0
    if len(text) > _PIECE:  # A huge text is counted in pieces, so that other threads get their turn.
        return sum(estimate(text[at : at + _PIECE]) for at in range(0, len(text), _PIECE))
    data = text.encode("utf-8", "surrogatepass")
    pairs = pairs_in(data)
    cost = (
        sum(pairs.translate(weights.PAIRS))
        + pairs.count(weights.DIGIT_RUN) * weights.DIGIT_RUN_COST
        + pairs.count(weights.CAPITAL_RUN) * weights.CAPITAL_RUN_COST
        + data.translate(weights.SPACING).count(weights.PADDING) * weights.PADDING_COST
    )
    if not text.isascii():
        cost += _cost_beyond_ascii(text, data)
    # The count is rounded up, so that joined lines never cost more than their own counts and a token each.
    return math.ceil(cost / 100) or 1


def pairs_in(data: bytes) -> bytes:
    """Returns each byte's class, plus 16 times the class of the byte before. A text starts as a line does."""
    classes = (b"\n" + data).translate(weights.CLASSES)
    # Read as one number, the classes times 0x1001 are the classes plus a copy that is shifted by a byte and
    # a half. That joins each class to its neighbour many times faster than a loop.
    return (int.from_bytes(classes, "little") * 0x1001).to_bytes(len(classes) + 1, "little")[1:-1]


def _cost_beyond_ascii(text: str, data: bytes) -> int:
    """Returns what the characters beyond ASCII add, in hundredths of a token. `data` is the text in UTF-8."""
    wide = data.translate(None, _ASCII)
    cost = sum(wide.translate(weights.SCRIPTS))
    if b"\xe2" in wide:  # All the symbols that have a discount start with this byte.
        for start, discount in weights.SYMBOL_DISCOUNTS.items():
            cost -= wide.count(start) * discount
        for char in weights.LINE_CHARACTERS:
            if char in text:
                cost -= text.count(char * 2) * weights.LINE_DISCOUNT
    return cost


def message_tokens(message: Message, form: Provider, model: str, count: Count) -> int:
    """Counts a message's tokens, and sets `tokens` on each of its parts."""
    _, tokens, per_call = form.framing
    for part in message.parts:
        part.tokens = count(part.text) if part.text else 0
        if part.kind == "reasoning":
            # The readable text only summarizes the encrypted reasoning, so the two are not added up.
            part.tokens = max(part.tokens, part.hidden)
        else:
            part.tokens += part.hidden
        part.tokens += sum(form.media_tokens(media, model) for media in part.media)
        tokens += part.tokens
        if part.kind == "call":
            tokens += per_call + count(part.name)
        elif part.kind == "result":
            tokens += per_call
    return tokens


def envelope_tokens(envelope: Envelope, form: Provider, count: Count) -> tuple[int, int]:
    """Returns the tokens of the system text, with the request's framing, and the tokens of the tools."""
    system = form.framing[0] + sum(map(count, form.system_texts(plain(envelope.system))))
    if not envelope.tools:
        return system, 0
    tools = count(form.tools_text(plain(envelope.tools)))
    return system, tools + form.tools_framing(envelope.model)
