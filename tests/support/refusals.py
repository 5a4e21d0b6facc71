"""What a provider refuses apart from a broken history, and the body that it refuses with."""

import re
from itertools import pairwise

from support.models import claude_before, claude_version, openai_reasons
from support.rules import Rejected

OVERFLOW = "context_length_exceeded"
LOGIN_ONLY = "chatgpt_login"
BINDING_BETA = "thinking-binding-controls-2026-08-01"
# Each compatible server's code and words for a prompt that is too long.
HOSTS = {
    "DashScope": (
        "invalid_parameter_error",
        "InvalidParameter: Range of input length should be [1, {window}]",
    ),
    "Z.ai": ("1261", "Prompt too long"),
    "BigModel": ("1261", "Prompt exceeds max length"),
    "Volcano": ("InvalidParameter", "Total tokens of image and text exceed max message tokens."),
    "LiteLLM": ("400", "Context Window exceeded for given call."),
    "DS4": (None, "Prompt has {tokens} tokens, but the configured context size is {window} tokens"),
    "Mistral": (
        "3051",
        "Prompt contains {tokens} tokens, too large for model with {window} maximum context length",
    ),
    "unheard of": ("E17", "That will not do."),
}


def check_host(call, host, window):
    body = call.body
    if (
        host == "DashScope"
        and call.model.startswith("qwen3-")
        and not call.stream
        and body.get("enable_thinking") is not False
    ):
        raise Rejected("parameter.enable_thinking must be set to false for non-streaming calls")
    if host == "Mistral" and ("tool", "user") in pairwise(message["role"] for message in body["messages"]):
        raise Rejected("Unexpected role 'user' after role 'tool'", code="3230")
    if window is not None and call.tokens > window:
        code, words = HOSTS[host]
        raise Rejected(words.format(tokens=call.tokens, window=window), code=code)


def check_parameters(call):
    body = call.body
    if call.format == "anthropic":
        _anthropic_parameters(call)
    elif call.format == "gemini":
        _gemini_parameters(body)
    else:
        if not call.model:
            raise Rejected("you must provide a model parameter")
        _openai_parameters(call.format, body, openai_reasons(call.model))


def check_chatgpt_login(call):
    if not call.stream:
        raise Rejected("Stream must be set to true", code=LOGIN_ONLY)
    if "max_output_tokens" in call.body:
        raise Rejected("Unsupported parameter: max_output_tokens", code=LOGIN_ONLY)


def _anthropic_parameters(call):
    for name in ("model", "max_tokens"):
        if call.body.get(name) is None:
            raise Rejected(f"{name}: Field required")
    for name in ("temperature", "top_p", "top_k"):
        if name in call.body and claude_version(call.model) >= (4, 7):
            raise Rejected(f"`{name}` is deprecated for this model.")
    binding = "block_binding" in (call.body.get("thinking") or {})
    if binding and BINDING_BETA not in call.headers.get("anthropic-beta", ""):
        raise Rejected("thinking.block_binding: Extra inputs are not permitted")


def _gemini_parameters(body):
    system = body.get("systemInstruction") or body.get("system_instruction") or {"parts": []}
    is_content = isinstance(system, dict) and isinstance(system.get("parts"), list)
    if not (is_content and all(isinstance(part, dict) for part in system["parts"])):
        raise Rejected("Invalid value at 'system_instruction' (type.googleapis.com/google.ai.Content)")
    for name in {"service_tier", "serviceTier"}.intersection(body.get("generationConfig") or ()):
        raise Rejected(f"Unknown name \"{name}\" at 'generation_config': Cannot find field.")


def _openai_parameters(format, body, reasons):
    for name in ("max_tokens", "max_completion_tokens", "messages") if format == "responses" else ():
        if name in body:
            raise Rejected(f"Unknown parameter: '{name}'.", code="unknown_parameter", param=name)
    if format == "openai" and body.get("stream_options") and not body.get("stream"):
        raise Rejected(
            "The 'stream_options' parameter is only allowed when 'stream' is enabled.", param="stream_options"
        )
    if reasons and body.get("max_tokens") is not None:
        raise Rejected(
            "Unsupported parameter: 'max_tokens' is not supported with this model. "
            "Use 'max_completion_tokens' instead.",
            code="unsupported_parameter",
            param="max_tokens",
        )
    effort = body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort")
    if re.search(r"gpt-6[.\d]*-astra|gpt-6\.\d-sol", body["model"]):
        if effort == "none":
            raise Rejected("Unsupported value: 'reasoning_effort' does not support 'none' with this model.")
        if format == "openai" and body.get("tools"):
            raise Rejected("Function tools are not supported for this model here. Use /v1/responses.")
    if reasons and effort != "none" and body.get("temperature") not in (None, 1):
        raise Rejected(
            "Unsupported parameter: 'temperature' is not supported with this model.",
            code="unsupported_parameter",
            param="temperature",
        )


def check_window(call, window):
    """Chat and Claude before 4.5 count the output limit against the window; the others do not."""
    tokens = call.tokens
    limit = call.body.get("max_completion_tokens") or call.body.get("max_tokens") or 0
    if call.format == "openai" and tokens + limit > window:
        detail = f"your messages resulted in {tokens} tokens. Please reduce the length of the messages."
        if limit:
            detail = (
                f"you requested {tokens + limit} tokens ({tokens} in the messages, {limit} in the "
                "completion). Please reduce the length of the messages or completion."
            )
        message = f"This model's maximum context length is {window} tokens. However, {detail}"
        raise Rejected(message, code=OVERFLOW, param="messages")
    if tokens > window:
        messages = {
            "responses": "Your input exceeds the context window of this model. "
            "Please adjust your input and try again.",
            "anthropic": f"prompt is too long: {tokens} tokens > {window} maximum",
            "gemini": f"The input token count ({tokens}) exceeds the maximum number of tokens allowed "
            f"({window}).",
        }
        raise Rejected(messages[call.format], code=OVERFLOW, param="input")
    if call.format == "anthropic" and claude_before(call.model, (4, 5)) and tokens + limit > window:
        raise Rejected(
            f"input length and `max_tokens` exceed context limit: {tokens} + {limit} > {window}, decrease "
            "input length or `max_tokens` and try again",
            code=OVERFLOW,
        )


def error_body(format, error):
    if error.code == LOGIN_ONLY:
        return {"detail": error.message}  # That backend does not use the API's error shape.
    if format == "anthropic":
        return {"type": "error", "error": {"type": "invalid_request_error", "message": error.message}}
    if format == "gemini":
        return {"error": {"code": 400, "message": error.message, "status": "INVALID_ARGUMENT"}}
    detail = {"type": "invalid_request_error", "param": error.param, "code": error.code}
    return {"error": {"message": error.message, **detail}}
