"""Summaries from a model, over any of the four APIs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from backfold.core.text import one_line
from backfold.formats.models import window_of
from backfold.formats.plain import Json
from backfold.models.endpoint import Endpoint, resolve
from backfold.models.endpoint import split_name as split_name
from backfold.summarizers.request import SummaryError, SummaryRequest

_FIRST_LIMIT = 8192  # tokens; nearly every model allows this much output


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
        endpoint: Callable[[], Endpoint] | None = None,  # for the relay, which works it out at the call
    ) -> None:
        _, self._model = split_name(model)
        if endpoint is None:
            resolved = resolve(model, base_url, api_key, headers)
        self._endpoint = endpoint or (lambda: resolved)
        self.name = model if model.isprintable() else one_line(model)  # It may come from a request.
        self._window = window
        self._params = dict(params or {})
        self._max_retries = max_retries

    def __repr__(self) -> str:
        return f"ModelSummarizer({self.name!r})"

    @cached_property
    def window(self) -> int | None:
        """As given, or else from the model table. With None, the session's window is used."""
        return self._window or ((listed := window_of(self._model)) and listed.input_limit) or None

    def __call__(self, request: SummaryRequest) -> str:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:  # The caller's thread may already run a loop.
            return pool.submit(asyncio.run, self.acall(request)).result()

    async def acall(self, request: SummaryRequest) -> str:
        """Sessions use this one, because cancelling it closes the connection."""
        from backfold.models.client import CallError, connect  # It imports httpx2, which is slow to load.

        endpoint = self._endpoint()
        # The task comes last as well: after a long text, models tend to continue it.
        text = f"{request.transcript}\n\nNow write the summary, inside <summary></summary> tags."
        # The output limit counts reasoning too, so it is generous. The answer's length is checked later.
        first = min(4 * request.max_tokens, max(_FIRST_LIMIT, request.max_tokens))
        async with connect(endpoint, self._max_retries) as client:
            for limit in (first, first + _FIRST_LIMIT):
                path, body = endpoint.form.summary_call(endpoint.model, request.instructions, text, limit)
                try:
                    answer = endpoint.form.answer(await client.call(path, _merged(body, self._params)))
                except CallError as error:
                    if limit > first:  # The model may not allow so high a limit.
                        break
                    if error.kind in ("unreachable", "broken"):
                        raise SummaryError("error", f"no answer from {client.host}: {error}") from None
                    raise SummaryError("error", str(error)) from None
                # Only a short answer that was cut off gets more room: reasoning took what it had.
                if answer.stop != "cut_off" or len(answer.text) >= 4 * request.max_tokens:
                    break
        if answer.stop != "done":
            raise SummaryError(answer.stop)
        return answer.text


def _merged(body: Json, params: Json) -> Json:
    merged = dict(body)
    for name, value in params.items():
        nested = isinstance(value, dict) and isinstance(body.get(name), dict)
        merged[name] = _merged(body[name], value) if nested else value
    return {name: value for name, value in merged.items() if value is not None}
