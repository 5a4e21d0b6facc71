"""What a log says of each reply: when it came, what it used, and whether the client had just compacted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import MappingProxyType

from msgspec import Struct, field

from backfold.clients import compaction
from backfold.clients.logs import origin
from backfold.providers.plain import Json, get, items, positive

_CODEX_USABLE = 0.95  # Codex logs this share of the window


class Reply(Struct):
    marks: list[str] = field(default_factory=list)  # its calls' ids and the starts of its texts
    at: float | None = None  # seconds since 1970
    model: str = ""
    prompt: int = 0  # tokens, cached or not; 0 if the log does not say
    cached: int | None = None
    output: int = 0
    hour_cache: bool = False  # it wrote to a cache that lasts an hour
    window: int = 0  # that the client believed in
    compacted: bool = False  # by the client, since the reply before
    by_hand: bool = False  # and the user had asked for that


def mark(value: object) -> str:
    """How a reply is found again in the request that was made of the log."""
    return value[:200].strip()[:80] if isinstance(value, str) else ""


def replies(client: str | None, records: list[Json]) -> tuple[Reply, ...]:
    reader = _READERS.get(client or "")
    return tuple(reader(records)) if reader else ()


def _claude(records: list[Json]) -> Iterator[Reply]:
    found: dict[str, Reply] = {}
    coming = Reply()
    for number, record in enumerate([one for one in records if not one.get("isSidechain")] or records):
        message = record.get("message")
        if record.get("subtype") == "compact_boundary" or record.get("isCompactSummary"):
            coming.compacted = True
            coming.by_hand |= get(record, "compactMetadata", "trigger") == "manual"
        if record.get("type") != "assistant" or get(message, "model") == "<synthetic>":
            continue
        reply = found.setdefault(str(get(message, "id") or number), coming)
        if reply is coming:
            reply.at, reply.model, coming = _time(record), _text(get(message, "model")), Reply()
        content, usage = get(message, "content"), get(message, "usage")
        reply.marks += [mark(get(block, "id") or get(block, "text")) for block in items(content)]
        reply.marks.append(mark(content))
        names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        if prompt := sum(positive(get(usage, name)) for name in names):
            reply.prompt, reply.cached = prompt, _stated(get(usage, names[2]))
        reply.output = max(reply.output, positive(get(usage, "output_tokens")))
        reply.hour_cache |= bool(positive(get(usage, "cache_creation", "ephemeral_1h_input_tokens")))
    return iter(found.values())


def _codex(records: list[Json]) -> Iterator[Reply]:
    """A count follows its reply's items, or in older logs stands just before them, and may be repeated."""
    found: list[Reply] = []
    coming, model, total, speaking = Reply(), "", None, False
    for record in records:
        kind, payload = record.get("type"), record.get("payload")
        item, info = str(get(payload, "type")), get(payload, "info")
        if kind == "turn_context":
            model = _text(get(payload, "model")) or model
        elif kind == "compacted":
            coming, speaking = Reply(compacted=True), False
        elif kind == "response_item" and item != "ghost_snapshot":
            by_model = not item.endswith("_output") and get(payload, "role") in (None, "assistant")
            if by_model and not speaking:
                coming.at, coming.model = _time(record), model
                found.append(coming)
                coming = Reply()
            if speaking := by_model:
                found[-1].marks.append(mark(get(payload, "call_id") or get(payload, "content", 0, "text")))
        elif item == "token_count" and info and total != (total := get(info, "total_token_usage") or info):
            usage = get(info, "last_token_usage")
            reply = found[-1] if found and not found[-1].prompt and not coming.compacted else coming
            reply.prompt = positive(get(usage, "input_tokens"))
            reply.cached = _stated(get(usage, "cached_input_tokens"))
            reply.output = positive(get(usage, "output_tokens"))
            reply.window = round(positive(get(info, "model_context_window")) / _CODEX_USABLE)
    return iter(found)


def _gemini(records: list[Json]) -> Iterator[Reply]:
    messages = (message for record in records for message in items(record.get("messages")) or [record])
    latest = {str(one.get("id", n)): one for n, one in enumerate(messages) if get(one, "type") == "gemini"}
    for message in latest.values():
        content, tokens = message.get("content"), message.get("tokens")
        marks = [content, get(content, 0, "text"), *(get(c, "id") for c in items(message.get("toolCalls")))]
        yield Reply(
            list(map(mark, marks)),
            _time(message),
            _text(message.get("model")),
            positive(get(tokens, "input")),
            _stated(get(tokens, "cached")),
            positive(get(tokens, "output")) + positive(get(tokens, "thoughts")),
        )


def _time(record: Json) -> float | None:
    moment = origin.time([record])
    return moment.timestamp() if moment else None


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _stated(count: object) -> int | None:
    return None if count is None else positive(count)


_READERS: MappingProxyType[str, Callable[[list[Json]], Iterator[Reply]]] = MappingProxyType(
    {compaction.CLAUDE: _claude, compaction.CODEX: _codex, compaction.GEMINI: _gemini}
)
