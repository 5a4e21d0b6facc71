"""What a message means, whatever its wire format. The rest of backfold sees only this.

The types come first. The functions after them read what gateways carry from one format into another:
unknown blocks, cache markers, and blocks that load tools.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from backfold.providers.models import Window
from backfold.providers.plain import Json, dumps, fields, get, items, without

Marker = tuple[str, object]  # a cache marker's field and value
Role = Literal["system", "user", "model"]
Kind = Literal["text", "call", "result", "reasoning", "media", "other"]

MARKERS = ("cache_control", "prompt_cache_breakpoint")
_MAY_HOLD_MARKER = (*MARKERS, "output")
_MAY_LOAD_TOOLS = ("tool_result", "tool_search_tool_result", "tool_search_tool_search_result")


class Media(Struct, frozen=True):
    """An image, document, sound or video. Its encoding is never measured as text."""

    mime: str
    data: str | bytes = b""  # base64 text or raw bytes; empty when the provider fetches it
    source: str = ""  # a URL or file id
    detail: str = ""
    name: str = ""  # its file name or title; keys leave it out


# A request can have very many parts and messages, and they form no cycles, so the collector skips them.
class Part(Struct, gc=False):
    kind: Kind
    text: str = ""
    name: str = ""  # the tool's, or that of an attachment that is read as text
    id: str = ""  # the call's
    media: tuple[Media, ...] = ()
    slot: int = 0  # the position in the wire message's own list
    failed: bool = False
    fixed: bool = False  # a result that must not be edited
    collapsed: bool = False  # a result that the client says it has cut down
    hidden: int = 0  # tokens that the provider reads out of encrypted content
    tokens: int = 0  # filled in by the core
    stays_open: bool = False  # of a call or a result: the call may be answered in any later round
    program: str = ""  # of a call that the model's code made: the id of the call that runs the code
    keyed: Part | None = None  # The key is made from this older reading, so that stored keys stay valid.


class Message(Struct, gc=False):
    """Tool results have the role "user": they are what the model is answered with."""

    role: Role
    parts: list[Part]
    marker: Marker | None = None  # its first cache marker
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
        """Whether the user begins a new turn here. Text beside tool results does not end the model's."""
        return self.spoken and all(part.kind != "result" for part in self.parts)


class Envelope(Struct, frozen=True):
    """Everything about a request but its messages."""

    model: str = ""
    system: object = None
    tools: object = None
    output_limit: int = 0
    window: Window | None = None  # where the request or its server sets it, and not the model
    user: str = ""  # the end user, as the application names them
    binds_reasoning: bool = False  # an edit invalidates the reasoning after it
    needs_lead: bool = False  # a follower is rejected without its reasoning
    # Some servers count a budget down over the messages. This takes tokens off the budget that a body states.
    spend: Callable[[dict[str, Any], int], dict[str, Any]] | None = None


def merged(parts: list[Part], call_id: str) -> Part:
    """One tool result that holds the text and the media of all these parts."""
    text = "\n".join(part.text for part in parts if part.text)
    return Part("result", text, id=call_id, media=tuple(media for part in parts for media in part.media))


def unknown(block: Json) -> Part:
    """A block that passes through. It counts as its JSON, less anything encoded."""
    hidden = 0

    def readable(value: Any, key: str = "") -> Any:
        nonlocal hidden
        if isinstance(value, dict):
            return {name: readable(item, str(name)) for name, item in value.items() if name not in MARKERS}
        if isinstance(value, list):
            return [readable(item, key) for item in value]
        if isinstance(value, str) and len(value) > 200 and key.startswith("encrypted"):
            hidden += sealed_tokens(value)
            return ""
        if isinstance(value, str) and len(value) > 2000 and " " not in value[:2000]:
            hidden += min(len(value) // 4, 1500)  # This is most likely encoded media.
            return value[:64]
        return value

    text = dumps(readable(block))
    return Part("other", text, hidden=hidden)


def sealed_tokens(encrypted: Any) -> int:
    """The tokens in encrypted text, which is base64 of the text and an envelope of about constant size."""
    return max(0, (len(encrypted) * 3 // 4 - 650) // 5) if isinstance(encrypted, str) else 0


def thinking_part(text: Any, signature: Any, redacted: Any) -> Part:
    """A signature is base64 of the whole thinking, however little of it is shown, and a small envelope."""
    signed = max(0, (len(signature) * 3 // 4 - 175) * 2 // 9) if isinstance(signature, str) else 0
    return Part("reasoning", str(text or ""), hidden=sealed_tokens(redacted) or signed)


def markers(value: Any) -> Json:
    """The first cache marker on a message or block, or within its content."""
    found = fields(value) or {}
    for inner in (*items(found.get("content")), *items(found.get("output"))):
        if nested := markers(inner):
            return nested
    return {name: found[name] for name in MARKERS if found.get(name)}


def marker_of(message: Json) -> Marker | None:
    if (
        type(message) is dict
        and message.keys().isdisjoint(_MAY_HOLD_MARKER)
        and type(message.get("content")) is not list
    ):
        return None  # Most messages have none, and this tells it quickly.
    return next(iter(markers(message).items()), None)


def unmarked(value: Any) -> Any:
    """A message, block or tool without its cache markers."""
    if not markers(value):
        return value
    bare = without(value, *MARKERS)
    for name in ("content", "output"):
        if isinstance(bare.get(name), list):
            bare[name] = [unmarked(inner) for inner in bare[name]]
    return bare


def loaded_by(block: Any) -> tuple[str, ...]:
    """The names of the tools that a block, or a list of blocks, makes available from there on."""
    if isinstance(block, list):
        return tuple(name for inner in block for name in loaded_by(inner))
    kind = block.get("type") if isinstance(block, dict) else None
    if kind in _MAY_LOAD_TOOLS:
        return loaded_by(block.get("content") or block.get("tool_references"))
    if kind == "tool_reference":
        return (str(block["tool_name"]),) if block.get("tool_name") else ()
    if kind == "mcp_tool_listing":
        return names_of(block.get("tools"), f"{block.get('mcp_server_name')}.")
    return names_of(block.get("tools")) if kind == "tool_search_output" else ()


def names_of(tools: Any, prefix: str = "") -> tuple[str, ...]:
    """The names of these tools. A tool in a namespace is named as `namespace.tool`."""
    names: list[str] = []
    for tool in items(tools):
        name = f"{prefix}{get(tool, 'name') or get(tool, 'function', 'name') or get(tool, 'type')}"
        names += names_of(get(tool, "tools"), f"{name}.") or [name]
    return tuple(names)
