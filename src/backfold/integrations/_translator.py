"""Translates a framework's messages into a wire format that a session reads, and a view back again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from backfold.providers import ANTHROPIC
from backfold.providers.base import Provider
from backfold.providers.plain import Json, fields, get, items


@dataclass(slots=True)
class Translated:
    source: Any  # the framework's own object
    content: object  # the source's content, kept to notice when it is replaced
    message: Json
    from_model: bool


class Translator(ABC):
    form: Provider  # the wire format

    @abstractmethod
    def entry(self, source: Any, index: int) -> Translated: ...

    @abstractmethod
    def mark(self, message: Json) -> object:
        """What a model's message says, without what changes when a framework stores and loads it."""

    @abstractmethod
    def restored(self, entries: Sequence[Translated], message: Json) -> Any:
        """Turns one message of a view back into the framework's type."""

    def entries(self, sources: Sequence[Any], known: Sequence[Translated] = ()) -> list[Translated]:
        """Translates a history. A message that is the same object as last time is not read again."""
        entries = [
            old
            if old.source is source and old.content is getattr(source, "content", None)
            else self.entry(source, index)
            for index, (source, old) in enumerate(zip(sources, known, strict=False))
        ]
        return entries + [self.entry(sources[index], index) for index in range(len(entries), len(sources))]


class BlockTranslator(Translator):
    """Translates to Anthropic's format, whatever the model. The translation is never sent.

    That format can say all that a session must know: which reasoning is signed, and which results failed
    or may not be edited.
    """

    form = ANTHROPIC

    @abstractmethod
    def read(self, source: Any) -> tuple[str, list[Json]]:
        """Returns the source's role and its content blocks."""

    @abstractmethod
    def edited(self, source: Any, before: list[Json], after: list[Json]) -> Any:
        """A copy of the source, changed as its blocks were."""

    @abstractmethod
    def user_message(self, text: str) -> Any:
        """A new user message, which holds the memory text when no user message is frozen."""

    def loads(self, source: Any) -> Sequence[str]:
        """The tools that the source loads, where its blocks do not name them."""
        return ()

    def entry(self, source: Any, index: int) -> Translated:
        role, blocks = self.read(source)
        answers = any(block["type"] == "tool_result" for block in blocks)
        name = None if answers else getattr(source, "name", None)  # the speaker's
        # An edit keeps unknown fields, so the index leads back to the source.
        message = {"role": role, "content": blocks, "index": index, "name": name}
        if loads := self.loads(source):
            message["backfold_loads"] = list(loads)
        return Translated(source, getattr(source, "content", None), message, role == "assistant")

    def mark(self, message: Json) -> object:
        return [block for block in message["content"] if block["type"] != "thinking"]

    def restored(self, entries: Sequence[Translated], message: Json) -> Any:
        if "index" not in message:
            return self.user_message(message["content"][0]["text"])
        entry = entries[message["index"]]
        if message is entry.message:
            return entry.source
        return self.edited(entry.source, entry.message["content"], message["content"])


def pieces_of(content: object) -> list[Any]:
    """For content that is a string or a list."""
    return [content] if content and isinstance(content, str) else items(content)


def merged(
    pieces: Sequence[Any], before: list[Json], after: list[Json], from_text: Callable[[str], Any]
) -> list[Any]:
    """Applies an edit of blocks to the framework's pieces: unchanged pieces stay, and new text is added.

    `before` must start with one block for each piece. `from_text` makes a piece of a string.
    """
    kept = {id(block): piece for block, piece in zip(before, pieces, strict=False)}
    added = {id(block) for block in before[len(pieces) :]}
    found = (kept.get(id(block), block.get("text", block)) for block in after if id(block) not in added)
    return [from_text(piece) if isinstance(piece, str) else piece for piece in found]


def joined(blocks: list[Json]) -> str:
    """Joins text blocks for content that was a string, since some compatible servers take nothing else."""
    return "\n\n".join(block["text"] for block in blocks if block["text"])


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def thinking(words: object, encrypted: object = None) -> Json:
    return {"type": "thinking", "thinking": words, "data": encrypted}


def call(call_id: object, name: object, arguments: object) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id: object, blocks: list[Json], *, failed: bool = False) -> Json:
    return {"type": "tool_result", "tool_use_id": call_id, "content": blocks, "is_error": failed}


def media(mime: str, data: str | bytes = "", url: str = "", name: object = None) -> Json:
    if url.startswith("data:"):
        header, _, data = url.partition(",")
        mime, url = header[5:].split(";")[0], ""
    block = {"type": "document", "source": {"media_type": mime, "data": data, "url": url}}
    return block | {"title": name} if name and isinstance(name, str) else block


def other(block: Json) -> Json:
    """Cache markers move from turn to turn, and stay on the framework's own blocks."""
    return {"type": "other"} | {key: value for key, value in block.items() if key != "cache_control"}


def tool(name: str, description: str | None, schema: object) -> Json:
    return {"name": name, "description": description, "input_schema": schema}


class Native(Translator):
    """For messages that are in a wire format already, which a session reads and edits as they are."""

    def __init__(self, form: Provider) -> None:
        self.form = form

    def entry(self, source: Any, index: int) -> Translated:
        message = fields(source) or {}
        generated = message.get("role") in ("assistant", "model") or message.get("type") == "function_call"
        return Translated(source, None, source, generated)

    def mark(self, message: Json) -> object:
        return [get(message, name) for name in ("content", "parts", "tool_calls", "call_id")]

    def restored(self, entries: Sequence[Translated], message: Json) -> Json:
        return message
