"""The markers that clients, such as coding agents, leave in a conversation."""

from __future__ import annotations

import re

SESSION_CONTEXT = "<session_context>"  # opens the first message of Gemini CLI
COLLAPSED = "[Tool output collapsed from previous turn"  # Gemini CLI's note on a result that it cut

# Clients wrap injected text in these tags.
_INJECTED_TAGS = (
    r"system[-_]reminder|session_context|environment_context|user_instructions|turn_aborted|skill"
    r"|ide_[a-z_]+|local-command-[a-z]+|bash-std(?:out|err)|task-notification"
    r"|user-prompt-submit-hook|subagent_notification|user_shell_command|state_snapshot"
)
_INJECTED_OPEN = re.compile(rf"(?m)^[ \t]*<({_INJECTED_TAGS})>")
# A text is injected as a whole if it starts with one of the first list, or is one of the second.
_INJECTED_START = (
    "# AGENTS.md instructions",
    "[Request interrupted by user",
    "Caveat: The messages below were generated",
    "Base directory for this skill:",
    "This session is being continued from a previous conversation",
    "Another language model started to solve this problem",
    "CRITICAL: Respond with TEXT ONLY",
)
_INJECTED_WHOLE = ("What did we do so far?", "System: Please continue.")
# Claude Code's user field ends in the id of the run, in one of two spellings.
_RUN_ID = r'_session_[0-9a-f-]{36}$|"session_id": ?"[^"]{0,100}"'


def without_injected(text: str) -> str:
    """A user message's text without what the client added to it."""
    if text.lstrip().startswith(_INJECTED_START) or text.strip() in _INJECTED_WHOLE:
        return ""
    if text.lstrip().startswith("<command-") and not re.search(r"<command-args>\s*[^<\s]", text):
        return ""  # a slash command with nothing typed after it
    kept, at = [], 0
    while opened := _INJECTED_OPEN.search(text, at):
        end = text.find(f"</{opened[1]}>", opened.end())
        if end < 0:
            break
        kept.append(text[at : opened.start()])
        at = end + len(opened[1]) + 3
    rest = "".join([*kept, text[at:]])
    return rest.strip() if kept or rest.isspace() else rest


def is_our_tool(name: str, tool: str) -> bool:
    """Whether a call's `name` means our `tool`. MCP clients put the server's name before the tool's."""
    return name == tool or name.endswith((f"backfold_{tool}", f"backfold__{tool}"))


def without_run_id(user: str) -> str:
    return re.sub(_RUN_ID, "", user)
