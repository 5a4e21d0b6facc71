"""The driver: waiting, timeouts, interrupts, cancelling, sync and async."""

import asyncio
import inspect
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading

import pytest
from support.summarizers import PATIENCE, ClockedSession, Recorder
from support.views import grow, grown, kinds, memory_of

import backfold
from backfold import BackfoldError, CompressionError, Event, InvalidRequestError, Policy, Session
from backfold.session.jobs import JobThread
from backfold.transcript.counting import estimate

WINDOW = 20_000


@pytest.fixture
def full():
    return grown("openai", 16_100).request()


@pytest.mark.parametrize("fault", [None, "empty"])
def test_closing_tells_once_what_an_unused_summary_cost(fault):
    events = []
    with Session(window=WINDOW, summarizer=Recorder(fault), on_event=events.append) as session:
        view = session.prepare(grown("openai", 12_100).request())
        assert session.wait(PATIENCE)
    session.close()
    _, last = events
    assert (last.kind, last.reason, last.tokens_after) == ("skipped", "closed", view.tokens)
    assert last.input_tokens > 1_000 and "closed" in last.message()


def test_a_stored_summary_is_paid_for_by_the_session_that_uses_it(sqlite):
    events, request = [], grown("openai", 12_100).request()
    for _ in range(2):
        options = {"store": sqlite, "id": "one", "on_event": events.append}
        with Session(window=WINDOW, summarizer=Recorder(), **options) as session:
            session.prepare(request)
            assert session.wait(PATIENCE)
    assert [event.kind for event in events if event.input_tokens] == ["compressed"]


def test_a_call_that_times_out_counts_for_the_breaker(full):
    summarizer, policy = Recorder(gated=True), Policy(timeout=0.02, clear_tools=[])
    session = Session(window=WINDOW, summarizer=summarizer, policy=policy)
    reasons = [session.prepare(full).events[-1].reason for _ in range(4)]
    summarizer.gate.set()
    assert reasons == ["timeout"] * 3 + ["circuit_breaker:3"]
    assert not memory_of(session.prepare(full))


def test_a_wait_that_expires_leaves_the_job_running(full, monkeypatch):
    summarizer = Recorder(gated=True)
    session = Session(window=WINDOW, summarizer=summarizer)
    with monkeypatch.context() as patched:
        patched.setattr(JobThread, "wait", lambda job_thread, seconds: False)
        view = session.prepare(full)
    assert (kinds(view)[-1], view.events[-1].reason) == ("degraded", "timeout")
    summarizer.gate.set()
    assert session.wait(20)
    assert kinds(session.prepare(full)) == ["compressed"]
    assert len(summarizer.requests) == 1


def test_ctrl_c_ends_the_wait_and_spares_the_summary(full):
    summarizer = Recorder(gated=True)
    session = Session(window=WINDOW, summarizer=summarizer, policy=Policy(max_failures=1))
    main = threading.main_thread().ident
    threading.Thread(
        target=lambda: summarizer.entered.wait() and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.prepare(full)
    finally:
        signal.signal(signal.SIGINT, previous)
    summarizer.gate.set()
    assert kinds(session.prepare(full)) == ["compressed"]
    assert len(summarizer.requests) == 1


class AsyncGate:
    def __init__(self):
        self.entered, self.gate, self.stopped = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.loops = []

    async def __call__(self, request):
        self.loops.append(asyncio.get_running_loop())
        self.entered.set()
        try:
            await self.gate.wait()
        finally:
            self.stopped.set()
        return "An async summary."


def test_cancelling_a_task_spares_the_summary(full):
    async def main():
        summarizer = AsyncGate()
        async with Session(window=WINDOW, summarizer=summarizer, policy=Policy(max_failures=1)) as session:
            task = asyncio.create_task(session.aprepare(full))
            await summarizer.entered.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            summarizer.gate.set()
            assert await session.await_(20)
            assert kinds(await session.aprepare(full)) == ["compressed"]
            assert summarizer.loops == [asyncio.get_running_loop()]

    asyncio.run(main())


def test_cancel_stops_an_async_call_and_frees_the_waiter(full):
    async def main():
        summarizer = AsyncGate()
        session = Session(window=WINDOW, summarizer=summarizer)
        task = asyncio.create_task(session.acompress(full))
        await summarizer.entered.wait()
        session.cancel()
        await asyncio.wait_for(summarizer.stopped.wait(), 20)
        assert (await task).events[-1].reason == "cancelled"

    asyncio.run(main())


def test_a_cancelled_summary_never_lands():
    summarizer, agent = Recorder(gated=True), grown("openai", 12_100)
    session = Session(window=WINDOW, summarizer=summarizer)
    session.prepare(agent.request())
    assert summarizer.entered.wait(20)
    assert not session.wait(0)
    session.cancel()
    summarizer.gate.set()
    view = session.prepare(agent.request())
    assert (view.request, kinds(view)) == (agent.request(), ["started"])


def test_an_async_summarizer_works_without_a_loop_and_outlives_one():
    first = threading.Event()

    async def summarizer(request):
        if not first.is_set():
            first.set()
            await asyncio.Event().wait()
        return "An async summary."

    async def start():
        await session.aprepare(agent.request())
        await asyncio.to_thread(first.wait, 20)

    agent, session = grown("openai", 12_100), Session(window=WINDOW, summarizer=summarizer)
    asyncio.run(start())
    assert "An async summary." in memory_of(session.prepare(grow(agent, 16_100).request()))


def test_a_sync_wait_on_the_loop_does_not_deadlock():
    async def summarizer(request):
        return "An async summary."

    async def main():
        session = Session(window=WINDOW, summarizer=summarizer)
        await session.aprepare(grown("openai", 12_100).request())
        return session.wait(20)

    assert asyncio.run(main())


def test_concurrent_callers_share_one_job(full):
    async def main():
        session = Session(window=WINDOW, summarizer=summarizer)
        return await asyncio.gather(*(session.aprepare(full) for _ in range(5)))

    summarizer = Recorder()
    views = asyncio.run(main())
    assert len({memory_of(view) for view in views}) == len(summarizer.requests) == 1


def test_a_callback_hears_of_the_wait_first_and_may_fail(full, caplog):
    summarizer, heard = Recorder(gated=True), []

    def on_event(event):
        heard.append(event)
        summarizer.gate.set()
        raise RuntimeError("a bug in the caller")

    assert Session(window=WINDOW, summarizer=summarizer, on_event=on_event).prepare(full).events == heard
    assert "a bug in the caller" in caplog.text


def test_a_turn_counts_only_what_is_new():
    counted = []
    session = Session(window=10**6, counter=lambda text: counted.append(text) or estimate(text))
    agent = grown("anthropic", 30_000, tools=True, cache=True)
    session.prepare(agent.request())
    counted.clear()
    view = session.prepare(agent.step().request())
    assert sum(map(len, counted)) < 4_000
    assert not view.estimated


def test_the_import_is_light_and_a_hung_summary_does_not_hold_the_exit():
    script = """
import sys, threading, backfold
assert not {"asyncio", "httpx2", "genai_prices", "pydantic", "click", "rich", "jinja2"} & set(sys.modules)
session = backfold.Session(window=3000, summarizer=lambda request: threading.Event().wait())
turns = [{"role": role, "content": "word " * 220} for role in ["user", "assistant"] * 4 + ["user"]]
print(session.prepare(turns).events[0].kind)
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60, text=True) == "started\n"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (None, "found nothing"),
        ({"model": "m"}, "no 'messages' or 'input' or 'contents'"),
        ({"messages": "hi"}, "messages: expected a list, found str"),
        ({"messages": [5]}, r"messages\[0\]: expected an object, found int"),
        ([{"role": "robot"}], r"messages\[0\].role: .* found 'robot'"),
        ([{"role": "user", "content": [{"type": "text"}]}], r"content\[0\].text: expected a string"),
        ({"contents": [{"role": "user", "parts": 3}]}, r"contents\[0\].parts: expected a list"),
    ],
)
def test_a_bad_request_names_the_place_and_leaves_the_session_whole(given, cause, full):
    session = Session(window=WINDOW)
    folded = session.prepare(full).request
    with pytest.raises(InvalidRequestError, match=cause):
        session.prepare(given)
    assert session.prepare(full).request == folded


def test_a_message_that_contains_itself():
    message = {"role": "user", "content": "hi"}
    message["again"] = message
    with pytest.raises(InvalidRequestError, match="contains itself"):
        Session(window=WINDOW).prepare([message])


@pytest.mark.parametrize(
    "settings",
    [
        {"soft": 0.9},
        {"target": 0.7},
        {"hard": 80},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"max_failures": 1.5},
        {"keep_tool_outputs": -1},
        {"profile": "poem"},
        {"protect_tools": "read"},
    ],
)
def test_a_policy_is_checked_when_built(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Policy(**settings)


@pytest.mark.parametrize(
    "settings",
    [{"window": 0}, {"format": "xml"}, {"summarizer": "gpt"}, {"counter": 4}, {"on_event": asyncio.sleep}],
)
def test_a_session_is_checked_when_built(settings):
    with pytest.raises(BackfoldError, match=next(iter(settings))):
        Session(**settings)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("stored", [False, True])
def test_a_forked_process_does_not_wait_for_its_parents_job(sqlite, stored):
    summarizer, agent = Recorder(gated=True), grown("openai", 3_800)
    options = {"store": sqlite if stored else None, "summarizer": lambda request: summarizer(request)}

    def in_child():
        nonlocal summarizer
        summarizer = Recorder()
        assert session.wait(0)
        assert "A pin." in memory_of(session.compress(agent.request(), "the tests"))

    with Session(window=6_000, **options) as session:
        session.pin("A pin.")
        assert kinds(session.prepare(agent.request())) == ["started"] and summarizer.entered.wait(PATIENCE)
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(PATIENCE)
        summarizer.gate.set()
        assert child.exitcode == 0 and session.wait(PATIENCE)


def test_a_clock_that_is_set_back_does_not_keep_the_breaker_open():
    summarizer, agent = Recorder("error"), grown("openai", 3_800)
    session = ClockedSession(window=6_000, summarizer=summarizer, policy=Policy(max_failures=1))
    calls = []
    for now in (90_000, 90_010, 90_020, 3_000, 3_010, 3_020):
        session.now = now
        session.prepare(agent.request())
        assert session.wait(PATIENCE)
        calls.append(len(summarizer.requests))
    assert calls == [1, 1, 1, 2, 2, 2]


def test_a_closed_session_says_so(full):
    with Session(window=WINDOW) as session:
        pass
    with pytest.raises(BackfoldError, match="closed"):
        session.prepare(full)


def test_events_read_well_and_travel():
    event = Event(
        kind="degraded", reason="circuit_breaker:3", cleared_count=7, tokens_before=9, tokens_after=4
    )
    assert "paused after 3 failures" in event.message("en")
    assert "已清除 7 条" in event.message("zh_CN")
    assert "novel" in Event(kind="novel", reason="unheard").message()
    assert pickle.loads(pickle.dumps(CompressionError(event))).event == event


def test_the_public_names():
    public = {
        name for name, value in inspect.getmembers(backfold) if name[0] != "_" and not inspect.ismodule(value)
    }
    assert public == set(backfold.__all__)
