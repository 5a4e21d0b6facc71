"""The page never looks healthy when a conversation is not."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest
from support.fronts import is_summary, post, settle
from support.server import Raw
from support.views import grown
from support.watching import api, id_of, page_of, summarize, watched

from backfold import Session

BROKE = Raw(400, {"error": {"message": "No credit."}})


def state(client):
    (row,) = api(client)["conversations"]["rows"]
    return row["state"]


def test_an_unknown_window_is_told(provider):
    agent = grown("openai", 500, model="in-house")
    with watched(provider.url, window=None) as client:
        for _ in range(3):
            post(client, agent.step())
        (passed,), page = api(client)["passed"], page_of(client)
    assert (passed["cause"], passed["requests"]) == ("unknown_window", 3)
    assert ("No conversation yet" in page, "in-house" in page, "--window" in page) == (False, True, True)


def test_a_failed_summary_shows_at_once_and_after_the_cool_down(provider, store):
    provider.reply, agent = lambda call: BROKE if is_summary(call) else "ok", grown("openai", 3_700)
    with watched(provider.url, store) as client:
        id = id_of(post(client, agent))
        settle(client.relay)
        latest = api(client, id=id)["events"]["rows"][0]
        assert (state(client), latest["kind"], "No credit." in latest["message"]) == (
            "failing",
            "failed",
            True,
        )
        while not api(client, id=id)["conversation"]["breaker_open"]:
            post(client, agent.step(output_chars=100))
            settle(client.relay)
        (paused,) = api(client, id=id)["conversation"]["states"]
        assert (paused["state"], "No credit." in paused["message"]) == ("paused", True)
        hidden = client.get("/_backfold/api", headers={"x-backfold-token": ""}).text
        assert ("raised an error" in hidden, "No credit." in hidden) == (True, False)
        later = client.relay.now() + 3_600
        client.relay.clock.now = lambda: later
        shown, page = api(client, id=id), page_of(client, id=id)
    assert (shown["conversation"]["breaker"], shown["conversation"]["state"]) == ("half_open", "failing")
    assert [row["kind"] for row in shown["events"]["rows"]].count("failed") == 3
    assert "needed no fold" not in page


@pytest.mark.parametrize(("tokens", "expected"), [(3_700, "summarizing"), (5_200, "waiting")])
def test_another_replica_shows_a_running_summary_and_a_waiting_request(provider, store, tokens, expected):
    asked, gate = threading.Event(), threading.Event()

    def slowly(call):
        if is_summary(call):
            asked.set()
            assert gate.wait(20)
        return summarize(call)

    provider.reply = slowly
    with (
        watched(provider.url, store) as one,
        watched(provider.url, store) as other,
        ThreadPoolExecutor() as threads,
    ):
        answer = threads.submit(post, one, grown("openai", tokens))
        assert asked.wait(20)
        (row,) = api(other)["conversations"]["rows"]
        assert (row["state"], row["states"][0]["label"] in page_of(other, id=row["id"])) == (expected, True)
        gate.set()
        answer.result()
        settle(one.relay)
        assert state(one) == "ok"


def test_a_refused_request_is_not_shown_as_sent(provider):
    agent = grown("openai", 100)
    agent.messages[1]["content"] = "alpha beta gamma " * 4_000
    with watched(provider.url) as client:
        shown = api(client, id=(id := id_of(post(client, agent))))
        page = page_of(client, id=id)
    row = shown["conversation"]
    assert (row["state"], row["tokens_sent"], shown["chart"][0]["sent"]) == ("refused", 0, False)
    assert (shown["dollars"]["prompts"], "was not sent" in page) == (0, True)


def cut_off():
    yield b'data: {"choices": [{"delta": {"content": "So"}}]}\n\n'
    raise ConnectionError


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        (lambda: Raw(529, {"error": {"message": "Busy."}}), "status 529"),
        (lambda: Raw(200, iter([b'data: {"error": {"message": "Busy."}}\n\n'])), "broke off"),
        (lambda: Raw(200, cut_off(), {"content-type": "text/event-stream"}), "broke off"),
    ],
)
def test_a_providers_failure_shows_until_it_answers_again(provider, failure, said):
    agent = grown("openai", 500)
    with watched(provider.url) as client:
        id = id_of(post(client, agent))
        provider.script.append(failure())
        with suppress(httpx2.TransportError):
            post(client, agent.step(), stream=True)
        assert (state(client), said in page_of(client, id=id)) == ("error", True)
        assert api(client, id=id, lang="zh")["events"]["rows"][0]["label"] == "服务商出错"
        post(client, agent)
        assert state(client) == "ok"


def test_an_upstream_that_is_not_there_shows():
    with watched("http://127.0.0.1:9") as client:
        assert (post(client, grown("openai", 500)).status_code, state(client)) == (502, "error")


def test_the_library_tells_of_answers_and_errors_too(provider, sqlite):
    agent = grown("openai", 500)
    with Session(window=6_000, store=sqlite, id="one") as session:
        session.prepare(agent.request())
        session.observe({"usage": {"prompt_tokens": 500, "completion_tokens": 9}})
        session.prepare(agent.step().request())
        session.observe_error(httpx2.Response(503))
    with watched(provider.url, sqlite) as client:
        shown = api(client, id="one")
    assert (shown["conversation"]["state"], shown["failed_requests"]) == ("error", 1)
    assert (shown["dollars"]["reported"], shown["dollars"]["billed"]) == (1, 1)
