"""`backfold compress`: folds one request now, and writes it out only if that worked."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from backfold import CompressionError, Event, View, providers
from backfold.cli import shared
from backfold.errors import InvalidRequestError
from backfold.phrases import phrase

if TYPE_CHECKING:
    from backfold import ModelSummarizer
    from backfold.replay.files import Loaded

_A_DAY = 86_400  # seconds


@click.command()
@click.argument("file")
@shared.window_option
@click.option(
    "--summarizer",
    metavar="FORMAT:MODEL",
    default="digest",
    help="The model that writes the summary. Default: digest, which needs no model.",
)
@click.option("--summarizer-url", metavar="URL", help="Base URL of the summarizer's server.")
@click.option("--focus", metavar="TEXT", help="What the summary should give most room to.")
@click.option("-o", "--output", metavar="FILE", default="-", help="Write here. Default: standard output.")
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
    """Fold the conversation in FILE, and print the smaller request.

    FILE is a request body, a list of messages, or a coding agent's log. Give - for standard input. If the
    fold fails, nothing is written and the exit code is 1. It is 3 if text was left out without being folded.

    \b
        backfold compress request.json --window 48000 -o smaller.json
    """
    from backfold import ModelSummarizer
    from backfold.clients.logs import strings

    shared.refuse_overwriting(output, file)
    if summarizer_url and summarizer == "digest":
        raise click.UsageError("--summarizer-url needs --summarizer FORMAT:MODEL")
    if focus and summarizer == "digest":
        click.echo("Warning: the digest ignores --focus. Name a model with --summarizer.", err=True)
    with shared.blaming(None):
        model = None if summarizer == "digest" else ModelSummarizer(summarizer, base_url=summarizer_url)
    with shared.blaming(file):
        loaded = shared.loaded(file, format)
        view = _folded(loaded, window, model, focus, lang)
    if view is None or any(event.kind in ("failed", "degraded") for event in view.events):
        click.echo(phrase("compress.unwritten", lang), err=True)
        raise SystemExit(1)
    was_shortened = any(event.kind == "shortened" for event in view.events)
    # Text that the log's reader did not understand is lost if it was folded, since no summary saw it.
    unseen_and_folded = loaded.unseen.difference(text for _, text in strings(view.request))
    incomplete = loaded.incomplete or unseen_and_folded or was_shortened
    if incomplete and output != "-" and os.path.isfile(output) and os.path.getsize(output):
        click.echo(phrase("compress.kept", lang, file=shared.shown(output)), err=True)
        raise SystemExit(1)
    shared.write_json(view.request, output)
    if incomplete:
        click.echo(phrase("compress.incomplete", lang), err=True)
        raise SystemExit(shared.INCOMPLETE)


def _folded(
    loaded: Loaded, window: int | None, model: ModelSummarizer | None, focus: str | None, lang: str
) -> View | None:
    """The folded request, or None if it cannot be made to fit. Events go to standard error.

    A `Session` would give up after one call's timeout. There is no next turn here, so this waits for all the
    calls of a long summary, while each of them keeps its own timeout.
    """
    from backfold.session.config import Config, Runtime
    from backfold.session.driver import Driver
    from backfold.summarizers.model import beside
    from backfold.waiting import drive

    def tell(event: Event) -> None:
        if event.kind == "degraded":  # A session would go on with cleared outputs, but this command stops.
            event = replace(event, kind="failed", tokens_after=event.tokens_before, budget=0)
        click.echo(event.message(lang), err=True)

    request, form = loaded.request, loaded.form
    if providers.held_by_server(request, form):
        raise InvalidRequestError("the server holds this request's history, so it cannot be folded")
    driver = Driver("compress", Runtime(Config(on_event=tell)), form=form)
    turn = drive(driver.read(request, form))
    turn.window = shared.window(turn.request.envelope, window, lang)
    turn.summarizer = beside(model, turn.request.transcript.form, turn.request.body)
    turn.manual, turn.focus, turn.patience = True, focus, _A_DAY
    try:
        view, _ = drive(driver.take(turn))
    except CompressionError:
        return None
    return view
