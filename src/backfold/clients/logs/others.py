"""Names for the files that backfold does not read. They only word an error, and refuse nothing themselves."""

from __future__ import annotations

import re

from backfold.providers.plain import Json, get, items

_OPENINGS = (
    (b"SQLite format 3", "an SQLite database (for opencode's, run `opencode export`)"),
    (b"PK\x03\x04", "a ZIP archive"),
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"PAR1", "a Parquet table"),
    (b"%PDF", "a PDF document"),
    (b"version https://git-lfs", "a Git LFS pointer"),
)
_TEXTS = (
    (r"(?m)^# aider chat started at|^> Aider v\d", "an Aider chat history"),
    (r"(?m)^TO LLM \d{4}-", "an Aider LLM history"),
    (r"\A\s*(?:event|data): ", "a streamed response"),
    (r"(?i)\A\s*<(?:!doctype html|html)", "a web page"),
    (r"(?m)^interactions:\s*$", "a VCR cassette"),
    (r"(?im)^[#*_ ]*(?:user|human|assistant)\b[*_ ]*(?::|$)", "a transcript in Markdown or plain text"),
)
# One record must have all the fields of a row. "a.b" is a field of `a`, or of its first item.
# "a=x" gives a pattern for the value.
_RECORDS = (
    ("schema_version=ATIF.*", "an ATIF trajectory"),
    ("steps.source=user|agent|system", "an ATIF trajectory"),
    (r"type=(session|user|assistant|tool)\.[\w.]+ data", "a Copilot CLI event log"),
    (r"type=(thread|turn|item)\.\w+", "the output of `codex exec --json`"),
    (
        "type=step_start|step_finish|tool_use|text sessionID part",
        "the output of `opencode run --format json`",
    ),
    ("type=agent_start|turn_start|message_end", "the output of pi's JSON mode"),
    ("qwen_code_version", "the output of `qwen --output-format stream-json`"),
    ("type=session_start", "a Factory Droid session"),
    ("type=session cwd", "a pi session with no message of a known kind"),
    ("type=summary leafUuid", "a Claude Code log without messages"),
    ("type=file-history-snapshot|queue-operation", "a Claude Code log without messages"),
    ("type=say|ask ts", "Cline's ui_messages.json (give api_conversation_history.json, which is beside it)"),
    ("session_id messages_path", "a Cline session's manifest (give the .messages.json beside it)"),
    ("id=(ses|msg|prt)_.* sessionID", "a piece of opencode's storage (run `opencode export`)"),
    ("id=ses_.* projectID", "a piece of opencode's storage (run `opencode export`)"),
    ("info.id=ses_.*", "an opencode export without messages"),
    ("role message.content", "a Cursor transcript"),
    ("mapping", "a ChatGPT export"),
    ("chat_messages", "a Claude export"),
    ("conversations.from", "ShareGPT data"),
    ("from value", "ShareGPT data"),
    ("instruction output", "Alpaca data"),
    ("trajectory history", "a SWE-agent trajectory"),
    ("source action", "an OpenHands event log"),
    ("history.source history.action", "an OpenHands event log"),
    ("kind=.*Event source", "an OpenHands event log"),
    ("requests responderUsername", "a VS Code chat export"),
    ("history.message sessionId", "a Continue session"),
    ("chat.messages", "an Open WebUI export"),
    ("lc kwargs", "a list of LangChain messages"),
    ("type=human|ai", "a list of LangChain messages"),
    ("kind=request|response parts", "a list of Pydantic AI messages"),
    ("log.entries", "a HAR capture"),
    ("resourceSpans", "an OpenTelemetry trace"),
    ("custom_id", "a batch file"),
    ("display project", "Claude Code's history of prompts"),
    ("session_id ts text", "Codex's history of prompts"),
    ("sessionId messageId message", "Gemini CLI's or Qwen Code's history of prompts"),
    ("choices", "a response body"),
    ("candidates", "a response body"),
    ("object=response", "a response body"),
    ("type=message stop_reason", "a response body"),
    ("stopReason output.message", "a response body"),
    ("done message", "a response body"),
    ("error.message", "an error response"),
)
_SAMPLE = 20  # records


def of_bytes(data: bytes | bytearray) -> str | None:
    return next((name for opening, name in _OPENINGS if data.startswith(opening)), None)


def of_text(text: str) -> str | None:
    return next((name for pattern, name in _TEXTS if re.search(pattern, text[:20_000])), None)


def of_records(records: list[Json]) -> str | None:
    sample = [*records[:_SAMPLE], *items(get(records, 0, "messages"))[:_SAMPLE]]
    for fields, name in _RECORDS:
        if any(all(_has(record, field) for field in fields.split()) for record in sample):
            return name
    if len(records) > 1 and all({"messages", "contents", "input"} & record.keys() for record in records):
        return f"a collection of {len(records):,} requests or conversations (give one of them)"
    return None


def _has(value: object, field: str) -> bool:
    path, _, pattern = field.partition("=")
    for name in path.split("."):
        value = get(get(value, 0) or value, name)
    return value is not None and (
        not pattern or bool(isinstance(value, str) and re.fullmatch(pattern, value))
    )
