"""Serving the proxy with uvicorn."""

from __future__ import annotations

import ctypes
import errno
import gc
import re
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import MappingProxyType

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from backfold.errors import SettingError
from backfold.relay.proxy import Proxy

_H2C = re.compile(rb"(?i)\r\nupgrade: *h2c(?=\r\n)")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CURES = MappingProxyType(
    {
        errno.EADDRINUSE: "Stop the program that uses it, or choose another with --port",
        errno.EACCES: "Choose one above 1023 with --port",
        None: "Choose one up to 65535 with --port",
    }
)


class _Protocol(HttpToolsProtocol):
    def data_received(self, data: bytes | memoryview) -> None:
        data = bytes(data)
        # httptools drops the body of a request that offers HTTP/2, as Java's client does by default.
        if self.cycle is None or self.cycle.response_complete:
            offer = _H2C.search(data, 0, data.find(b"\r\n\r\n") + 2)
            data = data[: offer.start()] + data[offer.end() :] if offer else data
        super().data_received(data)


def tune_process() -> None:
    """Tunes the interpreter and the allocator. Call it only in a process that does nothing but proxy."""
    # After each system call, the event loop waits up to this long for a busy thread to release the GIL.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    gc.set_threshold(50_000)  # A decoded request is many objects, and they are freed with no collection.
    # By default glibc maps and unmaps memory for each copy of each large body.
    with suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def listen(host: str, port: int) -> socket.socket:
    """Connections queue from here on, so nobody has to wait for the server to start."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        cure = _CURES.get(getattr(error, "errno", None), "Pass --host with an address of this machine")
        raise SettingError(f"cannot listen on {host}, port {port}: {cause}. {cure}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server(proxy: Proxy) -> uvicorn.Server:
    config = uvicorn.Config(
        proxy,
        interface="asgi3",
        http=_Protocol,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,  # a path or a query can hold a key
        server_header=False,
        date_header=False,
        proxy_headers=False,
        timeout_keep_alive=120,  # longer than clients' own, so that none is closed as they reuse it
        timeout_graceful_shutdown=3,
    )
    return uvicorn.Server(config)


@contextmanager
def in_background(proxy: Proxy, listener: socket.socket) -> Iterator[None]:
    running = server(proxy)
    thread = threading.Thread(target=running.run, args=[[listener]], name="backfold-proxy", daemon=True)
    thread.start()
    try:
        yield
    finally:
        while thread.is_alive() and not running.started:  # stopped any earlier, it would skip its shutdown
            thread.join(0.01)
        running.should_exit = True
        thread.join(10)
