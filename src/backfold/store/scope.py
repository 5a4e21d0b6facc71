"""Whose rows a request may reach, and what a named conversation's row is called."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from backfold.store.store import Mark, Store

LOCAL = b"local"  # the tenant of a coding agent's own user, whatever credential that has today
_OWNED = r"@[0-9a-f]{24}"


class Scope(Struct, frozen=True):
    """One id, or else a tenant, whose conversations are recognised by content."""

    tenant: bytes | None = None  # a hash of credentials, which is stored only salted
    id: str = ""  # of the row
    shadow: bool = False
    owner: str = ""  # stored only salted, too
    name: str = ""  # the id that the application gave

    @classmethod
    def named(cls, name: str, owner: str, tenant: bytes | None = None, branch: str = "") -> Scope:
        """With no owner the row has the name itself, as a `Session` has. No name can spell another's row."""
        id = f"{name}/{branch}" if branch else name
        if owner or tenant:
            id += "@" + sha256(ascii((owner, tenant)).encode()).hexdigest()[:24]
        elif re.search(_OWNED, id):
            id += "@"
        return cls(tenant, id, owner=owner, name=name)

    def is_of(self, name: str, owner: str) -> bool:
        """An empty name stands for all of that owner's."""
        return owner == self.owner and name in ("", self.name)

    def hashed_names(self, store: Store) -> tuple[bytes | None, bytes | None]:
        """The columns `owner` and `name`, by which the rows to delete are found."""
        owner = store.salted(ascii(("owner", self.owner)).encode()) if self.owner else None
        return owner, store.salted(ascii(("name", self.owner, self.name)).encode()) if self.name else None

    def keys(self, store: Store) -> Callable[[bytes], bytes]:
        """Keys are hashed with their scope, so no request can reach another scope's rows."""
        whose = b"id:" + self.id.encode() if self.id else (self.tenant or b"") + self.owner.encode()
        secret = store.salted(whose + b"shadow" if self.shadow else whose)
        return lambda key: sha256(secret + key).digest()[:20]

    def marks(self, places: Mapping[bytes, int], store: Store) -> list[tuple[int, Mark]]:
        """The marks on any of these keys, each with the position that `places` gives its key."""
        stored = dict(zip(map(self.keys(store), places), places.values(), strict=True))
        return [(stored[mark.key], mark) for mark in store.marks(list(stored))]
