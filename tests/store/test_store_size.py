"""What keeps a store small, and that it costs no conversation its text."""

import json
import random
from contextlib import contextmanager

import pytest
from support.conversations import Agent
from support.logs import load
from support.summarizers import Recorder
from support.views import play

from backfold import Session
from backfold.core.state import TALLIES
from backfold.replay.recording import Recording
from backfold.store.contents import DamagedRecordError
from backfold.store.database import database_at
from backfold.store.retention import delete
from backfold.store.store import Batch, Store
from backfold.watch import reading

TEXT = random.Random(0).randbytes(20_000).hex().encode()
FOLDS = [TEXT + str(number).encode() for number in range(12)]


@contextmanager
def opened(url):
    with Store(database_at(url)) as store:
        yield store


def save_folds(store, id):
    hashes = []
    for number, data in enumerate(FOLDS):
        batch = Batch(id, "tenant", 1.0)
        batch.add("tally", b"tally %d" % number)
        hashes.append(batch.add("fold", data))
        store.save(batch)
    return hashes


def test_a_fold_takes_only_the_room_of_what_changed(store):
    with opened(store) as store:
        hashes = save_folds(store, "one")
        assert store.contents(hashes) == FOLDS
        sizes = dict(store.run("SELECT hash, length(data) FROM backfold_contents"))
        assert [number for number, hash in enumerate(hashes) if sizes[hash] > 100] == [0, 10]
        assert 0 < reading.conversation(store, "one").size - sum(sizes.values()) < 5_000


def test_deleting_a_conversation_takes_all_its_folds_and_none_of_its_twin(store):
    with opened(store) as store:
        save_folds(store, "one")
        twin = save_folds(store, "two")
        delete(store, ["one"])
        assert store.contents(twin) == FOLDS
        tallies = store.contents([item.hash for item in store.items("two", "tally")])
        assert tallies == [b"tally 9", b"tally 10", b"tally 11"]
        assert store.run("SELECT COUNT(*) FROM backfold_contents")[0][0] == len(FOLDS) + TALLIES
        delete(store, ["two"])
        assert store.run("SELECT COUNT(*) FROM backfold_contents")[0][0] == 0


@pytest.mark.parametrize("damage", ["empty", "cut off", "changed", "its own base"])
def test_a_damaged_fold_is_noticed_and_the_next_one_stands_alone(store, damage):
    with opened(store) as store:
        *earlier, last = save_folds(store, "one")
        ((data,),) = store.run("SELECT data FROM backfold_contents WHERE hash = ?", last)
        damaged = {
            "empty": b"",
            "cut off": data[:-6],
            "changed": data[:-1] + bytes([data[-1] ^ 1]),
            "its own base": data[:2] + last + data[22:],
        }
        store.run("UPDATE backfold_contents SET data = ? WHERE hash = ?", damaged[damage], last)
        with pytest.raises(DamagedRecordError):
            store.contents([last])
        batch = Batch("one", "tenant", 2.0)
        new = batch.add("fold", TEXT)
        store.save(batch)
        assert store.contents([*earlier, new]) == [*FOLDS[:-1], TEXT]


def test_an_undo_finds_a_fold_whose_tally_is_gone(store):
    agent, summarizer = Agent("openai", plain=True), Recorder()
    with Session(window=4_000, summarizer=Recorder(), store=store, id="one") as session:
        while "<earlier_summary>" not in json.dumps(play(session, agent, 1)[0].request):
            pass
        early = json.loads(json.dumps(agent.request()))
        expected = session.prepare(early).request
        play(session, agent, 40)
    with opened(store) as read:
        assert len(read.items("one", "tally")) == TALLIES < len(read.items("one", "fold")) - 1
        assert read.run("SELECT COUNT(*) FROM backfold_leases")[0][0] <= 3
    with Session(window=4_000, summarizer=summarizer, store=store, id="one") as session:
        assert session.prepare(early).request == expected
    assert summarizer.requests == []


def test_a_real_session_takes_less_room_than_its_transcript(corpus, tmp_path):
    request = load((corpus / "sessions" / "anthropic-entire-05.json").read_bytes(), print)
    recording = Recording(request, 32_000)
    with Session(window=32_000, store=f"sqlite:///{tmp_path / 'store.db'}", id="one") as session:
        for moment in recording.moments:
            session.prepare(recording.request(moment))
            assert session.wait(20)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < len(json.dumps(request))
