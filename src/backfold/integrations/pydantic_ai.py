"""Pydantic AI: a capability."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from operator import is_
from typing import Any, Self, Unpack

from backfold import SummaryRequest
from backfold.integrations import _translator as build
from backfold.integrations import missing
from backfold.integrations._adapter import Adapter, ModelCall, Who, described
from backfold.integrations._settings import beside_model, settings_for_summaries
from backfold.integrations._translator import BlockTranslator
from backfold.providers import dropped_in
from backfold.providers.plain import Json
from backfold.providers.replies import Usage
from backfold.session.sessions import FrontSettings
from backfold.summarizers.answers import finished
from backfold.summarizers.request import Summarizer

try:
    from genai_prices.data_snapshot import get_snapshot
    from pydantic_ai import FunctionToolset, RunContext, Tool
    from pydantic_ai import messages as m
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.direct import model_request
    from pydantic_ai.exceptions import ModelContextWindowExceededError, RetryModelRequest
    from pydantic_ai.models import Model, ModelRequestContext
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.wrapper import WrapperModel
except ImportError as error:
    raise missing("pydantic-ai", error) from error

__all__ = ["BackfoldCapability"]


class BackfoldCapability(AbstractCapability[Any]):
    """Keeps what is sent to the model inside its window. The run's history keeps every message.

    Args:
        window: Tokens. None takes the model's profile, or else looks the model up.
        summarizer: A `Model`, or anything that `backfold.Session` takes.
        recall: Whether the agent gets the `recall` tool.
        sessions: A `backfold.Sessions`, whose conversations and settings are used.
        owner: Gives a run's owner from its `deps`.

    The other arguments are those of `backfold.Session`.
    """

    def __init__(
        self,
        *,
        summarizer: Model | str | Summarizer | None = None,
        recall: bool = True,
        owner: Callable[[Any], object] | None = None,
        **settings: Unpack[FrontSettings],
    ) -> None:
        self._model = summarizer if isinstance(summarizer, Model) else None
        self._window = window = settings.get("window")
        if isinstance(summarizer, Model):
            summarizer = _summarizer(summarizer, window, {})
        self._adapter = Adapter(summarizer, owner, settings)
        self._translator = Parts()
        self._toolset = FunctionToolset([self._recall_tool()]) if recall else None
        self._call: ModelCall | None = None
        self._retrying = False

    # The base is a dataclass that compares by its fields. Our attributes are not fields, so use identity.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_toolset(self) -> FunctionToolset[Any] | None:
        return self._toolset

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy(self)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        model, messages = request_context.model, request_context.messages
        settings: Any = {**(model.settings or {}), **(request_context.model_settings or {})}
        if settings.get("openai_conversation_id"):  # the server holds the history
            self._adapter.pass_through()
            self._call = None
            return request_context
        envelope = _envelope(request_context, settings)
        parts, owners = split(messages)
        call = self._adapter.call(self._translator, self._who(ctx), parts, envelope, _window(model))
        if self._model is not None:
            inherited = _inherited(self._model, model, settings)
            call.summarizer = _summarizer(self._model, self._window, inherited)
        else:
            call.summarizer = beside_model(call.summarizer, model, settings)
        if self._call and self._retrying:  # a retry stays in the conversation that got the error
            call = replace(self._call, entries=call.entries, request=call.request)
        self._call, self._retrying = call, False
        view = await call.aprepare()
        sent = regrouped(owners, view.request["messages"], call.messages(view))
        # A run that is resumed ends in a request with no parts, which carries the instructions.
        sent += (last for last in messages[-1:] if last.kind == "request" and not last.parts)
        return replace(request_context, messages=sent)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: m.ModelResponse
    ) -> m.ModelResponse:
        # With server-side tools the usage sums several prompts, so it does not measure our view.
        usable = not any(isinstance(part, m.NativeToolCallPart) for part in response.parts)
        if self._call:
            used = response.usage
            prompt, dropped = used.input_tokens if usable else 0, dropped_in(response.provider_details)
            self._call.answered(
                Usage(prompt, used.cache_read_tokens, used.output_tokens, used.cache_write_tokens, dropped)
            )
        return response

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> m.ModelResponse:
        if self._call and self._call.may_retry(error, ModelContextWindowExceededError):
            self._retrying = True
            raise RetryModelRequest from error
        raise error

    def _who(self, ctx: RunContext[Any]) -> Who:
        return Who(ctx.conversation_id, self._adapter.owner_of(ctx.deps))

    def _recall_tool(self) -> Tool[Any]:
        def recall(ctx: RunContext[Any], query: object = "", **_: object) -> str:
            return self._adapter.recall(self._translator, self._who(ctx), split(ctx.messages)[0], str(query))

        tool = self._adapter.recall_tool
        return Tool.from_schema(
            recall, tool["name"], tool["description"], tool["input_schema"], takes_ctx=True
        )


def _envelope(context: ModelRequestContext, settings: Json) -> Json:
    parameters = context.model_request_parameters
    shown = (
        tool
        for tool in (*parameters.function_tools, *parameters.output_tools)
        if not tool.defer_loading or tool.name in parameters.revealed_tool_names
    )
    return {
        "model": context.model.model_name,
        "system": m.InstructionPart.join(parameters.instruction_parts or ()),
        "tools": [build.tool(tool.name, tool.description, tool.parameters_json_schema) for tool in shown],
        "output_config": {"format": parameters.output_object and parameters.output_object.json_schema},
        "max_tokens": settings.get("max_tokens"),
        "thinking": _thinking(context.model, settings),
    }


def _thinking(model: Model, settings: Json) -> object:
    """The portable setting becomes "enabled" on the Claude models that have no adaptive thinking."""
    if settings.get("anthropic_thinking") or not settings.get("thinking"):
        return settings.get("anthropic_thinking")
    model = _unwrapped(model)
    if isinstance(model, FallbackModel):  # which has no profile of its own
        return next(filter(None, (_thinking(one, settings) for one in model.models)), None)
    adapts = model.profile.get("anthropic_supports_adaptive_thinking")
    return {"type": "enabled"} if "claude" in model.model_name and not adapts else None


def _unwrapped(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model


def _inherited(summarizer: Model, agents_model: Model, settings: Json) -> Json:
    """Nothing if the two are at different servers. Another model's own settings come first."""
    ours, agents = _unwrapped(summarizer), _unwrapped(agents_model)
    if ours is agents:
        return settings_for_summaries(settings, own_model=True)
    if _servers(ours).isdisjoint(_servers(agents)):
        return {}
    inherited = settings_for_summaries(settings, own_model=False)
    return {name: value for name, value in inherited.items() if name not in (summarizer.settings or {})}


def _servers(model: Model) -> set[tuple[str, str | None]]:
    members = model.models if isinstance(model, FallbackModel) else [model]
    return {(member.system, member.base_url) for member in members}


def _window(model: Model) -> int | None:
    """The model's window, or None if it comes from the price table.

    A session reads that table itself, and finds the input limit there too.
    """
    window = model.context_window
    return None if window == _listed(model.model_name) else window


@lru_cache(256)
def _listed(name: str) -> int | None:
    try:
        return get_snapshot().find_provider_model(name, None, None, None)[1].context_window
    except LookupError:
        return None


def _summarizer(model: Model, window: int | None, settings: Any) -> Summarizer:
    async def summarize(request: SummaryRequest) -> str:
        prompt = m.ModelRequest.user_text_prompt(request.transcript, instructions=request.instructions)
        reply = await model_request(model, [prompt], model_settings=settings)
        # Pydantic AI has no word for some reasons, such as Gemini's OTHER, so the provider's own counts too.
        own_reason = (reply.provider_details or {}).get("finish_reason")
        return finished(reply.text or "", reply.finish_reason, own_reason)

    return described(summarize, model.model_name, model.context_window, window)


# The rest of this file translates Pydantic AI's messages: a response whole, a request part by part.


_LOADERS = ("tool-search", "capability-load")  # later calls need what their results loaded


class Parts(BlockTranslator):
    def read(self, source: Any) -> tuple[str, list[Json]]:
        if isinstance(source, m.ModelResponse):
            return "assistant", [_said(part) for part in source.parts]
        if isinstance(source, m.UserPromptPart):
            return "user", _blocks(source.content)
        if isinstance(source, m.ToolReturnPart):
            blocks = [build.text(source.model_response_str(wrap_if_error=False)), *_blocks(source.files)]
            if source.tool_kind in _LOADERS:
                blocks.append({"type": "tool_reference"})
            return "user", [build.result(source.tool_call_id, blocks, failed=source.outcome != "success")]
        if isinstance(source, m.SystemPromptPart):
            return "system", [build.text(source.content)]
        if isinstance(source, m.InstructionCapabilityPart):
            return "system", [block for block in _blocks(source.model_content()) if block["type"] == "text"]
        content = getattr(source, "content", None)
        if source.part_kind.endswith(("-delta", "-baseline")):  # it changes tools or settings, so it stays
            return "system", [{"type": source.part_kind, "content": content}]
        if isinstance(source, m.CapabilityPart):
            content = _blocks(source.model_content())
        elif isinstance(source, m.RetryFeedbackPart):
            content = source.model_response()
        # Not a text block, which would be carried as the user's own words.
        return "user", [{"type": source.part_kind, "content": content}]

    def loads(self, source: Any) -> Sequence[str]:
        if isinstance(source, m.LoadCapabilityReturnPart):
            return [source.tool_call_id]  # only the call names the capability
        parts = source.parts if isinstance(source, m.ModelResponse) else [source]
        searches = (p for p in parts if isinstance(p, m.ToolSearchReturnPart | m.NativeToolSearchReturnPart))
        return [match["name"] for search in searches for match in search.discovered_tools]

    def edited(self, source: Any, before: list[Json], after: list[Json]) -> Any:
        if isinstance(source, m.ModelResponse):
            return replace(source, parts=build.merged(source.parts, before, after, m.TextPart))
        if isinstance(source, m.ToolReturnPart):
            if source.tool_kind:  # its subclass would refuse plain text as content
                source = m.ToolReturnPart(source.tool_name, "", source.tool_call_id, outcome=source.outcome)
            return replace(source, content=after[0]["content"])
        if isinstance(source.content, str):
            return replace(source, content=build.joined(after))
        return replace(source, content=build.merged(source.content, before, after, str))

    def user_message(self, text: str) -> m.UserPromptPart:
        return m.UserPromptPart(text)


def split(messages: Sequence[m.ModelMessage]) -> tuple[list[Any], list[m.ModelMessage]]:
    """The parts that are translated, and the message that holds each."""
    parts: list[Any] = []
    owners = []
    for message in messages:
        for part in message.parts if message.kind == "request" else (message,):
            parts.append(part)
            owners.append(message)
    return parts, owners


def regrouped(owners: Sequence[m.ModelMessage], view: list[Json], parts: list[Any]) -> list[m.ModelMessage]:
    """A view's parts, back in their messages. A message whose parts all stand is the same object."""
    groups: list[tuple[m.ModelMessage, list[Any]]] = []
    for sent, part in zip(view, parts, strict=True):
        owner = owners[sent["index"]] if "index" in sent else m.ModelRequest([])
        if groups and groups[-1][0] is owner:
            groups[-1][1].append(part)
        else:
            groups.append((owner, [part]))
    rebuilt: list[m.ModelMessage] = []
    for owner, kept in groups:
        if owner.kind == "response":
            rebuilt += kept
        elif len(kept) == len(owner.parts) and all(map(is_, kept, owner.parts)):
            rebuilt.append(owner)
        else:
            rebuilt.append(replace(owner, parts=kept))
    return rebuilt


def _said(part: m.ModelResponsePart) -> Json:
    if isinstance(part, m.TextPart):
        return build.text(part.content)
    if isinstance(part, m.ThinkingPart):
        # Anthropic's signature only signs the text. Other providers' signatures hold reasoning, and so count.
        sealed = not part.content or part.provider_name != "anthropic"
        return build.thinking(part.content, part.signature if sealed else None)
    if isinstance(part, m.BaseToolCallPart):
        return build.call(part.tool_call_id, part.tool_name, part.args or {})
    if isinstance(part, m.NativeToolReturnPart):
        return {"type": part.part_kind, "tool_use_id": part.tool_call_id, "text": part.model_response_str()}
    if isinstance(part, m.FilePart):
        return _block(part.content)
    return {"type": part.part_kind, "content": part.content}


def _blocks(content: m.UserContent | Sequence[m.UserContent]) -> list[Json]:
    items = content if isinstance(content, Sequence) and not isinstance(content, str) else [content]
    return [_block(item) for item in items]


def _block(item: m.UserContent) -> Json:
    if isinstance(item, str | m.TextContent):
        return build.text(item if isinstance(item, str) else item.content)
    if isinstance(item, m.BinaryContent):
        if item.media_type.startswith("text/"):
            return {
                "type": "document",
                "source": {"type": "text", "data": item.data.decode(errors="replace")},
            }
        return build.media(item.media_type, item.data)
    if isinstance(item, m.FileUrl):
        return build.media(item.kind, url=item.url)
    if isinstance(item, m.UploadedFile):
        return build.media(item.media_type, url=item.file_id)
    return build.text("")  # a cache point
