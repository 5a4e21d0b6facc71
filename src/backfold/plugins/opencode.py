"""opencode, which lets its plugins edit the messages of each request, in a shape of its own."""

from __future__ import annotations

from pathlib import Path

from backfold.clients.opencode.log import as_sent
from backfold.core.feedback import Sent
from backfold.plugins.engine import Engine, spliced
from backfold.plugins.installing import Plugin, client_folder, shim
from backfold.providers import ANTHROPIC
from backfold.providers.models import Window
from backfold.providers.plain import Json, get, positive
from backfold.recall import answering

_OUTPUT, _RESERVE = (
    32_000,
    20_000,
)  # the most tokens that it asks for, and that it keeps free of an input limit
_Origin = tuple[int, list[Json]]  # the client's message, and its part behind each block


class _Opencode:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lengths: dict[str, tuple[int, object]] = {}  # of each session's last request, with its last id

    def request(self, call: Json) -> list[object] | None:
        engine, session, messages = self._engine, call["session"], call["messages"]
        if not (window := _window(call.get("limit"))):
            engine.tell_once(engine.say("no_window", model=call["model"]))
            return None
        self._note_answer(session, messages)
        with engine.reading():
            sent_as = [(at, *one) for at, message in enumerate(messages) for one in as_sent(message)]
        request = {
            "model": call["model"],
            "messages": [message for _, message, _ in sent_as],
            "tools": [answering.tool(ANTHROPIC)],
            "thinking": {"type": "enabled"},  # it does not say how a model thinks, so assume the strictest
        }
        driver, turn = engine.read(request, ANTHROPIC, call["size"])
        engine.set_up(turn, session, window)
        if not (changed := engine.changed_view(session, driver, turn)):
            return None
        _, sent = changed
        with engine.reading():
            return spliced(messages, _view(messages, [(at, parts) for at, _, parts in sent_as], sent))

    def _note_answer(self, session: str, messages: list[Json]) -> None:
        """The message that follows the last request has what the provider said about its view."""
        length, last = self._lengths.get(session, (0, None))
        self._lengths[session] = len(messages), get(messages, -1, "info", "id")
        info = get(messages, length, "info")
        if length and get(messages, length - 1, "info", "id") == last and get(info, "role") == "assistant":
            paths = (("input",), ("cache", "read"), ("cache", "write"), ("output",))
            usage = [get(info, "tokens", *path) for path in paths]
            error = get(info, "error", "data", "message")
            self._engine.answered({"session": session, "usage": usage, "error": error})


def _window(limit: object) -> Window | None:
    if not (size := positive(get(limit, "context"))):
        return None
    output = min(positive(get(limit, "output")) or _OUTPUT, _OUTPUT, size // 2)
    if stated := positive(get(limit, "input")):
        return Window(size, stated, max(stated - min(_RESERVE, output), 0))
    return Window(size, size - output, size - output)


def _view(messages: list[Json], origins: list[_Origin], sent: Sent) -> list[Json]:
    """The rewrite, made on the client's own messages. One that does not change stays the same object."""
    layout, rewrite, fold = sent.layout, sent.rewrite, sent.rewrite.fold
    new_parts: dict[int, dict[int, Json | None]] = {}  # by the message, and by the identity of a part
    for place, edit in rewrite.edits.items():
        at, parts = origins[place[0]]
        part = parts[layout.part(place).slot]
        new_parts.setdefault(at, {})[id(part)] = _edited(part, edit.text)
    for index in layout.stripped(rewrite):
        at, parts = origins[index]
        new_parts.setdefault(at, {}).update({id(part): None for part in parts if part["type"] == "reasoning"})
    view = list(messages)
    for at, changed in new_parts.items():
        edited = (changed.get(id(part), part) for part in view[at]["parts"])
        view[at] = view[at] | {"parts": list(filter(None, edited))}
    if not fold:
        return view
    start, cut = origins[fold.start][0], origins[fold.cut][0]
    carried = sorted({origins[index][0] for index in fold.carried})
    memory = {"type": "text", "text": fold.text_for(recall=True), "synthetic": True}
    frozen, host = view[:start], [one for one in view[:start] if one["info"]["role"] == "user"][-1]
    if host is frozen[-1]:
        frozen[-1] = host | {"parts": [*host["parts"], memory]}
    else:  # the zone ends in the client's own summary
        frozen.append({"info": host["info"] | {"id": f"{host['info']['id']}m"}, "parts": [memory]})
    return [*frozen, *(view[at] for at in carried), *view[cut:]]


def _edited(part: Json, text: str) -> Json:
    if part["type"] != "tool":
        return {"type": "text", "text": text}
    state = part["state"]
    if state["status"] == "completed":
        return part | {"state": state | {"output": text, "attachments": []}}
    return part | {"state": state | {"status": "error", "error": text, "metadata": {}}}


def _serve(engine: Engine) -> None:
    engine.serve({"request": _Opencode(engine).request, "recall": engine.recall})


def _files(lang: str) -> dict[Path, str]:
    file = client_folder("XDG_CONFIG_HOME", ".config") / "opencode/plugins/backfold.js"
    return {file: shim("opencode", "opencode", lang, "link.js", "child.js", "opencode.js")}


PLUGIN = Plugin("opencode", "opencode", _serve, _files)
