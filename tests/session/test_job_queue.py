"""Time in our own queue of summaries costs a request nothing while the summarizer is healthy."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pytest
from support.summarizers import PATIENCE, Recorder
from support.views import grown, kinds

from backfold import Session
from backfold.session.config import Runtime
from backfold.session.jobs import JobQueue, JobThread

SOFT, HARD = 3_800, 5_500


@pytest.fixture
def queued(monkeypatch):
    """Makes sessions whose jobs share one place. `arrivals` is released as each job comes to the queue."""
    queue, arrivals, place = JobQueue(1), threading.Semaphore(0), JobQueue.place
    monkeypatch.setattr(JobQueue, "place", lambda *given: (arrivals.release(), place(*given))[1])
    monkeypatch.setattr(Runtime, "open", partial(Runtime.open, queue=queue))
    make = partial(Session, window=6_000)
    make.arrived = lambda: arrivals.acquire(timeout=PATIENCE)
    return make


@pytest.mark.parametrize(("healthy", "outcome"), [(True, "compressed"), (False, "degraded")])
def test_the_timeout_counts_from_when_the_queue_last_moved(queued, monkeypatch, healthy, outcome):
    if healthy:
        queued(summarizer=Recorder()).prepare(grown("openai", HARD).request())
        assert queued.arrived()
    ahead, waits, wait = Recorder(gated=True), [], JobThread.wait
    queued(summarizer=ahead).prepare(grown("openai", SOFT).request())
    assert ahead.entered.wait(PATIENCE) and queued.arrived()

    def runs_out_once(job_thread, seconds):
        waits.append(seconds)
        if len(waits) == 1:
            return not queued.arrived()
        if seconds > 1:
            ahead.gate.set()
        return wait(job_thread, seconds)

    monkeypatch.setattr(JobThread, "wait", runs_out_once)
    with queued(summarizer=Recorder()) as session:
        assert kinds(session.prepare(grown("openai", HARD).request()))[-1] == outcome
    ahead.gate.set()


def test_a_job_that_a_request_waits_for_goes_first_and_a_cancelled_one_leaves(queued, monkeypatch):
    ahead, order, hurried, hurry = Recorder(gated=True), [], threading.Event(), JobThread.hurry
    monkeypatch.setattr(JobThread, "hurry", lambda self: (hurry(self), hurried.set()))
    sessions = {
        name: queued(summarizer=lambda request, name=name: order.append(name) or "A summary.")
        for name in ("cancelled", "background", "awaited")
    }
    for session in (queued(summarizer=ahead), sessions["cancelled"], sessions["background"]):
        session.prepare(grown("openai", SOFT).request())
        assert queued.arrived() and ahead.entered.wait(PATIENCE)
    sessions["cancelled"].cancel()
    with ThreadPoolExecutor(1) as thread:
        view = thread.submit(sessions["awaited"].prepare, grown("openai", HARD).request())
        assert queued.arrived() and hurried.wait(PATIENCE)
        ahead.gate.set()
        assert kinds(view.result(PATIENCE))[-1] == "compressed"
    assert sessions["background"].wait(PATIENCE) and (order[0], set(order)) == (
        "awaited",
        {"awaited", "background"},
    )


def test_another_process_does_not_wait_for_a_job_in_our_queue(queued, sqlite, monkeypatch):
    ahead, ours, theirs, agent = Recorder(gated=True), Recorder(), Recorder(), grown("openai", SOFT)
    queued(summarizer=ahead).prepare(agent.request())
    assert ahead.entered.wait(PATIENCE) and queued.arrived()
    with queued(summarizer=ours, store=sqlite, id="one") as here:
        here.prepare(agent.request())
        assert queued.arrived()
        monkeypatch.undo()
        with Session(window=6_000, summarizer=theirs, store=sqlite, id="one") as there:
            there.prepare(agent.request())
            assert there.wait(PATIENCE) and theirs.requests
        ahead.gate.set()
        assert here.wait(PATIENCE)
        assert (kinds(here.prepare(agent.request())), ours.requests) == (["compressed"], [])


@dataclass(eq=False)
class Job:
    tenant: bytes
    is_awaited: bool = True
    is_cancelled: bool = False


def test_a_tenant_whose_summaries_hang_does_not_keep_another_out(monkeypatch):
    queue, order, waiting = JobQueue(2), [], threading.Semaphore(0)
    wait = threading.Condition.wait_for
    monkeypatch.setattr(threading.Condition, "wait_for", lambda *given: (waiting.release(), wait(*given)))

    def run(tenant):
        with queue.place(Job(tenant)):
            order.append(tenant)

    with ThreadPoolExecutor(3) as threads, queue.place(Job(b"hangs")):
        with queue.place(Job(b"hangs")):
            assert waiting.acquire(timeout=PATIENCE) and waiting.acquire(timeout=PATIENCE)
            jobs = []
            for tenant in (b"hangs", b"hangs", b"healthy"):
                jobs.append(threads.submit(run, tenant))
                assert waiting.acquire(timeout=PATIENCE)
        assert [job.result(PATIENCE) for job in jobs] == [None] * 3
    assert order == [b"healthy", b"hangs", b"hangs"]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_process_has_all_the_places():
    def in_child():
        with queue.place(Job(b"")) as had_to_wait:
            assert not had_to_wait

    queue = JobQueue(1)
    with queue.place(Job(b"")):
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(PATIENCE)
    assert child.exitcode == 0
