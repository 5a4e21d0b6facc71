"""Folding when it pays, and the prices and cache lifetimes behind that."""

import pytest
from support.billed import Billed, caching_agent
from support.fronts import summaries
from support.provider import Provider
from support.scenes import Scene
from support.users import prose
from support.views import grown, kinds, memory_of, text_of

from backfold import Policy, Session
from backfold.providers import usage_of
from backfold.providers.price_list import prices_of
from backfold.providers.prices import Lifetime, lifetime_of
from backfold.providers.replies import Usage
from backfold.transcript.counting import estimate

MILLION = 1_000_000


def run_of(provider, format, turns, **policy):
    run = Billed(provider, format, window=MILLION, **policy)
    views = [run.turn(output_chars=12_000) for _ in range(turns)]
    return run, views


@pytest.mark.parametrize("format", ["anthropic", "responses"])
@pytest.mark.one_format
def test_a_long_session_costs_less_by_the_providers_bill(provider, format):
    run, _ = run_of(provider, format, 60, economy=True)
    with Provider() as other:
        assert run_of(other, format, 60)[0].events == []
    assert {event.reason for event in run.events} == {"economy"}
    assert provider.bill() < 0.8 * other.bill()
    calls = [call.usage for call in summaries(provider)]
    assert sum(usage.read for usage in calls) > 0.9 * sum(usage.prompt for usage in calls)


def test_a_short_session_is_left_alone(provider):
    assert run_of(provider, "anthropic", 10, economy=True)[0].events == []


def test_it_folds_sooner_where_the_cache_is_seen_to_miss(provider):
    def first_fold(provider):
        return Billed(provider, "anthropic", window=MILLION, economy=True).until("started").tokens_before

    with Provider() as missing:
        missing.cache.enabled = False
        assert first_fold(missing) < 0.8 * first_fold(provider)


@pytest.mark.parametrize("floor", [4_000, 30_000])
def test_the_floor_of_recent_rounds_is_kept(provider, floor):
    run = Billed(provider, "openai", window=MILLION, economy=True, keep_recent=floor)
    run.until("compressed")
    view = run.session.prepare(run.agent.request())
    recent = view.tokens - estimate(memory_of(view))
    assert floor < recent < floor + 5_000
    assert run.agent.output_markers[0] not in text_of(view.request["messages"][2:])


def test_a_lean_memory_text_still_keeps_all_the_users_short_messages():
    scene, rules = Scene(), [f"Rule {number}: {prose(30, number)}" for number in range(150)]
    for rule in rules:
        scene.talk("Noted.", rule)
    memory = memory_of(
        Session(window=MILLION, policy=Policy(economy=True)).compress(scene.work(60).request())
    )
    assert [rule for rule in rules if rule not in memory] == []


def test_the_thresholds_stay_as_the_ceiling():
    session = Session(window=20_000, policy=Policy(economy=True, keep_recent=50_000))
    view = session.prepare(grown("openai", 17_000).request())
    assert (view.events[-1].reason, view.tokens < 8_000) == ("hard", True)


@pytest.mark.parametrize(
    ("format", "model", "fields", "pause", "cleared"),
    [
        ("anthropic", None, {}, 400, True),
        ("anthropic", None, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, 400, False),
        ("anthropic", None, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, 3_700, True),
        ("responses", "gpt-5.6-sol", {}, 400, False),
        ("responses", "gpt-5.6-sol", {}, 1_900, True),
        ("responses", "gpt-5.6-sol", {"prompt_cache_options": {"ttl": "12h"}}, 3_700, False),
        ("openai", "gpt-5.2", {}, 3_700, False),
        ("openai", "gpt-5.2", {"prompt_cache_retention": "in_memory"}, 3_700, True),
    ],
)
def test_idle_clearing_waits_until_the_cache_is_cold(provider, format, model, fields, pause, cleared):
    run = Billed(provider, format, agent=caching_agent(format, model, cache=False).run(8), idle_full=0.01)
    run.agent.parameters |= fields
    run.turn()
    run.pause(pause)
    assert kinds(run.session.prepare(run.agent.request())) == ["cleared"] * cleared


def test_prices_know_long_prompts_and_long_lifetimes():
    gpt, claude = prices_of("gpt-5.5"), prices_of("claude-opus-4-5")
    assert gpt.at(272_001).cache_read == 2 * gpt.at(272_000).cache_read
    assert gpt.turn(300_000) == pytest.approx(300_000 * 2 * gpt.at(0).input / 1e6)
    hour = lifetime_of({}, "claude-opus-4-5", {"type": "ephemeral", "ttl": "1h"})
    assert claude.turn(10_000, lifetime=hour) == pytest.approx(claude.turn(10_000) * 2 / 1.25)
    assert claude.turn(10_000, repeated=10_000, pause=400, lifetime=hour) < claude.turn(10_000) / 10
    assert lifetime_of({}, "gpt-4o", None) == lifetime_of({}, "gpt-oss-120b", None) == Lifetime()


@pytest.mark.parametrize(
    ("response", "cached"),
    [
        ({"usage": {"input_tokens": 2, "cache_read_input_tokens": 8}}, 8),
        (
            {
                "type": "message_start",
                "message": {"usage": {"input_tokens": 10, "cache_read_input_tokens": 0}},
            },
            0,
        ),
        ({"response": {"usage": {"input_tokens": 10, "input_tokens_details": {"cached_tokens": 8}}}}, 8),
        ({"usage": {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 8}}}, 8),
        ({"prompt_tokens": 10, "prompt_cache_hit_tokens": 8}, 8),
        ({"usageMetadata": {"promptTokenCount": 10, "cachedContentTokenCount": 8}}, 8),
        ({"usage": {"prompt_tokens": 10}}, None),
    ],
)
def test_cache_reads_are_found_in_each_usage(response, cached):
    assert usage_of(response) == Usage(10, cached)
