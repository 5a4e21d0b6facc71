"""Whether a failed call of a model is worth another try, and when."""

from __future__ import annotations

import random
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx2

from backfold.providers.plain import Json, dumps, get
from backfold.providers.rejections import rejection

_LONGEST_PAUSE = 60.0  # seconds; a server that asks for more will not answer within a summary's time
_POINTLESS = re.compile(r"insufficient_quota|spend(?:ing)? (?:cap|limit)|usage limits", re.IGNORECASE)
_TRANSIENT = ("overloaded_error", "api_error", "rate_limit_error", "server_error", "rate_limit_exceeded")


def pause_after(response: httpx2.Response, retries: int) -> float | None:
    """How long to wait before another try, or None if there should be none."""
    status, advice = response.status_code, response.headers.get("x-should-retry")
    transient = _is_transient(status) or advice == "true"
    if not transient or advice == "false" or _POINTLESS.search(response.text) or rejection(response):
        return None
    asked = _asked_pause(response)
    if asked is None:
        return backoff(retries)
    return asked if asked <= _LONGEST_PAUSE else None


def pause_after_body(body: Json, retries: int) -> float | None:
    """The same, for an error that came after status 200, as a whole body or as an event of a stream."""
    error = get(body, "response", "error") or body.get("error") or body
    names = [str(get(error, field)) for field in ("code", "type")]
    statuses = (int(name) for name in names if re.fullmatch("[0-9]{3}", name))
    transient = any(name in _TRANSIENT for name in names) or any(map(_is_transient, statuses))
    if not transient or _POINTLESS.search(dumps(error)) or rejection(body):
        return None
    return backoff(retries)


def _is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _asked_pause(response: httpx2.Response) -> float | None:
    in_body = re.search(r'"retryDelay":\s*"([\d.]+)s"', response.text)
    after = response.headers.get("retry-after") or (in_body[1] if in_body else "")
    with suppress(ValueError):
        return max(0.0, float(response.headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        return max(0.0, float(after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    return None


def backoff(retries: int) -> float:
    return min(0.5 * 2.0**retries, 8) * random.uniform(0.75, 1)
