"""`backfold install` and `uninstall`, and the hidden command by which a plugin starts its engine."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from backfold.cli import proxying, shared
from backfold.cli.tokens import lasting_token
from backfold.phrases import phrase
from backfold.plugins import PLUGINS
from backfold.text import printable

if TYPE_CHECKING:
    from backfold.plugins.installing import Changes

_CLIENT = click.Choice(list(PLUGINS))


@click.command()
@click.argument("client", type=_CLIENT, required=False)
@shared.lang_option
def install(client: str | None, lang: str) -> None:
    """Put backfold inside a coding agent, or show which ones have it.

    \b
        backfold install claude
        backfold install
    """
    from backfold.plugins import installing

    if client:
        _report(installing.install(installing.plugin_of(client), lang), lang)
    for name in [client] if client else PLUGINS:
        with shared.blaming(None):
            click.echo(installing.state(installing.plugin_of(name)).message(lang))


@click.command()
@click.argument("client", type=_CLIENT)
@shared.lang_option
def uninstall(client: str, lang: str) -> None:
    """Take backfold out of a coding agent. Stored conversations stay."""
    from backfold.plugins import installing

    if _report(installing.uninstall(installing.plugin_of(client)), lang):
        click.echo(phrase("plugin.kept", lang))


def _report(changes: Changes, lang: str) -> bool:
    """Returns whether anything was changed."""
    change = None
    with shared.blaming(None):
        try:
            for change in changes:
                click.echo(printable(change.message(lang)))
        except OSError as error:
            with shared.blaming(error.filename):
                raise
    if change is None:
        click.echo(phrase("plugin.unchanged", lang))
    return change is not None


@click.command(hidden=True)
@click.argument("client", type=_CLIENT)
@click.option("--protocol", type=int, help="The protocol of the shim that starts it.")
@proxying.options
def plugin(client: str, protocol: int | None, **flags: Any) -> None:
    """Serve a client's plugin on standard input and output."""
    from backfold.clients.launching import RUN_VARIABLE
    from backfold.plugins import installing
    from backfold.plugins.engine import Engine
    from backfold.plugins.link import PROTOCOL

    if os.environ.get(RUN_VARIABLE):
        return
    if protocol not in (None, PROTOCOL):
        raise click.ClickException("the plugin is from another version of backfold")
    values, settings = proxying.configure(flags)
    if settings.shadow:
        raise click.ClickException("shadow mode is on, and a plugin has none")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal's Ctrl-C is for the client
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))  # so that the store is closed
    owner = lasting_token("owner", keep=settings.default.store != "memory")
    chosen = installing.plugin_of(client)
    link = chosen.link(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    with shared.blaming(None):
        engine = Engine(chosen.client, link, settings, owner.text, values["lang"])
        with suppress(OSError):  # it only serves `backfold install`
            installing.note_start(client)
        try:
            chosen.serve(engine)
        finally:
            engine.close()
