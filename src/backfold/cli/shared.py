"""Options, input and output that several commands have in common."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

import click

from backfold.errors import BackfoldError, UnknownWindowError
from backfold.files import write_private
from backfold.phrases import LANGUAGES, Notice
from backfold.providers import PROVIDERS, named
from backfold.providers.message import Envelope
from backfold.providers.models import Window, window_for
from backfold.text import one_line

if TYPE_CHECKING:
    from backfold.replay.files import Loaded

Command = TypeVar("Command", bound=Callable[..., Any])

INCOMPLETE = 3  # the exit code when there is a result, but it lacks some of the input's text
# `json.dumps` leaves these unescaped: some control codes, marks that break or reorder a line, and surrogates.
_UNSAFE_IN_JSON = r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_STREAMS = MappingProxyType({"-": "standard input", "/dev/stdout": "standard output"})
_CURES = MappingProxyType(
    {
        FileNotFoundError: ". Check the path",
        IsADirectoryError: ". Name a file",
        PermissionError: ". Change its permissions, or name another file",
    }
)


class Tokens(click.ParamType[int]):
    name = "n"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        found = re.fullmatch(r"(\d{1,12})([km]?)", re.sub("[_,]", "", str(value).lower()))
        if not found or not int(found[1]):
            self.fail(f"{value!r} is not a number of tokens, such as 48000 or 48k", param, ctx)
        return int(found[1]) * {"": 1, "k": 1000, "m": 1_000_000}[found[2]]


class Number(click.FloatRange):
    """A range that also refuses nan, which click lets through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number", param, ctx)
        return number


def locale() -> str:
    name = os.environ.get("LC_ALL") or os.environ.get("LC_MESSAGES") or os.environ.get("LANG", "")
    return "zh" if name.startswith("zh") else "en"


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """One decorator for several options, which `--help` lists in this order."""

    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


window_option = click.option(
    "--window", type=Tokens(), help="The model's window, in tokens. Default: as listed for the model."
)
format_option = click.option(
    "--format", type=click.Choice(list(PROVIDERS)), help="The API's format. Default: detected."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
store_option = click.option(
    "--store", metavar="URL", envvar="BACKFOLD_STORE", help="The store. Default: the one in your data folder."
)
policy_options = together(
    click.option(
        "--never-wait",
        is_flag=True,
        help="Fold at once rather than wait, and add the summary later.",
    ),
    click.option(
        "--economy",
        is_flag=True,
        help="Fold whenever that lowers the bill, even far below 60% of the budget.",
    ),
    click.option(
        "--keep-recent",
        type=click.IntRange(0),
        metavar="N",
        help="Tokens of the newest rounds that economy keeps. Default: 6000.",
    ),
)
lang_option = click.option(
    "--lang",
    type=click.Choice(LANGUAGES),
    default=locale,
    help="Language of messages. Default: the locale's.",
)


@contextmanager
def blaming(file: str | None) -> Iterator[None]:
    """Turns a problem into one line, which names the file that has it."""
    place = f"{shown(file)}: " if file else ""
    try:
        yield
    except UnknownWindowError as error:
        raise click.ClickException(f"{place}{one_line(error.cause)}: pass --window") from None
    except BackfoldError as error:
        raise click.ClickException(place + one_line(str(error), 600)) from None
    except OSError as error:
        raise click.ClickException(f"{place}{error.strerror}{_CURES.get(type(error), '')}") from None


def shown(file: str) -> str:
    name = _STREAMS.get(file, file)
    return "".join(c if c.isprintable() else "?" for c in name)


def loaded(file: str, format: str | None) -> Loaded:
    from backfold.replay import files

    data = bytearray()
    with click.open_file(file, "rb") as source:
        # A file that is too large is not read to its end.
        while len(data) <= files.MAX_FILE and (piece := source.read(1 << 20)):
            data += piece
    form = named(format) if format else None

    def warn(warning: str) -> None:
        click.echo(f"Warning: {shown(file)}: {warning}", err=True)

    return files.read(data, warn, form, None if file == "-" else Path(file))


def window(envelope: Envelope, given: int | None, lang: str) -> Window | None:
    """The model's window. If it has to be assumed, the user is told."""

    def tell(notice: Notice) -> None:
        click.echo(notice.message(lang), err=True)

    return window_for(envelope.model, given, tell=tell, served=envelope.window)


def json_text(value: Any, indent: int | None = None) -> str:
    """JSON that keeps Chinese readable, and is safe in a terminal."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return re.sub(_UNSAFE_IN_JSON, lambda found: f"\\u{ord(found[0]):04x}", text)


def write_json(value: object, output: str = "-") -> None:
    write(output, f"{json_text(value, indent=2)}\n".encode())


def refuse_overwriting(output: str | None, *inputs: str) -> None:
    if not output or not os.path.isfile(output):
        return
    for file in inputs:
        with suppress(OSError):
            if os.path.samestat(os.stat(output), os.stat(sys.stdin.fileno() if file == "-" else file)):
                raise click.ClickException(
                    f"{shown(output)}: this is the input, which is never overwritten. Name another file"
                )


def write(output: str, data: bytes) -> None:
    """A file is private, and is replaced whole or not at all."""
    if output == "-":
        click.echo(data, nl=False)
        return
    with blaming(output):
        write_private(output, data)
