"""What `backfold inspect` shows: `measure` finds a request's zones and tokens, and `draw` prints them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator
from itertools import accumulate, groupby, pairwise
from types import MappingProxyType
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from backfold.core.folding import choose_cut
from backfold.core.policy import Policy
from backfold.core.rewrite import Layout, Rewrite
from backfold.providers.models import Window
from backfold.text import one_line
from backfold.transcript.request import Request
from backfold.transcript.transcript import within

_ZONES = (("frozen", "█", "blue"), ("compress", "▒", "yellow"), ("active", "▓", "green"))
_KINDS = MappingProxyType(
    {"call": "tool calls", "result": "tool outputs", "reasoning": "reasoning", "media": "media"}
)


def measure(read: Request, window: Window | None, client_texts: Container[str] = ()) -> dict[str, Any]:
    """`client_texts` are the texts of which a log shows that no user typed them."""
    layout = Layout.of(read, Policy(), window)
    transcript, frozen, limits, tokens = layout.transcript, layout.frozen, layout.limits, layout.scale.tokens
    size = layout.size(Rewrite())
    cut = frozen.end if size <= limits.target else choose_cut(layout, Rewrite(), limits.target, ())[0]
    kinds = Counter(dict(zip(("system", "tool definitions"), read.preamble.tokens, strict=True)))
    tools: Counter[str] = Counter()
    for entry in transcript.entries[frozen.live :]:
        for part in entry.message.parts:
            kinds[_KINDS.get(part.kind, entry.message.role)] += part.tokens
            if part.kind == "result":
                tools[part.name or "unknown"] += part.tokens
    for kind, tool, units in _not_typed(layout, client_texts):
        kinds.update({"user": -units, kind: units})
        if kind == _KINDS["result"]:
            tools[tool or "unknown"] += units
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


def _not_typed(layout: Layout, client_texts: Container[str]) -> Iterator[tuple[str, str, int]]:
    """The kind, the tool and the units of what a client or a tool has put in the user's role as text."""
    pieces = layout.voices.read(layout.frozen.live, len(layout.transcript))
    for _, group in groupby(pieces, lambda piece: piece.place):
        within_part = list(group)
        part = within_part[0].part
        if within_part[0].entry.message.role != "user" or part.kind in _KINDS:
            continue
        if part.text in client_texts:
            yield "client", "", part.tokens
            continue
        for piece in within_part:
            if piece.voice not in ("user", "unsure"):
                units = part.tokens * len(piece.text) // max(len(part.text), 1)
                yield _KINDS["result"] if piece.voice == "tool" else "client", piece.call.name, units


def _scaled(units: dict[str, int], tokens: Callable[[int], int]) -> dict[str, int]:
    """Turns units into tokens by their running total, since parts rounded one by one would not add up."""
    totals = map(tokens, accumulate(units.values(), initial=0))
    return {name: end - start for name, (start, end) in zip(units, pairwise(totals), strict=True)}


def draw(name: str, facts: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    total, budget = max(facts["tokens"], 1), facts["budget"]
    model = f", {one_line(facts['model'])}" if facts["model"] else ""
    client = f"{facts['client']} log, " if facts["client"] else ""
    title = f"{name}: {client}{facts['format']}{model}, {facts['messages']:,} messages"
    console.print(title, style="bold", soft_wrap=True)
    console.print(f"About {total:,} tokens: {total / budget:.0%} of a budget of {budget:,}\n")
    _draw_zones(console, facts)
    _draw_shares(console, "where the tokens go", list(facts["by_kind"].items())[:10], total)
    _draw_shares(console, "largest tool outputs", list(facts["outputs_by_tool"].items())[:5], total)


def _draw_zones(console: Console, facts: dict[str, Any]) -> None:
    """Draws a bar of the zones, with the thresholds and a legend below it."""
    width, scale = min(console.width, 80) - 2, max(facts["tokens"], facts["budget"])
    bar, legend = Text(), _table("zone", "messages", "rounds", "tokens")
    for name, block, colour in _ZONES:
        zone = facts["zones"][name]
        mark = name[0].upper() if console.options.ascii_only else block
        if zone["tokens"]:
            bar.append(mark * max(1, round(width * zone["tokens"] / scale)), colour)
        counts = (zone["end"] - zone["start"], zone["rounds"], zone["tokens"])
        legend.add_row(Text(f"{mark} {name}", colour), *(f"{count:,}" for count in counts))
    bar.append("." * (width - len(bar)), "dim")
    console.print(bar)
    marks = {name: facts["thresholds"][name] for name in ("soft", "hard")} | {"budget": facts["budget"]}
    for label, tokens in marks.items():
        at, text = min(width - 1, round(width * tokens / scale)), f"{label} {tokens:,}"
        console.print(f"{' ' * at}^ {text}" if at < width // 2 else f"{text} ^".rjust(at + 1), style="dim")
    console.print("", legend, sep="\n")


def _draw_shares(console: Console, heading: str, rows: list[tuple[str, int]], total: int) -> None:
    if not rows:
        return
    table = _table(heading, "tokens", "share")
    table.add_column("")
    block = "#" if console.options.ascii_only else "█"
    for label, tokens in rows:
        bar = Text(block * round(30 * tokens / total), "cyan")
        table.add_row(Text(one_line(label, 28)), f"{tokens:,}", f"{tokens / total:.0%}", bar)
    console.print("", table, sep="\n")


def _table(labels: str, *figures: str) -> Table:
    return Table(labels, *(Column(name, justify="right") for name in figures), box=None, pad_edge=False)
