"""An agent's side of each wire format: building a turn's request, and assembling a streamed reply."""

from types import MappingProxyType

from backfold.providers.turns.anthropic import AnthropicTurns
from backfold.providers.turns.converse import ConverseTurns
from backfold.providers.turns.gemini import GeminiTurns
from backfold.providers.turns.ollama import OllamaTurns
from backfold.providers.turns.openai import OpenAITurns
from backfold.providers.turns.responses import ResponsesTurns

TURNS = MappingProxyType(
    {
        turns.form.name: turns
        for turns in (OpenAITurns, ResponsesTurns, AnthropicTurns, GeminiTurns, ConverseTurns, OllamaTurns)
    }
)
