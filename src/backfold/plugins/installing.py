"""`Plugin`, which describes one client's, and putting its files in place."""

from __future__ import annotations

import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from platformdirs import user_data_path

from backfold.clients.calls import RECALL_TOOL
from backfold.clients.launching import RUN_VARIABLE, read
from backfold.errors import SettingError
from backfold.files import decode, write_private
from backfold.phrases import LANGUAGES, Notice, phrase
from backfold.plugins import PLUGINS
from backfold.plugins.link import PROTOCOL, Link
from backfold.providers.plain import Json
from backfold.recall.answering import QUERY_DESCRIPTION, TOOL_DESCRIPTION
from backfold.text import one_line

if TYPE_CHECKING:
    from backfold.plugins.engine import Engine

Changes = Iterator[Notice]  # each is made before it is yielded
_HEADING = "// Written by `backfold install`. `backfold uninstall` removes it.\n"


def _no_changes() -> Changes:
    yield from ()


class Plugin(NamedTuple):
    client: str  # its name for users
    command: str
    serve: Callable[[Engine], None]  # runs for as long as the shim needs the engine
    files: Callable[[str], Mapping[Path, str]]  # from a language to the files that are wholly ours
    # These change the client's own settings, and can be run twice.
    register: Callable[[], Changes] = _no_changes
    unregister: Callable[[], Changes] = _no_changes
    # What its settings say: "absent", the name of a phrase for what stops the plugin, or nothing.
    obstacle: Callable[[], str] = lambda: ""
    link: type[Link] = Link


def plugin_of(command: str) -> Plugin:
    plugin: Plugin = resolve_name(PLUGINS[command])
    return plugin


def install(plugin: Plugin, lang: str) -> Changes:
    files = plugin.files(lang)
    if files and plugin.obstacle() == "absent":  # They are of no use unless the client can register them.
        _program(plugin.command)
    for path, text in files.items():
        if read(path) != text:
            _check_ours(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_private(path, text.encode())
            yield Notice("plugin.wrote", file=path)
    yield from plugin.register()


def uninstall(plugin: Plugin) -> Changes:
    yield from plugin.unregister()
    for path in filter(Path.exists, plugin.files(LANGUAGES[0])):
        _check_ours(path)
        path.unlink()
        yield Notice("plugin.removed", file=path)
    shutil.rmtree(own_folder(plugin.command), ignore_errors=True)


def state(plugin: Plugin) -> Notice:
    """Whether it is installed, and whether it works."""
    facts = {"client": plugin.client, "command": plugin.command}
    try:
        written, obstacle = [plugin.files(lang) for lang in LANGUAGES], plugin.obstacle()
    except SettingError as error:
        return Notice("plugin.unknown", cause=one_line(str(error), 600), **facts)
    if obstacle == "absent" or (written[0] and not any(map(Path.exists, written[0]))):
        return Notice("plugin.absent", **facts)
    if not any(all(read(path) == text for path, text in files.items()) for files in written):
        return Notice("plugin.outdated", **facts)
    if obstacle:
        return Notice(f"plugin.{obstacle}", **facts)
    if not (started := _started_file(plugin.command)).exists():
        return Notice("plugin.unused", **facts)
    when = datetime.fromtimestamp(started.stat().st_mtime)
    return Notice("plugin.works", when=f"{when:%Y-%m-%d %H:%M}", **facts)


def note_start(command: str) -> None:
    """Only a start by the client itself shows that it loads the plugin."""
    _started_file(command).parent.mkdir(0o700, parents=True, exist_ok=True)
    _started_file(command).touch()


def own_folder(command: str) -> Path:
    return user_data_path("backfold", appauthor=False).absolute() / "plugins" / command


def client_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default).expanduser().absolute()


def settings_in(file: Path) -> Json:
    """A client's JSON or TOML. If a broken file counted as empty, `uninstall` would leave our entries."""
    kind, parse = ("TOML", tomllib.loads) if file.suffix == ".toml" else ("JSON", json.loads)
    try:
        text = decode(file.read_bytes()) if file.exists() else ""
        settings = parse(text) if text.strip() else {}
        if kind == "JSON":
            as_file(settings)  # Python reads some values that JSON cannot hold, such as NaN.
    except OSError as error:
        raise SettingError(f"{file} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{file} is not valid {kind}, so it is left as it is: {error}") from None
    if not isinstance(settings, dict):
        raise SettingError(f"{file} holds no JSON object, so it is left as it is")
    return settings


def as_file(settings: Json) -> bytes:
    return f"{json.dumps(settings, indent=2, ensure_ascii=False, allow_nan=False)}\n".encode()


def backfold_command(*arguments: str) -> list[str]:
    """A desktop app has no shell's PATH. Without -P, a project's own json.py would be imported."""
    return [sys.executable, "-P", "-m", "backfold", *arguments]


def shim(client: str, command: str, lang: str, *sources: str) -> str:
    """One file of JavaScript: what the shim must know even without the engine, then the `sources`."""
    query = {"type": "string", "description": QUERY_DESCRIPTION}
    known = {
        "command": backfold_command("plugin", command, "--protocol", str(PROTOCOL)),
        "underRun": RUN_VARIABLE,
        "recall": {
            "name": RECALL_TOOL,
            "description": TOOL_DESCRIPTION,
            "schema": {"type": "object", "properties": {"query": query}, "required": ["query"]},
        },
        "says": {
            name: phrase(f"plugin.{name}", lang, client=client, command=command, cause="{cause}")
            for name in ("alone", "slow", "no_recall", "shows_memory")
        },
    }
    texts = [(pkgutil.get_data(__package__, f"shims/{name}") or b"").decode() for name in sources]
    return "\n".join([f"{_HEADING}const BACKFOLD = {json.dumps(known, indent=2)}\n", *texts])


def run_client(command: str, *arguments: str) -> Notice:
    """Has a client change its own settings, since it knows best how to keep the rest of them."""
    program, words = _program(command), " ".join([command, *arguments])
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=120,
        )
    except subprocess.TimeoutExpired:
        raise SettingError(f"`{words}` did not end") from None
    if done.returncode:
        raise SettingError(f"`{words}` failed: {one_line(done.stderr or done.stdout)}")
    return Notice("plugin.ran", command=words)


def _program(command: str) -> str:
    if not (program := shutil.which(command)):
        raise SettingError(f"{command} is not on the PATH")
    return program


def _started_file(command: str) -> Path:
    return own_folder(command) / "started"


def _check_ours(path: Path) -> None:
    if path.suffix == ".js" and path.exists() and not read(path).startswith(_HEADING):
        raise SettingError(f"{path} was not written by backfold, so it is left as it is. Move it away")
