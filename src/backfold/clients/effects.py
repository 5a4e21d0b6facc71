"""What a call does, above all to files, as far as its arguments or its shell command show."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from backfold.clients.calls import FOLD_TOOL, Call, by_plain_key, first, is_our_tool, per_call
from backfold.clients.scripts import UNKNOWN, calls_in

DELETED = " (deleted)"


class Touched(NamedTuple):
    changed: Sequence[str] = ()  # a path that was deleted ends in `DELETED`
    read: Sequence[str] = ()


def fold_focus(call: Call) -> str | None:
    """The focus with which a call, or its script, asks for a fold. None if it asks for no fold."""
    return next((one.get("focus") for one in calls_in(call) if is_our_tool(one.name, FOLD_TOOL)), None)


def joined(several: Iterable[Touched]) -> Touched:
    """What several calls touch together. A path that a script computes is not known."""
    changed, read = list[str](), list[str]()
    for one in several:
        changed += (path for path in one.changed if UNKNOWN not in path)
        read += (path for path in one.read if UNKNOWN not in path)
    return Touched(changed, read)


@per_call
def touched_by(call: Call) -> Touched:
    """The files that a call touches if it succeeds."""
    return joined(map(_by_one_call, calls_in(call)))


def _by_one_call(call: Call) -> Touched:
    if not call.command:
        return _by_arguments(call)
    if _applies_patch(call.command):
        moves = [words for words in _commands(call.command.partition("\n")[0]) if words[0] == "cd"]
        folder = moves[0][-1].strip("'\"") if moves else ""
        return Touched(changed=[within(folder, path) for path in _patched(call.command)])
    return _by_programs(_commands(call.command))


def touched_despite_failure(call: Call) -> Touched:
    """A script that writes a file and then runs it has written the file, even if the run fails."""
    if _applies_patch(call.command):
        return Touched()
    sure = ("cat", "echo", "printf", "tee", *_MOVING)
    writers = [words for words in _commands(call.command)[:-1] if words[0] in sure]
    return Touched(changed=_by_programs(writers).changed)


def within(folder: str, path: str) -> str:
    """A path as it is reached from outside `folder`, without needless dots and slashes."""
    if re.match(r"[/~]|[A-Za-z]:[\\/]|\w+://", path):
        return path if ":" in path else posixpath.normpath(path)
    return posixpath.normpath(posixpath.join(folder, path))


# Tools for files, which are told by their names and arguments.

_CONTENT = (
    r"(?:new|old|file|insert|replace|replacement|updated|target)\w*(?:string|str|text|content|source|code|line|lines|chunks)"
    r"|contents?|diff|patch|edits|changes|replace|replacement|codeedit|new|old|insert|append"
)
_CHANGING = (
    "write", "edit", "create", "insert", "append", "replace", "patch", "save", "modify", "update", "touch",
    "undo", "overwrite", "rewrite", "substitute",
)  # fmt: skip
_REMOVING = ("delete", "remove", "rm", "unlink", "erase", "trash")
_SEARCHING = (
    "search", "grep", "glob", "find", "list", "ls", "dir", "directory", "tree", "mkdir", "stat", "exists",
)  # fmt: skip
_SENDING = (
    "upload", "send", "post", "comment", "review", "report", "issue", "present", "finding", "email", "mail",
)  # fmt: skip
_PATCHED = r"(?m)^(?:\*\*\* (Update File|Add File|Delete File|Move to): |\+\+\+ b/)(\S[^\t\r\n]{0,500})"


def _by_arguments(call: Call) -> Touched:
    path, mode = call.path, call.get("command", "mode", "action", "operation", "type").lower()
    source = call.get("source", "src", "from", "oldpath") or path
    target = call.get("destination", "dest", "dst", "to", "newpath", "target")
    if call.name_has("move", "rename", "mv") and source and target:
        return Touched(changed=[source + DELETED, target])
    if not path:
        return _without_path(call)
    if call.name_has(*_REMOVING) or mode in ("delete", "delete_file"):
        in_part = call.name_has("line", "lines", "range", "text", "cell")
        return Touched(changed=[path if in_part else path + DELETED])
    if mode in ("view", "read"):
        return Touched(read=[path])
    if call.name_has(*_SENDING) or (call.name_has(*_SEARCHING) and not call.name_has("replace")):
        return Touched()
    if call.name_has("read", "view", "open", "get", "cat", "show", "fetch") and not call.name_has(*_CHANGING):
        return Touched(read=[path])
    others = [value for value in call.fields.values() if isinstance(value, str) and value != path]
    has_lines = any("\n" in value for value in others) and not call.get("prompt", "query")
    swaps = any(call.fields.keys() >= pair for pair in ({"before", "after"}, {"find", "with"}))
    says_so = call.name_has(*_CHANGING) or mode in (*_CHANGING, "undo_edit")
    if _has_content(call.fields) or has_lines or swaps or says_so:
        return Touched(changed=[path])
    if others or call.name_has("run", "exec", "execute", "test", "lint"):
        return Touched()
    return Touched(read=[path])


def _without_path(call: Call) -> Touched:
    """A call that names no single file may have a list of files, or a patch."""
    sends = call.name_has(*_SENDING)
    if not sends and (written := _each_written(call)):
        return Touched(changed=written)
    paths = call.fields.get("paths") or call.fields.get("files")
    if call.name_has("read") and isinstance(paths, list):
        named = (one.get("path") if isinstance(one, dict) else one for one in paths)
        return Touched(read=[one for one in named if isinstance(one, str)])
    return Touched() if sends else Touched(changed=_patched(call.get("patch", "patchtext", "diff", "input")))


def _each_written(call: Call) -> list[str]:
    """The files of a call that takes a list of them, each with its content."""
    lists = (value for value in call.fields.values() if isinstance(value, list))
    files = (by_plain_key(one) for value in lists for one in value[:400] if isinstance(one, dict))
    paths = (first(one, "path", "filepath", "file", "filename") for one in files if _has_content(one))
    return [path for path in dict.fromkeys(paths) if path and len(path) < 500]


def _has_content(fields: Iterable[str]) -> bool:
    return any(re.fullmatch(_CONTENT, name) for name in fields)


def _patched(patch: str) -> list[str]:
    found = re.findall(_PATCHED, patch) if "*** " in patch or "+++ " in patch else []
    changed: list[str] = []
    for verb, path in found:
        if verb == "Move to" and changed:
            changed[-1] += DELETED
        changed.append(path.strip() + (DELETED if verb == "Delete File" else ""))
    return changed


# Shell commands.

_READ = 20_000  # characters of a command, once its here-documents are gone
# `shlex` is too slow for this, and refuses the unbalanced quotes that real commands have.
# A comment and a comparison are one token each, since a ">" in them writes nothing.
_TOKEN = (
    r"(?s)#[^\n]*|\[\[ [^\n\]]{0,200}\]\]|\(\([^\n()]{0,200}\)\)"
    r"""|&&|\|\||[;|\n()]|[\d&]?>>?&?|<+|&|(?:[^\s;|&<>()'"\\]+|'[^']*'|"(?:[^"\\]|\\.)*+"|\\.)++"""
)
_REDIRECTION = r"[\d&]?[<>]+&?"
_ENDS = ("&&", "||", ";", "|", "\n", "(", ")", "&")
_MOVING = ("cd", "pushd", "popd")
_SEARCH = r"(?:git |xargs )?(?:[efzp]?grep|rg|ag|ack|findstr)\b"
_LOOKING = (
    *_MOVING,
    "ls", "cat", "head", "tail", "nl", "sed", "awk", "grep", "rg", "find", "fd", "wc", "sort", "uniq",
    "cut", "tree", "pwd", "echo", "printf", "which", "true", "xargs", "jq",
)  # fmt: skip
_ASKS_GIT = r"git (?:status|diff|log|show|grep|ls-files|blame|rev-parse)"
# git is not among these, since it prints what hooks and servers say.
_QUIET = r"(?:sudo )?(?:cd|pushd|popd|rm|rmdir|mv|mkdir|touch|chmod|chown|ln|kill|pkill)(?: |$)"
_PLAIN_PATH = r"(?!/dev/|[-+]|\d+[kKmM]?$)[^$*?`{}\n=,]{1,300}"


def only_looks(command: str) -> bool:
    """Whether a command only lists, searches or prints."""
    commands = _commands(command)
    return not any(map(_acts, commands)) and not _by_programs(commands).changed


def ends_in_search(command: str) -> bool:
    """Whether a search may have given the command its exit code, since nothing acts after it."""
    for words in reversed(_commands(command)):
        if re.match(_SEARCH, " ".join(words[:2])):
            return True
        if _acts(words):
            break
    return False


def quotes_nothing(command: str) -> bool:
    """Whether all of a command's programs are ones that print no file or page."""
    commands = _commands(command) if len(command) < _READ and not re.search(r"[`$]", command) else []
    return bool(commands) and all(re.match(_QUIET, " ".join(words[:3])) for words in commands)


def in_background(command: str) -> bool:
    """Whether a command leaves a program running."""
    tokens = re.findall(_TOKEN, without_documents(command)[:_READ]) if "&" in command else []
    return "&" in tokens and not {"wait", "kill", "pkill"} & {*tokens[tokens.index("&") :]}


def runs_a_program(command: str) -> bool:
    """Whether a command does more than look at files and write them, so that its output tells something."""
    others = (words for words in _commands(command) if not re.match(_QUIET, " ".join(words[:3])))
    return not _applies_patch(command) and any(_acts(words) and words[0] != "tee" for words in others)


def brief(command: str) -> str:
    """The command without the text of files, its preparations, and pipes that only trim its output."""
    if message := re.search(r"""-m "\$\(cat <<\S+\n(.*)""", command[:2000]):  # its first line says enough
        rest = command[message.end() :].partition(')"')[2]
        command = f'{command[: message.start()]}-m "{message[1]}"{rest}'
    command = (without_documents(command) if _by_programs(_commands(command)).changed else command)[:2000]
    command = re.sub(r"^cd \S+/([^\s/]+ && )", r"cd …/\1", re.sub(r"\bgit add [^&\n]*&& ", "", command))
    return re.sub(r" 2>&1| ?\| ?(?:head|tail) -n? ?\d+", "", command)


def _acts(words: list[str]) -> bool:
    if "-delete" in words:
        return True
    runner = next((at for at, word in enumerate(words) if word in ("xargs", "-exec")), None)
    if runner is not None and (run := [one for one in words[runner + 1 :] if one[0].isalpha()]):
        return _acts([one for one in run if one != "xargs"] or ["true"])
    return words[0] not in _LOOKING and not re.match(_ASKS_GIT, " ".join(words[:2]))


def _applies_patch(command: str) -> bool:
    return "apply_patch" in command[:200] or "git apply" in command[:200]


def _commands(command: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for token in re.findall(_TOKEN, without_documents(command)[:_READ]):
        if token in ("(", ")"):  # A subshell's change of folder ends with it.
            commands += [["pushd", "."] if token == "(" else ["popd"], []]
        elif token in _ENDS:
            commands.append([])
        elif token.strip("\\\n") and token[0] != "#":
            commands[-1].append(token)
    return [words for words in commands if words]


def without_documents(command: str) -> str:
    if "<<" not in command:
        return command
    kept, end = [], None
    for line in command.split("\n"):
        if end is None:
            kept.append(line)
            end = opened[1] if (opened := re.search(r"""(?<!<)<<-? ?['"\\]?([A-Za-z_]\w*)""", line)) else None
        elif line.strip() == end:
            end = None
    return "\n".join(kept)


def _by_programs(commands: list[list[str]]) -> Touched:
    folders, plain = [""], list[tuple[str, str]]()
    for words in commands:
        if words[0] == "popd":
            folders = folders[:-1] or [""]
        elif words[0] in _MOVING:
            to = words[-1].strip("'\"") if words[1:] else "~"
            # A folder that the shell computes is not known, so paths in it stay as they are written.
            folder = within(folders[-1], to) if re.fullmatch(_PLAIN_PATH, to) else ""
            folders[-1:] = [folders[-1], folder[:500]] if words[0] == "pushd" else [folder[:500]]
        for effect, quoted in _of_one(words):
            if re.fullmatch(_PLAIN_PATH, path := quoted.strip("'\"")) and path.strip("./"):
                plain.append((effect, within(folders[-1], path)))
    changed = [path + DELETED if effect == "deletes" else path for effect, path in plain if effect != "reads"]
    return Touched(changed, [path for effect, path in plain if effect == "reads"])


def _of_one(tokens: list[str]) -> Iterator[tuple[Literal["reads", "writes", "deletes"], str]]:
    words: list[str] = []
    for before, token in zip(["", *tokens], tokens, strict=False):
        if before in (">", ">>", "1>", "&>"):
            yield "writes", token
        elif re.fullmatch(_REDIRECTION, before) or re.fullmatch(_REDIRECTION, token):
            continue
        elif words or (token not in ("sudo", "git") and "=" not in token):
            words.append(token)
    program, *arguments = words or [""]
    named = [word for word in arguments if not word.startswith("-")]
    if program in ("sed", "perl"):
        in_place = any(re.match(r"-[a-zA-Z]{0,3}i|--in-place", word) for word in arguments)
        given = [word for word in arguments if word.strip("'\"")]
        scripts = {word for flag, word in pairwise(given) if re.fullmatch(r"-\w*[ef]", flag)}
        files = [word for word in given if word[0] != "-" and word not in scripts][0 if scripts else 1 :]
        files = [word for word in files if not re.match(r"""['"]?s[/|#]""", word)]
        if in_place or program == "sed":
            yield from (("writes" if in_place else "reads", path) for path in files)
    elif program in ("cat", "head", "tail", "nl", "less", "bat"):
        yield from (("reads", path) for path in named)
    elif program in ("tee", "touch", "rm") and "--cached" not in arguments:
        yield from (("deletes" if program == "rm" else "writes", path) for path in named)
    elif program in ("mv", "cp") and len(named) > 1 and "-t" not in arguments:
        *sources, target = (word.strip("'\"") for word in named)
        for source in sources:
            if program == "mv":
                yield "deletes", source
            name = posixpath.basename(source.rstrip("/"))
            into = (sources[1:] or target.endswith(("/", "."))) and re.fullmatch(_PLAIN_PATH, name)
            yield "writes", posixpath.join(target, name) if into else target
