"""Summaries on the cached prefix, against a provider that keeps a cache and a bill."""

import json

import pytest
from google.genai import types
from support.billed import Billed, answer, caching_agent
from support.clouds import Cloud, claude_client, offline
from support.conversations import Agent
from support.fronts import KEY, post, proxy, sdk_call, settle, summaries, turns
from support.ollama_server import Ollama
from support.provider import Raw, Reply
from support.validator import HISTORY_KEY, messages_of
from support.views import memory_of, text_of, unmarked

import backfold
from backfold import ModelSummarizer, Session
from backfold.integrations.anthropic import BackfoldMiddleware


def methods(provider):
    return [call.summary for call in summaries(provider)]


def test_a_summary_repeats_the_last_view_and_is_read_from_the_cache(provider, format):
    run = Billed(provider, format)
    assert run.until("compressed", 2).cached
    assert (methods(provider), provider.rejected) == (["appended"] * 2, [])
    for call in summaries(provider):
        before, key = provider.calls[call.number - 1], HISTORY_KEY[format]
        assert call.usage.read > 0.9 * call.usage.prompt
        assert unmarked(call.body[key][: len(before.body[key])]) == unmarked(before.body[key])
        settings = {
            name: value for name, value in before.body.items() if name not in (key, "max_tokens", "model")
        }
        assert call.body.items() >= settings.items()


@pytest.mark.broad
def test_it_costs_well_under_a_transcript(provider, format):
    Billed(provider, format, window=60_000).until("compressed")
    other = ModelSummarizer(
        f"{format}:{caching_agent(format).model}",
        params={"x": None},
        api_key=KEY,
        base_url=provider.url + "/v1" * (format in ("openai", "responses")),
    )
    Billed(provider, format, window=60_000, summarizer=other).until("compressed")
    appended, transcript = summaries(provider)
    assert (appended.summary, transcript.summary) == ("appended", "transcript")
    assert provider.bill([appended]) < 0.3 * provider.bill([transcript])


def test_the_model_is_told_where_the_part_ends(provider):
    run = Billed(provider, "openai")
    run.until("compressed")
    kept = [
        m for m in run.session.prepare(run.agent.request()).request["messages"] if m["role"] == "assistant"
    ]
    *view, asked = summaries(provider)[0].body["messages"]
    shown = [message for message in kept if message in view]
    turns = f"{len(shown)} turns" if len(shown) > 1 else "turn"
    assert f'before your last {turns}, the first of which has: "{kept[0]["content"]}"' in asked["content"]


@pytest.mark.parametrize("top_level", [False, True])
def test_the_instruction_is_never_written_to_claudes_cache(provider, top_level):
    agent = caching_agent("anthropic", cache=not top_level, thinking="enabled", limit=2_000)
    agent.parameters |= {"cache_control": {"type": "ephemeral"}} if top_level else {}
    Billed(provider, "anthropic", agent=agent).until("compressed")
    (call,) = summaries(provider, "appended")
    assert (call.usage.writes, call.usage.read) == (0, provider.calls[call.number - 1].tokens)


def test_a_view_that_ends_in_a_system_message(provider):
    run = Billed(
        provider, "anthropic", agent=caching_agent("anthropic", "claude-opus-5-5", thinking="adaptive")
    )
    while not run.told("compressed"):
        run.agent.messages.append({"role": "system", "content": "Tokens are left."})
        run.agent._dialect.settle(run.agent.messages)  # noqa: SLF001
        run.turn()
    assert (methods(provider), provider.rejected, run.events[-1].cached) == (["appended"], [], True)


SCHEMA = {"type": "json_schema", "name": "a", "schema": {"type": "object"}}


@pytest.mark.parametrize(
    ("format", "fields"),
    [
        ("openai", {"tool_choice": "required"}),
        ("openai", {"response_format": {"type": "json_object"}}),
        ("responses", {"text": {"format": SCHEMA}}),
        ("responses", {"tools": [{"type": "web_search"}]}),
        ("anthropic", {"tool_choice": {"type": "any"}}),
        ("anthropic", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("gemini", {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}),
        ("gemini", {"tools": [{"googleSearch": {}}]}),
    ],
)
def test_a_request_that_forces_an_answer_or_runs_tools_gets_a_transcript(provider, format, fields):
    run = Billed(provider, format)
    run.agent.parameters |= fields
    assert not run.until("compressed").cached
    assert methods(provider) == ["transcript"]


@pytest.mark.parametrize(
    "agent",
    [
        lambda: caching_agent("anthropic", cache=False),
        lambda: caching_agent("anthropic", "claude-sonnet-4-5", thinking="enabled", limit=2_000),
    ],
)
def test_claude_with_no_markers_or_with_thinking_that_it_would_drop_gets_a_transcript(provider, agent):
    Billed(provider, "anthropic", agent=agent()).until("compressed")
    assert methods(provider) == ["transcript"]


@pytest.mark.parametrize(("format", "method"), [("anthropic", "transcript"), ("responses", "appended")])
def test_after_a_pause_only_a_cache_that_lives_on_is_used(provider, format, method):
    run = Billed(provider, format)
    for _ in range(8):
        run.turn()
    run.pause(310)
    run.session.compress(run.agent.request())
    assert methods(provider) == [method]


def test_a_zone_with_cleared_outputs_is_read_from_its_originals(provider):
    run = Billed(provider, "anthropic")
    for _ in range(8):
        run.turn()
    run.pause(4_000)
    run.until("compressed")
    assert (run.told("cleared"), methods(provider)) == (1, ["transcript"])
    assert run.agent.output_markers[0].encode() in summaries(provider)[0].raw


def test_a_view_that_leaves_no_room_for_the_answer_gets_a_transcript(provider):
    run = Billed(provider, "openai", window=6_000, soft=0.95, hard=1)
    run.until("compressed", output_chars=600)
    assert "appended" not in methods(provider)


@pytest.mark.parametrize(
    "reply",
    [
        Reply("<summary>A.</summary>", calls=[("read_file", {})]),
        "I will go on.",
        Raw(400, {"error": {"message": "no"}}),
    ],
)
@pytest.mark.broad
def test_a_fallback_is_no_failure_and_two_end_the_method(provider, format, reply):
    provider.appended_reply = reply
    run = Billed(provider, format, max_failures=1)
    run.until("compressed", 3)
    assert methods(provider) == ["appended", "transcript", "appended", "transcript", "transcript"]
    assert {event.kind for event in run.events} == {"started", "compressed"}


def test_an_outage_is_a_failure_with_no_second_call(provider):
    provider.appended_reply = Raw(529, {"error": {"message": "overloaded"}})
    assert Billed(provider, "anthropic").until("failed").reason == "error"
    assert methods(provider) == ["appended"]


def test_summaries_that_keep_missing_the_cache_end_the_method(provider):
    provider.cache.reported = False
    Billed(provider, "openai").until("compressed", 3)
    assert methods(provider) == ["appended", "appended", "transcript"]


def test_a_cache_that_the_agents_own_requests_miss_is_not_tried(provider):
    provider.cache.enabled = False
    Billed(provider, "anthropic").until("compressed")
    assert methods(provider) == ["transcript"]


def test_a_fold_is_not_used_once_a_message_that_its_summarizer_saw_is_edited(provider):
    run = Billed(provider, "openai")
    run.until("compressed")
    messages = run.agent.messages
    seen = messages.index(summaries(provider)[0].body["messages"][-2])
    assert "Summary number" in memory_of(
        run.session.prepare(run.agent.request() | {"messages": messages[: seen + 1]})
    )
    edited = [*messages[:seen], messages[seen] | {"content": "Erased."}]
    assert memory_of(run.session.prepare(run.agent.request() | {"messages": edited})) == ""


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("secret_in", ["system", "tools", "later"])
@pytest.mark.broad
def test_a_summary_that_saw_one_users_text_never_reaches_another(provider, secret_in, stored, tmp_path):
    provider.reply = lambda call: f"<summary>Saw {'SECRET' * (b'SECRET' in call.raw)}.</summary>"
    agent = caching_agent("anthropic")

    def ours(request):
        if secret_in == "later":  # after the cut, and before the end of the view that is repeated
            return json.loads(json.dumps(request).replace("MKT0011Z", "SECRET"))
        tools = [request["tools"][0] | {"description": "SECRET"}, *request["tools"][1:]]
        return request | ({"system": "SECRET"} if secret_in == "system" else {"tools": tools})

    with proxy(
        provider.url, window=20_000, store=f"sqlite:///{tmp_path}/s.db" if stored else "memory"
    ) as client:
        while b"Saw SECRET" not in b"".join(call.raw for call in turns(provider)[-1:]):
            post(client, agent, request=ours(agent.step(output_chars=4_000).request()))
            settle(client.relay)
        assert methods(provider) == ["appended"]
        first = len(provider.calls)
        for _ in range(3):
            post(client, agent)
            settle(client.relay)
            agent.step(output_chars=100)
    assert not any(b"SECRET" in call.raw for call in provider.calls[first:])


@pytest.mark.one_format
def test_it_is_the_default_in_the_transport_and_survives_a_restart(provider, format, tmp_path):
    provider.reply, agent = answer, caching_agent(format, tools=False, system=False)

    def take_turn():
        with backfold.http_client(window=20_000, store=f"sqlite:///{tmp_path}/s.db") as client:
            call = sdk_call(format, provider.url, client, is_async=False)
            while "previous_review_summary" not in text_of([c.body for c in turns(provider)[-1:]]):
                call(agent.step(output_chars=4_000).request(), False)
            call(agent.step().request(), False)

    take_turn()
    take_turn()
    assert methods(provider) == ["appended"]
    assert "Summary number" in text_of(messages_of(turns(provider)[-1].body))


def test_the_arguments_of_an_sdk_are_turned_into_a_body(provider):
    provider.reply, agent = answer, caching_agent("gemini")
    url, body = provider.url, agent.parameters
    config = {"system_instruction": "Be brief.", "tools": body["tools"], "temperature": 0, "http_options": {}}
    session = Session(window=20_000, summarizer=ModelSummarizer(f"gemini:{agent.model}", base_url=url))
    for _ in range(8):
        session.prepare(
            {"model": agent.model, "contents": agent.step(output_chars=4_000).messages[:], "config": config}
        )
    session.compress({"model": agent.model, "contents": agent.step().messages, "config": config})
    sent = summaries(provider, "appended")[0].body
    assert sent | {"contents": None} == {
        "contents": None,
        "system_instruction": {"parts": [{"text": "Be brief."}]},
        "tools": body["tools"],
        "generationConfig": {"temperature": 0},
    }


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}])
def test_an_upstream_that_demands_a_stream_gets_one(provider, fields):
    provider.reply, provider.chatgpt_login, agent = answer, True, caching_agent("responses")
    agent.parameters |= fields
    with proxy(provider.url, window=20_000) as client:
        for _ in range(14):
            post(client, agent.step(output_chars=4_000), stream=True)
            settle(client.relay)
    assert b"Summary number" in turns(provider)[-1].raw


@pytest.mark.parametrize(
    ("format", "model", "fields", "method"),
    [
        ("responses", "gpt-5.2", {}, "transcript"),
        ("responses", "gpt-5.2", {"reasoning": {"context": "all_turns"}}, "appended"),
        ("responses", "gpt-5.6-sol", {}, "appended"),
        ("responses", "gpt-5.6-sol", {"reasoning": {"context": "current_turn"}}, "transcript"),
        ("openai", "qwen3.5-plus", {}, "transcript"),
        ("openai", "qwen3.6-plus", {"preserve_thinking": True}, "appended"),
        ("openai", "glm-5", {"thinking": {"type": "enabled", "clear_thinking": False}}, "appended"),
        ("openai", "deepseek-v4-pro", {}, "appended"),
    ],
)
def test_a_model_that_would_drop_its_turns_reasoning_gets_a_transcript(
    provider, format, model, fields, method
):
    run = Billed(provider, format, agent=caching_agent(format, model, thinking=True))
    run.agent.parameters |= fields
    assert run.until("compressed").cached == (method == "appended")
    assert methods(provider) == [method]


def test_reasoning_that_the_user_has_already_answered_is_no_obstacle(provider):
    run = Billed(provider, "openai", agent=caching_agent("openai", "qwen3.5-plus", thinking=True))
    for _ in range(8):
        run.turn()
    run.turn(say="Go on.", output_chars=None)
    run.turn()
    assert run.session.compress(run.agent.request()).events[-1].cached


def test_a_server_that_takes_no_user_after_a_tool_gets_a_model_turn_between(provider):
    provider.host = "Mistral"
    assert Billed(provider, "openai", agent=caching_agent("openai", "devstral-2")).until("compressed").cached


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}])
def test_a_model_that_reasons_only_in_a_stream_is_asked_in_one(provider, fields):
    provider.host, provider.reply, agent = "DashScope", answer, caching_agent("openai", "qwen3-32b")
    agent.parameters |= fields
    with proxy(provider.url, window=20_000) as client:
        for _ in range(14):
            post(client, agent.step(output_chars=4_000), stream=True)
            settle(client.relay)
    assert b"Summary number" in turns(provider)[-1].raw
    assert summaries(provider)[-1].body["stream_options"] == {"include_usage": True}


@pytest.mark.parametrize("way", ["middleware", "transport"])
@pytest.mark.parametrize("cloud", ["Bedrock", "Vertex"])
def test_a_streaming_agent_on_a_cloud_pays_for_one_summary(cloud, way, monkeypatch, tmp_path):
    offline(monkeypatch, tmp_path)
    agent, options = caching_agent("anthropic"), {"api_key": KEY} if cloud == "Bedrock" else {}
    if way == "middleware":
        options["middleware"] = [BackfoldMiddleware(window=20_000)]
    else:
        options["http_client"] = backfold.http_client(window=20_000)
    with Cloud(reply=answer) as provider, claude_client(cloud, provider.url, **options) as sdk:
        while not any(b"Summary number" in call.raw for call in turns(provider)[-1:]):
            list(sdk.messages.create(**agent.step(output_chars=4_000).request(), stream=True))
    assert (methods(provider), provider.denied) == (["appended"], [])


def test_gemini_keeps_an_output_limit_that_its_thinking_needs(provider):
    run, config = (
        Billed(provider, "gemini"),
        {"maxOutputTokens": 65_536, "thinkingConfig": {"thinkingBudget": 32_768}},
    )
    run.agent.parameters["generationConfig"] = config
    run.until("compressed")
    assert summaries(provider, "appended")[0].body["generationConfig"] == config


@pytest.mark.parametrize(
    "system",
    [
        ["Be brief."],
        {"text": "Be brief."},
        [types.Part(text="Be brief.")],
        {"parts": [{"text": "Be brief."}]},
    ],
)
def test_geminis_system_instruction_is_sent_as_a_content(provider, system):
    provider.reply, agent = answer, caching_agent("gemini").run(8, output_chars=4_000)
    fixed = {"model": agent.model, "config": {"system_instruction": system, "service_tier": "flex"}}
    session = Session(
        window=50_000, summarizer=ModelSummarizer(f"gemini:{agent.model}", base_url=provider.url)
    )
    session.prepare(fixed | {"contents": agent.messages[:]})
    session.compress(fixed | {"contents": agent.step().messages})
    assert (methods(provider), provider.rejected) == (["appended"], [])
    assert provider.calls[0].body["system_instruction"]["parts"] == [{"text": "Be brief."}]


@pytest.mark.parametrize(("thinking", "wanted"), [(False, ["appended"] * 3), (True, ["transcript"] * 3)])
def test_ollama_goes_on_with_follow_ups_that_it_reads_from_its_cache(thinking, wanted):
    agent = Agent("ollama", plain=True, tools=True, thinking=thinking)
    agent.parameters["options"] = {"num_ctx": 20_000}
    with Ollama(reply=lambda call: Reply(answer(call), cached=call.tokens)) as server:
        session = Session(summarizer=ModelSummarizer(f"ollama:{agent.model}", base_url=server.url))
        while len(summaries(server)) < 3:
            session.prepare(agent.step(output_chars=4_000).request())
            assert session.wait(20)
    assert methods(server) == wanted
