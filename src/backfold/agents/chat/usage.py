"""The commands of `backfold chat`, and what to say about half of one."""

from __future__ import annotations

from difflib import get_close_matches

from backfold.agents.display import inert_line
from backfold.agents.errors import AgentError
from backfold.phrases import phrase

COMMANDS = (
    *("/compress", "/context", "/model", "/pin", "/unpin", "/recall"),
    *("/session new", "/session list", "/session resume", "/help", "/exit"),
)


def error(name: str, text: str, lang: str) -> AgentError:
    """It quotes the help of the commands that the user may have meant."""
    typed = inert_line(f"{name} {text}".strip()[:60])
    meant = (
        [command for command in COMMANDS if command.startswith(name) or command.endswith(f" {name[1:]}")]
        or [command for command in COMMANDS if command.split()[0] == name.split()[0]]
        or get_close_matches(name, COMMANDS, 1)
    )
    lines = [f"  {line}" for line in phrase("chat.help", lang).splitlines() if line.startswith(tuple(meant))]
    if not lines:
        return AgentError("chat.unknown", line=typed)
    return AgentError("chat.usage", line=typed, usage="\n".join(lines))
