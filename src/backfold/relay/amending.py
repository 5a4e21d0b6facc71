"""Adds text to the end of a reply in Anthropic's format. It is the only change that a response ever gets."""

from __future__ import annotations

from collections.abc import AsyncIterator

import httpx2

from backfold.providers.framing import Framer
from backfold.providers.plain import Json, as_object, encode_json, get
from backfold.relay.bodies import server_sent


def with_ending(response: httpx2.Response, text: str) -> httpx2.Response:
    """A reply that does not end by itself, and in text, stays as it is."""
    stale = (b"content-encoding", b"content-length")
    headers = [(name, value) for name, value in response.headers.raw if name.lower() not in stale]
    return httpx2.Response(response.status_code, headers=headers, stream=_Amended(response, text))


class _Amended(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response, text: str) -> None:
        self._response, self._text = response, text
        self._in_text = False
        self._held: list[Json] = []  # the end of a text block, until it is known to be the last

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if not (kind := self._response.headers.get("content-type", "")).startswith("text/event-stream"):
            yield self._whole(await self._response.aread())
            return
        framer = Framer(kind)
        async for chunk in self._response.aiter_bytes():
            for event in framer.feed(chunk):
                yield server_sent(self._after(as_object(event)))
        last = [one for event in framer.feed(b"", last=True) for one in self._after(as_object(event))]
        yield server_sent([*last, *self._held]) + framer.rest

    async def aclose(self) -> None:
        await self._response.aclose()

    def _whole(self, data: bytes) -> bytes:
        body = as_object(data)
        if body.get("stop_reason") != "end_turn" or not isinstance(get(body, "content", -1, "text"), str):
            return data
        body["content"][-1]["text"] += self._text
        return encode_json(body)

    def _after(self, event: Json) -> list[Json]:
        """The events to send on, now that this one has come."""
        kind = event.get("type")
        if kind == "ping":
            return [event]
        if kind == "content_block_start":
            self._in_text = get(event, "content_block", "type") == "text"
        held, self._held = self._held, []
        if kind == "content_block_stop" and self._in_text:
            self._held = [event]
            return held
        if held and get(event, "delta", "stop_reason") == "end_turn":
            delta = {"type": "text_delta", "text": self._text}
            held.insert(0, {"type": "content_block_delta", "index": held[0].get("index"), "delta": delta})
        return [*held, event]
