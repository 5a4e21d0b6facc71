"""The errors that another view can cure, and the limits that they state.

The wordings are shared, since a gateway passes one server's error on in another's format. A provider adds its
own in `overflow_words`.
"""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from backfold import providers
from backfold.providers.plain import dumps, get, plain

_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size_error|maximum context length is"
    r"|input tokens exceed the configured limit|exceeds the context window|prompt (?:is )?too long"
    r"|exceed context limit|input is too long|input token count.{0,30}exceeds the maximum"
    r"|exceeds the available context size|context length of only|greater than the context length"
    r"|exceeded max context length|longer than the maximum model length"
    r"|longer than the (?:model\W{1,2}s )?context length|input length exceeds the context length"
    r"|prompt tokens.{0,20}exceed (?:customer )?model maximum|exceed customer model maximum"
    r"|current length is \d+ while limit is|maximum prompt length is|exceeds the max_model_len"
    r"|exceeds (?:the )?(?:model\W{1,2}s )?maximum (?:context (?:length|limit)|allowed (?:input )?length)"
    r"|too large for model with \d+ maximum context length|prompt token count of \d+ exceeds the limit"
    r"|exceeded model token limit|context window exceeds limit|larger than the max context size"
    r"|reduce the length of the messages|context.window.exceeded|but the configured context size is"
    r"|range of input length should be|prompt exceeds max length|exceeds? max message tokens"
)
# These limit the number or size of pictures and documents, whatever their tokens.
_MEDIA = (
    r"too much media|too many (?:images|documents)|max allowed size for many-image"
    r"|image dimensions exceed|image exceeds \d+ ?mb|maximum of \d+ pdf pages"
    r"|at most \d+ (?:image|audio|video)\(s\) may be provided"
)
_BYTES = (
    r"request_too_large|(?:entity|payload) too large|request payload size exceeds the limit"
    r"|too many total text bytes"
)
_INPUT_ONLY = (
    r"configured limit of|tokens allowed|maximum prompt length|prompt token count of|allowed input"
    r"|range of input length"
)
_LIMITS = (
    r"maximum context length is (\d+)",
    r"configured limit of (\d+)",
    r"tokens > (\d+) maximum",
    r"context limit: \d+ \+ \d+ > (\d+)",
    r"tokens allowed \(?(\d+)",
    r"\bn_ctx\W+(\d+)",
    r"context size (?:\(|is )(\d+)",
    r"context length of only (\d+)",
    r"maximum model length of (\d+)",
    r"model maximum \((\d+)",
    r"model\W{1,2}s (?:maximum )?context (?:length|limit) (?:\(|of )(\d+)",
    r"while limit is (\d+)",
    r"maximum prompt length is (\d+)",
    r"allowed (?:input )?length (?:\(|of )(\d+)",
    r"model with (\d+) maximum context length",
    r"exceeds the limit of (\d+)",
    r"model token limit: (\d+)",
    r"range of input length should be \[\d+, ?(\d+)",
)
# These state the prompt's size. vLLM's "at least N input tokens" only restates the limit.
_PROMPTS = (
    r"resulted in (\d+)",
    r"too long: (\d+) tokens",
    r"context limit: (\d+) \+",
    r"input token count \(?(\d+)",
    r"n_prompt_tokens\W+(\d+)",
    r"\((\d+) in (?:the|your) messages, \d+ in the completion",
    r"prompt tokens \((\d+)\) exceed",
    r"the input \((\d+) tokens\)",
    r"current length is (\d+)",
    r"(?:request|prompt) (?:contains|has) (\d+) tokens",
    r"prompt token count of (\d+)",
)
_TOTALS = (r"you requested (?:about )?(\d+)",)  # This size includes the output limit.
BAD_REQUEST = (400, 422)  # the statuses with which servers refuse a prompt that is too long


class Rejection(Struct, frozen=True):
    kind: Literal["overflow", "bytes", "media", "signature", "unexplained"]
    limit: int = 0
    prompt: int = 0
    total: int = 0
    input_only: bool = False  # the limit is on the prompt alone


def rejection(error: Any) -> Rejection | None:
    """Reads an SDK's exception, an HTTP response, an error body, a stream event or a message."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", _text(error).lower()).replace("\\u003e", ">")
    if "bound to a different conversation" in text:
        return Rejection("signature")
    if re.search(_OVERFLOW, text):
        alone = bool(re.search(_INPUT_ONLY, text))
        return Rejection(
            "overflow", _number(_LIMITS, text), _number(_PROMPTS, text), _number(_TOTALS, text), alone
        )
    if worded := _in_providers_words(text):
        return worded
    # Unlike other rate limits, one request that is larger than a minute's allowance never gets through.
    rate = re.search(r"request too large.{0,200}?tokens per min.{0,20}?limit (\d+), requested (\d+)", text)
    if rate and int(rate[2]) > int(rate[1]):
        return Rejection("overflow", limit=int(rate[1]))
    if re.search(_MEDIA, text):
        return Rejection("media")
    if status_of(error) == 413 or re.search(_BYTES, text):
        return Rejection("bytes")
    return None


def rejection_of_view(error: Any) -> Rejection | None:
    """The same, where a bad request of any other wording may be an overflow, since no list has all."""
    return rejection(error) or (Rejection("unexplained") if status_of(error) in BAD_REQUEST else None)


def _in_providers_words(text: str) -> Rejection | None:
    for form in providers.PROVIDERS.values():
        for words in form.overflow_words:
            pattern = re.escape(words.lower())
            for name in ("limit", "tokens"):
                pattern = pattern.replace(re.escape(f"{{{name}}}"), rf"(?P<{name}>\d{{1,12}})")
            if found := re.search(pattern, text):
                numbers = found.groupdict()
                return Rejection("overflow", int(numbers.get("limit", 0)), int(numbers.get("tokens", 0)))
    return None


def _text(error: Any) -> str:
    if isinstance(error, bytes):
        return error[:20_000].decode("utf-8", "replace")
    if not isinstance(error, BaseException) and not hasattr(error, "status_code"):
        # Only the error in a response or an event counts, and never what the model said.
        inner = get(error, "response", "error") or get(error, "error")
        said = any(get(error, field) for field in ("response", "output", "choices", "content", "candidates"))
        return dumps(plain(inner or (None if said else error)))[:20_000]
    found = [str(error), getattr(error, "body", None), getattr(error, "details", None)]
    with suppress(Exception):  # A streamed response that was never read has no text.
        found.append(getattr(error, "response", error).text)
    if isinstance(error, BaseException) and error.__cause__ is not None:  # Frameworks wrap the SDK's error.
        found.append(str(error.__cause__))
    return " ".join(dumps(plain(item))[:20_000] for item in found if item)


def status_of(error: Any) -> int:
    """An error's HTTP status, or 0 if it has none."""
    holders = (error, getattr(error, "response", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("status_code", "code"))
    return next((status for status in (*found, get(error, "error", "code")) if isinstance(status, int)), 0)


def _number(patterns: tuple[str, ...], text: str) -> int:
    return next((int(found[1][:12]) for pattern in patterns if (found := re.search(pattern, text))), 0)
