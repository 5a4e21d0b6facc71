"""HTTP bodies: their encodings, their JSON, and the limits on both."""

from __future__ import annotations

import gzip
import io
import json
import zlib
from collections.abc import Callable
from typing import Any

import msgspec
import zstandard

from backfold.errors import NestingError

MAX_BODY = 64 << 20
LIGHT, LIGHT_PACKED = 1 << 20, 32 << 10  # bytes that are decoded in a few milliseconds
_READABLE = ("", "identity", "gzip", "x-gzip", "deflate", "zstd")


class TooLargeError(Exception):
    def __str__(self) -> str:
        return f"the request is larger than {MAX_BODY >> 20} MiB"


def request_of(raw: bytes, encoding: str) -> tuple[Any, int]:
    """A request's JSON, or None if it cannot be read; and its size once decompressed."""
    data = inflated(raw, encoding)
    return (None, 0) if data is None else (loads(data), len(data))


def inflated(data: bytes, encoding: str) -> bytes | None:
    """None if it cannot be read. It never holds much more than `MAX_BODY`, whatever the data claims."""
    try:
        if encoding == "zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True)
            data = _bounded(reader.read)
        elif encoding in ("gzip", "x-gzip"):
            data = _bounded(gzip.GzipFile(fileobj=io.BytesIO(data)).read)
        elif encoding == "deflate":
            data = zlib.decompressobj().decompress(data, MAX_BODY + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        return None
    if len(data) > MAX_BODY:
        raise TooLargeError
    return data if encoding in _READABLE else None


def _bounded(read: Callable[[int], bytes]) -> bytes:
    pieces, size = [], 0
    while piece := read(1 << 20):
        if (size := size + len(piece)) > MAX_BODY:
            raise TooLargeError
        pieces.append(piece)
    return b"".join(pieces)


def readable(accepted: str) -> str:
    """An Accept-Encoding header with only what `inflater` can read."""
    names = (name.strip() for name in accepted.split(","))
    return ", ".join(name for name in names if name.partition(";")[0].strip() in _READABLE) or "identity"


def inflater(encoding: str) -> Callable[[bytes], bytes]:
    """For a response that arrives in pieces."""
    if encoding == "zstd":
        return zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress
    if encoding in ("gzip", "x-gzip", "deflate"):
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress
    return bytes


def loads(data: bytes) -> Any:
    """None if it is not JSON."""
    try:
        try:
            return msgspec.json.decode(data)
        except ValueError:  # it refuses the lone surrogates that clients do send
            return json.loads(data, parse_constant=int)
    except RecursionError:
        raise NestingError("the request is nested too deeply") from None
    except ValueError:
        return None


def dumps(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(
            "utf-8", "backslashreplace"
        )
