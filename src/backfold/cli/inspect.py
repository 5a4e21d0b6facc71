"""`backfold inspect`. What it prints comes from `watch/inspection.py`."""

from __future__ import annotations

import click

from backfold.cli import shared
from backfold.errors import InvalidRequestError
from backfold.providers import held_by_server


@click.command()
@click.argument("file")
@shared.window_option
@shared.format_option
@shared.json_option
def inspect(file: str, window: int | None, format: str | None, as_json: bool) -> None:
    """Show the zones of FILE, and where its tokens go.

    \b
        backfold inspect request.json --window 48000
    """
    from backfold.transcript.request import Request
    from backfold.watch.inspection import draw, measure

    with shared.blaming(file):
        loaded = shared.loaded(file, format)
        if held_by_server(loaded.request, loaded.form):
            raise InvalidRequestError("the server holds this request's history, so it has no zones")
        read = Request.blank(loaded.form).read(loaded.request)
        listed = shared.window(read.envelope, window, shared.locale())
        facts = {"client": loaded.client} | measure(read, listed, loaded.client_texts)
    if as_json:
        shared.write_json(facts)
    else:
        draw(shared.shown(file), facts)
    if loaded.incomplete:
        raise SystemExit(shared.INCOMPLETE)
