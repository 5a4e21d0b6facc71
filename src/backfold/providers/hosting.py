"""Clouds that name the model in a request's path, and where each takes a call to another model."""

from __future__ import annotations

import re
from urllib.parse import quote

# Tuned models are named by their own kind of resource. Gemini CLI's login has no model in its path.
GEMINI = re.compile(
    r"(?:/models/([^/:]+)|/((?:tunedModels|endpoints)/[^/:]+)|/v1internal)"
    r":(?:generateContent|streamGenerateContent)$"
)
VERTEX = re.compile(
    r"/publishers/anthropic/models/(?!count-tokens:)([^/:]+):(?:rawPredict|streamRawPredict)$"
)
BEDROCK = re.compile(r"/model/(.+)/invoke(?:-with-response-stream)?$")  # an ARN has slashes
CONVERSE = re.compile(r"/model/(.+)/converse(?:-stream)?$")
AZURE = re.compile(r"/openai(?:/deployments/([^/]+)|/v1)?/(?:chat/completions|responses)$")


def gemini_path(path: str, model: str) -> str:
    base = GEMINI.sub("", path).removesuffix("/publishers/google")
    if model.startswith(("tunedModels/", "endpoints/")):
        return f"{base}/{model}:generateContent"
    publisher = "/publishers/google" if re.search("/publishers/google/|/endpoints/[^/]+$", path) else ""
    return f"{base}{publisher}/models/{model.removeprefix('models/')}:generateContent"


def vertex_path(path: str, model: str) -> str:
    return f"{VERTEX.sub('', path)}/publishers/anthropic/models/{quote(model, safe='@')}:rawPredict"


def bedrock_path(path: str, model: str) -> str:
    return f"{BEDROCK.sub('', path)}/model/{quote(model, safe=':')}/invoke"


def converse_path(path: str, model: str) -> str:
    return f"{CONVERSE.sub('', path)}/model/{quote(model, safe='')}/converse"


def dated_azure_path(path: str, ending: str, deployment: str) -> str:
    """On Azure's dated routes the path picks the deployment for Chat, and the body does for Responses."""
    picked = "" if ending == "/responses" else f"/deployments/{quote(deployment, safe='')}"
    return f"{AZURE.sub('', path)}/openai{picked}{ending}"
