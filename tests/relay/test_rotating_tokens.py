"""Folds outlive a token that rotates, and pass to nobody who lacks the text that they were made from."""

import copy
import json
from base64 import urlsafe_b64encode
from types import SimpleNamespace

import httpx2
import pytest
from support.fronts import proxy, settle, summaries
from support.provider import Provider, Raw
from support.users import SECRET, User, faithful, said
from support.views import text_of

import backfold
from backfold.relay.accounts import claimed_holder

OPENING = [said("system", "Customer: SECRET_A_account"), said("user", "hi")]


@pytest.fixture
def provider():
    with Provider(reply=faithful) as provider:
        yield provider


@pytest.fixture(params=["proxy", "transport"])
def client(request, provider, sqlite):
    if request.param == "proxy":
        with proxy(provider.url, store=sqlite, window=6_000) as client:
            yield client
    else:
        with backfold.http_client(base_url=provider.url, store=sqlite, window=6_000) as client:
            client.relay = client._relay  # noqa: SLF001
            yield client


def entra(number, **claims):
    payload = json.dumps({"tid": "t", "oid": "ann", "uti": number} | claims).encode()
    return f"eyJhbGciOiJSUzI1NiJ9.{urlsafe_b64encode(payload).decode().rstrip('=')}.s{number}"


def holding(client, token, **others):
    def post(path, json, headers):
        return client.post(path, json=json, headers={"authorization": f"Bearer {token}", **others})

    return SimpleNamespace(post=post, relay=client.relay)


def folded(provider, client, token, **options):
    """A user whose latest request was the first to go out with a new fold."""
    user = User("A", OPENING, provider, **options)
    while "previous_review_summary" not in text_of(user.talk(holding(client, token), 1).views[-1]):
        pass
    return user


def copy_of(user):
    return User("B", copy.deepcopy(user.messages), user.provider)


@pytest.mark.parametrize("options", [{}, {"user": "ann"}, {"echoes": False}])
def test_a_fold_outlives_its_token(provider, client, sqlite, options):
    user = folded(provider, client, entra(0), **options)
    paid = len(summaries(provider))
    for number in (1, 2):
        before = user.views[-1]["messages"]
        user.talk(holding(client, entra(number)), 2)
        assert user.views[-1]["messages"][: len(before)] == before
    assert len(summaries(provider)) == paid
    assert user.ids[-1] == user.ids[-2] != user.ids[-3]
    assert "SECRET_A_1" in user.reachable(sqlite, last=1)


def test_a_token_for_each_request_costs_no_more_summaries(provider, client):
    User("A", OPENING, provider).talk(holding(client, entra(0, oid="steady")), 30)
    steady, user = len(summaries(provider)), User("B", OPENING[1:], provider)
    for number in range(30):
        user.talk(holding(client, entra(number)), 1)
    assert 0 < len(summaries(provider)) - steady <= steady


@pytest.mark.parametrize("owner", [{}, {"x-backfold-owner": "ann"}], ids=["no owner", "claimed owner"])
@pytest.mark.parametrize("lack", ["the system text", "the tools", "the other key", "the holder"])
@pytest.mark.broad
def test_a_request_that_lacks_something_pays_for_its_own_summary(provider, client, lack, owner):
    client.headers.update(owner)
    user = folded(provider, client, entra(0))
    paid, others = len(summaries(provider)), {"api-key": "b"} if lack == "the other key" else {}
    if lack == "the system text":
        user.messages[0] = said("system", "Be brief.")
    if lack == "the tools":
        user.fields["tools"] = [
            {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
        ]
    user.ask(holding(client, entra(1, oid="bob" if lack == "the holder" else "ann"), **others))
    assert len(summaries(provider)) > paid
    assert (lack == "the system text") != ("SECRET_A_account" in text_of(user.views[-1]))


def test_an_owners_fold_does_not_carry_text_that_the_history_has_lost_to_another_token(provider, client):
    client.headers["x-backfold-owner"] = "ann"
    user = User("A", OPENING, provider).talk(holding(client, entra(0)), 3)
    user.messages.insert(-1, note := said("system", "SECRET_A_note"))
    while "previous_review_summary" not in text_of(user.talk(holding(client, entra(0)), 1).views[-1]):
        pass
    note["content"] = "The note is withdrawn."
    paid = len(summaries(provider))
    while len(summaries(provider)) == paid:  # so that a later fold builds on the one with the note
        user.talk(holding(client, entra(0)), 1)
    assert "SECRET_A_note" in text_of(user.talk(holding(client, entra(0)), 1).views[-1])
    assert "SECRET_A_note" not in text_of(copy_of(user).ask(holding(client, entra(1))).views)


def test_a_copy_of_the_history_neither_reads_nor_writes_what_comes_later(provider, client, sqlite):
    user = folded(provider, client, entra(0))
    other, id = copy_of(user), user.ids[-1]
    for number in range(20):
        other.talk(holding(client, entra(100 + number // 8)), 1)
        user.talk(holding(client, entra(number // 7)), 1)
    assert (user.foreign(sqlite), other.foreign(sqlite)) == (set(), set())
    assert id not in other.ids and not {*user.ids} & {*other.ids}


@pytest.mark.parametrize("knows", ["the opening", "the history"])
def test_a_forged_token_gets_no_text_and_spoils_nothing(provider, client, sqlite, knows):
    user = folded(provider, client, entra(0))
    paid, id, before = len(summaries(provider)), user.ids[-1], user.views[-1]["messages"]
    body = {"model": "gpt-4o", "messages": OPENING if knows == "the opening" else user.messages}
    provider.script += [Raw(401, {"error": {"message": "The token's signature is invalid."}})]
    refused = holding(client, entra("forged")).post("/v1/chat/completions", body, {})
    assert refused.status_code == 401 and id not in refused.headers["x-backfold"]
    assert set(SECRET.findall(refused.text + text_of(provider.calls[-1].body))) <= set(
        SECRET.findall(text_of(body))
    )
    user.ask(holding(client, entra(1)))
    assert (user.views[-1]["messages"][: len(before)], len(summaries(provider))) == (before, paid)


def test_a_forged_tokens_failed_summaries_do_not_open_the_users_breaker(provider, client):
    forged, user = entra("forged"), User("A", OPENING, provider).talk(holding(client, entra(0)), 2)
    provider.reply = lambda call: Raw(401, {}) if forged in call.headers["authorization"] else faithful(call)
    for number in range(1, 17):
        for _ in range(4):
            holding(client, forged).post(
                "/v1/chat/completions", {"model": "gpt-4o", "messages": user.messages}, {}
            )
            settle(client.relay)
        user.talk(holding(client, entra(number)), 1)
    assert "Seen: " in text_of(user.views[-1])


@pytest.mark.parametrize(
    ("token", "path", "holder"),
    [
        ("ya29.a", "/v1/projects/p/locations/l/endpoints/openapi/chat/completions", "/projects/p"),
        ("ya29.a", "/v1beta/openai/chat/completions", None),
        (entra(0, oid=None), "/", None),
        ("eyJ.W10.x", "/", None),
        ("eyJ.a.x", "/", None),
        ("eyJ._w.x", "/", None),
        ("sk-a", "/v1/projects/p", None),
    ],
)
def test_a_token_that_names_no_holder_has_no_earlier_one(token, path, holder):
    request = httpx2.Request("POST", f"http://127.0.0.1{path}", headers={"authorization": f"Bearer {token}"})
    assert claimed_holder(request) == holder
