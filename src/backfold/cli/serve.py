"""`backfold serve`"""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

import click

from backfold.cli import proxying, shared
from backfold.errors import SettingError

_PORT = 8787


@click.command()
@proxying.option("--upstream", metavar="URL", help="The provider, or any server that speaks its API.")
@proxying.option("--host", metavar="HOST", help="Default: 127.0.0.1. Any but loopback needs --token.")
@proxying.option("--port", type=click.IntRange(0, 65535), metavar="N", help=f"Default: {_PORT}; 0 is any.")
@proxying.option("--token", metavar="TEXT", help="Clients send it as x-backfold-token, or first in the path.")
@proxying.option("--operator-token", metavar="TEXT", help="Opens /_backfold/, which --token then does not.")
@proxying.option(
    "--tenant-header", metavar="NAME", help="Tell tenants apart by this header, not by their keys."
)
@proxying.options
def serve(**flags: Any) -> None:
    """Run a proxy that compresses every conversation sent through it.

    Each option can also be a variable, such as BACKFOLD_WINDOW.

    \b
        backfold serve --upstream https://api.anthropic.com
        ANTHROPIC_BASE_URL=http://127.0.0.1:8787 your-agent
    """
    from backfold.relay import server
    from backfold.relay.access import is_loopback
    from backfold.relay.pipeline import Relay
    from backfold.relay.proxy import Proxy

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
        proxy = Proxy(Relay(settings), {"": values["upstream"]}, token, values.get("operator_token"))
        listener = server.listen(host, values.get("port", _PORT))
    url, kept_in = (
        server.url_of(listener),
        proxy.relay.store_client and proxy.relay.store_client.database.name,
    )
    page = f"{url}{'/TOKEN' * bool(token or values.get('operator_token'))}/_backfold/"
    logging.getLogger("backfold").info(
        "Listening on %s for %s. Conversations are kept in %s and shown at %s",
        url,
        values["upstream"],
        kept_in,
        page,
    )
    server.tune_process()
    with suppress(KeyboardInterrupt):
        server.server(proxy).run([listener])
