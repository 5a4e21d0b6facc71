"""LangChain and LangGraph: a middleware for `create_agent`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Unpack

from backfold import SummaryRequest
from backfold.integrations import _translator as build
from backfold.integrations import missing
from backfold.integrations._adapter import Adapter, ModelCall, Who, described
from backfold.integrations._settings import beside_model, settings_for_summaries
from backfold.integrations._translator import BlockTranslator
from backfold.providers import dropped_in
from backfold.providers.inheritance import wire_settings
from backfold.providers.message import loaded_by, names_of
from backfold.providers.plain import Json, get, positive
from backfold.providers.replies import Usage
from backfold.session.sessions import FrontSettings
from backfold.summarizers.answers import finished
from backfold.summarizers.request import Summarizer

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.tools import ToolRuntime
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
    from langchain_core.runnables import Runnable, RunnableWithFallbacks
    from langchain_core.runnables.base import RunnableBindingBase
    from langchain_core.runnables.config import var_child_runnable_config
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
except ImportError as error:
    raise missing("langchain", error) from error

__all__ = ["BackfoldMiddleware"]

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# Each provider's package has its own place in `response_metadata` for why the model stopped.
_STOP_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status", "incomplete_details")


class BackfoldMiddleware(AgentMiddleware[Any, Any, Any]):
    """Keeps what is sent to the model inside its window. The agent's state keeps every message.

    Args:
        window: Tokens. None takes the model's profile, or else looks the model up.
        summarizer: A chat model, a runnable around one, or anything that `backfold.Session` takes.
        recall: Whether the agent gets the `recall` tool.
        sessions: A `backfold.Sessions`, whose conversations and settings are used.
        owner: Gives a run's owner from its `context`.

    The other arguments are those of `backfold.Session`. A store holds runs that have a `thread_id`.
    """

    def __init__(
        self,
        *,
        summarizer: Runnable[Any, Any] | str | Summarizer | None = None,
        recall: bool = True,
        owner: Callable[[Any], object] | None = None,
        **settings: Unpack[FrontSettings],
    ) -> None:
        self._model = summarizer if isinstance(summarizer, Runnable) else None
        self._window = window = settings.get("window")
        if isinstance(summarizer, Runnable):
            summarizer = _summarizer(summarizer, window, {})
        self._adapter = Adapter(summarizer, owner, settings)
        self._translator = Messages()
        self._defined: dict[int, tuple[object, Json]] = {}
        self.tools = [self._recall_tool()] if recall else []

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        if _held_by_server(request):
            self._adapter.pass_through()
            return handler(request)
        call = self._call(request)
        while True:
            prepared = request.override(messages=call.messages(call.prepare()))
            try:
                return _observed(call, handler(prepared))
            except Exception as error:
                if not call.may_retry(error, ContextOverflowError):
                    raise

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        if _held_by_server(request):
            self._adapter.pass_through()
            return await handler(request)
        call = self._call(request)
        while True:
            prepared = request.override(messages=call.messages(await call.aprepare()))
            try:
                return _observed(call, await handler(prepared))
            except Exception as error:
                if not call.may_retry(error, ContextOverflowError):
                    raise

    def _call(self, request: ModelRequest[Any]) -> ModelCall:
        envelope = {
            "model": _name(request.model),
            "system": request.system_prompt,
            "tools": self._definitions([*request.tools, *filter(None, [request.response_format])]),
            "max_tokens": next(filter(None, (_setting(request, name) for name in _OUTPUT_LIMITS)), None),
            "thinking": _setting(request, "thinking"),
        }
        who = self._who(request.runtime)
        call = self._adapter.call(self._translator, who, request.messages, envelope, _window(request.model))
        ours, agents = _unwrapped(self._model), _unwrapped(request.model)
        if self._model is not None and request.model_settings and type(ours) is type(agents):
            settings = settings_for_summaries(request.model_settings, own_model=ours is agents)
            call.summarizer = _summarizer(self._model, self._window, settings)
        elif self._model is None:
            own = {name: getattr(agents, name, None) for name in wire_settings()}
            own["extra_headers"] = getattr(agents, "default_headers", None)
            own |= getattr(agents, "model_kwargs", None) or {}
            call.summarizer = beside_model(call.summarizer, agents, own | request.model_settings)
        return call

    def _who(self, runtime: Any) -> Who:
        thread = getattr(getattr(runtime, "execution_info", None), "thread_id", None)
        return Who(None if thread is None else str(thread), self._adapter.owner_of(runtime.context))

    def _definitions(self, tools: Sequence[Any]) -> list[Json]:
        """Building a tool's schema takes longer than all the rest of a turn, so the last ones are kept."""
        known = self._defined
        self._defined = defined = {id(t): known.get(id(t)) or (t, _definition(t)) for t in tools}
        return [definition for _, definition in defined.values()]

    def _recall_tool(self) -> BaseTool:
        def recall(runtime: ToolRuntime[Any, Any], query: object = "", **_: object) -> str:
            return self._adapter.recall(
                self._translator, self._who(runtime), runtime.state["messages"], str(query)
            )

        tool = self._adapter.recall_tool
        return StructuredTool(
            name=tool["name"], description=tool["description"], args_schema=tool["input_schema"], func=recall
        )


def _observed(call: ModelCall, response: ModelResponse[Any]) -> ModelResponse[Any]:
    reply = next((message for message in response.result if isinstance(message, AIMessage)), None)
    # With server-side tools the usage sums several prompts, so it does not measure our view.
    usable = reply and all(block["type"] != "server_tool_call" for block in reply.content_blocks)
    usage = reply.usage_metadata if usable and reply else None
    prompt, output = (positive(get(usage, name)) for name in ("input_tokens", "output_tokens"))
    cache = get(usage, "input_token_details")
    written, dropped = positive(get(cache, "cache_creation")), dropped_in(reply and reply.response_metadata)
    call.answered(Usage(prompt, get(cache, "cache_read"), output, written, dropped))
    return response


def _definition(tool: Any) -> Json:
    """The schema of a tool, or of a strategy for structured output."""
    if isinstance(tool, dict):
        return tool
    if specs := getattr(tool, "schema_specs", None):
        return {"output": [spec.json_schema for spec in specs]}
    schema = tool if isinstance(tool, BaseTool) or callable(tool) else tool.schema
    return schema if isinstance(schema, dict) else convert_to_openai_tool(schema)


def _summarizer(model: Runnable[Any, Any], window: int | None, settings: Json) -> Summarizer:
    if isinstance(model, BaseChatModel) and model.callbacks:
        model = model.model_copy(update={"callbacks": None})

    def summarize(request: SummaryRequest) -> str:
        # This thread inherits the run's context. Clearing it keeps the summary out of the run's streams and
        # callbacks.
        var_child_runnable_config.set(None)
        reply = model.invoke(
            [SystemMessage(request.instructions), HumanMessage(request.transcript)], **settings
        )
        if isinstance(reply, str):
            return reply
        metadata = reply.response_metadata
        # OpenAI gives a refusal the usual stop reason, so only LangChain's own reason shows it.
        refusal = "refusal" if metadata.get("normalized_finish_reason") == "refusal" else None
        blocked = get(metadata, "prompt_feedback", "block_reason")
        return finished(reply.text, refusal, blocked, *map(metadata.get, _STOP_FIELDS))

    return described(summarize, _name(model) or type(model).__name__, _window(model), window)


def _unwrapped(model: object) -> object:
    """The chat model inside what `bind`, `with_retry` or `with_fallbacks` returns."""
    while isinstance(model, RunnableBindingBase | RunnableWithFallbacks):
        model = model.runnable if isinstance(model, RunnableWithFallbacks) else model.bound
    return model


def _window(model: object) -> int | None:
    return (getattr(model, "profile", None) or {}).get("max_input_tokens")


def _held_by_server(request: ModelRequest[Any]) -> bool:
    names = ("use_previous_response_id", "previous_response_id", "conversation")
    return any(_setting(request, name) for name in names)


def _setting(request: ModelRequest[Any], name: str) -> Any:
    given = (getattr(request.model, "model_kwargs", None) or {}) | request.model_settings
    return given.get(name) or getattr(request.model, name, None)


def _name(model: object) -> str:
    names = (getattr(model, field, None) for field in ("model_name", "model", "model_id"))
    return next((name for name in names if isinstance(name, str)), "")


# The rest of this file translates LangChain's messages, in the standard blocks or in any provider's own.


_REASONING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file", "media")


class Messages(BlockTranslator):
    def read(self, source: BaseMessage) -> tuple[str, list[Json]]:
        blocks = [_block(piece) for piece in build.pieces_of(source.content)]
        if isinstance(source, ToolMessage):
            return "user", [build.result(source.tool_call_id, blocks, failed=source.status == "error")]
        if isinstance(source, AIMessage):
            if thought := source.additional_kwargs.get("reasoning_content"):
                blocks.append(build.thinking(thought))
            calls: list[Any] = [*source.tool_calls, *source.invalid_tool_calls]
            return "assistant", blocks + [build.call(c.get("id"), c["name"], c["args"]) for c in calls]
        role = "system" if isinstance(source, SystemMessage) else getattr(source, "role", "user")
        return {"system": "system", "developer": "system", "assistant": "assistant"}.get(role, "user"), blocks

    def loads(self, source: BaseMessage) -> Sequence[str]:
        if isinstance(source, ToolMessage):
            # `ToolSearchMiddleware` either binds what it found, or has the schemas only in this result.
            searched = source.name == "tool_search" or source.text.startswith("Found tools")
            bound = source.text.startswith("Found tools, now available")
            found = source.artifact if searched and not bound and isinstance(source.artifact, list) else ()
            return [name for name in found if isinstance(name, str)]
        # The standard block around a provider's own search.
        results = (
            piece for piece in build.pieces_of(source.content) if get(piece, "type") == "server_tool_result"
        )
        outputs = [get(result, "output") for result in results]
        return [*loaded_by(outputs), *(name for output in outputs for name in names_of(get(output, "tools")))]

    def edited(self, source: BaseMessage, before: list[Json], after: list[Json]) -> BaseMessage:
        content: str | list[Any]
        if isinstance(source, ToolMessage):
            content = after[0]["content"]
        elif isinstance(source, HumanMessage) and isinstance(source.content, str):
            content = build.joined(after)
        else:
            content = build.merged(build.pieces_of(source.content), before, after, build.text)
        # The only edit to a model's message is to remove its reasoning, which a gateway keeps here.
        others = {k: v for k, v in source.additional_kwargs.items() if not k.startswith("reasoning_")}
        return source.model_copy(update={"content": content or "", "additional_kwargs": others})

    def user_message(self, text: str) -> HumanMessage:
        return HumanMessage(text)


def _block(piece: str | Json) -> Json:
    if isinstance(piece, str):
        return build.text(piece)
    kind = piece.get("type")
    if kind == "non_standard":
        return _block(piece["value"])
    if kind in ("text", "input_text", "text-plain") and isinstance(piece.get("text"), str):
        return build.text(piece["text"])
    if kind in _CALLS:  # `tool_calls` holds the whole call; a streamed block has only fragments
        return build.text("")
    if kind in _REASONING:
        return _reasoning(piece)
    if kind in _MEDIA and "source" not in piece:
        return _media(piece)
    return build.other(piece)


def _reasoning(piece: Json) -> Json:
    found = _flat(piece, "extras") | _flat(piece, "reasoning_content")
    summary = "\n".join(part.get("text", "") for part in found.get("summary") or ())
    words = found.get("thinking") or found.get("reasoning") or found.get("text") or summary
    return build.thinking(words, found.get("encrypted_content") or found.get("data"))


def _flat(piece: Json, field: str) -> Json:
    return piece | piece[field] if isinstance(piece.get(field), dict) else piece


def _media(piece: Json) -> Json:
    kind = piece["type"]
    found = _flat(piece, kind)  # OpenAI nests the fields under the type's name
    mime = found.get("mime_type") or ("image" if "image" in kind else kind)
    places = (found.get(key) for key in ("url", "image_url", "file_data", "file_url", "file_uri", "file_id"))
    url = next((place for place in places if isinstance(place, str)), "")
    name = found.get("filename") or found.get("title")
    return build.media(mime, found.get("base64") or found.get("data") or "", url, name)
