"""Gemini CLI: its markers, its limit and its login. `log` reads its logs, and `launch` starts it."""

from __future__ import annotations

from backfold.clients import kinds
from backfold.clients.client import Client, Headers, LogFolder, Marker, Subscription
from backfold.providers.models import Window

THRESHOLD = 0.5  # the share of the window at which it compacts by default

_MARKERS = (
    Marker(kinds.TAG, "<state_snapshot>", "state_snapshot"),
    Marker(kinds.OPENING, "Here is the user's editor context"),
    Marker(kinds.OPENING, "Here is a summary of changes in the user's editor context"),
    Marker(kinds.OPENING, "System: Please continue"),
    Marker(kinds.OPENING, "System: Potential loop"),
    Marker(kinds.OPENING, "Background execution update:"),
    Marker(kinds.NOISE, "Here is the user's editor context", "Here is .{0,30}the user's editor context"),
    Marker(
        kinds.NOISE, "System: Please continue.", r"System: (?:Please continue\.?\s*$|Potential loop detected)"
    ),
    Marker(kinds.REPORT, "Background execution update:"),
    Marker(kinds.FILES_FOLLOW, "--- Content from referenced files ---"),
    Marker(
        kinds.ADDENDUM,
        "\n--- Newly Discovered Project Context ---\nUse tabs.\n--- End Project Context ---",
        r"--- Newly Discovered Project Context ---\n(?:(?!\n--- Newly ).)*--- End Project Context ---",
    ),
    Marker(kinds.RULES, "--- Context from: shop/NOTES.md ---", "--- Context from: "),
    Marker(kinds.SETTING, "<session_context"),
    Marker(kinds.FOLDER, "I'm currently working in the directory: /shop", "working in the directory:"),
    Marker(kinds.FOLDER, "**Workspace Directories:**\n  - /shop", r"Workspace Directories:\*\*\s+-"),
    Marker(kinds.REGENERATED, "<session_context>"),
    Marker(kinds.COLLAPSED, "[Tool output collapsed from previous turn"),
    Marker(kinds.REFUSAL, "Plan rejected. "),
    Marker(kinds.REFUSAL, "[Operation Cancelled]"),
    Marker(kinds.REFUSAL, "User dismissed"),
    Marker(kinds.REASON, "Plan rejected. User feedback: Use tabs.", "User feedback"),
    Marker(kinds.MID_TURN, "User steering update:\nUse tabs.", "User steering update"),
    Marker(kinds.AFTERWORD, "\n\nThe plan is stored at:"),
    Marker(kinds.AFTERWORD, "\nInternal instruction: "),
    Marker(
        kinds.COMMAND_HEADER,
        "Command: ls\nDirectory: (root)\nOutput: ",
        r"(?:<(?:tool_output_masked|untrusted_context)>\n)?"
        r"(?:Command: (?s:.{0,5000}?)\nDirectory: .*\n)?(?:Output|Stdout):\s",
    ),
    Marker(
        kinds.COMMAND_HEADER,
        "IMPORTANT: The file content has been truncated.\nStatus: a\nAction: b\n\n"
        "--- FILE CONTENT (truncated) ---\n",
        r"\n?IMPORTANT: The file content has been truncated\.\n"
        r"(?:.*\n){2,3}--- FILE CONTENT \(truncated\) ---\n",
    ),
    Marker(
        kinds.COMMAND_FOOTER,
        "Process Group PGID: 4711",
        r"(?:Process Group PGID|Background PIDs): .*|(?:Error|Stderr|Exit Code|Signal): \((?:none|empty)\)"
        r"|</(?:tool_output_masked|untrusted_context)>",
    ),
    Marker(kinds.STOPPED, "Signal: 15", r"Signal: (?:[1-9]\d?|SIG[A-Z]+)$"),
    Marker(kinds.FAILURE, "[Operation Cancelled]", "operation cancel"),
    Marker(kinds.WORK_NOTICE, "Background execution"),
    Marker(kinds.SKILL_RESULT, '<activated_skill name="pdf">', r"activated_skill\w{0,10}"),
)


def limit(model: str, headers: Headers, *, threshold: float = THRESHOLD) -> Window:
    context = 256_000 if model.startswith("gemma-4") else 1_048_576
    return Window(context, context, int(context * threshold))


CLIENT = Client(
    "Gemini CLI",
    _MARKERS,
    user_agent="GeminiCLI|.*proxy_client=geminicli",
    usual_limit=limit,
    subscription=Subscription("Google", lambda login: login.code_assist),
    command="gemini",
    log_folders=(LogFolder("GEMINI_CLI_HOME", "", ".gemini/tmp", "*/chats/session-*.json*"),),
    log=f"{__name__}.log:LOG",
    launcher=f"{__name__}.launch:LAUNCHER",
)
