"""What backfold knows of coding agents and other clients.

Each client has one module or folder, which describes it as a `Client`, and one row in `CLIENTS`. The other
modules serve all clients. `markers`, `calls`, `effects`, `replies` and `outputs` read a conversation, `logs`
and `history` read logs, and `launching` starts a client behind a proxy.
"""

from __future__ import annotations

import re

from backfold.clients import claude, cline, codex, gemini, mini_swe_agent, opencode, others, pi, qwen
from backfold.clients.client import Client, Headers, LimitRule

# Where two clients would claim a log or a login, the earlier row wins.
CLIENTS: tuple[Client, ...] = (
    *others.CLIENTS,
    qwen.CLIENT,  # its log looks like Gemini CLI's or like Claude Code's
    gemini.CLIENT,
    codex.CLIENT,
    pi.CLIENT,
    claude.CLIENT,
    opencode.CLIENT,
    mini_swe_agent.CLIENT,
    cline.CLIENT,
)


def client_of(headers: Headers) -> str:
    """The name of the coding agent that sent a request, or an empty string."""
    for client in CLIENTS:
        if client.own_header and client.own_header in headers:
            return client.name
    agent = headers.get("user-agent", "")
    return next((one.name for one in CLIENTS if one.user_agent and re.match(one.user_agent, agent)), "")


def is_subagent(headers: Headers) -> bool:
    return any(client.subagent_header and client.subagent_header in headers for client in CLIENTS)


def session_of(headers: Headers) -> str:
    return next((headers[one.session_header] for one in CLIENTS if one.session_header in headers), "")


def usual_limits() -> dict[str, LimitRule]:
    return {client.name: client.usual_limit for client in CLIENTS if client.usual_limit}
