"""The agents' errors, and how any error is told to the user."""

from __future__ import annotations

from backfold import BackfoldError, CompressionError
from backfold.phrases import phrase
from backfold.text import one_line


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
