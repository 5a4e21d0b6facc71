"""What both agents show the user: errors in the user's language, and text that is safe in a terminal."""

from __future__ import annotations

import re

from backfold import BackfoldError, CompressionError
from backfold.phrases import phrase
from backfold.text import one_line

# This matches control codes other than newline and tab, marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class AgentError(BackfoldError):
    """A problem for the user. It keeps its phrase's key, so that it can be told in either language."""

    def __init__(self, key: str, **facts: object) -> None:
        super().__init__(phrase(key, "en", **facts))
        self.key, self.facts = key, facts


def explain(error: Exception, lang: str) -> str:
    if isinstance(error, AgentError):
        return phrase(error.key, lang, **error.facts)
    if isinstance(error, CompressionError):
        return error.event.message(lang)
    return one_line(str(error) if isinstance(error, BackfoldError) else repr(error))


def inert(text: str) -> str:
    """Escapes whatever could drive a terminal. It works by character, so a stream may be cut anywhere."""
    return _UNSAFE.sub(lambda code: ascii(code[0])[1:-1], text.replace("\r", ""))


def inert_line(text: str) -> str:
    return inert(text.replace("\r", "\\r").replace("\n", "\\n").replace("\t", "\\t"))


def gauge(tokens: int, budget: int) -> str:
    filled = min(10, round(10 * tokens / budget))
    return f"{'█' * filled}{'░' * (10 - filled)} {tokens / budget:.0%}"
