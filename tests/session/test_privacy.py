"""Deleting, redacting, and messages that the caller has erased."""

import json
import re
import threading

import psycopg
import pytest
from click.testing import CliRunner
from support.conversations import Agent
from support.scenes import Scene
from support.summarizers import PATIENCE, Recorder
from support.views import grow, grown, kinds, memory_of, play, text_of
from support.web import TABLES, WINDOW, rows, serve, stored_text, talk

from backfold import BackfoldError, ModelSummarizer, Session, Sessions
from backfold.cli import main
from backfold.store import originals, retention
from backfold.store.database import database_at
from backfold.store.store import Batch, Store
from backfold.transcript.redaction import cleaned, cleaned_original
from backfold.waiting import Clock

EMPTY = {table: [] for table in TABLES}
ADDRESS = "zoë.q@example.org"


def redact(text):
    return re.sub(r"[\w.]{1,40}@example\.org", "[email]", text)


def echo(request):
    return " ".join(re.findall(r"\S*(?:example\.org|\[email\]|SECRET)\S*", request.transcript)[:5]) or "None."


def confiding(format="openai"):
    """The address stands in each kind of place."""
    scene = Scene(format).talk(f"Is it {ADDRESS}?", f"Yes, write to {ADDRESS} please.")
    scene.call("find_user", {"note": f"first\n{ADDRESS}"}, json.dumps({ADDRESS: {"to": f"x\n{ADDRESS}"}}))
    scene.call("TodoWrite", {"todos": [{"content": f"Mail {ADDRESS}", "status": "pending"}]})
    return scene.call("write_file", {"path": f"/home/{ADDRESS}/a.txt", "content": "hi"}).work(6)


def test_deleting_an_owner_leaves_nothing_and_spares_the_others(store):
    with Sessions(store=store, window=WINDOW, summarizer=echo) as sessions:
        for id in ("one", "two"):
            sessions.get(id, owner="ann").pin("SECRET pin", key="k")
            talk(sessions, Scene().talk("Hi.", "SECRET words"), 25, id=id)
        agent = Scene()
        talk(sessions, agent, 25, id="one", owner="bob")
        assert "SECRET" in stored_text(store)
        assert (sessions.delete("one"), sessions.delete("one", "cat")) == (0, 0)
        assert (sessions.delete("two", owner="ann"), sessions.delete(owner="ann")) == (1, 1)
        assert "SECRET" not in stored_text(store)
        assert sessions.get("one", owner="ann").memory() == ""
        assert "Matches" in sessions.get("one", owner="bob").recall(agent.output_markers[0])
        assert sessions.delete(owner="bob") == 1
        assert rows(store) == EMPTY
        with pytest.raises(ValueError, match="say what to delete"):
            sessions.delete()


def test_another_worker_brings_nothing_back(store):
    summarizer, agent = Recorder(gated=True), grown("openai", 5_000)
    with Sessions(store=store, window=WINDOW, summarizer=summarizer) as other, Sessions(store=store) as one:
        other.get("ticket", owner="ann").pin("SECRET pin")
        serve(other, agent)
        assert summarizer.entered.wait(PATIENCE)
        assert one.delete(owner="ann") == 1
        summarizer.gate.set()
        assert other.drain()
        assert rows(store) == EMPTY
        with other.get("ticket", owner="ann") as session:
            session.pin("A new pin.")
            assert session.recall(agent.output_markers[0]).startswith("No match")
            memory = memory_of(session.compress(agent.request()))
        assert "A new pin." in memory and "Summary number 2" in memory
        assert "SECRET" not in memory + stored_text(store)


def test_a_request_in_flight_stores_nothing_after_the_deletion(store):
    summarizer, agent = Recorder(gated=True), grown("openai", 7_000)
    with Sessions(store=store, window=WINDOW, summarizer=summarizer) as other, Sessions(store=store) as one:
        request = threading.Thread(target=serve, args=(other, agent))
        request.start()
        assert summarizer.entered.wait(PATIENCE)
        one.delete(owner="ann")
        summarizer.gate.set()
        request.join()
        assert rows(store) == EMPTY


def test_deleting_and_pruning_with_no_store(monkeypatch):
    sessions, agent, now = Sessions(window=WINDOW), grown("openai", 7_000), Clock().now()
    for owner in ("ann", "bob"):
        serve(sessions, agent, owner=owner)
    held = sessions.get("ticket", owner="ann")
    assert sessions.delete(owner="ann") == 1
    assert (held.memory(), held.recall(agent.output_markers[0])[:8]) == ("", "No match")
    assert sessions.prune(keep_days=1) == 0
    monkeypatch.setattr(Clock, "now", lambda self: now + 2 * 86_400)
    assert sessions.prune(keep_days=1) == 1
    assert sessions.get("ticket", owner="bob").memory() == ""


def test_pruning(store, monkeypatch):
    now = Clock().now()
    with Sessions(store=store, window=WINDOW) as sessions:
        serve(sessions, grown("openai", 7_000), "old")
        monkeypatch.setattr(Clock, "now", lambda self: now + 10 * 86_400)
        serve(sessions, grown("openai", 7_000), "new")
        assert (sessions.prune(), sessions.prune(keep_days=7)) == (0, 1)
        assert [bool(sessions.get(id, owner="ann").memory()) for id in ("old", "new")] == [False, True]
        assert sessions.prune(keep_mb=0) == 1
    assert rows(store) == EMPTY


def test_a_deletion_that_failed_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with Sessions(store=f"sqlite:///{tmp_path}/file/store.db") as sessions, pytest.raises(BackfoldError):
        sessions.delete(owner="ann")


def test_the_commands_list_and_delete_by_owner(sqlite):
    with Sessions(store=sqlite, window=WINDOW) as sessions:
        for id, owner in [("one", "ann"), ("two", "ann"), ("three", "ann"), ("one", "bob")]:
            serve(sessions, grown("openai", 7_000), id, owner)

    def delete(*words):
        return CliRunner().invoke(main, ["sessions", "delete", "--store", sqlite, *words])

    def listed(owner):
        words = ["sessions", "list", "--json", "--store", sqlite, "--owner", owner]
        return [one["id"].partition("@")[0] for one in json.loads(CliRunner().invoke(main, words).stdout)]

    assert [listed(owner) for owner in ("ann", "bob", "eve", "")] == [
        ["three", "two", "one"],
        ["one"],
        [],
        [],
    ]
    none = CliRunner().invoke(main, ["sessions", "list", "--store", sqlite, "--owner", "eve"])
    assert none.stdout == "No conversation of this owner is stored.\n"
    assert sqlite.removeprefix("sqlite:///") in delete("four").stderr
    assert [delete(*words).exit_code for words in ([], ["one", "--owner", ""], ["one"])] == [2, 2, 1]
    assert delete("one", "--owner", "ann").output == "Conversations deleted: 1.\n"
    assert delete("--owner", "ann").output == "Conversations deleted: 2.\n"
    assert delete(rows(sqlite)["conversations"][0][0]).exit_code == 0
    assert rows(sqlite) == EMPTY


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_deleting_spares_an_original_that_another_is_saving(postgres, level):
    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {admin.info.dbname} SET default_transaction_isolation = '{level}'")
        batches = [Batch(id, "", 0) for id in "ab"]
        (hash,) = {batch.add("message", b"the same text") for batch in batches}
        with Store(database_at(postgres)) as saver, Store(database_at(postgres)) as deleter:
            saver.save(batches[0])
            deleting = threading.Thread(target=retention.delete, args=(deleter, ["a"]))
            with saver.connection.transaction():
                saver.save(batches[1])
                deleting.start()
                while not admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall():
                    saver.run("SELECT 1")
            deleting.join()
            assert (saver.head("a"), saver.contents([hash])) == (None, [b"the same text"])


def test_what_is_derived_or_kept_is_redacted_and_the_view_is_not(format, store):
    summarizer, scene = Recorder(), confiding(format).call("read", {}, f"Still {ADDRESS}")
    settings = {"window": 20_000, "id": "t", "store": store, "redact": redact}
    with Session(summarizer=summarizer, **settings) as session:
        session.pin(f"Her address is {ADDRESS}", key=ADDRESS)
        view = session.compress(scene.request(), focus=f"all about {ADDRESS}")
        found = session.recall("write to")
    with Session(**settings) as restarted:
        assert restarted.prepare(scene.request()).request == view.request
        assert "write to [email] please" in restarted.recall(re.search(r"ref:\w+", found)[0])
    derived = [
        summarizer.read + summarizer.requests[0].instructions,
        memory_of(view),
        found,
        stored_text(store),
    ]
    assert [("example" in text.replace("example.com", ""), "[email]" in text) for text in derived] == [
        (False, True)
    ] * 4
    assert f"Still {ADDRESS}" in text_of(view.request)


@pytest.mark.parametrize("seed", range(3))
def test_redacted_originals_of_every_shape_can_be_read_back(format, sqlite, seed):
    agent = Agent(format, seed).run(30)

    def hide(text):
        return text.replace("MKR", "mk_")

    settings = {"window": 100_000, "id": "t", "store": sqlite, "redact": hide}
    with Session(**settings) as session:
        assert kinds(session.compress(agent.request()))[-1] == "compressed"
    assert "MKR" not in stored_text(sqlite)
    with Session(**settings) as session:
        assert hide(agent.output_markers[0]) in session.recall(hide(agent.output_markers[0]))


def test_a_shortened_output_keeps_the_callers_text_in_view_and_out_of_the_store(sqlite):
    scene = Scene().call(
        "read", {}, "\n".join([f"To {ADDRESS}", *["one more line"] * 9_000, f"From {ADDRESS}", ""])
    )
    views = []
    for _ in range(2):
        with Session(window=WINDOW, id="t", store=sqlite, redact=redact) as session:
            views.append(session.prepare(scene.request()))
    assert (kinds(views[0]), kinds(views[1]), views[1].request) == (["shortened"], [], views[0].request)
    assert text_of(views[0].request).count(ADDRESS) == 2
    assert "example.org" not in stored_text(sqlite)


def test_the_own_model_is_not_sent_the_view_for_a_summary(provider):
    provider.reply, scene = "<summary>It read on.</summary>", confiding()
    summarizer = ModelSummarizer(f"openai:{scene.model}", base_url=f"{provider.url}/v1")
    play(Session(window=WINDOW, summarizer=summarizer, redact=redact), scene, 20)
    assert {call.summary for call in provider.calls} == {"transcript"}
    assert "example.org" not in text_of([call.body for call in provider.calls])


@pytest.mark.parametrize(
    "answer", [lambda text: int(text), lambda text: None], ids=["raises", "gives no text"]
)
def test_when_redact_fails_nothing_gets_out_and_nothing_is_lost(sqlite, caplog, answer):
    broken, summarizer, scene = [True], Recorder(), confiding()

    def flaky(text):
        return answer(text) if broken and "example" in text else redact(text)

    with Session(window=WINDOW, id="t", store=sqlite, redact=flaky, summarizer=summarizer) as session:
        views = play(session, scene, 22)
        told = {(event.kind, event.reason) for view in views for event in view.events}
        assert told == {("failed", "redaction"), ("degraded", "redaction")}
        assert max(view.tokens for view in views) <= WINDOW and not summarizer.requests
        with pytest.raises(BackfoldError, match="redact") as raised:
            session.pin(ADDRESS)
        assert "example" not in f"{session.recall('write to')}{raised.value.__context__}{caplog.text}"
        assert "example.org" not in stored_text(sqlite)
        broken.clear()
        assert "write to [email] please" in memory_of(session.compress(scene.request()))
    assert "write to [email] please" in stored_text(sqlite)


def test_escapes_media_and_our_own_refs():
    assert cleaned(json.dumps({"a": json.dumps([f"x\n{ADDRESS}"])}), redact) == r'{"a": "[\"x\\n[email]\"]"}'
    note = "[Tool output was cleared to save context] ref:0123456789 or 0123456789"
    assert cleaned(note, lambda text: re.sub(r"\d{10}", "#", text)) == f"{note[:-10]}#"
    blocks = [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": ADDRESS}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"id": ADDRESS, "type": ADDRESS}},
    ]
    clean = json.dumps(cleaned_original({"role": "user", "name": ADDRESS, "content": blocks}, redact))
    assert (clean.count("[email]"), "AAAA" in clean, "example" in clean) == (4, False, False)


@pytest.fixture(params=["memory", "sqlite"])
def front(request):
    """Gives the same session each time, or with a store a new worker's."""
    store = request.getfixturevalue("sqlite") if request.param == "sqlite" else None
    made = [Sessions(window=WINDOW)]

    def get():
        made.extend([Sessions(window=WINDOW, store=store)] if store else [])
        return made[-1].get("t")

    get.store = store
    yield get
    for sessions in made:
        sessions.close()


def with_a_secret():
    scene = Scene().talk("Hi.", "My card is SECRET4111.").work(2).talk("Noted.", "My town is KEPT77.")
    return grow(scene, 7_000)


def erase(scene):
    at = next(at for at, message in enumerate(scene.messages) if "SECRET" in text_of(message))
    del scene.messages[at - 1 : at + 1]


@pytest.mark.parametrize("stores_views", [False, True])
def test_an_erased_message_is_not_recalled(front, stores_views):
    scene = with_a_secret()
    front().prepare(scene.request())
    ref = re.search(r"ref:\w+", front().recall("SECRET4111"))[0]
    erase(scene)
    for _ in range(3):
        with front() as session:
            view = session.compress(scene.request())
            for asked in (session, front()):
                assert "SECRET" not in asked.recall("SECRET4111 card") + asked.recall(ref) + asked.memory()
                assert "KEPT77" in asked.recall("KEPT77")
        scene.messages = list(view.request["messages"]) if stores_views else scene.messages
        scene.work(10)
    if front.store:
        with Store(database_at(front.store)) as store:
            assert "SECRET" in text_of([one.message for one in originals.exported(store, "t")])


def test_an_undo_hides_what_came_after_and_a_redo_brings_it_back(front):
    scene = with_a_secret()
    whole = scene.request()
    front().prepare(whole)
    front().prepare(whole | {"messages": scene.messages[:2]})
    assert front().recall("KEPT77").startswith("No match")
    front().prepare(whole)
    assert "KEPT77" in front().recall("KEPT77")
