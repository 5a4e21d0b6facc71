"""Where a detail went, and what the view holds."""

import pytest
from support.fronts import is_summary, post, settle, turns
from support.server import Raw
from support.validator import messages_of
from support.views import grown, text_of
from support.watching import MARKUP, api, id_of, page_of, summarize, talk, watched

from backfold import Session


def hits(client, id, query):
    """Without those in the memory text."""
    return [hit for hit in api(client, id=id, q=query)["hits"]["rows"] if hit["where"] != "memory"]


def opened(client, id, hit, query):
    return api(client, id=id, message=hit["message"], part=hit["part"], at=hit["at"], q=query)["original"]


@pytest.mark.parametrize("working", [True, False])
@pytest.mark.broad
def test_a_hit_is_in_view_exactly_if_the_model_was_sent_it(provider, format, working):
    provider.reply = lambda call: summarize(call) if working or not is_summary(call) else Raw(400, {})
    with watched(provider.url) as client:
        id, agent = talk(client, format, rounds=16)
        sent, folds, seen = text_of(turns(provider)[-1].body), api(client, id=id)["folds"]["rows"], set()
        for marker in agent.output_markers:
            every, (hit,) = api(client, id=id, q=marker.lower())["hits"]["rows"], hits(client, id, marker)
            assert any(one["in_view"] for one in every) == (marker in sent)
            assert marker in text_of(agent.messages[hit["number"] - 1])
            assert opened(client, id, hit, marker)["match"] == marker
            takers = [fold["number"] for fold in folds if fold["first"] < hit["number"] <= fold["cut"]]
            assert takers == ([hit["fold"]["number"]] if hit["fold"] else [])
            assert hit["where"] != "cleared" or "cleared" in hit["edited"]["message"]
            seen.add(hit["where"])
        edited = api(client, id=id, edited=1)["hits"]["total"]
    assert seen >= {"active", "folded" if working else "cleared"}
    assert edited == sent.count("to save context")


def test_separate_words_are_not_passed_off_as_the_phrase(provider):
    agent = grown("openai", 500).step(say='Do not delete the staging tables, and set "port": 4711.')
    with watched(provider.url) as client:
        id = id_of(post(client, agent))

        def found(query):
            shown = api(client, id=id, q=query)
            return shown["hits"]["total"], shown["words_only"]

        for phrase in ("delete the staging", '"delete the staging"', "“staging tables”", '"port": 4711'):
            assert found(phrase) == (1, False)
        assert found("delete staging") == found('"staging tables" delete') == (1, True)
        assert found('"delete staging"') == found('"tables staging" delete') == (0, False)
        (hit,), page = hits(client, id, "delete staging"), page_of(client, id=id, q="delete staging")
        assert opened(client, id, hit, "delete staging")["words_only"]
        assert (
            opened(client, id, hits(client, id, '"the staging"')[0], '"the staging"')["match"]
            == "the staging"
        )
    assert ("fate fine" in page, "separate words only" in page) == (False, True)


def test_a_shortened_output_is_read_past_its_first_page(provider):
    agent = grown("openai", 500).step(output_chars=10)
    text = agent.messages[-1]["content"] = f"HEAD_1 {'word ' * 9_000}MIDDLE_2 {MARKUP}{'word ' * 9_000}TAIL_3"
    with watched(provider.url, summarizer="digest") as client:
        id = id_of(post(client, agent))
        found = {query: hits(client, id, query)[0] for query in ("HEAD_1", "MIDDLE_2", "TAIL_3")}
        middle, place = (
            opened(client, id, found["MIDDLE_2"], "MIDDLE_2"),
            {"id": id, "message": found["HEAD_1"]["message"]},
        )
        pages = [
            api(client, page=page, **place)["original"]["text"] for page in range(1, middle["pages"] + 1)
        ]
        assert hits(client, id, f"ref:{middle['ref']}")[0]["message"] == place["message"]
        assert "<img" not in page_of(client, page=3, **place) + page_of(client, id=id, q=MARKUP)
    assert [hit["in_view"] for hit in found.values()] == [True, False, True]
    assert (middle["page"], middle["match"], "".join(pages)) == (3, "MIDDLE_2", text)
    assert middle["shown"] == turns(provider)[-1].body["messages"][-1]["content"]


def test_another_replica_searches_what_is_stored_and_says_what_it_cannot(provider, store):
    provider.reply = summarize
    with watched(provider.url, store) as one, watched(provider.url, store) as other:
        id, agent = talk(one)
        here, there = (api(client, id=id, q=agent.output_markers[-1]) for client in (one, other))
        assert hits(other, id, agent.output_markers[0])[0]["fold"]["number"] == 1
        cut = api(one, id=id)["folds"]["rows"][0]["cut"]
    assert (here["hits"]["total"], here["missing"]) == (1, 0)
    assert (there["hits"]["total"], there["missing"]) == (0, len(agent.messages) - cut)


def test_a_search_finds_what_was_stored_since_the_last_one(provider, sqlite):
    provider.reply = summarize
    with watched(provider.url, sqlite) as one, watched(provider.url, sqlite) as other:
        id, agent = talk(one)
        marker = agent.output_markers[-1]
        assert hits(other, id, marker) == []
        for _ in range(12):
            post(one, agent.step(output_chars=2_000))
            settle(one.relay)
        assert [hit["where"] for hit in hits(other, id, marker)] == ["folded"]


def test_a_search_ignores_case_in_any_script(provider):
    with watched(provider.url) as client:
        id = id_of(post(client, grown("openai", 500).step(say="İZMİR, ISPARTA, ΟΔΟΣΤΡΩΜΑ")))
        assert [len(hits(client, id, query)) for query in ("izmir", "ısparta", "οδος")] == [1, 1, 1]


def test_a_caller_that_stores_its_views_is_searched_too(provider, sqlite):
    agent = grown("openai", 3_000)
    with Session(window=6_000, store=sqlite, id="stored") as session:
        for _ in range(3):
            agent.messages = list(
                messages_of(session.compress(agent.run(8, output_chars=900).request()).request)
            )
        session.prepare(agent.step().request())
    with watched(provider.url, sqlite) as client:
        found = [hit for marker in agent.output_markers for hit in hits(client, "stored", marker)]
        assert "record" in [part["part"] for part in api(client, id="stored")["view"]]
    assert sorted({hit["fold"]["number"] for hit in found}) == [1, 2, 3]


def test_what_the_client_took_out_is_told_apart(provider, sqlite):
    agent = grown("openai", 5_000)
    with Session(window=6_000, store=sqlite, id="edited") as session:
        session.prepare(agent.request())
        next(one for one in agent.messages if one["role"] == "tool")["content"] = "Gone."
        session.prepare(agent.request())
    with watched(provider.url, sqlite) as client:
        first, second = (hits(client, "edited", marker) for marker in agent.output_markers[:2])
    assert [hit["where"] for hit in first + second] == ["dropped", "folded"]


def test_a_search_is_redacted_and_needs_the_right_to_text(provider):
    provider.reply = summarize
    with watched(provider.url, redact=lambda text: text.replace("window.ran", "X")) as client:
        id, agent = talk(client)
        post(client, agent.step(say=MARKUP))
        settle(client.relay)
        assert api(client, id=id, q="window.ran")["hits"]["total"] == 0
        assert {hit["where"] for hit in hits(client, id, "<script>X")} == {"folded", "active"}
        del client.headers["x-backfold-token"]
        for query in ({"q": "X"}, {"edited": 1}, {"message": "memory"}):
            assert api(client, 403, id=id, **query)["error"] == "text_withheld"
        shown = api(client, id=id)
    assert (
        {part["text"] for part in shown["view"]}
        == {fold["topic"] for fold in shown["folds"]["rows"]}
        == {None}
    )


def test_the_views_parts_add_up_and_folds_have_a_topic(provider):
    provider.reply = lambda call: (
        "<summary>Goal: tidy.\n**Done:** moved the cache.</summary>" if is_summary(call) else "ok"
    )
    with watched(provider.url) as client:
        shown = api(client, id=talk(client)[0])
    parts, sent = {part["part"]: part for part in shown["view"]}, text_of(turns(provider)[-1].body)
    assert parts.keys() >= {"frozen", "summaries", "names", "words", "active"}
    assert sum(part["tokens"] for part in parts.values()) == shown["conversation"]["tokens"]
    assert parts["names"]["text"] in sent and parts["words"]["text"] in sent
    assert shown["folds"]["rows"][0]["topic"].startswith("moved the cache. · </pre>")
