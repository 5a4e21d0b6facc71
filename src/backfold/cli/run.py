"""`backfold run`"""

from __future__ import annotations

import logging
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import click

from backfold.cli import proxying, shared
from backfold.cli.notices import Notices, echo, overlay
from backfold.cli.tokens import kept_token, new_token, token_file
from backfold.files import create_private
from backfold.phrases import phrase

if TYPE_CHECKING:
    from backfold.cli.status_line import StatusLine
    from backfold.clients.wiring.base import Wiring


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@proxying.option(
    "--upstream", metavar="URL", help="Default: wherever the program would have sent its requests."
)
@proxying.option("--log-file", metavar="FILE", help="Append events here; the terminal is the program's.")
@proxying.option("--no-mcp", is_flag=True, help="Do not give the program the recall tool.")
@proxying.option("--fold-tool", is_flag=True, help="Give the program a tool with which it asks for a fold.")
@proxying.options
def run(command: tuple[str, ...], no_mcp: bool | None, fold_tool: bool | None, **flags: Any) -> None:
    """Run a program behind a private proxy, and return its exit code.

    \b
        backfold run -- claude
        backfold run --summarizer digest -- python agent.py
    """
    from backfold.cli import mcp_command
    from backfold.cli.status_line import StatusLine
    from backfold.clients.wiring import wire
    from backfold.relay import server
    from backfold.relay.pipeline import Relay
    from backfold.relay.proxy import Proxy

    if no_mcp and fold_tool:
        raise click.UsageError("the fold tool is given over MCP, so --fold-tool cannot go with --no-mcp")
    values, settings = proxying.configure(flags)
    file = values.get("log_file")
    with shared.blaming(file):
        if file:
            create_private(file)  # a summarizer's error may quote the conversation
        proxying.log_to(
            logging.FileHandler(file, encoding="utf-8") if file else logging.NullHandler(), values
        )
    lang = values["lang"]
    told = Notices(lang)
    logging.getLogger("backfold").addHandler(told)
    # The page has its own token, since the program, and whatever it starts, can read the proxy's.
    token, operator_token = new_token(), new_token()
    with shared.blaming(None):
        listener = server.listen("127.0.0.1", 0)
        url, relay = server.url_of(listener), Relay(settings)
        page = f"{url}/{operator_token}/_backfold/"
        status = StatusLine(relay, page, lang) if sys.stdout.isatty() else None
        database = (
            None if no_mcp or settings.shadow or not relay.store_client else relay.store_client.database
        )
        mcp = (
            mcp_command.server_command(settings.default.store or "", database, fold_tool=bool(fold_tool))
            if database
            else []
        )
        upstream = values.get("upstream")
        wiring = wire(command, os.environ, f"{url}/{token}", upstream, mcp, status.command if status else "")
        proxy = Proxy(relay, wiring.upstreams, token, operator_token)
    if wiring.client:  # any other program may serve many people
        relay.local_owner = _local_owner(
            wiring, keep=bool(relay.store_client and relay.store_client.database.lasting)
        )
    if wiring.rule:
        relay.windows.rules = {**relay.windows.rules, wiring.client: wiring.rule}
    if settings.shadow:
        wiring.warn("shadow")
    elif wiring.client and database and not database.lasting:
        wiring.warn("recall_memory")
    if sys.stderr.isatty():
        echo(f"{phrase('run.page', lang)} {page}")
    server.tune_process()
    with server.in_background(proxy, listener), _screen(wiring, status, told):
        code = run_child(wiring.command, wiring.environment)
    echo(_summary(relay.totals, lang, shadow=settings.shadow))
    raise SystemExit(code)


def _local_owner(wiring: Wiring, *, keep: bool) -> str:
    """A random name for this account. Unlike a login name, nobody else who shares the store has it."""
    if keep:
        file = token_file("owner")
        try:
            return kept_token(file)
        except OSError as error:
            wiring.warn("no_owner", file=str(file), cause=error.strerror or "")
    return new_token()


@contextmanager
def _screen(wiring: Wiring, status: StatusLine | None, told: Notices) -> Iterator[None]:
    """While a program draws the terminal, notices go to its status line, or else over its top row."""
    if not (status and wiring.full_screen and (wiring.has_status_line or sys.stderr.isatty())):
        yield
        return
    told.show = status.notice if wiring.has_status_line else overlay
    for line in told.lines:  # the program may wipe what was printed
        status.notice(line)
    with status.shown() if wiring.has_status_line else nullcontext():
        yield
    told.show = echo
    for line in told.lines:
        echo(line)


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
    # A signal that another thread takes would not end a blocking wait, so its handler would never run.
    while (code := child.poll()) is None:
        time.sleep(0.05)
    return code if code >= 0 else 128 - code


def _summary(totals: Counter[str], lang: str, *, shadow: bool) -> str:
    names = ("requests", "compressed", "degraded", "failed", "sent_tokens", "original_tokens")
    figures = {name: f"{totals[name]:,}" for name in names}
    if not totals["requests"]:
        text = phrase("run.unused", lang)
    elif totals["passed"] == totals["requests"]:
        text = phrase("run.passed", lang, **figures)
    else:
        text = phrase("run.summary" if totals["sent_tokens"] else "run.counts", lang, **figures)
        text += f" {phrase('run.some_passed', lang, count=totals['passed'])}" * bool(totals["passed"])
    return f"{phrase('command.shadow', lang)} {text}" if shadow else text
