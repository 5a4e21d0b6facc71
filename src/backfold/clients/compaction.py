"""Where coding agents compact a conversation by themselves. They all go by the usage that is reported."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType

from backfold.providers.models import Window

Headers = Mapping[str, str]
# From a request's model and headers: the window that the client believes in, with its `compacts_at`.
Rule = Callable[[str, Headers], Window | None]

CLAUDE, CODEX, GEMINI, OPENCODE = "Claude Code", "Codex", "Gemini CLI", "opencode"
CLAUDE_COMPACT_WINDOW = 400_000
GEMINI_THRESHOLD = 0.5
_CLAUDE_OUTPUT, _CLAUDE_BUFFER = 20_000, 13_000
_CLAUDE_SMALL = re.compile(r"claude-(?:3|[a-z]+-4(?!-[7-9](?!\d)))")  # up to 4.6, a million is opt-in
_CODEX_WINDOW = 272_000  # of its default model, and of any that it does not know
_AGENTS = MappingProxyType(
    {
        CLAUDE: re.compile(r"claude-cli/"),
        CODEX: re.compile(r"codex[\w -]*/", re.IGNORECASE),
        GEMINI: re.compile(r"GeminiCLI|.*proxy_client=geminicli"),
        OPENCODE: re.compile(r"opencode/"),
    }
)


def client_of(headers: Headers) -> str:
    """The coding agent that sent a request, or an empty string."""
    if "x-codex-window-id" in headers:  # its user agent is that of whichever program embeds it
        return CODEX
    agent = headers.get("user-agent", "")
    return next((client for client, pattern in _AGENTS.items() if pattern.match(agent)), "")


def is_subagent(headers: Headers) -> bool:
    """Whether Claude Code sent it for a subagent."""
    return "x-claude-code-agent-id" in headers


def claude(
    model: str,
    headers: Headers,
    *,
    compact_window: int = CLAUDE_COMPACT_WINDOW,
    context: int = 1_000_000,
    percent: float = 100,
) -> Window:
    if _CLAUDE_SMALL.search(model) and "context-1m" not in headers.get("anthropic-beta", ""):
        context = min(context, 200_000)
    usable = min(context, compact_window) - _CLAUDE_OUTPUT
    return Window(context, context, min(usable - _CLAUDE_BUFFER, int(usable * percent / 100)))


def codex(model: str, headers: Headers, *, context: int = 0, limit: int = 0) -> Window:
    context = context or _CODEX_WINDOW
    return Window(context, context, min(context * 9 // 10, limit or context))


def gemini(model: str, headers: Headers, *, threshold: float = GEMINI_THRESHOLD) -> Window:
    context = 256_000 if model.startswith("gemma-4") else 1_048_576
    return Window(context, context, int(context * threshold))


def opencode(
    context: int, input_limit: int, output: int, *, reserved: int | None, most_output: int
) -> Window:
    """It has no figures of its own: all come from the model's entry in its catalogue."""
    most_output = most_output or 32_000
    output = min(output, most_output) or most_output
    reserved = min(output, 20_000) if reserved is None else reserved
    return Window(
        context, input_limit or context, input_limit - reserved if input_limit else context - output
    )


# For a client whose settings cannot be seen. By default opencode compacts near the model's own limit.
USUAL: Mapping[str, Rule] = MappingProxyType({CLAUDE: claude, CODEX: codex, GEMINI: gemini})
