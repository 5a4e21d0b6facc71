"""The OpenAI Agents SDK: a filter for `RunConfig.call_model_input_filter`."""

from __future__ import annotations

import asyncio
import inspect
import json
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, Self, Unpack

from backfold import SummaryRequest
from backfold.integrations import _translator as build
from backfold.integrations import missing
from backfold.integrations._adapter import Adapter, ModelCall, Who
from backfold.integrations._settings import beside_model, settings_for_summaries
from backfold.integrations._translator import BlockTranslator, Native, Translated
from backfold.providers import RESPONSES, usage_of
from backfold.providers.plain import Json, get
from backfold.providers.rejections import rejection
from backfold.providers.replies import Usage
from backfold.recall.answering import BAD_ARGUMENTS
from backfold.session.sessions import FrontSettings
from backfold.summarizers.answers import finished
from backfold.summarizers.request import Summarizer

try:
    import agents
    from agents.models import get_default_model
    from agents.run import CallModelData, ModelInputData
    from agents.tool_context import ToolContext
except ImportError as error:
    raise missing("openai-agents", error) from error

__all__ = ["BackfoldFilter"]

_ORIGINAL = "backfold_original"  # the attribute in which a copy of a model has that model
_FETCHES = ("_fetch_response", "_fetch_chat_response")  # the second is any-llm's
_OPENAIS = frozenset({agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel})


@dataclass(frozen=True)
class _FilteredCall:
    agent: agents.Agent[Any]
    context: object
    mcp_tools: list[agents.Tool]
    call: ModelCall
    recall: Callable[[str], str]
    translator: ClaudeTurns | Items
    sent: ModelInputData  # the SDK reads its `input` anew for each attempt


# The SDK tells a filter nothing about its run, but a turn's hooks and tools inherit the filter's context.
_TURN: ContextVar[_FilteredCall | None] = ContextVar("backfold_turn", default=None)


class BackfoldFilter(agents.RunHooks[Any]):
    """Keeps what is sent to the model inside its window. Results and sessions keep every item.

    Give it as a run's `call_model_input_filter`, and as its `hooks` to anchor the count on real usage. With
    its `retry_policy` in the model's retry settings, an overflow is retried with a smaller view.

    Args:
        window: Tokens. None looks the agent's model up.
        summarizer: A `Model`, or anything that `backfold.Session` takes.
        sessions: A `backfold.Sessions`, whose conversations and settings are used.
        owner: Gives a run's owner from its `context`.

    The other arguments are those of `backfold.Session`. A store holds runs that use `for_session`.

    Attributes:
        recall_tool: The `recall` tool, for an agent's `tools`.
    """

    def __init__(
        self,
        *,
        summarizer: agents.Model | str | Summarizer | None = None,
        owner: Callable[[Any], object] | None = None,
        **settings: Unpack[FrontSettings],
    ) -> None:
        self._model = summarizer if isinstance(summarizer, agents.Model) else None
        if isinstance(summarizer, agents.Model):
            summarizer = _summarizer(summarizer, {})
        self._adapter = Adapter(summarizer, owner, settings)
        self._id: str | None = None
        tool = self._adapter.recall_tool
        self.recall_tool = agents.FunctionTool(
            tool["name"], tool["description"], tool["input_schema"], _recall
        )

    def for_session(self, session: agents.Session) -> Self:
        """This filter, for the runs of one of the SDK's sessions, whose id names them in the store."""
        bound: Self = copy(self)
        bound._id = session.session_id
        return bound

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        agent, given, last = data.agent, data.model_data, _TURN.get()
        if last and last.agent is agent:  # listing MCP tools costs a round trip to each server
            mcp_tools = last.mcp_tools
        else:
            mcp_tools = await agent.get_mcp_tools(agents.RunContextWrapper(data.context))
        model, limit = _name(agent.model), agent.model_settings.max_tokens
        envelope: Json = {"model": model, "tools": _definitions(agent, mcp_tools)}
        translator = ClaudeTurns() if "claude" in model else Items(RESPONSES)
        sources = translator.split(given.input)
        if isinstance(translator, Items):
            envelope |= {"instructions": given.instructions, "max_output_tokens": limit}
        else:
            thinks = any(item.get("type") == "reasoning" for item in given.input)
            thinking = {"type": "enabled"} if thinks else None
            envelope |= {"system": given.instructions, "max_tokens": limit, "thinking": thinking}
        who = Who(self._id, self._adapter.owner_of(data.context))
        call = self._adapter.call(translator, who, sources, envelope, None)
        if self._model is not None:
            call.summarizer = _summarizer(self._model, _settings(self._model, agent))
        elif call.summarizer:
            call.summarizer = beside_model(call.summarizer, *_as_run(agent))
        view = await call.aprepare()
        if call.resumed and envelope.get("thinking") and [event.kind for event in view.events] == ["started"]:
            # The thinking may be signed over a lost fold. The run may have no retry policy, so fold now.
            call.fold_now = True
            view = await call.aprepare()
        recall = partial(self._adapter.recall, translator, who, sources)
        sent = ModelInputData(translator.items(call.messages(view)), given.instructions)
        _TURN.set(_FilteredCall(agent, data.context, mcp_tools, call, recall, translator, sent))
        return sent

    async def retry_policy(self, context: agents.RetryPolicyContext) -> agents.RetryDecision:
        """A policy for `ModelRetrySettings`. It retries, with another view, the errors that one can cure."""
        turn = _TURN.get()
        ours = turn and turn.call.adapter is self._adapter and not context.stateful_request
        if not (turn and ours and turn.call.may_retry(context.error)):
            return agents.RetryDecision(retry=False)
        view = await turn.call.aprepare()
        items: list[Any] = without_repeats(turn.translator.items(turn.call.messages(view)))
        turn.sent.input = items
        return agents.RetryDecision(retry=True, delay=0)

    @staticmethod
    def for_streams(model: agents.Model) -> agents.Model:
        """A copy of a Responses model, with which `retry_policy` works in streamed runs too.

        There an overflow comes as an event, and the SDK asks a policy only about what a model raises.
        """
        raising = copy(model)

        async def stream_response(*arguments: Any, **named: Any) -> AsyncIterator[Any]:
            events: Any = type(model).stream_response(raising, *arguments, **named)
            async with aclosing(events):
                async for event in events:
                    if event.type in ("response.failed", "error") and rejection(event):
                        error = event.response.error if event.type == "response.failed" else event
                        raise agents.ModelBehaviorError(f"The model's stream failed: {error}")
                    yield event

        vars(raising).update({"stream_response": stream_response, _ORIGINAL: model})
        return raising

    async def on_llm_end(
        self, context: agents.RunContextWrapper[Any], agent: agents.Agent[Any], response: agents.ModelResponse
    ) -> None:
        turn, usage = _TURN.get(), response.usage
        if turn and turn.agent is agent:
            attempts = usage.request_usage_entries  # the total includes retries
            last = attempts[-1] if attempts else usage
            tokens, cached = last.input_tokens, last.input_tokens_details.cached_tokens
            reply = {"usage": {"input_tokens": tokens, "total_tokens": tokens}, "output": response.output}
            prompt = usage_of(reply).prompt  # 0 where the usage does not measure our view
            turn.call.answered(Usage(prompt, cached, last.output_tokens))


async def _recall(context: ToolContext[Any], arguments: str) -> str:
    turn = _TURN.get()
    filtered = context.run_config and context.run_config.call_model_input_filter
    # A task keeps the last turn of an earlier run, which may have been somebody else's.
    if not (turn and filtered and turn.agent is context.agent and turn.context is context.context):
        return "Nothing was folded in this run: every earlier message is in view."
    try:
        query = json.loads(arguments)["query"]
    except (ValueError, LookupError, TypeError):  # the model's mistake, so the model is told
        return BAD_ARGUMENTS
    return await asyncio.to_thread(turn.recall, str(query))


def _definitions(agent: agents.Agent[Any], mcp_tools: list[agents.Tool]) -> list[Json]:
    tools = [
        build.tool(tool.name, getattr(tool, "description", None), getattr(tool, "params_json_schema", None))
        for tool in (*agent.tools, *mcp_tools)
        if getattr(tool, "is_enabled", True)
    ]
    for target in agent.handoffs:
        handoff = target if isinstance(target, agents.Handoff) else agents.handoff(target)
        tools.append(build.tool(handoff.tool_name, handoff.tool_description, handoff.input_json_schema))
    output: Any = agent.output_type
    if output not in (None, str):
        schema = output if isinstance(output, agents.AgentOutputSchemaBase) else _output_schema(output)
        if not schema.is_plain_text():
            tools.append(build.tool("output", None, schema.json_schema()))
    return tools


@lru_cache(256)
def _output_schema(output_type: type) -> agents.AgentOutputSchemaBase:
    return agents.AgentOutputSchema(output_type, strict_json_schema=False)


def _run_config() -> agents.RunConfig | None:
    """The SDK does not give a filter the run's settings, but the function that calls the filter has them."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith("agents."):
            config = frame.f_locals.get("run_config")
            if isinstance(config, agents.RunConfig):
                return config
        frame = frame.f_back
    return None


def _as_run(agent: agents.Agent[Any]) -> tuple[object, Json]:
    """The agent's model and settings, with what the run overrides."""
    config = _run_config()
    model = (config and config.model) or agent.model
    settings = agent.model_settings.resolve(config.model_settings if config else None)
    return getattr(model, _ORIGINAL, model), vars(settings)


def _settings(summarizer: agents.Model, agent: agents.Agent[Any]) -> Json:
    """What a summary inherits. A model that is only named is taken to be at the summarizer's provider."""
    model, given = _as_run(agent)
    kinds = {type(summarizer), type(model)}
    settings: Json = {}
    if not isinstance(model, agents.Model) or len(kinds) == 1 or kinds == _OPENAIS:
        own_model = getattr(summarizer, _ORIGINAL, summarizer) is model
        settings = settings_for_summaries(given, own_model=own_model)
    # The Responses API stores a call unless it is told not to.
    return {"store": False} | settings if isinstance(summarizer, agents.OpenAIResponsesModel) else settings


def _summarizer(model: agents.Model, settings: Json) -> Summarizer:
    async def summarize(request: SummaryRequest) -> str:
        stop_reasons: list[object] = []
        try:
            reply = await _noting(model, stop_reasons).get_response(
                system_instructions=request.instructions,
                input=request.transcript,
                model_settings=agents.ModelSettings(**settings),
                tools=[],
                output_schema=None,
                handoffs=[],
                tracing=agents.ModelTracing.DISABLED,
                previous_response_id=None,
                conversation_id=None,
                prompt=None,
            )
        except agents.ModelBehaviorError as error:
            # The SDK raises this for an answer that stopped early, and only the message has the reason.
            finished("", *re.findall(r"(?<=reason=')\w+|(?<=status=)incomplete", str(error)))
            raise
        parts: list[Any] = [part for item in reply.output if item.type == "message" for part in item.content]
        text = "".join(getattr(part, "text", "") for part in parts)
        statuses = (getattr(item, "status", None) for item in reply.output)
        return finished(text, *stop_reasons, *statuses, *(part.type for part in parts))

    summarize.__name__ = _name(model) or type(model).__name__
    return summarize


def _noting(model: agents.Model, stop_reasons: list[object]) -> agents.Model:
    """The SDK drops a chat completion's stop reason, so a copy of the model notes it as it is fetched."""
    name = next((name for name in _FETCHES if hasattr(model, name)), None)
    if name is None or isinstance(model, agents.OpenAIResponsesModel):
        return model

    async def fetch(*arguments: Any, **named: Any) -> Any:
        completion = await getattr(model, name)(*arguments, **named)
        stop_reasons.append(get(completion, "choices", 0, "finish_reason"))
        return completion

    noting = copy(model)
    setattr(noting, name, fetch)
    return noting


def _name(model: str | agents.Model | None) -> str:
    name = get_default_model() if model is None else getattr(model, "model", model)
    return name if isinstance(name, str) else ""


# The rest of this file translates the SDK's input items, which are in the Responses format for any model.


class ClaudeTurns(BlockTranslator):
    """For Claude, whose thinking has its own rules. A source is a model turn's items, or one other item."""

    def split(self, items: Sequence[Any]) -> list[Any]:
        turns: list[list[Json]] = []
        for generated, group in groupby(items, _generated):
            run = list(group)
            if generated:
                turns.append(run)
            else:
                turns += [[item] for item in run]
        return turns

    def items(self, sources: list[Any]) -> list[Any]:
        return [item for turn in sources for item in turn]

    def read(self, source: list[Json]) -> tuple[str, list[Json]]:
        first = source[0]
        if _generated(first):
            return "assistant", [_said(item) for item in source]
        if "call_id" in first:
            return "user", [build.result(first["call_id"], _blocks(first.get("output")))]
        role = "system" if first.get("role") in ("system", "developer") else "user"
        return role, _blocks(first.get("content"))

    def edited(self, source: list[Json], before: list[Json], after: list[Json]) -> list[Json]:
        first = source[0]
        if _generated(first):
            return build.merged(source, before, after, lambda text: {"role": "assistant", "content": text})
        if "call_id" in first:
            return [first | {"output": after[0]["content"]}]
        if isinstance(first["content"], str):
            return [first | {"content": build.joined(after)}]
        content = build.merged(
            first["content"], before, after, lambda text: {"type": "input_text", "text": text}
        )
        return [first | {"content": content}]

    def user_message(self, text: str) -> list[Json]:
        return [{"role": "user", "content": text}]


class Items(Native):
    """For every other model: a session reads and edits the items as they are."""

    def split(self, items: Sequence[Any]) -> list[Any]:
        return list(items)

    def items(self, sources: list[Any]) -> list[Any]:
        return sources

    def entry(self, source: Json, index: int) -> Translated:
        return Translated(source, None, source, source.get("type") != "reasoning" and _generated(source))

    def mark(self, message: Json) -> object:
        return message.get("call_id"), _text(message.get("content"))


def without_repeats(items: Sequence[Json]) -> list[Json]:
    """The SDK does this to what a filter returns, but not to the input of a retry."""
    found: dict[object, Json] = {}
    for at, item in enumerate(items):
        name = item.get("call_id") or item.get("id")
        # Chat Completions models give every item the same made-up id.
        unique = name and name != "__fake_id__" and "role" not in item
        found[(item.get("type"), name) if unique else at] = item
    return list(found.values())


def _generated(item: Json) -> bool:
    kind = item.get("type") or ""
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _said(item: Json) -> Json:
    if item.get("type") == "reasoning":
        return build.thinking(_text(item.get("content") or item.get("summary")))
    if "call_id" in item:
        return build.call(item["call_id"], item.get("name"), item.get("arguments"))
    return build.text(_text(item.get("content")))


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(p.get("text") or "" for p in content or ())


def _blocks(content: Any) -> list[Json]:
    if not isinstance(content, list):
        return [build.text(str(content or ""))]
    return [build.text(piece["text"]) if "text" in piece else _media(piece) for piece in content]


def _media(piece: Json) -> Json:
    places = (piece.get(key) for key in ("image_url", "file_data", "file_url", "file_id"))
    url = next((place for place in places if isinstance(place, str)), "")
    mime = "image" if piece.get("type") == "input_image" else "file"
    return build.media(mime, url=url, name=piece.get("filename"))
