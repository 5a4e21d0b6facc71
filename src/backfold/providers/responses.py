"""OpenAI Responses. One model turn is a run of items: reasoning, text and calls."""

from __future__ import annotations

import re
from typing import Any

from msgspec.structs import replace

from backfold.providers import media
from backfold.providers.base import RequestFields, model_of, user_of
from backfold.providers.message import (
    Envelope,
    Media,
    Message,
    Part,
    loaded_by,
    marker_of,
    merged,
    sealed_tokens,
    unknown,
)
from backfold.providers.openai import OpenAIFamily, file_part, is_free_to_answer, without_calls
from backfold.providers.plain import Json, as_sent, dumps, expect, get, items, own, positive, without
from backfold.providers.replies import Answer, Stream, UsageFields, sendable, stop_of, text_in

_SETTINGS = ("configuration_update", "additional_tools", "mcp_list_tools")
_NOTICES = ("current_time_reminder", "reasoning_deadline", "compaction_trigger")
_CALL_FIELDS = ("arguments", "input", "action", "actions", "operation", "code")
# In these items `output` may be any string. The others have a schema of their own.
_TEXT_OUTPUTS = (
    "function_call_output",
    "custom_tool_call_output",
    "local_shell_call_output",
    "apply_patch_call_output",
)
_CLIENT_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch", "computer", "tool_search")
_HOSTED = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")


class ResponsesStream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._output: list[Json] = []

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta":
                return str(event.get("delta") or "")
            case "response.output_item.done":
                self._output.append(own(event.get("item")))
            case "response.completed" | "response.incomplete":
                self._last, self.ended = own(event.get("response")), True
        return ""

    def response(self) -> Json:
        return self._last | {"output": self._last.get("output") or self._output}


class ResponsesProvider(OpenAIFamily):
    name = "responses"
    trace_name = "openai"
    path = "/responses"
    usage_fields = UsageFields(
        prompt=("input_tokens",),
        output=("output_tokens",),
        cached=("input_tokens_details.cached_tokens",),
        written=("input_tokens_details.cache_write_tokens",),
        wrapper="response",
    )
    request_fields = RequestFields(
        known=(
            *("instructions", "text", "include", "reasoning", "truncation"),
            *("context_management", "client_metadata"),
        ),
        not_inherited="instructions|conversation|previousresponseid|truncation|maxtoolcalls|text"
        "|background(options)?|prewarm|comparisonresponseid",
    )
    overflow_words = ("Your input exceeds the context window of this model.",)
    history_fields = ("previous_response_id", "conversation")
    call_fields = ("call_id",)
    tool_groups = ("tools",)
    reply_field = "output"
    stream = ResponsesStream
    list_field = "input"
    text_type = "input_text"
    roles = {"system": "system", "developer": "system", "user": "user", "assistant": "model"}  # noqa: RUF012
    item_per_message = True
    opening_events = ("response.created", "response.in_progress", "response.queued")

    def claims(self, message: Json) -> bool:
        kinds = ("input_text", "output_text", "input_image", "input_file")
        return ("type" in message and "role" not in message and "parts" not in message) or any(
            get(block, "type") in kinds for block in items(message.get("content"))
        )

    def is_lone_message(self, value: Any) -> bool:
        return isinstance(value, str)

    def envelope(self, request: Json) -> Envelope:
        return Envelope(
            model=model_of(request),
            system=[request.get("instructions") or None, get(request, "text", "format", "schema")],
            tools=request.get("tools") or None,
            output_limit=positive(request.get("max_output_tokens")),
            user=user_of(request),
            needs_lead=True,
        )

    def read(self, message: Any, place: str) -> Message:
        if isinstance(message, str):
            return Message("user", [Part("text", message)])
        item = expect(message, dict, place)
        kind = str(item.get("type") or ("item_reference" if set(item) == {"id"} else "message"))
        linked = bool(item.get("id"))
        if kind in _SETTINGS or kind in _NOTICES:
            return Message("system", [unknown(item)], settings=kind in _SETTINGS, expired=kind in _NOTICES)
        if kind == "message":
            role = self.role(item, place)
            parts = self.read_content(item.get("content"), f"{place}.content")
            name = str(item.get("name") or "")
            return Message(role, parts, marker_of(item), name, follower=linked and role == "model")
        if kind == "reasoning":
            blocks = (*items(item.get("summary")), *items(item.get("content")))
            text = "\n".join(str(get(block, "text") or "") for block in blocks)
            hidden = sealed_tokens(item.get("encrypted_content"))
            return Message("model", [Part("reasoning", text, hidden=hidden)], signed=linked)
        if kind.endswith("_output") or kind == "mcp_approval_response":
            return Message("user", [self._result(kind, item, place)], marker_of(item), loads=loaded_by(item))
        if item.get("call_id") or kind == "mcp_approval_request":
            arguments = next((item[field] for field in _CALL_FIELDS if item.get(field)), "")
            call_id = str(item.get("call_id") or item.get("id"))
            call = Part("call", dumps(arguments), name=str(item.get("name") or kind), id=call_id)
            call.stays_open = bool(item.get("async") or item.get("async_"))  # The SDK adds the underscore.
            call.program = str(get(item.get("caller"), "caller_id") or "")
            return Message("model", [call], follower=linked)
        bare = item if kind == "item_reference" else without(item, "id")
        return Message("model", [unknown(bare)], follower=linked, compaction=kind == "compaction")

    def _result(self, kind: str, item: Json, place: str) -> Part:
        call_id = str(item.get("call_id") or item.get("approval_request_id") or item.get("id") or "")
        if kind in _TEXT_OUTPUTS:
            part = self._text_result(item.get("output"), call_id, f"{place}.output")
            return (
                replace(part, failed=True, keyed=part.keyed or part)
                if item.get("status") == "failed"
                else part
            )
        if kind == "shell_call_output":
            streams = (get(run, name) for run in items(item.get("output")) for name in ("stdout", "stderr"))
            part = Part("result", "\n".join(str(text) for text in streams if text), id=call_id)
            timed_out = get(item, "output", -1, "outcome", "type") == "timeout"
            return replace(part, failed=True, keyed=part) if timed_out else part
        if kind == "computer_call_output":
            screenshot = media.from_url(get(item, "output", "image_url"), "image")
            return Part("result", id=call_id, media=(screenshot,), fixed=True)
        rest = unknown(item)
        return Part("result", rest.text, id=call_id, fixed=True, hidden=rest.hidden)

    def _text_result(self, output: Any, call_id: str, place: str) -> Part:
        if not isinstance(output, list):
            return self.read_result(output, call_id, place)
        parts = self.read_content(output, place)
        result = merged(parts, call_id)
        if any(part.keyed for part in parts):
            result.keyed = merged([part.keyed or part for part in parts], call_id)
        return result

    def read_block(self, block: Json, place: str) -> Part:
        match block.get("type"):
            case "input_text" | "output_text" | "text":
                return Part("text", expect(block.get("text"), str, f"{place}.text"))
            case "input_image":
                source = block.get("image_url") or block.get("file_id")
                return media.as_part(media.from_url(source, "image", block.get("detail")))
            case "input_file":
                return file_part(block)
            case "input_audio":
                data = get(block, "input_audio", "data")
                source = block.get("audio_url") or block.get("file_id")
                sound = Media("audio", data) if isinstance(data, str) else media.from_url(source, "audio")
                return Part("media", media=(Media("audio", sound.data, sound.source),), keyed=unknown(block))
        return unknown(block)

    def tools_framing(self, model: str) -> int:
        return 20

    def prompt_tokens(self, usage: Json, response: Json) -> int | None:
        if any(get(item, "type") in _HOSTED for item in items(response.get("output"))):
            return 0  # Hosted tools add up the prompts of several passes.
        # Anthropic has `input_tokens` too, but leaves out of it what was cached. It never has the details.
        return super().prompt_tokens(usage, response) if "input_tokens_details" in usage else None

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        item = own(message)
        if item.get("type") == "shell_call_output":
            outcome = get(item, "output", -1, "outcome")
            return item | {"output": [{"stdout": text, "stderr": "", "outcome": outcome}]}
        return item | {"output": self.result_content(item.get("output"), text)}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", **function, "strict": False}

    def read_call(self, call: Any) -> Part:
        name, id = str(get(call, "name")), str(get(call, "call_id"))
        return Part("call", dumps(get(call, "arguments") or ""), name=name, id=id)

    def tool_result(self, call: Any, text: str) -> Json:
        return {"type": "function_call_output", "call_id": get(call, "call_id"), "output": text}

    def summary_request(self, model: str, instructions: str, text: str, limit: int) -> Json:
        body = {"model": model, "instructions": instructions, "input": [{"role": "user", "content": text}]}
        return body | {"max_output_tokens": limit, "store": False}

    def respell(self, body: Json, complaint: str) -> Json | None:
        if "max_output_tokens" in body and re.search(r"(?i)unsupported.{0,20}max_output_tokens", complaint):
            return without(body, "max_output_tokens")
        return super().respell(body, complaint)

    def takes_follow_up(self, request: Json) -> bool:
        added = (item for item in items(request.get("input")) if get(item, "type") == "additional_tools")
        tools = [tool for holder in (request, *added) for tool in items(get(holder, "tools"))]
        return is_free_to_answer(request, get(request, "text", "format", "type")) and all(
            get(tool, "type") in _CLIENT_TOOLS for tool in tools
        )

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        body = without_calls(as_sent(request, "background", "background_options"))
        if "max_output_tokens" in body:
            body["max_output_tokens"] = limit
        asked = {"type": "message", "role": "user", "content": [self.text_block(text)]}
        return body | {"input": [*request["input"], asked]}

    def answer(self, response: Json) -> Answer:
        messages = [item for item in items(response.get("output")) if get(item, "type") == "message"]
        blocks = [block for item in messages for block in items(get(item, "content"))]
        reason = get(response, "incomplete_details", "reason")
        # llama.cpp says "completed" even when it stopped at the limit. So long an answer is rejected anyway.
        status = "incomplete" if reason else response.get("status")
        calls = any(get(item, "call_id") for item in items(response.get("output")))
        return Answer(
            text_in(blocks), stop_of(status, reason, *(get(block, "type") for block in blocks)), calls
        )

    def turn_request(
        self, model: str, system: str, tools: list[Json], messages: list[Json], window: int
    ) -> Json:
        body = {"model": model, "instructions": system, "input": list(messages), "tools": tools}
        if re.match(r"gpt-[34]|gpt-.*-chat", model):  # These models do not reason, and reject `include`.
            return body | {"store": False}
        return body | {"store": False, "include": ["reasoning.encrypted_content"]}

    def model_message(self, text: str, model: str = "") -> Json:
        block = {"type": "output_text", "text": text, "annotations": []}
        return {"type": "message", "role": "assistant", "content": [block]}

    def said(self, response: Json, model: str) -> tuple[list[Json], list[Json]]:
        output = [own(item) for item in items(response.get("output"))]
        while output and output[-1].get("type") == "reasoning":  # It is rejected with nothing after it.
            output.pop()
        calls = [item for item in output if item.get("type") == "function_call"]
        for call in calls:
            call["arguments"] = sendable(call.get("arguments"))
        return output, calls

    def fails_late(self, body: Json) -> bool:
        return bool(body.get("stream"))

    def error_events(self, error: Json, model: str) -> list[Json]:
        response: Json = {"id": "resp_backfold", "object": "response", "created_at": 0}
        response |= {"model": model, "output": []}
        cause = {name: error["error"][name] for name in ("code", "message")}
        begun, failed = response | {"status": "in_progress"}, response | {"status": "failed", "error": cause}
        return [
            {"type": "response.created", "sequence_number": 0, "response": begun},
            {"type": "response.failed", "sequence_number": 1, "response": failed},
        ]
