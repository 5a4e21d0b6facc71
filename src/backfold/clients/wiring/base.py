"""A command on its way to the proxy, and forgiving readers for other programs' settings."""

from __future__ import annotations

import atexit
import json
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from backfold.clients.compaction import Rule
from backfold.phrases import Notice
from backfold.providers.plain import Json, get

log = logging.getLogger("backfold")

FOLD_FLAG = "--fold-tool"
SERVER = "backfold"  # our MCP server's name; a user's own server of that name is not replaced
_ASSIGNMENT = re.compile(r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*["']?([^\s"'#]*)""", re.MULTILINE)


class Option(NamedTuple):
    value: str
    start: int  # its place in the command
    end: int


@dataclass
class Wiring:
    proxy: str  # its URL, which ends in its token
    command: list[str]
    environment: dict[str, str] = field(repr=False)
    upstream: str | None  # replaces whichever the program would have used
    server: list[str] = field(default_factory=list)  # the MCP server's command, if one is wanted
    status_command: str = ""  # prints the status line, if there is a terminal for one
    upstreams: dict[str, str] = field(default_factory=dict)
    client: str = ""  # which coding agent it is, if any
    rule: Rule | None = None  # where it compacts by itself
    full_screen: bool = False  # whether it draws the terminal, where others print lines
    has_status_line: bool = False  # ours, that is

    @property
    def token(self) -> str:
        return self.proxy.rpartition("/")[2]

    def warn(self, notice: str, **facts: str) -> None:
        log.warning(Notice(f"notice.{notice}", client=self.client, **facts))

    def through_proxy(self, url: str, version: str = "") -> str:
        """The base URL to use in place of `url`. Some clients expect theirs to end in a `version`."""
        if self.upstream:
            has_path = urlsplit(self.upstream).path.strip("/")
            url = self.upstream if has_path else self.upstream.rstrip("/") + version
        start = f"/{len(self.upstreams)}"
        self.upstreams[start] = url
        return self.proxy + start

    def folder(self, variable: str, default: str = "") -> Path:
        """The folder that a variable names, or else `default` in the home folder."""
        home = self.environment.get("USERPROFILE" if os.name == "nt" else "HOME") or os.path.expanduser("~")
        return Path(self.environment.get(variable) or Path(home, default))

    def has(self, *flags: str) -> bool:
        return any(word in flags for word in self._before_dashes())

    def options(self, *names: str) -> list[Option]:
        """Each use of an option, as `--name value`, `--name=value` or `-nvalue`."""
        words, found = self._before_dashes(), []
        for index, word in enumerate(words):
            name, equals, value = word.partition("=")
            if word in names:
                found += [Option(value, index, index + 2) for value in words[index + 1 : index + 2]]
            elif equals and name in names:
                found.append(Option(value, index, index + 1))
            elif word[:2] in names:
                found.append(Option(word[2:], index, index + 1))
        return found

    def ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run the program with other arguments, for what only it knows. Its output can hold keys."""
        program = shutil.which(self.command[0], path=self.environment.get("PATH")) or self.command[0]
        try:
            # A file, since opencode can exit before a pipe has taken all its output.
            with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
                done = subprocess.run(
                    [program, *arguments],
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.PIPE,
                    encoding="utf-8",
                    errors="replace",
                    timeout=60,
                )
                output.seek(0)
                return subprocess.CompletedProcess(arguments, done.returncode, output.read(), done.stderr)
        except (OSError, subprocess.TimeoutExpired):
            return subprocess.CompletedProcess(arguments, 1, "", "")

    def _before_dashes(self) -> list[str]:
        return self.command[: self.command.index("--")] if "--" in self.command else self.command


def read(path: Path | str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, ValueError):
        return ""


def parsed(source: str, parse: Callable[[str], Any] = json.loads) -> Json:
    """Empty if it is broken: the program itself says best what is wrong."""
    try:
        return table(parse(source))
    except (ValueError, RecursionError):
        return {}


def assignments(dotenv: str) -> dict[str, str]:
    """The variables that the text of a `.env` file sets."""
    return dict(_ASSIGNMENT.findall(dotenv))


def table(value: Any, *path: str) -> Json:
    return found if isinstance(found := get(value, *path), dict) else {}


def text(value: Any, *path: str) -> str:
    return found if isinstance(found := get(value, *path), str) else ""


def number(value: object) -> float:
    """A number above 0, from a setting or a variable, or else 0."""
    with suppress(ValueError):
        return found if 0 < (found := float(str(value))) < 1e12 else 0
    return 0


def is_on(value: object) -> bool:
    return str(value).strip().lower() in ("1", "true", "yes", "on")


def merged(*layers: Json) -> Json:
    """Later layers win, table by table."""
    result: Json = {}
    for layer in layers:
        for key, value in layer.items():
            result[key] = merged(table(result, key), value) if isinstance(value, dict) else value
    return result


def private_file(content: bytes, name: str) -> str:
    """A file that only this user can read, until we exit. Anyone can read a command line."""
    folder = tempfile.mkdtemp(prefix="backfold-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, name)
    path.write_bytes(content)
    return str(path)
