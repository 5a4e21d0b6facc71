"""Requests made while the store is down reach the figures later, or the page says that they never will."""

from contextlib import contextmanager

from support.fronts import post, settle
from support.watching import api, id_of, page_of, summarize, talk, titled, watched

from backfold import Sessions
from backfold.errors import StoreDownError
from backfold.store import backlog
from backfold.store.store import Store
from backfold.waiting import drive


@contextmanager
def outage(store_client, *, ends=True):
    drive(store_client.flush())
    store_client.probe = lambda: (yield from ())
    store_client.fail(StoreDownError("gone"), reading=True)
    yield
    del store_client.probe
    if ends:
        drive(store_client.probe())
        drive(store_client.spare.rest())


def test_they_are_saved_even_if_their_conversations_never_go_on(provider, store):
    provider.reply = summarize
    with watched(provider.url, store) as client:
        id, agent = talk(client)
        with outage(client.relay.store_client):
            for _ in range(8):
                post(client, agent.step(output_chars=2_000))
                settle(client.relay)
            new = id_of(post(client, titled("Begun in the dark")))
            assert api(client, 503)["unsaved_requests"] == 9
        rows = {row["id"]: row for row in api(client)["conversations"]["rows"]}
        shown = api(client, id=id)
        assert (shown["dollars"]["reported"], len(shown["chart"]), rows[id]["requests"]) == (20, 20, 20)
        assert (rows[new]["title"], rows[new]["requests"]) == ("Begun in the dark", 1)
        assert sum(row["tokens_saved"] for row in rows.values()) == client.relay.tokens.saved
        assert api(client, id=new, q="dark")["missing"] and page_of(client, id=new)
        post(client, agent.step())
        assert api(client, id=id)["conversation"]["requests"] == 21


def test_they_are_saved_on_closing_and_are_their_owners_to_delete(provider, sqlite):
    with watched(provider.url, sqlite) as client, outage(client.relay.store_client, ends=False):
        client.headers["x-backfold-owner"] = "ann"
        post(client, titled("Private"))
    with Sessions(window=6_000, store=sqlite) as sessions:
        assert sessions.delete(owner="ann") == 1


def test_those_that_find_no_room_are_told_for_good(provider, sqlite, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_ROWS", 4)
    agent = titled("Long outage")
    with watched(provider.url, sqlite) as client:
        with outage(client.relay.store_client):
            for _ in range(5):
                id = id_of(post(client, agent.step(output_chars=10)))
        assert api(client, id=id)["conversation"]["requests"] == 2
    with watched(provider.url, sqlite) as client:
        assert api(client)["unlogged_requests"] == 3
        assert 'id="unlogged"' in page_of(client, id=id)


def test_a_side_request_after_a_failed_save_leaves_a_page_that_opens(provider, store, monkeypatch):
    save = Store.save

    def fails_as_the_turn_ends(store, batch):
        if any(row.table == "turns" for row in batch.log):
            raise StoreDownError("the disk is full")
        save(store, batch)

    provider.reply = summarize
    with watched(provider.url, store) as client:
        client.headers["x-backfold-id"] = "ticket"
        store_client, (id, agent) = client.relay.store_client, talk(client)
        side = agent.request() | {"model": "gpt-4o-mini", "messages": agent.messages[:2]}
        with monkeypatch.context() as patch:
            patch.setattr(Store, "save", fails_as_the_turn_ends)
            assert "compressed" in post(client, agent.step(output_chars=40_000)).headers["x-backfold"]
        drive(store_client.probe())
        drive(store_client.spare.rest())
        for _ in range(2):
            assert id_of(post(client, agent, request=side)) == id
            drive(store_client.flush())
            assert api(client, id=id)["conversation"] and api(client, id=id, q="output")
        post(client, agent.step())
        drive(store_client.flush())
        assert api(client, id=id, q=agent.output_markers[0])["hits"]["rows"][0]["where"] == "folded"
