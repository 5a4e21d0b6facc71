"""Codex: its markers, its limit and its login. `log` reads its logs, and `launch` starts it."""

from __future__ import annotations

from backfold.clients import kinds
from backfold.clients.client import Client, Headers, LogFolder, Login, Marker, Subscription
from backfold.providers.models import Window
from backfold.providers.plain import get

_WINDOW = 272_000  # of its default model, and of any that it does not know

_MARKERS = (
    Marker(kinds.TAG, "<goal_internal_context>", r"[\w-]{1,40}_internal_context"),
    Marker(kinds.TAG, "<skill>", "skill|turn_aborted|user_shell_command|collaboration_mode|model_switch"),
    Marker(kinds.OPENING, "# AGENTS.md instructions"),
    Marker(kinds.OPENING, "Another language model started to solve this problem"),
    Marker(kinds.OPENING, "Message Type: MESSAGE\nTask name:", r"Message Type: \w+\nTask name:"),
    Marker(kinds.OPENING, "Warning: apply_patch was requested"),
    Marker(
        kinds.PREFACE,
        "# AGENTS.md instructions for /shop\n\n<INSTRUCTIONS>\nUse tabs.\n</INSTRUCTIONS>",
        r"# AGENTS\.md instructions.*\n\s*<INSTRUCTIONS>(?s:.*)</INSTRUCTIONS>",
    ),
    Marker(
        kinds.REQUEST,
        "# Context from my IDE setup:\ncart.py\n## My request for Codex:\nFix it.",
        r"# Context from my IDE setup:.*\n## My request for Codex:(.*)",
    ),
    Marker(kinds.NOISE, "<turn_aborted>"),
    Marker(kinds.NOISE, "Warning: apply_patch was requested via"),
    Marker(kinds.REPORT, "Message Type: MESSAGE\nTask name:", r"Message Type: \w+\nTask name:"),
    Marker(kinds.PARTIAL_SETTING, "<environment_context>", "<environment_c"),
    Marker(kinds.FOLDER, "<cwd>/shop</cwd>", "<cwd>"),
    Marker(
        kinds.COMMAND_HEADER,
        "Wall time: 1 seconds\nProcess exited with code 0\nOutput:\n",
        r"(?:(?:Chunk ID|Wall time|Process|Exit code|Original token count|Total output lines)\b.*\n)+"
        r"Output:(?:\n|$)(?:Total output lines: \d+\n\n)?",
    ),
    Marker(
        kinds.SCRIPT_HEADER,
        "Script completed\nWall time 0.1 seconds\nOutput:\n",
        r"Script (?:completed|failed|terminated|running).*\n(?:Wall time.*\n)?Output:\n*",
    ),
    Marker(kinds.SCRIPT_ERROR, "Script error:\n"),
    Marker(kinds.FAILURE, "apply_patch verification failed", r"apply_patch \w+ failed"),
    Marker(kinds.FAILURE, "Script failed\nWall time 0.1 seconds", r"Script (?:failed|terminated|error:)\n"),
    Marker(kinds.WORK_NOTICE, "Message Type:"),
    Marker(kinds.STILL_RUNNING, "interrupted by new input"),
    Marker(kinds.SCRIPT_TOOL, "exec", r"(?:functions(?:\.|__))?exec"),
    Marker(
        kinds.PLAN_PROPOSED,
        "<proposed_plan>1. Move the totals.</proposed_plan>",
        r".*<proposed_plan>(.*?)(?:</proposed_plan>|\Z)",
    ),
    Marker(kinds.SKILL_TEXT, "<skill>\n<name>pdf</name>", r"<skill>\s*<name>([^<\n]{1,200})"),
)


def limit(model: str, headers: Headers, *, context: int = 0, compacts_at: int = 0) -> Window:
    context = context or _WINDOW
    return Window(context, context, min(context * 9 // 10, compacts_at or context))


def _is_subscriber(login: Login) -> bool:
    return (
        "chatgpt-account-id" in login.headers
        or "/backend-api/codex/" in login.path
        or f".{login.host}".endswith(".chatgpt.com")
        or any(get(claims, "https://api.openai.com/auth", "chatgpt_account_id") for claims in login.claims)
    )


CLIENT = Client(
    "Codex",
    _MARKERS,
    user_agent=r"(?i)codex[\w -]*/",
    own_header="x-codex-window-id",  # its user agent is that of whichever program embeds it
    usual_limit=limit,
    subscription=Subscription("ChatGPT", _is_subscriber),
    command="codex",
    log_folders=(
        LogFolder("CODEX_HOME", ".codex", "sessions", "**/rollout-*.jsonl"),
        LogFolder("CODEX_HOME", ".codex", "archived_sessions", "rollout-*.jsonl"),
    ),
    log=f"{__name__}.log:LOG",
    launcher=f"{__name__}.launch:LAUNCHER",
)
