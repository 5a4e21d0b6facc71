"""Media in a message, and their sizes: pixels, pages or seconds. Each provider turns those into tokens.

A size is read from the file's header. If that fails, or the file is not inline, a usual size is assumed.
"""

from __future__ import annotations

import binascii
import math
import re
import struct
import zlib

from msgspec.structs import replace

from backfold.providers.message import Media, Part

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_HEADER = 400_000  # A JPEG's size can come after several thumbnails and colour profiles.
_USUAL_IMAGE = (1024, 1024)
_USUAL_PAGES = 3
_USUAL_SECONDS = 60.0


def from_url(url: object, mime: str, detail: object = "") -> Media:
    """Media given as a data URL, an ordinary URL or a file id."""
    url = url if isinstance(url, str) else ""
    if url.startswith("data:"):
        header, _, data = url.partition(",")
        return Media(header[5:].split(";")[0] or mime, data, detail=str(detail or ""))
    return Media(mime, source=url, detail=str(detail or ""))


def inline(mime: str, data: object, source: object = "") -> Part:
    """The part for media that a block gives either as data or by its source."""
    return as_part(Media(mime, data if isinstance(data, str | bytes) else "", str(source or "")))


def as_part(media: Media) -> Part:
    """A text file costs what its text costs, so it is read as text."""
    if media.data and media.mime.startswith(("text/", "application/json")):
        return Part("media", content(media).decode("utf-8", "replace"))
    return Part("media", media=(media,))


def named(part: Part, name: object) -> Part:
    """The attachment with its file name or title. A text file has no `Media`, so its part takes the name."""
    if not (name and isinstance(name, str)):
        return part
    if part.media:
        return replace(part, media=tuple(replace(one, name=one.name or name) for one in part.media))
    return replace(part, name=name, keyed=part)


def content(media: Media, limit: int | None = None) -> bytes:
    data = media.data[:limit]
    if isinstance(data, bytes):
        return data
    try:
        return binascii.a2b_base64(data.encode("ascii", "ignore").translate(_URL_SAFE) + b"==")
    except binascii.Error:
        return b""


def image_size(media: Media) -> tuple[int, int]:
    try:
        width, height = _read_size(content(media, _HEADER))
    except (struct.error, IndexError):
        return _USUAL_IMAGE
    return (width, height) if width and height else _USUAL_IMAGE


def _read_size(data: bytes) -> tuple[int, ...]:
    if data.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", data, 16)
    if data.startswith(b"GIF8"):
        return struct.unpack_from("<HH", data, 6)
    if data[8:16] == b"WEBPVP8X":
        return tuple(int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
    if data[8:16] == b"WEBPVP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if data[8:16] == b"WEBPVP8 ":
        return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    at = 2
    while data.startswith(b"\xff\xd8") and data[at] == 0xFF:
        if 0xC0 <= data[at + 1] <= 0xCF and data[at + 1] not in (0xC4, 0xC8, 0xCC):
            return struct.unpack_from(">HH", data, at + 5)[::-1]
        at += 2 + struct.unpack_from(">H", data, at + 2)[0]
    return 0, 0


def patches(size: tuple[float, float], side: int) -> int:
    return math.ceil(size[0] / side) * math.ceil(size[1] / side)


def pages(media: Media) -> int:
    data = content(media)
    page = rb"/Type\s*/Page\b"
    found = len(re.findall(page, data))
    if found:
        return found
    # Newer PDFs keep their page objects in compressed object streams.
    for stream in re.finditer(rb"/ObjStm.{0,300}?stream\r?\n", data, re.DOTALL):
        try:
            packed = memoryview(data)[stream.end() : stream.end() + (1 << 18)]
            found += len(re.findall(page, zlib.decompressobj().decompress(packed, 1 << 20)))
        except zlib.error:
            continue
    return found or _USUAL_PAGES


def seconds(media: Media) -> float:
    """The duration. It is exact for WAV, and otherwise assumes a usual bit rate."""
    if not media.data:
        return _USUAL_SECONDS
    length = len(media.data) * (0.75 if isinstance(media.data, str) else 1)
    header = content(media, 64)
    if header.startswith(b"RIFF") and (rate := int.from_bytes(header[28:32], "little")):
        return length / rate
    return length / (250_000 if media.mime.startswith("video") else 12_000)
