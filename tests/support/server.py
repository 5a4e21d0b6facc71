"""A small threaded HTTP/1.1 server on loopback that sends exactly the bytes it is given."""

import contextlib
import json
import socket
import socketserver
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler


@dataclass(frozen=True)
class Raw:
    """A response, verbatim. `body` is bytes, text, JSON, or an iterator of byte chunks.

    Chunks are sent as they are yielded. An iterator that raises `ConnectionError` cuts the connection.
    """

    status: int = 200
    body: object = b""
    headers: dict | None = None


class Server(socketserver.ThreadingTCPServer):
    # A handler may be blocked on a test's event for good, so stopping never waits for one.
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.errors = []
        self.connections = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._accept, name="test-provider", daemon=True)
        self._thread.start()

    def _accept(self):
        while not self._stopping:
            self.handle_request()

    def stop(self):
        self._stopping = True
        # A last connection wakes the accepting thread, which saves it from polling.
        with socket.create_connection(self.server_address):
            self._thread.join()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            pass  # Clients hang up, and tests cut streams, on purpose.
        except BaseException as error:  # pytest's own failures are not Exceptions
            self.server.errors.append(error)

    def _serve(self):
        headers = {name.lower(): ", ".join(self.headers.get_all(name)) for name in self.headers}
        self._send(self.server.respond(self.command, self.path, headers, self._read(headers)))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = do_OPTIONS = _serve

    def _read(self, headers):
        if headers.get("transfer-encoding") != "chunked":
            return self._exactly(int(headers.get("content-length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            length = int(self.rfile.readline().split(b";")[0] or b"0", 16)
            chunks.append(self._exactly(length + 2)[:-2])
        return b"".join(chunks)

    def _exactly(self, length):
        data = self.rfile.read(length)
        if len(data) < length:
            raise ConnectionError("the client left in mid-request")
        return data

    def _send(self, raw):
        body = json.dumps(raw.body) if isinstance(raw.body, dict | list) else raw.body
        body = body.encode() if isinstance(body, str) else body
        whole = isinstance(body, bytes)
        if whole:
            headers = {"content-type": "application/json", "content-length": len(body)}
        else:
            headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        headers |= {name.lower(): value for name, value in (raw.headers or {}).items()}
        self.send_response_only(raw.status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if whole:
            self.wfile.write(body)
            return
        for chunk in filter(None, body):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")
