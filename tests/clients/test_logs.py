"""The logs of coding agents."""

import json

import pytest
from support import agent_logs
from support.agent_logs import lines
from support.commands import run
from support.logs import CLAUDE, CODEX, GEMINI, HEADER, claude, load, result, use
from support.validator import messages_of, validate
from support.views import text_of

from backfold import InvalidRequestError
from backfold.replay.recording import Recording

LOGS = [
    ("anthropic", lines(CLAUDE), 5),
    ("responses", lines(CODEX), 4),
    ("gemini", lines([HEADER, *GEMINI]), 5),
    ("gemini", json.dumps(HEADER | {"messages": GEMINI}, indent=2, ensure_ascii=False).encode(), 5),
]


@pytest.mark.parametrize(("format", "data", "length"), LOGS, ids=range(4))
def test_a_log_gives_its_last_request_even_when_cut_off(format, data, length):
    warnings = []
    request = load(data, warnings.append)
    validate(format, request)
    text = text_of(request)
    assert (len(messages_of(request)), warnings) == (length, [])
    assert all(word in text for word in ("first", "output a", "second"))
    assert not any(word in text for word in ("unanswered", "rewound", "subagent", "own summary", "最后"))
    assert load(data[: data.index("后".encode()) + 1], warnings.append) == request
    assert "cut off" in warnings[0]


def test_damage_in_the_middle_of_a_log_is_an_error():
    with pytest.raises(InvalidRequestError, match="line 4"):
        load(lines(CLAUDE[:3]) + b"{oops\n" + lines(CLAUDE[3:]), print)


@pytest.mark.parametrize(
    ("queued", "typed"),
    [
        ({"prompt": "Leave main alone.", "commandMode": "prompt", "origin": {"kind": "human"}}, True),
        ({"prompt": [{"type": "text", "text": "Leave main alone."}]}, True),
        ({"prompt": "Leave main alone.", "commandMode": "task-notification"}, False),
        ({"prompt": "Leave main alone.", "commandMode": "prompt", "origin": {"kind": "peer"}}, False),
    ],
)
def test_what_reached_claude_code_during_a_turn(queued, typed):
    attachment = {"type": "queued_command", **queued}
    log = [
        claude("1", None, "user", "first"),
        claude("2", "1", "assistant", use("a"), "m1"),
        claude("3", "2", "user", result("a")),
        {"type": "attachment", "uuid": "4", "parentUuid": "3", "attachment": attachment},
        claude("5", "4", "assistant", "done", "m2"),
    ]
    request = load(lines(log), pytest.fail)
    validate("anthropic", request)
    assert "Leave main alone." in text_of(request)
    said = [one.text for one in Recording(request, 100_000).user_messages]
    assert said == ["first", "Leave main alone."][: 1 + typed]


def pi_with_a_hook():
    log = agent_logs.pi()
    hook = {"type": "custom_message", "id": "h", "parentId": "4", "content": "Lint has passed."}
    return lines([*log[:5], hook, log[5] | {"parentId": "h"}, *log[6:]])


def opencode_with_a_mention():
    export = agent_logs.opencode()
    export["messages"][0]["parts"].append(agent_logs.text("Lint has passed.", synthetic=True))
    return agent_logs.document(export)


@pytest.mark.parametrize("log", [pi_with_a_hook, opencode_with_a_mention])
def test_replay_does_not_count_what_a_log_shows_to_be_the_clients(log, saved):
    assert "Lint has passed." in text_of(load(log(), pytest.fail))
    report = json.loads(run("replay", saved(log()), "--json", "--window", 8_000).stdout)
    assert report["total"]["backfold"]["user_messages"] == 2
