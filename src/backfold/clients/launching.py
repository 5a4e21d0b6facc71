"""Starts a client, behind a private proxy or for one question, without editing its configuration.

`wire` and `ask` hand a `Wiring` to the client's `Launcher`, which changes the command and the variables in
it. The functions from `read` on read other programs' settings, and forgive whatever is broken there.
"""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from pkgutil import resolve_name
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from backfold import clients
from backfold.clients.client import Client, LimitRule
from backfold.clients.logs import LoggedReply
from backfold.errors import BackfoldError
from backfold.phrases import Notice
from backfold.providers import ANTHROPIC, GEMINI, OPENAI
from backfold.providers.models import Window
from backfold.providers.plain import Json, get
from backfold.text import one_line

log = logging.getLogger("backfold")

FOLD_FLAG = "--fold-tool"
RUN_VARIABLE = "BACKFOLD_RUN"  # set for a client that we start, so that its plugin does not fold as well
SERVER = "backfold"  # our MCP server's name; a user's own server of that name is not replaced
_ASSIGNMENT = re.compile(r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*["']?([^\s"'#]*)""", re.MULTILINE)
HEADLESS_SECONDS = 1200
# What a client says when it fails, by the phrase that has the cure.
_FAILURES = (
    ("too_old", r"unknown option|unexpected argument|unrecognized subcommand|model_catalog_json"),
    ("limit", r"\b429\b|(usage|rate|session|weekly).limit|hit your .*limit|quota|credit balance"),
    ("login", r"\b401\b|logged in|/login|(log|sign) in again|authenticat|api.key|missing environment var"),
    ("too_long", r"too long|context.(window|length)|maximum length"),
    ("cut_off", r"output.token"),
)
# This program waits for its input to close, which also happens if we are killed. It then ends the client
# with its children, and removes the client's folder.
_WATCHER = """
import contextlib, os, shutil, signal, subprocess, sys
if client := sys.stdin.read():
    with contextlib.suppress(OSError):
        if os.name == "nt":
            subprocess.run(["taskkill", "/F", "/T", "/PID", client], capture_output=True)
        else:
            os.killpg(int(client), signal.SIGKILL)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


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
    is_left_alone: bool = False  # it starts as it would without us, and needs no proxy
    resume: Sequence[str] = ()  # the arguments that go on with its latest conversation
    resume_by_id: str = ""  # the option that takes a conversation's id instead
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


class HeadlessReply(NamedTuple):
    text: str
    prompt_tokens: int  # with the cached ones; 0 if the client does not say
    output_tokens: int
    dollars: float | None  # if the client says


class HeadlessError(BackfoldError):
    """A client gave no usable answer. `notice` has the cause and the cure, in any language."""

    def __init__(self, cause: str, client: str, said: str = "") -> None:
        self.cause = cause
        minutes = HEADLESS_SECONDS // 60
        self.notice = Notice(f"headless.{cause}", client=client, said=one_line(said), minutes=minutes)
        super().__init__(self.notice)

    @classmethod
    def quoting(cls, client: str, said: str) -> HeadlessError:
        causes = (cause for cause, pattern in _FAILURES if re.search(pattern, said[:1000], re.IGNORECASE))
        return cls(next(causes, "failed"), client, said)


class Headless(NamedTuple):
    """How a client answers one question with no tools. Both parts may raise `HeadlessError`."""

    # Takes the file with the instructions, and the text. It completes the command, may put more files beside
    # that one, and returns the client's standard input.
    prepare: Callable[[Wiring, Path, str], str]
    # Finds the reply in the lines of JSON that the client printed. It gives None if they have no outcome.
    reply: Callable[[Wiring, Sequence[Json]], HeadlessReply | None]


class Launcher(NamedTuple):
    """The parts of a client that read its settings on this machine."""

    wire: Callable[[Wiring], None]
    # The window under which it wrote a log with this model and these replies, by the user's own settings.
    logged_limit: Callable[[Wiring, str, Sequence[LoggedReply]], Window] | None = None
    headless: Headless | None = None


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
    if not wiring.is_left_alone:
        wiring.environment[RUN_VARIABLE] = "1"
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


def ask(client: Client, instructions: str, text: str) -> HeadlessReply:
    """Asks the user's own installed client, with its login, and with no tools and no session log.

    Ctrl-C does not reach the client. It is ended when this call ends, so a caller that wants to keep a paid
    answer through a `KeyboardInterrupt` calls from another thread than the main one.
    """
    headless = launcher_of(client).headless if client.launcher else None
    if not headless:
        raise HeadlessError("unsupported", client.name)
    if not (program := shutil.which(client.command)):
        raise HeadlessError("not_installed", client.name, client.command)
    wiring = Wiring("", [os.path.abspath(program)], dict(os.environ), None, client=client.name)
    try:
        with _watched_folder() as (folder, watch):
            (file := folder / "instructions.txt").write_bytes(instructions.encode(errors="replace"))
            prompt = headless.prepare(wiring, file, text)
            done = _run(wiring, prompt, folder / "empty", watch)
    except subprocess.TimeoutExpired:
        raise HeadlessError("timeout", client.name) from None
    except OSError as error:
        raise HeadlessError("failed", client.name, str(error)) from None
    # `splitlines` would also split at separators that JSON leaves as they are inside its strings.
    reply = headless.reply(wiring, [parsed(line) for line in done.stdout.split("\n")])
    if reply is None:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        errors = [line for line in lines if line.lower().startswith("error")]
        raise HeadlessError.quoting(client.name, (errors or lines)[-1])
    if not reply.text.strip():
        raise HeadlessError("empty", client.name)
    return reply


def _detached(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process that the terminal's signals do not reach."""
    flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    return subprocess.Popen(command, start_new_session=True, creationflags=flags, **options)


@contextmanager
def _watched_folder() -> Iterator[tuple[Path, Callable[[int], object]]]:
    """A private folder, and a function that takes a process's id. Neither outlasts the block, or us."""
    with tempfile.TemporaryDirectory(prefix="backfold-", ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-I", "-S", "-c", _WATCHER, folder]
        with _detached(command, stdin=subprocess.PIPE) as watcher:
            assert watcher.stdin
            pipe = watcher.stdin.fileno()
            yield Path(folder), lambda process: os.write(pipe, b"%d" % process)


def _run(
    wiring: Wiring, prompt: str, folder: Path, watch: Callable[[int], object]
) -> subprocess.CompletedProcess[str]:
    """The streams are files with no name, since a child of the client could hold a pipe open."""
    folder.mkdir()
    variables = wiring.environment | {"PWD": str(folder), RUN_VARIABLE: "1"}
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        given.write(prompt.encode(errors="replace"))
        given.seek(0)
        process = _detached(wiring.command, env=variables, cwd=folder, stdin=given, stdout=out, stderr=err)
        watch(process.pid)
        try:
            status = process.wait(HEADLESS_SECONDS)
        finally:
            process.kill()
            process.wait()
        out.seek(0)
        err.seek(0)
        printed = (stream.read().decode(errors="replace") for stream in (out, err))
        return subprocess.CompletedProcess(wiring.command, status, *printed)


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
