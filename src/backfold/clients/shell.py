"""What a shell command does to files, as far as its text shows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

Effect = tuple[Literal["reads", "writes", "deletes"], str]

_READ = 20_000  # characters of a command, once its here-documents are gone
# `shlex` is too slow for this, and refuses the unbalanced quotes that real commands have.
_TOKEN = r"""(?s)&&|\|\||[;|\n()]|[\d&]?>>?&?|<+|&|(?:[^\s;|&<>()'"\\]+|'[^']*'|"(?:[^"\\]|\\.)*+"|\\.)++"""
_REDIRECTION = r"[\d&]?[<>]+&?"
_ENDS = ("&&", "||", ";", "|", "\n", "(", ")", "&")
_LOOKING = (
    "cd", "ls", "cat", "head", "tail", "nl", "sed", "awk", "grep", "rg", "find", "fd", "wc", "sort", "uniq",
    "cut", "tree", "pwd", "echo", "printf", "which", "true", "xargs", "jq",
)  # fmt: skip
_ASKS_GIT = r"git (?:status|diff|log|show|grep|ls-files|blame|rev-parse)"
# git is not among these, since it prints what hooks and servers say.
_QUIET = r"(?:sudo )?(?:cd|rm|rmdir|mv|mkdir|touch|chmod|chown|ln|kill|pkill)(?: |$)"
_PLAIN_PATH = r"(?!/dev/|-|\d+$)[^$*?`{}\n=,]{1,300}"


def effects(command: str, *, certain: bool = False) -> list[Effect]:
    """What it does to each file. With `certain`, only what it must have done even if it then failed."""
    commands = _commands(command)
    if certain:
        commands = [words for words in commands[:-1] if words[0] in ("cat", "echo", "printf", "tee")]
    found = ((effect, path.strip("'\"")) for words in commands for effect, path in _of_one(words))
    return [(effect, path) for effect, path in found if re.fullmatch(_PLAIN_PATH, path) and path.strip("./")]


def only_looks(command: str) -> bool:
    """Whether it only lists, searches or prints."""
    return not _acting(command) and all(effect == "reads" for effect, _ in effects(command))


def quotes_nothing(command: str) -> bool:
    """Whether all its programs are ones that print no file or page."""
    commands = _commands(command) if len(command) < _READ and not re.search(r"[`$]", command) else []
    return bool(commands) and all(re.match(_QUIET, " ".join(words[:3])) for words in commands)


def in_background(command: str) -> bool:
    """Whether it leaves a program running."""
    tokens = re.findall(_TOKEN, _without_documents(command)[:_READ]) if "&" in command else []
    return "&" in tokens and not {"wait", "kill", "pkill"} & {*tokens[tokens.index("&") :]}


def aim(command: str) -> str:
    """The last acting program and its first arguments, by which a second try of a command is known."""
    return " ".join(
        " ".join([word for word in words if word[0] not in "-0123456789>&"][:3])
        for words in _acting(command)[-1:]
    )


def brief(command: str) -> str:
    """The command without its documents, its preparations and the pipes that only trim its output."""
    if message := re.search(r"""-m "\$\(cat <<\S+\n(.*)""", command[:2000]):  # its first line says enough
        rest = command[message.end() :].partition(')"')[2]
        command = f'{command[: message.start()]}-m "{message[1]}"{rest}'
    command = re.sub(r"^(?:cd \S+ && )?(?:git add [^&\n]*&& )?", "", _without_documents(command)[:2000])
    return re.sub(r" 2>&1| ?\| ?(?:head|tail) -n? ?\d+", "", command)


def _acting(command: str) -> list[list[str]]:
    return [
        words
        for words in _commands(command)
        if words[0] not in _LOOKING and not re.match(_ASKS_GIT, " ".join(words[:2]))
    ]


def _commands(command: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for token in re.findall(_TOKEN, _without_documents(command)[:_READ]):
        if token in _ENDS:
            commands.append([])
        elif token.strip("\\\n"):
            commands[-1].append(token)
    return [words for words in commands if words]


def _without_documents(command: str) -> str:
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


def _of_one(tokens: list[str]) -> Iterator[Effect]:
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
        files = [word for word in named if word.strip("'\"")][1:]
        files = [word for word in files if not re.match(r"""['"]?s[/|#]""", word)]
        if in_place or program == "sed":
            yield from (("writes" if in_place else "reads", path) for path in files)
    elif program in ("cat", "head", "tail", "nl", "less", "bat"):
        yield from (("reads", path) for path in named)
    elif program in ("tee", "touch", "rm"):
        yield from (("deletes" if program == "rm" else "writes", path) for path in named)
    elif program in ("mv", "cp") and len(named) == 2:
        if program == "mv":
            yield "deletes", named[0]
        yield "writes", named[1]
