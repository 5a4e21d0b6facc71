"""Summaries from a model, over any provider's API.

`ModelSummarizer` sends either the transcript as text, or a follow-up to the agent's own cached request.
`inheriting` gives it the rules of the agent's request, such as where text may be sent and kept.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from backfold.core.cost import INSTRUCTION
from backfold.errors import NestingError
from backfold.providers import usage_of
from backfold.providers.base import Provider
from backfold.providers.endpoint import Endpoint, resolve, split_name
from backfold.providers.inheritance import (
    Inherited,
    headers_for_another_model,
    inherited,
    is_inherited_header,
    plain_spelling,
    without_secrets,
)
from backfold.providers.models import window_of
from backfold.providers.plain import Json, plain, without
from backfold.providers.replies import Answer, Usage
from backfold.summarizers.request import (
    USUAL_LIMIT,
    FollowUpRequest,
    ProviderDownError,
    Summarizer,
    Summary,
    SummaryError,
    SummaryRequest,
    output_limit,
)
from backfold.text import one_line

if TYPE_CHECKING:
    from backfold.providers.client import ModelClient

Billed = TypeVar("Billed", Summary, SummaryError)

# The task comes last as well: after a long text, models tend to continue it.
ASK_AGAIN = "Now write the summary, inside <summary></summary> tags."


class ModelSummarizer:
    """Asks the model named by "FORMAT:MODEL".

    The key and the base URL default to the variables that the provider's own SDK reads; a server with a
    URL of its own needs no key. `params` is merged into each request body, and None removes a field.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        window: int | None = None,
        headers: Mapping[str, str] | None = None,
        params: Mapping[str, Any] | None = None,
        max_retries: int = 2,
    ) -> None:
        resolved = resolve(model, base_url, api_key, headers)
        self._set_up(model, lambda: resolved, window, params, max_retries)

    def _set_up(
        self,
        model: str,
        endpoint: Callable[[], Endpoint],
        window: int | None = None,
        params: Mapping[str, Any] | None = None,
        max_retries: int = 2,
    ) -> None:
        self._form, self._model = split_name(model)
        self._endpoint = endpoint
        self.name = model if model.isprintable() else one_line(model)  # It may come from a request.
        self._window = window
        self._params = dict(params or {})
        self._settings: Json = {}  # what its format needs from the agent's request, at any server
        self._inherited = Inherited()  # what it gets only at the agent's own server
        self._agents_server: str | None = None  # its host and port, if they are known
        self._max_retries = max_retries

    def __repr__(self) -> str:
        return f"ModelSummarizer({self.name!r})"

    @cached_property
    def window(self) -> int | None:
        """As given, or else from the model table. With None, the session's window is used."""
        if self._window:
            return self._window
        if self._form.loads_models:  # Such a server runs a model with far less than the table says.
            requested = self._form.envelope(self._params).window
            return requested.size if requested and not requested.assumed_from else None
        listed = window_of(self._model)
        return listed.input_limit if listed else None

    def __call__(self, request: SummaryRequest) -> str:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:  # The caller's thread may already run a loop.
            return pool.submit(asyncio.run, self.acall(request)).result()

    async def acall(self, request: SummaryRequest) -> str:
        """Sessions use this one, because cancelling it closes the connection."""
        from backfold.providers.client import connect  # It imports httpx2, which is slow to load.

        endpoint, inherited = self._endpoint(), self._inherited
        if self._agents_server not in (None, endpoint.server):
            inherited = Inherited()
        async with connect(endpoint.adding(inherited.headers, inherited.query), self._max_retries) as client:
            if isinstance(request, FollowUpRequest):
                return await _follow_up(client, request, inherited.body)
            return await self._from_transcript(client, request, inherited.body)

    async def _from_transcript(
        self, client: ModelClient, request: SummaryRequest, inherited: Json
    ) -> Summary:
        form, model = client.endpoint.form, client.endpoint.model
        text = f"{request.transcript}\n\n{ASK_AGAIN}"
        first = output_limit(request)
        responses = []
        for limit in (first, first + USUAL_LIMIT):
            body = form.summary_request(model, request.instructions, text, limit)
            for fields in (self._settings, inherited, self._params):
                body = _merged(body, fields)
            try:
                responses.append(await _call(client, body))
            except SummaryError:
                if limit > first:  # The model may not allow so high a limit.
                    break
                raise
            # Only a short answer that was cut off gets more room: reasoning took what it had.
            answer = form.answer(responses[-1])
            if answer.stop != "cut_off" or len(answer.text) >= 4 * request.max_tokens:
                break
        return _summary(answer, responses)


class LateSummarizer(ModelSummarizer):
    """The relay's summarizer, which works its endpoint out only when a summary is asked for."""

    def __init__(self, model: str, endpoint: Callable[[], Endpoint], fields: Json | None = None) -> None:
        """`fields` are what its calls inherit from the agent's request."""
        self._set_up(model, endpoint)
        self._inherited = Inherited(fields or {})


def beside(
    summarizer: Summarizer | None, form: Provider, request: Json | None, server: str | None = None
) -> Summarizer | None:
    """The summarizer, with what its calls inherit from a request that is given as an SDK's arguments."""
    if not (request and isinstance(summarizer, ModelSummarizer)):
        return summarizer
    body, headers, query = form.on_the_wire(request)
    model = form.envelope(request).model
    return inheriting(summarizer, form, model, body, headers, query, server)


def inheriting(
    summarizer: ModelSummarizer,
    form: Provider,
    model: str,
    body: Json,
    headers: Mapping[str, Any],
    query: Mapping[str, Any],
    server: str | None,
) -> ModelSummarizer:
    """A copy whose calls keep the rules of one request to `model`, but none of its credentials.

    `server` is the host and port that the request goes to. If that is unknown, a summarizer of the same API
    is taken to be there too: a rule that its server refuses is safer than a rule that is dropped.
    """
    own_form, own_name = summarizer._form, summarizer._model  # noqa: SLF001
    suited = copy(summarizer)
    if own_form is form:
        suited._settings = form.settings_for_summaries(body | {"model": model}, own_name)  # noqa: SLF001
    at_one_gateway = server and own_form.shares_gateways and form.shares_gateways
    if own_form.api is form.api or at_one_gateway:
        is_own = own_name.removeprefix("models/") == model.removeprefix("models/")
        suited._inherited = _inheritance(form, body, headers, query, own_model=is_own)  # noqa: SLF001
        suited._agents_server = server  # noqa: SLF001 (a method would be a public promise)
    return suited


def _inheritance(
    form: Provider, body: Json, headers: Mapping[str, Any], query: Mapping[str, Any], *, own_model: bool
) -> Inherited:
    try:
        kept = plain(without_secrets(inherited(body, own_model=own_model)))
    except RecursionError:
        raise NestingError("the request") from None
    sent = {
        name.lower(): value
        for name, value in without_secrets(headers).items()
        if isinstance(value, str) and is_inherited_header(name)
    }
    if not own_model:
        sent = headers_for_another_model(sent, kept)
    moved = {argument: None for argument, header in form.header_arguments if header in sent}
    return Inherited(kept | moved, sent, without_secrets(query))


def is_own_model(summarizer: object, form: Provider, model: str) -> bool:
    """Whether a summarizer calls this very model, with no settings of its own that would change the cache."""
    return (
        isinstance(summarizer, ModelSummarizer)
        and summarizer.name.replace(":models/", ":") == f"{form.name}:{model.removeprefix('models/')}"
        and not summarizer._params  # noqa: SLF001 (a method would be a public promise)
    )


async def _follow_up(client: ModelClient, request: FollowUpRequest, inherited: Json) -> Summary:
    view = request.view
    # The model is known to allow the agent's own limit. Beyond that, only a modest one is safe to ask for.
    wanted = max(view.form.envelope(view.request).output_limit, output_limit(request))
    limit = min(wanted, view.room - INSTRUCTION) if view.form.output_shares_window else wanted
    body = inherited | view.form.follow_up(view.request, request.instructions, limit)
    removed = {name for name, value in inherited.items() if value is None}
    response = await _call(client, without(body, *removed))
    if (answer := view.form.answer(response)).calls:
        raise _billed(SummaryError("refused", "the model called a tool"), [response])
    return _summary(answer, [response])


async def _call(client: ModelClient, body: Json) -> Json:
    from backfold.providers.client import CallError

    try:
        return await client.call(client.endpoint.form.call_path(client.endpoint.model), body)
    except CallError as error:
        if error.kind in ("unreachable", "broken"):
            raise ProviderDownError("error", f"no answer from {client.host}: {error}") from None
        failure = ProviderDownError if error.status == 429 or error.status >= 500 else SummaryError
        raise failure("error", str(error), error.status) from None


def _summary(answer: Answer, responses: Sequence[Json]) -> Summary:
    if answer.stop != "done":
        raise _billed(SummaryError(answer.stop), responses)
    return _billed(Summary(answer.text), responses)


def _billed(outcome: Billed, responses: Sequence[Json]) -> Billed:
    calls = list(map(usage_of, responses))
    prompt, output = sum(call.prompt for call in calls), sum(call.output for call in calls)
    cached, written = sum(call.cached or 0 for call in calls), sum(call.written for call in calls)
    outcome.usage = Usage(prompt, cached, output, written)
    return outcome


def _merged(body: Json, params: Json) -> Json:
    merged = dict(body)
    # Gemini takes a field in either spelling, but not in both.
    objects = {plain_spelling(name): name for name, value in body.items() if isinstance(value, dict)}
    for name, value in params.items():
        if isinstance(value, dict) and (known := objects.get(plain_spelling(name))):
            merged[known] = _merged(body[known], value)
        else:
            merged[name] = value
    return {name: value for name, value in merged.items() if value is not None}
