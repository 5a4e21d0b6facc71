"""A real LiteLLM proxy on loopback, set up as the manual says, in front of the strict provider."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from hashlib import sha256
from pathlib import Path

import httpx2
import pytest
from support.conversations import Agent
from support.errands import SUMMARY
from support.fronts import is_summary, summaries, turns
from support.offline import MEMORY, QUIET, manual, need
from support.provider import Provider, Raw, path_for
from support.views import grow, grown
from support.web import stored_text

yaml = need("yaml")

MODELS = {
    "openai": "openai/gpt-4o",
    "responses": "openai/gpt-5.4",
    "anthropic": "anthropic/claude-opus-5-5",
    "gemini": "gemini/gemini-3-pro-preview",
}
WINDOW = 8000
# Virtual keys need LiteLLM's database. Its own hook for other logins gives a callback the same fields.
KEYS = """
import asyncio
import json
import threading

from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy._types import UserAPIKeyAuth
from support.offline import stay_on_loopback

stay_on_loopback()


async def check(request, api_key):
    if api_key == "sk-drain":  # so that no summary of one test reaches the provider during the next
        for thread in threading.enumerate():
            if thread.name == "backfold-work":
                await asyncio.to_thread(thread.join, 20)
    return UserAPIKeyAuth(api_key=api_key)


class Payers(CustomLogger):
    def log_pre_api_call(self, model, messages, kwargs):
        with open("payers", "a") as file:
            print(json.dumps((kwargs["litellm_params"].get("metadata") or {}).get("user_api_key")), file=file)


class Mask(CustomGuardrail):
    async def apply_guardrail(self, inputs, request_data, input_type, logging_obj=None):
        if "FORBIDDEN" in str(inputs["texts"]):
            raise ValueError("the guardrail blocks this")
        return {"texts": [text.replace("PRIVATE", "MASKED") for text in inputs["texts"]]}


payers = Payers()
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    with Provider() as provider, socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
        spare.close()
        (folder / "backfold_callback.py").write_text(manual("LiteLLM's proxy")[0])
        (folder / "keys.py").write_text(KEYS)
        (folder / "config.yaml").write_text(yaml.safe_dump(config(provider.url)))
        command = [
            Path(sys.executable).with_name("litellm"),
            "--config",
            "config.yaml",
            "--host",
            "127.0.0.1",
        ]
        paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        with subprocess.Popen(
            [*command, "--port", str(port)],
            cwd=folder,
            env=QUIET | {"PYTHONPATH": paths, "HOME": str(folder), "LITELLM_MASTER_KEY": "sk-" + "test" * 9},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield provider, started(process, port), folder
            finally:
                process.kill()


def started(process, port):
    said = []
    for line in process.stderr:
        said.append(line)
        if "Uvicorn running" in line:
            threading.Thread(target=shutil.copyfileobj, args=(process.stderr, io.StringIO())).start()
            return f"http://127.0.0.1:{port}"
    pytest.fail("".join(said))


def config(url):
    def deployment(name, format, window=WINDOW, **more):
        base = url + {"anthropic": "", "gemini": "/v1beta"}.get(format, "/v1")
        route = {"model": MODELS[format], "api_base": base, "api_key": f"key-of-{name}"} | more
        return {"model_name": name, "litellm_params": route, "model_info": {"max_input_tokens": window}}

    found = yaml.safe_load(manual("LiteLLM's proxy", "yaml")[0])
    found["litellm_settings"]["callbacks"].append("keys.payers")
    found["router_settings"]["fallbacks"] = [{f"{name}-down": [f"{name}-guarded"]} for name in MODELS]
    kinds = {"": {}, "-overstated": {"window": 100_000}, "-guarded": {"guardrails": ["mask"]}}
    kinds["-down"] = {"window": 100_000, "num_retries": 0}
    mask = {"guardrail": "keys.Mask", "mode": "pre_call"}
    return found | {
        "general_settings": {"custom_auth": "keys.check"},
        "guardrails": [{"guardrail_name": "mask", "litellm_params": mask}],
        "model_list": [
            deployment(format + name, format, **more) for format in MODELS for name, more in kinds.items()
        ],
    }


def is_down(call):
    return "-down" in repr((call.headers, call.query))


class Gateway:
    def __init__(self, provider, url, folder, client):
        self.client = client
        self.provider, self.url, self.payers = provider, url, folder / "payers"
        self.store = f"sqlite:///{folder / 'folds.db'}"
        provider.window, provider.reply, provider.count = WINDOW, self._reply, lambda text: len(text) // 4
        provider.calls, provider.rejected = [], []
        self.payers.write_text("")

    def _reply(self, call):
        if is_down(call):
            return Raw(500, {"error": {"message": "down"}})
        return f"<summary>{SUMMARY} Call {call.number}.</summary>" if is_summary(call) else "QQQQ"

    def post(self, agent, key, *, model=None, stream=False, headers=(), **fields):
        model, body = model or agent.format, agent.request() | fields
        body.pop("model", None)
        if agent.format != "gemini":
            body |= {"model": model, "stream": stream}
        headers = {"authorization": f"Bearer sk-{key}", **dict(headers)}
        url = self.url + path_for(agent.format, model, stream)
        return self.client.post(url, json=body, headers=headers)

    def sent(self, agent, key, **options):
        """What the provider gets for a request that succeeds."""
        response = self.post(agent, key, **options)
        assert response.status_code == 200 and "QQ" in response.text, response.text
        return turns(self.provider)[-1]


@pytest.fixture
def gateway(running):
    with httpx2.Client(timeout=30) as client:
        yield Gateway(*running, client)
        client.get(f"{running[1]}/v1/models", headers={"authorization": "Bearer sk-drain"}).raise_for_status()


def agent_for(format, tokens=0, **options):
    return grown(format, tokens, model=MODELS[format].partition("/")[2], **options)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_every_route_folds_with_its_deployments_model_and_key(gateway, format, stream):
    agent, provider = agent_for(format).step(say="Never push."), gateway.provider
    for _ in range(36):
        last = gateway.sent(agent.step(), f"{format}{stream}", stream=stream)
    assert provider.rejected == [] and last.raw.count(MEMORY) == 1
    assert SUMMARY.encode() in last.raw and b"Never push." in last.raw
    assert 0 < len(summaries(provider)) < 8
    # The proxy also lists each deployment's models as it starts.
    assert all(f"key-of-{format}" in repr((c.headers, c.query)) for c in provider.calls if c.format)
    # Summaries go on the bill of the key whose conversation it is.
    payers = [json.loads(line) for line in gateway.payers.read_text().splitlines()]
    assert len(payers) >= len(turns(provider)) + 1 and len(set(payers)) == 1 and payers[0]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_an_overflow_is_sent_again(gateway, format, stream):
    agent = agent_for(format, WINDOW * 5 // 2)
    key, options = f"over{format}{stream}", {"model": f"{format}-overstated", "stream": stream}
    if format == "responses" and stream:  # the error comes after a status of 200, so the client must retry
        assert "context window" in gateway.post(agent, key, **options).text
    last = gateway.sent(agent, key, **options)
    assert gateway.provider.rejected and SUMMARY.encode() in last.raw


@pytest.mark.parametrize("headers", [{}, {"x-backfold-id": "t"}], ids=["by content", "by id"])
def test_each_key_has_its_own_conversations(gateway, format, headers):
    def summary(key, **fields):
        raw = gateway.sent(agent, f"{key}{format}{len(headers)}", headers=headers, **fields).raw
        return set(re.findall(rb"Call \d+", raw))

    agent = agent_for(format, WINDOW)
    anns = summary("ann")
    assert anns and summary("ann") == anns
    assert (bobs := summary("bob")) and not bobs & anns
    claim = {"user_api_key_hash": sha256(f"sk-ann{format}{len(headers)}".encode()).hexdigest()}
    if format == "openai":
        assert not summary("eve", metadata=claim, litellm_metadata=claim) & anns


def test_a_summary_keeps_the_requests_rules_for_its_data(gateway, format):
    rules = {"anthropic": {"inference_geo": "us"}, "gemini": {"labels": {"team": "a"}}}.get(
        format, {"store": False}
    )
    sent = gateway.sent(agent_for(format, WINDOW), f"rules{format}", **rules)
    assert rules.items() <= sent.body.items() and summaries(gateway.provider)
    assert all(rules.items() <= call.body.items() for call in summaries(gateway.provider))


# The proxy runs the guardrails of a fallback among the callbacks, where they come after ours.
GUARDED = [
    *((format, f"{format}-guarded") for format in MODELS),
    *((format, None) for format in MODELS),
    ("openai", "openai-down"),
    ("anthropic", "gemini-down"),
    ("responses", "gemini-down"),
]


def guarded(gateway, format, model, word):
    """A conversation that needs a fold, its word, and the options that put it under the guardrail."""
    word = f"{word}-{format}-{model}"
    # A deployment with no guardrail is tried first, and the store notes its request's latest words.
    agent = agent_for(format).step().step(say=f"My name is {word}.").step(say="Go on.")
    agent = grow(agent, WINDOW * 2)
    gateway.provider.window = 100_000
    return agent, word, {"model": model} if model else {"guardrails": ["mask"]}


def seen(gateway):
    return repr([call.raw for call in gateway.provider.calls if not is_down(call)]), stored_text(
        gateway.store
    )


@pytest.mark.parametrize(("route", "model"), GUARDED)
def test_what_a_guardrail_masks_reaches_no_summarizer_and_no_store(gateway, route, model):
    agent, word, options = guarded(gateway, route, model, "PRIVATE")
    last = gateway.sent(agent, sha256(word.encode()).hexdigest(), **options)
    assert SUMMARY.encode() in last.raw
    masked = word.replace("PRIVATE", "MASKED")
    assert [(word in text, masked in text) for text in seen(gateway)] == [(False, True)] * 2


@pytest.mark.parametrize(("route", "model"), GUARDED)
def test_what_a_guardrail_blocks_reaches_no_summarizer_and_no_store(gateway, route, model):
    agent, word, options = guarded(gateway, route, model, "FORBIDDEN")
    assert (
        "the guardrail blocks this" in gateway.post(agent, sha256(word.encode()).hexdigest(), **options).text
    )
    assert [word in text for text in seen(gateway)] == [False, False]


def test_one_keys_owners_stay_apart(gateway):
    agent = agent_for("openai", WINDOW)
    for owner, written in (("ann", 1), ("ann", 1), ("bob", 2)):
        last = gateway.sent(agent, "backend", headers={"x-backfold-id": "t", "x-backfold-owner": owner})
        assert MEMORY in last.raw
        assert len({call.raw for call in turns(gateway.provider)}) == written


def test_a_request_that_cannot_fit_gets_a_400_that_says_why(gateway):
    messages = [{"role": "user", "content": "word " * 20_000}]
    response = gateway.post(Agent("openai", plain=True), "large", messages=messages)
    assert (response.status_code, turns(gateway.provider)) == (400, []) and "backfold" in response.text
