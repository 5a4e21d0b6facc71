"""`backfold exam`: finds the files and the model, says what the exam will cost, runs it and reports."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from backfold import BackfoldError, Policy
from backfold.cli import shared
from backfold.cli.replay import recent_logs
from backfold.phrases import phrase
from backfold.providers.message import Envelope
from backfold.text import one_line

if TYPE_CHECKING:
    from backfold.exam.calls import ExamModel
    from backfold.exam.running import Exam
    from backfold.exam.sitting import Paper, SavedPapers, Sitting

_LOGS_LOOKED_AT = 100
_USUAL_WINDOW = 128_000  # of a model that the table lacks, or that a client chooses
_ASKED_CAP = 2  # times the estimate, for a user who was asked and gave no cap
_INTERRUPTED = 130


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option("--model", metavar="FORMAT:MODEL", help="The model that asks, summarizes, answers and marks.")
@click.option("--base-url", metavar="URL", help="Base URL of that model's server.")
@click.option(
    "--model-window", type=shared.Tokens(), help="That model's window. Default: as listed, or 128000."
)
@click.option("--client", metavar="COMMAND", help="Ask through this installed coding agent, with no key.")
@click.option(
    "--window", type=shared.Tokens(), default=32_000, help="The window to fold for. Default: 32000."
)
@click.option(
    "--max-cost", type=shared.Number(0), metavar="DOLLARS", help="Spend at most this, without asking."
)
@click.option("--questions", metavar="FILE", help="Use the questions in this file, and save new ones there.")
@click.option(
    "--last", type=click.IntRange(1), metavar="N", default=5, help="With no FILE, how many logs. Default: 5."
)
@click.option("--jobs", type=click.IntRange(1), metavar="N", default=4, help="Calls at once. Default: 4.")
@shared.policy_options
@click.option("--html", metavar="FILE", help="Also write the result as a page.")
@shared.format_option
@shared.json_option
@shared.lang_option
def exam(
    files: tuple[str, ...],
    model: str | None,
    base_url: str | None,
    model_window: int | None,
    client: str | None,
    window: int,
    max_cost: float | None,
    questions: str | None,
    last: int,
    jobs: int,
    html: str | None,
    format: str | None,
    as_json: bool,
    lang: str,
    **flags: Any,
) -> None:
    """Measure what a model still knows after a fold. This calls a model, at a cost.

    The model writes questions on what gets folded, and answers them from each view. With no FILE, it
    takes your newest logs that are long enough. It first says what it will send, and what that will cost.

    \b
        backfold exam --model anthropic:claude-opus-4-5
        backfold exam session.jsonl --client claude --questions exam.json
    """
    from platformdirs import user_cache_path

    from backfold.exam.calls import KeptAnswers
    from backfold.exam.report import ExamReport
    from backfold.exam.running import Exam

    if bool(model) == bool(client) or (client and base_url):
        raise click.UsageError(
            "give either --model FORMAT:MODEL, perhaps with --base-url, or --client COMMAND"
        )
    if as_json and html == "-":
        raise click.UsageError("--json and --html - would both write to standard output")
    for output in filter(None, (html, questions)):
        with shared.blaming(output):
            Path(output).parent.stat()  # A wrong folder must show before anything is paid for.
    candidates = files or recent_logs(_LOGS_LOOKED_AT, lang)
    shared.refuse_overwriting(html, *candidates, *filter(None, [questions]))
    shared.refuse_overwriting(questions, *candidates)
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    with shared.blaming(None):
        chosen = _over_http(model, base_url, lang) if model else _through_client(client or "", lang)
        if model_window:
            chosen = replace(chosen, window=round(model_window / chosen.density))
        kept = KeptAnswers(user_cache_path("backfold", appauthor=False) / "exam", chosen)
        whole = Exam(chosen, kept, window, Policy(**given), _saved(questions))
    with shared.blaming(str(kept.folder)):
        kept.open()
    problems = _fill(whole, candidates, len(files) or last, format)
    if not whole.histories or (files and problems):  # A file that was named is never left out unasked.
        raise click.ClickException("\n  ".join([phrase("exam.nothing", lang), *problems[:10]]))

    cap = _agreed_cap(whole, max_cost, lang)
    sittings, problems, calls, dollars = _run(whole, cap, jobs, questions, lang)
    if sittings:
        report = ExamReport(sittings, chosen.name, {"window": window, **given}, calls, dollars, lang)
        if as_json:
            shared.write_json(report.as_json(problems))
        elif html != "-":
            report.draw()
        if html is not None:
            shared.write(html, report.as_html())
    for problem in problems:
        click.ClickException(one_line(problem, 600)).show()
    if problems:
        click.echo(phrase("exam.kept_in", lang, folder=shared.shown(str(kept.folder))), err=True)
        raise SystemExit(shared.INCOMPLETE if sittings else 1)


def _over_http(name: str, base_url: str | None, lang: str) -> ExamModel:
    from backfold.exam.calls import ExamModel, over_http
    from backfold.providers.endpoint import resolve
    from backfold.providers.price_list import prices_of

    endpoint = resolve(name, base_url)
    listed, density = (
        shared.window(Envelope(endpoint.model), None, lang),
        endpoint.form.density(endpoint.model),
    )
    window = round((listed.input_limit if listed else _USUAL_WINDOW) / density)
    return ExamModel(name, endpoint.server, over_http(endpoint), window, prices_of(endpoint.model), density)


def _through_client(command: str, lang: str) -> ExamModel:
    from backfold.clients import CLIENTS, launching
    from backfold.exam.calls import ExamError, ExamModel, Response
    from backfold.providers.prices import Prices

    able = {one.command: one for one in CLIENTS if one.launcher and launching.launcher_of(one).headless}
    if command not in able:
        raise click.BadParameter(f"use {' or '.join(sorted(able))}", param_hint="--client")
    client = able[command]

    def call(instructions: str, text: str, limit: int) -> Response:
        try:
            return Response(*launching.ask(client, instructions, text))
        except launching.HeadlessError as error:
            if error.cause in ("cut_off", "empty"):  # It is asked once more, like any other model.
                return Response("")
            problem = ExamError if error.cause == "too_long" else BackfoldError
            raise problem(error.notice.message(lang)) from None

    return ExamModel(client.name, client.name, call, _USUAL_WINDOW, Prices())


def _saved(file: str | None) -> SavedPapers:
    from backfold.exam.sitting import SavedPapers

    if file is None or not Path(file).exists():
        return SavedPapers(1, [])
    with shared.blaming(file):
        return SavedPapers.read(Path(file).read_bytes())


def _fill(whole: Exam, files: Sequence[str], wanted: int, format: str | None) -> list[str]:
    """Adds files to the exam until it has enough. Returns why each of the others was passed over."""
    problems = []
    for file in files:
        if len(whole.histories) == wanted:
            break
        try:
            with shared.blaming(file):
                whole.add(shared.shown(file), shared.loaded(file, format))
        except click.ClickException as problem:
            problems.append(problem.message)
    return problems


def _agreed_cap(whole: Exam, max_cost: float | None, lang: str) -> float:
    """Says what will be sent where. Returns the most that may be spent, or raises if nothing may."""
    model, estimate = whole.model, whole.estimate
    if not estimate.calls:
        click.echo(phrase("exam.all_paid", lang), err=True)
        return 0
    named = model.name if model.name == model.place else f"{one_line(model.name)} ({model.place})"
    lines = [phrase("exam.will_send", lang, model=named)]
    for one in whole.histories:
        key = "exam.file_saved" if whole.saved.paper_for(one) else "exam.file"
        lines.append(phrase(key, lang, file=one.name, tokens=one.tokens))
    facts = {"calls": estimate.calls, "tokens": estimate.prompt_tokens, "dollars": estimate.dollars}
    lines.append(phrase("exam.will_cost", lang, **facts))
    if not model.prices.listed:
        lines.append(phrase("exam.assumed_prices", lang, **model.prices.at(0)._asdict()))
    click.echo("\n".join(lines), err=True)
    if max_cost is not None:
        if estimate.dollars > max_cost:
            raise click.ClickException(phrase("exam.over_cap", lang, cap=max_cost))
        return max_cost
    cap = _ample(whole)
    try:
        click.confirm(phrase("exam.confirm", lang, cap=cap), abort=True, err=True)
    except click.Abort:
        raise click.ClickException(phrase("exam.declined", lang)) from None
    return cap


def _ample(whole: Exam) -> int:
    """A cap under which the exam should finish."""
    return math.ceil(_ASKED_CAP * whole.estimate.dollars + whole.estimate.dearest_call)


def _run(
    whole: Exam, cap: float, jobs: int, questions: str | None, lang: str
) -> tuple[list[Sitting], list[str], int, float]:
    """The sittings, the problems, and the calls and dollars that they took."""
    from backfold.exam.calls import Examiner, StoppedError

    lock, in_place = threading.Lock(), sys.stderr.isatty()

    def show_progress() -> None:
        facts = {"calls": examiner.calls, "total": max(whole.estimate.calls, examiner.calls)}
        line = phrase("exam.progress", lang, dollars=examiner.dollars, **facts)
        click.echo(f"{line}\r" if in_place else line, nl=not in_place, err=True)

    def save(paper: Paper) -> None:
        if questions:
            with lock:
                whole.saved.papers.append(paper)
                shared.write(questions, whole.saved.dump())

    examiner = Examiner(whole.model, whole.kept, cap, jobs, show_progress)
    if whole.estimate.calls:
        show_progress()
    try:
        sittings, problems = whole.run(
            examiner, save, lambda: click.echo(phrase("exam.waiting", lang), err=True)
        )
    except KeyboardInterrupt:  # the second one
        raise SystemExit(_INTERRUPTED) from None
    except StoppedError as stop:
        facts = {
            "cap": cap,
            "ample": _ample(whole),
            "dollars": examiner.dollars,
            "detail": one_line(stop.detail),
        }
        error = click.ClickException(phrase(f"exam.stopped_{stop.reason}", lang, **facts))
        error.exit_code = _INTERRUPTED if stop.reason == "interrupted" else 1  # type: ignore[misc]
        raise error from None
    finally:
        if in_place:
            click.echo(err=True)
    return sittings, problems, examiner.calls, examiner.dollars
