"""What `serve` and `run` have in common: their settings and their log."""

from __future__ import annotations

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from backfold.cli import shared
from backfold.core.events import Event
from backfold.files import decode
from backfold.phrases import LANGUAGES, Notice, phrase
from backfold.text import printable

if TYPE_CHECKING:
    from backfold.relay.settings import Settings


def option(flag: str, **details: Any) -> Callable[[shared.Command], shared.Command]:
    """A flag that a variable of the same name can also set. If neither is set, the TOML file decides."""
    variable = "BACKFOLD_" + flag[2:].upper().replace("-", "_")
    return click.option(flag, envvar=variable, default=None, **details)


_limit_option = partial(option, type=shared.Number(0), metavar="N")
options = shared.together(
    option(
        "--window",
        type=shared.Tokens(),
        help="The model's window, in tokens. Default: as listed for each model.",
    ),
    option(
        "--summarizer",
        metavar="FORMAT:MODEL",
        help="The model that writes summaries, or digest for none. "
        "Default: the request's own model and key, which is billed.",
    ),
    option("--summarizer-url", metavar="URL", help="Base URL of the summarizer's server."),
    shared.policy_options,
    option("--shadow", is_flag=True, help="Change nothing, and report what would have been done."),
    click.option(
        "--redact",
        metavar="REGEX",
        multiple=True,
        help="Keep what matches out of summaries, the store and the page. May be repeated.",
    ),
    option(
        "--store",
        metavar="URL",
        help="sqlite:///FILE, postgresql://… or memory, which writes nothing. "
        "Default: a file in your data folder.",
    ),
    _limit_option("--keep-days", help="Days that an unused conversation is kept. Default: 30."),
    _limit_option("--keep-mb", help="The store's size limit. The store remembers it. Default: 1024."),
    option("--lang", type=click.Choice(LANGUAGES), help="Language of messages. Default: the locale's."),
    option("--log-format", type=click.Choice(("text", "json")), help="The log's format. Default: text."),
    option("--config", metavar="FILE", help="A TOML file with these settings and the whole policy."),
)


def configure(flags: dict[str, Any]) -> tuple[dict[str, Any], Settings]:
    """Every setting by name, where a flag beats the file, and the `Settings` that the relay takes."""
    from backfold.relay.settings import read_toml, settings_from

    given = {name: value for name, value in flags.items() if value is not None}
    values: dict[str, Any] = {"lang": shared.locale(), "log_format": "text"}
    file = given.get("config")
    with shared.blaming(file):
        if file:
            values |= read_toml(decode(Path(file).read_bytes()))
        return values | given, settings_from(values, given)


def log_to(handler: logging.Handler, values: dict[str, Any]) -> None:
    handler.setFormatter(_LogFormatter(values))
    levels = {"backfold": logging.DEBUG, "uvicorn": logging.ERROR, "asyncio": logging.WARNING}
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)


def said(record: logging.LogRecord, lang: str) -> str | None:
    """The record's message in a language, if it is an event or a notice."""
    source = getattr(record, "event", record.msg)
    return source.message(lang) if isinstance(source, Event | Notice) else None


class _LogFormatter(logging.Formatter):
    """A record may quote a request, so its text is kept from forging an entry or driving the terminal."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__()
        self._lang, self._shadow = values["lang"], bool(values.get("shadow"))
        self._as_json = values["log_format"] == "json"

    def format(self, record: logging.LogRecord) -> str:
        event: Event | None = getattr(record, "event", None)
        conversation = getattr(record, "session", None)
        text = said(record, self._lang) or super().format(record)
        when = datetime.fromtimestamp(record.created, UTC)
        if self._as_json:
            time = when.isoformat(timespec="milliseconds")
            line: dict[str, Any] = {"time": time, "level": record.levelname.lower(), "message": text}
            if event:
                line |= {**vars(event), "conversation": conversation, "shadow": self._shadow}
            return shared.json_text(line)
        words = [f"{when.astimezone():%H:%M:%S}", conversation]
        if event and self._shadow:
            words.append(phrase("command.shadow", self._lang))
        words.append(text)
        if event:
            words.append(f"[{event.kind}: {event.reason}]")
        entry = " ".join(filter(None, words))
        return "\n    ".join(map(printable, entry.split("\n")))  # A traceback's lines are indented.
