"""Whose request it is, when an SDK adds the credentials only after the relay has seen it.

A front works that out from the SDK's client, and attaches it to the request. Only hashes are kept.
"""

from __future__ import annotations

import os
import re
from base64 import b32decode
from hashlib import sha256
from types import MappingProxyType
from typing import NamedTuple

import httpx2

_EXTENSION = "backfold_account"
# The attributes in which the Anthropic SDK's sources of tokens keep one another.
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
    kin: bytes | None = None  # the same for the next temporary credential; see `upstream.kin`

    @classmethod
    def of(cls, identity: object, lasting: object = None) -> Account:
        """Both arguments are plain data. `lasting` is what the next credential will have too, if anything."""
        return cls(_hash(identity), _hash(lasting) if lasting else None)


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
    owner = getattr(source, "__self__", source)  # of a method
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
    """The secret counts too, since anyone may know a key's id.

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
