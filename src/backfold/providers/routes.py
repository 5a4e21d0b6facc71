"""The formats over HTTP: which paths carry a conversation, and what errors look like on each."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

from backfold.providers import ANTHROPIC, CONVERSE, GEMINI, OLLAMA, OPENAI, RESPONSES, hosting
from backfold.providers.base import Format
from backfold.providers.plain import Json, get, items, positive

_ENDINGS = (
    ("/chat/completions", OPENAI),
    ("/responses", RESPONSES),
    ("/v1/messages", ANTHROPIC),
    ("/api/chat", OLLAMA),
)
# Other routes that carry a conversation, and the name of each one's API.
_UNREAD = (
    (r"/interactions$", "Interactions"),
    (r"/v[12]/chat$", "Cohere Chat"),
    (r"/threads(/[^/]+)?/runs$", "Assistants"),
    (r"(?<!/count-tokens):(rawPredict|streamRawPredict)$", "rawPredict"),
    (r"^(?!.*/threads/).*/messages$", "Messages (with no /v1 in its path)"),
)
_OPENING_EVENTS = ("response.created", "response.in_progress", "response.queued")
# Where local servers state the window that a model was loaded with, and under which name.
WINDOW_PAGES = (
    ("/props", "n_ctx"),  # llama.cpp
    ("/v1/models", "max_model_len"),  # vLLM
    ("/api/ps", "context_length"),  # Ollama
    ("/api/v0/models", "loaded_context_length"),  # LM Studio
)
# Under which names a hosted models route states a model's limit.
WINDOW_FIELDS = (
    "max_input_tokens",  # Anthropic
    "inputTokenLimit",  # Gemini
    "context_length",  # OpenRouter, Together
    "context_window",  # Groq
    "max_context_length",  # Mistral
    "max_model_len",  # vLLM
)


@dataclass(frozen=True, slots=True)
class Route:
    form: Format
    model: str = ""  # where the path names it
    wrapped: bool = False  # Gemini CLI's login wraps the request in an envelope
    cloud: Literal["", "azure", "bedrock", "vertex"] = ""
    deployment: str = ""  # Azure's, where the path names it
    dated: bool = False  # one of Azure's routes that need an api-version
    late_errors: bool = False  # a stream's first event may be an error that another view can cure

    def is_foreign(self, body: Json) -> bool:
        """Bedrock has one route for all makers' models, and each maker has its own body."""
        return self.form is ANTHROPIC and self.cloud == "bedrock" and "anthropic_version" not in body

    def is_empty(self, body: Json) -> bool:
        """With no messages, Ollama loads or unloads a model, and Bedrock runs a stored prompt."""
        return self.form in (OLLAMA, CONVERSE) and not body.get("messages")

    def strictness(self, body: Json) -> Json:
        """The fields that make a server report an overflow, where it would drop old messages in silence."""
        return {"truncate": False} if self.form is OLLAMA and body.get("truncate") is None else {}

    def request(self, body: Json) -> Any:
        """The request as a session reads it."""
        if self.wrapped:
            return (
                {**inner, "model": body.get("model")}
                if isinstance(inner := body.get("request"), dict)
                else None
            )
        return body | {"model": self.model} if self.model else body

    def body(self, original: Json, messages_from: Json) -> Json:
        """The inverse, for a view."""
        if self.form is not GEMINI:
            unnamed = self.model and "model" not in original
            return {k: v for k, v in messages_from.items() if k != "model"} if unnamed else messages_from
        contents = {"contents": messages_from["contents"]}
        return original | ({"request": original["request"] | contents} if self.wrapped else contents)

    def fails_late(self, body: Json) -> bool:
        """Whether an overflow comes as an event, after a status of 200."""
        return self.form is RESPONSES and bool(body.get("stream"))

    def may_fail_late(self, body: Json) -> bool:
        return self.late_errors or self.fails_late(body)

    def summary_path(self, path: str, form: Format, model: str, *, own: bool = False) -> str | None:
        """Where the same server takes a summary call in `form`, if that can be told from this path.

        `own`: the model has the name that the request gives its own.
        """
        if form.api is not self.form.api or self.wrapped:
            return None
        if form is GEMINI:
            return hosting.gemini_path(path, model)
        if form is CONVERSE:
            return hosting.converse_path(path, model)
        if self.cloud == "vertex":
            return hosting.vertex_path(path, model)
        if self.cloud == "bedrock":
            return hosting.bedrock_path(path, model)
        endings: dict[Format, str] = {known: ending for ending, known in _ENDINGS}
        if self.dated:
            return hosting.dated_azure_path(path, endings[form], (own and self.deployment) or model)
        return path.removesuffix(endings[self.form]) + endings[form]

    def summary_body(self, original: Json, body: Json) -> Json:
        """Vertex and Bedrock refuse a body that names a model, or that names no version."""
        if self.form is not ANTHROPIC or self.cloud not in ("bedrock", "vertex"):
            return body
        version = {"anthropic_version": original.get("anthropic_version")}
        return version | {name: value for name, value in body.items() if name != "model"}

    def models_paths(self, path: str, model: str) -> list[str]:
        """Where the same server describes a model: on its own page, or in the list of all."""
        if self.cloud in ("bedrock", "vertex") or (self.form is GEMINI and "/" in self.model):
            return []
        if (
            self.form is OLLAMA
            or self.wrapped
            or not re.fullmatch(r"\w[ -~]{0,200}", model, re.ASCII)
            or ".." in model
        ):
            return []
        base = hosting.GEMINI.sub("", path) if self.model else re.sub(r"/(chat/completions|\w+)$", "", path)
        own = f"{base}/models/{quote(model, safe='')}"
        return [own] if self.form is GEMINI else [own, f"{base}/models"]

    def error(self, status: int, message: str, code: str | None = None) -> Json:
        if self.form is GEMINI:
            name = "INVALID_ARGUMENT" if status < 500 else "UNAVAILABLE"
            return {"error": {"code": status, "message": message, "status": name}}
        if self.form is OLLAMA:
            return {"error": message}
        if self.form is CONVERSE:
            refusal = "AccessDeniedException" if status in (401, 403) else "ValidationException"
            return {"__type": refusal if status < 500 else "ServiceUnavailableException", "message": message}
        kind = "api_error" if status >= 500 else "invalid_request_error"
        if self.form is ANTHROPIC:
            kind = "request_too_large" if status == 413 else kind
            beside = {"message": message} if self.cloud == "bedrock" else {}  # where AWS's SDKs look
            return {"type": "error", "error": {"type": kind, "message": message}} | beside
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def overflow(self, tokens: int, limit: int, reason: str) -> Json:
        """In the provider's own words first: clients recover by matching them."""
        words = {
            OPENAI: f"This model's maximum context length is {limit} tokens. "
            f"However, your messages resulted in {tokens} tokens.",
            RESPONSES: "Your input exceeds the context window of this model.",
            ANTHROPIC: f"prompt is too long: {tokens} tokens > {limit} maximum.",
            GEMINI: f"The input token count ({tokens}) exceeds "
            f"the maximum number of tokens allowed ({limit}).",
            CONVERSE: "Input is too long for requested model.",
            OLLAMA: "the input length exceeds the context length.",
        }
        return self.error(400, f"{words[self.form]} backfold: {reason}", "context_length_exceeded")


def route(method: str, path: str, query: Container[str] = ()) -> Route | None:
    if method != "POST":
        return None
    if gemini := hosting.GEMINI.search(path):
        model = gemini[1] or gemini[2] or ""
        return Route(GEMINI, model, wrapped=not model)
    if vertex := hosting.VERTEX.search(path):
        return Route(ANTHROPIC, vertex[1], cloud="vertex")
    if bedrock := hosting.BEDROCK.search(path):
        return Route(ANTHROPIC, bedrock[1], cloud="bedrock", late_errors=path.endswith("-stream"))
    if converse := hosting.CONVERSE.search(path):
        return Route(CONVERSE, converse[1], cloud="bedrock", late_errors=path.endswith("-stream"))
    form = next((form for ending, form in _ENDINGS if path.endswith(ending)), None)
    if form and (azure := hosting.AZURE.search(path)):
        # Gateways have paths that start with /openai too, but they take no version.
        dated = bool(azure[1]) or ("api-version" in query and "/v1/" not in azure[0])
        return Route(form, cloud="azure", deployment=azure[1] or "", dated=dated)
    return Route(form) if form else None


def unread_api(method: str, path: str) -> str | None:
    """For a path that has no `route`: the name of its API, if it carries a conversation all the same."""
    return next((api for pattern, api in _UNREAD if method == "POST" and re.search(pattern, path)), None)


def late_failure(error: Json, model: object) -> list[Json]:
    """An error as the events of a Responses stream."""
    response = {"id": "resp_backfold", "object": "response", "created_at": 0, "model": model, "output": []}
    failed = {"status": "failed", "error": {name: error["error"][name] for name in ("code", "message")}}
    return [
        {"type": "response.created", "sequence_number": 0, "response": response | {"status": "in_progress"}},
        {"type": "response.failed", "sequence_number": 1, "response": response | failed},
    ]


def only_opens(event: Json) -> bool:
    return event.get("type") in _OPENING_EVENTS or "messageStart" in event


def is_error(event: Json) -> bool:
    return event.get("type") in ("error", "response.failed") or bool(event.get("error"))


def unwrapped(event: Json) -> Json:
    """Behind Gemini CLI's login, each response comes in an envelope."""
    inner = event.get("response")
    return inner if isinstance(inner, dict) and inner.keys() & {"usageMetadata", "candidates"} else event


def served_model(event: Json) -> str:
    """The model that a response, or one of its events, says that it came from."""
    model = event.get("model") or get(event, "message", "model") or get(event, "response", "model")
    model = model or event.get("modelVersion")
    return model if isinstance(model, str) else ""


def with_usage(earlier: Json, event: Json) -> Json:
    """The event to read usage from. In Messages, a delta's fields overwrite those of the start."""
    if event.get("type") not in ("message_start", "message_delta"):
        return unwrapped(event)
    usage = get(event, "message", "usage") or event.get("usage")
    fresh = (
        {name: value for name, value in usage.items() if value is not None} if isinstance(usage, dict) else {}
    )
    return {"usage": (get(earlier, "usage") or {}) | fresh}


def stated_window(page: Any, field: str, model: str) -> int:
    listed = items(get(page, "data")) or items(get(page, "models"))
    names = (model, f"{model}:latest")
    named = [entry for entry in listed if get(entry, "id") in names or get(entry, "name") in names]
    entry = get(page, "default_generation_settings") or (get(named, 0) if listed else page)
    return positive(get(entry, field))
