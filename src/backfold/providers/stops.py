"""Why a model stopped, in the words of every provider and framework."""

import re
from typing import Literal

_REFUSED = re.compile(
    r"\b(?:content_filter|refusal"  # OpenAI and Anthropic
    r"|(?:image_)?(?:safety|recitation|prohibited_content)|blocklist|spii|model_armor|escalation"  # Gemini
    r"|content_filtered|guardrail_intervened)\b",  # Bedrock
    re.IGNORECASE,
)
_CUT_OFF = re.compile(
    r"\b(?:length|error|incomplete|max_output_tokens"  # OpenAI, and the servers that are compatible with it
    r"|max_tokens|model_context_window_exceeded|server_timeout|pause_turn"  # Anthropic
    r"|continuation|language|other|malformed_\w+|\w+_tool_calls?|missing_thought_signature)\b",  # Gemini
    re.IGNORECASE,
)


def stop_of(*reasons: object) -> Literal["done", "cut_off", "refused"]:
    """What the reasons given for one answer add up to. A refusal wins, and an unknown reason means done."""
    words = " ".join(map(str, reasons))
    if _REFUSED.search(words):
        return "refused"
    return "cut_off" if _CUT_OFF.search(words) else "done"
