"""HTTP bodies: their encodings, their JSON, and the limits on both."""

from __future__ import annotations

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import msgspec
import zstandard

from backfold.errors import NestingError

MAX_BODY = 64 << 20
MAX_VALUES = 500_000  # JSON is decoded in one call, during which no other request is served
LIGHT, LIGHT_PACKED = 1 << 20, 32 << 10  # bytes that are decoded in a few milliseconds
_VALUE_BYTES = 60  # one JSON value costs about as much work as this many bytes of text
_SAMPLE = 97  # to estimate the number of values, one byte in this many is looked at
_PIECE = 256 << 10
_READABLE = ("", "identity", "gzip", "x-gzip", "deflate", "zstd")


class TooLargeError(Exception):
    def __init__(self, limit: str = f"{MAX_BODY >> 20} MiB") -> None:
        super().__init__(f"the request is larger than {limit}")


def request_of(raw: bytes, encoding: str) -> tuple[Any, int]:
    """A request's JSON, or None if it cannot be read; and its size, allowing for many small values."""
    data = inflated(raw, encoding)
    if data is None:
        return None, 0
    if len(data) > 2 * MAX_VALUES and any(count > MAX_VALUES for count in accumulate(_values(data))):
        raise TooLargeError(f"{MAX_VALUES:,} JSON values")
    return loads(data), max(len(data), _VALUE_BYTES * _SAMPLE * data[: 2 * LIGHT : _SAMPLE].count(b","))


def _values(data: bytes) -> Iterator[int]:
    """Yields about how many JSON values each piece has, by counting commas and brackets outside strings."""
    in_string, escaped = False, False
    for start in range(0, len(data), _PIECE):
        piece = data[start + escaped : start + _PIECE].replace(b"\\\\", b"").replace(b'\\"', b"")
        runs = piece.split(b'"')
        outside = b"".join(runs[in_string::2])
        in_string, escaped = in_string == len(runs) % 2, piece.endswith(b"\\")
        yield sum(map(outside.count, (b",", b"[", b"{")))


def inflated(data: bytes, encoding: str) -> bytes | None:
    """Decompresses a body, or returns None. It never holds much more than `MAX_BODY` in memory."""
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
    """A function that decompresses a response piece by piece."""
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
        except ValueError:  # msgspec refuses the lone surrogates that clients do send
            return json.loads(data, parse_constant=int)
    except RecursionError:
        raise NestingError("the request") from None
    except ValueError:
        return None


def dumps(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(
            "utf-8", "backslashreplace"
        )
