"""The sections that list the files which the agent has changed, and those which it has only read."""

from __future__ import annotations

import re

from backfold.clients import outputs, shell
from backfold.clients.calls import Call, by_plain_key, first
from backfold.memory.section import Draft, Section, StateItem
from backfold.memory.voices import Piece

_CONTENT = (
    r"(?:new|old|file|insert|replace|replacement|updated|target)\w*(?:string|str|text|content|source|code|line|lines|chunks)"
    r"|contents?|diff|patch|edits|changes|replace|replacement|codeedit|new|old|insert|append"
)
_CHANGING = (
    "write", "edit", "create", "insert", "append", "replace", "patch", "save", "modify", "update", "touch",
    "undo", "overwrite", "rewrite", "substitute",
)  # fmt: skip
_REMOVING = ("delete", "remove", "rm", "unlink", "erase", "trash")
_LOOKING = (
    "search", "grep", "glob", "find", "list", "ls", "dir", "directory", "tree", "mkdir", "stat", "exists",
)  # fmt: skip
_SENDING = (
    "upload", "send", "post", "comment", "review", "report", "issue", "present", "finding", "email", "mail",
)  # fmt: skip
_PATCHED = r"(?m)^(?:\*\*\* (Update File|Add File|Delete File|Move to): |\+\+\+ b/)(\S[^\t\r\n]{0,500})"
DELETED = " (deleted)"

Touched = tuple[list[str], list[str]]  # changed, read


def touched(output: Piece) -> Touched:
    """The files that the call of this output has changed and read. A deleted one is marked so."""
    call = output.call
    changed, read = _by_command(call.command) if call.command else _by_arguments(call)
    if (changed or read) and output.failed:
        # A script that writes a file and then runs it has written the file, even if the run fails.
        if call.command and not output.refused:
            return _by_command(call.command, before_last=True)[0], []
        return [], []
    tried = call.fields.get("dryrun") is True
    if changed and not call.command and (tried or outputs.changed_nothing(output.text)):
        return [], []
    return changed, read


def _by_command(command: str, *, before_last: bool = False) -> Touched:
    if "apply_patch" in command[:200] or "git apply" in command[:200]:
        return ([] if before_last else _patched(command)), []
    effects = shell.effects(command, certain=before_last)
    changed = [_marked(path, deleted=effect == "deletes") for effect, path in effects if effect != "reads"]
    return changed, [path for effect, path in effects if effect == "reads"]


def _by_arguments(call: Call) -> Touched:
    path, mode = call.path, call.get("command", "mode", "action", "operation", "type").lower()
    source, target = (
        call.get("source", "src", "from", "oldpath"),
        call.get("destination", "dest", "dst", "to", "newpath", "target"),
    )
    if call.name_has("move", "rename", "mv") and (source or path) and target:
        return [(source or path) + DELETED, target], []
    if not path:
        return _without_path(call)
    if call.name_has(*_REMOVING) or mode in ("delete", "delete_file"):
        return [_marked(path, deleted=not call.name_has("line", "lines", "range", "text", "cell"))], []
    if mode in ("view", "read"):
        return [], [path]
    if call.name_has(*_SENDING):
        return [], []
    if call.name_has("read", "view", "open", "get", "cat", "show", "fetch") and not call.name_has(*_CHANGING):
        return [], ([] if call.name_has(*_LOOKING) else [path])
    if call.name_has(*_LOOKING) and not call.name_has("replace"):
        return [], []
    others = [value for value in call.fields.values() if isinstance(value, str) and value != path]
    has_content = any(re.fullmatch(_CONTENT, key) for key in call.fields) or (
        any("\n" in value for value in others) and not call.get("prompt", "query")
    )
    swaps = any(call.fields.keys() >= {*pair} for pair in (("before", "after"), ("find", "with")))
    if has_content or swaps or call.name_has(*_CHANGING) or mode in _CHANGING or mode == "undo_edit":
        return [path], []
    if others or call.name_has("run", "exec", "execute", "test", "lint"):
        return [], []
    return [], [path]


def _without_path(call: Call) -> Touched:
    """A call that names no single file may have a list of files, or a patch."""
    sends = call.name_has(*_SENDING)
    if not sends and (written := _each_written(call)):
        return written, []
    paths = call.fields.get("paths") or call.fields.get("files")
    if call.name_has("read") and isinstance(paths, list):
        named = (one.get("path") if isinstance(one, dict) else one for one in paths)
        return [], [one for one in named if isinstance(one, str)]
    return ([] if sends else _patched(call.get("patch", "patchtext", "diff", "input"))), []


def _marked(path: str, *, deleted: bool) -> str:
    return path + DELETED if deleted else path


def _each_written(call: Call) -> list[str]:
    """The files of a call that takes a list of them, each with its content."""
    lists = (value for value in call.fields.values() if isinstance(value, list))
    files = (by_plain_key(one) for value in lists for one in value[:400] if isinstance(one, dict))
    paths = (
        first(one, "path", "filepath", "file", "filename")
        for one in files
        if any(re.fullmatch(_CONTENT, key) for key in one)
    )
    return [path for path in dict.fromkeys(paths) if path and len(path) < 500]


def _patched(patch: str) -> list[str]:
    found = re.findall(_PATCHED, patch) if "*** " in patch or "+++ " in patch else []
    return [_marked(path.strip(), deleted=verb == "Delete File") for verb, path in found]


def _update(draft: Draft, piece: Piece) -> None:
    if piece.voice != "tool":
        return
    changed, read = touched(piece)
    for head in changed:
        path = head.removesuffix(DELETED)
        draft.of(CHANGED).pop(path, None)
        draft.of(CHANGED).pop(path + DELETED, None)
        for other in [other for other in draft.of(READ) if _same(path, other)]:
            del draft.of(READ)[other]
        draft.put(CHANGED, StateItem(" ".join(head.split())))
    for path in read:
        if not any(_same(path, other) for other in draft.of(CHANGED)):
            draft.put(READ, StateItem(" ".join(path.split())))


def _same(one: str, other: str) -> bool:
    """An agent may read a file by its relative path, and change it by its absolute one."""
    short, long = (one, other) if len(one) < len(other) else (other, one)
    is_mixed = long.startswith("/") and not short.startswith("/")
    return short == long or (is_mixed and long.endswith(f"/{short.removeprefix('./')}"))


CHANGED = Section("Files changed:", _update)
READ = Section("Files only read:", None)
