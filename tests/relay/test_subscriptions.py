"""backfold makes no call of its own with a subscription's login."""

import json
import subprocess
import sys
from base64 import urlsafe_b64encode

import anthropic
import httpx2
import pytest
from support.fronts import is_summary, proxy, summaries
from support.provider import path_for
from support.views import grown

import backfold
from backfold.integrations.anthropic import BackfoldMiddleware

MEMORY = b"previous_review_summary"
CLAUDE = "sk-ant-oat01-made-up"
VERTEX = "https://vertex.example/v1/projects/p/locations/l/publishers"


def jwt(claims):
    return f"eyJhbGciOiJub25lIn0.{urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.sig"


def bearer(token, **others):
    return {"authorization": f"Bearer {token}"} | {name.replace("_", "-"): v for name, v in others.items()}


CHATGPT = jwt({"sub": "ann", "https://api.openai.com/auth": {"chatgpt_account_id": "a"}})
LOGINS = [
    ("Claude", "anthropic", "https://a.example/v1/messages", bearer(CLAUDE)),
    ("Claude", "anthropic", "https://a.example/v1/messages", bearer("t", anthropic_beta="oauth-2025-04-20")),
    ("Claude", "openai", "http://127.0.0.1/v1/chat/completions", bearer(CLAUDE)),
    ("ChatGPT", "responses", "https://a.example/backend-api/codex/responses", bearer("t")),
    ("ChatGPT", "responses", "https://a.example/v1/responses", bearer("t", chatgpt_account_id="a")),
    ("ChatGPT", "responses", "https://a.example/v1/responses", bearer(CHATGPT)),
    ("Google", "gemini", "https://a.example/v1internal:generateContent", bearer("ya29.t")),
    ("GitHub Copilot", "openai", "https://api.githubcopilot.com/chat/completions", bearer("t")),
]
API_CREDENTIALS = [
    ("anthropic", "https://a.example/v1/messages", {"x-api-key": "sk-ant-api03-made-up"}),
    ("anthropic", "https://a.example/v1/messages", bearer("a-gateways-token")),
    ("anthropic", f"{VERTEX}/anthropic/models/claude-opus-5-5:rawPredict", bearer("ya29.t")),
    ("gemini", f"{VERTEX}/google/models/gemini-2.5-pro:generateContent", bearer("ya29.t")),
    ("openai", "https://a.example/openai/v1/chat/completions", bearer(jwt({"tid": "t", "oid": "ann"}))),
]


def sent_for(format, url, headers, model=None, **settings):
    """All that reaches a mock upstream when a long request is made twice."""
    agent, sent = grown(format, 5_000, **{"model": model} if model else {}), []
    body = {"model": agent.model, "request": agent.request()} if "v1internal" in url else agent.request()

    def answer(request):
        sent.append(request)
        return httpx2.Response(404, json={})

    with backfold.http_client(transport=httpx2.MockTransport(answer), **settings) as client:
        for _ in range(2):
            client.post(url, json=body, headers=headers)
    return sent


@pytest.mark.parametrize(("name", "format", "url", "headers"), LOGINS)
def test_the_digest_writes_and_that_is_said_once(name, format, url, headers, caplog):
    assert [MEMORY in request.content for request in sent_for(format, url, headers, window=6_000)] == [
        True
    ] * 2
    (told,) = (message for message in caplog.messages if "subscription" in message)
    assert name in told and "--summarizer" in told


@pytest.mark.parametrize(("summarizer", "folded"), [(None, False), ("digest", True)])
def test_a_coding_agent_is_left_to_its_own_summaries(summarizer, folded, caplog):
    headers, url = bearer(CLAUDE, user_agent="claude-cli/2.1.358"), "https://a.example/v1/messages"
    sent = sent_for("anthropic", url, headers, window=6_000, summarizer=summarizer)
    assert [MEMORY in request.content for request in sent] == [folded] * 2
    assert caplog.text.count("the conversation is left to Claude Code") == (not folded)


@pytest.mark.parametrize(("name", "format", "url", "headers"), LOGINS)
def test_nobody_is_asked_for_the_window(name, format, url, headers):
    assert [request.method for request in sent_for(format, url, headers, "unlisted")] == ["POST"] * 2


@pytest.mark.parametrize(("format", "url", "headers"), API_CREDENTIALS)
def test_an_api_credential_pays_for_summaries(format, url, headers, caplog):
    assert len(sent_for(format, url, headers, window=6_000)) > 2
    assert "subscription" not in caplog.text


@pytest.mark.parametrize("summarizer", ["digest", "named", "with a URL"])
def test_a_chosen_summarizer_wins_and_nothing_is_said(provider, summarizer, monkeypatch, caplog):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-api-key")
    provider.reply = lambda call: "<summary>Work was done.</summary>" if is_summary(call) else "ok"
    settings = {"summarizer": "digest" if summarizer == "digest" else "anthropic:claude-haiku-4-5"}
    settings |= {"summarizer_url": provider.url} if summarizer == "with a URL" else {}
    with proxy(provider.url, window=6_000, **settings) as client:
        headers = bearer(CLAUDE, x_app="cli")
        client.post(path_for("anthropic"), json=grown("anthropic", 5_000).request(), headers=headers)
    used = [(call.headers.get("x-api-key"), call.headers.get("x-app")) for call in summaries(provider)]
    assert used == {"digest": [], "named": [(None, "cli")], "with a URL": [("the-api-key", None)]}[summarizer]
    assert "subscription" not in caplog.text


def test_the_middleware_knows_a_login(provider):
    middleware = [BackfoldMiddleware(window=6_000)]
    sdk = anthropic.Anthropic(base_url=provider.url, auth_token=CLAUDE, middleware=middleware)
    sdk.messages.create(**grown("anthropic", 5_000).request())
    assert [MEMORY in call.raw for call in provider.calls] == [True]


def test_run_tells_its_user(provider, saved):
    program = (
        "import httpx2, os, sys; url = os.environ['ANTHROPIC_BASE_URL'] + '/v1/messages'\n"
        f"for _ in range(2): httpx2.post(url, content=open(sys.argv[1]).read(), headers={bearer(CLAUDE)})"
    )
    flags = ["--upstream", provider.url, "--window", "6000"]
    child = [sys.executable, "-c", program, saved(grown("anthropic", 5_000).request())]
    command = [sys.executable, "-m", "backfold", "run", *flags, "--", *child]
    said = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stderr
    assert said.count("Claude subscription") == 1 and len(provider.calls) == 2
