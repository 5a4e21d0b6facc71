"""Token counts with no vocabulary: a linear model over classes of bytes."""

from __future__ import annotations

from backfold.core.text import Count
from backfold.formats.base import Format
from backfold.formats.message import Envelope, Message
from backfold.formats.plain import plain


def _class(byte: int) -> str:
    char = chr(byte)
    if byte < 0x80:
        kinds = (char.islower(), char.isupper(), char.isdigit(), char in " \t", char in "\r\n")
        return next((name for name, found in zip("aA0 n", kinds, strict=True) if found), None) or (
            "." if char.isprintable() else "x"
        )
    # UTF-8 lead bytes tell the script: Latin, other alphabets, Indic, symbols and CJK, emoji.
    bounds = ((0xC0, "c"), (0xCD, "L"), (0xE0, "B"), (0xE2, "I"), (0xF0, "H"), (0x100, "E"))
    return next(name for bound, name in bounds if byte < bound)


_PIECE = 1 << 20
_CLASSES = "".join(map(_class, range(256))).encode()
# Tokens per occurrence. docs/counting.md tells how they were fitted.
_ASCII = (
    (b"a", 0.113),
    (b"A", 0.194),
    (b"0", 0.108),
    (b" ", 0.02),
    (b"n", 0.9),
    (b".", 0.313),
    (b"x", 1.0),
    (b" a", 0.538),
    (b" A", 0.437),
    (b" .", 0.824),
    (b".a", 0.423),
    (b"a.", 0.159),
    (b"aA", 0.278),
    (b"AAa", 2.214),
)
_DIGITS = ((b" 0", 2.667), (b".0", 1.776), (b"a0", 1.227), (b"A0", 2.258), (b"0a", 0.818))
_SCRIPTS = ((b"L", 1.359), (b"B", 0.355), (b"I", 0.407), (b"H", 0.8), (b"E", 2.5))


def estimate(text: str) -> int:
    """Estimates a text's tokens. The result is close to o200k_base's count."""
    if not text:
        return 0
    if len(text) > _PIECE:  # in pieces, so that other threads get their turn
        return sum(estimate(text[at : at + _PIECE]) for at in range(0, len(text), _PIECE))
    classes = text.encode("utf-8", "surrogatepass").translate(_CLASSES)
    weights = _ASCII + (() if text.isascii() else _SCRIPTS)
    floor = 0.0
    if b"0" in classes:
        weights += _DIGITS
        floor = classes.count(b"0") / 3  # a token holds at most three digits
    return round(max(floor, 0.5 + sum([weight * classes.count(run) for run, weight in weights]))) or 1


def message_tokens(message: Message, form: Format, model: str, count: Count) -> int:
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


def envelope_tokens(envelope: Envelope, form: Format, count: Count) -> tuple[int, int]:
    """The tokens of the system text, with the request's framing, and of the tools."""
    system = form.framing[0] + sum(map(count, form.system_texts(plain(envelope.system))))
    if not envelope.tools:
        return system, 0
    tools = count(form.tools_text(plain(envelope.tools)))
    return system, tools + form.tools_framing(envelope.model)
