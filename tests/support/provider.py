"""A strict, scripted provider on loopback that speaks all four wire formats."""

import gzip
import json
import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace

import zstandard

from support.prompt_cache import PromptCache, Usage, cost
from support.refusals import (
    OVERFLOW,
    check_chatgpt_login,
    check_host,
    check_parameters,
    check_window,
    error_body,
)
from support.replies import Reply, output_tokens, render, response_shell
from support.server import Raw, Server
from support.streams import stream
from support.validator import Rejected, listed, messages_of, size, validate

__all__ = ["Call", "Provider", "Raw", "Reply", "path_for"]

SUMMARY_TAGS = "<summary></summary>"
PATHS = {"/v1/chat/completions": "openai", "/v1/responses": "responses", "/v1/messages": "anthropic"}
# Gemini CLI posts to v1beta, and the Python SDK to v1.
GEMINI_PATH = re.compile(r"/v1(?:beta)?/models/([^/:]+):(generateContent|streamGenerateContent)")


def path_for(format, model=None, stream=False):
    """Where to post a request. Only Gemini puts the model and streaming in the path."""
    if format == "gemini":
        return f"/v1beta/models/{model}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"
    return next(path for path, served in PATHS.items() if served == format)


@dataclass
class Call:
    """One request, as it arrived."""

    method: str
    path: str  # without the query
    query: str
    headers: dict  # names in lower case
    raw: bytes = field(repr=False)  # before decompression
    body: object = field(default=None, repr=False)  # None unless it is JSON
    format: str | None = None  # None off the model routes
    model: str = ""
    stream: bool = False
    tokens: int = 0  # the prompt's size
    number: int = 0  # its index in `Provider.calls`
    error: str | None = None  # why it was rejected
    summary: str | None = None  # "transcript" or "appended", if it asks for a summary
    usage: Usage | None = None  # None until it is answered with a `Reply`


class Provider:
    """Answers each acceptable request from `script`, else from `reply(call)`, else with "ok" or a summary.

    An answer is a `Reply`, a `Raw`, a string, or a function of the call that returns one. A rejected
    request uses up no answer. `routes` maps a path to a `Raw` or such a function, and comes before
    everything else. What a callback raises is raised again on leaving the `with` block.

    `appended_reply`, if set, answers the summary calls that are appended to a conversation, ahead of
    `script`. With `chatgpt_login`, Responses requests must stream and may not limit their output. `host`
    names a compatible server with rules and words of its own, from `refusals.HOSTS`.
    """

    def __init__(
        self, window=None, count=lambda text: len(text) // 4, reply=None, chatgpt_login=False, host=None
    ):
        self.window, self.count, self.reply, self.host = window, count, reply, host
        self.chatgpt_login, self.appended_reply = chatgpt_login, None
        self.cache = PromptCache()
        self.script, self.routes = deque(), {}
        self.calls, self.rejected = [], []
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = Server(self._respond)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        return self

    def __exit__(self, *exception):
        self._server.stop()
        if self._server.errors:
            raise self._server.errors[0]

    def bill(self, calls=None):
        """What these calls cost, or all so far, in multiples of the price of one input token."""
        return sum(cost(c.model, c.usage) for c in (self.calls if calls is None else calls) if c.usage)

    def _respond(self, method, target, headers, raw):
        call = parse(method, target, headers, raw)
        with self._lock:
            call.number = len(self.calls)
            self.calls.append(call)
        if call.path in self.routes:
            route = self.routes[call.path]
            return route(call) if callable(route) else route
        if call.format is None:
            return Raw(404, {"error": {"type": "not_found_error", "message": f"No route for {call.path}"}})
        try:
            self._check(call)
        except Rejected as error:
            call.error = error.message
            self.rejected.append(call)
            return _refuse(call, error)
        usage, store = self.cache.look_up(call, self.count)
        answer = self._answer(call)
        if isinstance(answer, Raw):
            return answer
        store()
        if read := min(answer.cached, call.tokens):
            usage = Usage(call.tokens - read, read)
        call.usage = replace(usage, output=sum(output_tokens(answer, self.count)))
        response = render(call, answer, self.count, call.usage, self.cache.reported)
        body = iter(stream(call, response)) if call.stream else response
        return Raw(200, body, {"x-request-id": f"req_{call.number}"})

    def _check(self, call):
        if not isinstance(call.body, dict):
            raise Rejected("We could not parse the JSON body of your request.")
        if self.chatgpt_login and call.format == "responses":
            check_chatgpt_login(call)
        check_parameters(call)
        validate(call.format, call.body, model=call.model)
        call.tokens = size(call.format, call.body, self.count)
        if self.host:
            check_host(call, self.host, self.window)
        elif self.window is not None:
            check_window(call, self.window)

    def _answer(self, call):
        with self._lock:
            if call.summary == "appended" and self.appended_reply is not None:
                answer = self.appended_reply
            else:
                answer = self.script.popleft() if self.script else self.reply
        if callable(answer):
            answer = answer(call)
        if answer is None:
            return Reply("ok" if call.summary is None else "Work went on.")
        return Reply(answer) if isinstance(answer, str) else answer


def parse(method, target, headers, raw):
    path, _, query = target.partition("?")
    call = Call(method, path, query, headers, raw, _decode(raw, headers.get("content-encoding")))
    fields = call.body if isinstance(call.body, dict) else {}
    if method == "POST" and (gemini := GEMINI_PATH.fullmatch(path)):
        call.format, call.model, call.stream = "gemini", gemini[1], gemini[2].startswith("stream")
    elif method == "POST" and path in PATHS:
        call.format = PATHS[path]
        call.model, call.stream = str(fields.get("model") or ""), bool(fields.get("stream"))
    # A malformed history is for the validator to refuse.
    with suppress(AttributeError, IndexError, TypeError, ValueError):
        call.summary = _summary_kind(fields)
    return call


def _summary_kind(body):
    *earlier, newest = messages_of(body)
    history = [
        message
        for message in messages_of(body)
        if (message.get("role") not in ("system", "developer") or (earlier and message is newest))
        and message.get("type") != "configuration_update"
    ]
    last = history[-1]
    parts = listed(last.get("content") or last.get("parts"))
    text = parts[-1] if isinstance(parts[-1], str) else parts[-1].get("text", "")
    if len(history) == len(parts) == 1:
        # The framework adapters ask for the tags only in the system prompt.
        return "transcript" if SUMMARY_TAGS in json.dumps(body) else None
    return "appended" if last.get("role", "user") in ("user", "system") and SUMMARY_TAGS in text else None


def _decode(raw, encoding):
    try:
        if encoding == "gzip":
            raw = gzip.decompress(raw)
        elif encoding == "zstd":
            # The streaming reader also takes frames that do not state their size.
            raw = zstandard.ZstdDecompressor().decompressobj().decompress(raw)
        return json.loads(raw)
    except (ValueError, OSError, EOFError, zstandard.ZstdError):
        return None


def _refuse(call, error):
    if call.format == "responses" and call.stream and error.code == OVERFLOW:
        failure = {"status": "failed", "error": {"code": OVERFLOW, "message": error.message}}
        return Raw(200, iter(stream(call, response_shell(call) | failure)))
    return Raw(400, error_body(call.format, error))
