"""Claude Code: its markers, its limit and its login. `log` reads its logs, and `launch` starts it."""

from __future__ import annotations

import re

from backfold.clients import kinds
from backfold.clients.client import Client, Headers, LogFolder, Login, Marker, Subscription
from backfold.providers.models import Window

COMPACT_WINDOW = 400_000
_OUTPUT, _BUFFER = 20_000, 13_000  # tokens of that window that it keeps free
_SMALL_MODEL = r"claude-(?:3|[a-z]+-4(?!-[7-9](?!\d)))"  # up to 4.6, a window of a million is opt-in

_MARKERS = (
    Marker(kinds.TAG, "<ide_opened_file>", r"(?:ide|local-command)[-_][\w-]{1,40}"),
    Marker(kinds.TAG, "<bash-input>", "bash-(?:input|stdout|stderr)"),
    Marker(kinds.TAG, "<command-name>", "command-(?:name|message|args)"),
    Marker(kinds.TAG, "<teammate-message>", "(?:cross-session|teammate)-message"),
    Marker(kinds.OPENING, "Base directory for this skill:"),
    Marker(kinds.OPENING, "Caveat: The messages below were generated"),
    Marker(kinds.OPENING, "[SYSTEM NOTIFICATION"),
    Marker(kinds.OPENING, "[MESSAGE FROM NON-USER"),
    Marker(kinds.OPENING, "[Subagent hand-back"),
    Marker(kinds.OPENING, "[Your previous response had no"),
    Marker(kinds.OPENING, "[Stop hook feedback"),
    Marker(
        kinds.OPENING,
        "PostToolUse:Edit hook blocking error",
        r"(?:Stop|SubagentStop|SessionStart|(?:Pre|Post)ToolUse|UserPromptSubmit)(?::\S{1,80})? hook \w",
    ),
    Marker(kinds.OPENING, "Operation stopped by hook:"),
    Marker(kinds.OPENING, "Output token limit hit"),
    Marker(kinds.OPENING, "This session is being continued from a previous conversation"),
    Marker(kinds.OPENING, "CRITICAL: Respond with TEXT ONLY"),
    Marker(kinds.OPENING, "Your tool call was malformed and could not"),
    Marker(kinds.OPENING, "Tool loaded.", r"Tool loaded\.\s*$"),
    Marker(
        kinds.PREFACE, "[Request interrupted by user]", r"\s*\[Request interrupted by user[^\]\n]{0,40}\]?"
    ),
    Marker(kinds.COMMAND_NAME, "<command-name>/review</command-name>", "<command-name>(.*)</"),
    Marker(kinds.COMMAND_WORDS, "<command-args>the cart</command-args>", "<command-args>(.*)</"),
    Marker(kinds.COMMAND_OUTPUT, "<local-command-std"),
    Marker(
        kinds.QUOTED_FILE,
        "<system-reminder>\nContents of /shop/CLAUDE.md",
        r"<system-reminder>\s*(?:(?:Called|Result of calling) the \w+ tool|Contents of "
        r"|Note: .{1,500} was modified|The user selected the lines)",
    ),
    Marker(kinds.RUN_ID, "user_1_session_0a1b2c3d-0000-4000-8000-0a1b2c3d4e5f", "_session_[0-9a-f-]{36}$"),
    Marker(kinds.RUN_ID, '{"session_id":"0a1b2c3d"}', '"session_id": ?"[^"]{0,100}"'),
    Marker(kinds.REFUSAL, "The user doesn't want to proceed", "The user doesn't want to (?:proceed|take)"),
    Marker(kinds.REFUSAL, "Permission for this tool use was denied"),
    Marker(kinds.REFUSAL, "The agent proposed a plan that was rejected"),
    Marker(kinds.REFUSAL, "[Request interrupted by user"),
    Marker(kinds.REASON, "the user said:\nUse tabs.", "[Tt]he user said|reason for the rejection"),
    Marker(kinds.STOCK_REASON, "The user wants to clarify", "The user (?:wants to clarify|has indicated)"),
    Marker(
        kinds.MID_TURN,
        "<system-reminder>\nThe user sent a new message while you were working:\nUse tabs.",
        "The user sent (?:a new message while you were working|the following message)",
    ),
    Marker(kinds.AFTERWORD, "\n\nPlease address this message and continue"),
    Marker(kinds.AFTERWORD, "\n\nIMPORTANT: After completing your current task"),
    Marker(kinds.AFTERWORD, "\n\nThis is how Claude Code surfaces messages the user"),
    Marker(kinds.AFTERWORD, "\n\nNote: The user's next message may contain"),
    Marker(kinds.AFTERWORD, "</tool_use_error>"),
    Marker(kinds.ANSWERS, "Your questions have been answered"),
    Marker(kinds.ANSWERS, "The user answered"),
    Marker(kinds.AFTER_ANSWERS, ". You can now continue with"),
    Marker(kinds.AFTER_ANSWERS, ". Read the answers carefully"),
    Marker(kinds.NO_ANSWER, "No response after"),
    Marker(kinds.FAILURE, "<tool_use_error>", "tool_use_error>"),
    Marker(kinds.ERROR, "<tool_use_error>"),
    Marker(kinds.STOPPED, "[Request interrupted by user", "Request interrupted by user"),
    Marker(kinds.STOPPED, "<status>killed</status>", "killed</status>"),
    Marker(kinds.STILL_RUNNING, "waiting for interactive input"),
    Marker(kinds.AFTER_REPORT, "\nagentId: a1 (for resuming)", r"\n(?:agentId: \w+ \(|<usage>)"),
    Marker(
        kinds.TASK_LINE, "#2 [pending] Ship it", r"#(\w+)\.? \[(\w+)\] (.+?)(?: \[blocked by [^\]\n]*\])?$"
    ),
    Marker(kinds.PLAN_HEADING, "## Approved Plan"),
    Marker(
        kinds.SKILL_TEXT,
        "Base directory for this skill: /skills/pdf",
        r"Base directory for this skill: (?:.{0,500}[/\\])?([^/\\\n]{0,200}[^/\\\r\n ])[/\\\r ]*$",
    ),
    Marker(kinds.SKILL_FOLLOWS, "Launching skill: "),
)


def limit(
    model: str,
    headers: Headers,
    *,
    compact_window: int = COMPACT_WINDOW,
    context: int = 1_000_000,
    percent: float = 100,
) -> Window:
    if re.search(_SMALL_MODEL, model) and "context-1m" not in headers.get("anthropic-beta", ""):
        context = min(context, 200_000)
    usable = min(context, compact_window) - _OUTPUT
    return Window(context, context, min(usable - _BUFFER, int(usable * percent / 100)))


def _is_subscriber(login: Login) -> bool:
    if any(token.startswith("sk-ant-oat") for token in login.tokens):
        return True
    # The login has a beta of its own, which shows it even if the token's prefix changes.
    return not login.has_key and bool(re.search(r"\boauth-\d", login.headers.get("anthropic-beta", "")))


CLIENT = Client(
    "Claude Code",
    _MARKERS,
    user_agent="claude-cli/",
    subagent_header="x-claude-code-agent-id",
    usual_limit=limit,
    subscription=Subscription("Claude", _is_subscriber),
    command="claude",
    log_folders=(LogFolder("CLAUDE_CONFIG_DIR", ".claude", "projects", "*/*.jsonl", skipped=("agent-",)),),
    log=f"{__name__}.log:LOG",
    launcher=f"{__name__}.launch:LAUNCHER",
)
