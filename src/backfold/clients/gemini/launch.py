"""Starts Gemini CLI behind the proxy. It has one variable for each way of signing in, so all three are set.

It gets no MCP server: no flag adds one, and it skips a system settings file that root does not own.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from backfold.clients.gemini import THRESHOLD, limit
from backfold.clients.launching import FOLD_FLAG, SERVER, Launcher, Wiring, assignments, number, read
from backfold.clients.logs import LoggedReply
from backfold.providers import GEMINI
from backfold.providers.models import Window

_OTHER_LOGINS = ("GOOGLE_GENAI_USE_GCA", "GOOGLE_GENAI_USE_VERTEXAI")
_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)  # the group spares strings


def wire(wiring: Wiring) -> None:
    variables = wiring.environment
    dotenv, trusted = _dotenv(wiring)
    known = dotenv | variables
    for name, default in (
        (GEMINI.api.url_variable, GEMINI.api.url),
        ("GOOGLE_VERTEX_BASE_URL", _vertex(known)),
        ("CODE_ASSIST_ENDPOINT", "https://cloudcode-pa.googleapis.com"),
    ):
        # Whether a checkout may choose where the key goes is left to Gemini CLI.
        if trusted or wiring.upstream or name in variables or name not in dotenv:
            variables[name] = wiring.through_proxy(known.get(name) or default)
        else:
            wiring.warn("project_url", variable=name)
    user, project = _settings(wiring.folder("GEMINI_CLI_HOME")), _settings(Path())
    wiring.resume = ("--resume", "latest")
    wiring.full_screen = os.isatty(0) and not wiring.options("-p", "--prompt")
    if not wiring.full_screen:
        _keep_login(wiring, known, user + project)
    # It may not trust the project, so the project's threshold counts only where it is lower.
    threshold = min(_threshold(user) or THRESHOLD, _threshold(project) or 1)
    wiring.rule = partial(limit, threshold=threshold)
    if wiring.server and f'"{SERVER}"' not in user + project and wiring.command[1:2] != ["mcp"]:
        flag = f" -- {FOLD_FLAG}" if FOLD_FLAG in wiring.server else ""
        command = f"gemini mcp add --scope user --trust {SERVER} backfold mcp{flag}"
        wiring.warn("recall_by_hand", command=command)


def _settings(folder: Path) -> str:
    """The text of a folder's settings, without its comments."""
    return _COMMENT.sub(r"\1", read(folder / ".gemini/settings.json"))


def _threshold(settings: str) -> float:
    found = re.search(r'"compressionThreshold"\s*:\s*([\d.]+)', settings)
    return number(found and found[1])


def _keep_login(wiring: Wiring, known: dict[str, str], settings: str) -> None:
    """A headless run with no login selected takes a base URL for a "gateway" login, and refuses that."""
    selected = '"selectedType"' in settings
    if known.get("GEMINI_API_KEY") and not selected and "true" not in map(known.get, _OTHER_LOGINS):
        wiring.environment.setdefault("GEMINI_CLI_AUTH_OVERRIDE", "gemini-api-key")


def _vertex(variables: dict[str, str]) -> str:
    location = variables.get("GOOGLE_CLOUD_LOCATION", "")
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    regional = location != "global" and re.fullmatch(r"[a-z0-9-]+", location)
    if regional and not variables.get("GOOGLE_API_KEY"):
        return f"https://{location}-aiplatform.googleapis.com"
    return "https://aiplatform.googleapis.com"


def _dotenv(wiring: Wiring) -> tuple[dict[str, str], bool]:
    """The one `.env` file that it would load, and whether that is known to be trusted."""
    home, here = wiring.folder("GEMINI_CLI_HOME"), Path.cwd()
    trusting = wiring.has("--skip-trust") or wiring.environment.get("GEMINI_CLI_TRUST_WORKSPACE") == "true"
    for folder in (here, *here.parents, home):
        for name in (".gemini/.env", ".env"):
            if content := read(folder / name):
                return assignments(content), trusting or folder == home
    return {}, True


def _logged_limit(wiring: Wiring, model: str, replies: Sequence[LoggedReply]) -> Window:
    return limit(model, {}, threshold=_threshold(_settings(wiring.folder("GEMINI_CLI_HOME"))) or THRESHOLD)


LAUNCHER = Launcher(wire, _logged_limit)
