"""What stays the same when a caller's access token is replaced by the next one."""

from __future__ import annotations

import re
from base64 import urlsafe_b64decode

import httpx2

from backfold.errors import NestingError
from backfold.providers.plain import Json
from backfold.relay import bodies

_JWT = re.compile(r"eyJ[\w-]*\.([\w-]+)\.[\w-]+", re.ASCII)
_SUBJECT = ("iss", "tid", "oid", "sub")


def claimed_holder(request: httpx2.Request) -> str | None:
    """Whose token this claims to be. Anyone can forge that, so it may only narrow a search."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return None
    if token.startswith("ya29."):  # Google's are opaque, but it checks each against the path's project
        project = re.search(r"/projects/[^/]+", request.url.path)
        return project[0] if project else None
    return subject_of(token)


def subject_of(token: str) -> str | None:
    """Whom a JWT claims to be issued to."""
    claims = claims_of(token)
    if not (claims.get("oid") or claims.get("sub")):
        return None
    return ascii([claims.get(name) for name in _SUBJECT])


def claims_of(token: str) -> Json:
    """What a JWT says, unverified. Any other token says nothing."""
    if not (jwt := _JWT.fullmatch(token)):
        return {}
    try:
        claims = bodies.loads(urlsafe_b64decode(jwt[1] + "=="))
    except (ValueError, NestingError):
        return {}
    return claims if isinstance(claims, dict) else {}
