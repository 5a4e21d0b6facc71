"""Stores that are locked, full, gone, damaged or newer, and processes that are killed."""

import asyncio
import json
import logging
import os
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import psycopg
import pytest
from support.summarizers import ClockedSession, Recorder
from support.validator import messages_of
from support.views import grow, grown, kinds, memory_of, play

from backfold import BackfoldError, Policy, Session
from backfold.errors import StoreDownError
from backfold.store import client, originals
from backfold.store import sqlite as sqlite_store
from backfold.store.conversation import StoredConversation
from backfold.store.database import database_at
from backfold.store.lease import Lease
from backfold.store.store import Store
from backfold.waiting import drive
from backfold.watch import reading

FIXTURES = Path(__file__).parents[1] / "fixtures"


def path_of(url):
    return Path(url.removeprefix("sqlite:///"))


def session_on(store, summarizer=None):
    return Session(window=6_000, summarizer=summarizer, store=store, id="one")


def folded_into(store, agent):
    with session_on(store, Recorder()) as session:
        return session.prepare(agent.request())


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def pinged(monkeypatch):
    """Waits for the last ping of a store that was down."""
    pings, submit = [], client.Lane.submit

    def noting(lane, work, kind):
        call = submit(lane, work, kind)
        pings.extend([call] * (kind == "always"))
        return call

    monkeypatch.setattr(client.Lane, "submit", noting)
    return lambda: pings[-1].wait(20)


def check_it_catches_up(session, store, agent, pinged):
    """Once the store is back, it gets what it missed."""
    for _ in range(2):
        view = session.prepare(agent.request())
        assert pinged()
    session.close()
    with session_on(store, summarizer := Recorder()) as restarted:
        assert restarted.prepare(agent.request()).request == view.request
        assert agent.output_markers[0] in restarted.recall(agent.output_markers[0]).partition("\n")[2]
    assert summarizer.requests == []


def test_a_locked_file_costs_one_warning_and_no_turn(sqlite, caplog, monkeypatch, pinged):
    monkeypatch.setattr(sqlite_store, "BUSY_SECONDS", 0.01)
    session, agent = session_on(sqlite, Recorder()), grown("openai", 5_000)
    with closing(sqlite3.connect(path_of(sqlite))) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert "Summary number" in memory_of(play(session, agent, 3)[-1])
        assert pinged()
    assert [line.endswith("database is locked") for line in warnings(caplog)] == [True]
    check_it_catches_up(session, sqlite, agent, pinged)


def test_a_full_store_is_still_read(sqlite, caplog, monkeypatch):
    agent = grown("openai", 5_000)
    before, connect = folded_into(sqlite, agent), sqlite3.connect

    def cramped(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 1")  # which is raised to the present size
        return connection

    monkeypatch.setattr(sqlite3, "connect", cramped)
    with session_on(sqlite, Recorder()) as session:
        views = play(session, agent, 25, output_chars=2_000)
    assert views[0].request == before.request
    assert sum("compressed" in kinds(view) for view in views) > 2
    outage, loss = warnings(caplog)
    assert "full" in outage and "25" in loss


def test_a_server_that_goes_away_and_returns(postgres, caplog, pinged):
    session, agent = session_on(postgres, Recorder()), grown("openai", 3_000)
    name = postgres.rpartition("/")[2]
    cut_off = f"SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity WHERE datname = '{name}'"
    with psycopg.connect(os.environ["BACKFOLD_TEST_POSTGRES"], autocommit=True) as admin:
        play(session, agent, 1)
        admin.execute(cut_off)
        play(session, agent, 1)
        assert warnings(caplog) == []  # it just connects again
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin.execute(cut_off)
        assert "Summary number" in memory_of(play(session, agent, 6, output_chars=2_000)[-1])
        session.compress(agent.request())
        assert pinged()
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert len(warnings(caplog)) == 1
    check_it_catches_up(session, postgres, agent, pinged)


def test_a_server_that_was_never_there_does_not_show_its_password(caplog):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        store = f"postgresql://me:hunter2@127.0.0.1:{unused.getsockname()[1]}/db"
        assert "Summary number" in memory_of(folded_into(store, grown("openai", 5_000)))
    assert len(warnings(caplog)) == 2  # the outage, and the figures that it cost
    assert "hunter2" not in caplog.text


def test_a_store_that_hangs_is_waited_for_once(sqlite, caplog, monkeypatch):
    gate, asked = threading.Event(), []
    session, agent = session_on(sqlite, Recorder()), grown("openai", 5_000)
    monkeypatch.setattr(client, "PATIENCE", 0.01)
    monkeypatch.setattr(Store, "marks", lambda store, keys: (asked.append(keys), gate.wait(20), [])[2])
    assert "Summary number" in memory_of(play(session, agent, 4)[-1])
    gate.set()
    assert (len(asked) <= 1, len(warnings(caplog))) == (True, 1)


def test_a_store_that_fails_again_at_once_is_left_alone_for_longer_each_time(sqlite, monkeypatch):
    session, agent, tries = session_on(sqlite), grown("openai", 500), []

    def clock(store_client=None):
        return float(len(agent.round_markers))

    monkeypatch.setattr(client.StoreClient, "now", clock)

    def refuse(store, batch):
        tries.append(clock())
        raise StoreDownError("the table is locked")

    monkeypatch.setattr(Store, "save", refuse)
    monkeypatch.setattr(client, "PING_SECONDS", 20)
    play(session, agent, 60, output_chars=20)
    assert [later - earlier for earlier, later in pairwise(tries)] == [1, 5, 15, 35]


def test_a_deleted_file_is_made_again(sqlite):
    session, agent = session_on(sqlite, Recorder()), grown("openai", 5_000)
    session.prepare(agent.request())
    for file in path_of(sqlite).parent.iterdir():
        file.unlink()
    view = session.prepare(agent.step().request())
    with session_on(sqlite, Recorder("error")) as restarted:
        assert restarted.prepare(agent.request()).request == view.request


def test_a_pin_outlives_a_program_that_never_closes_its_session(sqlite):
    code = f"import backfold; backfold.Session(store={sqlite!r}, id='one').pin('Keep the old API.')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "Keep the old API." in memory_of(folded_into(sqlite, grown("openai", 5_000)))


@pytest.mark.parametrize("held", ["before it claims its lease", "after it has written"])
def test_a_job_that_outlives_close_does_not_open_the_store_again(tmp_path, monkeypatch, held):
    reached, closed, ended, run = threading.Event(), threading.Event(), threading.Event(), Lease.run

    def hold(outcome=None):
        reached.set()
        assert closed.wait(30)
        return outcome

    def slowly(lease, write, *others):
        if held.startswith("before"):
            hold()
        outcome = run(lease, lambda: hold(write()), *others)
        ended.set()
        return outcome

    monkeypatch.setattr(Lease, "run", slowly)
    folder = tmp_path / "scratch"
    with session_on(f"sqlite:///{folder}/store.db", Recorder()) as session:
        assert kinds(session.prepare(grown("openai", 3_800).request())) == ["started"]
        assert reached.wait(30)
    shutil.rmtree(folder)
    closed.set()
    assert ended.wait(30)
    assert not folder.exists()


def test_close_waits_for_a_ping_that_would_open_the_store_again(sqlite, monkeypatch):
    store_client, answered = client.StoreClient(sqlite), threading.Event()
    monkeypatch.setattr(Store, "ping", lambda store: answered.wait(30))
    store_client.fail(StoreDownError("it is down"), reading=True)
    drive(store_client.probe())
    closing_down = store_client.close()
    awaited, _ = next(closing_down, (None, None))
    answered.set()
    assert awaited and awaited.wait(30) and store_client.problem is None
    drive(closing_down)
    assert [path.name for path in path_of(sqlite).parent.iterdir()] == [path_of(sqlite).name]


def make_newer(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")


def make_foreign(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE recipes (name)")


def scribble(path):
    data = path.read_bytes()
    path.write_bytes(data[:16_384] + b"\xff" * 8_192 + data[24_576:])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (make_newer, "version 99"),
        (make_foreign, "another program"),
        (scribble, "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "damaged"),
        (lambda path: path.write_text("my notes\n" * 50), "not a store"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_and_left_alone(sqlite, spoil, cause):
    folded_into(sqlite, grown("openai", 5_000))
    spoil(path := path_of(sqlite))
    before = path.read_bytes()
    with pytest.raises(BackfoldError, match=f"store.db.*{cause}.*left as it is"):
        session_on(sqlite)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.parametrize("damage", ["contents SET data", "conversations SET state", "marks SET value"])
def test_a_damaged_record_costs_no_turn(sqlite, damage):
    folded_into(sqlite, agent := grown("openai", 5_000))
    with closing(sqlite3.connect(path_of(sqlite), isolation_level=None)) as connection:
        connection.execute(f"UPDATE backfold_{damage} = x'00'")
    assert "Summary number" in memory_of(folded_into(sqlite, agent))


@pytest.mark.parametrize(
    "url",
    [
        *("folds.db", "sqlite://folds.db", "sqlite:///", "redis://me:hunter2@host", 7),
        *(
            "postgresql://me:hun@ter2@host/db",
            "postgresql://me:hunter2%zz@host",
            "postgres://me:ter2/x@h/d",
            "postgres://me:ter2%e9@h/d",
        ),
    ],
)
def test_a_bad_url_is_named_as_such_and_not_quoted(url):
    with pytest.raises(ValueError, match=r"sqlite:///relative\.db|URL cannot be read") as raised:
        Session(store=url)
    assert "ter2" not in str(raised.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "backfold.store.postgres", raising=False)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(BackfoldError, match=r"backfold\[postgres\]"):
        Session(store="postgresql:///db")


def test_only_the_owner_can_read_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with session_on("sqlite:///new/a?b#c.db") as session:
        session.prepare(grown("openai", 5_000).request())
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"new": 0o700} | {f"a?b#c.db{end}": 0o600 for end in ("", "-wal", "-shm")}


KILLED = """
import json, os, signal, sys
import backfold
from backfold.store import postgres, sqlite

left = int(sys.argv[2])
def dying(run):
    def counted(self, sql, *values):
        global left
        if (left := left - sql.startswith(("INSERT", "UPDATE", "COMMIT"))) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return run(self, sql, *values)
    return counted
with backfold.Session(window=6_000, store=sys.argv[1], id=sys.argv[2]) as session:
    for kind in (postgres.PostgreSQLConnection, sqlite.SQLiteConnection):
        kind.run, kind.run_many = dying(kind.run), dying(kind.run_many)
    session.prepare(json.load(sys.stdin))
"""


def test_a_kill_before_any_one_write_leaves_a_whole_fold_or_none(store):
    request, whole = grown("openai", 5_000).request(), []
    for writes in range(100):
        command = [sys.executable, "-c", KILLED, store, str(writes)]
        code = subprocess.run(command, input=json.dumps(request).encode()).returncode
        with Store(database_at(store)) as opened:
            folds, kept = reading.folds(opened, str(writes)), originals.exported(opened, str(writes))
            marks = opened.run("SELECT 1 FROM backfold_marks WHERE kind = 'fold'")
        assert [found.message for found in kept] == request["messages"][: folds[0].cut if folds else 0]
        assert len(marks) == sum(whole) + len(folds)
        whole.append(len(folds))
        if code != -signal.SIGKILL:
            break
    assert (code, whole[:8], whole[-1]) == (0, [0] * 8, 1)


def test_a_version_1_file_opens_whole(tmp_path):
    expected = json.loads((FIXTURES / "store-v1.json").read_text("utf-8"))
    store = f"sqlite:///{shutil.copy(FIXTURES / 'store-v1.db', tmp_path)}"
    for id, kept in expected.items():
        with Store(database_at(store)) as opened:
            assert [found.message for found in originals.exported(opened, id)] == messages_of(
                kept["request"]
            )[: kept["originals"]]
            events = [event.kind for turn in reading.turns(opened, id) for event in turn.events]
            assert events == kept["events"]
        summarizer, policy = Recorder(), Policy(soft=0.8)  # so that no next summary starts
        with ClockedSession(
            window=8_000, summarizer=summarizer, policy=policy, store=store, id=id
        ) as session:
            session.now = kept["at"]  # or the years since would count as a pause
            assert session.prepare(kept["request"]).request == kept["view"]
            assert kept["marker"] in session.recall(kept["marker"]).partition("\n")[2]
        assert summarizer.requests == []


@pytest.mark.parametrize(
    "damage",
    [
        *("outcome = x'00'", "outcome = x'7b7d'", """outcome = CAST('{"summaries": 7}' AS BLOB)"""),
        *(
            "outcome = NULL, expires = 1e18",
            "outcome = NULL, expires = 'soon'",
            "outcome = 'text', holder = 7",
        ),
    ],
)
def test_a_damaged_lease_is_replaced(sqlite, damage):
    agent = grown("openai", 3_800)
    with session_on(sqlite, Recorder()) as first:
        first.prepare(agent.request())
        assert first.wait(20)
    with closing(sqlite3.connect(path_of(sqlite), isolation_level=None)) as connection:
        assert connection.execute(f"UPDATE backfold_leases SET {damage}").rowcount == 1
    assert "Summary number 1." in memory_of(folded_into(sqlite, grow(agent, 4_900)))


def test_requests_that_wait_for_one_summary_count_its_fold_once(store, monkeypatch):
    """Each of their saves holds the fold, since each is built before the first is written."""
    built, all_built, build, write = [], threading.Event(), StoredConversation.save, Store.save

    def building(stored, turn, *rest):
        call = build(stored, turn, *rest)
        built.append(turn.rewrite.fold)
        if len(list(filter(None, built))) == 4:
            all_built.set()
        return call

    def writing(opened, batch):
        assert not batch.folds or all_built.wait(20)
        write(opened, batch)

    async def summarize(request):
        while len(built) < 4:
            await asyncio.sleep(0.01)
        return "The work went on."

    async def together(request):
        async with session_on(store, summarize) as session:
            await asyncio.gather(*(session.aprepare(request) for _ in range(4)))

    monkeypatch.setattr(StoredConversation, "save", building)
    monkeypatch.setattr(Store, "save", writing)
    asyncio.run(together(grown("openai", 5_000).request()))
    with Store(database_at(store)) as opened:  # other replicas may still wait for the outcome
        assert opened.run("SELECT folds_since FROM backfold_leases WHERE outcome IS NOT NULL") == [(1,)]


def test_usage_after_a_failed_save_does_not_point_the_page_at_a_view_that_was_lost(
    sqlite, monkeypatch, pinged
):
    write = Store.save

    def writing(opened, batch):
        if batch.folds:
            raise StoreDownError("locked")
        write(opened, batch)

    monkeypatch.setattr(Store, "save", writing)
    with session_on(sqlite, Recorder()) as session:
        view = session.prepare(grown("openai", 5_000).request())
        assert session.memory() and pinged()
        session.observe({"usage": {"prompt_tokens": view.tokens, "completion_tokens": 1}})
    with Store(database_at(sqlite)) as opened:
        (listed,) = reading.conversations(opened, 1)
        assert reading.latest_view(opened, listed).fold is None


def test_a_backup_holds_no_delete_up_and_the_next_write_erases_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr("backfold.store.sqlite.BUSY_SECONDS", 600)
    connection = database_at(f"sqlite:///{tmp_path}/s.db").connect(create=True)
    connection.run("CREATE TABLE t AS SELECT 'a ' || 'secret' AS a")

    def is_on_disk():
        return any(b"a secret" in (tmp_path / name).read_bytes() for name in ("s.db", "s.db-wal"))

    with ThreadPoolExecutor(1) as pool, closing(sqlite3.connect(tmp_path / "s.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM t").fetchall()
        connection.run("DELETE FROM t")
        pool.submit(connection.reclaim).result(20)
    assert is_on_disk()
    with connection.transaction():
        connection.run("INSERT INTO t VALUES (1)")
    assert not is_on_disk()
    connection.close()


def test_a_reader_such_as_a_backup_holds_no_write_up(tmp_path, monkeypatch):
    monkeypatch.setattr("backfold.store.sqlite.BUSY_SECONDS", 600)
    connection = database_at(f"sqlite:///{tmp_path}/s.db").connect(create=True)
    connection.run("CREATE TABLE t (a)")

    def write():
        with connection.transaction():
            connection.run("INSERT INTO t VALUES (?)", bytes(2 << 20))

    with ThreadPoolExecutor(1) as pool, closing(sqlite3.connect(tmp_path / "s.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM t").fetchall()
        pool.submit(write).result(20)
    write()
    assert (tmp_path / "s.db-wal").stat().st_size == 0
    assert connection.run("PRAGMA busy_timeout") == [(600_000,)]
    connection.close()
