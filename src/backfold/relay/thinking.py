"""A request without its signed thinking, for when no view could be prepared."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from backfold.errors import InvalidRequestError
from backfold.providers.base import Format
from backfold.providers.plain import Json, get, items


def without_thinking(form: Format, request: Json) -> Json | None:
    """None if it has none. A message that cannot be read stays as it is."""

    def stripped(message: Any) -> Any:
        with suppress(InvalidRequestError):
            if form.read(message, "message").signed:
                return form.without_reasoning(message)
        return message

    before = items(get(request, form.list_field))
    after = list(map(stripped, before))
    return None if after == before else form.finish(request, after)
