"""`backfold run`: starts a private proxy, and runs a program that is wired to it."""

from __future__ import annotations

import logging
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from backfold.cli import proxying, shared
from backfold.cli.tokens import lasting_token, new_token
from backfold.files import create_private, private_file
from backfold.phrases import phrase
from backfold.text import printable

if TYPE_CHECKING:
    from backfold.clients.launching import Wiring
    from backfold.relay.pipeline import Relay
    from backfold.store.database import Database

_IN_URL = r"(?<=:)[^/]*(?=@)|(?:(?<=password=)|(?<=key=))[^&]*"


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@proxying.option(
    "--upstream",
    metavar="URL",
    help="The provider's URL. Default: wherever the program would have sent its requests.",
)
@proxying.option(
    "--log-file", metavar="FILE", help="Append events to this file, since the program has the terminal."
)
@proxying.option("--no-mcp", is_flag=True, help="Do not give the program the recall tool.")
@proxying.option("--fold-tool", is_flag=True, help="Give the program a tool with which it asks for a fold.")
@proxying.options
def run(command: tuple[str, ...], no_mcp: bool | None, fold_tool: bool | None, **flags: Any) -> None:
    """Run a program behind a private proxy, and return its exit code.

    \b
        backfold run -- claude
        backfold run --summarizer digest -- python agent.py
    """
    from backfold.cli.run_screen import NoticeHandler, StatusLine, echo, shown_during
    from backfold.clients.launching import wire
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
        handler = logging.FileHandler(file, encoding="utf-8") if file else logging.NullHandler()
    proxying.log_to(handler, values)
    lang = values["lang"]
    told = NoticeHandler(lang)
    logging.getLogger("backfold").addHandler(told)
    # The page has its own token, since the program, and whatever it starts, can read the proxy's.
    token, operator_token = new_token(), new_token()
    with shared.blaming(None):
        listener = server.listen("127.0.0.1", 0)
        url, relay = server.url_of(listener), Relay(settings)
        page = f"{url}/{operator_token}/_backfold/"
        status = StatusLine(relay, page, lang) if sys.stdout.isatty() else None
        database = relay.store_client.database if relay.store_client else None
        offers_tools = not (no_mcp or settings.shadow)
        mcp = []
        if database and offers_tools:
            mcp = _mcp_command(settings.default.store or "", database, fold_tool=bool(fold_tool))
        upstream = values.get("upstream")
        wiring = wire(command, os.environ, f"{url}/{token}", upstream, mcp, status.command if status else "")
        proxy = Proxy(relay, wiring.upstreams, token, operator_token)
    if wiring.is_left_alone:
        listener.close()
        raise SystemExit(run_child(wiring.command, wiring.environment))
    if wiring.client:  # any other program may serve many people
        # Unlike a login name, nobody else who shares the store has this name for the account.
        owner = lasting_token("owner", keep=bool(database and database.lasting))
        relay.local_owner = owner.text
        if owner.problem:
            wiring.warn("no_owner", file=str(owner.file), cause=owner.problem)
    if wiring.rule:
        relay.windows.rules = {**relay.windows.rules, wiring.client: wiring.rule}
    if settings.shadow:
        wiring.warn("shadow")
    elif wiring.client and offers_tools and database and not database.lasting:
        wiring.warn("recall_memory")
    if sys.stderr.isatty():
        echo(f"{phrase('run.page', lang)} {page}")
    server.tune_process()
    with server.in_background(proxy, listener), shown_during(wiring, status, told):
        code = run_child(wiring.command, wiring.environment)
    echo(_summary(relay, lang))
    if status and (arguments := _resuming(wiring, relay, status.session())):
        echo(f"{phrase('run.resume', lang)}\n{_again(command, arguments)}")
    raise SystemExit(code)


def _resuming(wiring: Wiring, relay: Relay, session: str) -> Sequence[str]:
    """The client's arguments for going on, if the command that it prints itself would leave folds behind."""
    requests, passed = relay.totals["requests"], relay.totals["passed"]
    may_have_folds = passed < requests if requests else bool(session)
    if not (may_have_folds and wiring.full_screen) or relay.settings.shadow:
        return ()
    return (wiring.resume_by_id, session) if session and wiring.resume_by_id else wiring.resume


def _again(command: Sequence[str], arguments: Sequence[str]) -> str:
    """Our own command line, with other arguments for the program, and with no password or key in a URL."""
    words = [*sys.argv[1 : -len(command)], command[0], *arguments]
    shown = (re.sub(_IN_URL, "***", word) if "://" in word else word for word in words)
    return printable(f"{click.get_current_context().find_root().info_name} {shlex.join(shown)}")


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


def _summary(relay: Relay, lang: str) -> str:
    from backfold.watch.baseline import verdict

    totals, tokens = relay.totals, relay.tokens
    figures = {name: f"{totals[name]:,}" for name in ("requests", "compressed", "degraded", "failed")}
    if not totals["requests"]:
        text = phrase("run.unused", lang)
    elif totals["passed"] == totals["requests"]:
        text = phrase("run.passed", lang, **figures)
    else:
        text = phrase("run.counts", lang, **figures)
        if tokens.sent:
            used = {"sent": f"{tokens.sent:,}", "summaries": f"{tokens.summaries:,}"}
            saving = verdict(tokens, relay.compacting, lang)
            text += f" {phrase('run.tokens', lang, saving=saving, **used)}"
        if totals["passed"]:
            text += f" {phrase('run.some_passed', lang, count=totals['passed'])}"
    return f"{phrase('command.shadow', lang)} {text}" if relay.settings.shadow else text


def _mcp_command(url: str, database: Database, *, fold_tool: bool) -> list[str]:
    """The command that starts the MCP server, or an empty one where the server could not work."""
    from backfold.clients.launching import FOLD_FLAG

    if not (database.lasting or fold_tool):
        return []
    if url.startswith("sqlite:"):  # the client may start it in another folder
        url = f"sqlite:///{database.name}"
    # Anyone can read a command line, and the agent's shell can read the client's variables.
    file = private_file(os.fsencode(url), "store")
    # Without -P, a project's own json.py or click.py would be imported.
    command = [sys.executable, "-P", "-m", "backfold", "mcp", "--store-file", file]
    return [*command, FOLD_FLAG] if fold_tool else command
