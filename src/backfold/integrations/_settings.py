"""What a summary call inherits from the settings of a framework's model call."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from backfold.providers import GEMINI, OPENAI
from backfold.providers.endpoint import server_of
from backfold.providers.inheritance import inherited, is_inherited_header, wire_settings, without_secrets
from backfold.providers.plain import Json, get, own
from backfold.summarizers.model import ModelSummarizer, beside
from backfold.summarizers.request import Summarizer

# Pydantic AI puts the provider's name before most fields.
_PROVIDER = re.compile(r"^(?:anthropic|bedrock|cerebras|google|groq|mistral|openai|openrouter|xai)_")
# The frameworks' own settings for caching a prompt, for tools and for waiting.
_OF_THE_AGENT = re.compile(
    r"cache(_instructions|_messages|_tool_definitions|_diagnostics)?|native_tools|citations|.*timeout|retry"
    r"|max_retries|strict|transport|performance_configuration|additional_model_response_fields_paths"
)


def settings_for_summaries(settings: Mapping[str, Any], *, own_model: bool) -> Json:
    """For a summarizer at the agent's provider. Only the agent's own model gets credentials."""
    kept: Json = {}
    for name, value in settings.items():
        field = _PROVIDER.sub("", name)
        if not _OF_THE_AGENT.fullmatch(field) and (found := inherited({field: value}, own_model=own_model)):
            kept[name] = found[field]
    for name in kept.keys() & {"extra_headers", "headers"}:
        kept[name] = {key: value for key, value in own(kept[name]).items() if is_inherited_header(key)}
    if own_model:
        return kept
    nested = {name: without_secrets(value) for name, value in kept.items() if isinstance(value, Mapping)}
    return without_secrets(kept | nested)


def beside_model(
    summarizer: Summarizer | None, model: object, settings: Mapping[str, Any]
) -> Summarizer | None:
    """A summarizer of ours, with the rules of the agent's call if it goes to the same server.

    A model that is only named is taken to be at the summarizer's provider.
    """
    if not isinstance(summarizer, ModelSummarizer):
        return summarizer
    clients = (model, getattr(model, "root_client", None), getattr(model, "_client", None))
    url = next(filter(None, (getattr(client, "base_url", None) for client in clients)), None)
    if not (url or model is None or isinstance(model, str)):
        return summarizer
    return beside_url(summarizer, url, settings)


def beside_url(summarizer: Summarizer | None, url: object, settings: Mapping[str, Any]) -> Summarizer | None:
    fields = {_PROVIDER.sub("", name): value for name, value in settings.items() if value is not None}
    rules = {name: fields[name] for name in wire_settings() if name in fields}
    return beside(summarizer, OPENAI, rules, server_of(str(url)) if url else None)


def beside_gemini(summarizer: Summarizer | None, model: str, url: object, config: Json) -> Summarizer | None:
    """`config` is google-genai's. Its labels are left out, since only Vertex takes them."""
    url = get(config, "http_options", "base_url") or url
    request = {"model": model, "config": config | {"labels": None}}
    return beside(summarizer, GEMINI, request, server_of(str(url)) if url else None)


def beside_litellm(summarizer: Summarizer | None, model: str, arguments: Json) -> Summarizer | None:
    from backfold.integrations._litellm_request import beside_call  # only such a model needs LiteLLM

    return beside_call(summarizer, arguments, model)
