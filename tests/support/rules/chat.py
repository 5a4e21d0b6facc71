"""OpenAI Chat Completions, and the compatible servers that add rules of their own."""

from support.models import gemini_version
from support.rules import Rejected
from support.rules.gemini import check_signature

ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def check(body, model, missing_reasoning=False):
    messages = body["messages"]
    _not_empty(messages, "messages")
    _content(messages)
    _pairing(messages)
    model = model.lower()
    if "qwen" in model and any(message["role"] == "system" for message in messages[1:]):
        raise Rejected("System message must be at the beginning.")
    if not missing_reasoning:
        _reasoning(body, model)
    if gemini_version(model) >= (3, 0):
        _gemini_signatures(messages)


def _not_empty(value, param):
    if value == []:
        raise Rejected(
            f"Invalid '{param}': empty array. Expected an array with minimum length 1, but got an empty "
            "array instead.",
            code="empty_array",
            param=param,
        )


def _content(messages):
    for i, message in enumerate(messages):
        role, content = message["role"], message.get("content")
        if role not in ROLES:
            raise Rejected(
                f"Invalid value: '{role}'. Supported values are: 'system', 'assistant', 'user', "
                "'function', 'tool', and 'developer'.",
                code="invalid_value",
                param=f"messages[{i}].role",
            )
        _not_empty(message.get("tool_calls"), f"messages[{i}].tool_calls")
        _not_empty(content, f"messages[{i}].content")
        others = ("tool_calls", "function_call", "refusal", "audio")
        if content is None and not (role == "assistant" and any(map(message.get, others))):
            raise Rejected(
                "Invalid value for 'content': expected a string, got null.", param=f"messages.[{i}].content"
            )
        if content is not None and not isinstance(content, str | list):
            raise Rejected(
                f"Invalid type for 'messages[{i}].content': expected one of a string or array of objects.",
                code="invalid_type",
            )
        for j, part in enumerate(content if isinstance(content, list) else []):
            if part["type"] in ("input_text", "output_text", "tool_use", "tool_result"):
                raise Rejected(
                    f"Invalid value: '{part['type']}'. Supported values are: 'text', 'image_url', "
                    "'input_audio', 'refusal', 'audio', and 'file'.",
                    code="invalid_value",
                    param=f"messages[{i}].content[{j}].type",
                )


def _pairing(messages):
    # Ids need only be unique within a round: real transcripts reuse them across rounds.
    waiting = []
    for i, message in enumerate([*messages, {"role": "user"}]):
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                raise Rejected(
                    "Invalid parameter: messages with role 'tool' must be a response to a preceeding "
                    "message with 'tool_calls'.",
                    param=f"messages.[{i}].role",
                )
            waiting.remove(message["tool_call_id"])
            continue
        if waiting:
            raise Rejected(
                "An assistant message with 'tool_calls' must be followed by tool messages responding to "
                "each 'tool_call_id'. The following tool_call_ids did not have response messages: "
                + ", ".join(waiting),
                param=f"messages.[{i}].role",
            )
        waiting = [call["id"] for call in message.get("tool_calls") or []]
        if len(set(waiting)) < len(waiting):
            raise Rejected(f"Invalid parameter: Duplicate value for 'tool_call_id' in messages[{i}].")


def _reasoning(body, model):
    by_default = not any(name in model for name in ("deepseek-chat", "kimi-k2-0", "kimi-k2-instruct"))
    if (body.get("thinking") or {}).get("type", "enabled" if by_default else "disabled") == "disabled":
        return
    for i, message in enumerate(body["messages"]):
        if message["role"] != "assistant" or message.get("reasoning_content") is not None:
            continue
        if "deepseek" in model and (message.get("tool_calls") or body.get("tools")):
            raise Rejected("The `reasoning_content` in the thinking mode must be passed back to the API.")
        if "kimi" in model and message.get("tool_calls"):
            raise Rejected(
                "thinking is enabled but reasoning_content is missing in assistant tool call message at "
                f"index {i}"
            )


def _gemini_signatures(messages):
    start = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    for i, message in enumerate(messages[start:], start):
        if message.get("tool_calls") and not message.get("reasoning_details"):
            call = message["tool_calls"][0]
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            check_signature(signature, call["function"]["name"], i)
