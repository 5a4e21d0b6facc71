"""Reads the document that `opencode export` writes. A tool's part holds both the call and its result.

A message is either `{info, parts}` or, in the newer shape, one object with a `type`.
"""

from __future__ import annotations

from collections.abc import Iterator

from backfold.clients import logs
from backfold.clients.logs import LoggedCompaction, LogReader, RequestBuilder, Spoken
from backfold.providers.plain import Json, get, items, without

_NOT_SENT = ("snapshot", "patch", "step-finish", "agent", "retry", "compaction")
_FOR_DISPLAY = ("metadata", "title", "raw", "structured", "source", "filename", "name", "description", "url")
_INLINED = ("text/plain", "application/x-directory")  # the text of such a file is a part of its own

# A message as it was logged, what the log says about it, and the parts of it that were sent.
_Message = tuple[Json, Json, list[Json]]


def claims(records: list[Json]) -> bool:
    first = get(records, 0, "messages", 0) or get(records, 0)
    if get(first, "info", "role") and get(first, "parts") is not None:
        return True
    is_message = str(get(first, "id")).startswith("msg_")
    return bool(is_message and get(first, "type") and get(first, "time", "created"))


def request(records: list[Json]) -> Json:
    return _built(_messages(records)).request()


def _built(messages: list[_Message]) -> RequestBuilder:
    built = RequestBuilder()
    for _, info, parts in messages:
        if not parts:
            continue
        model = info.get("model")
        built.model = info.get("modelID") or get(model, "modelID") or get(model, "id") or built.model
        if system := items(info.get("system")):
            built.system = "\n".join(system)
        if info["role"] != "assistant":
            built.user([block for part in parts for block in _blocks(part)])
            continue
        steps: list[list[Json]] = [[]]  # older versions keep all the steps of a turn in one message
        for part in parts:
            if part.get("type") == "step-start":
                steps.append([])
            steps[-1].append(part)
        for step in steps:
            built.reply([block for part in step for block in _blocks(part)])
            for part in step:
                _answer(built, part)
    return built


def as_sent(message: Json) -> list[tuple[Json, list[Json]]]:
    """One of the client's messages as those of Anthropic's API, each with the parts behind its blocks."""
    found = []
    for _, info, parts in _history([message]):
        sent = [(part, block) for part in parts for block in _blocks(part)]
        if sent and info["role"] != "assistant":
            found.append(
                ({"role": "user", "content": [block for _, block in sent]}, [part for part, _ in sent])
            )
        elif sent:
            built = RequestBuilder()
            built.reply([block for _, block in sent])
            calls = [part for part, block in sent if block["type"] == "tool_use"]
            for part in calls:
                _answer(built, part)
            built.user(logs.text("-"))  # so that a call that was interrupted gets a result too
            said, answers = built.request(anthropic=True)["messages"]
            answers["content"].pop()
            found += [(said, [part for part, _ in sent]), *([(answers, calls)] if calls else [])]
    return found


def _compactions(records: list[Json]) -> Iterator[LoggedCompaction]:
    live, whole = _history(records), _built(_messages(records))
    places = {info["id"]: at for at, (_, info, _) in enumerate(live) if isinstance(info.get("id"), str)}

    def replacement(at: int) -> list[_Message] | None:
        if "keeps_from" not in (info := live[at][1]):
            return None
        kept = live[places.get(str(info["keeps_from"]), at) : at]
        return [live[at], *(one for one in kept if "keeps_from" not in one[1])]

    return logs.compactions_in(
        live,
        replacement,
        lambda message: message[1]["role"] == "assistant",
        lambda some: _built(some).request_like(whole),
    )


def spoken(records: list[Json]) -> Iterator[Spoken]:
    for message, info, parts in _messages(records):
        yield message, {"parts": [_speech(part) for part in parts if part.get("type") != "subtask"]}
        if "info" in message:
            yield message, _beside_parts(message, "parts")
        elif info["role"] in ("user", "assistant"):
            yield message, _beside_parts(message, "text" if info["role"] == "user" else "content")
    if "messages" in records[0]:
        yield from ((record, record) for record in records[1:])


def _beside_parts(message: Json, place: str) -> Json:
    """What a message holds apart from its list of parts, which is in `place` if all is well."""
    rest = without(logs.speech_in(message, place), "info", "files", "error")
    return without(rest, place) if isinstance(message.get(place), list) and place != "text" else rest


def _speech(part: Json) -> Json:
    if part.get("type") not in ("text", "reasoning", "tool", "file"):
        return part
    state = part.get("state")
    bare = without(part, *_FOR_DISPLAY)
    return bare | {"state": without(state, *_FOR_DISPLAY)} if isinstance(state, dict) else bare


def _messages(records: list[Json]) -> list[_Message]:
    """The client's summary stays only if the log lacks what it stands for."""
    found, begun = [], False
    for message in _history(records):
        if not (begun and "keeps_from" in message[1]):
            found.append(message)
            begun = begun or bool(message[2])
    return found


def _history(records: list[Json]) -> list[_Message]:
    """The messages, with the summaries. These have `keeps_from`, the id of the first message that stays."""
    undone = get(records, 0, "info", "revert") or {}  # these stay in the log until the next prompt
    found: list[_Message] = []
    compacted, tail = False, None
    for message in items(records[0].get("messages")) or records:
        info, parts = (message["info"], items(message.get("parts"))) if "info" in message else _newer(message)
        last = bool(undone) and info.get("id") == undone.get("messageID")
        if last:
            ids = [part.get("id", "") for part in parts]
            parts = parts[: ids.index(undone["partID"])] if undone.get("partID") in ids else []
        tail = next((part.get("tail_start_id") for part in parts if part.get("type") == "compaction"), tail)
        parts = [part for part in parts if part.get("type") not in _NOT_SENT and not part.get("ignored")]
        goes_on = compacted and info["role"] == "user" and all(part.get("synthetic") for part in parts)
        compacted = info.get("summary") is True
        if compacted and parts and not info.get("error"):
            summary = "\n".join(part["text"] for part in parts if part.get("type") == "text")
            found.append(
                (message, {"role": "user", "keeps_from": tail}, _own_part("session-summary", summary))
            )
        elif not (compacted or goes_on or _failed(info, parts) or (last and not parts)):
            found.append((message, info, parts))
        if last:
            break
    return found


def _newer(message: Json) -> tuple[Json, list[Json]]:
    kind = str(message.get("type"))
    info = message | {"role": kind, "summary": kind == "compaction"}
    if kind == "assistant":
        return info, items(message.get("content"))
    if kind == "shell":
        output = get(message, "output", "output") or message.get("output") or ""
        return info, _own_part("user_shell_command", f"{message.get('command')}\n{output}")
    if kind in ("synthetic", "system", "skill"):
        return info, _own_part("system-message", message.get("text"))
    if kind in ("user", "compaction"):
        files = [file | {"type": "file"} for file in items(message.get("files"))]
        return info, logs.text(message.get("text") or message.get("summary")) + logs.text(
            message.get("recent")
        ) + files
    return info, [] if kind.endswith("-switched") else [message]


def _own_part(tag: str, value: object) -> list[Json]:
    return [{"type": "text", "text": logs.tagged(tag, value), "synthetic": True}]


def _client_texts(records: list[Json]) -> Iterator[str]:
    parts = (part for _, _, sent in _messages(records) for part in sent)
    own = (part for part in parts if part.get("synthetic") or part.get("type") == "subtask")
    return (block["text"] for part in own for block in _blocks(part) if "text" in block)


def _failed(info: Json, parts: list[Json]) -> bool:
    """A reply that failed is not sent again, but what the user interrupted is."""
    aborted = "abort" in str(get(info, "error", "name") or get(info, "error", "type")).lower()
    worked = any(
        get(part, "state", "status") == "completed" or (aborted and part.get("type") in ("text", "tool"))
        for part in parts
    )
    return bool(info.get("error")) and not worked


def _blocks(part: Json) -> list[Json]:
    match part.get("type"):
        case "text":
            return logs.text(part.get("text"))
        case "reasoning":
            kept = part.get("metadata") or part.get("providerMetadata")
            signature = get(kept, "anthropic", "signature") or get(part, "state", "signature")
            return logs.thinking(part.get("text"), signature)
        case "tool":
            return logs.call(_id(part), part.get("tool") or part.get("name"), get(part, "state", "input"))
        case "file" if part.get("mime") not in _INLINED:
            return logs.media(part.get("mime"), part.get("url") or part.get("uri") or part.get("data"))
        case "subtask":  # its prompt is in the call that follows
            return logs.text("The following tool was executed by the user")
    return []


def _answer(built: RequestBuilder, part: Json) -> None:
    """An output that opencode has pruned is still in the log, and is used."""
    state = part.get("state") if part.get("type") == "tool" else None
    if state and state.get("status") in ("completed", "error"):
        partial = get(state, "metadata", "interrupted") and get(state, "metadata", "output")
        blocks = logs.text(state.get("output") or partial)
        for item in (*items(state.get("content")), *items(state.get("attachments"))):
            blocks += _blocks({"type": "file"} | item)
        blocks += logs.text(get(state, "error", "message") or state.get("error"))
        built.result(_id(part), blocks, failed=state["status"] == "error")


def _id(part: Json) -> object:
    return part.get("callID") or part.get("id")


def _folder(record: Json) -> object:
    info = record.get("info")
    return get(info, "directory") or get(info, "location", "directory") or get(info, "path", "cwd")


def _time(record: Json) -> object:
    times = get(record, "info", "time") or record.get("time")
    return get(times, "updated") or get(times, "created")


_STORAGE = "a piece of opencode's storage (run `opencode export`)"
_EVENTS = "the output of `opencode run --format json`"
_OTHER_FILES = (
    (["type=step_start|step_finish|tool_use|text", "sessionID", "part"], _EVENTS),
    (["id=(ses|msg|prt)_.*", "sessionID"], _STORAGE),
    (["id=ses_.*", "projectID"], _STORAGE),
    (["info.id=ses_.*"], "an opencode export without messages"),
)
LOG = LogReader(
    claims,
    request,
    spoken,
    _client_texts,
    compactions=_compactions,
    folder=_folder,
    time=_time,
    other_files=_OTHER_FILES,
)
