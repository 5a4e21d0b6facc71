"""Requests that name their conversation and owner, and redaction, in the proxy and the transport."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import openai
import pytest
from support.fronts import KEY, is_summary, settle, summaries, turns
from support.scenes import Scene
from support.summarizers import PATIENCE, Recorder
from support.views import grow, grown, text_of
from support.web import WINDOW, rows, stored_text

from backfold import Sessions, http_client
from backfold.cli.mcp import recall_in
from backfold.relay import server
from backfold.relay.pipeline import Relay
from backfold.relay.proxy import Proxy
from backfold.relay.settings import read_toml, settings_from
from backfold.store.database import database_at
from backfold.store.store import Store

ANN = {"x-backfold-id": "ticket", "x-backfold-owner": "ann"}


@contextmanager
def served(provider, file="", **flags):
    relay = Relay(settings_from(read_toml(file), {"window": WINDOW} | flags))
    listener = server.listen("127.0.0.1", 0)
    with (
        server.in_background(Proxy(relay, {"": provider.url}, page_token="page"), listener),
        httpx2.Client(base_url=server.url_of(listener)) as client,
    ):
        yield client
        settle(relay)


def ask(client, agent, headers, key=KEY):
    sent = [*(headers.items() if isinstance(headers, dict) else headers), ("authorization", f"Bearer {key}")]
    return client.post("/v1/chat/completions", json=agent.request(), headers=sent)


def test_the_transport_shares_a_named_conversation_with_its_sessions(provider, sqlite):
    heard, agent = [], grown("openai", 7_000)
    with Sessions(store=sqlite, window=WINDOW, summarizer=Recorder(), on_event=heard.append) as sessions:
        sessions.get("ticket", owner="ann").pin("Her own note.")
        for key, headers in [("one", ANN), ("rotated", ANN), ("one", ANN | {"x-backfold-owner": "bob"})]:
            with openai.OpenAI(
                base_url=f"{provider.url}/v1", api_key=key, http_client=http_client(sessions=sessions)
            ) as client:
                client.chat.completions.create(**agent.request(), extra_headers=headers)
        assert [b"Her own note." in call.raw for call in provider.calls] == [True, True, False]
        assert [event.kind for event in heard] == ["started", "compressed"] * 2
        assert sessions.get("ticket", owner="ann").memory() in text_of(provider.calls[0].body)
        assert sessions.delete("ticket", owner="ann") == 1
    assert "backfold" not in text_of([list(call.headers) for call in provider.calls])


def test_a_serverless_transport_says_when_a_fold_is_due(provider):
    sessions, agent = Sessions(window=WINDOW, summarizer="digest", background=False), grown("openai", 5_000)
    with http_client(sessions=sessions, base_url=provider.url) as client:
        assert "fold_due" in ask(client, agent, ANN).headers["x-backfold"]
        sessions.get("ticket", owner="ann").compress(agent.request())
        assert ask(client, agent.step(), ANN).headers["x-backfold"].startswith("rewritten; tokens")


def test_a_store_goes_to_the_sessions_and_not_beside_them():
    with pytest.raises(ValueError, match="give store and redact to the Sessions"):
        http_client(sessions=Sessions(), store="memory", redact=str)


def test_in_the_proxy_a_name_holds_within_one_key_and_an_owner_can_be_deleted(provider, sqlite):
    agent, only_owner = grown("openai", 7_000), {"x-backfold-owner": "ann"}
    with served(provider, store=sqlite, summarizer="digest") as client:
        asked = [(ANN, KEY), (ANN, KEY), (ANN, "another"), (only_owner, KEY), ({}, KEY)]
        told = [ask(client, agent, *one).headers["x-backfold"] for one in asked]
    assert [one.partition(";")[0] for one in told] == ["compressed", "rewritten", *["compressed"] * 3]
    assert len({one.rpartition("conversation=")[2] for one in told}) == 4
    reference = text_of(turns(provider)[0].body).partition("asks for it: ")[2].partition("\n")[0]
    with Store(database_at(sqlite)) as store:
        assert agent.output_markers[0] in recall_in(store, reference, agent.output_markers[0])
    with Sessions(store=sqlite) as sessions:
        assert (sessions.delete("ticket", owner="ann"), sessions.delete(owner="ann")) == (2, 1)


def test_a_conversation_with_no_id_that_is_deleted_during_a_wait_stays_deleted(provider, store):
    summarizer, agent, only_owner = Recorder(gated=True), grown("openai", 7_000), {"x-backfold-owner": "ann"}
    provider.reply = lambda call: summarizer(call) if is_summary(call) else "ok"
    with (
        served(provider, store=store) as client,
        Sessions(store=store) as other,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(ask, client, agent, only_owner)
        assert summarizer.entered.wait(PATIENCE)
        assert other.delete(owner="ann") == 1
        summarizer.gate.set()
        assert waiting.result().headers["x-backfold"].startswith("compressed")
        assert not any(rows(store).values())
        ask(client, agent.step(), only_owner)  # The history is sent again, and so is stored again, whole.
    reference = text_of(turns(provider)[-1].body).partition("asks for it: ")[2].partition("\n")[0]
    with Store(database_at(store)) as opened:
        assert agent.output_markers[0] in recall_in(opened, reference, agent.output_markers[0])


@pytest.mark.parametrize(
    "headers", [{"x-backfold-owner": ""}, [("x-backfold-owner", "ann"), ("x-backfold-owner", "bob")]]
)
def test_a_doubtful_owner_is_refused(provider, headers):
    with served(provider, store="memory") as client:
        response = ask(client, grown("openai", 100), headers)
    assert (response.status_code, provider.calls) == (400, [])
    assert "x-backfold-owner" in response.json()["error"]["message"]


def test_the_proxys_patterns_keep_text_from_summaries_the_store_and_the_page(provider, sqlite):
    provider.reply = "<summary>It read on.</summary>"
    scene = grow(Scene().talk("Hi.", "I am zoe@example.org, on 555-0100."), 7_000)
    with served(provider, r"redact = ['\w+@example\.org']", store=sqlite, redact=[r"555-\d+"]) as client:
        id = ask(client, scene, ANN).headers["x-backfold"].rpartition("=")[2]
        key = client.get("/_backfold/api", params={"id": id}).json()["folds"]["rows"][0]["key"]
        page = client.get("/page/_backfold/api", params={"id": id, "fold": key})
    for text in (
        json.dumps(summaries(provider)[0].body),
        stored_text(sqlite),
        text_of(turns(provider)[0].body),
        page.text,
    ):
        assert "I am [redacted], on [redacted]." in text and "zoe@" not in text


def test_a_bad_pattern_stops_the_start():
    with pytest.raises(ValueError, match="redact must be a regular expression"):
        settings_from({}, {"redact": ["("]})
