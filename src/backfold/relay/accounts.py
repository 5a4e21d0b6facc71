"""Whose request it is. Conversations are shared only within one `tenant`, and only hashes are kept.

Usually the credentials in the request decide that. Some SDKs add them only after the relay has seen the
request, so a front works out an `Account` from the SDK's client and attaches that. When a token rotates, the
tenant changes, and `token_subject` says where to look for the conversations of the last one.
"""

from __future__ import annotations

import os
import re
from base64 import b32decode, urlsafe_b64decode
from hashlib import sha256
from types import MappingProxyType
from typing import NamedTuple

import httpx2

from backfold.errors import NestingError
from backfold.providers.plain import Json, decode_json

_CREDENTIAL = re.compile(
    r"(?!.*(?:idempotency|cache|trace|request))(?:.*[-_])?"
    r"(?:auth|authorization|(?:api)?key|token|secret|organization|project|account)(?:[-_]id)?"
)
_JWT = re.compile(r"eyJ[\w-]*\.([\w-]+)\.[\w-]+", re.ASCII)
_SUBJECT = ("iss", "tid", "oid", "sub")
_EXTENSION = "backfold_account"
# The Anthropic SDK wraps one source of tokens in another, under these attributes.
_INNER = ("_token_cache", "_provider", "_async_provider")
# For each SDK, the attributes that say whose tokens a source fetches. They outlast a token's renewal.
_NAMING = MappingProxyType(
    {
        "anthropic": ("_federation_rule_id", "_service_account_id", "_workspace_id", "_profile", "_token"),
        "botocore": ("_cache_key",),  # a hash of the role that is assumed
        "aiobotocore": ("_cache_key",),
        "google": ("service_account_email", "refresh_token", "_subject"),
        "httpx2": ("_auth_header",),
    }
)


class Account(NamedTuple):
    tenant: bytes
    token_subject: bytes | None = None  # the same for the next temporary credential

    @classmethod
    def of(cls, identity: object, lasting: object = None) -> Account:
        """Both arguments are plain data. `lasting` is what the next credential will have too, if anything."""
        return cls(_hash(identity), _hash(lasting) if lasting else None)


def tenant(request: httpx2.Request, header: str | None) -> bytes:
    """A hash of the upstream and the credentials. A gateway's `header` replaces those, if it is there."""
    named = request.headers.get_list(header) if header else None
    who = ("named", named) if named and any(named) else credentials(request)
    account = attached(request)
    return sha256(repr((request.url.netloc, who)).encode() + (account.tenant if account else b"")).digest()


def token_subject(request: httpx2.Request, header: str | None) -> bytes | None:
    """What stays of a tenant when its token rotates. It proves nothing: it only narrows where to look."""
    if account := attached(request):
        shown = repr(("kin", request.url.netloc, credentials(request))).encode()
        return account.token_subject and sha256(shown + account.token_subject).digest()
    holder = None if header and request.headers.get(header) else claimed_holder(request)
    if holder is None:
        return None
    others = [pair for pair in credentials(request) if pair[0] != "authorization"]
    return sha256(repr(("kin", request.url.netloc, holder, others)).encode()).digest()


# Credentials in the request


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.fullmatch(name.lower()))


def credentials(request: httpx2.Request) -> list[tuple[str, str]]:
    pairs = (*request.headers.multi_items(), *request.url.params.multi_items())
    found = sorted((name, value) for name, value in pairs if _CREDENTIAL.fullmatch(name))
    # Cookies count only when there is no key. Beside a key they are a load balancer's, and keep changing.
    return found or [pair for pair in pairs if pair[0] == "cookie"]


def secrets_of(request: httpx2.Request) -> list[str]:
    return [value.rpartition(" ")[2] for _, value in credentials(request)]


def is_signed(request: httpx2.Request) -> bool:
    """Whether it has AWS's SigV4 signature, which covers the body and differs for each request."""
    signed = request.headers.get("authorization", "").startswith("AWS4-")
    return signed or "X-Amz-Signature" in request.url.params


def claimed_holder(request: httpx2.Request) -> str | None:
    """Whose token this claims to be. Anyone can forge that, so it may only narrow a search."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return None
    if token.startswith("ya29."):  # Google's tokens are opaque, but it checks each against this project.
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
        claims = decode_json(urlsafe_b64decode(jwt[1] + "=="))
    except (ValueError, NestingError):
        return {}
    return claims if isinstance(claims, dict) else {}


# Credentials that an SDK adds later


def attach(request: httpx2.Request, account: Account | None) -> None:
    if account:
        request.extensions[_EXTENSION] = account


def attached(request: httpx2.Request) -> Account | None:
    account: Account | None = request.extensions.get(_EXTENSION)
    return account


def holder_of(source: object, client: object) -> object:
    """Plain data that tells one source of tokens from another, and stays the same when its token rotates.

    A source that does not say whose tokens it fetches, such as an application's function, gets a random mark.
    That lasts as long as the object does, or as `client` does if the object cannot take an attribute.
    """
    for name in _INNER:
        if _sdk_of(source) == "anthropic" and (inner := getattr(source, name, None)) is not None:
            return holder_of(inner, client)
    owner = getattr(source, "__self__", source)  # A method stands for its object.
    named = getattr(getattr(owner, "_refresh_using", None), "__self__", owner)  # botocore's fetcher
    values = (getattr(named, name, None) for name in _NAMING.get(_sdk_of(named), ()))
    if any(names := [value if isinstance(value, str) else None for value in values]):
        return names
    marks = vars(owner if hasattr(owner, "__dict__") and not isinstance(owner, type) else client)
    # A copy of the object must not share its mark, so the key is its address, which the value keeps in use.
    _, mark = marks.setdefault(f"_backfold_{id(owner)}", (owner, os.urandom(16).hex()))
    return mark, getattr(source, "__name__", "")


def aws_account_of(access_key: object) -> int | None:
    """The number of the account that a temporary key claims to be of, which is encoded in the key's id."""
    if not (isinstance(access_key, str) and re.fullmatch("ASIA[A-Z2-7]{16}", access_key)):
        return None
    return (int.from_bytes(b32decode(access_key[4:])[:6]) & 0x7FFF_FFFF_FF80) >> 7


def aws_keys(place: object, access_key: object, secret_key: object, *, from_environment: bool) -> Account:
    """The account of a pair of AWS keys. The secret counts too, since anyone may know a key's id.

    Temporary keys in the environment, as on Lambda, are the process's own role's, and so their account is
    the tenant. Those that an application passes may be of a role for each of its customers.
    """
    number = aws_account_of(access_key)
    if number and from_environment:
        return Account.of((place, number))
    return Account.of((place, access_key, secret_key), number and (place, number))


def _sdk_of(source: object) -> str:
    return type(source).__module__.partition(".")[0]


def _hash(value: object) -> bytes:
    return sha256(ascii(value).encode()).digest()
