"""The page's money: against the scripted provider's bill, and against `replay`."""

import pytest
from msgspec.structs import replace
from support.billed import answer, caching_agent
from support.fronts import post, settle, summaries, turns
from support.server import Raw
from support.watching import api, event, id_of, page_of, stored_turn, watched

from backfold.core.folding import Spent
from backfold.providers.price_list import prices_of
from backfold.providers.prices import Prices
from backfold.replay.recording import Recording
from backfold.replay.simulation import ReplaySetup, simulate_all
from backfold.watch.journal import Summarized
from backfold.watch.savings import savings_of


def work(client, agent, rounds=40, stream=False):
    for _ in range(rounds):
        asked = {"stream_options": {"include_usage": True}} if stream and agent.format == "openai" else {}
        response = post(
            client, agent.step(output_chars=4_000), request=agent.request() | asked, stream=stream
        )
        settle(client.relay)
    return id_of(response)


def bill(provider, agent, calls=None):
    return provider.bill(calls) * prices_of(agent.model).at(0).input / 1e6


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.broad
def test_what_was_paid_is_the_providers_bill(provider, format, stream):
    provider.reply, agent = answer, caching_agent(format)
    with watched(provider.url, window=20_000) as client:
        money = api(client, id=work(client, agent, stream=stream))["dollars"]
    assert (money["estimated"], money["reported"], len(summaries(provider)) > 1) == (False, 40, True)
    # The script prices output at five times the input, which not every list does.
    output = 5 * prices_of(agent.model).at(0).input / 1e6 * sum(call.usage.output for call in turns(provider))
    assert money["prompts"] == pytest.approx(bill(provider, agent, turns(provider)) - output, rel=0.002)
    assert money["summaries"] == pytest.approx(bill(provider, agent, summaries(provider)), rel=0.03)
    assert money["answers"] > 0


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.broad
def test_the_cost_without_backfold_is_near_the_bill_without_it(provider, format, cache):
    provider.reply, provider.cache.enabled = answer, cache
    with watched(provider.url, window=20_000) as client:
        money = api(client, id=work(client, caching_agent(format)))["dollars"]
    provider.calls.clear()
    provider.cache.clear()
    with watched(provider.url, window=10**6) as client:
        plain = api(client, id=work(client, agent := caching_agent(format)))["dollars"]
    assert (plain["saved"], plain["prompts"]) == (0, pytest.approx(bill(provider, agent), rel=0.01))
    assert money["without"] == pytest.approx(plain["prompts"], rel=0.05)


def test_requests_that_fail_save_nothing(provider):
    provider.reply, agent = answer, caching_agent("openai")
    with watched(provider.url, window=20_000) as client:
        before = api(client, id=(id := work(client, agent)))
        provider.reply = Raw(500, {"error": {"message": "Down."}})
        assert [post(client, agent).status_code for _ in range(5)] == [500] * 5
        after = api(client, id=id)
    assert (after["dollars"], after["failed_requests"]) == (before["dollars"], 5)
    assert after["conversation"]["tokens_saved"] == before["conversation"]["tokens_saved"] > 0


def test_with_no_usage_it_says_estimate_and_agrees_with_replay(provider):
    bare = Raw(200, {"choices": [{"message": {"role": "assistant", "content": "Fine."}}]})
    provider.reply, agent = bare, caching_agent("openai")
    with watched(provider.url, window=20_000, summarizer="digest") as client:
        post(client, agent)
        money, page = api(client, id=(id := work(client, agent)))["dollars"], page_of(client, id=id)
    recording = Recording(agent.request(), 20_000)
    runs = simulate_all(recording, ("backfold", "no compression"), ReplaySetup(summary_seconds=1))
    ours, none = runs["backfold"].score, runs["no compression"].score
    answers = (
        sum(moment.reply_tokens for moment in recording.moments) * prices_of(agent.model).at(0).output / 1e6
    )
    assert (money["estimated"], money["reported"], "by estimate" in page) == (True, 0, True)
    assert money["without"] == pytest.approx(none.cost - answers, rel=0.01)
    # Replay bills the digest as if the model had written it.
    assert money["prompts"] < ours.cost - answers < 1.5 * money["prompts"]


# The rest is about turns with no usage, as a store of version 1 holds.
def savings(stored_turns):
    return savings_of(stored_turns, {}, ())


def folding(summarizer, more_turns):
    return [
        stored_turn(0, 60_000, None, event("started", 60_000, summarizer=summarizer, frozen_tokens=5_000)),
        stored_turn(1, 30_000, 60_000, event("compressed", 60_000, 30_000, frozen_tokens=5_000), fold=b"1"),
        *(stored_turn(2 + n, 30_000, 60_000, fold=b"1") for n in range(more_turns)),
    ]


def test_a_fold_costs_its_summary_and_a_cold_cache_before_it_pays():
    def after(more_turns):
        summary = Summarized(0, "openai:in-house", Spent(0, 55_000, 2_500), compared=True)
        return savings_of(folding("digest", more_turns), {}, [summary])

    price, money = Prices(), after(0)
    assert money.without == pytest.approx(price.turn(120_000, repeated=60_000))
    assert money.prompts == pytest.approx(price.turn(90_000, repeated=5_000))
    assert money.summaries == pytest.approx(price.summary(55_000, 2_500))
    assert (money.saved < 0, money.listed_prices) == (True, False)
    assert after(50).saved > 0


def test_turns_of_an_earlier_release_are_billed_and_not_compared():
    money = savings([replace(turn, baseline=None) for turn in folding("openai:in-house", 50)])
    assert (money.saved, money.summaries > 0) == (pytest.approx(0), True)


def test_a_summary_is_billed_at_its_own_models_price():
    cheap = prices_of("claude-haiku-4-5").summary(55_000, 2_500)
    assert savings(folding("anthropic:claude-haiku-4-5", 0)).summaries == pytest.approx(cheap)
    assert savings(folding("digest", 0)).summaries == 0


def test_no_saving_is_claimed_for_an_unchanged_request_or_beyond_the_window():
    assert savings([stored_turn(n * 200 + n // 2 * 900, 500 + 900 * n) for n in range(9)]).saved == 0
    assert savings([stored_turn(0, 30_000, 10**7)]).saved == 0
