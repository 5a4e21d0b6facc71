"""What a summary call inherits from the settings of a framework's model call."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from backfold.formats.base import own
from backfold.formats.inheritance import inherited, is_inherited_header, without_secrets
from backfold.integrations._translator import Json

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
