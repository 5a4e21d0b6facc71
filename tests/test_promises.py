"""The nine promises, over generated conversations in every format and under every summarizer fault."""

import importlib
import inspect
import os
import pkgutil
from collections.abc import MutableMapping, MutableSequence, MutableSet
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from support.conversations import Agent
from support.promises import check_all
from support.runs import TAG_SHAPES, Case, Step, cases, record, tour
from support.summarizers import FAULTS, REASONS
from support.validator import ALL_FORMATS
from support.views import open_calls

import backfold
from backfold import ContextOverflowError, Session
from backfold.core import folding

# Fewer than the default would not be sure to reach every step of the ladder.
EXAMPLES = max(int(os.environ.get("BACKFOLD_SEEDS", 0)), 16)
seeded = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],  # it times the machine
)


@pytest.fixture(params=ALL_FORMATS)
def format(request):
    return request.param


def events_of(run):
    return {(event.kind, event.reason) for turn in run.turns for event in turn.heard}


def reached_in(run):
    return events_of(run) | {("raised", type(turn.error).__name__) for turn in run.turns if turn.error}


@cache
def explore(format):
    """Check this format's conversations, and give the kinds and reasons of their events and errors."""
    reached = set()

    @seed(format)  # or every format would get the same steps
    @seeded
    @given(cases(formats=[format]))
    def check(case):
        run = record(case)
        check_all(run)
        reached.update(reached_in(run))

    check()
    return reached


@pytest.mark.broad
@pytest.mark.xdist_group("explore")
def test_the_promises_hold(format):
    assert explore(format)


@pytest.mark.broad(only_in_full=True)
@pytest.mark.xdist_group("explore")  # on the worker that has explored them already
def test_the_runs_reach_every_step_of_the_ladder():
    stopped = record(
        tour("openai", policy={"stop_on_failure": True, "clear_tools": []})
    )  # few cases draw this
    check_all(stopped)
    events = reached_in(stopped).union(*map(explore, ALL_FORMATS))
    reasons = {(kind, (reason or "").partition(":")[0]) for kind, reason in events}
    assert reasons >= {
        *(("started", "soft"), ("compressed", "soft"), ("compressed", "hard"), ("compressed", "manual")),
        *(("degraded", "circuit_breaker"), ("failed", "circuit_breaker")),
        *(("raised", "CompressionError"), ("raised", "ContextOverflowError")),
        *(("cleared", "idle"), ("skipped", "late"), ("shortened", "oversized_output")),
    }
    assert {kind for kind, reason in events if reason in REASONS.values()} == {"failed", "degraded"}


@seeded
@given(
    cases(
        formats=["anthropic"],
        models=["claude-opus-5-5"],
        actions=["rewind", "rewind", "rewind", "fork", "fault", "pause", "fold"],
        thinking="adaptive",
    )
)
def test_rewinds_and_forks_with_bound_thinking(case):
    """Thinking that is signed over its prefix is the hardest to keep valid."""
    check_all(record(case))


@pytest.mark.parametrize(
    ("format", "models"), [("anthropic", ["claude-opus-4-8", "claude-opus-5-5"]), ("responses", None)]
)
@pytest.mark.broad
def test_calls_that_stay_open(format, models):
    @seeded
    @given(cases(formats=[format], models=models, open_calls=True))
    def check(case):
        run = record(case)
        check_all(run)
        carried.extend(turn for turn in run.sent() if turn.memory and open_calls(turn.view.request))

    carried = []
    check()
    assert carried


def test_a_carried_picture_gives_way_to_the_calls_that_the_newest_round_answers():
    steps = [Step("neighbour", None, 8), Step("forge", "<{}>", 6), Step("burst", 0.5, 2)]
    steps += [Step("forge", "<{}>", 6), Step("forge", "</{}>", 6)]
    options = "tools parallel chatty blocks images unknown wide cache custom_tools open_calls"
    case = Case(
        "anthropic",
        steps,
        window=4_000,
        model="claude-opus-5-5",
        options=dict.fromkeys(options.split(), True) | {"limit": 256},
        policy={"never_wait": True, "hard": 0.9, "target": 0.1, "keep_tool_outputs": 0},
        seed=92,
    )
    check_all(run := record(case))
    assert not any(turn.error for turn in run.turns)


def test_a_return_to_a_branch_that_went_on_without_the_session():
    steps = [Step("work", None, 6), Step("fold"), Step("fork", 2, 1), Step("rewind", 1)]
    run = record(Case("anthropic", steps, model="claude-opus-5-5", options={"thinking": "adaptive"}))
    check_all(run)
    last = run.turns[-1]
    assert last.memory
    assert not any(event.success for event in last.heard)  # a new fold would remove the thinking anyway


@pytest.mark.parametrize(("number", "fault"), list(enumerate(FAULTS)))
@pytest.mark.broad
def test_each_summarizer_fault(number, fault):
    run = record(tour(ALL_FORMATS[number % len(ALL_FORMATS)], fault))
    check_all(run)
    assert events_of(run) >= {("degraded", REASONS[fault]), ("degraded", "circuit_breaker:3")}


@pytest.mark.parametrize("shape", TAG_SHAPES)
@pytest.mark.parametrize("digest", [False, True])
@pytest.mark.one_format
def test_forged_tags_reach_the_memory_text_escaped(format, shape, digest):
    steps = [Step("forge", shape), Step("inject", shape, 8), Step("fold")]
    run = record(Case(format, steps, window=30_000, policy={"target": 0.01}, digest=digest))
    check_all(run)
    assert "&lt;" in run.turns[-1].memory


@pytest.mark.broad
def test_sessions_that_run_at_once_give_the_views_that_each_gives_alone(format):
    def views(number):
        steps = [Step("fault", "error" if number == 0 else None, 30)]
        run = record(Case(format, steps, window=4_000, seed=number))
        return [(turn.view, turn.heard) for turn in run.turns]

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(views, range(3)))
    assert together == list(map(views, range(3)))


def holds_state(value):
    """A container that can change, a cache, or an object of ours with such an attribute."""
    if isinstance(value, MutableMapping | MutableSequence | MutableSet) or hasattr(value, "cache_clear"):
        return True
    owner = value.__self__ if inspect.ismethod(value) else value
    is_ours = type(owner).__module__.startswith("backfold") and not isinstance(owner, type)
    return is_ours and any(map(holds_state, getattr(owner, "__dict__", {}).values()))


def test_no_module_holds_the_state_of_a_conversation():
    found = {}
    for module in pkgutil.walk_packages(backfold.__path__, "backfold."):
        if not module.name.startswith(("backfold.__main__", "backfold.integrations.")):
            values = vars(importlib.import_module(module.name)).items()
            found |= {id(value): name for name, value in values if name[:2] != "__" and holds_state(value)}
    read_once = {
        "catalogue",
        "prices_of",
        "_secret_names",
        "urlsplit",
        "_joined_markers",
    }  # caches of what never changes
    assert set(found.values()) == {*read_once, "main", "before_forks", "after_forks"}  # commands, and hooks


@pytest.mark.parametrize("reason", ["frozen_zone", "newest_round"])
def test_what_cannot_be_compressed_is_said_at_once(format, reason, caplog):
    agent, heard = Agent(format, plain=True), []
    if reason == "frozen_zone":
        window = 1 + Session(window=10**9).prepare(agent.request()).tokens // 2
    else:
        window = 3_000
        agent.step(calls=[("run", {"command": agent.prose.output("", 20_000)})])
    with pytest.raises(ContextOverflowError) as raised:
        Session(window=window, format=format, on_event=heard.append).prepare(agent.request())
    event = raised.value.event
    assert heard == [event]
    assert (event.kind, event.reason) == ("failed", reason)
    assert f"{event.budget:,}" in str(raised.value)
    assert [entry.event for entry in caplog.records if entry.levelname == "WARNING"] == [event]


def test_a_second_fold_that_saves_nothing_is_not_the_summarizers_failure(monkeypatch):
    def hopeful(*arguments, choose_cut=folding.choose_cut):
        cut, expected = choose_cut(*arguments)
        return cut, expected - 3_000  # it is an estimate, and may promise a saving that does not come

    monkeypatch.setattr(folding, "choose_cut", hopeful)
    monkeypatch.setattr(folding.index, "chosen", lambda *_: ())  # or a shorter index would be the saving
    monkeypatch.setattr(folding.record, "written", lambda *_, **__: ())
    steps = [Step("work"), Step("burst", 0.5, 10), Step("burst", 5)]
    run = record(Case("anthropic", steps, 16_000, policy={"stop_on_failure": True}, own_counter=True))
    check_all(run)
    assert [event.kind for event in run.turns[-1].view.events][-4:] == [
        "compressed",
        "started",
        "skipped",
        "shortened",
    ]
