"""Google's Agent Development Kit: model callbacks for an agent and those under it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar, Unpack
from weakref import WeakValueDictionary

from backfold import SummaryRequest
from backfold.errors import SettingError
from backfold.integrations import _translator as build
from backfold.integrations import missing
from backfold.integrations._adapter import Adapter, ModelCall, Who, keep_with
from backfold.integrations._settings import beside_gemini, beside_litellm, settings_for_summaries
from backfold.integrations._translator import BlockTranslator
from backfold.providers.inheritance import wire_settings
from backfold.providers.plain import Json, dumps, get, own, plain
from backfold.providers.replies import Usage
from backfold.recall.answering import BAD_ARGUMENTS
from backfold.session.sessions import FrontSettings
from backfold.summarizers.answers import finished
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import Summarizer

try:
    from google.adk.agents import BaseAgent, LlmAgent
    from google.adk.agents.callback_context import CallbackContext
    from google.adk.models.base_llm import BaseLlm
    from google.adk.models.google_llm import Gemini
    from google.adk.models.llm_request import LlmRequest
    from google.adk.models.llm_response import LlmResponse
    from google.adk.tools.base_tool import BaseTool
    from google.genai import types
except ImportError as error:
    raise missing("google-adk", error) from error

__all__ = ["BackfoldCallbacks"]

A = TypeVar("A", bound=BaseAgent)

_ARGUMENTS = "_additional_args"  # the attribute in which a `LiteLlm` has its arguments for each call


@dataclass
class _PendingCall:
    call: ModelCall
    config: types.GenerateContentConfig  # as it was before the model changed it


class BackfoldCallbacks:
    """Keeps what is sent to the model inside its window. The session keeps every event.

    Args:
        window: Tokens. None looks each agent's model up.
        summarizer: One of ADK's model objects, or anything that `backfold.Session` takes.
        recall: Whether agents that have function tools get the `recall` tool.
        sessions: A `backfold.Sessions`, whose conversations and settings are used.
        owner: Gives a run's owner from its `CallbackContext`. None takes the `user_id`, within its app.

    The other arguments are those of `backfold.Session`.
    """

    def __init__(
        self,
        *,
        summarizer: BaseLlm | str | Summarizer | None = None,
        recall: bool = True,
        owner: Callable[[CallbackContext], object] | None = None,
        **settings: Unpack[FrontSettings],
    ) -> None:
        self._model = summarizer if isinstance(summarizer, BaseLlm) else None
        if isinstance(summarizer, BaseLlm):
            summarizer = _summarizer(summarizer, {})
        self._adapter = Adapter(summarizer, owner, settings, copied=True)
        self._recall = recall
        # By the actions of the event to come, which is the one object that a call's callbacks all see.
        self._turns: WeakValueDictionary[int, _PendingCall] = WeakValueDictionary()

    def attach(self, agent: A) -> A:
        """Adds the callbacks to an agent, its sub-agents and the agents that it has as tools. Returns it."""
        if not isinstance(agent, BaseAgent):
            raise SettingError(f"attach takes an agent, found {type(agent).__name__}")
        for one in _family(agent, set()):
            before: list[Any] = one.canonical_before_model_callbacks
            if not any(isinstance(getattr(other, "__self__", None), BackfoldCallbacks) for other in before):
                # Nearest to the model, so that it counts and summarizes what the other callbacks leave.
                one.before_model_callback = [*before, self._before]
                one.after_model_callback = [self._after, *one.canonical_after_model_callbacks]
                one.on_model_error_callback = [self._failed, *one.canonical_on_model_error_callbacks]
        return agent

    async def _before(self, callback_context: CallbackContext, llm_request: LlmRequest) -> None:
        if llm_request.previous_interaction_id:  # the server holds the history
            self._adapter.pass_through()
            return
        adapter, who, sources = self._adapter, self._who(callback_context), llm_request.contents
        translator = Contents(getattr(llm_request, "_transient_user_contents", ()))
        # Some models refuse functions beside a built-in tool or an output schema, so no agent gets its first.
        declared = (getattr(tool, "function_declarations", None) for tool in llm_request.config.tools or ())
        if self._recall and any(declared) and adapter.recall_tool["name"] not in llm_request.tools_dict:
            search = partial(adapter.recall, translator, who, sources)
            llm_request.append_tools([_Recall(adapter.recall_tool, search)])
        call = adapter.call(translator, who, sources, _envelope(llm_request), None)
        inherits = self._model is not None or isinstance(call.summarizer, ModelSummarizer)
        if inherits and isinstance(agent := _agent(callback_context), LlmAgent):
            model = await agent.canonical_model_async(callback_context)
            if self._model is not None:
                settings = _settings(self._model, model, llm_request.config)
                call.summarizer = _summarizer(_with_rules(self._model, model), settings)
            else:
                call.summarizer = _beside(call.summarizer, model, llm_request.config)
        llm_request.contents = call.messages(await call.aprepare())
        turn = keep_with(llm_request, _PendingCall(call, llm_request.config.model_copy()))
        self._turns[id(callback_context.actions)] = turn

    def _after(self, callback_context: CallbackContext, llm_response: LlmResponse) -> None:
        turn = None if llm_response.partial else self._turns.pop(id(callback_context.actions), None)
        if turn and (usage := llm_response.usage_metadata):
            output = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
            turn.call.answered(Usage(usage.prompt_token_count or 0, usage.cached_content_token_count, output))

    async def _failed(
        self, callback_context: CallbackContext, llm_request: LlmRequest, error: Exception
    ) -> LlmResponse | None:
        """ADK does not call the model again, but takes this callback's answer for the model's."""
        turn, agent = self._turns.get(id(callback_context.actions)), _agent(callback_context)
        while turn and isinstance(agent, LlmAgent) and turn.call.may_retry(error):
            llm_request.contents = turn.call.messages(await turn.call.aprepare())
            llm_request.config = turn.config.model_copy(update={"labels": llm_request.config.labels})
            try:
                return await _answer(await agent.canonical_model_async(callback_context), llm_request)
            except Exception as again:
                error = again
        return None

    def _who(self, context: CallbackContext) -> Who:
        # The agents of one session all start from its first message, but each is shown another history.
        is_root = not (context.branch or getattr(_agent(context), "parent_agent", None))
        agent = "" if is_root else f"{context.branch}/{context.agent_name}"
        if (owner := self._adapter.owner_of(context)) is not None:
            return Who(context.session.id, owner, agent=agent)
        # In ADK a session's id is unique only for one user of one app.
        app = sha256(context.session.app_name.encode()).digest()
        return Who(context.session.id, context.user_id, app, agent)


class _Recall(BaseTool):
    def __init__(self, definition: Json, search: Callable[[str], str]) -> None:
        super().__init__(name=definition["name"], description=definition["description"])
        self._schema, self._search = definition["input_schema"], search

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration(
            name=self.name, description=self.description, parameters_json_schema=self._schema
        )

    async def run_async(self, *, args: Json, tool_context: object) -> str:
        return await asyncio.to_thread(self._search, str(args["query"])) if "query" in args else BAD_ARGUMENTS


def _agent(context: CallbackContext) -> object:
    return context.get_invocation_context().agent


def _family(agent: object, seen: set[int]) -> Iterator[LlmAgent]:
    if not isinstance(agent, BaseAgent) or id(agent) in seen:
        return
    seen.add(id(agent))
    if isinstance(agent, LlmAgent):
        yield agent
    tools = [getattr(tool, "agent", None) for tool in getattr(agent, "tools", ())]
    for other in (*agent.sub_agents, *tools):
        yield from _family(other, seen)


def _envelope(request: LlmRequest) -> Json:
    config, model = request.config, request.model or ""
    schema = config.response_json_schema or config.response_schema
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema  # type: ignore[union-attr]
    limit = None if "gemini" in model else config.max_output_tokens  # Gemini's is not in the window
    thinks = config.thinking_config and (config.thinking_config.thinking_budget or 0) > 0
    return {
        "model": model,
        "system": plain(config.system_instruction),
        "tools": plain([*(config.tools or ()), *filter(None, [schema])]),
        "max_tokens": limit,
        "thinking": {"type": "enabled"} if thinks and "claude" in model else None,
    }


async def _answer(model: BaseLlm, request: LlmRequest) -> LlmResponse:
    return [response async for response in model.generate_content_async(request)][-1]


def _settings(summarizer: BaseLlm, agents_model: BaseLlm, config: types.GenerateContentConfig) -> Json:
    """What a summary inherits. A model of another class is at another provider."""
    if type(summarizer) is not type(agents_model):
        return {}
    own_model = summarizer is agents_model
    settings = settings_for_summaries(dict(config), own_model=own_model)
    settings.pop("automatic_function_calling", None)
    if config.http_options:
        settings["http_options"] = settings_for_summaries(dict(config.http_options), own_model=own_model)
    return settings


def _with_rules(summarizer: BaseLlm, agents_model: BaseLlm) -> BaseLlm:
    """A `LiteLlm` has rules among its own arguments too. Another at the same provider gets those."""
    models = summarizer, agents_model
    mine, given = (getattr(model, _ARGUMENTS, None) for model in models)
    if (
        summarizer is agents_model
        or mine is None
        or not given
        or mine.get("api_base") != given.get("api_base")
    ):
        return summarizer
    if len({model.model.rpartition("/")[0] for model in models}) > 1:
        return summarizer
    rules = {name: given[name] for name in wire_settings() if name in given}
    suited = summarizer.model_copy()
    setattr(suited, _ARGUMENTS, settings_for_summaries(rules, own_model=False) | mine)
    return suited


def _beside(
    summarizer: Summarizer | None, model: BaseLlm, config: types.GenerateContentConfig
) -> Summarizer | None:
    """A summarizer of ours, with the rules of the agent's call if it goes to the same server."""
    if isinstance(model, Gemini):
        return beside_gemini(summarizer, model.model, model.base_url, dict(config))
    if (given := getattr(model, _ARGUMENTS, None)) is None:
        return summarizer
    headers = own(given.get("extra_headers")) | own(get(config.http_options, "headers"))
    body = get(config.http_options, "extra_body") or given.get("extra_body")
    return beside_litellm(summarizer, model.model, given | {"extra_headers": headers, "extra_body": body})


def _summarizer(model: BaseLlm, settings: Json) -> Summarizer:
    async def summarize(request: SummaryRequest) -> str:
        contents = [types.Content(role="user", parts=[types.Part(text=request.transcript)])]
        config = types.GenerateContentConfig(system_instruction=request.instructions, **settings)
        reply = await _answer(model, LlmRequest(model=model.model, contents=contents, config=config))
        parts = (reply.content and reply.content.parts) or ()
        text = "".join(part.text or "" for part in parts if not part.thought)
        return finished(text, reply.finish_reason and reply.finish_reason.value, reply.error_code)

    summarize.__name__ = model.model
    return summarize


# The rest of this file translates Google ADK's contents, which have Gemini's shape for any model.


# ADK retells another agent's turns in the user's role, with one part for each thing that it did.
_RETOLD = "For context:"
_RETOLD_CALL = re.compile(r"\[[^\]\n]+\] called tool `([^`\n]*)` with parameters:\s*")
_RETOLD_RESULT = re.compile(r"\[[^\]\n]+\] `([^`\n]*)` tool returned result:\s*")
_RETOLD_PART = re.compile(r"\[[^\]\n]+\] (?:said:|thought:|called tool `|`[^`\n]*` tool returned)")


class Contents(BlockTranslator):
    def __init__(self, notes: Sequence[types.Content]) -> None:
        """`notes` are the contents that ADK adds to one request only, such as instructions and memories."""
        self._notes = notes

    def read(self, source: types.Content) -> tuple[str, list[Json]]:
        parts = source.parts or []
        if _is_retold(parts):
            blocks = [_retold(part) for part in parts[1:]]
            answers = any(block["type"] == "tool_result" for block in blocks)
            return "user" if answers else "assistant", blocks
        blocks = [_block(part) for part in parts]
        if any(source is note for note in self._notes):
            return "system", blocks
        return "assistant" if source.role == "model" else "user", blocks

    def edited(self, source: types.Content, before: list[Json], after: list[Json]) -> types.Content:
        parts = source.parts or []
        preamble, parts = (parts[:1], parts[1:]) if _is_retold(parts) else ([], parts)
        rebuilt = build.merged(parts, before, after, lambda text: types.Part(text=text))
        for slot, piece in enumerate(rebuilt):
            if isinstance(piece, dict):  # a result, which an edit leaves in its place
                rebuilt[slot] = _with_result(parts[slot], piece["content"])
        return source.model_copy(update={"parts": [*preamble, *rebuilt]})

    def user_message(self, text: str) -> types.Content:
        return types.Content(role="user", parts=[types.Part(text=text)])


def _is_retold(parts: Sequence[types.Part]) -> bool:
    opens = len(parts) > 1 and (parts[0].text or "").startswith(_RETOLD)
    return opens and any(_RETOLD_PART.match(part.text or "") for part in parts[1:])


def _retold(part: types.Part) -> Json:
    """Read as the model's own round, it can be folded and cleared, and is never quoted as the user."""
    text = part.text or ""
    if call := _RETOLD_CALL.match(text):
        return build.call(call[1], call[1], text[call.end() :])
    if result := _RETOLD_RESULT.match(text):
        return build.result(result[1], [build.text(text[result.end() :])])
    return _block(part)


def _block(part: types.Part) -> Json:
    if part.thought:
        return build.thinking(part.text or "")
    if part.text is not None:
        return build.text(part.text)
    if call := part.function_call:  # Gemini pairs calls and results by name where they have no id
        return build.call(call.id or call.name, call.name, call.args or {})
    if result := part.function_response:
        values = list((result.response or {}).values())
        text = values[0] if len(values) == 1 and isinstance(values[0], str) else dumps(result.response)
        blocks = [build.text(text), *filter(None, map(_media, result.parts or ()))]
        return build.result(
            result.id or result.name, blocks, failed=bool((result.response or {}).get("error"))
        )
    return _media(part) or {"type": "other"} | part.model_dump(
        exclude={"thought_signature"}, exclude_none=True
    )


def _media(part: types.Part | types.FunctionResponsePart) -> Json | None:
    if blob := part.inline_data:
        return build.media(blob.mime_type or "image", blob.data or b"", name=blob.display_name)
    if file := part.file_data:
        return build.media(file.mime_type or "image", url=file.file_uri or "", name=file.display_name)
    return None


def _with_result(part: types.Part, text: str) -> types.Part:
    if header := _RETOLD_RESULT.match(part.text or ""):
        return types.Part(text=header[0] + text)
    assert part.function_response
    field = "error" if (part.function_response.response or {}).get("error") else "result"
    result = part.function_response.model_copy(update={"response": {field: text}, "parts": None})
    return part.model_copy(update={"function_response": result})
