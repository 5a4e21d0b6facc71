"""Points a program at a private proxy, without editing its configuration.

`wire` hands a `Wiring` to the client's `Launcher`, which changes the command and the variables in it. The
functions after `wire` read other programs' settings for the launchers, and forgive whatever is broken there.
"""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from pkgutil import resolve_name
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from backfold import clients
from backfold.clients.client import Client, LimitRule
from backfold.clients.logs import LoggedReply
from backfold.phrases import Notice
from backfold.providers import ANTHROPIC, GEMINI, OPENAI
from backfold.providers.models import Window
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
    """A command on its way to the proxy. The launcher fills in the fields from `upstreams` on."""

    proxy: str  # its URL, which ends in its token
    command: list[str]
    environment: dict[str, str] = field(repr=False)
    upstream: str | None  # replaces whichever the program would have used
    server: list[str] = field(default_factory=list)  # the MCP server's command, if one is wanted
    status_command: str = ""  # prints the status line, if there is a terminal for one
    client: str = ""  # which coding agent it is, if any
    upstreams: dict[str, str] = field(default_factory=dict)  # by the start of the path at the proxy
    rule: LimitRule | None = None  # where it compacts by itself
    full_screen: bool = False  # whether it draws the terminal, where others print lines
    has_status_line: bool = False  # whether it shows our status line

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
        no_answer = subprocess.CompletedProcess(arguments, 1, "", "")
        if not self.command:
            return no_answer
        program = shutil.which(self.command[0], path=self.environment.get("PATH")) or self.command[0]
        try:
            # The output goes to a file, since opencode can exit before a pipe has taken all its output.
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
            return no_answer

    def _before_dashes(self) -> list[str]:
        return self.command[: self.command.index("--")] if "--" in self.command else self.command


class Launcher(NamedTuple):
    """The parts of a client that read its settings on this machine."""

    wire: Callable[[Wiring], None]
    # The window under which it wrote a log with this model and these replies, by the user's own settings.
    logged_limit: Callable[[Wiring, str, Sequence[LoggedReply]], Window] | None = None


def launcher_of(client: Client) -> Launcher:
    launcher: Launcher = resolve_name(client.launcher)
    return launcher


def wire(
    command: Sequence[str],
    environment: Mapping[str, str],
    proxy: str,
    upstream: str | None,
    server: Sequence[str] = (),
    status_command: str = "",
) -> Wiring:
    wiring = Wiring(proxy, list(command), dict(environment), upstream, list(server), status_command)
    program = PurePath(command[0]).stem.lower()
    if client := next((one for one in clients.CLIENTS if one.launcher and one.command == program), None):
        wiring.client = client.name
        launcher_of(client).wire(wiring)
    else:
        _any_program(wiring)
    _skip_forward_proxy(wiring.environment)
    return wiring


def _any_program(wiring: Wiring) -> None:
    variables = wiring.environment
    for api, version in ((OPENAI.api, "/v1"), (ANTHROPIC.api, ""), (GEMINI.api, "")):
        url = variables.get(api.url_variable) or api.url
        variables[api.url_variable] = wiring.through_proxy(url, version)


def _skip_forward_proxy(variables: dict[str, str]) -> None:
    """A company's proxy cannot reach our loopback port."""
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in variables):
        hosts = variables.get("no_proxy") or variables.get("NO_PROXY")
        if hosts != "*":
            variables["no_proxy"] = variables["NO_PROXY"] = f"{hosts},127.0.0.1" if hosts else "127.0.0.1"


def read(path: Path | str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, ValueError):
        return ""


def parsed(source: str, parse: Callable[[str], Any] = json.loads) -> Json:
    """A broken text gives no settings, since the program itself says best what is wrong."""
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
