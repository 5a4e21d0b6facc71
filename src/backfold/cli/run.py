"""`backfold run`"""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections import Counter
from typing import Any

import click

from backfold.cli import proxying, shared
from backfold.core.text import printable
from backfold.phrases import phrase


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@proxying.option(
    "--upstream", metavar="URL", help="Default: wherever the program would have sent its requests."
)
@proxying.option("--log-file", metavar="FILE", help="Append events here; the terminal is the program's.")
@proxying.option("--no-mcp", is_flag=True, help="Do not give the program the recall tool.")
@proxying.options
def run(command: tuple[str, ...], no_mcp: bool | None, **flags: Any) -> None:
    """Run a program behind a private proxy, and return its exit code.

    \b
        backfold run -- claude
        backfold run --summarizer digest -- python agent.py
    """
    import secrets

    from backfold.cli.wiring import recall, wire
    from backfold.relay import server
    from backfold.relay.pipeline import Relay
    from backfold.relay.proxy import Proxy

    values, settings = proxying.configure(flags)
    file = values.get("log_file")
    with shared.blaming(file):
        proxying.log_to(
            logging.FileHandler(file, encoding="utf-8") if file else logging.NullHandler(), values
        )
    warnings = _Warnings()
    logging.getLogger("backfold").addHandler(warnings)
    # The page has its own token, since some programs show the proxy's on their command line.
    token, operator_token = secrets.token_hex(12), secrets.token_hex(12)
    with shared.blaming(None):
        listener = server.listen("127.0.0.1", 0)
        relay = Relay(settings)
        store_client = None if no_mcp or settings.shadow else relay.store_client
        mcp = (
            recall.server_command(settings.store, store_client.database)
            if settings.store and store_client
            else []
        )
        wiring = wire(command, os.environ, f"{server.url_of(listener)}/{token}", values.get("upstream"), mcp)
        proxy = Proxy(relay, wiring.upstreams, token, operator_token)
    if sys.stderr.isatty():
        page = f"{server.url_of(listener)}/{operator_token}/_backfold/"
        click.echo(f"backfold: {phrase('run.page', values['lang'])} {page}", err=True)
    server.tune_process()
    with server.in_background(proxy, listener):
        code = run_child(wiring.command, wiring.environment)
    for line in (*warnings.lines, _summary(relay.totals, values["lang"], shadow=relay.settings.shadow)):
        click.echo(f"backfold: {line}", err=True)
    raise SystemExit(code)


def run_child(command: list[str], environment: dict[str, str]) -> int:
    import shutil
    import subprocess

    # The terminal sends Ctrl-C to the child too, and it decides what that means. A handler, unlike
    # ignoring the signal, is not inherited.
    for name in ("SIGINT", "SIGQUIT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, frame: None)
    try:
        child = subprocess.Popen([shutil.which(command[0]) or command[0], *command[1:]], env=environment)
    except OSError as error:
        click.echo(f"Error: {shared.shown(command[0])}: {error.strerror}", err=True)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, frame: child.send_signal(number))
    code = child.wait()
    return code if code >= 0 else 128 - code


def _summary(totals: Counter[str], lang: str, *, shadow: bool) -> str:
    names = ("requests", "compressed", "degraded", "failed", "sent_tokens", "original_tokens")
    figures = {name: f"{totals[name]:,}" for name in names}
    text = phrase("run.summary" if totals["requests"] else "run.unused", lang, **figures)
    return f"{phrase('command.shadow', lang)} {text}" if shadow else text


class _Warnings(logging.Handler):
    """Keeps the first few warnings, to print once the program has left the terminal."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        event = getattr(record, "event", None)
        wanted = record.levelno >= logging.WARNING or (event and event.degraded)
        if wanted and len(self.lines) < 3 and (line := printable(record.getMessage())) not in self.lines:
            self.lines.append(line)
