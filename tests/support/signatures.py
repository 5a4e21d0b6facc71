"""Test signatures. Each carries what it was made from, so checking one needs no stored state."""

import hashlib
import json
from typing import NamedTuple

from support.models import binds_thinking

# Letters and digits only, 64 in all: valid in both base64 alphabets, as Gemini's SDK decodes signatures.
MARK = "TestSig0"
BLANK = "0" * 16
THINKING = ("thinking", "redacted_thinking")


class Signature(NamedTuple):
    text: str  # digest of the signed text
    prefix: str  # digest of system, tools and earlier messages; BLANK if the model does not bind
    previous: str  # digest of the newest thinking block that the model saw
    seen: int  # how many thinking blocks it saw
    position: int  # place among the thinking blocks of its own message


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _bare(block):
    block = {key: value for key, value in block.items() if key != "cache_control"}
    if block.get("type") == "tool_result":
        block["content"] = [_bare(inner) for inner in blocks_of(block.get("content"))]
    return block


class Prefix:
    """A running digest of an Anthropic request.

    Thinking is tracked beside the digest, because dropping the oldest blocks is not an edit.
    """

    def __init__(self, body):
        system = [_bare(block) for block in blocks_of(body.get("system") or [])]
        self.digest = digest([system, [_bare(tool) for tool in body.get("tools") or []]])
        self.previous = BLANK
        self.seen = 0

    def add(self, message):
        # Block by block, since the provider merges neighbours of one role.
        for block in blocks_of(message.get("content")):
            if block.get("type") in THINKING:
                self.previous = digest(_bare(block))
                self.seen += 1
            else:
                self.digest = digest([self.digest, message["role"], _bare(block)])
        if message["role"] == "system" and message.get("output_config"):
            self.digest = digest([self.digest, message["output_config"]])

    def admits(self, signature):
        unbroken = self.seen == 0 or (self.previous == signature.previous and self.seen <= signature.seen)
        return signature.prefix == BLANK or (signature.prefix == self.digest and unbroken)


def sign(body, thinking_text, position=0):
    """The signature for thinking produced in answer to `body`. Opaque blocks sign the empty text."""
    bound, previous, seen = BLANK, BLANK, 0
    if binds_thinking(body.get("model")) and "messages" in body:
        prefix = Prefix(body)
        for message in body["messages"]:
            prefix.add(message)
        bound, previous, seen = prefix.digest, prefix.previous, prefix.seen
    return f"{MARK}{digest(thinking_text)}{bound}{previous}{seen:06d}{position:02d}"


def is_ours(signature):
    return isinstance(signature, str) and signature.startswith(MARK)


def verify(signature, text):
    """The fields of one of our signatures, or None if it is damaged or was made for another text."""
    if len(signature) != 64 or not signature[56:].isdigit() or signature[8:24] != digest(text):
        return None
    return Signature(
        signature[8:24], signature[24:40], signature[40:56], int(signature[56:62]), int(signature[62:])
    )


def linked_id(kind, group, index=0):
    """A Responses item id that names the reasoning item it was generated with."""
    return f"{kind}_{MARK}{group}_{index}"


def group_of(item):
    _, found, rest = (item.get("id") or "").partition(f"_{MARK}")
    return rest.rpartition("_")[0] if found else None
