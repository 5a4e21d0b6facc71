"""`backfold compress`"""

from __future__ import annotations

import os
from dataclasses import replace

import click

from backfold.cli import shared
from backfold.phrases import phrase

_A_DAY = 86_400


@click.command()
@click.argument("file")
@shared.window_option
@click.option(
    "--summarizer", metavar="FORMAT:MODEL", default="digest", help="Default: digest, with no model."
)
@click.option("--summarizer-url", metavar="URL", help="Base URL of the summarizer's server.")
@click.option("--focus", metavar="TEXT", help="What the summary should give most room to.")
@click.option("-o", "--output", metavar="FILE", default="-", help="Write here. Default: standard output.")
@click.option("--strict", is_flag=True, hidden=True, expose_value=False)  # what it asks for is the default
@shared.format_option
@shared.lang_option
def compress(
    file: str,
    window: int | None,
    summarizer: str,
    summarizer_url: str | None,
    focus: str | None,
    output: str,
    format: str | None,
    lang: str,
) -> None:
    """Print a smaller request for FILE, or for standard input with -.

    FILE is a request body, a list of messages, or a coding agent's log. If the summary fails, nothing is
    written and the exit code is 1. It is 3 if text was left out that no summary covers.

    \b
        backfold compress request.json --window 48000 -o smaller.json
    """
    from backfold import CompressionError, Event, ModelSummarizer, Policy, providers
    from backfold.clients.logs import strings
    from backfold.core.turn import Progress
    from backfold.errors import InvalidRequestError
    from backfold.session.driver import Driver
    from backfold.session.inputs import Options, Services
    from backfold.summarizers.model import beside
    from backfold.transcript.request import Request
    from backfold.waiting import drive

    shared.refuse_overwriting(output, file)
    if summarizer_url and summarizer == "digest":
        raise click.UsageError("--summarizer-url needs --summarizer FORMAT:MODEL")
    if focus and summarizer == "digest":
        click.echo("Warning: the digest ignores --focus. Name a model with --summarizer.", err=True)
    with shared.blaming(None):
        model = None if summarizer == "digest" else ModelSummarizer(summarizer, base_url=summarizer_url)

    def tell(event: Event) -> None:
        if event.kind == "degraded":  # a session would go on with cleared outputs, but this command stops
            event = replace(event, kind="failed", tokens_after=event.tokens_before, budget=0)
        click.echo(event.message(lang), err=True)

    with shared.blaming(file):
        loaded = shared.loaded(file, format)
        request, form = loaded.request, providers.named(format) if format else None
        if providers.held_by_server(request, form):
            raise InvalidRequestError("the server holds this request's history, so it cannot be compressed")
        driver = Driver("compress", Request.blank(form), Services(on_event=tell))
        arrival = drive(driver.read(request, driver.latest.given))
        listed = shared.window(arrival.request.envelope, window, lang)
        # There is no next turn, so it waits for all of a long job. Each call still has its timeout.
        suited = beside(model, arrival.request.transcript.form, arrival.request.body)
        options = Options(Policy(), listed, suited, manual=True, focus=focus, patience=_A_DAY)
        try:
            view, _ = drive(driver.turn(arrival, options, Progress()))
        except CompressionError:
            view = None
    kinds = {event.kind for event in view.events} if view else set()
    if view is None or kinds & {"failed", "degraded"}:
        click.echo(phrase("compress.unwritten", lang), err=True)
        raise SystemExit(1)
    unseen_and_folded = loaded.unseen.difference(text for _, text in strings(view.request))
    incomplete = loaded.incomplete or unseen_and_folded or "shortened" in kinds
    if incomplete and output != "-" and os.path.isfile(output) and os.path.getsize(output):
        click.echo(phrase("compress.kept", lang, file=shared.shown(output)), err=True)
        raise SystemExit(1)
    shared.write(output, shared.encoded(view.request))
    if incomplete:
        click.echo(phrase("compress.incomplete", lang), err=True)
        raise SystemExit(shared.INCOMPLETE)
