"""Telling conversations apart and finding one, on the page and with `backfold sessions`."""

import json
import time

import pexpect
from support.commands import BACKFOLD, run
from support.fronts import is_summary, post, settle
from support.server import Raw
from support.views import grown
from support.watching import MARKUP, api, fill, id_of, page_of, stored_turn, titled, watched


def test_rows_with_one_opening_show_the_latest_words_and_are_found_by_them(provider, store):
    with watched(provider.url, store) as client:
        ids = []
        for number, words in enumerate(("Now the Über-invoices", MARKUP)):
            agent = titled("Fix the build")
            post(client, agent, key=f"sk-{number}")
            assert api(client)["conversations"]["rows"][0]["asked"] is None
            post(client, agent.step(say=words), key=f"sk-{number}")
            ids.append(id_of(post(client, agent.step().step(), key=f"sk-{number}")))

        def found(words):
            return [row["id"] for row in api(client, find=words)["conversations"]["rows"]]

        assert [row["asked"].partition(" MKU")[0] for row in api(client)["conversations"]["rows"]] == [
            MARKUP,
            "Now the Über-invoices",
        ]
        assert (found("BUILD fix"), found("über"), found('"build fix"')) == (ids[::-1], ids[:1], [])
        assert api(client, find=ids[0][:8])["conversation"]["id"] == ids[0]
        assert "<img" not in page_of(client, find=MARKUP) + page_of(client, id=ids[1])
        del client.headers["x-backfold-token"]
        assert (found("build"), "invoices" in page_of(client)) == ([], False)


def test_the_command_tells_of_failures_as_the_page_does(provider, sqlite):
    provider.reply = lambda call: Raw(400 if is_summary(call) else 529, {"error": {"message": "No credit."}})
    with watched(provider.url, sqlite) as client:
        id = id_of(post(client, grown("openai", 3_700)))
        settle(client.relay)
        page = api(client, id=id)
    shown = json.loads(run("sessions", "show", id[:4], "--json", "--store", sqlite).stdout)
    assert shown["states"] == page["conversation"]["states"] and len(shown["states"]) == 2
    assert (shown["events"][::-1], shown["failed_requests"]) == (page["events"]["rows"], 1)
    listed = run("sessions", "list", "--store", sqlite).stdout
    assert "Provider error" in listed and shown["title"][:30] in listed
    assert "服务商出错" in run("sessions", "show", id, "--lang", "zh", "--store", sqlite).stdout


def test_a_short_id_must_be_unique_and_deletes_only_when_a_person_agrees(sqlite):
    fill(sqlite, [(id, stored_turn(time.time(), 10)) for id in ("user12", "user23")])
    assert "several ids" in run("sessions", "export", "user", "--store", sqlite).stderr
    assert "give all of it: user12" in run("sessions", "delete", "user1", "--store", sqlite).stderr
    command = [*BACKFOLD[1:], "sessions", "delete", "user1", "--store", sqlite]
    with pexpect.spawn(BACKFOLD[0], command, timeout=60) as terminal:
        terminal.expect("Delete user12")
        terminal.sendline("y")
        terminal.expect("deleted: 1")
    assert [row["id"] for row in json.loads(run("sessions", "list", "--json", "--store", sqlite).stdout)] == [
        "user23"
    ]
