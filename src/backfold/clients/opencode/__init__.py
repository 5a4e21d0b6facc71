"""opencode: its markers. `log` reads its exports, and `launch` starts it.

It has no usual limit, since by default it compacts near the model's own.
"""

from __future__ import annotations

from backfold.clients import kinds
from backfold.clients.client import Client, Marker

_MARKERS = (
    Marker(kinds.TAG, '<task id="ses_1">', "task(?= id=)"),
    Marker(
        kinds.OPENING,
        'Called the Read tool with the following input: {"filePath": "a"}',
        r"Called the \w+ tool with the following input:",
    ),
    Marker(
        kinds.OPENING,
        "The plan at plan.md has been approved, you can now edit files.",
        r"The plan at \S+ has been approved, you can now",
    ),
    Marker(kinds.OPENING, "Attached media from tool result:"),
    Marker(kinds.OPENING, "Attached image(s) from tool result:"),
    Marker(kinds.OPENING, "The following tool was executed by the user"),
    Marker(kinds.OPENING, "Summarize the task tool output above and continue"),
    Marker(kinds.OPENING, "Continue if you have next steps, or stop and ask"),
    Marker(kinds.OPENING, "What did we do so far?", r"What did we do so far\?\s*$"),
    Marker(  # Claude Code writes the same.
        kinds.ATTACHES,
        'Called the Read tool with the following input: {"filePath": "a"}',
        r'Called the Read tool with the following input: \{"file_?[Pp]ath": ?"([^"\n]{1,500})"',
    ),
    Marker(kinds.FILES_FOLLOW, "Called the Read tool with the following input:"),
    Marker(kinds.NOISE, "Attached media from tool result:", r"Attached \S+ from tool result:"),
    Marker(kinds.NOISE, "The following tool was executed by the user"),
    Marker(kinds.NOISE, "Summarize the task tool output above and continue"),
    Marker(kinds.NOISE, "Continue if you have next steps, or stop and ask"),
    Marker(kinds.NOISE, "What did we do so far?"),
    Marker(kinds.REPORT, "<task id="),
    Marker(kinds.MODE, "The plan at plan.md has been approved", r"The plan at \S+ has been approved"),
    Marker(kinds.REFUSAL, "The user rejected permission"),
    Marker(kinds.REFUSAL, "The user dismissed"),
    Marker(kinds.ANSWERS, "User has answered"),
    Marker(kinds.NO_ANSWER, "Unanswered", "Unanswered$"),
    Marker(kinds.COMMAND_FOOTER, "</bash_metadata>", "</?(?:bash|shell)_metadata>"),
    Marker(kinds.WORK_NOTICE, "<task id="),
    Marker(kinds.PLAN_FILE, "The plan at plan.md has been approved", r"The plan at (\S+) has been approved"),
    Marker(kinds.SKILL_RESULT, '<skill_content name="pdf">', r"skill\w{0,10}"),
)

CLIENT = Client(
    "opencode",
    _MARKERS,
    user_agent="opencode/",
    command="opencode",
    log=f"{__name__}.log:LOG",
    launcher=f"{__name__}.launch:LAUNCHER",
)
