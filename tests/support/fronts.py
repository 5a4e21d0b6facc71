"""The relay's two fronts, and the official SDKs through either."""

import json
from contextlib import contextmanager

import anthropic
import httpx2
import openai
from google import genai

from backfold.relay import server
from backfold.relay.pipeline import Relay
from backfold.relay.proxy import Proxy
from backfold.relay.settings import Settings
from backfold.session.config import Config
from backfold.waiting import drive
from support.provider import path_for

KEY = "sk-the-callers-own-key"


def is_summary(call):
    return call.summary is not None


def turns(provider):
    return [call for call in provider.calls if call.format and not is_summary(call)]


def summaries(provider, kind=None):
    """All summary calls, or only the "transcript" or the "appended" ones."""
    return [call for call in provider.calls if is_summary(call) and kind in (None, call.summary)]


@contextmanager
def proxy(upstream, token=None, shadow=False, max_summaries=16, store="memory", tenant_header=None, **model):
    """A client of a proxy that runs in a thread; `client.relay` is its inside."""
    relay = Relay(
        Settings(
            Config(**model, store=store),
            shadow=shadow,
            max_summaries=max_summaries,
            tenant_header=tenant_header,
        )
    )
    listener = server.listen("127.0.0.1", 0)
    options = {
        "base_url": server.url_of(listener),
        "timeout": 20,
        "limits": httpx2.Limits(max_connections=None),
    }
    with (
        server.in_background(Proxy(relay, {"": upstream}, token), listener),
        httpx2.Client(**options) as client,
    ):
        client.relay = relay
        yield client


def post(client, agent, key=KEY, request=None, stream=False):
    body = (request or agent.request()) | ({"stream": True} if stream and agent.format != "gemini" else {})
    path = path_for(agent.format, agent.model, stream)
    return client.post(path, content=json.dumps(body), headers={"authorization": f"Bearer {key}"})


def settle(relay):
    """Wait for every background summary."""
    assert all(drive(driver.wait(20)) for driver in relay.pool.drivers())


def sdk_call(format, url, client, *, is_async):
    """`call(body, stream)`, through the format's official SDK."""
    if format == "gemini":
        options = {"base_url": url} | (
            {"httpx_async_client" if is_async else "httpx_client": client} if client else {}
        )
        sdk = genai.Client(api_key=KEY, http_options=options)

        def call(body, stream):
            models = (sdk.aio if is_async else sdk).models
            generate = models.generate_content_stream if stream else models.generate_content
            return generate(model=body["model"], contents=body["contents"])

        return call
    options = {"api_key": KEY, "http_client": client, "max_retries": 0}
    if format == "anthropic":
        api = (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(
            base_url=url, **options
        ).messages
    else:
        sdk = (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=f"{url}/v1", **options)
        api = sdk.responses if format == "responses" else sdk.chat.completions
    return lambda body, stream: api.create(**body, stream=stream)
