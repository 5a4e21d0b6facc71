"""What a provider says that a call used."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from backfold import providers
from backfold.providers.plain import fields, get, positive

# Where each API, and then some compatible servers, state the tokens that were read from the cache.
_READ = (
    ("cache_read_input_tokens",),
    ("input_tokens_details", "cached_tokens"),
    ("prompt_tokens_details", "cached_tokens"),
    ("cachedContentTokenCount",),
    ("cached_content_token_count",),
    ("cacheReadInputTokens",),
    ("prompt_cache_hit_tokens",),
    ("cached_tokens",),
)
_WRITTEN = (
    ("cache_creation_input_tokens",),
    ("input_tokens_details", "cache_write_tokens"),
    ("prompt_tokens_details", "cache_write_tokens"),
    ("cacheWriteInputTokens",),
)
_USAGE = ("usage", "usageMetadata", "usage_metadata")
_OUTPUT = (
    "output_tokens completion_tokens candidatesTokenCount candidates_token_count outputTokens eval_count"
)
_THOUGHTS = "thoughtsTokenCount thoughts_token_count"  # Gemini counts these apart


class Usage(Struct, frozen=True):
    prompt: int = 0  # all of it, cached or not; 0 if that is not known
    cached: int | None = None  # None if the provider does not say
    output: int = 0  # with reasoning
    written: int = 0  # to the cache


def usage_of(response: Any) -> Usage:
    """From a response, a stream's event or a usage."""
    found = fields(response) or {}
    holders = (fields(found.get(name)) or {} for name in ("message", "response", "metadata"))
    whole = next((inner for inner in holders if any(map(inner.get, _USAGE))), found)
    usage = next((whole[name] for name in _USAGE if whole.get(name)), whole)
    stated = [value for path in _READ if (value := get(usage, *path)) is not None]
    output = sum(max(positive(get(usage, name)) for name in names.split()) for names in (_OUTPUT, _THOUGHTS))
    written = max(positive(get(usage, *path)) for path in _WRITTEN)
    return Usage(providers.prompt_tokens(response), max(map(positive, stated), default=None), output, written)
