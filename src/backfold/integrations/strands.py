"""Strands Agents: a plugin. Its messages are Bedrock Converse's, whichever model reads them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from copy import copy
from typing import Any, Unpack

from backfold import SummaryRequest
from backfold.errors import SettingError
from backfold.integrations import missing
from backfold.integrations._adapter import Adapter, ModelCall, Who, described
from backfold.integrations._settings import beside_gemini, beside_litellm, beside_url, settings_for_summaries
from backfold.integrations._translator import Native
from backfold.providers import CONVERSE
from backfold.providers.endpoint import server_of
from backfold.providers.plain import Json, get, own, positive
from backfold.providers.replies import Usage
from backfold.session.sessions import FrontSettings
from backfold.summarizers.answers import finished
from backfold.summarizers.model import ModelSummarizer, beside
from backfold.summarizers.request import Summarizer

try:
    from strands import Agent, ToolContext, tool
    from strands.agent.conversation_manager import NullConversationManager
    from strands.middleware import InvokeModelContext, InvokeModelStage, ModelStopReason, TypedEvent
    from strands.models import BedrockModel, Model
    from strands.plugins import Plugin
    from strands.types.content import Message
    from strands.types.exceptions import ContextWindowOverflowException
except ImportError as error:
    raise missing("strands", error) from error

__all__ = ["BackfoldPlugin"]

_BEDROCK_RULES = ("guardrail_id", "guardrail_version", "request_metadata", "service_tier")
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class BackfoldPlugin(Plugin):
    """Keeps what is sent to the model inside its window. `agent.messages` keeps every message.

    The agent needs `context_manager=False`, or Strands would drop old messages by itself.

    Args:
        window: Tokens. None takes the model's `context_window_limit`, or else looks the model up.
        summarizer: One of Strands' model objects, or anything that `backfold.Session` takes.
        recall: Whether the agent gets the `recall` tool.
        sessions: A `backfold.Sessions`, whose conversations and settings are used.
        owner: Gives a run's owner from its `invocation_state`.

    The other arguments are those of `backfold.Session`. A store holds agents that have a session manager.
    """

    name = "backfold"

    def __init__(
        self,
        *,
        summarizer: Model | str | Summarizer | None = None,
        recall: bool = True,
        owner: Callable[[Json], object] | None = None,
        **settings: Unpack[FrontSettings],
    ) -> None:
        super().__init__()
        self._model = summarizer if isinstance(summarizer, Model) else None
        if isinstance(summarizer, Model):
            summarizer = _summarizer(summarizer, settings.get("window"))
        self._adapter = Adapter(summarizer, owner, settings, copied=True)
        if recall:
            self.tools.append(self._recall_tool())

    def init_agent(self, agent: Agent) -> None:
        if agent.context_manager or not isinstance(agent.conversation_manager, NullConversationManager):
            raise SettingError(
                "give the agent context_manager=False, or Strands drops old messages by itself"
            )
        agent.add_middleware(InvokeModelStage, self._around_model)

    async def _around_model(
        self,
        context: InvokeModelContext,
        send: Callable[[InvokeModelContext], AsyncGenerator[TypedEvent, None]],
    ) -> AsyncGenerator[TypedEvent, None]:
        if context.model.stateful or not context.messages:  # a stateful model's server holds the history
            if context.model.stateful:
                self._adapter.pass_through()
            async for event in send(context):
                yield event
            return
        who, window = self._who(context.agent, context.invocation_state), context.model.context_window_limit
        history, notes = _without_notes(context)
        call = self._adapter.call(Native(CONVERSE), who, history, _envelope(context, notes), window)
        if self._model is None:
            call.summarizer = _beside(call.summarizer, context.model)
        elif self._model is not context.model and _provider(self._model) == _provider(context.model):
            call.summarizer = _summarizer(
                _with_rules(self._model, context.model), self._adapter.config.window
            )
        while True:
            *earlier, last = call.messages(await call.aprepare())
            prepared = context.replace(messages=[*earlier, last | {"content": [*last["content"], *notes]}])
            try:
                async for event in send(prepared):
                    if isinstance(event, ModelStopReason):
                        _observe(call, event["stop"][2])
                    yield event
                return
            except Exception as error:
                if not call.may_retry(error, ContextWindowOverflowException):
                    raise

    def _who(self, agent: Any, state: Json) -> Who:
        # With no session manager, `session_id` is a short random one that no later agent has.
        id = agent.session_id if getattr(agent, "_session_manager", None) else None
        name = "" if agent.agent_id == "default" else agent.agent_id  # one session may hold several agents
        return Who(id, self._adapter.owner_of(state), agent=name)

    def _recall_tool(self) -> Any:
        definition = self._adapter.recall_tool

        def recall(query: str, tool_context: ToolContext) -> str:
            agent = tool_context.agent
            who = self._who(agent, tool_context.invocation_state)
            return self._adapter.recall(Native(CONVERSE), who, agent.messages, query)

        schema = {"json": definition["input_schema"]}
        name, description = definition["name"], definition["description"]
        return tool(name=name, description=description, inputSchema=schema, context=True)(recall)


def _without_notes(context: InvokeModelContext) -> tuple[list[Any], list[Any]]:
    """Injectors add blocks to one call only. Those are neither history nor the user's words."""
    *earlier, last = context.messages
    cut = len(last["content"]) - context.dynamic_trailing_blocks
    if last["role"] != "user" or cut <= 0:
        return context.messages, []
    return [*earlier, {**last, "content": last["content"][:cut]}], last["content"][cut:]


def _envelope(context: InvokeModelContext, notes: list[Any]) -> Json:
    config, prompt = context.model.get_config(), context.system_prompt
    system: list[Any] = [{"text": prompt}] if isinstance(prompt, str) else list(prompt or ())
    settings = (config, get(config, "params"), get(config, "additional_request_fields"))
    limits = (positive(get(place, name)) for place in settings for name in _OUTPUT_LIMITS)
    return {
        "modelId": _name(context.model),
        "system": system + notes,  # so that the notes are counted
        "toolConfig": {"tools": [{"toolSpec": spec} for spec in context.tool_specs]},
        "inferenceConfig": {"maxTokens": next(filter(None, limits), None)},
        "additionalModelRequestFields": {
            "thinking": next(filter(None, (get(place, "thinking") for place in settings)), None)
        },
    }


def _observe(call: ModelCall, usage: Json) -> None:
    # Only the total has the cached tokens with every provider.
    output, written = positive(usage.get("outputTokens")), positive(usage.get("cacheWriteInputTokens"))
    prompt = max(positive(usage.get("totalTokens")) - output, 0)
    call.answered(Usage(prompt, usage.get("cacheReadInputTokens"), output, written))


def _params(model: Model) -> Json:
    return own(get(model.get_config(), "params"))


def _url(model: Model) -> str | None:
    """A model has a client, or the arguments to make one."""
    given, clients = getattr(model, "client_args", None), ("client", "_custom_client")
    urls = [getattr(getattr(model, name, None), "base_url", None) for name in clients]
    urls += [get(given, "base_url"), get(given, "api_base"), get(given, "http_options", "base_url")]
    urls += [model.client.meta.endpoint_url] if isinstance(model, BedrockModel) else []
    return next((str(url) for url in urls if url), None)


def _is(model: Model, kind: str) -> bool:
    """Goes by name, since each class can be imported only with its provider's SDK."""
    return any(base.__name__ == kind for base in type(model).__mro__)


def _provider(model: Model) -> object:
    return type(model), _url(model), _is(model, "LiteLLMModel") and _name(model).rpartition("/")[0]


def _with_rules(summarizer: Model, agents_model: Model) -> Model:
    rules = {name: value for name in _BEDROCK_RULES if (value := get(agents_model.get_config(), name))}
    config = rules | own(summarizer.get_config())
    if params := settings_for_summaries(_params(agents_model), own_model=False):
        config["params"] = params | _params(summarizer)
    if not (rules or params):
        return summarizer
    suited = copy(summarizer)
    vars(suited)["config"] = config
    return suited


def _beside(summarizer: Summarizer | None, model: Model) -> Summarizer | None:
    """A summarizer of ours, with the rules of the agent's call if it goes to the same server."""
    if not isinstance(summarizer, ModelSummarizer):
        return summarizer
    if isinstance(model, BedrockModel):
        return beside(summarizer, CONVERSE, model.format_request([]), server_of(str(_url(model))))
    if _is(model, "LiteLLMModel"):
        return beside_litellm(summarizer, _name(model), own(vars(model).get("client_args")) | _params(model))
    if _is(model, "GeminiModel"):
        return beside_gemini(summarizer, _name(model), _url(model), _params(model))
    if _url(model) or _is(model, "OpenAIModel") or _is(model, "OpenAIResponsesModel"):
        return beside_url(summarizer, _url(model), _params(model))
    return summarizer


def _summarizer(model: Model, window: int | None) -> Summarizer:
    async def summarize(request: SummaryRequest) -> str:
        message: Message = {"role": "user", "content": [{"text": request.transcript}]}
        events = [event async for event in model.stream([message], system_prompt=request.instructions)]
        text = "".join(get(event, "contentBlockDelta", "delta", "text") or "" for event in events)
        return finished(text, *(get(event, "messageStop", "stopReason") for event in events))

    return described(summarize, _name(model) or type(model).__name__, model.context_window_limit, window)


def _name(model: Model) -> str:
    return str(get(model.get_config(), "model_id") or "")
