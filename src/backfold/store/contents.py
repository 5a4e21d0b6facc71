"""How contents are compressed.

Each stands alone, as zlib wrote it, except for folds. A fold repeats most of the one before, so it is stored
as a delta: a mark, the length of its chain, the hash of its base, and a zstd frame that refers to that base.
The base is a fold of the same conversation, and is deleted only together with it.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from zstandard import DICT_TYPE_RAWCONTENT, ZstdCompressionDict, ZstdCompressor, ZstdDecompressor, ZstdError

Fetch = Callable[[Sequence[bytes]], Mapping[bytes, bytes]]  # the stored rows with these hashes

_DELTA = b"\1"  # no zlib stream starts so
_BASE = slice(2, 22)
_LONGEST_CHAIN = 9  # each delta costs a restart one more read, and is lost with any fold before it
_LARGE = 1 << 20  # bytes; from here on, speed matters more than size

# What short messages have in common, for zlib to refer to. Stored ones cannot be read without these bytes.
_USUAL = (
    b'{"format":"gemini","key":"","message":{"role":"model","parts":[{"text":"","thought":true},'
    b'{"functionCall":{"name":"","args":{"thoughtSignature":"{"functionResponse":{"id":"","response":'
    b'{"output":"{"format":"responses","key":"","message":{"type":"reasoning","summary":[],'
    b'"encrypted_content":"{"type":"function_call_output","call_id":"call_","output":"{"format":"openai",'
    b'"tool_calls":[{"id":"call_","type":"function","function":{"name":"","arguments":"'
    b'{"role":"tool","tool_call_id":"{"type":"thinking","thinking":"","signature":"'
    b'{"role":"assistant","content":[{"type":"text","text":""},{"type":"tool_use","id":"toolu_01","name":"",'
    b'"input":{"command":"","file_path":"{"format":"anthropic","key":"","message":{"role":"user","content":'
    b'[{"type":"tool_result","tool_use_id":"toolu_01","content":"","is_error":false}]}}'
)


class DamagedRecordError(ValueError):
    """One record cannot be read. The rest of the store may be sound."""


def alone(data: bytes) -> bytes:
    packing = zlib.compressobj(6 if len(data) < _LARGE else 3, zdict=_USUAL)
    return packing.compress(data) + packing.flush()


def unpacker() -> zlib._Decompress:
    """Opens a content that stands alone, also one of version 1."""
    return zlib.decompressobj(zdict=_USUAL)


def delta(data: bytes, base: bytes, fetch: Fetch) -> bytes:
    """The content as a change to the one with the hash `base`. It stands alone if that one cannot serve."""
    stored = fetch([base]).get(base)
    with suppress(DamagedRecordError):
        known = _opened(stored, fetch, _LONGEST_CHAIN)
        if stored and (chain := stored[1] if stored[:1] == _DELTA else 0) < _LONGEST_CHAIN:
            frame = ZstdCompressor(6, _dictionary(known), write_checksum=True).compress(data)
            return _DELTA + bytes([chain + 1]) + base + frame
    return alone(data)


def read(hashes: Sequence[bytes], fetch: Fetch) -> list[bytes]:
    rows = fetch(hashes)
    return [_opened(rows.get(hash), fetch, _LONGEST_CHAIN) for hash in hashes]


def _opened(stored: bytes | None, fetch: Fetch, most_deltas: int) -> bytes:
    with suppress(TypeError, zlib.error, ZstdError):
        if stored and stored[:1] != _DELTA:
            data = (unpacking := unpacker()).decompress(stored)
            if unpacking.eof:
                return data
        elif stored and most_deltas:
            base = _opened(fetch([stored[_BASE]]).get(stored[_BASE]), fetch, most_deltas - 1)
            # As a stream, so that a damaged header cannot ask for any amount of memory.
            stream = ZstdDecompressor(_dictionary(base)).decompressobj()
            data = stream.decompress(stored[_BASE.stop :])
            if stream.eof:
                return data
    raise DamagedRecordError("a stored text is missing or damaged")


def _dictionary(base: bytes) -> ZstdCompressionDict:
    return ZstdCompressionDict(base, DICT_TYPE_RAWCONTENT)
