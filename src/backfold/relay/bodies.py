"""HTTP bodies in the relay: reading a request's within limits, decompressing it, and sending another.

The last functions make the responses that the relay gives in the provider's place.
"""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import accumulate
from typing import Any

import httpx2
import zstandard

from backfold.core.events import Event
from backfold.providers.plain import Json, decode_json, encode_json
from backfold.relay.channel import Channel
from backfold.relay.incoming import Incoming

HEADER = "x-backfold"
MAX_BODY = 64 << 20
MAX_VALUES = 500_000  # JSON is decoded in one call, during which no other request is served.
LIGHT, LIGHT_PACKED = 1 << 20, 32 << 10  # So many bytes are decoded in a few milliseconds.
_VALUE_BYTES = 60  # One JSON value costs about as much work as this many bytes of text.
_SAMPLE = 97  # The number of values is estimated from one byte in this many.
_SIGNS = b",[{"  # Each value follows one of these.
_PIECE = 256 << 10
_READABLE = ("", "identity", "gzip", "x-gzip", "deflate", "zstd")


class TooLargeError(Exception):
    def __init__(self, limit: str = f"{MAX_BODY >> 20} MiB") -> None:
        super().__init__(f"the request is larger than {limit}")


async def read_body(request: httpx2.Request, channel: Channel) -> bytes:
    length = request.headers.get("content-length", "")
    if length.isdigit() and int(length) > MAX_BODY:
        raise TooLargeError
    reader, chunks, size = channel.reader(request.stream), [], 0
    while chunk := await reader.read():
        if (size := size + len(chunk)) > MAX_BODY:
            raise TooLargeError
        chunks.append(chunk)
    return b"".join(chunks)


def request_of(raw: bytes, encoding: str) -> tuple[Any, int]:
    """A request's JSON, or None if it cannot be read, and a size that tells how much work it will be."""
    data = inflated(raw, encoding)
    if data is None:
        return None, 0
    if len(data) > 2 * MAX_VALUES and _has_too_many_values(data):
        raise TooLargeError(f"{MAX_VALUES:,} JSON values")
    values = _SAMPLE * data[: 2 * LIGHT : _SAMPLE].count(b",")
    return decode_json(data), max(len(data), _VALUE_BYTES * values)


def _has_too_many_values(data: bytes) -> bool:
    """Telling which signs stand in strings is slow, and is needless while there are few of them in all."""
    pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    signs = sum(len(piece) - len(piece.translate(None, _SIGNS)) for piece in pieces)
    return signs > MAX_VALUES and any(count > MAX_VALUES for count in accumulate(_values(data)))


def _values(data: bytes) -> Iterator[int]:
    """Yields about how many JSON values each piece has, by counting commas and brackets outside strings."""
    in_string, escaped = False, False
    for start in range(0, len(data), _PIECE):
        first = start + 1 if escaped else start  # The last piece ended in a backslash, which escapes a byte.
        piece = data[first : start + _PIECE].replace(b"\\\\", b"").replace(b'\\"', b"")
        runs = piece.split(b'"')  # These are in turn outside and inside a string.
        outside = b"".join(runs[1::2] if in_string else runs[::2])
        if len(runs) % 2 == 0:
            in_string = not in_string
        escaped = piece.endswith(b"\\")
        yield sum(map(outside.count, _SIGNS))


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


def with_body(request: httpx2.Request, body: bytes, *, encoded: bool = True) -> httpx2.Request:
    """A copy of the request with this body. `encoded` says that it has the request's content encoding."""
    stale = [b"content-length", b"transfer-encoding"]
    if not encoded:
        stale.append(b"content-encoding")
    headers = [(name, value) for name, value in request.headers.raw if name.lower() not in stale]
    headers.append((b"content-length", b"%d" % len(body)))
    return httpx2.Request(
        request.method, request.url, headers=headers, content=body, extensions=request.extensions
    )


def answer(
    request: httpx2.Request, status: int, body: Json | bytes, kind: str = "application/json"
) -> httpx2.Response:
    """A response of our own. Its body is still unread, as an upstream's would be."""
    data = body if isinstance(body, bytes) else encode_json(body)
    headers = {"content-type": kind, "content-length": str(len(data)), HEADER: "refused"}
    response = httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(data), request=request)
    response.elapsed = timedelta()
    return response


def refusal(call: Incoming, event: Event) -> httpx2.Response:
    """The provider's own overflow error, for a request that no view can fit."""
    error = call.route.overflow(event.tokens_after, event.budget, event.message())
    if not call.route.form.fails_late(call.body):
        return answer(call.request, 400, error)
    events = call.route.form.error_events(error, call.model)
    return answer(call.request, 200, server_sent(events), "text/event-stream")


def server_sent(events: list[Json]) -> bytes:
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (str(e.get("type")).encode(), encode_json(e)) for e in events
    )
