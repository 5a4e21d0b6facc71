"""Two credentials are two tenants, also where an SDK adds them after backfold has seen the request."""

import asyncio
import json
from base64 import urlsafe_b64encode
from datetime import UTC, datetime, timedelta
from itertools import count

import anthropic
import boto3
import botocore.session
import httpx2
import ollama
import pytest
from anthropic.lib.credentials import StaticToken
from botocore.credentials import RefreshableCredentials
from google.oauth2.credentials import Credentials
from support.bedrock import Bedrock
from support.clouds import offline
from support.ollama_server import Ollama
from support.summarizers import Recorder
from support.views import grown
from support.web import stored_text

import backfold
from backfold.integrations.anthropic import BackfoldMiddleware
from backfold.integrations.boto3 import attach
from backfold.integrations.ollama import BackfoldTransport
from backfold.relay.accounts import aws_account_of

URL, REGION = "http://127.0.0.1:9", "us-east-1"  # a mock transport answers for this address
TURNS = ("secret-of-ann", "secret-of-bob", "secret-of-ann")
# Temporary keys. An id's first characters encode the account, and these two are of one.
TEMPORARY = ("ASIAY34FZKBOKMUTVV7A", "ASIAY34FZKBOKAAAAAAA")
REPLY = (
    "This reply is long enough to be recognised when it comes back in the history of any later model request."
)
named_or_not = pytest.mark.parametrize("names", [{}, {"x-backfold-id": "1"}], ids=["by content", "by id"])


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch, tmp_path):
    offline(monkeypatch, tmp_path)


def jwt(subject, number=0):
    claims = json.dumps({"tid": "t", "oid": subject, "iat": number}).encode()
    return f"eyJhbGciOiJub25lIn0.{urlsafe_b64encode(claims).decode().rstrip('=')}.sig"


def aws(key, secret="s"):
    return {"aws_access_key": key, "aws_secret_key": secret, "aws_region": REGION}


def vertex(project="p", **credential):
    return {"region": "us-east5", "project_id": project} | (credential or {"access_token": "t"})


def google_user(name):
    return Credentials("token", refresh_token=name)


CLIENTS = {
    "AWS key": lambda who: ("Bedrock", aws(who)),
    "AWS secret": lambda who: ("Bedrock", aws("a-known-id", who)),
    "Mantle key": lambda who: ("BedrockMantle", aws(who)),
    "AWS workspace": lambda who: ("AWS", aws("k") | {"workspace_id": who}),
    "Bedrock API key": lambda who: ("Bedrock", {"api_key": who, "aws_region": REGION}),
    "API key": lambda who: ("", {"api_key": who}),
    "key in the query": lambda who: ("", {"api_key": "k", "default_query": {"token": who}}),
    "token provider": lambda who: ("", {"credentials": StaticToken(who)}),
    "Vertex project": lambda who: ("Vertex", vertex(who)),
    "Vertex token": lambda who: ("Vertex", vertex(access_token=who)),
    "Vertex user": lambda who: ("Vertex", vertex(credentials=google_user(who))),
    "Google Cloud user": lambda who: ("GoogleCloud", {"credentials": google_user(who), "workspace_id": "w"}),
    "Foundry key": lambda who: ("Foundry", {"api_key": who}),
    "Foundry user": lambda who: ("Foundry", {"azure_ad_token_provider": lambda: jwt(who)}),
    "Foundry resource": lambda who: ("Foundry", {"api_key": "k", "base_url": f"{URL}/{who}"}),
}


def answer(request):
    content = [{"type": "text", "text": REPLY}]
    return httpx2.Response(200, json={"type": "message", "role": "assistant", "content": content})


def ask(middleware, cloud, options, names, *, is_async=False, later=()):
    http = (httpx2.AsyncClient if is_async else httpx2.Client)(transport=httpx2.MockTransport(answer))
    kind = getattr(anthropic, f"{'Async' if is_async else ''}Anthropic{cloud}")
    sdk = kind(**{"base_url": URL, "http_client": http, "middleware": middleware} | options)
    body = grown("anthropic", 5_000).request()
    reply = sdk.messages.create(**body | {"messages": [*body["messages"], *later]}, extra_headers=names)
    return asyncio.run(reply) if is_async else reply


def paid_for(turns, send):
    """Whether each of these requests, which all have the same text, needed a summary."""
    summarizer, paid = Recorder(), []
    for turn in turns:
        before = summarizer.read
        send(turn, summarizer)
        paid.append(summarizer.read != before)
    return paid


def through_middleware(store, clients, names, *, is_async=False):
    """Each request comes after a restart, so only the store can hold its fold."""

    def send(client, summarizer):
        middleware = BackfoldMiddleware(window=6_000, summarizer=summarizer, store=store)
        ask([middleware], *client, names, is_async=is_async)
        middleware.close()

    return paid_for(clients, send)


@named_or_not
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("difference", CLIENTS)
@pytest.mark.broad
def test_two_of_the_anthropic_sdks_clients(sqlite, difference, names, is_async):
    clients = map(CLIENTS[difference], TURNS)
    assert through_middleware(sqlite, clients, names, is_async=is_async) == [True, True, False]
    assert "secret-of" not in stored_text(sqlite)


def test_one_middleware_among_others_tells_its_clients_apart():
    summarizer = Recorder()
    ours = BackfoldMiddleware(window=6_000, summarizer=summarizer)
    chain = [lambda request, call_next: ours.handle(request, call_next), lambda request, send: send(request)]
    read = []
    for who in TURNS:
        ask(chain, "Bedrock", aws(who), {"x-backfold-id": "1"})
        read.append(len(summarizer.read))
    assert 0 < read[0] < read[1] == read[2]


def test_a_request_whose_client_is_hidden_passes_with_one_warning(caplog):
    class Hiding:
        def __call__(self, request, call_next):
            self.call_next = call_next
            return ours.handle(request, self.send)

        def send(self, request):
            return self.call_next(request)

    ours = BackfoldMiddleware(window=6_000, summarizer=(summarizer := Recorder()))
    for who in TURNS:
        ask([Hiding()], "Bedrock", aws(who), {})
    assert not summarizer.read and caplog.text.count("cannot tell which") == 1


def test_an_entra_token_that_rotates_costs_no_summary(sqlite):
    clients = [("Foundry", {"azure_ad_token_provider": lambda n=n: jwt("ann", n)}) for n in range(2)]
    assert through_middleware(sqlite, clients, {"x-backfold-id": "1"}) == [True, False]


def test_two_functions_that_fetch_opaque_tokens_are_two_tenants(sqlite):
    numbers = count()
    ann, bob = ({"azure_ad_token_provider": lambda: f"token-{next(numbers)}"} for _ in range(2))
    clients = [("Foundry", options) for options in (ann, bob, ann)]
    assert through_middleware(sqlite, clients, {"x-backfold-id": "1"}) == [True, True, False]


def test_temporary_keys_are_one_tenant_only_in_the_environment(sqlite, monkeypatch):
    def in_environment(key):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", key.lower())
        # The SDK keeps a region's first credentials for good, so this is one that no other test uses.
        return "Bedrock", {"aws_region": "eu-north-1"}

    assert [aws_account_of(key) for key in TEMPORARY] == [609629065308] * 2
    names, given = {"x-backfold-id": "1"}, [("Bedrock", aws(key)) for key in TEMPORARY]
    assert through_middleware(sqlite, given, names) == [True, True]
    keys = (*TEMPORARY, "ASIAQAAAAAAAAAAAAAAA")
    assert through_middleware(sqlite, map(in_environment, keys), names) == [True, False, True]


@pytest.mark.parametrize(("second", "pays"), [(TEMPORARY[1], False), ("ASIAQAAAAAAAAAAAAAAA", True)])
def test_the_next_temporary_key_of_an_account_takes_the_folds_over(second, pays):
    summarizer = Recorder()
    middleware = [BackfoldMiddleware(window=6_000, summarizer=summarizer)]
    ask(middleware, "Bedrock", aws(TEMPORARY[0]), {})
    read = summarizer.read
    later = [{"role": "assistant", "content": REPLY}, {"role": "user", "content": "Go on."}]
    ask(middleware, "Bedrock", aws(second), {}, later=later)
    assert read and (summarizer.read != read) == pays


@named_or_not
def test_two_token_providers_behind_one_http_client(sqlite, names):
    def send(who, summarizer):
        settings = {"window": 6_000, "summarizer": summarizer, "store": sqlite}
        with backfold.http_client(**settings, transport=httpx2.MockTransport(answer)) as http:
            ask([], "", {"credentials": StaticToken(who), "http_client": http}, names)

    assert paid_for(TURNS, send) == [True, True, False]


def through_boto3(store, sessions, names):
    def send(session, summarizer):
        client = session.client("bedrock-runtime", REGION, endpoint_url=bedrock.url)
        attach(client, window=6_000, summarizer=summarizer, store=store)
        # The scripted Bedrock knows one key, and refuses the others after they have been folded for.
        with pytest.raises(client.exceptions.ClientError):
            client.converse(
                **grown("converse", 5_000).request(), **{"requestMetadata": names} if names else {}
            )
        client.close()

    with Bedrock() as bedrock:
        return paid_for(sessions, send)


@named_or_not
def test_two_boto3_clients_with_one_store(sqlite, names):
    assert through_boto3(sqlite, [boto3.Session(who, who) for who in TURNS], names) == [True, True, False]
    assert "secret-of" not in stored_text(sqlite)


def test_credentials_that_boto3_renews_cost_no_summary(sqlite):
    def renewed():
        expiry = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()  # so soon that each call renews them
        return {"access_key": f"key-{next(numbers)}", "secret_key": "s", "token": "t", "expiry_time": expiry}

    def session():
        inner = botocore.session.Session()
        inner._credentials = RefreshableCredentials.create_from_metadata(renewed(), renewed, "custom")  # noqa: SLF001
        return boto3.Session(botocore_session=inner)

    numbers = count()
    ann, bob = session(), session()
    assert through_boto3(sqlite, [ann, bob, ann], {"x-backfold-id": "1"}) == [True, True, False]
    assert next(numbers) >= 5


@named_or_not
def test_two_ollama_clients_with_one_transport(names):
    summarizer, read = Recorder(), []
    transport = BackfoldTransport(summarizer=summarizer)
    with Ollama() as server:
        for who in TURNS:
            headers = names | {"authorization": f"Bearer {who}"}
            client = ollama.Client(server.url, transport=transport, headers=headers)
            client.chat(**grown("ollama", 5_000).request() | {"options": {"num_ctx": 6_000}})
            read.append(len(summarizer.read))
    transport.close()
    assert 0 < read[0] < read[1] == read[2]
