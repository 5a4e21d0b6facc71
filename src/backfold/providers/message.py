"""What a message means, whatever its wire format. The rest of backfold sees only this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from backfold.providers.models import Window

Marker = tuple[str, object]  # a cache marker's field and value
Role = Literal["system", "user", "model"]
Kind = Literal["text", "call", "result", "reasoning", "media", "other"]


class Media(Struct, frozen=True):
    """An image, document, sound or video. Its encoding is never measured as text."""

    mime: str
    data: str | bytes = b""  # base64 text or raw bytes; empty when the provider fetches it
    source: str = ""  # a URL or file id
    detail: str = ""


# A request can have very many parts and messages, and they form no cycles, so the collector skips them.
class Part(Struct, gc=False):
    kind: Kind
    text: str = ""
    name: str = ""  # the tool's
    id: str = ""  # the call's
    media: tuple[Media, ...] = ()
    slot: int = 0  # the position in the wire message's own list
    failed: bool = False
    fixed: bool = False  # a result that must not be edited
    collapsed: bool = False  # a result that the client cut down, and said so
    hidden: int = 0  # tokens that the provider reads out of encrypted content
    tokens: int = 0  # filled in by the core
    stays_open: bool = False  # of a call or a result: the call may be answered in any later round
    program: str = ""  # of a call that the model's code made: the id of the call that runs the code
    keyed: Part | None = None  # what its key is made from instead, so that stored keys stay valid


class Message(Struct, gc=False):
    """Tool results have the role "user": they are what the model is answered with."""

    role: Role
    parts: list[Part]
    marker: Marker | None = None  # its first
    author: str = ""  # the speaker's name
    signed: bool = False  # holds reasoning that the provider ties to what is around it
    follower: bool = False  # needs the signed reasoning of an earlier message, unless it has its own
    settings: bool = False  # changes tools or settings from here on
    expired: bool = False  # a system message that the model sees for one turn only
    compaction: bool = False  # the server's own summary of everything before it
    loads: tuple[str, ...] = ()  # the tools that the model can call only while this message is in view

    @property
    def spoken(self) -> bool:
        """Whether the user's side sent more than tool results."""
        return self.role == "user" and any(part.kind in ("text", "media") for part in self.parts)

    @property
    def starts_turn(self) -> bool:
        """Text beside tool results does not end the model's turn."""
        return self.spoken and all(part.kind != "result" for part in self.parts)


class Envelope(Struct, frozen=True):
    """Everything about a request but its messages."""

    model: str = ""
    system: object = None
    tools: object = None
    output_limit: int = 0
    window: Window | None = None  # where the request or its server sets it, and not the model
    user: str = ""  # the end user, as the application names them
    server_held: bool = False  # the request carries only the newest messages
    binds_reasoning: bool = False  # an edit invalidates the reasoning after it
    needs_lead: bool = False  # a follower is rejected without its reasoning
    # Where the server counts a budget down over the messages: takes tokens off the one that a body states.
    spend: Callable[[dict[str, Any], int], dict[str, Any]] | None = None


class Answer(Struct, frozen=True):
    """A model's reply to a summary call."""

    text: str
    stop: Literal["done", "cut_off", "refused"]
    calls: bool = False  # the model called a tool


class Api(Struct, frozen=True):
    """Where a format's own provider is, and the variables that override it."""

    url: str
    url_variable: str
    key_variables: tuple[str, ...]
    token_variable: str = ""  # the one of those whose value is sent as a bearer token
    needs_key: bool = True
