"""`backfold compress`"""

from __future__ import annotations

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
@click.option("--strict", is_flag=True, help="If the summary fails, write nothing and exit with 1.")
@shared.format_option
@shared.lang_option
def compress(
    file: str,
    window: int | None,
    summarizer: str,
    summarizer_url: str | None,
    focus: str | None,
    output: str,
    strict: bool,
    format: str | None,
    lang: str,
) -> None:
    """Print a smaller request for FILE, or for standard input with -.

    FILE is a request body, a list of messages, or a coding agent's log. If the summary fails, old tool
    outputs are cleared instead. If that does not help either, nothing is written and the exit code is 1.

    \b
        backfold compress request.json --window 48000 -o smaller.json
    """
    from backfold import CompressionError, Event, ModelSummarizer, Policy, formats
    from backfold.core.request import Request
    from backfold.core.turn import Progress
    from backfold.session.driver import Driver
    from backfold.session.inputs import Options, Services
    from backfold.summarizers.model import beside
    from backfold.waiting import drive

    shared.refuse_overwriting(output, file)
    if summarizer_url and summarizer == "digest":
        raise click.UsageError("--summarizer-url needs --summarizer FORMAT:MODEL")
    with shared.blaming(None):
        model = None if summarizer == "digest" else ModelSummarizer(summarizer, base_url=summarizer_url)

    def tell(event: Event) -> None:
        click.echo(event.message(lang), err=True)

    with shared.blaming(file):
        request, form = shared.read(file, format), formats.named(format) if format else None
        if formats.held_by_server(request, form):
            return shared.write(output, shared.encoded(request))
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
    outcome = view.events[-1].kind if view and view.events else ""
    if view is None or outcome == "failed" or (strict and outcome == "degraded"):
        click.echo(phrase("compress.unwritten", lang), err=True)
        raise SystemExit(1)
    shared.write(output, shared.encoded(view.request))
    if outcome == "degraded":
        click.echo(phrase("compress.cleared", lang), err=True)
