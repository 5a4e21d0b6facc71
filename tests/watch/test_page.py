"""What the live page and its API show."""

import re
import threading
import time
import tracemalloc

import pytest
from msgspec.structs import replace
from support.fronts import KEY, post, turns
from support.provider import Provider
from support.views import grown, text_of
from support.watching import MARKUP, api, event, fill, id_of, stored_turn, summarize, talk, watched

from backfold import Session
from backfold.store.database import database_at
from backfold.store.store import Store


@pytest.fixture
def provider():
    with Provider(reply=summarize) as provider:
        yield provider


def test_one_replica_shows_what_another_told_the_agent(provider, store):
    with watched(provider.url, store) as first, watched(provider.url, store) as second:
        id, agent = talk(first, rounds=20)
        (listed,) = api(second)["conversations"]["rows"]
        shown = api(second, id=id)
        folds = [api(second, id=id, fold=row["key"]) for row in reversed(shown["folds"]["rows"])]
        totals = first.relay.tokens
    assert (listed["id"], listed["requests"], listed["budget"], len(shown["chart"])) == (id, 20, 6_000, 20)
    assert listed["tokens_saved"] == totals.saved > 0
    assert len(folds) == [row["kind"] for row in shown["events"]["rows"]].count("compressed") > 1
    assert folds[-1]["fold"]["memory"] in text_of(turns(provider)[-1].body)
    messages = [message for fold in folds for message in fold["messages"]["rows"]]
    assert [m["number"] for m in messages] == list(range(3, folds[-1]["fold"]["cut"] + 1))
    for message in messages:
        assert (agent.messages[message["number"] - 1].get("content") or "") in text_of(message)
    assert KEY not in repr((listed, shown, folds))


@pytest.mark.one_format
def test_text_stays_text_in_every_format_and_language(provider, format):
    with watched(provider.url) as client:
        id, _ = talk(client, format)
        key = api(client, id=id)["folds"]["rows"][-1]["key"]
        for lang, word in (("en", "Memory text"), ("zh", "记忆文本")):
            page = client.get(
                "/_backfold/", params={"id": id, "fold": key}, headers={"accept-language": lang}
            )
            assert word in page.text
            assert page.text.count("&lt;script&gt;window.ran") >= 2
            assert (page.text.count("<script"), "<img" in page.text) == (1, False)


def test_odd_ids_and_models_are_shown_and_linked(provider, sqlite):
    id = f"a/b?c&d#e {MARKUP}"
    with Session(window=6_000, store=sqlite, id=id) as session:
        session.compress(grown("openai", 3_000).request() | {"model": MARKUP + "\ud800"})
    with Session(window=6_000, store=sqlite, id="only a pin") as session:
        session.pin("It has no turn.")
    with watched(provider.url, sqlite) as client:
        links = re.findall(r'href="(\?id=[^"]+)"', client.get("/_backfold/").text)
        pages = [client.get(f"/_backfold/{link}") for link in links]
    assert [(page.status_code, "<img" in page.text) for page in pages] == [(200, False)] * 2


@pytest.mark.parametrize(
    ("query", "status", "error"),
    [
        ({"id": "\0"}, 404, "no_conversation"),
        ({"id": "one", "fold": "zz"}, 404, "no_fold"),
        ({"page": "0"}, 400, "bad_page"),
        ({"id": "one", "fold_page": "9" * 30}, 400, "bad_page"),
    ],
)
def test_a_bad_query_is_told_why(provider, sqlite, query, status, error):
    fill(sqlite, [("one", stored_turn(time.time(), 10))])
    with watched(provider.url, sqlite) as client:
        assert api(client, status, **query)["error"] == error
        assert client.get("/_backfold/", params=query).status_code == status
        assert client.relay.store_client.problem is None


def test_a_damaged_record_does_not_take_the_store_down(provider, sqlite):
    with watched(provider.url, sqlite) as client:
        id, _ = talk(client)
        with Store(database_at(sqlite)) as store:
            store.run("UPDATE backfold_turns SET value = ?", b"{")
        assert api(client, 500, id=id)["error"] == "damaged"
        assert api(client)["store"] == "up"


def test_many_conversations_and_many_turns_make_small_pages(provider, sqlite):
    now = time.time()
    long = [
        stored_turn(now - 5_000 + n, 1_000 + n % 100 * 500, None, event("started", n)) for n in range(5_000)
    ]
    long[2_501] = stored_turn(long[2_501].at, 99_000)
    long[3_003] = replace(long[3_003], events=(event("failed", 7),))
    fill(sqlite, [(f"c{n}", stored_turn(now - 20_000 + n, 10)) for n in range(9_999)])
    fill(sqlite, [("long", turn) for turn in long])
    with watched(provider.url, sqlite) as client:
        last = api(client, page=999)["conversations"]
        assert (last["total"], last["page"], last["rows"][-1]["id"]) == (10_000, 200, "c0")
        shown, page = api(client, id="long", page=100), client.get("/_backfold/?id=long").text
        assert len(client.get("/_backfold/").text) < 50_000
        fill(sqlite, [("long", stored_turn(now, 123))])
        assert api(client, id="long")["chart"][-1]["tokens"] == 123
    assert (shown["events"]["total"], shown["events"]["rows"][-1]["number"]) == (4_999, 1)
    assert len(shown["chart"]) < 750
    assert max(point["tokens"] for point in shown["chart"]) == 99_000
    assert (len(page) < 100_000, page.count('<circle class="failed"')) == (True, 2)  # one is the legend's


def test_a_huge_output_is_shown_by_its_start(provider, store):
    agent = grown("openai", 1_000)
    for text in ("Huge. " + "0123456789" * 300_000 + "\ud800", "Large. " + "word " * 10_000):
        agent.step(output_chars=10).messages[-1]["content"] = text
    with Session(window=6_000, store=store, id="huge") as session:
        session.compress(agent.step(output_chars=10).request())
    with watched(provider.url, store) as client:
        (fold,) = api(client, id="huge")["folds"]["rows"]
        *_, huge, _, large = api(client, id="huge", fold=fold["key"])["messages"]["rows"]
        assert len(client.get("/_backfold/", params={"id": "huge", "fold": fold["key"]}).text) < 80_000
    assert (huge["too_large"], "Huge. 0123" in huge["parts"][0]["text"]) == (True, True)
    assert huge["parts"][0]["text"].startswith('{"role":"tool"')
    assert (large["too_large"], large["parts"][0]["left_out"]) == (False, 30_007)


def test_the_rest_of_a_huge_output_is_not_unpacked(provider, sqlite):
    agent = grown("openai", 1_000)
    agent.step(output_chars=10).messages[-1]["content"] = "0123456789" * 2_000_000
    with Session(window=6_000, store=sqlite, id="huge") as session:
        session.compress(agent.step(output_chars=10).request())
    with watched(provider.url, sqlite) as client:
        (fold,) = api(client, id="huge")["folds"]["rows"]
        tracemalloc.start()
        try:
            rows = api(client, id="huge", fold=fold["key"])["messages"]["rows"]
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert any(row["too_large"] for row in rows)
    assert peak < 8_000_000


def test_a_busy_store_stops_the_page_and_not_the_turns(provider, sqlite, monkeypatch):
    gate = threading.Event()
    monkeypatch.setattr("backfold.watch.page.PATIENCE", 0)
    with watched(provider.url, sqlite) as client:
        client.relay.store_client.spare.submit(lambda store: gate.wait(20), "read")
        busy = api(client, 503)
        id = id_of(post(client, grown("openai", 1_000)))
        gate.set()
        monkeypatch.undo()
        assert (busy["error"], busy["store"]) == ("store_busy", "up")
        assert api(client, id=id)["conversation"]["requests"] == 1


def test_looking_writes_nothing(provider, sqlite):
    with watched(provider.url, sqlite) as client:
        id, _ = talk(client)
    with watched(provider.url, sqlite) as client, Store(database_at(sqlite)) as store:
        api(client)  # after the first prune
        before = store.run("PRAGMA data_version")
        api(client, id=id, fold=api(client, id=id)["folds"]["rows"][0]["key"])
        client.get("/_backfold/health")
        assert store.run("PRAGMA data_version") == before


def test_shadow_savings_are_marked(provider):
    with watched(provider.url, shadow=True) as client:
        id, _ = talk(client)
        assert "would have happened" in client.get("/_backfold/", params={"id": id}).text
