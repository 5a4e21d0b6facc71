"""What the arguments of a LiteLLM call say: its format, its caller, its window and its way to the model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from types import MappingProxyType
from typing import Any

import litellm
from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.types.guardrails import GuardrailEventHooks
from litellm.types.router import CredentialLiteLLMParams
from litellm.types.utils import all_litellm_params

from backfold import providers
from backfold.integrations import _translator as build
from backfold.integrations._adapter import Who
from backfold.integrations._translator import BlockTranslator, Native, Translator
from backfold.providers.endpoint import server_of
from backfold.providers.inheritance import inherited
from backfold.providers.plain import Json, fields, get, items, own, positive
from backfold.relay.accounts import holder_of, is_credential
from backfold.relay.logins import subscription_of_token
from backfold.summarizers.model import beside
from backfold.summarizers.request import Summarizer

Arguments = Mapping[str, Any]

CHAT = "acompletion"
FORMS = MappingProxyType(  # by LiteLLM's type of call
    {
        CHAT: providers.OPENAI,
        "aresponses": providers.RESPONSES,
        "anthropic_messages": providers.ANTHROPIC,
        "agenerate_content": providers.GEMINI,
        "agenerate_content_stream": providers.GEMINI,
    }
)
# The arguments that formats read. The others hold credentials and LiteLLM's own objects.
_ENVELOPE = (
    "system instructions systemInstruction config tools functions thinking output_config text user"
    " safety_identifier max_tokens max_completion_tokens max_output_tokens previous_response_id conversation"
    " thread"
)
_CONNECTION = re.compile(
    r"base_url|custom_llm_provider|deployment_id|(extra_)?headers|litellm_credential_name|model_id"
    r"|client|organization|ssl_verify|num_ctx|(api|aws|azure|oci|vertex|watsonx)_\w+"
)
# The proxy writes these to one of the two kinds of metadata, depending on the route.
_METADATA = ("litellm_metadata", "metadata")
_IDENTITY = ("user_api_key_hash", "user_api_key_user_id", "user_api_key_team_id")
_PAYER = (*_IDENTITY, "user_api_key", "user_api_key_alias", "user_api_key_org_id", "user_api_key_end_user_id")
_KEYS_RULES = ("user_api_key_metadata", "user_api_key_team_metadata")  # such as what may be logged
# LiteLLM's own arguments that belong to one call, or that would send a summary elsewhere or change its text.
_OF_ONE_CALL = re.compile(
    r"_.*|litellm_(call_id|logging_obj|metadata|system_prompt|params)|metadata|proxy_server_request|secret_fields"
    r"|model_(info|list|config)|.*fallbacks?(_dict|_depth)?|attempted_targets|(num|max)_retries|retry_.*|.*timeout"
    r"|mock_.*|(preset_)?cache_key|prompt_(id|label|version|environment)|id|acompletion|aresponses|call_type"
    r"|config|generate_content_provider_config|session_id|complete_response"
)
# The entries of the metadata with which the router and the proxy keep track of one call.
_BOOKKEEPING = re.compile(
    r"_.*|backfold_.*|user_api_.*|.*model_group.*|model_info|deployment.*|api_base|attempted_.*|max_retries"
    r"|previous_models|caching_groups|hidden_params|standard_logging_.*|litellm_parent_otel_span"
)
_CREDENTIALS = re.compile(
    r"api_key|azure_(ad_token|username|password)|(tenant|client)_id|client_secret|organization"
    r"|litellm_credential_name|vertex_(ai_)?(project|credentials)|(oci|watsonx)_(?!region)\w+|token|project_id"
    r"|aws_(access_key_id|secret_access_key|profile_name|role_name|external_id|session_tags|bedrock_project_id)"
    r"|(anthropic|openai)_(\w+_id|identity_token(_file)?)"
)
_SUBSCRIPTIONS = (("chatgpt", "ChatGPT"), ("github_copilot", "GitHub Copilot"))
_STREAMS_USAGE = ("anthropic", "bedrock", "gemini", "vertex_ai")


def translator_for(call_type: str, model: str) -> Translator | None:
    if call_type == CHAT and "claude" in model:
        return ClaudeChat()
    return Native(FORMS[call_type]) if call_type in FORMS else None


def envelope(arguments: Arguments, model: str) -> Json:
    found = {name: arguments[name] for name in _ENVELOPE.split() if arguments.get(name) is not None}
    if user := get(arguments, "metadata", "user_id"):
        found["metadata"] = {"user_id": user}
    if "claude" in model and (limit := arguments.get("max_completion_tokens")):
        found["max_tokens"] = limit
    if "claude" in model and arguments.get("reasoning_effort") not in (None, "none"):
        found.setdefault("thinking", {"type": "enabled"})
    return found | {"model": model}


def who(arguments: Arguments, owner: object, *, in_sessions: bool) -> Who:
    """`in_sessions`: an id names a conversation of a `Sessions`, whatever the provider's key."""
    id, owner = _named(arguments, "id"), _named(arguments, "owner") if owner is None else owner
    # A client may fill the kind that the proxy leaves alone, so both count: one always has its true key.
    virtual = [get(arguments, bucket, name) for bucket in _METADATA for name in _IDENTITY]
    key = virtual if any(virtual) else []
    # A router's keys are its deployments', and say nothing of the caller, unless the caller brought one.
    routed = any(get(arguments, bucket, "model_group") for bucket in _METADATA)
    brought = not routed or get(arguments, "model_info", "original_model_id")
    if brought and not (in_sessions and id is not None):
        key += _credentials(arguments)
    return Who(None if id is None else str(id), owner, sha256(ascii(key).encode()).digest() if key else None)


def subscription(arguments: Arguments, model: str) -> str | None:
    """The name of the subscription whose login the call uses, if any."""
    provider = _provider(arguments, model)
    tokens = [arguments.get("api_key"), *_headers(arguments).values()]
    tokens += [getattr(arguments.get("client"), name, None) for name in ("api_key", "auth_token")]
    if provider == "anthropic" and not arguments.get("api_key"):
        in_environment = filter(None, map(os.environ.get, providers.ANTHROPIC.api.key_variables))
        tokens.append(litellm.anthropic_key or litellm.api_key or next(in_environment, None))
    found = (subscription_of_token(token) for token in tokens if isinstance(token, str))
    return dict(_SUBSCRIPTIONS).get(provider) or next(filter(None, found), None)


def window(arguments: Arguments, model: str) -> int | None:
    """From the deployment or LiteLLM's table. `litellm.get_model_info` is avoided, since it calls servers."""
    names = (get(arguments, "model_info", "base_model"), model, model.partition("/")[2])
    infos = (arguments.get("model_info"), *(litellm.model_cost.get(name) for name in names if name))
    listed = next(filter(None, (positive(get(info, "max_input_tokens")) for info in infos)), None)
    return positive(arguments.get("num_ctx")) or listed


def connection(arguments: Arguments, model: str) -> Json:
    """The arguments that take another call to the same deployment, under the same rules, on the same bill."""
    found = inherited({name: value for name, value in arguments.items() if not _OF_ONE_CALL.fullmatch(name)})
    found |= {name: value for name, value in arguments.items() if _is_connection(name) and value is not None}
    found |= {name: _metadata(own(arguments[name])) for name in _METADATA if arguments.get(name)}
    if config := arguments.get("config"):  # Gemini's
        found["config"] = inherited(own(config))
    return found | {"model": model}


def beside_call(summarizer: Summarizer | None, arguments: Arguments, model: str) -> Summarizer | None:
    """A summarizer that calls the provider by itself inherits the arguments that LiteLLM sends on."""
    provider, address = _provider(arguments, model), arguments.get("api_base") or arguments.get("base_url")
    if provider not in ("openai", "openrouter", "anthropic") or subscription(arguments, model):
        return summarizer
    if provider == "openrouter":
        address = address or os.environ.get("OPENROUTER_API_BASE") or "https://openrouter.ai"
    sent = {
        name: value
        for name, value in arguments.items()
        if not (name in all_litellm_params or _OF_ONE_CALL.fullmatch(name) or _is_connection(name))
    }
    sent.pop("drop_params", None)
    sent.pop("additional_drop_params", None)
    sent |= {"model": model.removeprefix(f"{provider}/"), "extra_headers": _headers(arguments)}
    form = providers.ANTHROPIC if provider == "anthropic" else providers.OPENAI
    return beside(summarizer, form, sent, server_of(str(address)) if address else None)


def has_real_usage(arguments: Arguments, call_type: str, provider: object) -> bool:
    """LiteLLM fills in an estimate of its own where a chat stream reports no usage."""
    streams = call_type == CHAT and arguments.get("stream")
    asked = get(arguments, "stream_options", "include_usage")
    return bool(not streams or asked or str(provider).startswith(_STREAMS_USAGE))


def may_fall_back(arguments: Arguments, call_type: str) -> bool:
    """Whether LiteLLM's fallback after an overflow is free for us. It fails on a model given by position."""
    taken = get(arguments, "metadata", "model_group") or arguments.get("context_window_fallback_dict")
    return call_type == CHAT and "model" in arguments and not taken


def awaits_guardrail(arguments: Json) -> bool:
    """The proxy has not run a fallback's guardrails. LiteLLM does, if it turns the call into a chat call."""
    return bool(arguments.get("guardrails")) and any(
        isinstance(other, CustomGuardrail)
        and other.should_run_guardrail(arguments, GuardrailEventHooks.pre_call)
        and not other._pre_call_hook_already_ran(arguments)  # noqa: SLF001 (LiteLLM's own test)
        for other in litellm.callbacks
    )


def _is_connection(name: str) -> bool:
    return name in CredentialLiteLLMParams.model_fields or bool(_CONNECTION.fullmatch(name))


def _provider(arguments: Arguments, model: str) -> str:
    """`litellm.get_llm_provider` is avoided, since for some providers it logs in."""
    prefix, slash, _ = model.partition("/")
    usual = "anthropic" if model.startswith("claude") else "openai"
    return str(arguments.get("custom_llm_provider") or (prefix if slash else usual))


def _headers(arguments: Arguments) -> Json:
    """The proxy passes its caller's own login on in `provider_specific_header`."""
    specific = arguments.get("provider_specific_header")
    headers = own(arguments.get("headers")) | own(arguments.get("extra_headers"))
    for entry in items(specific) or [specific]:
        headers |= own(get(entry, "extra_headers"))
    return headers


def _credentials(arguments: Arguments) -> Sequence[object]:
    """All that says whose account a call uses. It is empty for the process's own, from the environment."""
    client = arguments.get("client")
    found: list[tuple[str, object]] = [
        (name, value) for name, value in arguments.items() if value and _CREDENTIALS.fullmatch(name)
    ]
    found += [(name.lower(), value) for name, value in _headers(arguments).items() if is_credential(name)]
    for name in ("api_key", "organization", "project", "_azure_ad_token"):
        if isinstance(value := getattr(client, name, None), str):
            found.append((f"client.{name}", value))
    for source in (
        arguments.get("azure_ad_token_provider"),
        getattr(client, "_azure_ad_token_provider", None),
    ):
        if source is not None:
            found.append(("provider", holder_of(source, litellm)))
    # A lone key is not labelled, so that its conversations keep the names that they have in stores.
    return [found[0][1]] if [name for name, _ in found] == ["api_key"] else sorted(map(ascii, found))


def _metadata(given: Json) -> Json:
    """It has the caller's tags, and says what may be logged."""
    found = {name: value for name, value in given.items() if not _BOOKKEEPING.fullmatch(name)}
    # JSON cannot spell the proxy's own object, so the metadata that holds one was not written by a client.
    if hasattr(given.get("user_api_key_auth"), "model_dump"):
        found |= {name: given.get(name) for name in (*_PAYER, *_KEYS_RULES)}
    return found


def _named(arguments: Arguments, what: str) -> object:
    paths = ((f"backfold_{what}",), ("headers", f"x-backfold-{what}"))
    found = (get(arguments, bucket, *path) for path in paths for bucket in _METADATA)
    return next((name for name in found if name is not None), None)


class ClaudeChat(BlockTranslator):
    """Chat messages for Claude. They carry signed thinking, for which Chat Completions has no rules."""

    def read(self, source: Any) -> tuple[str, list[Json]]:
        message = fields(source) or {}
        role, blocks = (
            message.get("role"),
            [_block(piece) for piece in build.pieces_of(message.get("content"))],
        )
        if role == "tool":
            return "user", [build.result(message.get("tool_call_id"), blocks)]
        if role != "assistant":
            return "system" if role in ("system", "developer") else "user", blocks
        calls = [
            build.call(get(call, "id"), get(call, "function", "name"), get(call, "function", "arguments"))
            for call in items(message.get("tool_calls"))
        ]
        return "assistant", [*map(_block, items(message.get("thinking_blocks"))), *blocks, *calls]

    def edited(self, source: Any, before: list[Json], after: list[Json]) -> Json:
        message = dict(fields(source) or {})
        if message["role"] == "tool":
            return message | {"content": after[0]["content"]}
        thoughts = items(message.get("thinking_blocks"))
        pieces = build.merged(
            [*thoughts, *build.pieces_of(message.get("content"))], before, after, build.text
        )
        content = [piece for piece in pieces if not any(piece is thought for thought in thoughts)]
        if len(pieces) - len(content) < len(thoughts):
            # LiteLLM would send the thinking from any of these copies.
            copies = ("thinking_blocks", "reasoning_content", "provider_specific_fields")
            message = {name: value for name, value in message.items() if name not in copies}
        return message | {"content": content or None}

    def user_message(self, text: str) -> Json:
        return {"role": "user", "content": text}


def _block(piece: Any) -> Json:
    if isinstance(piece, str):
        return build.text(piece)
    block = fields(piece) or {}
    match block.get("type"):
        case "text":
            return build.text(block.get("text") or "")
        case "thinking" | "redacted_thinking":
            return build.thinking(block.get("thinking"), block.get("data"))
        case "image_url":
            return build.media("image", url=str(get(block, "image_url", "url") or block.get("image_url")))
        case "file":
            url = str(get(block, "file", "file_data") or get(block, "file", "file_id"))
            return build.media("file", url=url, name=get(block, "file", "filename"))
    return build.other(block)
