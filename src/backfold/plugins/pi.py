"""pi, which shows its extensions the provider's own request, and sends what they return."""

from __future__ import annotations

from pathlib import Path
from types import MappingProxyType

from backfold.core.folding import FollowUp
from backfold.plugins.engine import Engine, spliced
from backfold.plugins.installing import Plugin, client_folder, shim
from backfold.providers import ANTHROPIC, GEMINI, OPENAI, RESPONSES
from backfold.providers.models import Window
from backfold.providers.plain import Json, get, positive

_RESERVE = 16_384  # tokens that it keeps free, unless its settings say otherwise
# By pi's name for an API. The requests of its others are not plain JSON, or have shapes of their own.
_FORMS = MappingProxyType(
    {
        "anthropic-messages": ANTHROPIC,
        "openai-completions": OPENAI,
        **dict.fromkeys(("openai-responses", "azure-openai-responses", "openai-codex-responses"), RESPONSES),
        **dict.fromkeys(("google-generative-ai", "google-vertex"), GEMINI),
    }
)


class _Pi:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._focus: dict[str, str] = {}  # for each session whose user has asked for a fold

    def request(self, call: Json) -> Json | None:
        """The fields of the request that change."""
        engine, session, body = self._engine, call["session"], call["payload"]
        if not (form := _FORMS.get(call["api"])) or form.is_held(body):
            engine.tell_once(engine.say("unread_api", api=call["api"]))
            return None
        driver, turn = engine.read(body, form, call["size"], stored=call["saved"])
        size, reserve = call["window"], positive(get(call, "compaction", "reserveTokens")) or _RESERVE
        window = Window(size, size, max(size - reserve, 0))
        # A follow-up to Gemini is built for its REST API, while pi calls it through an SDK.
        engine.set_up(turn, session, window, None if form is GEMINI else _follow_up)
        if (focus := self._focus.pop(session, None)) is not None:
            turn.manual, turn.focus = True, focus or None
        if not (changed := engine.changed_view(session, driver, turn)):
            return None
        view, _ = changed
        field = form.list_field
        fields = {name: value for name, value in view.request.items() if value is not body.get(name)}
        return {"list": field, "fields": fields | {field: spliced(body[field], view.request[field])}}

    def compact(self, call: Json) -> bool:
        """Whether pi should leave it. Its own summary would read the whole history, which may not fit."""
        if call["api"] not in _FORMS:
            return False
        if call["reason"] != "manual":  # one large output can pass its threshold; our next turn cures that
            return call["reason"] == "threshold" and self._engine.has_view(call["session"])
        self._focus[call["session"]] = call.get("focus") or ""
        self._engine.link.send(tell=self._engine.say("folds_next"))
        return True


def _follow_up(view: FollowUp, text: str, limit: int) -> Json:
    limit = min(max(limit, view.form.envelope(view.request).output_limit), view.room - len(text) // 2)
    body = view.form.follow_up(view.request, text, limit)
    streaming = {
        name: view.request[name] for name in view.request.keys() & {"stream", "stream_options", "betas"}
    }
    return {"text": text, "payload": body | streaming}


def _serve(engine: Engine) -> None:
    pi = _Pi(engine)
    calls = {"request": pi.request, "compact": pi.compact, "answered": engine.answered}
    engine.serve(calls | {"recall": engine.recall}, in_order=["answered"])


def _files(lang: str) -> dict[Path, str]:
    file = client_folder("PI_CODING_AGENT_DIR", ".pi/agent") / "extensions/backfold.js"
    return {file: shim("pi", "pi", lang, "link.js", "child.js", "pi.js")}


PLUGIN = Plugin("pi", "pi", _serve, _files)
