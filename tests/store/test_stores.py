"""The store's own operations: one suite for memory, SQLite and PostgreSQL."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from backfold.errors import SettingError, StoreDownError
from backfold.store import legacy
from backfold.store.database import database_at
from backfold.store.retention import Retention, delete, prune, remember
from backfold.store.store import Batch, Claim, Mark, Store
from backfold.watch import reading

DAY = 86_400


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def database(request):
    return database_at("memory" if request.param == "memory" else request.getfixturevalue(request.param))


@pytest.fixture
def opened(database):
    with Store(database) as store:
        yield store


def saved(store, id, *texts, tenant="t", now=0.0):
    batch = Batch(id, tenant, now, marks=[Mark(id.encode(), "request", id, b"{}")])
    for text in texts:
        batch.add("message", text)
    store.save(batch)


def count(store, table):
    return store.run(f"SELECT COUNT(*) FROM backfold_{table}")[0][0]


def texts_of(store, id):
    return store.contents([item.hash for item in store.items(id, "message")])


def test_any_bytes_come_back_in_order(opened):
    texts = [b"\0'; DROP TABLE backfold_items; -- %s ?", b"", "\ud800".encode("utf-8", "surrogatepass")]
    texts += [b"%d" % number for number in range(1200)]
    saved(opened, "a'%s?", *texts)
    assert texts_of(opened, "a'%s?") == texts
    assert [mark.conversation for mark in opened.marks([*texts, b"a'%s?"])] == ["a'%s?"]


def test_content_is_stored_once_for_each_tenant_and_goes_with_its_last_owner(opened):
    for id, tenant in (("a", "t"), ("b", "t"), ("c", "another")):
        saved(opened, id, b"shared", id.encode(), tenant=tenant)
    assert count(opened, "contents") == 5
    delete(opened, ["a"])
    assert (count(opened, "contents"), texts_of(opened, "b")) == (4, [b"shared", b"b"])
    delete(opened, ["b", "c"])
    assert [count(opened, table) for table in ("contents", "items", "marks", "conversations")] == [0] * 4


def test_a_save_that_fails_halfway_stores_nothing(opened):
    batch = Batch("a", "t", 0, marks=[Mark(b"key", "request", "a", b"{}"), Mark(b"z", None, "a", b"")])
    batch.add("message", b"text")
    with pytest.raises(StoreDownError):
        opened.save(batch)
    assert [count(opened, table) for table in ("contents", "items", "marks", "conversations")] == [0] * 4


def test_a_lease_goes_to_one_claimant_and_is_taken_over_only_as_it_was_seen(opened):
    first, second, third = (Claim(name, 10.0, None) for name in (b"1", b"2", b"3"))
    assert opened.claim(b"job", "a", None, first) == first
    assert opened.claim(b"job", "a", None, second) == first
    opened.extend({first.holder: b"job"}, 20.0)
    renewed = first._replace(expires=20.0)
    assert opened.claim(b"job", "a", first, second) == renewed
    assert opened.claim(b"job", "a", renewed, second) == second
    assert opened.claim(b"job", "a", renewed, third) == second
    opened.release(b"job", first.holder, b"too late")
    assert opened.lease(b"job") == second


def test_pruning_by_age_and_then_by_size_spares_the_newest(opened):
    for day in range(6):
        saved(opened, f"day{day}", bytes(range(256)), now=day * DAY)
    each = reading.conversation(opened, "day0").size
    assert prune(opened, Retention(keep_days=3.5), 5 * DAY) == ["day0", "day1"]
    assert prune(opened, Retention(keep_mb=2.5 * each / 2**20), 5 * DAY) == ["day2", "day3"]
    assert [found.id for found in reading.conversations(opened, 10)] == ["day5", "day4"]


def test_one_huge_conversation_takes_no_other_with_it(opened):
    saved(opened, "small")
    saved(opened, "huge", random.Random(0).randbytes(50_000), now=1)
    assert prune(opened, Retention(keep_mb=0.01), 1) == ["huge"]


def test_limits_that_a_store_was_told_beat_the_defaults(opened):
    saved(opened, "a")
    remember(opened, Retention(keep_days=math.inf, keep_mb=math.inf))
    assert prune(opened, Retention(), 100 * DAY) == []
    assert prune(opened, Retention(keep_days=99), 100 * DAY) == ["a"]


@pytest.mark.parametrize("stored", ["False", "True", "nan", "-1"])
def test_a_stored_limit_that_is_no_limit_gives_way_to_the_default(opened, stored):
    saved(opened, "old")
    saved(opened, "new", now=90 * DAY)
    remember(opened, Retention(keep_mb=5))
    opened.run("INSERT INTO backfold_meta VALUES ('keep_days', ?)", stored)
    assert prune(opened, Retention(), 100 * DAY) == ["old"]
    assert opened.run("SELECT value FROM backfold_meta WHERE name IN ('keep_days', 'keep_mb')") == [("5",)]


@pytest.mark.parametrize("limit", [False, True, math.nan, -1])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(SettingError, match="keep_days must be a number from 0"):
        Retention(keep_days=limit)


def test_a_migration_runs_once_and_whole(database, opened, monkeypatch):
    rename, stumble = (
        "UPDATE backfold_conversations SET tenant = tenant || '2'",
        "SELECT abs(-9223372036854775807 - 1)",
    )
    saved(opened, "a", b"text")
    steps, version = legacy.STEPS, opened.connection.version()
    monkeypatch.setattr(legacy, "STEPS", (*steps, rename, stumble))
    with pytest.raises(StoreDownError):
        Store(database)
    assert (opened.connection.version(), reading.conversation(opened, "a").tenant) == (version, "t")
    monkeypatch.setattr(legacy, "STEPS", (*steps, rename))
    for _ in range(2):
        Store(database).close()
    assert (reading.conversation(opened, "a").tenant, texts_of(opened, "a")) == ("t2", [b"text"])
    monkeypatch.setattr(legacy, "STEPS", steps)
    with pytest.raises(SettingError, match=f"version {version + 1}.*upgrade backfold"):
        Store(database)


def test_many_can_create_one_store_at_once_and_only_one_gets_the_lease(store):
    together = threading.Barrier(8)

    def start(number):
        together.wait(20)
        with Store(database_at(store)) as opened:
            saved(opened, str(number), b"shared")
            return opened.salted(b""), opened.claim(b"job", "a", None, Claim(b"%d" % number, 1.0, None))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(start, range(8)))) == 1
