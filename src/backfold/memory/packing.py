"""Results that are JSON, written in fewer tokens."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from zlib import crc32

from msgspec.structs import replace

from backfold.clients.calls import parsed
from backfold.memory.section import Item

_LONGEST = 200_000  # characters
_ID = r"#?[A-Za-z][\w-]{0,60}\d[\w-]{0,60}|\d{6,60}"


def packings(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Each is smaller than the one before. Only the last leaves anything out."""
    with suppress(RecursionError):
        read = ((item.head, parsed(item.body)) for item in items if len(item.body) < _LONGEST)
        values = {head: _without_echo(value, head) for head, value in read if value}
        yield [replace(one, body=bare(values[one.head])) if one.head in values else one for one in items]
        yield _in_forms(items, values, {})
        known = _ids_by_tool(items)
        fewer = {head: _mentioned(value, head, known) for head, value in values.items()}
        yield _in_forms(items, fewer, {head: len(values[head]) - len(fewer[head]) for head in values})


def bare(value: Any) -> str:
    """JSON with no needless quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{bare(key)}: {bare(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(bare, value)) + "]"
    plain = isinstance(value, str) and value and not re.search(r'[,;|{}\[\]"\n]|: ', value)
    return value if plain else json.dumps(value, ensure_ascii=False)


def _without_echo(value: Any, call: str) -> Any:
    """Without the fields that repeat an argument of the call in every record."""
    records = value if isinstance(value, list) else [value]
    if not all(isinstance(one, dict) for one in records):
        return value
    echoed = {
        key
        for key, said in records[0].items()
        if any(f"{gap}{key}={said}{end}" in call for gap in "( " for end in ",)")
        if all(one.get(key) == said for one in records)
    }
    kept = [{key: item for key, item in one.items() if key not in echoed} or one for one in records]
    return kept if isinstance(value, list) else kept[0]


def _in_forms(items: Sequence[Item], values: dict[str, Any], left_out: dict[str, int]) -> list[Item]:
    """Keys are said once, in a form. A form is an item too, so that a stored view keeps it."""
    forms, packed = dict[str, Item](), []
    for item in items:
        value = values.get(item.head)
        if form := _form(value):
            name = f"form {crc32(form.encode('utf-8', 'replace')) % 4096:03x}"
            forms.setdefault(name, Item(f"{name}: {form}"))
            body = f"{name}: {_filled(value)}" if forms[name].head.endswith(f": {form}") else bare(value)
            more = left_out.get(item.head)
            item = replace(item, body=f"{body} and {more} more, left out" if more else body)
        packed.append(item)
    return [*forms.values(), *(item for item in packed if item not in forms.values())]


def _form(value: Any) -> str:
    """The keys of a record, or of a list of like records. Anything else has none."""
    if isinstance(value, dict) and value:
        return "{" + "|".join(bare(key) + _form(item) for key, item in value.items()) + "}"
    if isinstance(value, list) and len(forms := set(map(_form, value))) == 1:
        return f"[{form[1:-1]}]" if (form := forms.pop()).startswith("{") else ""
    return ""


def _filled(value: Any) -> str:
    if not _form(value):
        return bare(value)
    if isinstance(value, dict):
        return "{" + "|".join(map(_filled, value.values())) + "}"
    return "[" + "; ".join(_filled(record)[1:-1] for record in value) + "]"


def _ids_by_tool(items: Sequence[Item]) -> dict[str, set[str]]:
    known: dict[str, set[str]] = {}
    for item in items:
        found = re.findall(rf"(?<![\w-])(?:{_ID})", f"{item.head} {item.body[:_LONGEST]}")
        known.setdefault(item.head.partition("(")[0], set()).update(found)
    return known


def _mentioned(value: Any, call: str, known: dict[str, set[str]]) -> Any:
    """Of a list, the records whose id another tool has too, such as a booked flight among those offered."""
    if not (isinstance(value, list) and _form(value)):
        return value
    others = [ids for tool, ids in known.items() if tool != call.partition("(")[0]]
    keys = [key for key in value[0] if len({str(record[key]) for record in value}) == len(value)]
    return [one for one in value if any(str(one[key]) in ids for key in keys for ids in others)] or value
