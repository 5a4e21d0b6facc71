"""`backfold serve`: starts the proxy, and says where its page is without leaking the page's token."""

from __future__ import annotations

import logging
import os
import stat
import sys
from contextlib import suppress
from typing import Any, TextIO

import click

from backfold.cli import proxying, shared
from backfold.cli.tokens import Token, lasting_token
from backfold.errors import SettingError

log = logging.getLogger("backfold")

_PORT = 8787


@click.command()
@proxying.option("--upstream", metavar="URL", help="The provider, or any server that speaks its API.")
@proxying.option(
    "--host", metavar="HOST", help="Default: 127.0.0.1. An address that others can reach needs --token."
)
@proxying.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help=f"Default: {_PORT}. 0 picks a free port."
)
@proxying.option(
    "--token",
    metavar="TEXT",
    help="A secret that clients must send, in x-backfold-token or first in the path.",
)
@proxying.option(
    "--operator-token",
    metavar="TEXT",
    help="A secret for the live page, /_backfold/. With it set, --token does not open the page.",
)
@proxying.option(
    "--tenant-header", metavar="NAME", help="Tell tenants apart by this header, not by their keys."
)
@proxying.options
def serve(**flags: Any) -> None:
    """Run a proxy that folds every conversation sent through it.

    Each option can also be a variable, such as BACKFOLD_WINDOW.

    \b
        backfold serve --upstream https://api.anthropic.com
        ANTHROPIC_BASE_URL=http://127.0.0.1:8787 your-agent
    """
    from backfold.relay import server
    from backfold.relay.pipeline import Relay
    from backfold.relay.proxy import Proxy
    from backfold.watch.monitor import is_loopback

    values, settings = proxying.configure(flags)
    if not values.get("upstream"):
        raise click.UsageError(
            "--upstream is missing: give the provider's URL, such as https://api.openai.com"
        )
    host, token = values.get("host", "127.0.0.1"), values.get("token")
    proxying.log_to(logging.StreamHandler(), values)
    with shared.blaming(None):
        if not token and not is_loopback(host):
            raise SettingError(
                f"others can reach {host!r}, so it needs a token: set BACKFOLD_TOKEN or --token"
            )
        relay, operator_token = Relay(settings), values.get("operator_token")
        database = relay.store_client.database if relay.store_client else None
        keep = bool(database and database.lasting)
        page = None if operator_token else lasting_token("page-token", keep=keep)
        proxy = Proxy(relay, {"": values["upstream"]}, token, operator_token, page.text if page else None)
        listener = server.listen(host, values.get("port", _PORT))
    url = server.url_of(listener)
    told = "Listening on %s for %s. Conversations are kept in %s and shown at %s"
    address = _page_address(url, page, values["log_format"])
    log.info(told, url, values["upstream"], database.name if database else None, address)
    if page and page.file and page.problem:
        cure = "Delete that file" if os.path.lexists(page.file) else "Make that folder writable"
        problem = f"Cannot keep it in {page.file}: {page.problem}. {cure}, or set BACKFOLD_OPERATOR_TOKEN."
        log.warning("The page's token lasts only until this proxy stops. %s", problem)
    server.tune_process()
    with suppress(KeyboardInterrupt):
        server.server(proxy).run([listener])


def _page_address(url: str, page: Token | None, log_format: str) -> str:
    """The token is left out if others may read the log. That is assumed of JSON, which is often shipped."""
    if page is None:
        return f"{url}/TOKEN/_backfold/ (TOKEN is the operator token)"
    if log_format == "text" and _is_private(sys.stderr):
        return f"{url}/{page.text}/_backfold/"
    if page.file and not page.problem:
        return f"{url}/TOKEN/_backfold/ (TOKEN is in {page.file})"
    return f"{url}/_backfold/ (to see their text, set BACKFOLD_OPERATOR_TOKEN)"


def _is_private(stream: TextIO) -> bool:
    """True of a terminal, a pipe and a file of our own. A socket, such as systemd's journal, is not."""
    try:
        mode = os.fstat(stream.fileno()).st_mode
    except (OSError, ValueError):
        return False
    return stream.isatty() or stat.S_ISFIFO(mode) or not mode & (stat.S_IRGRP | stat.S_IROTH)
