"""LiteLLM's SDK and router, against the strict provider."""

import asyncio
import json
import threading
from itertools import product

import openai
import pytest
from support.errands import RULE, SUMMARY, Errand, password, read
from support.fronts import is_summary, summaries, turns
from support.offline import CLEARED, IN_STEP, MEMORY, WINDOW, manual, need
from support.provider import Provider, Raw, Reply
from support.summarizers import PATIENCE, Recorder
from support.views import grow, grown
from support.web import stored_text

from backfold import Policy, Sessions
from backfold.providers.plain import plain

litellm = need("litellm")
BackfoldCallback = need("backfold.integrations.litellm").BackfoldCallback
LOGGING = need("litellm.litellm_core_utils.logging_worker").GLOBAL_LOGGING_WORKER

MODELS = {
    "openai": "openai/gpt-4o",
    "responses": "openai/responses/gpt-5.4",
    "anthropic": "anthropic/claude-opus-5-5",
    "gemini": "gemini/gemini-3-pro-preview",
}
SCHEMA = {"type": "object", "properties": {"shelf": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Read.", "parameters": SCHEMA}}]
HELLO = [{"role": "user", "content": "Hello."}]
WAYS = ["async", "async stream", "sync", "sync stream"]
LAZY = ("gemini", "async stream")  # it is sent only when the caller reads the first chunk


@pytest.fixture(autouse=True)
def no_callbacks(monkeypatch):
    """LiteLLM copies a callback into several lists of its own."""
    for name, value in list(vars(litellm).items()):
        if "callback" in name and type(value) is list and not name.startswith("_known"):
            monkeypatch.setattr(litellm, name, [])


def installed(**options):
    litellm.callbacks = [callback := BackfoldCallback(**{"window": WINDOW, "policy": IN_STEP} | options)]
    return callback


def route(provider, format, key="key"):
    path = {"anthropic": "", "gemini": "/v1beta"}.get(format, "/v1")
    return {"model": MODELS[format], "api_base": provider.url + path, "api_key": key, "max_tokens": 500}


def thinks(format):
    """LiteLLM's bridge to Responses sends reasoning back in a way that the scripted provider refuses."""
    return None if format == "responses" else "always"


async def ask(way, **arguments):
    if "stream" in way:
        arguments |= {"stream": True, "stream_options": {"include_usage": True}}
    if "async" in way:
        reply = await litellm.acompletion(**arguments)
        chunks = "stream" in way and [chunk async for chunk in reply]
    else:
        reply = litellm.callbacks[0].completion(**arguments)
        chunks = "stream" in way and list(reply)
    await logged()
    return litellm.stream_chunk_builder(chunks) if chunks else reply


async def logged():
    """LiteLLM reports how a stream ended from a task of its own."""
    names = {task: task.get_coro().__qualname__ for task in asyncio.all_tasks()}
    await asyncio.gather(*(task for task, name in names.items() if "success" in name or "failure" in name))
    await LOGGING.flush()


async def work(way="async", send=ask, opening=RULE, **arguments):
    """An agent's loop. Returns its history."""
    messages = [{"role": "system", "content": "You read shelves."}, {"role": "user", "content": opening}]
    while True:
        before = plain(messages)
        message = (await send(way, messages=messages, tools=TOOLS, **arguments)).choices[0].message
        assert plain(messages) == before
        messages.append(message)
        if not message.tool_calls:
            return messages
        for call in message.tool_calls:
            shelf = json.loads(call.function.arguments).get("shelf")
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": read(shelf) if shelf else "?"}
            )


def run(*way, **arguments):
    return asyncio.run(work(*way, **arguments))


@pytest.mark.parametrize("way", WAYS)
def test_the_calls_own_model_and_key_write_the_summaries(format, way, caplog):
    installed()
    with Provider(WINDOW, reply=Errand(10, thinks=thinks(format))) as provider:
        history = run(way, **route(provider, format, "the-callers-key"))
    assert (history[-1].content, provider.rejected) == ("Done", [])
    assert all(text in provider.calls[-1].raw for text in (MEMORY, SUMMARY.encode(), RULE.encode()))
    assert provider.calls[-1].raw.count(MEMORY) == 1
    assert summaries(provider) and len({call.model for call in provider.calls}) == 1
    assert all("the-callers-key" in repr((call.headers, call.query)) for call in provider.calls)
    assert [record for record in caplog.records if record.name == "backfold"] == []
    if format == "anthropic":  # what was thought after a fold is sent back
        assert any(MEMORY in call.raw and b"TestSig0" in call.raw for call in turns(provider))


def test_a_guardrail_that_is_listed_later_runs_first_and_once():
    class Mask(need("litellm.integrations.custom_guardrail").CustomGuardrail):
        async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
            checked.append(data["litellm_call_id"])
            await asyncio.sleep(0)  # so that the calls overlap
            return {"messages": json.loads(json.dumps(data["messages"]).replace("PRIVATE", "MASKED"))}

    async def together(**arguments):
        await asyncio.gather(*(ask("async", **arguments) for _ in range(3)))

    agent = grow(grown("openai", 0).step().step(say="My name is PRIVATE."), WINDOW)
    checked, callback = [], installed(summarizer=(summarizer := Recorder()))
    litellm.callbacks.append(mask := Mask("mask", event_hook="pre_call"))
    with Provider(WINDOW) as provider:
        messages = agent.request()["messages"]
        asyncio.run(together(messages=messages, guardrails=["mask"], **route(provider, "openai")))
    assert "MASKED" in summarizer.read and "PRIVATE" not in summarizer.read
    assert [call.raw.count(MEMORY) for call in provider.calls] == [1] * 3
    assert (len(checked), litellm.callbacks) == (3, [mask, callback])


@pytest.mark.parametrize(
    "thinking", [{"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"reasoning_effort": "low"}]
)
def test_a_turn_that_must_open_with_thinking_still_does(thinking):
    installed(window=8000)
    with Provider(8000, reply=Errand(10, thinks="first")) as provider:
        haiku = {"model": "anthropic/claude-haiku-4-5", "max_tokens": 1500}
        run(**route(provider, "anthropic") | haiku | thinking)
    assert provider.rejected == []
    assert all(text in provider.calls[-1].raw for text in (MEMORY, b"Thought 1."))


def test_outputs_are_cleared_while_summaries_fail(format):
    installed(window=9000)
    with Provider(9000, reply=Errand(14, thinks=thinks(format), outage=range(99))) as provider:
        run(**route(provider, format))
    assert provider.rejected == [] and CLEARED in provider.calls[-1].raw


@pytest.mark.parametrize(("finish", "reason"), [("length", "cut_off"), ("refusal", "refused")])
def test_a_summary_that_stopped_early_is_not_used(format, finish, reason):
    errand, events, early = Errand(6), [], Reply(SUMMARY, finish=finish)
    installed(on_event=events.append)
    with Provider(WINDOW, reply=lambda call: early if is_summary(call) else errand(call)) as provider:
        run(**route(provider, format))
    assert next(event.reason for event in events if event.kind == "degraded") == reason


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("format", ["openai", "anthropic", "gemini"])
def test_usage_anchors_the_count(format, way):
    installed(window=12_000, summarizer="digest")
    with Provider(12_000, lambda text: len(text) * 2 // 3, Errand(8)) as provider:
        run(way, **route(provider, format))
    assert (provider.rejected, summaries(provider)) == ([], []) and MEMORY in provider.calls[-1].raw


@pytest.mark.parametrize(
    ("format", "way"), [pair for pair in product(["openai", "anthropic", "gemini"], WAYS) if pair != LAZY]
)
def test_an_overflow_is_sent_again(format, way):
    installed(window=100_000)
    with Provider(WINDOW, reply=Errand(8)) as provider:
        assert run(way, **route(provider, format))[-1].content == "Done"
    assert provider.rejected and SUMMARY.encode() in provider.calls[-1].raw


def test_after_an_overflow_inside_a_stream_the_callers_own_retry_fits():
    async def twice(way, **arguments):
        try:
            return await ask(way, **arguments)
        except litellm.ContextWindowExceededError:
            await logged()
            return await ask(way, **arguments)

    installed(window=100_000)
    with Provider(WINDOW, reply=Errand(8)) as provider:
        assert run(LAZY[1], twice, **route(provider, LAZY[0]))[-1].content == "Done"
    assert provider.rejected and SUMMARY.encode() in provider.calls[-1].raw


def test_a_router_sends_an_overflow_again_by_its_retry_policy():
    installed(window=100_000)
    with Provider(WINDOW, reply=Errand(8)) as provider:
        deployments = [{"model_name": "reader", "litellm_params": route(provider, "openai")}]
        router = litellm.Router(deployments, retry_policy={"BadRequestErrorRetries": 2})
        history = run(send=lambda _, **arguments: router.acompletion(**arguments), model="reader")
    assert history[-1].content == "Done" and provider.rejected and SUMMARY.encode() in provider.calls[-1].raw


def test_a_model_given_by_position_gets_the_providers_own_error():
    installed(window=100_000)
    with Provider(WINDOW, reply=Errand(8)) as provider, pytest.raises(litellm.ContextWindowExceededError):
        run(send=lambda _, model, **rest: litellm.acompletion(model, **rest), **route(provider, "openai"))


@pytest.mark.parametrize("way", ["async", "sync"])
def test_an_opening_that_cannot_fit_is_refused_with_litellms_error(provider, way):
    installed()
    with pytest.raises(litellm.ContextWindowExceededError, match="backfold"):
        run(way, opening=read("run0shelf1") * 10, **route(provider, "openai"))
    assert provider.calls == []


@pytest.mark.parametrize("way", ["async", "sync"])
def test_any_other_error_reaches_the_caller_at_once(provider, way):
    installed()
    provider.routes["/v1/chat/completions"] = Raw(404, {"error": {"message": "no such model"}})
    with pytest.raises(litellm.NotFoundError):
        run(way, **route(provider, "openai"))
    assert len(provider.calls) == 1


def test_what_cannot_be_compressed_is_sent_with_one_warning(provider, caplog):
    callback, local = installed(window=None), route(provider, "openai") | {"model": "openai/local"}
    for _ in range(2):
        litellm.completion(messages=HELLO, **local)
        asyncio.run(ask("async", messages=HELLO, **local))
        callback.completion(messages=HELLO, **local)
    sync, unknown = (record.message for record in caplog.records if record.name == "backfold")
    assert "BackfoldCallback.completion" in sync and "give the adapter a window" in unknown
    assert [call.body["messages"] for call in provider.calls] == [HELLO] * 6


@pytest.mark.parametrize(
    "callers",
    [
        [{}, {}],
        [{"api_key": "ann"}, {"api_key": "bob"}],
        [{"metadata": {"backfold_id": "t", "backfold_owner": name}} for name in ("ann", "bob")],
    ],
    ids=["nothing", "key", "owner"],
)
def test_parallel_runs_with_one_opening_stay_apart(callers):
    abreast = threading.Barrier(2, timeout=PATIENCE)
    errand = Errand(8, before=lambda run, step: abreast.wait())
    installed(summarizer=lambda request: " ".join(set(request.transcript.split("mauve")[1:2]))[:12])

    async def both():
        await asyncio.gather(*(work(**route(provider, "openai") | caller) for caller in callers))

    with Provider(WINDOW, reply=errand) as provider:
        asyncio.run(both())
    for own, other in ((0, 1), (1, 0)):
        memory = errand.last[own].body["messages"][1]["content"]
        assert password(own)[6:] in str(memory) and password(other)[6:].encode() not in errand.last[own].raw


@pytest.mark.parametrize("way", ["async", "sync"])
def test_a_call_is_its_owners_conversation(sqlite, way):
    summarizer, redact = Recorder(), lambda text: text.replace("shelf", "[place]")
    with Sessions(store=sqlite, summarizer=summarizer, redact=redact) as sessions:
        for owner in ("ann", "bob"):
            sessions.get("t", owner=owner).pin(f"This is {owner}.")
        installed(sessions=sessions, owner=lambda arguments: arguments["user"])
        with Provider(WINDOW, reply=Errand(8)) as provider:
            named = {"backfold_id": "t", "backfold_owner": "bob"}
            run(way, user="ann", metadata=named, **route(provider, "openai", "sk-secret"))
        assert b"This is ann." in provider.calls[-1].raw and b"backfold_id" not in provider.calls[-1].raw
        assert "Summary number" in sessions.get("t", owner="ann").memory()
        assert "[place]" in summarizer.read and "shelf" not in summarizer.read + stored_text(sqlite)
        assert "sk-secret" not in stored_text(sqlite)
        with pytest.raises(litellm.BadRequestError, match="an owner must have"):
            run(way, user="", **route(provider, "openai"))


@pytest.mark.parametrize("summarizer", [None, "openai:gpt-4o-mini"])
@pytest.mark.parametrize("way", ["async", "sync"])
def test_a_summary_keeps_the_calls_rules_for_its_data(way, summarizer, monkeypatch):
    rules = {"provider": {"only": ["a"], "zdr": True}, "store": False, "made_up_residency": "eu"}
    given = {"extra_body": {"provider": rules["provider"]}, "store": False, "made_up_residency": "eu"}
    with Provider(WINDOW, reply=Errand(8)) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        installed(summarizer=summarizer)
        headers = {"x-gateway-log": "off"}
        run(way, **route(provider, "openai"), **given, extra_headers=headers, temperature=0.5, num_retries=0)
    assert provider.rejected == [] and summaries(provider)
    for call in summaries(provider):
        limits = {"max_tokens", "max_completion_tokens"}
        assert {name: call.body[name] for name in call.body.keys() - {"model", "messages", *limits}} == rules
        assert call.headers["x-gateway-log"] == "off"


@pytest.mark.parametrize(
    ("format", "function", "rules"),
    [
        ("responses", "aresponses", {"store": False, "prompt_cache_retention": "in_memory"}),
        ("anthropic", "anthropic_messages", {"inference_geo": "us", "metadata": {"user_id": "ann"}}),
    ],
)
def test_so_does_the_summary_of_a_call_in_another_format(provider, format, function, rules):
    installed()
    where = route(provider, format)
    del where["max_tokens"]
    where["model"] = where["model"].replace("responses/", "")
    request = grown(format, WINDOW, model=where["model"].partition("/")[2]).request()
    asyncio.run(getattr(litellm, function)(**request | where | rules))
    assert provider.rejected == [] and summaries(provider)
    assert all(rules.items() <= call.body.items() for call in summaries(provider))


@pytest.mark.parametrize(
    ("format", "function", "served"),
    [("responses", "aresponses", "anthropic"), ("anthropic", "anthropic_messages", "openai")],
)
def test_a_call_that_litellm_translates_gets_its_summary(provider, format, function, served):
    installed()
    provider.reply = lambda call: f"<summary>{SUMMARY}</summary>" if is_summary(call) else "ok"
    where = {name: value for name, value in route(provider, served).items() if name != "max_tokens"}
    asyncio.run(getattr(litellm, function)(**grown(format, WINDOW).request() | where))
    assert provider.rejected == [] and SUMMARY.encode() in provider.calls[-1].raw


def test_a_summary_is_logged_no_more_than_its_call(provider):
    class Logger(need("litellm.integrations.custom_logger").CustomLogger):
        async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
            seen.append((repr(kwargs["standard_logging_object"]), kwargs["litellm_params"]["metadata"]))

    seen, agent = [], grown("openai", WINDOW)
    litellm.callbacks = [installed(), Logger()]
    options = {"turn_off_message_logging": True, "metadata": {"mask_input": True}}
    asyncio.run(ask("async", **agent.request() | route(provider, "openai") | options))
    assert len(seen) == len(provider.calls) > 1
    assert all(agent.output_markers[0] not in text and metadata["mask_input"] for text, metadata in seen)


@pytest.mark.parametrize("place", ["argument", "environment"])
def test_a_subscriptions_login_makes_no_summary_call(provider, place, monkeypatch, caplog):
    installed()
    arguments = grown("openai", WINDOW).request() | route(provider, "anthropic", "sk-ant-oat01-made-up")
    if place == "environment":
        monkeypatch.setenv("ANTHROPIC_API_KEY", arguments.pop("api_key"))
    for _ in range(2):
        asyncio.run(ask("async", **arguments))
    assert summaries(provider) == [] and MEMORY in provider.calls[-1].raw
    assert caplog.text.count("Claude subscription") == 1


@pytest.mark.parametrize("place", ["api_key", "extra_headers", "client", "router"])
@pytest.mark.parametrize("names", [{}, {"backfold_id": "1"}, {"backfold_id": "1", "backfold_owner": "42"}])
def test_two_keys_are_two_tenants_even_under_one_id(provider, sqlite, place, names):
    installed(store=sqlite, summarizer=(summarizer := Recorder()))
    where, request, paid = route(provider, "openai"), grown("openai", WINDOW).request(), []
    router = litellm.Router([{"model_name": where["model"], "litellm_params": where}])
    for key in ("sk-of-ann", "sk-of-bob", "sk-of-ann"):
        credential = {
            "extra_headers": {"extra_headers": {"Authorization": f"Bearer {key}"}},
            "client": {"client": openai.AsyncOpenAI(base_url=where["api_base"], api_key=key)},
        }.get(place, {"api_key": key})
        send = router.acompletion if place == "router" else litellm.acompletion
        asyncio.run(send(**request | where | credential, metadata=dict(names)))
        paid.append(len(summarizer.read))
    assert 0 < paid[0] < paid[1] == paid[2]
    assert "sk-of-" not in stored_text(sqlite)


def test_a_summary_in_the_background_uses_the_calls_own_client():
    installed(policy=Policy(), window=9000)
    with Provider(9000, reply=Errand(14)) as provider:
        run(model="gpt-4o", client=openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key="key"))
    assert provider.rejected == [] and SUMMARY.encode() in provider.calls[-1].raw


@pytest.mark.parametrize("block", [0, 1])
def test_the_manuals_code(block, monkeypatch):
    with Provider(reply=Errand(40)) as provider:
        messages = run(**route(provider, "openai")) + HELLO
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        code = "".join(
            f"    {line}\n" for part in manual("LiteLLM")[: block + 1] for line in part.split("\n")
        )
        exec(f"async def main():\n{code}    return reply", names := {"messages": messages})
        assert asyncio.run(names["main"]()).choices[0].message.content == "Done"
    assert SUMMARY.encode() in provider.calls[-1].raw
