"""The files that the agent has changed, and those that it has only read."""

from __future__ import annotations

import re

from backfold.clients import outcomes, shell
from backfold.clients.calls import Call, by_plain_key, first
from backfold.memory.section import Item, Section, Work
from backfold.memory.voices import Piece

_CONTENT = (
    r"(?:new|old|file|insert|replace|replacement|updated|target)\w*(?:string|str|text|content|source|code|line|lines|chunks)"
    r"|contents?|diff|patch|edits|changes|replace|replacement|codeedit|new|old|insert|append"
)
_CHANGING = (
    "write edit create insert append replace patch save modify update touch undo overwrite rewrite substitute"
)
_REMOVING = "delete remove rm unlink erase trash"
_LOOKING = "search grep glob find list ls dir directory tree mkdir stat exists"
_SENDING = "upload send post comment review report issue present finding email mail"
_PATCHED = r"(?m)^(?:\*\*\* (Update File|Add File|Delete File|Move to): |\+\+\+ b/)(\S[^\t\r\n]{0,500})"
_DELETED = " (deleted)"

Touched = tuple[list[str], list[str]]  # changed, read


def touched(output: Piece) -> Touched:
    """The files that the call of this output has changed and read. A deleted one is marked so."""
    call = output.call
    changed, read = _by_command(call.command) if call.command else _by_arguments(call)
    if (changed or read) and output.failed:
        # A script that writes a file and then runs it has written the file, even if the run fails.
        ran = call.command and not output.refused
        return _by_command(call.command, before_last=True)[0] if ran else [], []
    tried = call.fields.get("dryrun") is True
    if changed and not call.command and (tried or outcomes.changed_nothing(output.text)):
        return [], []
    return changed, read


def _by_command(command: str, *, before_last: bool = False) -> Touched:
    if "apply_patch" in command[:200] or "git apply" in command[:200]:
        return [] if before_last else _patched(command), []
    effects = shell.effects(command, certain=before_last)
    changed = [path + _DELETED * (effect == "deletes") for effect, path in effects if effect != "reads"]
    return changed, [path for effect, path in effects if effect == "reads"]


def _by_arguments(call: Call) -> Touched:
    path, mode = call.path, call.get("command mode action operation type").lower()
    source, target = call.get("source src from oldpath"), call.get("destination dest dst to newpath target")
    if call.named("move rename mv") and (source or path) and target:
        return [(source or path) + _DELETED, target], []
    if not path:
        if written := _each_written(call):
            return written, []
        if call.named("read") and isinstance(
            paths := call.fields.get("paths") or call.fields.get("files"), list
        ):
            named = (one.get("path") if isinstance(one, dict) else one for one in paths)
            return [], [one for one in named if isinstance(one, str)]
        patch = call.get("patch patchtext diff input") * (not call.named(_SENDING))
        return _patched(patch), []
    if call.named(_REMOVING) or mode in ("delete", "delete_file"):
        return [path + _DELETED * (not call.named("line lines range text cell"))], []
    if mode in ("view", "read") or call.named(_SENDING):
        return [], [path] * (mode in ("view", "read"))
    if call.named("read view open get cat show fetch") and not call.named(_CHANGING):
        return [], [path] * (not call.named(_LOOKING))
    if call.named(_LOOKING) and not call.named("replace"):
        return [], []
    others = [value for value in call.fields.values() if isinstance(value, str) and value != path]
    has_content = any(re.fullmatch(_CONTENT, key) for key in call.fields) or (
        any("\n" in value for value in others) and not call.get("prompt query")
    )
    swaps = any(call.fields.keys() >= {*pair} for pair in (("before", "after"), ("find", "with")))
    if has_content or swaps or call.named(_CHANGING) or mode in _CHANGING.split() or mode == "undo_edit":
        return [path], []
    return [], [path] * (not others and not call.named("run exec execute test lint"))


def _each_written(call: Call) -> list[str]:
    """The files of a call that takes a list of them, each with its content."""
    lists = (value for value in call.fields.values() if isinstance(value, list) and not call.named(_SENDING))
    files = (by_plain_key(one) for value in lists for one in value[:400] if isinstance(one, dict))
    paths = (
        first(one, "path filepath file filename")
        for one in files
        if any(re.fullmatch(_CONTENT, key) for key in one)
    )
    return [path for path in dict.fromkeys(paths) if path and len(path) < 500]


def _patched(patch: str) -> list[str]:
    found = re.findall(_PATCHED, patch) if "*** " in patch or "+++ " in patch else []
    return [path.strip() + _DELETED * (verb == "Delete File") for verb, path in found]


def _update(work: Work, piece: Piece) -> None:
    if piece.voice != "tool":
        return
    changed, read = touched(piece)
    for head in changed:
        path = head.removesuffix(_DELETED)
        work.of(CHANGED).pop(path, None)
        work.of(CHANGED).pop(path + _DELETED, None)
        for other in [other for other in work.of(READ) if _same(path, other)]:
            del work.of(READ)[other]
        work.put(CHANGED, Item(" ".join(head.split())))
    for path in read:
        if not any(_same(path, other) for other in work.of(CHANGED)):
            work.put(READ, Item(" ".join(path.split())))


def _same(one: str, other: str) -> bool:
    """An agent may read a file by its relative path, and change it by its absolute one."""
    short, long = (one, other) if len(one) < len(other) else (other, one)
    return short == long or (long[:1] == "/" != short[:1] and long.endswith(f"/{short.removeprefix('./')}"))


CHANGED = Section("Files changed:", _update)
READ = Section("Files only read:", None)
