"""What a call has done: whether it only looked, and the lines that it changed in each file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from difflib import unified_diff
from typing import Any, Literal

from backfold.clients import effects
from backfold.clients.calls import Call, by_plain_key, first, per_call

# An act has an effect that lasts, so it must not be done twice. A run may have one, as far as we can tell.
Deed = Literal["look", "run", "act"]

_LOOKING = (
    "read", "get", "list", "ls", "search", "find", "grep", "glob", "fetch", "view", "query", "lookup", "show",
    "cat", "describe", "browse", "crawl", "check", "inspect", "retrieve", "screenshot", "output",
    "stdin", "wait", "status", "calculate",
)  # fmt: skip
_ACTING = (
    "send", "post", "create", "add", "update", "set", "delete", "remove", "cancel", "book", "refund", "pay",
    "charge", "transfer", "submit", "publish", "deploy", "push", "merge", "commit", "upload", "modify",
    "exchange", "return", "place", "approve", "close", "reply", "schedule", "save", "issue", "notify",
    "change", "upgrade", "downgrade", "invite", "assign", "grant", "revoke", "insert",
)  # fmt: skip
_ACTING_COMMAND = (
    r"\bgit (?:-C \S+ )?(?:push|commit|merge|rebase|reset|revert|tag|stash|cherry-pick|checkout|switch)\b"
    r"|\bcurl [^|;\n]{0,300}(?:-X ?(?:POST|PUT|PATCH|DELETE)|-d |--data)|\b(?:send)?mail "
    r"| -delete\b|\brm |\b(?:DELETE FROM|INSERT INTO|UPDATE \S+ SET|DROP TABLE)\b"
    r"|\w (?:publish|deploy|release|apply|create|delete|destroy|merge|comment|push|migrate|install|upload)\b"
)
_WRITING_REQUEST = r"(?i)\s*(?:post|put|patch|delete|insert|update|drop|alter|truncate)\b"  # in HTTP or SQL
_OLD = r"(?:old|search|find|target|before|original)(?:string|str|text|content|code)?"
_NEW = r"(?:new|replace|replacement|with|after|file|insert)(?:string|str|text|content|source|code)?|contents?"
_FILE_LINE = r"(?m)^(?:\*\*\* (?:Update|Add|Delete) File: |\+\+\+ (?:b/)?)(\S[^\t\r\n]*).*\n?"
_DOCUMENT = r"""(?s)<<-? ?['"\\]?([A-Za-z_]\w*)[^\n]*\n(.*?)(?:\n\1\b|\Z)"""
_MOST_COMPARED = 400  # lines; comparing takes up to their square


@per_call
def deed_of(call: Call) -> Deed:
    if call.command:
        if effects.only_looks(call.command):
            return "look"
        return "act" if re.search(_ACTING_COMMAND, effects.without_documents(call.command)[:2000]) else "run"
    # A name starts with its verb, as in `get_refund` and `refund_order`, unless a service's name comes first.
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", call.name[-200:].rpartition("__")[2])
    verb = next((word for word in map(str.lower, words) if word in _LOOKING or word in _ACTING), "")
    opens = "open" in call.words and call.name_has("pull", "pr", "issue", "ticket", "case", "account")
    writes = re.match(_WRITING_REQUEST, call.get("method", "sql", "statement")[:100])
    if verb in _ACTING or writes or (opens and not verb):
        return "act"
    return "look" if verb or effects.touched_by(call).read else "run"


@per_call
def changed_lines(call: Call, paths: tuple[str, ...]) -> list[list[str]]:
    """For each file, the lines that a call removes from it and adds to it, each after "-" or "+"."""
    texts = [call.command, *(value for value in call.fields.values() if isinstance(value, str))]
    patches = [_by_file(text) for text in texts if "*** " in text or "\n@@" in text]
    lists = (value for value in call.fields.values() if isinstance(value, list))
    edits = [call.fields, *(by_plain_key(one) for many in lists for one in many if isinstance(one, dict))]

    def of(path: str) -> list[str]:
        if lines := next(filter(None, (patch.get(path) or patch.get("") for patch in patches)), None):
            return lines
        if call.command:
            return _in_command(call.command, path)
        return [line for edit in edits if _is_for(edit, path) for line in _in_edit(edit)]

    return list(map(of, paths))


def _by_file(patch: str) -> dict[str, list[str]]:
    """A patch's changed lines. One that names no file has them under the empty name."""
    start, *rest = re.split(_FILE_LINE, patch)
    rest = rest or (["", start] if start.startswith(("@@", "---")) else [])
    files: dict[str, list[str]] = {}
    for name, hunks in zip(rest[::2], rest[1::2], strict=True):
        lines = (line for line in hunks.splitlines() if line.startswith(("+", "-")))
        files.setdefault(name.strip(), []).extend(line for line in lines if not line.startswith("--- "))
    return files


def _in_command(command: str, path: str) -> list[str]:
    """The here-documents that a command writes to a file."""
    openers = [line for line in effects.without_documents(command).split("\n") if "<<" in line]
    documents = (found[2] for found in re.finditer(_DOCUMENT, command))
    written = (text for opener, text in zip(openers, documents, strict=False) if path in opener)
    return [f"+{line}" for text in written for line in text.splitlines()]


def _is_for(edit: Mapping[str, Any], path: str) -> bool:
    return (first(edit, "path", "filepath") or path) == path


def _in_edit(edit: Mapping[str, Any]) -> Iterator[str]:
    def lines_of(pattern: str) -> list[str]:
        texts = (value for key, value in edit.items() if key != "file" and re.fullmatch(pattern, key))
        return next((text for text in texts if isinstance(text, str)), "").splitlines()

    old, new = lines_of(_OLD), lines_of(_NEW)
    if not (old or new):  # Some tools take both sides in one text, between lines of their own.
        sides = r"(?ms)^[<-]{3,} SEARCH\n(.*?)^={3,}\n(.*?)(?:^[>+]{3,} REPLACE|\Z)"
        for before, after in re.findall(sides, str(edit.get("diff", ""))):
            yield from _in_edit({"old": before, "new": after})
    elif not old or len(old) + len(new) > _MOST_COMPARED:
        in_both = set(old) & set(new)
        yield from (f"-{line}" for line in old if line not in in_both)
        yield from (f"+{line}" for line in new if line not in in_both)
    else:
        yield from (line for line in [*unified_diff(old, new, n=0)][2:] if not line.startswith("@@"))
