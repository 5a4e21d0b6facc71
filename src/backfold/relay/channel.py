"""The pipeline's I/O, once for sync clients and once for async ones.

The pipeline is written once, as coroutines. With `SyncChannel` none of them ever suspends, so `finish`
runs them with no event loop.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent import futures
from typing import Any, TypeVar

import httpx2

from backfold.summarizers.request import SummaryError
from backfold.waiting import Waits, adrive, drive

T = TypeVar("T")


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, with no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        value: T = done.value
        return value
    raise RuntimeError("a sync client's pipeline tried to suspend")


class SyncChannel:
    loop = None

    def __init__(self, send: Callable[..., httpx2.Response]) -> None:
        self._send = send

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        """Returns with the body unread."""
        return self._send(request, stream=True)

    async def fetch(self, request: httpx2.Request) -> httpx2.Response:
        """Returns with the body read. Summary jobs call it from their own threads."""
        return self._send(request, follow_redirects=False)

    def reader(self, stream: Any) -> _SyncReader:
        return _SyncReader(stream)

    async def wait(self, waits: Waits[T]) -> T:
        return drive(waits)


class AsyncChannel:
    def __init__(self, send: Callable[..., Coroutine[Any, Any, httpx2.Response]]) -> None:
        self._send = send
        self.loop = asyncio.get_running_loop()

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        return await self._send(request, stream=True)

    async def fetch(self, request: httpx2.Request) -> httpx2.Response:
        # The request runs on the client's loop, which owns its connections and may close without notice.
        if not self.loop.is_closed():
            send = self._send(request, follow_redirects=False)
            sending = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(send, self.loop))
            try:
                while not (sending.done() or self.loop.is_closed()):
                    await asyncio.wait([sending], timeout=0.5)
            finally:
                sending.cancel()
            if not sending.cancelled():
                return sending.result()
        raise SummaryError("cancelled")

    def reader(self, stream: Any) -> _AsyncReader:
        return _AsyncReader(stream)

    async def wait(self, waits: Waits[T]) -> T:
        return await adrive(waits)


Channel = SyncChannel | AsyncChannel


class _SyncReader:
    """A sync stream cannot time out, so a read with a time limit runs in a thread."""

    def __init__(self, stream: httpx2.SyncByteStream) -> None:
        self._stream = stream
        self._chunks = filter(None, stream)
        self._pending: futures.Future[bytes] | None = None

    async def read(self, seconds: float | None = None) -> bytes | None:
        """The next raw chunk, which is empty at the end. None means a timeout, which loses no data."""
        if self._pending is None:
            if seconds is None:
                return next(self._chunks, b"")
            self._pending = futures.Future()
            threading.Thread(target=self._read_into, args=[self._pending], daemon=True).start()
        if not futures.wait([self._pending], seconds).done:
            return None
        done, self._pending = self._pending, None
        return done.result()

    def _read_into(self, future: futures.Future[bytes]) -> None:
        try:
            future.set_result(next(self._chunks, b""))
        except Exception as error:
            future.set_exception(error)

    async def close(self) -> None:
        self._stream.close()


class _AsyncReader:
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream
        self._chunks = aiter(stream)
        self._pending: asyncio.Task[bytes] | None = None

    async def read(self, seconds: float | None = None) -> bytes | None:
        if self._pending is None:
            if seconds is None:
                return await self._next()
            self._pending = asyncio.create_task(self._next())
        await asyncio.wait([self._pending], timeout=seconds)
        if not self._pending.done():
            return None
        done, self._pending = self._pending, None
        return done.result()

    async def _next(self) -> bytes:
        async for chunk in self._chunks:
            if chunk:
                return chunk
        return b""

    async def close(self) -> None:
        if self._pending:
            self._pending.cancel()
            await asyncio.gather(self._pending, return_exceptions=True)
        await self._stream.aclose()


class Relayed(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A response's raw bytes, each shown to `see` before it goes on."""

    def __init__(
        self, stream: object, channel: Channel, see: Callable[[bytes], None], end: Callable[[bool], None]
    ) -> None:
        """`end` is told whether the stream broke off, when it does or is closed."""
        self._stream = stream
        self._reader = channel.reader(stream)
        self._see = see
        self._end = end
        self._held: list[bytes | Exception] = []

    @property
    def elapsed(self) -> object:
        """httpx2 reads a response's elapsed time from its stream."""
        return getattr(self._stream, "elapsed", None)

    async def hold(self, seconds: float | None) -> int:
        """Reads one chunk ahead, and returns its length. That is 0 at the end, or if the time ran out."""
        try:
            chunk = await self._reader.read(seconds)
        except httpx2.TransportError as error:  # The client gets the error at this point of the stream.
            self._held.append(error)
            self._end(True)
            return 0
        if chunk is not None:
            self._see(chunk)
            self._held.append(chunk)
        return len(chunk or b"")

    async def _next(self) -> bytes:
        if not self._held:
            await self.hold(None)
        chunk = self._held.pop(0)
        if isinstance(chunk, Exception):
            raise chunk
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        while chunk := finish(self._next()):
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self._next():
            yield chunk

    def close(self) -> None:
        finish(self.aclose())

    async def aclose(self) -> None:
        self._end(False)
        await self._reader.close()
