"""Adds up what the calls of one summary job use."""

from __future__ import annotations

from collections.abc import Callable

from backfold.core.folding import Spent
from backfold.providers.replies import Usage
from backfold.summarizers.request import FollowUpRequest, Summary, SummaryError, SummaryRequest
from backfold.text import Count


class Meter:
    def __init__(self, ask: Callable[[SummaryRequest], object], count: Count | None) -> None:
        """`count` estimates the calls that report no usage. With None, calls are free."""
        self._ask, self._count = ask, count
        self._calls: list[Usage] = []
        self._estimated = False

    def ask(self, request: SummaryRequest) -> object:
        try:
            answer = self._ask(request)
        except SummaryError as error:
            self._calls.append(error.usage)
            raise
        if isinstance(answer, Summary) and answer.usage.prompt:
            self._calls.append(answer.usage)
        elif self._count and isinstance(answer, str):
            view = request.view.tokens if isinstance(request, FollowUpRequest) else 0
            prompt = view + self._count(request.instructions) + self._count(request.transcript)
            self._calls.append(Usage(prompt, None, self._count(answer)))
            self._estimated = True
        return answer

    def spent(self) -> Spent:
        return Spent(
            input_tokens=sum(call.prompt for call in self._calls),
            output_tokens=sum(call.output for call in self._calls),
            cached_tokens=sum(call.cached or 0 for call in self._calls),
            estimated=self._estimated,
            written=sum(call.written for call in self._calls),
        )
