"""Plain data: reading dicts and SDK objects alike without importing any SDK, and writing them as JSON.

Requests come from outside, so the readers here take a value of any shape. Only `expect` raises.
"""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Container, Iterator, Mapping
from enum import Enum
from typing import Any, Literal

import msgspec

from backfold.errors import NestingError, ShapeError

Json = dict[str, Any]

_DEEPEST = 200  # Python's own limit on nesting differs between versions.
_LARGEST = 10**12  # A larger count is nonsense, and may not fit a float.
_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_SDK_ARGUMENTS = ("extra_body", "extra_headers", "extra_query", "timeout")


def fields(value: Any) -> Json | None:
    """The fields of a mapping or an SDK object, one level deep. A dict is returned itself, not copied."""
    if type(value) is dict:
        return value
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "model_dump") or isinstance(value, type):
        return None
    declared = getattr(type(value), "model_fields", None)
    if declared is None:
        return dict(value.model_dump())
    # An SDK sends the fields that were set, under their wire names, and leaves out the client-side ones.
    excluded = getattr(value, "__api_exclude__", ())
    hidden = () if isinstance(excluded, dict) else excluded  # A dict names only parts of fields.
    return {
        (declared[name].alias if name in declared and name.endswith("_") else name): item
        for name, item in value
        if (name in value.model_fields_set or name in ("role", "type"))
        and item is not None
        and name not in hidden
    }


def own(value: Any) -> Json:
    """A shallow copy that is safe to change."""
    return dict(fields(value) or {})


def without(value: Any, *names: str) -> Json:
    """A shallow copy that lacks these fields."""
    return {name: item for name, item in (fields(value) or {}).items() if name not in names}


def as_sent(request: Json, *dropped: str) -> Json:
    """The body that an SDK would send for these arguments, without the fields in `dropped`."""
    body = without(request | own(request.get("extra_body")), *_SDK_ARGUMENTS, *dropped)
    return {name: value for name, value in body.items() if _is_given(value)}


def _is_given(value: Any) -> bool:
    """Any other type is an SDK's mark for "not given"."""
    return isinstance(value, str | int | float | list | tuple) or fields(value) is not None


def plain(value: Any, depth: int = _DEEPEST) -> Any:
    """A private copy made of dicts, lists and atoms. Strings are shared, so it is cheap."""
    if type(value) in _ATOMS:
        return value
    if not depth:
        raise RecursionError
    if (found := value if type(value) is dict else fields(value)) is not None:
        copy = found.copy()
        for key, item in found.items():
            if type(item) not in _ATOMS:
                copy[key] = plain(item, depth - 1)
        return copy
    if isinstance(value, (list, tuple)):
        return [plain(item, depth - 1) for item in value]
    return value.value if isinstance(value, Enum) else value


def plain_and_snapshot(value: Any) -> tuple[Any, Any]:
    """Most messages are plain data already, and then one copy serves as both."""
    data = plain(value)
    return data, data if data == value else snapshot(value)


def snapshot(value: Any) -> Any:
    """A private copy that equals `value` for as long as nobody changes it."""
    if isinstance(value, list | tuple):
        copies = [item if type(item) in _ATOMS else snapshot(item) for item in value]
        return copies if isinstance(value, list) else tuple(copies)
    if isinstance(value, (dict, Mapping)):  # The test for dict comes first because it is quicker.
        return {key: item if type(item) in _ATOMS else snapshot(item) for key, item in value.items()}
    return _ObjectSnapshot(value) if hasattr(value, "model_dump") and not isinstance(value, type) else value


class _ObjectSnapshot:
    """An SDK object's state, which is much quicker to copy and to compare than the object."""

    __slots__ = ("state",)

    def __init__(self, value: Any) -> None:
        self.state = snapshot(self._state(value))

    def __eq__(self, other: object) -> bool:
        return bool(self.state == self._state(other))

    @staticmethod
    def _state(value: Any) -> tuple[Any, Any]:
        return getattr(value, "__dict__", None), getattr(value, "__pydantic_extra__", None)


def values_in(value: Any, skipped: Container[str]) -> Iterator[object]:
    """The strings and numbers in a snapshot, whatever the order of its keys."""
    if isinstance(value, _ObjectSnapshot):
        value = value.state
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value, key=str) if name not in skipped]
    if isinstance(value, list | tuple):
        for item in value:
            yield from values_in(item, skipped)
    elif value and isinstance(value, str | bytes | int | float):
        yield value.rstrip() if isinstance(value, str) else value


def dumps(value: Any) -> str:
    """Canonical JSON text: the order of keys makes no difference."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=True, default=_describe)
    except TypeError:  # Keys of mixed types cannot be sorted.
        return json.dumps(value, ensure_ascii=False, skipkeys=True, default=_describe)


def _describe(value: Any) -> str:
    if isinstance(value, bytes):
        return f"[{len(value)} bytes]"
    if callable(value):  # google-genai takes Python functions as tools.
        return f"{getattr(value, '__name__', '')} {getattr(value, '__annotations__', '')} {value.__doc__}"
    return str(value)


def get(value: Any, *path: str | int) -> Any:
    """What lies at `path`, or None."""
    for step in path:
        if value is None:
            break
        if isinstance(step, int):
            value = value[step] if isinstance(value, list | tuple) and value[step:] else None
        else:
            value = (fields(value) or {}).get(step)
    return value


def items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def positive(value: Any) -> int:
    """A count, or 0 for anything else, such as an SDK's "not given" marker."""
    is_digits = type(value) is str and value.isdecimal() and len(value) < 19
    if is_digits or (type(value) is float and value.is_integer()):  # Some servers take "500" or 500.0.
        value = int(value)
    return value if type(value) is int and 0 < value < _LARGEST else 0


def expect(value: Any, kind: type, place: str) -> Any:
    if not isinstance(value, kind):
        wanted = {"dict": "an object", "list": "a list", "str": "a string"}[kind.__name__]
        found = "nothing" if value is None else type(value).__name__
        raise ShapeError(f"{place}: expected {wanted}, found {found}", place, value)
    return value


# JSON as bytes. msgspec is quick, but only `json` takes the lone surrogates that clients do send.


def decode_json(data: bytes) -> Any:
    """The value, or None if the bytes are not JSON."""
    try:
        try:
            return msgspec.json.decode(data)
        except ValueError:
            return json.loads(data, parse_constant=int)
    except RecursionError:
        raise NestingError("the request") from None
    except ValueError:
        return None


def encode_json(value: Any) -> bytes:
    """Compact JSON for the wire, in which a lone surrogate is an escape."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return encode_leniently(value, "backslashreplace")


def encode_leniently(value: Any, surrogates: Literal["backslashreplace", "surrogatepass"]) -> bytes:
    """Compact JSON of any value at all. It is slow, and blocks other threads on a huge text."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), skipkeys=True, default=as_text)
    return text.encode("utf-8", surrogates)


def as_text(value: object) -> str:
    """The JSON string for a value that JSON has no type for. Some SDKs hold media and signatures as bytes."""
    return b64encode(value).decode() if isinstance(value, bytes | bytearray) else str(value)


def as_object(text: Any) -> Json:
    """The JSON object in a text, or an empty one if the text holds anything else."""
    try:
        found = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
