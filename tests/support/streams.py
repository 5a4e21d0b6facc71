"""A complete response body as the server-sent events that its provider would stream."""

import json

from support.replies import response_shell


def stream(call, response):
    """The events as byte chunks, one each."""
    if call.format == "openai":
        usage = (call.body.get("stream_options") or {}).get("include_usage")
        return [*map(_data, _chat(response, usage, call.model)), b"data: [DONE]\n\n"]
    if call.format == "gemini":
        return [_data(chunk, end="\r\n\r\n") for chunk in _gemini(response)]
    if call.format == "anthropic":
        return list(map(_named, _anthropic(response)))
    return [_named(event | {"sequence_number": i}) for i, event in enumerate(_responses(call, response))]


def _data(value, end="\n\n"):
    return f"data: {json.dumps(value)}{end}".encode()


def _named(event):
    return f"event: {event['type']}\n".encode() + _data(event)


def _halves(text):
    # Two pieces are enough to catch a reader that keeps only one delta.
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def _chat(response, with_usage, model):
    choice = response["choices"][0]
    message = choice["message"]
    shell = response | {"object": "chat.completion.chunk", "usage": None}
    deltas = [{"role": "assistant"}]
    for key in ("reasoning_content", "content", "refusal"):
        if message.get(key) is not None:
            deltas += [{key: piece} for piece in ["", *_halves(message[key])]]
    if model.startswith("magistral"):
        deltas = list(map(_in_chunks, deltas))
    for i, call in enumerate(message.get("tool_calls", [])):
        function = call["function"]
        deltas.append({"tool_calls": [call | {"index": i, "function": function | {"arguments": ""}}]})
        for piece in _halves(function["arguments"]):
            deltas.append({"tool_calls": [{"index": i, "function": {"arguments": piece}}]})
    for delta in deltas:
        yield shell | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    yield shell | {"choices": [last | {"usage": response["usage"]} if model.startswith("kimi") else last]}
    if with_usage:
        yield shell | {"choices": [], "usage": response["usage"]}


def _in_chunks(delta):
    """Mistral sends reasoning as a list in `content`, and the answer as a string."""
    if "reasoning_content" not in delta:
        return delta
    return {
        "content": [{"type": "thinking", "thinking": [{"type": "text", "text": delta["reasoning_content"]}]}]
    }


def _responses(call, response):
    yield {"type": "response.created", "response": response_shell(call)}
    yield {"type": "response.in_progress", "response": response_shell(call)}
    for i, item in enumerate(response["output"]):
        place = {"output_index": i, "item_id": item["id"]}
        blank = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        yield {"type": "response.output_item.added", "output_index": i, "item": item | blank}
        if item["type"] == "message":
            yield from _message_part(item["content"][0], place | {"content_index": 0})
        elif item["type"] == "function_call":
            for piece in _halves(item["arguments"]):
                yield {"type": "response.function_call_arguments.delta", **place, "delta": piece}
            yield {"type": "response.function_call_arguments.done", **place, "arguments": item["arguments"]}
        yield {"type": "response.output_item.done", "output_index": i, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _message_part(part, place):
    kind = part["type"]
    key, extra = ("text", {"logprobs": []}) if kind == "output_text" else ("refusal", {})
    yield {"type": "response.content_part.added", **place, "part": part | {key: ""}}
    for piece in _halves(part[key]):
        yield {"type": f"response.{kind}.delta", **place, **extra, "delta": piece}
    yield {"type": f"response.{kind}.done", **place, **extra, key: part[key]}
    yield {"type": "response.content_part.done", **place, "part": part}


def _anthropic(response):
    usage = response["usage"]
    opening = response | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": opening}
    yield {"type": "ping"}
    for i, block in enumerate(response["content"]):
        kind = block["type"]
        if kind == "tool_use":
            blank = {"input": {}}
            pieces = _halves(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        else:
            blank = {kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in _halves(block[kind])]
        if kind == "thinking":
            blank["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": i, "content_block": block | blank}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": i, "delta": delta}
        yield {"type": "content_block_stop", "index": i}
    ending = {"stop_reason": response["stop_reason"], "stop_sequence": None}
    totals = {key: value for key, value in usage.items() if key != "cache_creation"}
    yield {"type": "message_delta", "delta": ending, "usage": totals}
    yield {"type": "message_stop"}


def _gemini(response):
    candidate, parts = response["candidates"][0], []
    for part in candidate.get("content", {}).get("parts", []):
        if not part.get("text"):
            parts.append(part)
            continue
        unsigned = {key: value for key, value in part.items() if key != "thoughtSignature"}
        parts += [unsigned | {"text": piece} for piece in _halves(part["text"])]
        if "thoughtSignature" in part:
            # Clients keep this part or join it to the text, so its signature is one that is not checked.
            parts.append({"text": "", "thoughtSignature": "U3RyZWFtZWRUZXh0"})
    prompt = response["usageMetadata"].get("promptTokenCount", 0)
    for part in parts[:-1]:
        yield response | {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0}],
            "usageMetadata": {"promptTokenCount": prompt, "totalTokenCount": prompt},
        }
    last = {"content": {"role": "model", "parts": parts[-1:]}} if parts else {}
    yield response | {"candidates": [candidate | last]}
