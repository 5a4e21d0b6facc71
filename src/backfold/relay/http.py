"""Reading a request's body, copying a request, and making a response of our own."""

from __future__ import annotations

from datetime import timedelta

import httpx2

from backfold.core.events import Event
from backfold.providers import routes
from backfold.providers.plain import Json
from backfold.relay import bodies
from backfold.relay.channel import Channel

HEADER = "x-backfold"


def answer(
    request: httpx2.Request, status: int, body: Json | bytes, kind: str = "application/json"
) -> httpx2.Response:
    """A response of our own, unread like any other."""
    data = body if isinstance(body, bytes) else bodies.dumps(body)
    headers = {"content-type": kind, "content-length": str(len(data)), HEADER: "refused"}
    response = httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(data), request=request)
    response.elapsed = timedelta()
    return response


async def read_body(request: httpx2.Request, channel: Channel) -> bytes:
    length = request.headers.get("content-length", "")
    if length.isdigit() and int(length) > bodies.MAX_BODY:
        raise bodies.TooLargeError
    reader, chunks, size = channel.reader(request.stream), [], 0
    while chunk := await reader.read():
        if (size := size + len(chunk)) > bodies.MAX_BODY:
            raise bodies.TooLargeError
        chunks.append(chunk)
    return b"".join(chunks)


def with_body(request: httpx2.Request, body: bytes, *, encoded: bool = True) -> httpx2.Request:
    stale = (b"content-length", b"transfer-encoding", *(() if encoded else (b"content-encoding",)))
    headers = [(name, value) for name, value in request.headers.raw if name.lower() not in stale]
    headers.append((b"content-length", b"%d" % len(body)))
    return httpx2.Request(
        request.method, request.url, headers=headers, content=body, extensions=request.extensions
    )


def refusal(
    request: httpx2.Request, route: routes.Route, body: Json, event: Event, model: str
) -> httpx2.Response:
    """A failed ladder, as the provider's own overflow error."""
    error = route.overflow(event.tokens_after, event.budget, event.message())
    if not route.fails_late(body):
        return answer(request, 400, error)
    events = routes.late_failure(error, model)
    data = b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), bodies.dumps(e)) for e in events)
    return answer(request, 200, data, "text/event-stream")
