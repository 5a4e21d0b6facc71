"""Cuts a response's bytes into events, for the relay's tap and for our own calls alike.

There are three framings: server-sent events, lines of JSON, and AWS's binary event stream. The content type
picks one, and not the provider, since clouds serve one API in several of them.
"""

from __future__ import annotations

import struct
from base64 import b64decode
from codecs import BOM_UTF8
from collections.abc import Iterator
from zlib import crc32

from backfold.providers.plain import decode_json, encode_json

LINES = "application/x-ndjson"
AWS_FRAMES = "application/vnd.amazon.eventstream"

_OTHER_SSE_LINES = (b"event:", b"id:", b"retry:", b":")
_PRELUDE = struct.Struct(">III")  # the frame's length, its headers' length, and a checksum of those two
_CHECKSUM = 4
_VALUE_BYTES = (0, 0, 1, 2, 4, 8, None, None, 8, 16)  # by a header's type; None has its length in front


class Framer:
    """Any other content type is read as server-sent events, since some servers mislabel those.

    Lines that belong to no event collect in `rest`. That is the whole body if it was not streamed, or the
    error in plain JSON with which some servers end a stream.
    """

    def __init__(self, content_type: str) -> None:
        self.rest = bytearray()
        self._content_type = content_type
        self._buffer = bytearray()
        self._data = bytearray()  # of the server-sent event that has not ended yet

    @property
    def held(self) -> int:
        """The number of bytes that wait for the end of their event or of the body."""
        return len(self._buffer) + len(self._data) + len(self.rest)

    def feed(self, chunk: bytes, *, last: bool = False) -> Iterator[bytes]:
        """Yields the JSON text of each event that this chunk completes. A broken frame raises ValueError."""
        self._buffer += chunk
        if self._content_type.startswith(AWS_FRAMES):
            yield from self._frames()
        elif last or b"\n" in chunk:
            end = len(self._buffer) if last else self._buffer.rindex(b"\n") + 1
            lines = bytes(self._buffer[:end]).removeprefix(BOM_UTF8).splitlines()
            del self._buffer[:end]
            if last:  # Some servers leave out the blank line that ends the last event.
                lines.append(b"")
            if self._content_type.startswith(LINES):
                yield from filter(bytes.strip, lines)
            else:
                yield from self._server_sent(lines)

    def _server_sent(self, lines: list[bytes]) -> Iterator[bytes]:
        for line in lines:
            if line.startswith(b"data:"):
                data = line[5:].strip()
                # JSON cannot go on like this, so the server has left out the blank line between two events.
                if self._data.endswith(b"}") and data.startswith((b"{", b"[")):
                    yield self._take_data()
                self._data += data
            elif not line:
                if self._data:
                    yield self._take_data()
            elif not line.startswith(_OTHER_SSE_LINES):
                self.rest += line + b"\n"

    def _take_data(self) -> bytes:
        data, self._data = self._data, bytearray()
        return bytes(data)

    def _frames(self) -> Iterator[bytes]:
        buffer = self._buffer
        while len(buffer) >= _PRELUDE.size:
            length, headers_length, checksum = _PRELUDE.unpack_from(buffer)
            start = _PRELUDE.size + headers_length
            if crc32(buffer[:8]) != checksum or length < start + _CHECKSUM:
                raise ValueError("not an event stream")
            if len(buffer) < length:
                return
            frame = bytes(buffer[: length - _CHECKSUM])
            del buffer[:length]
            yield _event_in_frame(dict(_frame_headers(frame[_PRELUDE.size : start])), frame[start:])


def _event_in_frame(headers: dict[bytes, bytes], data: bytes) -> bytes:
    """The event as boto3 would give it. A "chunk" wraps an event of the model's own API."""
    payload = decode_json(data)
    if headers.get(b":message-type") != b"event":
        error = payload or headers.get(b":error-message", b"").decode()
        return encode_json({"type": "error", "error": error})
    name = headers[b":event-type"].decode()
    return b64decode(payload["bytes"]) if name == "chunk" else encode_json({name: payload})


def _frame_headers(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    while data:
        end = 1 + data[0]
        name, size, data = data[1:end], _VALUE_BYTES[data[end]], data[end + 1 :]
        if size is None:
            size, data = int.from_bytes(data[:2]), data[2:]
        yield name, data[:size]
        data = data[size:]
