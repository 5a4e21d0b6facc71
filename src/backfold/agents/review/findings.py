"""The tool with which the model reports a problem, and the checks on what it reports."""

from __future__ import annotations

import asyncio
import posixpath
from dataclasses import dataclass
from types import MappingProxyType

from backfold.agents.review.changes import Change
from backfold.agents.review.parts import last_line
from backfold.agents.review.snapshot import Snapshot
from backfold.agents.secrets.files import HEAD_BYTES
from backfold.agents.tools import Parameter, Tool, ToolError
from backfold.phrases import phrase

# Each severity, with the other words that models use for it in spite of the schema.
_SEVERITIES = MappingProxyType(
    {
        "error": ("error", "critical", "high", "major"),
        "warning": ("warning", "medium"),
        "note": ("note", "info", "low", "minor"),
    }
)
SEVERITIES = tuple(_SEVERITIES)  # the gravest first


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    severity: str
    message: str


class Findings:
    """They are kept outside the conversation, so no fold loses one."""

    def __init__(self, change: Change, files: Snapshot, lang: str) -> None:
        self._change, self._files, self._lang = change, files, lang
        message = phrase("finding.secret_file" if change.obstacle == "secret" else "finding.secret", lang)
        self.found = [Finding(change.path, line, "error", message) for line in change.secret_lines]
        self.refused: dict[str, str] = {}  # a warning for each message that was never recorded

    def tool(self) -> Tool:
        parameters = {
            "line": Parameter("Where the problem is.", int),
            "severity": Parameter("How much it matters.", choices=tuple(_SEVERITIES)),
            "message": Parameter("What is wrong, and why."),
            "file": Parameter("Default: the file under review.", required=False),
        }
        return Tool("record_finding", "Report one problem.", parameters, self._record)

    async def _record(self, line: int, severity: str, message: str, file: str = "") -> str:
        if not (message := message.strip()):
            raise ToolError("a finding needs a message")
        try:
            finding = await asyncio.to_thread(self._checked, line, severity, message, file)
        except ToolError as error:  # the model may not try again, and the problem may still be real
            facts = {"file": file or self._change.path, "line": line, "message": message, "problem": error}
            self.refused[message] = phrase("warning.finding", self._lang, **facts)
            raise
        self.refused.pop(message, None)
        if finding in self.found:
            return "Already recorded."
        self.found.append(finding)
        return "Recorded."

    def _checked(self, line: int, severity: str, message: str, file: str) -> Finding:
        level = next((level for level, words in _SEVERITIES.items() if severity.lower() in words), None)
        if level is None:
            raise ToolError(f"severity must be one of {', '.join(_SEVERITIES)}")
        files, own = self._files, self._change.path
        name = own if posixpath.normpath(file or own) == own else files.name_of(file)
        if name != own:
            with files.open(name) as opened:  # This refuses a folder.
                if reason := files.why_withheld(name, opened.read(HEAD_BYTES)):
                    raise ToolError(reason)
        data = files.read(name)
        lines = max(
            data.count(b"\n") + (not data.endswith(b"\n")), last_line(self._change) if name == own else 0
        )
        if not 1 <= line <= lines:
            raise ToolError(f"line must be from 1 to {lines}, where that file ends")
        return Finding(name, line, level, message)
