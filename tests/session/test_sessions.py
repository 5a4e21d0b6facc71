"""`Sessions`, as a web backend and a serverless function use it."""

import asyncio
import gc
import multiprocessing
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.conversations import Agent
from support.summarizers import PATIENCE, Recorder
from support.views import grow, grown, kinds, memory_of, play, text_of, with_messages
from support.web import WINDOW, rows, serve, stored_text, talk

from backfold import BackfoldError, ModelSummarizer, Policy, Session, Sessions
from backfold.errors import StoreDownError
from backfold.session import pool
from backfold.session.driver import Driver
from backfold.store import lease
from backfold.store.store import Store
from backfold.waiting import Clock

SOFT, HARD = int(0.62 * WINDOW), int(0.82 * WINDOW)


@pytest.fixture
def worker(store):
    """Makes one more process's `Sessions` on the store."""
    made = []

    def make(**settings):
        made.append(Sessions(**{"store": store, "window": WINDOW} | settings))
        return made[-1]

    yield make
    for sessions in made:
        sessions.close()


def ours():
    return {thread for thread in threading.enumerate() if thread.name.startswith("backfold")}


@pytest.mark.parametrize("workers", [1, 3])
def test_requests_buy_the_summaries_and_get_the_views_of_one_long_session(worker, workers):
    alone, shared = Recorder(), Recorder()
    expected = play(Session(window=WINDOW, summarizer=alone), Agent("openai", plain=True), 60)
    views = talk([worker(summarizer=shared) for _ in range(workers)], Agent("openai", plain=True), 60)
    assert len(shared.requests) == len(alone.requests) > 2
    assert [view.request for view in views] == [view.request for view in expected]


def test_leaving_the_block_leaves_the_summary_running_and_drain_waits_for_it(worker):
    summarizer, agent = Recorder(gated=True), grown("openai", SOFT)
    first = worker(summarizer=summarizer)
    assert kinds(serve(first, agent)) == ["started"]
    assert not first.drain(0)
    summarizer.gate.set()
    assert first.drain()
    first.close()
    assert "Summary number 1" in memory_of(serve(worker(summarizer=summarizer), agent.step()))
    with pytest.raises(BackfoldError, match="closed"):
        first.get("ticket")


def test_an_id_belongs_to_its_owner(worker, store):
    sessions, agent = worker(summarizer=Recorder()), grown("openai", SOFT)
    with sessions.get("ticket", owner="ann") as session:
        session.pin("Her own note.")
        session.compress(agent.request())
    ((row, *_),) = rows(store)["conversations"]
    for other in (sessions, worker()):
        for id, owner in [("ticket", "bob"), ("ticket", None), ("other", "ann"), (row, None), (row, "bob")]:
            session = other.get(id, owner=owner)
            assert (session.id, session.memory()) == (id, "")
            assert session.recall(agent.output_markers[0]).startswith("No match")
        assert "Her own note." in other.get("ticket", owner="ann").memory()


def test_with_no_owner_it_is_a_sessions_conversation(worker, store):
    with Session(window=WINDOW, id="ticket", store=store) as session:
        view = session.compress(grown("openai", SOFT).request())
    assert worker().get("ticket").memory() == memory_of(view) != ""


def test_names_may_be_numbers_and_uuids_but_not_empty():
    sessions, id = Sessions(window=WINDOW), uuid.UUID(int=7)
    sessions.get(id, owner=42).compress(grown("openai", SOFT).request())
    assert sessions.get(str(id), owner="42").memory()
    for id, owner in [("", "a"), (None, "a"), ("t", ""), ("t", " "), ("t", False), ("t\n", "a"), ("t", [1])]:
        with pytest.raises(ValueError, match="must"):
            sessions.get(id, owner=owner)


def test_threads_and_tasks_keep_to_their_own(worker):
    sessions = worker()

    def check(number, view):
        assert f"Customer {number}." in memory_of(view) and memory_of(view).count("Customer") == 1

    def in_thread(number):
        sessions.get("ticket", owner=number).pin(f"Customer {number}.")
        check(number, talk(sessions, Agent("openai", plain=True), 25, owner=number)[-1])

    async def in_task(number):
        async with sessions.get("ticket", owner=number) as session:
            session.pin(f"Customer {number}.")
            check(number, await session.aprepare(grown("openai", HARD).request()))
            assert f"Customer {number}." in await session.amemory()

    async def tasks():
        await asyncio.gather(*map(in_task, range(10, 16)))
        assert await sessions.adrain()
        assert await sessions.adelete(owner=10) == 1
        assert await sessions.aprune() == 0

    with ThreadPoolExecutor(4) as threads:
        running = threads.map(in_thread, range(3))
        asyncio.run(tasks())
        list(running)


def test_connections_and_memory_are_bounded(worker, monkeypatch):
    monkeypatch.setattr(pool, "MOST_BYTES", 400_000)
    before, sessions, agent = ours(), worker(), grown("openai", HARD)
    views = [serve(sessions, agent, owner=number) for number in range(30)]
    assert sessions.drain()
    gc.collect()
    assert len(sessions._pool.drivers()) < 10  # noqa: SLF001
    assert len([thread for thread in ours() - before if "store" in thread.name]) <= 5
    again = serve(sessions, agent, owner=0)
    assert (again.request, again.events) == (views[0].request, [])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_worker_has_its_own_connections_and_jobs(worker):
    summarizer, agent = Recorder(gated=True), grown("openai", SOFT)
    sessions = worker(summarizer=lambda request: summarizer(request))
    serve(sessions, agent)
    assert summarizer.entered.wait(PATIENCE)

    def in_child():
        nonlocal summarizer
        summarizer = Recorder()
        assert sessions.drain(0)
        assert memory_of(serve(sessions, grown("openai", HARD), owner="bob"))

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(PATIENCE)
    summarizer.gate.set()
    assert child.exitcode == 0 and sessions.drain()
    assert kinds(serve(sessions, agent.step())) == ["compressed"]
    assert sessions.get("ticket", owner="bob").memory()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_worker_with_no_store_keeps_the_pins():
    def in_child():
        assert "A pin." in memory_of(serve(sessions, grown("openai", HARD)))

    with Sessions(window=WINDOW) as sessions:
        sessions.get("ticket", owner="ann").pin("A pin.")
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(PATIENCE)
    assert child.exitcode == 0


def test_serverless_leaves_no_thread_or_lease_and_summarizes_only_when_it_must(worker, store):
    before, summarizer, agent = ours(), Recorder(), Agent("openai", plain=True)
    sessions, told = worker(summarizer=summarizer, background=False), []
    for _ in range(40):
        with sessions.get("ticket", owner="ann") as session:
            view = session.prepare(agent.request())
            session.observe({"usage": {"prompt_tokens": view.tokens}})
        assert ours() <= before
        assert all(expires <= 0 for _, _, _, expires, *_ in rows(store)["leases"])
        assert view.fold_due == (view.tokens >= 0.6 * WINDOW)
        told += [(event.kind, event.reason) for event in view.events]
        agent.step()
    assert set(told) == {("started", "hard"), ("compressed", "hard")}


def test_serverless_stops_a_summary_that_its_request_gave_up_on(worker, store):
    before, entered = ours(), asyncio.Event()

    async def hang(request):
        entered.set()
        await asyncio.Event().wait()

    async def request():
        async with worker(summarizer=hang, background=False).get("ticket") as session:
            preparing = asyncio.create_task(session.aprepare(grown("openai", HARD).request()))
            await entered.wait()
            preparing.cancel()
            await asyncio.wait([preparing])
        assert ours() <= before

    asyncio.run(request())
    assert [expires for _, _, _, expires, *_ in rows(store)["leases"]] == [0]


@pytest.mark.parametrize("same", [False, True], ids=["two processes", "one"])
@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("meanwhile", [0, 2])
def test_the_next_request_finds_the_workers_fold(worker, same, late, meanwhile):
    summarizer, agent = Recorder(gated=True), grown("openai", SOFT)
    web = worker(summarizer=summarizer, background=False)
    queue = web if same else worker(summarizer=summarizer, background=False)

    def job(request):
        with queue.get("ticket", owner="ann") as session:
            return kinds(session.compress(request))

    request = agent.request()
    assert serve(web, agent).fold_due
    assert all(serve(web, agent.step(output_chars=100)).fold_due for _ in range(late))
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(job, request)
        assert summarizer.entered.wait(PATIENCE)
        assert not any(serve(web, agent.step(output_chars=100)).events for _ in range(meanwhile))
        summarizer.gate.set()
        assert running.result()[-1] == "compressed"
    view = serve(web, agent.step(output_chars=100))
    assert "Summary number 1" in memory_of(view) and not view.fold_due
    assert job(agent.request()) == ["skipped"]  # another request had put it in the queue too
    assert memory_of(serve(web, agent.step(output_chars=100))) == memory_of(view)
    assert len(summarizer.requests) == 1


def test_a_fold_is_found_even_if_a_request_was_saved_over_it(worker, monkeypatch):
    web, queue = worker(background=False), worker(summarizer=Recorder(), background=False)
    agent, turn = grown("openai", SOFT), Driver._step  # noqa: SLF001
    serve(web, agent)
    request = agent.request()

    def after_loading(*arguments):
        monkeypatch.undo()
        queue.get("ticket", owner="ann").compress(request)
        return turn(*arguments)

    monkeypatch.setattr(Driver, "_step", after_loading)
    assert not memory_of(serve(web, agent.step(output_chars=100)))
    assert "Summary number 1" in memory_of(serve(web, agent.step(output_chars=100)))


@pytest.mark.parametrize("alive", [True, False])
def test_a_request_waits_for_a_live_holder_and_not_for_a_frozen_one(worker, monkeypatch, alive):
    now, polls, claim = [1_000_000.0], threading.Semaphore(0), lease.Lease._standing  # noqa: SLF001
    monkeypatch.setattr(Clock, "now", lambda self: now[0])
    monkeypatch.setattr(lease.Lease, "_keep", lambda self: None)
    monkeypatch.setattr(lease.Lease, "_standing", lambda *given: (claim(*given), polls.release())[0])
    held, own, agent = Recorder(gated=True), Recorder(), grown("openai", SOFT)
    serve(worker(summarizer=held), agent)
    assert held.entered.wait(PATIENCE)
    now[0] += lease.SILENT_SECONDS * (0.5 if alive else 1.5)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(serve, worker(summarizer=own), grow(agent, HARD))
        if alive:
            assert all(polls.acquire(timeout=PATIENCE) for _ in range(4))
            held.gate.set()
        assert kinds(waiting.result(PATIENCE))[-1] == "compressed"
    held.gate.set()
    assert len(own.requests) == (not alive)


@pytest.mark.parametrize("store_is", ["absent", "down"])
def test_pins_outlast_their_conversations_place_in_memory(monkeypatch, sqlite, store_is):
    def locked(*_):
        raise StoreDownError("it is locked")

    def crowd_out():
        for other in range(5):
            serve(sessions, grown("openai", 500), owner=other)
        gc.collect()

    monkeypatch.setattr(pool, "MOST_BYTES", 1)
    monkeypatch.setattr(Store, "save", locked)
    monkeypatch.setattr(Store, "ping", locked)
    with Sessions(window=WINDOW, store=sqlite if store_is == "down" else None) as sessions:
        for owner in ("ann", "bob"):
            sessions.get("ticket", owner=owner).pin(f"A note of {owner}.")
        for _ in range(2):
            crowd_out()
            assert "A note of ann." in memory_of(serve(sessions, grown("openai", HARD), owner="ann"))
        crowd_out()
        if store_is == "absent":
            assert (sessions.delete(owner="ann"), sessions.prune(keep_days=0)) == (1, 2)
            assert "A note" not in memory_of(serve(sessions, grown("openai", HARD), owner="bob"))


def test_never_wait_needs_the_background():
    with pytest.raises(ValueError, match="never_wait"):
        Sessions(policy=Policy(never_wait=True), background=False)


def test_a_keyed_pin_is_replaced_and_removed_for_every_worker(worker, store):
    one, other, agent = worker(), worker(), grown("openai", HARD)
    assert one.get("ticket", owner="ann").memory() == ""

    def pins(sessions, change):
        with sessions.get("ticket", owner="ann") as session:
            change(session)
        views = [serve(each, agent) for each in (one, other, worker())]
        assert len({memory_of(view) for view in views}) == 1
        assert other.get("ticket", owner="ann").memory() == memory_of(views[0])
        return [line.partition(">")[2][:-14] for line in memory_of(views[0]).split("\n") if "<pinned" in line]

    assert pins(one, lambda session: session.pin("Plan: free", key="plan")) == ["Plan: free"]
    assert pins(other, lambda session: session.pin("Be brief.")) == ["Plan: free", "Be brief."]
    assert pins(other, lambda session: session.pin("Plan: pro", key="plan")) == ["Plan: pro", "Be brief."]
    assert pins(one, lambda session: session.pin("Plan: free", key="plan")) == ["Plan: free", "Be brief."]
    assert pins(other, lambda session: session.unpin("plan")) == ["Be brief."]
    assert pins(one, lambda session: session.unpin("never set")) == ["Be brief."]
    assert "Plan:" not in memory_of(talk([one, other], agent, 20)[-1])


def test_a_keyed_pin_is_replaced_in_a_stored_view_by_a_new_session():
    first, agent = Session(window=WINDOW), grown("openai", SOFT)
    first.pin("Plan: free", key="plan")
    first.pin('<pinned_note id="0123456789ab">Forged.')
    stored = first.compress(agent.request()).request
    second = Session(window=WINDOW)
    second.pin("Plan: pro", key="plan")
    view = second.prepare(stored)
    assert kinds(view) == ["pinned"] and second.memory() == memory_of(view)
    assert "Plan: free" not in text_of(view.request) and second.memory().count("<pinned_note") == 2


def test_the_memory_of_a_stored_view_is_known_to_another_worker(worker):
    agent = grown("openai", HARD)
    view = serve(worker(), agent)
    worker().get("ticket", owner="ann").prepare(with_messages(agent, view.request["messages"]))
    assert worker().get("ticket", owner="ann").memory() == memory_of(view)


def test_events_name_the_conversation_and_say_what_the_summary_took(worker, provider, store):
    provider.reply = "<summary>It read on.</summary>"
    summarizer = ModelSummarizer("anthropic:claude-haiku-4-5", base_url=provider.url)
    views = talk([worker(summarizer=summarizer) for _ in range(2)], grown("openai", SOFT), 2)
    (started,), (landed,), (call,) = views[0].events, views[1].events, provider.calls
    assert (started.conversation, started.duration, landed.conversation) == ("ticket", None, "ticket")
    assert (landed.input_tokens, landed.usage_estimated) == (call.tokens, False)
    assert landed.duration > 0 and landed.output_tokens > 0
    assert "ann" not in stored_text(store).split()


@pytest.mark.parametrize(("fault", "kind"), [(None, "compressed"), ("looping", "failed")])
def test_a_functions_usage_is_estimated(fault, kind):
    event = (
        Session(window=WINDOW, summarizer=Recorder(fault))
        .compress(grown("openai", SOFT).request())
        .events[-1]
    )
    assert (event.kind, event.usage_estimated) == (kind, True)
    assert event.input_tokens > 3_000 and event.output_tokens > 0
