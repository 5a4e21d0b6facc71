"""Stores that earlier releases wrote."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx2
import psycopg
import pytest
from support.summarizers import Recorder
from support.upgrade import TURNS, UPSTREAM, WINDOW, noted, users
from support.users import said
from support.validator import messages_of
from support.views import text_of
from support.watching import id_of

import backfold
from backfold.cli.mcp import recall_in
from backfold.core.learned import Learned
from backfold.store import legacy, originals, records
from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.transcript.counting import estimate
from backfold.watch import reading
from backfold.watch.journal import dump_turn, load_turn

NO_IDLE = backfold.Policy(idle=None, idle_when_full=None)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def copy_of(name, folder):
    return f"sqlite:///{shutil.copy(FIXTURES / name, folder)}"


def test_unnamed_conversations_stay_readable_and_go_on_apart_under_new_labels(tmp_path):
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
    assert all("Summary number" in text_of(user.views) for user in everyone[1:])
    assert {user.ids[0] for user in everyone}.isdisjoint(one["id"] for one in before.values())
    assert [user.foreign(store) for user in everyone] == [set()] * 3
    with Store(database_at(store)) as opened:
        assert before["A"]["id"] == before["B"]["id"]
        together = text_of([found.message for found in originals.exported(opened, before["A"]["id"])])
        assert "SECRET_A_1" in together and "SECRET_B_1" in together
        (reference,) = re.findall(r"asks for it: ([\w-]+)", text_of(before["C"]["view"]))
        assert "SECRET_C_1" in recall_in(opened, reference, "SECRET_C_1")


def holds(new, old):
    """Whether a record has all that it had, and at most some new fields."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) >= len(old) and all(map(holds, new, old))
    return old is None or new == old


@pytest.mark.parametrize("name", ["store-v1.db", "proxy-v1.db", "store-v2.db"])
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
            read = load_turn(dump_turn(load_turn(turn)))
            assert read == load_turn(turn)
            assert "v2" in name or holds(json.loads(records.dump(read, fold=read.fold)), json.loads(turn))
        for (mark,) in opened.run("SELECT value FROM backfold_marks WHERE kind = 'request'"):
            assert holds(json.loads(records.dump_mark(*records.load_mark(mark))), json.loads(mark))
        for listed in reading.conversations(opened, 100):
            state = opened.head(listed.id).state
            again = records.dump_state(records.load(state, Learned), records.load(state, records.Bookmark))
            # These two timed a summary's early start, which is gone.
            old = {key: value for key, value in json.loads(state).items() if key not in ("latency", "growth")}
            assert holds(json.loads(again), old)


def test_a_tally_keeps_its_names_and_their_counts(tmp_path):
    with Store(database_at(copy_of("store-v1.db", tmp_path))) as opened:
        hashes = [hash for (hash,) in opened.run("SELECT hash FROM backfold_items WHERE kind = 'tally'")]
        data = opened.contents(hashes)[-1]
    old, tally = json.loads(data), records.load_tally(data).read()
    paths = {name: (use[0], use[1], use[5]) for name, use in old["uses"].items() if name.endswith(".py")}
    assert paths and tally.clock == old["clock"]
    assert paths.items() <= {name: (u.calls, u.mentions, u.last) for name, u in tally.uses.items()}.items()
    assert records.load_tally(records.dump_tally(tally)).read() == tally


def test_a_fold_made_from_a_private_note_serves_no_other_user(tmp_path):
    store, summarizer = copy_of("proxy-v1.db", tmp_path), Recorder()
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=request.content))
    with backfold.http_client(
        window=WINDOW, summarizer=summarizer, store=store, transport=transport
    ) as client:
        body = {"model": "m", "messages": noted("E")}
        view = client.post(f"{UPSTREAM}/v1/chat/completions", json=body).text
    assert "SECRET_D" not in view and "Summary number" in view


@pytest.fixture
def released(store, tmp_path):
    """Puts a fixture into the store. PostgreSQL gets the released tables, and SQLite's rows."""

    def fill(version):
        copy = shutil.copy(FIXTURES / f"store-v{version}.db", tmp_path)
        if store.startswith("sqlite"):
            return f"sqlite:///{copy}"
        tables = ";".join([(FIXTURES / "store-v1.sql").read_text(), *legacy.STEPS[: version - 1]])
        database = database_at(store)
        with closing(database.connect(create=True)) as connection:
            connection.run(tables.format(serial=database.serial, binary=database.binary))
            connection.set_version(version)
        with closing(sqlite3.connect(copy)) as source, psycopg.connect(store) as target:
            tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'backfold%'"
            for (table,) in source.execute(tables):
                for row in source.execute(f"SELECT * FROM {table}"):
                    marks = ", ".join(["%s"] * len(row))
                    target.execute(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE VALUES ({marks})", row)
                if table.endswith(("turns", "items", "outcomes")) and "v2" in copy:
                    serial = f"pg_get_serial_sequence('{table}', 'number')"
                    target.execute(f"SELECT setval({serial}, MAX(number)) FROM {table}")
        return store

    return fill


def shape_of(url):
    """The store's columns and indexes, as its database reports them."""
    with Store(database_at(url)) as opened:
        if url.startswith("sqlite"):
            columns = "SELECT m.name, c.* FROM sqlite_master m, pragma_table_info(m.name) c"
            indexes = "SELECT sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL"
        else:
            columns = (
                "SELECT table_name, column_name, ordinal_position, data_type, is_nullable, column_default"
                " FROM information_schema.columns WHERE table_schema = 'public'"
            )
            indexes = (
                "SELECT regexp_replace(indexdef, '\\w+_pkey', '') FROM pg_indexes WHERE schemaname = 'public'"
            )
        return set(opened.run(columns)), set(opened.run(indexes))


@pytest.mark.parametrize("version", [1, 2])
def test_an_upgraded_store_has_the_tables_of_a_new_one(version, store, released):
    new = shape_of(store)
    if not store.startswith("sqlite"):
        with psycopg.connect(store) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    assert all(new) and shape_of(released(version)) == new


def kept_by(version):
    return json.loads((FIXTURES / f"store-v{version}.json").read_text("utf-8"))


def test_version_1_opens_whole_with_its_memory_texts(released):
    store = released(1)
    for id, kept in kept_by(1).items():
        with Store(database_at(store)) as opened:
            found = [original.message for original in originals.exported(opened, id)]
        assert found == messages_of(kept["request"])[: kept["originals"]]
        summarizer, policy = Recorder(), backfold.Policy(soft=0.8, idle=None, idle_when_full=None)
        with backfold.Session(
            window=8_000, summarizer=summarizer, policy=policy, store=store, id=id
        ) as session:
            memory = session.memory()
            assert memory.startswith("<previous_review_summary>") and memory in text_of(kept["view"])
            assert (session.prepare(kept["request"]).request, summarizer.requests) == (kept["view"], [])


def test_version_2_keeps_every_original_fold_and_reference(released):
    with Store(database_at(released(2))) as opened:
        for name, kept in kept_by(2).items():
            found = [original.message for original in originals.exported(opened, kept["id"])]
            assert (len(found), len(reading.folds(opened, kept["id"]))) == (kept["exported"], kept["folds"])
            assert name == "stored_view" or found == kept["messages"][: len(found)]
            if "headers" in kept:
                (reference,) = re.findall(r"asks for it: (\S+)", text_of(kept["view"]))
                assert f"SECRET_{name}_1 " in recall_in(opened, reference, f"SECRET_{name}_1")


@pytest.mark.parametrize("name", ["session", "stored_view", "pending", "owned"])
def test_a_session_of_version_2_needs_no_new_summary(released, name):
    kept, summarizer = kept_by(2)[name], Recorder()
    with backfold.Sessions(
        window=4_000, summarizer=summarizer, policy=NO_IDLE, store=released(2)
    ) as sessions:
        session = sessions.get("ticket", owner="ann") if name == "owned" else sessions.get(name)
        assert f"Pin of {name}." in kept["memory"] == session.memory()
        view = session.prepare({"model": "m", "messages": kept["messages"]})
        assert session.wait(20) and summarizer.requests == []
    if name == "pending":  # its summary was finished, and had not landed
        assert [event.kind for event in view.events] == ["compressed"]
    else:
        assert view.request["messages"] == kept["view"]


@pytest.mark.parametrize("name", ["header", "header_pending", "owner", "unnamed"])
def test_in_version_2_only_a_named_owner_keeps_a_fold_that_has_no_seal(released, name):
    """Each of these folds tells of its system prompt, which this request no longer has."""
    kept, summarizer = kept_by(2)[name], Recorder()
    body = {"model": "gpt-4o", "messages": [said("system", "Be brief."), *kept["messages"][1:]]}
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=request.content))
    options = {"summarizer": summarizer, "policy": NO_IDLE, "store": released(2), "transport": transport}
    with backfold.http_client(window=8_000, **options) as client:
        response = client.post(f"{UPSTREAM}/v1/chat/completions", json=body, headers=kept["headers"])
    named = name != "unnamed"
    assert (f"SECRET_{name}_card" in response.text, summarizer.requests == []) == (named, named)
    assert response.headers["x-backfold"].startswith("compressed") == (name in ("header_pending", "unnamed"))
