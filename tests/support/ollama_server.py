"""A scripted Ollama. It loads, reloads and drops old messages as version 0.24 was seen to."""

import json

from support.provider import Provider, Raw, parse
from support.validator import Rejected, size, validate

TOO_LONG = "the input length exceeds the context length"


class Ollama(Provider):
    """`window` is the server's default, and `trained` caps it. `dropped` has the calls that lost messages."""

    def __init__(self, window=4_096, trained=32_768, **options):
        super().__init__(window=window, **options)
        self.trained, self.loaded, self.loads, self.dropped = trained, {}, 0, []

    def _respond(self, method, target, headers, raw):
        call = parse(method, target, headers, raw)
        if call.path == "/api/ps" and call.path not in self.routes:
            models = [{"name": name, "context_length": o["num_ctx"]} for name, o in self.loaded.items()]
            return Raw(200, {"models": models})
        if call.path != "/api/chat":
            return super()._respond(method, target, headers, raw)
        body = call.body
        call.model, call.stream = body.get("model", ""), body.get("stream", True)
        call.format = "ollama" if body.get("messages") else None
        with self._lock:
            call.number = len(self.calls)
            self.calls.append(call)
        if call.format is None:
            self._load(call)
            return Raw(200, {"model": call.model, "message": {"role": "assistant"}, "done": True})
        try:
            validate("ollama", body)
            self._fit(call, self._load(call))
        except Rejected as error:
            call.error = error.message
            self.rejected.append(call)
            return Raw(400, {"error": error.message})
        return answer if isinstance(answer := self._answer(call), Raw) else _response(call, answer)

    def _load(self, call):
        name, given = (
            call.model if ":" in call.model else f"{call.model}:latest",
            call.body.get("options") or {},
        )
        options = {
            "num_ctx": min(given.get("num_ctx", self.window), self.trained),
            "gpu": given.get("num_gpu"),
        }
        with self._lock:
            if call.body.get("keep_alive") == 0 and not call.format:
                self.loaded.pop(name, None)
            elif self.loaded.get(name) != options:
                self.loaded[name], self.loads = options, self.loads + 1
        return options["num_ctx"]

    def _fit(self, call, window):
        kept = list(call.body["messages"])
        while (tokens := size("ollama", call.body | {"messages": kept}, self.count)) > window:
            if call.body.get("truncate") is False:
                raise Rejected(TOO_LONG)
            self.dropped += [call] * (call not in self.dropped)
            oldest = next((at for at, message in enumerate(kept[:-1]) if message["role"] != "system"), None)
            if oldest is None:
                break
            del kept[oldest]
        call.tokens = min(tokens, window)


def _response(call, reply):
    calls = [
        {"id": f"call_{call.number:05d}{at:03d}", "function": {"index": at, "name": name, "arguments": args}}
        for at, (name, args) in enumerate(reply.calls)
    ]
    pieces = [{"thinking": reply.thinking}, {"content": reply.text[:1]}, {"content": reply.text[1:]}]
    empty = {"role": "assistant", "content": ""}
    line = {"model": call.model, "done": False}
    last = line | {
        "done": True,
        "done_reason": reply.finish,
        "prompt_eval_count": call.tokens,
        "prompt_eval_cached_count": reply.cached,
        "eval_count": 7,
    }
    if not call.stream:
        whole = {"content": reply.text, "thinking": reply.thinking, "tool_calls": calls}
        return Raw(200, last | {"message": empty | {name: value for name, value in whole.items() if value}})
    lines = [line | {"message": empty | one} for one in (*pieces, {"tool_calls": calls}) if any(one.values())]
    data = "".join(json.dumps(one) + "\n" for one in (*lines, last | {"message": empty})).encode()
    chunks = (data[at : at + 70] for at in range(0, len(data), 70))
    return Raw(200, chunks, {"content-type": "application/x-ndjson"})
