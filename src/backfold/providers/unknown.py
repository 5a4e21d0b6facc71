"""The fields of a request body that are known to hide no text from us."""

from __future__ import annotations

from backfold.providers.plain import Json

# The formats read the first line's fields. The others are settings and labels, which no model is shown.
_KNOWN = frozenset(
    """
    messages input contents system instructions systemInstruction system_instruction tools functions config
    model modelId tool_choice toolConfig tool_config function_call response_format text output_config include
    thinking think reasoning reasoning_effort verbosity truncation stop stop_sequences context_management
    generationConfig generation_config inferenceConfig options safetySettings service_tier stream_options
    user safety_identifier metadata client_metadata requestMetadata labels keep_alive
    cache_control prompt_cache_key prompt_cache_retention prompt_cache_options prediction
    provider models route transforms inference_geo speed performanceConfig guardrailConfig
    """.split()  # noqa: SIM905
)


def unknown_fields(body: Json) -> Json:
    """The fields that may hold text for the model, and that no format reads."""
    return {
        name: value
        for name, value in body.items()
        if name not in _KNOWN and value and not isinstance(value, int | float)
    }
