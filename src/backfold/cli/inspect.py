"""`backfold inspect`"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import click

from backfold.cli import shared
from backfold.errors import InvalidRequestError
from backfold.providers import held_by_server, named
from backfold.text import one_line

_ZONES = (("frozen", "█", "blue"), ("compress", "▒", "yellow"), ("active", "▓", "green"))
_KINDS = (("call", "tool calls"), ("result", "tool outputs"), ("reasoning", "reasoning"), ("media", "media"))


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
    with shared.blaming(file):
        loaded = shared.loaded(file, format)
        facts = {"client": loaded.client} | _facts(loaded.request, window, format)
    if as_json:
        shared.write("-", shared.encoded(facts))
    else:
        _draw(shared.shown(file), facts)
    if loaded.incomplete:
        raise SystemExit(shared.INCOMPLETE)


def _facts(request: Any, window: int | None, format: str | None) -> dict[str, Any]:
    from backfold.core.folding import choose_cut
    from backfold.core.policy import Policy
    from backfold.core.rewrite import Layout, Rewrite
    from backfold.transcript.request import Request
    from backfold.transcript.transcript import within

    form = named(format) if format else None
    if held_by_server(request, form):
        raise InvalidRequestError("the server holds this request's history, so it has no zones")
    read = Request.blank(form).read(request)
    layout = Layout.of(read, Policy(), shared.window(read.envelope, window, shared.locale()))
    transcript, frozen, limits, tokens = layout.transcript, layout.frozen, layout.limits, layout.scale.tokens
    size = layout.size(Rewrite())
    cut = frozen.end if size <= limits.target else choose_cut(layout, Rewrite(), limits.target, ())[0]
    kinds = Counter(dict(zip(("system", "tool definitions"), read.preamble.tokens, strict=True)))
    tools: Counter[str] = Counter()
    for entry in transcript.entries[frozen.live :]:
        for part in entry.message.parts:
            kinds[dict(_KINDS).get(part.kind, entry.message.role)] += part.tokens
            tools[part.name or "unknown"] += part.tokens * (part.kind == "result")
    kinds["framing"] = size - kinds.total()
    bounds = {"frozen": (0, frozen.end), "compress": (frozen.end, cut), "active": (cut, len(transcript))}
    sizes = {name: transcript.tokens(*bound) for name, bound in bounds.items()} | {"frozen": frozen.tokens}
    zones = _scaled(sizes, tokens)
    return {
        "format": transcript.form.name,
        "model": read.envelope.model or None,
        "messages": len(transcript),
        "tokens": tokens(size),
        "estimated": True,
        "budget": limits.budget_tokens,
        "thresholds": {name: tokens(getattr(limits, name)) for name in ("target", "soft", "hard")},
        "zones": {
            name: {
                "start": start,
                "end": end,
                "rounds": len(within(transcript.cuts(0), start, end)),
                "tokens": zones[name],
            }
            for name, (start, end) in bounds.items()
        },
        "by_kind": _scaled(dict((+kinds).most_common()), tokens),
        "outputs_by_tool": {name: tokens(units) for name, units in (+tools).most_common()},
    }


def _scaled(units: dict[str, int], tokens: Callable[[int], int]) -> dict[str, int]:
    """Running totals are scaled, since parts rounded one by one would not add up to the whole."""
    totals = map(tokens, accumulate(units.values(), initial=0))
    return {name: end - start for name, (start, end) in zip(units, pairwise(totals), strict=True)}


def _draw(name: str, facts: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    plain = console.options.ascii_only
    total, budget, zones = max(facts["tokens"], 1), facts["budget"], facts["zones"]
    model = f", {one_line(facts['model'])}" if facts["model"] else ""
    client = f"{facts['client']} log, " if facts["client"] else ""
    console.print(
        f"{name}: {client}{facts['format']}{model}, {facts['messages']:,} messages",
        style="bold",
        soft_wrap=True,
    )
    console.print(f"About {total:,} tokens: {total / budget:.0%} of a budget of {budget:,}\n")
    width, scale = min(console.width, 80) - 2, max(total, budget)
    bar, legend = Text(), Table(box=None, pad_edge=False)
    for heading in ("zone", "messages", "rounds", "tokens"):
        legend.add_column(heading, justify="left" if heading == "zone" else "right")
    for zone, block, colour in _ZONES:
        found, mark = zones[zone], zone[0].upper() if plain else block
        bar.append(mark * (found["tokens"] and max(1, round(width * found["tokens"] / scale))), colour)
        counts = (found["end"] - found["start"], found["rounds"], found["tokens"])
        legend.add_row(Text(f"{mark} {zone}", colour), *(f"{count:,}" for count in counts))
    bar.append("." * (width - len(bar)), "dim")
    console.print(bar)
    marks = {"soft": facts["thresholds"]["soft"], "hard": facts["thresholds"]["hard"], "budget": budget}
    for label, tokens in marks.items():
        at, text = min(width - 1, round(width * tokens / scale)), f"{label} {tokens:,}"
        console.print(f"{' ' * at}^ {text}" if at < width // 2 else f"{text} ^".rjust(at + 1), style="dim")
    console.print("", legend, sep="\n")
    for heading, rows in (("where the tokens go", "by_kind"), ("largest tool outputs", "outputs_by_tool")):
        table = Table(box=None, pad_edge=False)
        for column, justify in ((heading, "left"), ("tokens", "right"), ("share", "right"), ("", "left")):
            table.add_column(column, justify="right" if justify == "right" else "left")
        for label, tokens in list(facts[rows].items())[: 10 if rows == "by_kind" else 5]:
            share = Text(("#" if plain else "█") * round(30 * tokens / total), "cyan")
            table.add_row(Text(one_line(label, 28)), f"{tokens:,}", f"{tokens / total:.0%}", share)
        if table.row_count:
            console.print("", table, sep="\n")
