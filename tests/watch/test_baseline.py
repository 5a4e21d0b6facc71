"""Savings are against what the user would have had without backfold, and every display says the same."""

import json

import pytest
from support.billed import answer, caching_agent
from support.commands import run
from support.fronts import post, settle
from support.validator import messages_of
from support.views import grown
from support.watching import api, id_of, page_of, watched

from backfold import Session
from backfold.cli.run import _summary
from backfold.cli.run_screen import StatusLine
from backfold.providers.price_list import prices_of
from backfold.store.store import Totals
from backfold.watch.baseline import CLIENT_SUMMARY, Alone, verdict

LIMIT = 30_000


def work(client, agent, rounds):
    for _ in range(rounds):
        response = post(client, agent.step(output_chars=4_000))
        settle(client.relay)
    return id_of(response)


def work_alone(client, provider, agent, rounds):
    """A client that has all but its opening summarized whenever a request would reach its limit."""
    # The scripted provider counts these words as about 3,000 tokens.
    summary, opening, compactions = (
        {"role": "user", "content": "word " * 2_400},
        agent.messages[:2],
        0,
    )
    for _ in range(rounds):
        before, sizes = list(agent.messages), [call.tokens for call in provider.calls[-2:]]
        agent.step(output_chars=4_000)
        if len(sizes) == 2 and sizes[1] + max(sizes[1] - sizes[0], 0) >= LIMIT:
            post(client, agent, request=agent.request() | {"messages": before})
            agent.messages, compactions = [*opening, summary, *agent.messages[len(before) :]], compactions + 1
        post(client, agent)
    return compactions


def test_a_client_that_compacts_is_compared_with_what_it_really_uses_alone(provider, sqlite):
    provider.reply = answer
    with watched(provider.url, sqlite, window=10**6, compacts_at=LIMIT) as client:
        client.headers["user-agent"] = "claude-cli/2.1.0"
        id = work(client, agent := caching_agent("openai"), 90)
        shown, pages = api(client, id=id), [page_of(client), page_of(client, id=id)]
        lines = [StatusLine(client.relay, "", "en").text(), _summary(client.relay, "en")]
    row, used = shown["conversation"], sum(call.tokens for call in provider.calls)
    provider.calls.clear()
    provider.cache.clear()
    with watched(provider.url, window=10**6) as client:
        compactions = work_alone(client, provider, caching_agent("openai"), 90)
    alone, rates = sum(call.tokens for call in provider.calls), prices_of(agent.model).at(0)
    # The scripted model's summaries are short, so the client's are added to its bill.
    bill = (provider.bill() * rates.input + compactions * CLIENT_SUMMARY * rates.output) / 1e6
    assert row["tokens_sent"] + row["summary_tokens"] == pytest.approx(used, rel=0.02)
    assert row["tokens_saved"] == pytest.approx(alone - used, abs=0.02 * alone)
    assert shown["dollars"]["compactions"] == compactions > 1
    assert shown["dollars"]["without"] == pytest.approx(bill, rel=0.05)
    assert (row["baseline"], row["against"]) == ("client_alone", "Claude Code alone")
    assert all(row["saving"] in text for text in (*lines, *pages))
    (listed,) = json.loads(run("sessions", "list", "--json", "--store", sqlite).stdout)
    assert listed.items() >= row.items()


def test_nothing_is_claimed_for_requests_that_the_model_would_have_refused(provider):
    provider.reply, agent = answer, caching_agent("openai", model="in-house")
    with watched(provider.url, window=20_000) as client:
        early = api(client, id=work(client, agent, 25))
        late = api(client, id=work(client, agent, 30))
    assert late["conversation"]["requests_unfit"] == early["conversation"]["requests_unfit"] + 30 > 30
    assert late["conversation"]["summary_tokens"] > early["conversation"]["summary_tokens"]
    assert late["conversation"]["tokens_saved"] == early["conversation"]["tokens_saved"]
    assert late["dollars"]["saved"] == pytest.approx(early["dollars"]["saved"], abs=1e-5)
    assert "fitted only with backfold" in late["conversation"]["saving"]


def test_a_summary_that_has_not_paid_for_itself_is_a_loss(provider):
    provider.reply = answer
    with watched(provider.url) as client:
        id = id_of(post(client, grown("openai", 3_700)))
        settle(client.relay)
        row, page = api(client, id=id)["conversation"], page_of(client, id=id)
    assert row["tokens_saved"] == -row["summary_tokens"] < 0
    assert all(words in page for words in ("Extra tokens", "Extra cost", "more than the whole history"))


def test_a_caller_that_stores_its_views_saves_as_much_as_one_that_does_not(provider, sqlite):
    for id in ("whole", "views"):
        agent = grown("openai", 1_000)
        with Session(window=6_000, store=sqlite, id=id) as session:
            for _ in range(30):
                view = session.prepare(agent.step(output_chars=2_000).request())
                assert session.wait(20)
                if id == "views":
                    agent.messages = list(messages_of(view.request))
    with watched(provider.url, sqlite) as client:
        views, whole = (row["tokens_saved"] for row in api(client)["conversations"]["rows"])
    assert views == pytest.approx(whole, rel=0.1) and whole > 50_000


def test_a_resumed_or_rewound_history_is_within_the_limit_and_pays_for_no_compaction():
    resumed = Alone().then(1_000_000, 5_000, LIMIT)
    for alone in (resumed, resumed.then(400_000, 5_000, LIMIT)):
        assert (5_000 + CLIENT_SUMMARY <= alone.prompt < LIMIT, alone.compacted) == (True, 0)
    assert resumed.then(9_000, 5_000, LIMIT).prompt == 9_000


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (900, "about 100 tokens fewer than X alone"),
        (960, "about as many tokens as X alone"),
        (1_010, "about 10 tokens more than X alone"),
    ],
)
def test_a_saving_within_the_error_of_the_estimate_is_not_claimed(sent, words):
    assert verdict(Totals(sent=sent, baseline=1_000), "X", "en") == words
