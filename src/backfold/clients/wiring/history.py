"""Where the coding agents keep their logs, and the limits that they worked under. Only files are read."""

from __future__ import annotations

import os
import stat
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from backfold.clients import compaction
from backfold.clients.logs.timeline import Reply
from backfold.clients.wiring import claude, codex, gemini
from backfold.clients.wiring.base import Wiring
from backfold.providers.models import Window, window_of

_LIMITS = MappingProxyType(
    {
        compaction.CLAUDE: claude.read_own_limit,
        compaction.CODEX: codex.read_own_limit,
        compaction.GEMINI: gemini.read_own_limit,
    }
)
_LONG_CONTEXT = MappingProxyType({"anthropic-beta": "context-1m"})


class _Unstarted(Wiring):
    """A client that is never run, since it might use the network."""

    def __init__(self) -> None:
        super().__init__("", [""], dict(os.environ), None)

    def ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.CompletedProcess(arguments, 1, "", "")


def places() -> list[tuple[Path, str]]:
    """Each folder of logs, with the pattern of its conversations. Those of subagents do not match."""
    folder = _Unstarted().folder
    return [
        (folder("CLAUDE_CONFIG_DIR", ".claude") / "projects", "*/*.jsonl"),
        (folder("CODEX_HOME", ".codex") / "sessions", "**/rollout-*.jsonl"),
        (folder("CODEX_HOME", ".codex") / "archived_sessions", "rollout-*.jsonl"),
        (folder("GEMINI_CLI_HOME") / ".gemini/tmp", "*/chats/session-*.json*"),
    ]


def recent(most: int) -> list[str]:
    """The newest first."""
    return [str(path) for _, path in sorted(_logs(), reverse=True)[:most]]


def _logs() -> Iterator[tuple[float, Path]]:
    for folder, pattern in places():
        with suppress(OSError):
            for path in folder.glob(pattern):
                with suppress(OSError):
                    status = path.stat()
                    if stat.S_ISREG(status.st_mode) and status.st_size and not path.name.startswith("agent-"):
                        yield status.st_mtime, path


def limits(client: str | None, replies: Sequence[Reply], model: str) -> Window | None:
    """By the user's settings, unless the log shows that others held when it was written."""
    if (read := _LIMITS.get(client or "")) is None:
        return None
    read(wiring := _Unstarted())
    usual, long = wiring.rule and wiring.rule(model, {}), wiring.rule and wiring.rule(model, _LONG_CONTEXT)
    if not (usual and long):
        return None
    largest = max((reply.prompt for reply in replies), default=0)
    window = long if largest > usual.size else usual
    stated = next((reply.window for reply in reversed(replies) if reply.window), 0)
    # Older logs state the whole window, and newer ones a little less.
    if stated and not 0.94 < window.size / stated < 1.01:
        window = compaction.codex(model, {}, context=stated)
    listed = window_of(model)
    if listed and largest <= listed.input_limit < window.input_limit:
        window = replace(listed, compacts_at=min(window.compacts_at, listed.input_limit))
    return replace(window, size=max(window.size, largest), input_limit=max(window.input_limit, largest))
