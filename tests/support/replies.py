"""A scripted `Reply` as each provider's complete response body."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from support.models import gemini_version
from support.prompt_cache import Usage
from support.rules.gemini import signed_text
from support.server import Raw
from support.signatures import linked_id, sign

CREATED = 1_700_000_000
REFUSAL = "I can't help with that."


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: Sequence = ()  # (name, args) pairs
    thinking: str | None = None
    finish: str = "stop"  # or "length", or "refusal"
    cached: int = 0  # how many of the prompt's tokens to report as read, whatever the cache holds
    found: Sequence = ()  # the tools that the server's own search loads first
    dropped: str = ""  # the reason for which the server says that it left out some reasoning of the prompt


def stopped(format, text, finish):
    """A Chat Completions or Gemini answer with a stop reason of any spelling."""
    if format == "gemini":
        candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": finish}
        return Raw(200, {"candidates": [candidate], "modelVersion": "gemini-3-pro"})
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
    return Raw(200, {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]})


def reference(name):
    return {"type": "tool_reference", "tool_name": name}


def output_tokens(reply, count):
    """The answer's tokens, and the thinking's."""
    written = [reply.text, *(json.dumps(args) for _, args in reply.calls)]
    return max(1, sum(map(count, written))), count(reply.thinking or "")


def render(call, reply, count, usage=None, cache_fields=True):
    build = {"openai": _chat, "responses": _responses, "anthropic": _anthropic, "gemini": _gemini}
    cache = (usage or Usage(call.tokens)) if cache_fields else None
    response = build[call.format](call, reply, cache, *output_tokens(reply, count))
    if reply.dropped:
        entry = {"type": "reasoning", "id": "rs_1", "action": "removed"}
        if call.format == "anthropic":
            entry = {"type": "thinking_dropped", "path": "messages.1.content.0"}
        response["input_transformations"] = [entry | {"reason": reply.dropped}]
    return response


def _cache_fields(call, cache):
    if cache is None:
        return {}
    if call.format == "gemini":
        return {"cachedContentTokenCount": cache.read}
    if call.format == "anthropic":
        return {
            "input_tokens": cache.uncached,
            "cache_creation_input_tokens": cache.writes,
            "cache_read_input_tokens": cache.read,
            "cache_creation": {f"ephemeral_{t}_input_tokens": cache.written.get(t, 0) for t in ("5m", "1h")},
        }
    details = {"cached_tokens": cache.read, "cache_write_tokens": cache.writes}
    if call.format == "openai":
        return {"prompt_tokens_details": details}
    if cache.writes:
        by_lifetime = {f"ttl_{t}_tokens": cache.written.get(t, 0) for t in ("30m", "12h")}
        details["cache_write_tokens_details"] = by_lifetime
    return {"input_tokens_details": details}


def _chat(call, reply, cache, output, thought):
    message = {"role": "assistant", "content": reply.text or (None if reply.calls else ""), "refusal": None}
    if reply.finish == "refusal":
        message |= {"content": None, "refusal": reply.text or REFUSAL}
    if reply.thinking is not None or any(name in call.model.lower() for name in ("deepseek", "kimi")):
        message["reasoning_content"] = reply.thinking or ""
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": f"call_p{call.number}_{i}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(args)},
            }
            for i, (name, args) in enumerate(reply.calls)
        ]
        if gemini_version(call.model) >= (3, 0):
            message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": sign({}, "")}}
    finish = {"stop": "tool_calls" if reply.calls else "stop", "length": "length", "refusal": "stop"}
    return {
        "id": f"chatcmpl-{call.number}",
        "object": "chat.completion",
        "created": CREATED,
        "model": call.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish[reply.finish]}],
        "usage": {
            "prompt_tokens": call.tokens,
            "completion_tokens": output + thought,
            "total_tokens": call.tokens + output + thought,
            **_cache_fields(call, cache),
            "completion_tokens_details": {"reasoning_tokens": thought},
        },
    }


def response_shell(call):
    return {
        "id": f"resp_{call.number}",
        "object": "response",
        "created_at": CREATED,
        "model": call.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
    }


def _responses(call, reply, cache, output, thought):
    made = []
    if reply.thinking is not None:
        summary = [{"type": "summary_text", "text": reply.thinking}]
        made.append(("rs", {"type": "reasoning", "summary": summary, "encrypted_content": sign({}, "")}))
    if reply.found:
        search = {"call_id": None, "execution": "server", "status": "completed"}
        tools = [tool for tool in call.body["tools"] if tool.get("name") in reply.found]
        made.append(("tsc", {"type": "tool_search_call", **search, "arguments": {"paths": reply.found}}))
        made.append(("tso", {"type": "tool_search_output", **search, "tools": tools}))
    if reply.text or not reply.calls:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        if reply.finish == "refusal":
            part = {"type": "refusal", "refusal": reply.text or REFUSAL}
        made.append(
            ("msg", {"type": "message", "role": "assistant", "status": "completed", "content": [part]})
        )
    for i, (name, args) in enumerate(reply.calls):
        item = {"call_id": f"call_p{call.number}_{i}", "name": name, "status": "completed"}
        if any(tool.get("name") == name and tool.get("async") for tool in call.body.get("tools") or ()):
            item["async"] = True
        if isinstance(args, str):
            made.append(("ctc", {"type": "custom_tool_call", **item, "input": args}))
        else:
            made.append(("fc", {"type": "function_call", **item, "arguments": json.dumps(args)}))
    for i, (kind, item) in enumerate(made):
        linked = reply.thinking is not None
        item["id"] = linked_id(kind, f"p{call.number}", i) if linked else f"{kind}_p{call.number}_{i}"
    reason = {"stop": None, "length": "max_output_tokens", "refusal": "content_filter"}[reply.finish]
    return response_shell(call) | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": [item for _, item in made],
        "usage": {
            "input_tokens": call.tokens,
            **_cache_fields(call, cache),
            "output_tokens": output + thought,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": call.tokens + output + thought,
        },
    }


def _anthropic(call, reply, cache, output, thought):
    blocks, thinking = [], reply.thinking
    # Without thinking here, the client's next request would be refused through no fault of its own.
    if thinking is None and reply.calls and (call.body.get("thinking") or {}).get("type") == "enabled":
        thinking = ""
    if thinking is not None:
        blocks.append({"type": "thinking", "thinking": thinking, "signature": sign(call.body, thinking)})
    if reply.found:
        search, references = f"srvtoolu_p{call.number}", [reference(name) for name in reply.found]
        result = {"type": "tool_search_tool_search_result", "tool_references": references}
        blocks.append(
            {
                "type": "server_tool_use",
                "id": search,
                "name": "tool_search_tool_bm25",
                "input": {"query": "a"},
            }
        )
        blocks.append({"type": "tool_search_tool_result", "tool_use_id": search, "content": result})
    if reply.text:
        blocks.append({"type": "text", "text": reply.text})
    for i, (name, args) in enumerate(reply.calls):
        blocks.append({"type": "tool_use", "id": f"toolu_p{call.number}_{i}", "name": name, "input": args})
    finish = {"stop": "tool_use" if reply.calls else "end_turn", "length": "max_tokens", "refusal": "refusal"}
    return {
        "id": f"msg_{call.number}",
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": blocks,
        "stop_reason": finish[reply.finish],
        "stop_sequence": None,
        "usage": {
            "input_tokens": call.tokens,
            **_cache_fields(call, cache),
            "output_tokens": output + thought,
        },
    }


def _gemini(call, reply, cache, output, thought):
    parts = [{"text": reply.thinking, "thought": True}] if reply.thinking else []
    if reply.text or not reply.calls:
        parts.append({"text": reply.text})
    parts += [{"functionCall": {"name": name, "args": args}} for name, args in reply.calls]
    if reply.thinking is not None or gemini_version(call.model) >= (3, 0):
        signed = parts[-max(len(reply.calls), 1)]
        signed["thoughtSignature"] = sign({}, signed_text(signed))
    finish = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}[reply.finish]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish, "index": 0}
    if reply.finish == "refusal" and not reply.text:
        del candidate["content"]
    usage = {
        "promptTokenCount": call.tokens,
        **_cache_fields(call, cache),
        "candidatesTokenCount": output,
        "thoughtsTokenCount": thought,
        "totalTokenCount": call.tokens + output + thought,
    }
    return {
        "candidates": [candidate],
        "usageMetadata": {key: value for key, value in usage.items() if value},
        "modelVersion": call.model,
        "responseId": f"r{call.number}",
    }
