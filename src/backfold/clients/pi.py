"""pi, whose log has a header line and an entry on each line. Since version 2 the entries form a tree."""

from __future__ import annotations

from collections.abc import Iterator

from backfold.clients import kinds, logs
from backfold.clients.client import Client, Marker
from backfold.clients.logs import LoggedCompaction, LogReader, RequestBuilder, Spoken
from backfold.providers.plain import Json, get, items, positive, without

# A context edit is left out as a compaction is: both are the client's way to save room.
_NOT_SENT = ("session", "session_info", "label", "custom", "usage", "context_edit")
_OTHER_ENTRIES = ("compaction", "branch_summary", "custom_message")


def claims(records: list[Json]) -> bool:
    return get(records, 0, "type") == "session" and any(
        record.get("type") == "message" and get(record, "message", "role") for record in records
    )


def request(records: list[Json]) -> Json:
    return _built(_messages(records), records[0].get("modelId")).request()


def _built(messages: list[Json], model: object = None) -> RequestBuilder:
    built = RequestBuilder()
    built.model = model
    sections: Json = {}
    tools: Json = {}
    for message in messages:
        blocks = _blocks(message.get("content"), signed="claude" in str(message.get("model")))
        match message.get("role") or message.get("type"):
            case "user":
                built.user(blocks)
            case "assistant":
                built.model = message.get("model") or built.model
                built.reply(blocks)
            case "toolResult":
                built.result(message.get("toolCallId"), blocks, failed=message.get("isError"))
            case "model_change":
                built.model = message.get("modelId") or message.get("model") or built.model
            case "system":  # each one patches the prompt and the tools
                sections |= {block["text"]: block["text"] for block in blocks}
                sections |= message.get("sections") or {}
                for tool in items(message.get("toolsRemoved")):
                    tools.pop(tool["name"], None)
                for tool in items(message.get("toolsAdded")):
                    tools[tool["name"]] = tool["name"], tool.get("description"), tool.get("parameters")
            case _:
                built.user(_added(message))
    built.system, built.tools = "\n\n".join(filter(None, sections.values())), list(tools.values())
    return built


def _compactions(records: list[Json]) -> Iterator[LoggedCompaction]:
    """A compaction names the first entry that stays, or holds a copy of the messages that do."""
    live = logs.branch(records[1:], "id", "parentId")
    places = {str(entry.get("id")): at for at, entry in enumerate(live)}
    whole = _built(_messages(records), records[0].get("modelId"))

    def replacement(at: int) -> list[Json] | None:
        entry = live[at]
        if entry.get("type") != "compaction":
            return None
        line = positive(entry.get("firstKeptEntryIndex"))  # The first version counts lines, with the header.
        first = line - 1 if line else places.get(str(entry.get("firstKeptEntryId", "")), at)
        kept = items(entry.get("retainedTail")) or live[first:at]
        return [entry, *(one for one in kept if one.get("type") != "compaction")]

    return logs.compactions_in(
        live,
        replacement,
        lambda entry: _is_sent(entry) and _message(entry).get("role") == "assistant",
        lambda some: _built([_message(entry) for entry in some if _is_sent(entry)]).request_like(whole),
    )


def _added(message: Json) -> list[Json]:
    """The blocks of a message that pi or an extension wrote, which go out in the user's role."""
    match message.get("role") or message.get("type"):
        case "bashExecution":
            ran = f"{message.get('command')}\n{message.get('output') or ''}"
            return logs.text(logs.tagged("user_shell_command", ran))
        case "custom" | "hookMessage" | "custom_message":
            return logs.all_tagged("hook-message", _blocks(message.get("content"), signed=False))
        case "branch_summary" | "branchSummary" | "compaction" | "compactionSummary":
            return logs.text(logs.tagged("session-summary", message.get("summary") or ""))
    return []


def _client_texts(records: list[Json]) -> Iterator[str]:
    return (block["text"] for message in _messages(records) for block in _added(message) if "text" in block)


def spoken(records: list[Json]) -> Iterator[Spoken]:
    """What stands before another header is another session, and is not read."""
    start = max(at for at, record in enumerate(records) if record.get("type") == "session")
    yield from ((record, record) for record in records[:start])
    entries = records[start + 1 :]
    is_rewound = logs.rewound(entries, logs.branch(records[1:], "id", "parentId"), "id", "parentId")
    for entry in entries:
        message = _message(entry)
        is_known = get(entry, "message", "role") or entry.get("type") in _OTHER_ENTRIES
        if (is_known and is_rewound(entry)) or not _is_sent(entry) or entry.get("type") == "compaction":
            continue
        if message.get("role") != "system":  # later ones may replace its text
            yield entry, without(logs.speech_in(message, "content"), "details")
        if message is not entry:
            yield entry, without(logs.speech_in(entry, "message"), "message")


def _messages(records: list[Json]) -> list[Json]:
    found: list[Json] = []
    begun = False
    for entry in filter(_is_sent, logs.branch(records[1:], "id", "parentId")):
        if entry.get("type") == "compaction":  # it stays only if the log lacks what it stands for
            if not begun:
                found.append({"type": "compaction", "summary": entry.get("summary")})
            continue
        found.append(_message(entry))
        begun = begun or found[-1].get("role") in ("user", "assistant")
    return found


def _message(entry: Json) -> Json:
    message = entry.get("message")
    return message if entry.get("type") == "message" and isinstance(message, dict) else entry


def _is_sent(entry: Json) -> bool:
    message = _message(entry)
    failed = message.get("stopReason") in ("error", "aborted")  # pi never sends such a reply again
    return not (entry.get("type") in _NOT_SENT or failed or message.get("excludeFromContext"))


def _blocks(content: object, *, signed: bool) -> list[Json]:
    blocks = logs.text(content)
    for block in items(content):
        signature = block.get("thinkingSignature") if signed else None
        match block.get("type"):
            case "text":
                blocks += logs.text(block.get("text"))
            case "image":
                blocks += logs.media(block.get("mimeType"), block.get("data"))
            case "thinking" if signature and block.get("redacted"):
                blocks.append({"type": "redacted_thinking", "data": signature})
            case "thinking":
                blocks += logs.thinking(block.get("thinking"), signature)
            case "toolCall":
                blocks += logs.call(block.get("id"), block.get("name"), block.get("arguments"))
    return blocks


_OTHER_FILES = (
    (["type=agent_start|turn_start|message_end"], "the output of pi's JSON mode"),
    (["type=session", "cwd"], "a pi session with no message of a known kind"),
)
LOG = LogReader(claims, request, spoken, _client_texts, compactions=_compactions, other_files=_OTHER_FILES)
_MARKERS = (
    Marker(  # a command that the user has run with "!"
        kinds.PREFACE,
        "Ran `ls`\n```\na.py\n```",
        r"Ran `(?s:.{1,2000}?)`\n(?:```\n(?s:.*)\n```|\(no output\))"
        r"(?:\n\n(?:\(command cancelled\)|Command exited with code \d+|\[Output truncated.*))*",
    ),
    Marker(kinds.PREFACE, '<file name="/a.md">\ntext\n</file>', r'<file name="[^"\n]+">(?s:.*)</file>'),
)
CLIENT = Client("pi", markers=_MARKERS, log=f"{__name__}:LOG")
