"""The compactions that a client made by itself, as its log holds them."""

import json

import pytest
from support import agent_logs as logs
from support.agent_logs import ANSWER, NOISE, PROMPT, SECOND, document, lines, text
from support.logs import ANSWERED, CLAUDE, CODEX, GEMINI, HEADER, claude
from support.validator import validate

from backfold import providers
from backfold.replay.files import read


def claude_log(**about):
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "compactMetadata": about}
    file = {"type": "file", "filename": "a.py", "content": {"file": {"content": "restored"}}}
    return [
        claude("1", None, "user", PROMPT),
        claude("2", "1", "assistant", ANSWER, "m1"),
        boundary,
        claude("3", "b", "user", NOISE, isCompactSummary=True),
        {"type": "attachment", "uuid": "4", "parentUuid": "3", "attachment": file},
        claude("5", "4", "user", SECOND),
        claude("6", "5", "assistant", "seven", "m2"),
    ]


def claude_restoring_first():
    """Newer versions log what they restore between the boundary and the summary."""
    log = claude_log(preservedMessages={"uuids": ["2"]})
    return [
        *log[:3],
        log[4] | {"parentUuid": "b"},
        log[3] | {"parentUuid": "4"},
        log[5] | {"parentUuid": "3"},
        log[6],
    ]


def said(role, words):
    kind = "input_text" if role == "user" else "output_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": words}]}


def codex_log(**compacted):
    turns = [("user", PROMPT), ("assistant", ANSWER), ("user", SECOND), ("assistant", "seven")]
    records = [{"type": "response_item", "payload": said(*turn)} for turn in turns]
    return [*CODEX[:2], *records[:2], {"type": "compacted", "payload": compacted}, *records[2:]]


def codex_with_the_summarizers_reply():
    log = codex_log(message=f"Another language model wrote:\n{NOISE}")
    reply = [{"type": "reasoning", "summary": []}, said("assistant", NOISE)]
    return [*log[:4], *({"type": "response_item", "payload": item} for item in reply), *log[4:]]


def gemini_log():
    turns = [("user", PROMPT), ("gemini", ANSWER), ("user", SECOND), ("gemini", "seven")]
    records = [{"id": str(n), "type": kind, "content": words} for n, (kind, words) in enumerate(turns)]
    summary = {"id": "s", "type": "user", "content": [{"text": f"<state_snapshot>{NOISE}</state_snapshot>"}]}
    replaced = {"$set": {"messages": [summary, records[1]]}}
    return [HEADER, *records[:2], replaced, *records[2:], replaced]


def gemini_with_copies():
    """Newer versions log what stays again under new ids, and then remove the old ones."""
    header, first, answer, replaced, *rest, _ = gemini_log()
    call = {"functionCall": {"id": "a", "name": "read", "args": {}}}
    copy = {"id": "copy", "type": "gemini", "content": [{"text": ANSWER}, call]}
    summary, removal = replaced["$set"]["messages"][0], {"$patch": {"removeIds": ["0", "1"]}}
    return [header, first, answer | {"toolCalls": [ANSWERED]}, summary, copy, removal, *rest]


def opencode_with_a_tail():
    log = logs.opencode()
    log["messages"][2]["info"]["id"] = "kept"
    log["messages"][3]["parts"][0]["tail_start_id"] = "kept"
    return log


def roo_log():
    log = logs.cline()
    return [*log[:4], {"role": "user", "content": [text(NOISE)], "isSummary": True}, *log[4:]]


CASES = {
    "claude": (lines(claude_log()), ["restored"]),
    "claude, a segment": (lines(claude_log(preservedSegment={"headUuid": "2", "tailUuid": "2"})), [ANSWER]),
    "claude, a list": (lines(claude_log(preservedMessages={"uuids": ["2"]})), [ANSWER]),
    "claude, restoring first": (lines(claude_restoring_first()), [ANSWER, "restored"]),
    "claude, resumed": (lines(claude_log()[:5] + claude_log()), []),
    "codex": (lines(codex_log(replacement_history=[said("user", NOISE)])), []),
    "codex, older": (lines(codex_log(message=NOISE)), [PROMPT]),
    "codex, with the reply": (lines(codex_with_the_summarizers_reply()), [PROMPT]),
    "gemini": (lines(gemini_log()), [ANSWER]),
    "gemini, copies": (lines(gemini_with_copies()), [ANSWER, "output a"]),
    "pi": (lines(logs.pi()), [ANSWER]),
    "pi with gpt": (lines(logs.pi("gpt-5")), [ANSWER]),
    "qwen": (lines(logs.qwen()), []),
    "qwen with claude": (lines(logs.qwen("claude-sonnet-4-5")), []),
    "opencode": (document(logs.opencode()), []),
    "opencode, a tail": (document(opencode_with_a_tail()), [ANSWER]),
    "opencode, newer": (document(logs.opencode_newer()), []),
    "roo": (document(roo_log()), []),
}


@pytest.mark.parametrize(("data", "kept"), CASES.values(), ids=CASES)
def test_a_compaction_is_what_the_client_sent_next(data, kept):
    loaded = read(data, pytest.fail)
    body, messages = providers.unpack(loaded.request)
    form = providers.evident(body, messages) or providers.likely(body, messages)
    (compaction,) = loaded.compactions
    assert compaction.readable
    assert (json.dumps(messages).count(NOISE), json.dumps(messages).count(ANSWER)) == (0, 1)
    assert compaction.length == len(messages)
    quirks = {"repeated_roles": True} if form.name == "gemini" else {}  # as its logs have them
    validate(form.name, body | {form.list_field: compaction.messages}, **quirks)
    sent = json.dumps(compaction.messages, ensure_ascii=False)
    assert all(words in sent for words in (NOISE, SECOND, *kept))
    assert not any(words in sent for words in {PROMPT, ANSWER} - set(kept))


def test_an_encrypted_summary_is_not_readable():
    history = [said("user", PROMPT), {"type": "compaction", "encrypted_content": "x"}]
    (compaction,) = read(lines(codex_log(message="", replacement_history=history)), pytest.fail).compactions
    assert (compaction.length, compaction.readable) == (3, False)


def test_each_of_several_compactions_has_its_place():
    later = [
        claude("7", "6", "user", "third"),
        claude("8", "7", "assistant", "eight", "m3"),
        claude("9", None, "user", "another summary", isCompactSummary=True),
        claude("10", "9", "user", "fourth"),
        claude("11", "10", "assistant", "nine", "m4"),
        claude("12", None, "user", "no request held this one", isCompactSummary=True),
    ]
    assert [one.length for one in read(lines(claude_log() + later), pytest.fail).compactions] == [3, 7]


@pytest.mark.parametrize("records", [claude_log()[2:], CLAUDE[:10], CODEX, [HEADER, *GEMINI]])
def test_there_is_none_unless_the_log_holds_both_a_summary_and_what_it_stands_for(records):
    assert read(lines(records), pytest.fail).compactions == ()
