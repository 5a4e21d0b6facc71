"""`Client`: all that backfold knows of one coding agent. Only its name is required."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from msgspec import Struct

from backfold.clients.kinds import MarkerKind
from backfold.providers.models import Window
from backfold.providers.plain import Json

Headers = Mapping[str, str]
# A rule takes a request's model and headers. It gives the window that the client believes in, with the
# size of prompt at which the client compacts by itself.
LimitRule = Callable[[str, Headers], Window | None]


class Marker(Struct, frozen=True):
    """A piece of text that a client writes into conversations. Its owner is the `Client` that lists it."""

    kind: MarkerKind
    example: str
    pattern: str = ""  # a regular expression; without one, the marker is its example, word for word

    @property
    def regex(self) -> str:
        return self.pattern or re.escape(self.example)


class Login(Struct, frozen=True):
    """What a request shows of how its sender has signed in."""

    tokens: tuple[str, ...]
    claims: tuple[Json, ...]  # what those tokens say of themselves, unverified
    headers: Headers = {}
    host: str = ""
    path: str = ""
    has_key: bool = False  # it has an API key or a cloud's credential
    code_assist: bool = False  # it goes to Google's Code Assist API


class Subscription(Struct, frozen=True):
    name: str
    is_used_by: Callable[[Login], object]


class LogFolder(Struct, frozen=True):
    """A place where a client keeps its logs."""

    variable: str  # names the client's folder
    default: str  # that folder, from the home folder, if the variable is not set
    subfolder: str
    files: str  # a glob pattern
    skipped: tuple[str, ...] = ()  # the starts of the names of files that are no main conversation


class Client(Struct, frozen=True, eq=False):
    name: str
    markers: tuple[Marker, ...] = ()

    user_agent: str = ""  # a pattern for the start of that header
    own_header: str = ""  # a header that only this client sends; it counts for more than the user agent
    subagent_header: str = ""  # a header that it sends only for a subagent
    session_header: str = ""  # a header with the id by which a conversation is resumed
    usual_limit: LimitRule | None = None  # for a proxy that cannot see the client's settings
    subscription: Subscription | None = None

    command: str = ""  # the program's name, by which `backfold run` knows it
    log_folders: tuple[LogFolder, ...] = ()
    # These parts are named as "module:NAME", and are imported only when a command needs them.
    log: str = ""  # a `logs.LogReader`
    launcher: str = ""  # a `launching.Launcher`
