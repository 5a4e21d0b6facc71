"""Claude Code: the `env` of its settings beats the environment, and `--settings` beats both."""

from __future__ import annotations

from pathlib import Path

from backfold.cli.wiring.base import Wiring, merged, parsed, private_file, read, table, text
from backfold.formats import ANTHROPIC
from backfold.formats.plain import Json

_VARIABLE = ANTHROPIC.api.url_variable


def wire(wiring: Wiring) -> None:
    flag = next(reversed(wiring.options("--settings")), None)
    given = (parsed(flag.value) or parsed(read(flag.value))) if flag else {}
    urls = [url for layer in (*_settings(wiring), given) if (url := text(layer, "env", _VARIABLE))]
    url = urls[-1] if urls else wiring.environment.get(_VARIABLE) or ANTHROPIC.api.url
    ours = wiring.environment[_VARIABLE] = wiring.through_proxy(url)
    if urls and (given or not flag):  # it takes one --settings, and reports an unreadable one itself
        place = slice(flag.start, flag.end) if flag else slice(1, 1)
        wiring.command[place] = ["--settings", private_file(merged(given, {"env": {_VARIABLE: ours}}))]


def _settings(wiring: Wiring) -> list[Json]:
    """The weakest first."""
    state = parsed(read(wiring.folder("CLAUDE_CONFIG_DIR") / ".claude.json"))
    files = {"user": wiring.folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json"}
    here = Path.cwd()
    projects = [table(state, "projects", folder.as_posix()) for folder in (here, *here.parents)]
    # A checkout must not choose where the key goes before Claude Code would let it.
    if wiring.has("-p", "--print") or any(project.get("hasTrustDialogAccepted") for project in projects):
        files |= {"project": here / ".claude/settings.json", "local": here / ".claude/settings.local.json"}
    chosen = wiring.options("--setting-sources")
    sources = [name.strip() for name in chosen[-1].value.split(",")] if chosen else list(files)
    return [state, *(parsed(read(path)) for source, path in files.items() if source in sources)]
