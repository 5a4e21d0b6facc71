"""Stores that the first release wrote."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import httpx2
import psycopg
import pytest
from support.summarizers import Recorder
from support.upgrade import TURNS, UPSTREAM, WINDOW, noted, users
from support.validator import messages_of
from support.views import text_of
from support.watching import id_of

import backfold
from backfold.core.counting import estimate
from backfold.core.state import Learned
from backfold.stores import originals, reading, records, schema
from backfold.stores.database import database_at
from backfold.stores.store import Store

FIXTURES = Path(__file__).parents[1] / "fixtures"


def copy_of(name, folder):
    return f"sqlite:///{shutil.copy(FIXTURES / name, folder)}"


def test_conversations_go_on_with_no_summary_and_those_stored_together_part(tmp_path):
    store, summarizer, sent = copy_of("proxy-v1.db", tmp_path), Recorder(), []
    transport = httpx2.MockTransport(
        lambda request: sent.append(request.content) or httpx2.Response(200, json={})
    )
    policy = backfold.Policy(soft=0.8, idle=None, idle_when_full=None)
    before, everyone = json.loads((FIXTURES / "proxy-v1.json").read_text()), users()
    with backfold.http_client(
        window=WINDOW, summarizer=summarizer, policy=policy, store=store, transport=transport
    ) as client:
        for user in everyone:
            for turn in range(TURNS - 1):
                user.ids.append(turn)
                user.go_on()
            response = client.post(
                f"{UPSTREAM}/v1/chat/completions", json={"model": "m", "messages": user.messages}
            )
            user.ids, user.views = [id_of(response)], [json.loads(sent[-1])]
            user.references = set(re.findall(r"asks for it: ([\w-]+)", text_of(user.views)))
            user.secrets = set(re.findall(r"SECRET_\w+", text_of(user.messages)))
    assert summarizer.requests == []
    assert [user.views[0] for user in everyone] == [before[name]["view"] for name in "CAB"]
    assert [user.ids[0] == before[user.name]["id"] for user in everyone] == [True, False, False]
    assert [user.foreign(store) for user in everyone] == [set()] * 3
    with Store(database_at(store)) as opened:
        assert before["A"]["id"] == before["B"]["id"]
        together = text_of([found.message for found in originals.exported(opened, before["A"]["id"])])
        assert "SECRET_A_1" in together and "SECRET_B_1" in together
        assert "SECRET_C_1" in originals.recall(opened, *everyone[0].references, "SECRET_C_1")


def holds(new, old):
    """Whether a record has all that it had, and at most some new fields."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("name", ["store-v1.db", "proxy-v1.db"])
def test_records_are_written_as_they_were(name, tmp_path):
    def fold(data):
        return records.dump_fold(*records.load_fold(data, estimate))

    again = {
        "message": lambda data: records.dump_message(records.load_message(data)),
        "fold": fold,
        "rewrite": lambda data: records.dump_rewrite(*records.load_rewrite(data, estimate)),
    }
    with Store(database_at(copy_of(name, tmp_path))) as opened:
        for kind, rewritten in again.items():
            hashes = [hash for (hash,) in opened.run("SELECT hash FROM backfold_items WHERE kind = ?", kind)]
            assert hashes
            assert all(holds(json.loads(rewritten(old)), json.loads(old)) for old in opened.contents(hashes))
        for (turn,) in opened.run("SELECT value FROM backfold_turns"):
            read = records.load_turn(records.dump_turn(records.load_turn(turn)))
            assert holds(json.loads(records.dump(read, fold=read.fold)), json.loads(turn))
        for (mark,) in opened.run("SELECT value FROM backfold_marks WHERE kind = 'request'"):
            assert records.dump_mark(*records.load_mark(mark)) == mark
        for listed in reading.conversations(opened, 100):
            state = opened.head(listed.id).state
            assert json.loads(records.dump(records.load(state, Learned))).items() >= json.loads(state).items()


def test_a_tally_keeps_its_names_and_their_counts(tmp_path):
    with Store(database_at(copy_of("store-v1.db", tmp_path))) as opened:
        hashes = [hash for (hash,) in opened.run("SELECT hash FROM backfold_items WHERE kind = 'tally'")]
        data = opened.contents(hashes)[-1]
    old, tally = json.loads(data), records.load_tally(data).read()
    paths = {name: (use[0], use[1], use[5]) for name, use in old["uses"].items() if name.endswith(".py")}
    assert paths and tally.clock == old["clock"]
    assert paths.items() <= {name: (u.calls, u.mentions, u.last) for name, u in tally.uses.items()}.items()
    assert records.load_tally(records.dump_tally(tally)).read() == tally


def test_a_fold_made_from_a_private_note_serves_only_its_own_user(tmp_path):
    store, summarizer = copy_of("proxy-v1.db", tmp_path), Recorder()
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=request.content))
    with backfold.http_client(
        window=WINDOW, summarizer=summarizer, store=store, transport=transport
    ) as client:
        bodies = ({"model": "m", "messages": noted(name)} for name in "ED")
        other, own = (client.post(f"{UPSTREAM}/v1/chat/completions", json=body).text for body in bodies)
    assert "SECRET_D" not in other and "Seen: SECRET_D_note" in own and "Summary number" not in own


def test_version_1_on_postgres_opens_whole(postgres, tmp_path):
    """Its tables are made by the released step, and get the rows that the release wrote to SQLite."""
    with patch.object(schema, "STEPS", schema.STEPS[:1]), Store(database_at(postgres)):
        pass
    source = sqlite3.connect(shutil.copy(FIXTURES / "store-v1.db", tmp_path))
    with closing(source), psycopg.connect(postgres) as target:
        target.execute("DELETE FROM backfold_meta WHERE name = 'salt'")
        for (table,) in source.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'backfold%'"
        ):
            for row in source.execute(f"SELECT * FROM {table}"):
                marks = ", ".join(["%s"] * len(row))
                target.execute(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE VALUES ({marks})", row)
    for id, kept in json.loads((FIXTURES / "store-v1.json").read_text("utf-8")).items():
        with Store(database_at(postgres)) as opened:
            found = [original.message for original in originals.exported(opened, id)]
        assert found == messages_of(kept["request"])[: kept["originals"]]
        summarizer, policy = Recorder(), backfold.Policy(soft=0.8, idle=None, idle_when_full=None)
        with backfold.Session(
            window=8_000, summarizer=summarizer, policy=policy, store=postgres, id=id
        ) as session:
            assert (session.prepare(kept["request"]).request, summarizer.requests) == (kept["view"], [])
