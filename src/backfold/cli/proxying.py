"""What `serve` and `run` have in common: their settings and their log."""

from __future__ import annotations

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from backfold.cli import shared
from backfold.core.events import Event
from backfold.phrases import LANGUAGES, Notice, phrase
from backfold.text import printable

if TYPE_CHECKING:
    from backfold.relay.settings import Settings

Command = TypeVar("Command", bound=Callable[..., Any])


def option(flag: str, **details: Any) -> Callable[[Command], Command]:
    """A flag with a variable of the same name. Unset, it leaves the TOML file's value in place."""
    variable = "BACKFOLD_" + flag[2:].upper().replace("-", "_")
    return click.option(flag, envvar=variable, default=None, **details)


def options(command: Command) -> Command:
    for add in (
        option("--config", metavar="FILE", help="A TOML file with these settings and the whole policy."),
        option("--log-format", type=click.Choice(("text", "json")), help="Default: text."),
        option("--lang", type=click.Choice(LANGUAGES), help="Language of events. Default: the locale's."),
        option(
            "--keep-mb",
            type=shared.Number(0),
            metavar="N",
            help="Size of the store, which remembers it. Default: 1024.",
        ),
        option(
            "--keep-days",
            type=shared.Number(0),
            metavar="N",
            help="Days that an unused conversation is kept. Default: 30.",
        ),
        option(
            "--store",
            metavar="URL",
            help="sqlite:///FILE, postgresql://… or memory, which writes nothing. "
            "Default: a file in your data folder.",
        ),
        click.option(
            "--redact",
            metavar="REGEX",
            multiple=True,
            help="Keep what matches out of summaries, the store and the page. May be repeated.",
        ),
        option("--shadow", is_flag=True, help="Change nothing, and report what would have been done."),
        option(
            "--keep-recent",
            type=click.IntRange(0),
            metavar="N",
            help="Tokens of the newest rounds that economy keeps. Default: 6000.",
        ),
        option("--economy", is_flag=True, help="Fold whenever that lowers the bill, also far below 60%."),
        option("--never-wait", is_flag=True, help="Start summaries earlier, and clear rather than wait."),
        option("--summarizer-url", metavar="URL", help="Base URL of the summarizer's own server."),
        option(
            "--summarizer",
            metavar="FORMAT:MODEL",
            help="Or digest, which makes no calls. Default: the request's own model and key (billed).",
        ),
        option("--window", type=shared.Tokens(), help="Context size in tokens. Default: each model's."),
    ):
        command = add(command)
    return command


def configure(flags: dict[str, Any]) -> tuple[dict[str, Any], Settings]:
    """Every setting by name, where a flag beats the file, and the `Settings` that the relay takes."""
    from backfold.files import decode
    from backfold.relay.settings import read_toml, settings_from

    given = {name: value for name, value in flags.items() if value is not None}
    values: dict[str, Any] = {"lang": shared.locale(), "log_format": "text"}
    if file := given.get("config"):
        with shared.blaming(file):
            values |= read_toml(decode(Path(file).read_bytes()))
    with shared.blaming(file):
        return values | given, settings_from(values, given)


def log_to(handler: logging.Handler, values: dict[str, Any]) -> None:
    handler.setFormatter(_Lines(values["lang"], values["log_format"] == "json", bool(values.get("shadow"))))
    for name, level in (
        ("backfold", logging.DEBUG),
        ("uvicorn", logging.ERROR),
        ("asyncio", logging.WARNING),
    ):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)


def said(record: logging.LogRecord, lang: str) -> str | None:
    """The record's message in a language, if it is an event or a notice."""
    source = getattr(record, "event", record.msg)
    return source.message(lang) if isinstance(source, Event | Notice) else None


class _Lines(logging.Formatter):
    """Any record may quote a request, so none can start a second entry or drive the terminal."""

    def __init__(self, lang: str, as_json: bool, shadow: bool) -> None:
        super().__init__()
        self._lang = lang
        self._as_json = as_json
        self._shadow = shadow

    def format(self, record: logging.LogRecord) -> str:
        event: Event | None = getattr(record, "event", None)
        conversation = getattr(record, "session", None)
        text = said(record, self._lang) or super().format(record)
        when = datetime.fromtimestamp(record.created, UTC)
        if self._as_json:
            line = {"time": when.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
            facts = {**vars(event), "conversation": conversation, "shadow": self._shadow} if event else {}
            return shared.json_text(line | {"message": text} | facts)
        shadow = phrase("command.shadow", self._lang) if event and self._shadow else None
        tag = f"[{event.kind}: {event.reason}]" if event else None
        entry = " ".join(filter(None, (f"{when.astimezone():%H:%M:%S}", conversation, shadow, text, tag)))
        return "\n    ".join(map(printable, entry.split("\n")))  # a traceback's lines are indented
