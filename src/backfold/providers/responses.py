"""OpenAI Responses. One model turn is a run of items: reasoning, text and calls."""

from __future__ import annotations

import re
from typing import Any

from backfold.providers import media
from backfold.providers.base import (
    Format,
    as_sent,
    marker_of,
    merged,
    own,
    sealed_tokens,
    text_keeping_marker,
    unknown,
)
from backfold.providers.loading import loaded_by
from backfold.providers.message import Answer, Envelope, Media, Message, Part
from backfold.providers.openai import (
    OpenAI,
    file_part,
    is_free_to_answer,
    media_tokens,
    model_of,
    tools_text,
    user_of,
    without_calls,
)
from backfold.providers.plain import Json, dumps, expect, get, items, positive
from backfold.providers.stops import stop_of

_SETTINGS = ("configuration_update", "additional_tools", "mcp_list_tools")
_NOTICES = ("current_time_reminder", "reasoning_deadline", "compaction_trigger")
_CALL_FIELDS = ("arguments", "input", "action", "actions", "operation", "code")
# Outputs whose `output` may be any string. The others have a schema of their own.
_TEXT_OUTPUTS = (
    "function_call_output",
    "custom_tool_call_output",
    "local_shell_call_output",
    "apply_patch_call_output",
)
_CLIENT_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch", "computer", "tool_search")
_HOSTED = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")


class Responses(Format):
    name = "responses"
    api = OpenAI.api
    list_field = "input"
    text_type = "input_text"
    roles = {"system": "system", "developer": "system", "user": "user", "assistant": "model"}  # noqa: RUF012
    item_per_message = True
    opens_with_user = False

    def claims(self, message: Json) -> bool:
        kinds = ("input_text", "output_text", "input_image", "input_file")
        return ("type" in message and "role" not in message and "parts" not in message) or any(
            get(block, "type") in kinds for block in items(message.get("content"))
        )

    def envelope(self, request: Json) -> Envelope:
        return Envelope(
            model=model_of(request),
            system=[request.get("instructions") or None, get(request, "text", "format", "schema")],
            tools=request.get("tools") or None,
            output_limit=positive(request.get("max_output_tokens")),
            user=user_of(request),
            server_held=bool(request.get("previous_response_id") or request.get("conversation")),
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
            call.stays_open = bool(item.get("async") or item.get("async_"))  # the SDK's name for it
            call.program = str(get(item.get("caller"), "caller_id") or "")
            return Message("model", [call], follower=linked)
        bare = {name: value for name, value in item.items() if name != "id" or kind == "item_reference"}
        return Message("model", [unknown(bare)], follower=linked, compaction=kind == "compaction")

    def _result(self, kind: str, item: Json, place: str) -> Part:
        call_id = str(item.get("call_id") or item.get("approval_request_id") or item.get("id") or "")
        if kind in _TEXT_OUTPUTS:
            return self._text_result(item.get("output"), call_id, f"{place}.output")
        if kind == "shell_call_output":
            streams = (get(run, name) for run in items(item.get("output")) for name in ("stdout", "stderr"))
            return Part("result", "\n".join(str(text) for text in streams if text), id=call_id)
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
                data, source = (
                    get(block, "input_audio", "data"),
                    block.get("audio_url") or block.get("file_id"),
                )
                sound = Media("audio", data) if isinstance(data, str) else media.from_url(source, "audio")
                return Part("media", media=(Media("audio", sound.data, sound.source),), keyed=unknown(block))
        return unknown(block)

    def media_tokens(self, media: Media, model: str) -> int:
        return media_tokens(media, model)

    def tools_framing(self, model: str) -> int:
        return 20

    def tools_text(self, tools: Any) -> str:
        return tools_text(tools)

    def prompt_tokens(self, response: Json) -> int | None:
        response = own(response.get("response")) or response  # a `response.completed` event
        usage = own(response.get("usage")) or response
        if "input_tokens_details" not in usage and "total_tokens" not in usage:
            return None
        if any(get(item, "type") in _HOSTED for item in items(response.get("output"))):
            return 0  # hosted tools add up the prompts of several passes
        return positive(usage.get("input_tokens")) or None

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        item = own(message)
        if item.get("type") == "shell_call_output":
            outcome = get(item, "output", -1, "outcome")
            return item | {"output": [{"stdout": text, "stderr": "", "outcome": outcome}]}
        return item | {"output": text_keeping_marker(self, item.get("output"), text)}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {
            "type": "function",
            "name": name,
            "description": description,
            "parameters": schema,
            "strict": False,
        }

    def read_call(self, call: Any) -> Part:
        name, id = str(get(call, "name")), str(get(call, "call_id"))
        return Part("call", dumps(get(call, "arguments") or ""), name=name, id=id)

    def tool_result(self, call: Any, text: str) -> Json:
        return {"type": "function_call_output", "call_id": get(call, "call_id"), "output": text}

    def summary_call(self, model: str, instructions: str, text: str, limit: int) -> tuple[str, Json]:
        body = {"model": model, "instructions": instructions, "input": [{"role": "user", "content": text}]}
        return "/responses", body | {"max_output_tokens": limit, "store": False}

    def respell(self, body: Json, complaint: str) -> Json | None:
        if "max_output_tokens" in body and re.search(r"(?i)unsupported.{0,20}max_output_tokens", complaint):
            return {name: value for name, value in body.items() if name != "max_output_tokens"}
        return super().respell(body, complaint)

    def takes_follow_up(self, request: Json) -> bool:
        added = (item for item in items(request.get("input")) if get(item, "type") == "additional_tools")
        tools = [tool for holder in (request, *added) for tool in items(get(holder, "tools"))]
        return is_free_to_answer(request, get(request, "text", "format", "type")) and all(
            get(tool, "type") in _CLIENT_TOOLS for tool in tools
        )

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        body = without_calls(as_sent(request, "background background_options"))
        body |= {"max_output_tokens": limit} if "max_output_tokens" in body else {}
        asked = {"type": "message", "role": "user", "content": [self.text_block(text)]}
        return body | {"input": [*request["input"], asked]}

    def answer(self, response: Json) -> Answer:
        messages = [item for item in items(response.get("output")) if get(item, "type") == "message"]
        blocks = [block for item in messages for block in items(get(item, "content"))]
        text = "".join(get(block, "text") or "" for block in blocks)
        reason = get(response, "incomplete_details", "reason")
        # llama.cpp says "completed" even when it stopped at the limit. So long an answer is rejected anyway.
        status = "incomplete" if reason else response.get("status")
        calls = any(get(item, "call_id") for item in items(response.get("output")))
        return Answer(text, stop_of(status, reason, *(get(block, "type") for block in blocks)), calls)
