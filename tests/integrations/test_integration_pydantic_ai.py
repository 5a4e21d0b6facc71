"""What is particular to Pydantic AI."""

import asyncio
import threading
from copy import deepcopy

import pytest
from pydantic_ai import Agent, BinaryContent, ModelRetry
from pydantic_ai import messages as m
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from support.errands import RULE, SUMMARY, Errand, password, read
from support.frameworks import IMAGE, PydanticAI, serving
from support.fronts import turns
from support.provider import Reply
from support.summarizers import PATIENCE, Recorder

from backfold import Policy
from backfold.integrations.pydantic_ai import BackfoldCapability


def capability(**options):
    return BackfoldCapability(**{"window": 5000, "policy": Policy(soft=0.8)} | options)


def history(rounds=10):
    messages = [m.ModelRequest([m.SystemPromptPart("Be brief."), m.UserPromptPart(RULE)], metadata={"a": 1})]
    for number in range(rounds):
        shelf = f"run1shelf{number}"
        messages.append(m.ModelResponse([m.ToolCallPart("read", {"shelf": shelf}, shelf)]))
        messages.append(m.ModelRequest([m.ToolReturnPart("read", read(shelf), shelf)]))
    return messages


def sent_and_kept(messages, **options):
    """What the hook after ours is given, and the run's history at that moment."""
    seen = []

    def record(ctx, request_context):
        seen.append((request_context.messages, list(ctx.messages)))
        return request_context

    capabilities = [capability(**options), Hooks(prepare_model_request=record)]
    with serving(None) as provider:
        agent = Agent(PydanticAI.model("openai"), tools=[read], capabilities=capabilities)
        agent.run_sync("Go on.", message_history=messages)
    assert provider.rejected == []
    return seen[0]


def test_untouched_messages_are_the_runs_own_and_edited_ones_keep_their_fields():
    messages = history()
    before = deepcopy(messages)
    (opening, *rest), kept = sent_and_kept(messages)
    assert messages == before and opening.metadata == {"a": 1} and opening.parts[0] is kept[0].parts[0]
    assert opening.parts[1].content.startswith(f"{RULE}\n\n<previous_review_summary>")
    assert rest and all(any(message is own for own in kept) for message in rest[:-1])


def test_a_part_that_changes_the_tools_outlives_its_round():
    messages, delta = history(), m.ToolAvailabilityDeltaPart(tools_added=["read"])
    messages[2].parts.append(delta)
    sent, _ = sent_and_kept(messages)
    assert sent[1].parts == [delta] and len(sent) < 10


def test_the_memory_text_gets_a_message_of_its_own_where_no_prompt_is_frozen():
    sent, _ = sent_and_kept(history(), policy=Policy(frozen_messages=0))
    assert [part.part_kind for message in sent[:2] for part in message.parts] == [
        "system-prompt",
        "user-prompt",
    ]
    assert sent[1].parts[0].content.startswith("<previous_review_summary>")


def test_structured_results_and_files_are_cleared():
    messages = history()
    for request in messages[2::2]:
        part = request.parts[0]
        part.content = [{"lines": part.content.splitlines()}, BinaryContent(IMAGE, media_type="image/gif")]
    sent, _ = sent_and_kept(messages, summarizer=Recorder("error"))
    assert sent[2].parts[0].content.startswith("[Tool output was cleared")
    assert (sent[2].parts[0].tool_call_id, len(messages[2].parts[0].content)) == ("run1shelf0", 2)


def test_retry_feedback_is_not_taken_for_the_users_words():
    summarizer, errand = Recorder(), Errand(8)
    with serving(errand, 5000) as provider:
        provider.script.extend(["Too soon", Reply(calls=[("missing", {})])])
        agent = Agent(
            PydanticAI.model("openai"), tools=[read], capabilities=[capability(summarizer=summarizer)]
        )

        @agent.output_validator
        def finished(text):
            if text != "Done":
                raise ModelRetry("Keep going.")
            return text

        agent.run_sync(RULE)
    assert provider.rejected == [] and "Keep going." in summarizer.read
    assert "Keep going." not in provider.calls[-1].body["messages"][0]["content"]


def test_parallel_runs_from_one_history_stay_apart():
    abreast = threading.Barrier(2, timeout=PATIENCE)
    errand = Errand(8, before=lambda run, step: abreast.wait())

    async def both():
        start = (await agent.run("Hello.")).all_messages()
        await asyncio.gather(*(agent.run(RULE, message_history=start) for _ in range(2)))

    with serving(errand, 5000) as provider:
        provider.script.append("Hello!")
        agent = Agent(PydanticAI.model("openai"), tools=[read], capabilities=[capability()])
        asyncio.run(both())
    for run, other in ((1, 2), (2, 1)):
        found = errand.last[run].body["messages"][-1]["content"]
        assert password(run) in found and password(other) not in found


def test_an_overflow_in_any_words_is_known_by_its_class():
    def answer(messages, info):
        if len(messages) >= 21:
            raise ModelContextWindowExceededError("function", "Too much.")
        return m.ModelResponse([m.TextPart("Done")])

    agent = Agent(FunctionModel(answer), capabilities=[capability(window=100_000)])
    assert agent.run_sync("Go on.", message_history=history()).output == "Done"


def test_a_fallback_model_may_think():
    model = FallbackModel(FunctionModel(lambda messages, info: m.ModelResponse([m.TextPart("Done")])))
    agent = Agent(model, model_settings={"thinking": True}, capabilities=[capability()])
    assert agent.run_sync("Go on.", message_history=history()).output == "Done"


def test_summaries_are_no_part_of_the_runs_usage():
    with serving(Errand(0)) as provider:
        model = PydanticAI.model("openai")
        agent = Agent(model, tools=[read], capabilities=[capability(summarizer=model)])
        usage = agent.run_sync("Go on.", message_history=history()).usage
    assert SUMMARY.encode() in provider.calls[-1].raw
    assert usage.input_tokens == sum(call.tokens for call in turns(provider))


@pytest.mark.parametrize("settings", [{}, {"openai_conversation_id": "conv_1"}])
def test_history_that_the_server_holds_passes_through_and_recall_can_be_left_out(settings, caplog):
    with serving(None) as provider:
        agent = Agent(PydanticAI.model("responses"), capabilities=[capability(recall=False)])
        agent.run_sync("Go on.", message_history=history(), model_settings=settings)
    assert (b"previous_review_summary" in provider.calls[0].raw) == (not settings)
    assert ("the server holds its history" in caplog.text) == bool(settings)
    assert not provider.calls[0].body.get("tools")
