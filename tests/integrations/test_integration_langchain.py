"""What is particular to LangChain."""

import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core import exceptions
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel, Field
from support.errands import RULE, SUMMARY, Errand, password, read
from support.frameworks import IMAGE_URL, LangChain, serving
from support.summarizers import Recorder

from backfold import ContextOverflowError, Policy
from backfold.integrations.langchain import BackfoldMiddleware, Messages

THREAD = {"configurable": {"thread_id": 7}}


def middleware(**options):
    return BackfoldMiddleware(**{"window": 5000, "policy": Policy(soft=0.8)} | options)


def history(name, rounds=10):
    messages = [HumanMessage(RULE)]
    for number in range(rounds):
        shelf = f"run{name}shelf{number}"
        messages.append(AIMessage("", tool_calls=[{"id": shelf, "name": "read", "args": {"shelf": shelf}}]))
        messages.append(ToolMessage(read(shelf), tool_call_id=shelf))
    return messages


def spy(seen):
    @wrap_model_call
    def record(request, handler):
        seen.append(request.messages)
        return handler(request)

    return record


def test_untouched_messages_are_the_states_own_and_edited_ones_keep_their_fields():
    seen, messages = [], history(1)
    messages[0].id, messages[0].name = "opening", "ada"
    with serving(None):
        agent = create_agent(LangChain.model("openai"), [read], middleware=[middleware(), spy(seen)])
        state = agent.invoke({"messages": messages})["messages"]
    opening, *rest = seen[0]
    assert (opening.id, opening.name, state[0].content) == ("opening", "ada", RULE)
    assert opening.content.startswith(f"{RULE}\n\n<previous_review_summary>")
    assert rest and list(map(id, rest)) == list(map(id, state[-len(rest) - 1 : -1]))


def test_a_warm_turn_reads_only_what_is_new_or_changed(monkeypatch):
    translator, messages, read_again = Messages(), history(1), []
    known = translator.entries(messages[:-2])
    messages[2].content = "[redacted]"
    monkeypatch.setattr(translator, "read", lambda message: read_again.append(message) or ("user", []))
    translator.entries(messages, known)
    assert read_again == [messages[2], *messages[-2:]]


def test_results_in_anthropics_own_blocks_are_cleared():
    messages = history(1)
    for at in range(2, len(messages), 2):
        result = {
            "type": "tool_result",
            "tool_use_id": messages[at].tool_call_id,
            "content": messages[at].content,
        }
        messages[at] = HumanMessage([result])
    with serving(None, 5000) as provider:
        backfold = middleware(summarizer=Recorder("error"))
        create_agent(LangChain.model("anthropic"), [read], middleware=[backfold]).invoke(
            {"messages": messages}
        )
    assert provider.rejected == [] and b"was cleared" in provider.calls[0].raw


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.bind(seed=1).with_retry(),
        lambda model: model | StrOutputParser(),
    ],
)
def test_the_summarizer_is_the_object_that_was_given_however_it_is_wrapped(wrap):
    seen, summarizer = [], FakeListChatModel(responses=[SUMMARY] * 99)
    chain = [middleware(summarizer=wrap(summarizer), recall=False), spy(seen)]
    create_agent(FakeListChatModel(responses=["Done"]), middleware=chain).invoke({"messages": history(1)})
    assert SUMMARY in seen[0][0].text and summarizer.i > 0


def test_an_overflow_in_any_words_is_known_by_its_class():
    @wrap_model_call
    def refuse(request, handler):
        if len(request.messages) == 21:
            raise exceptions.ContextOverflowError("Too much.")
        return handler(request)

    chain = [middleware(window=100_000, recall=False), refuse]
    agent = create_agent(FakeListChatModel(responses=["Done"]), middleware=chain)
    assert agent.invoke({"messages": history(1)})["messages"][-1].text == "Done"


def test_no_callback_hears_the_summarizer():
    class Listener(BaseCallbackHandler):
        def on_llm_end(self, response, **named):
            heard.append(response.generations[0][0].text)

    heard = []
    with serving(Errand(0)) as provider:
        model = LangChain.model("openai", callbacks=[Listener()])
        agent = create_agent(model, [read], middleware=[middleware(summarizer=model)])
        agent.invoke({"messages": history(1)}, {"callbacks": [Listener()]})
    assert SUMMARY.encode() in provider.calls[-1].raw and set(heard) == {"", "Done"}


@pytest.mark.parametrize("format", ["anthropic", "responses"])
def test_standard_content_blocks(format):
    with serving(Errand(8, thinks="always"), 5000) as provider:
        model = LangChain.model(format, output_version="v1")
        caching = AnthropicPromptCachingMiddleware(unsupported_model_behavior="ignore")
        create_agent(model, [read], middleware=[caching, middleware()]).invoke({"messages": [RULE]})
    assert provider.rejected == [] and b"previous_review_summary" in provider.calls[-1].raw


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": IMAGE_URL.partition(",")[2], "mime_type": "image/gif"},
        {"type": "image", "url": IMAGE_URL},
        {"type": "image_url", "image_url": {"url": IMAGE_URL}},
        {"type": "image", "source": {"type": "base64", "data": IMAGE_URL.partition(",")[2]}},
    ],
)
def test_an_image_in_a_tool_result_is_not_counted_as_text(block):
    events, messages = [], history(1, rounds=1)
    messages[-1].content = [block]
    with serving(None) as provider:
        backfold = middleware(window=1500, on_event=events.append)
        create_agent(LangChain.model("anthropic"), [read], middleware=[backfold]).invoke(
            {"messages": messages}
        )
    assert (events, provider.rejected) == ([], [])


@pytest.mark.parametrize("config", [{}, THREAD])
def test_a_note_that_another_middleware_adds_to_each_request_costs_no_summary(config):
    @wrap_model_call
    def remind(request, handler):
        note = HumanMessage(f"There are {len(request.messages)} messages.")
        return handler(request.override(messages=[*request.messages, note]))

    summarizer = Recorder()
    with serving(Errand(1)) as provider:
        stack = [remind, middleware(summarizer=summarizer, window=8000)]
        create_agent(LangChain.model("openai"), [read], middleware=stack).invoke(
            {"messages": history(1, 12)}, config
        )
    assert len(provider.calls) == 3 and len(set(summarizer.requests)) == len(summarizer.requests) > 0
    assert password(1).encode() in provider.calls[-1].raw


def test_each_model_of_a_conversation_keeps_its_own_window_and_fold():
    @wrap_model_call
    def alternate(request, handler):
        return handler(request.override(model=models[len(provider.calls) % 2]))

    events = []
    with serving(Errand(2)) as provider:
        models = [LangChain.model("openai", profile={"max_input_tokens": size}) for size in (7000, 100_000)]
        stack = [alternate, middleware(window=None, on_event=events.append)]
        create_agent(models[0], [read], middleware=stack).invoke({"messages": history(1)})
    assert [b"previous_review_summary" in call.raw for call in provider.calls] == [True, False] * 2
    assert [event.kind for event in events] == ["started", "compressed"]
    assert f"shelf 2 is {password(1)}" in provider.calls[-1].body["messages"][-1]["content"]


def test_recall_works_when_a_restart_comes_between_its_call_and_its_answer():
    saver = InMemorySaver()
    with serving(Errand(0)) as provider:
        for state, pause in (({"messages": history(1)}, ["tools"]), (None, [])):
            agent = create_agent(
                LangChain.model("openai"), [read], middleware=[middleware()], checkpointer=saver
            )
            result = agent.invoke(state, THREAD, interrupt_before=pause)
    assert provider.rejected == [] and f"shelf 2 is {password(1)}" in result["messages"][-2].content


def test_conversations_with_the_same_examples_cannot_recall_each_other():
    examples = [HumanMessage("Hello."), AIMessage("Hello! What shall I read?")]
    with serving(Errand(0)):
        agent = create_agent(LangChain.model("openai"), [read], middleware=[middleware()])
        for name in (1, 2):
            found = agent.invoke({"messages": examples + history(name)})["messages"][-2].content
    assert password(2) in found and password(1) not in found


def test_the_longest_unused_conversation_is_forgotten(monkeypatch):
    monkeypatch.setattr("backfold.session.pool.MOST_BYTES", 2.5 * 2_600 * len(history(1)))
    events, written = [], []
    with serving(None):
        agent = create_agent(
            LangChain.model("openai"), [read], middleware=[middleware(on_event=events.append)]
        )
        for name in (1, 2, 1, 3, 1, 2):
            events.clear()
            agent.invoke({"messages": history(name)})
            written.append(bool(events))
    assert written == [True, True, False, True, False, True]


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy, lambda schema: schema])
def test_the_schema_of_a_structured_answer_counts(strategy):
    class Report(BaseModel):
        text: str = Field(description=read("run0shelf1") * 10)

    with serving(None), pytest.raises(ContextOverflowError):
        agent = create_agent(
            LangChain.model("openai"), middleware=[middleware()], response_format=strategy(Report)
        )
        agent.invoke({"messages": [RULE]})


def test_history_that_the_server_holds_passes_through_and_recall_can_be_left_out(caplog):
    seen, messages = [], history(1)
    with serving(None) as provider:
        model = LangChain.model("responses", use_previous_response_id=True)
        create_agent(model, middleware=[middleware(recall=False), spy(seen)]).invoke({"messages": messages})
    assert seen == [messages] and not provider.calls[0].body.get("tools")
    assert caplog.text.count("the server holds its history") == 1


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("config", [None, THREAD], ids=["no id", "id"])
def test_a_rewind_costs_no_summary_and_keeps_the_originals(config, stored, sqlite):
    summarizer, messages = Recorder(), history(1, 30)
    with serving(None) as provider:
        backfold = middleware(summarizer=summarizer, store=sqlite if stored else None)
        agent = create_agent(LangChain.model("openai"), [read], middleware=[backfold])
        for end in range(3, len(messages) + 1, 2):
            agent.invoke({"messages": messages[:end]}, config)
        calls, provider.reply = len(summarizer.requests), Errand(0)
        rewound = agent.invoke({"messages": [*messages[:-2], HumanMessage("Try another way.")]}, config)
    assert len(summarizer.requests) == calls > 3 and b"Summary number" in provider.calls[-1].raw
    assert f"shelf 2 is {password(1)}" in rewound["messages"][-2].content


@pytest.mark.parametrize("config", [None, THREAD], ids=["no id", "id"])
def test_a_history_that_is_trimmed_on_every_turn_stops_buying_summaries(config):
    summarizer, events, messages = Recorder(), [], history(1, 40)
    with serving(None):
        backfold = middleware(summarizer=summarizer, on_event=events.append)
        agent = create_agent(LangChain.model("openai"), [read], middleware=[backfold])
        for end in range(3, len(messages) + 1, 2):
            agent.invoke({"messages": [messages[0], *messages[1:end][-20:]]}, config)
    assert 0 < len(summarizer.requests) <= 8
    assert [event.reason for event in events if event.kind == "unused"] == ["drops_rounds"]


def test_a_summary_of_one_runs_system_note_stays_out_of_anothers_view():
    first, *rest = history(1)
    with serving(None) as provider:
        backfold = middleware(
            summarizer=lambda request: f"Seen: {re.findall('SECRET_.', request.transcript)}"
        )
        agent = create_agent(LangChain.model("openai"), [read], middleware=[backfold])
        for name in "AB":
            agent.invoke({"messages": [first, *rest[:2], SystemMessage(f"SECRET_{name}"), *rest[2:]]})
    assert [set(re.findall(b"SECRET_.", call.raw)) for call in provider.calls] == [
        {b"SECRET_A"},
        {b"SECRET_B"},
    ]
