"""The agents' model: the shared client, with errors that can be told in the user's language."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import httpx2

from backfold import providers
from backfold.agents.errors import AgentError
from backfold.phrases import Notice
from backfold.providers.asking import ask_provider, ask_window, is_hosted
from backfold.providers.client import CallError, ModelClient
from backfold.providers.endpoint import Endpoint, EndpointError, resolve
from backfold.providers.models import Window, window_for, window_of
from backfold.providers.plain import Json
from backfold.providers.replies import Reply
from backfold.text import one_line


class ModelError(AgentError):
    """`said` is the server's own error, for `Session.observe_error`."""

    said: object = None


def endpoint_of(name: str, base_url: str | None) -> Endpoint:
    if not name.isprintable():  # The name is shown on the terminal.
        raise AgentError("model.name", name=name, formats=", ".join(providers.PROVIDERS))
    try:
        return resolve(name, base_url)
    except EndpointError as error:
        facts = {fact: one_line(text) for fact, text in error.facts.items()}
        raise AgentError(
            f"model.{error.kind}", name=name, formats=", ".join(providers.PROVIDERS), **facts
        ) from None


class Model:
    def __init__(self, client: ModelClient) -> None:
        self.endpoint = endpoint = client.endpoint
        # A gateway may translate the request, so only OpenAI's own address is refused.
        if endpoint.url == endpoint.form.api.url and endpoint.form.refuses_tools(endpoint.model):
            raise AgentError("model.needs_responses", model=endpoint.model)
        self.has_answered = False
        self._client = client

    async def ask(self, request: Json, on_text: Callable[[str], None]) -> Reply:
        form = self.endpoint.form
        try:
            response = await self._client.call(*form.turn_call(request), on_text)
            if form.reply_field and form.reply_field not in response:
                raise self._error("unreadable")
            reply = form.reply(response, self.endpoint.model)
        except CallError as error:
            kind = {401: "unauthorized", 404: "not_found"}.get(error.status, error.kind)
            raise self._error(kind, str(error), error.said) from None
        except (TypeError, LookupError, AttributeError):  # The events have some other shape.
            raise self._error("unreadable") from None
        self.has_answered = True
        return reply

    async def window(self, tell: Callable[[Notice], None]) -> int:
        """What a local server states, the model table lists or the provider states, or else the family's."""
        url, headers, model = httpx2.URL(self.endpoint.url), self.endpoint.headers, self.endpoint.model
        try:
            if stated := await ask_window(self._client.send, url, headers, model):
                return stated
        except httpx2.TransportError as error:
            raise self._error("unreachable", type(error).__name__) from None
        found = window_of(model)
        # A local server may run a model with far less than its family has, and cut prompts silently.
        if found is None and is_hosted(url.host, model):
            found = await self._stated_window() or window_for(model, tell=tell)
        if found is None:
            raise AgentError("model.window", name=f"{self.endpoint.form.name}:{model}")
        return found.input_limit

    async def _stated_window(self) -> Window | None:
        path = self.endpoint.form.call_path(self.endpoint.model)  # Models are listed beside it.
        like = httpx2.Request("POST", self.endpoint.url_for(path), headers=self.endpoint.headers)
        with suppress(httpx2.TransportError):  # The first turn will meet this error, and report it.
            return await ask_provider(
                self._client.send, like, like.headers.multi_items(), self.endpoint.model
            )
        return None

    def _error(self, kind: str, detail: str = "", said: object = None) -> ModelError:
        host, variable = self._client.host, self.endpoint.key_variable
        error = ModelError(f"model.{kind}", host=host, detail=one_line(detail), variable=variable)
        error.said = said
        return error
