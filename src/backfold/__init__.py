"""Keeps long LLM agent conversations inside the context window. Only these names are public."""

from backfold.core.events import Event, View
from backfold.core.policy import Policy
from backfold.errors import BackfoldError, CompressionError, ContextOverflowError, InvalidRequestError
from backfold.relay.transport import async_http_client, http_client
from backfold.session.session import Session
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import SummaryRequest

__version__ = "0.1.0"

__all__ = [
    "BackfoldError",
    "CompressionError",
    "ContextOverflowError",
    "Event",
    "InvalidRequestError",
    "ModelSummarizer",
    "Policy",
    "Session",
    "SummaryRequest",
    "View",
    "async_http_client",
    "http_client",
]
