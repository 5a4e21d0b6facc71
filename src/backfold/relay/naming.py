"""The headers with which a request names its conversation and its owner."""

from __future__ import annotations

import httpx2

from backfold.errors import SettingError
from backfold.session.config import name_from

# With these headers a request names its conversation and its owner.
ID, OWNER = "x-backfold-id", "x-backfold-owner"


def taken_from(request: httpx2.Request) -> tuple[httpx2.Request, str, str]:
    """The request without these headers, which are not for the provider, and the id and the owner."""
    if ID not in request.headers and OWNER not in request.headers:
        return request, "", ""
    id, owner = (_one_name(request.headers.get_list(name), name) for name in (ID, OWNER))
    headers = [pair for pair in request.headers.raw if pair[0].lower().decode() not in (ID, OWNER)]
    bare = httpx2.Request(
        request.method, request.url, headers=headers, stream=request.stream, extensions=request.extensions
    )
    return bare, id, owner


def _one_name(given: list[str], header: str) -> str:
    if len(given) > 1:  # one may be the gateway's, and the other its user's
        raise SettingError(f"{header} was given twice")
    return name_from(given[0] if given else None, header)
