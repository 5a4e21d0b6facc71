"""One file under each strategy. A result holds no recording, so that a hundred of them take little memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from backfold.core.zones import Thresholds
from backfold.errors import InvalidRequestError
from backfold.providers.price_list import prices_of
from backfold.replay.alone import alone
from backfold.replay.files import Loaded
from backfold.replay.recording import Recording
from backfold.replay.score import Score, total
from backfold.replay.simulation import ReplayedTurn, Run, Setup, simulate_all
from backfold.text import one_line

OURS = ("backfold", "economy")
ALONE = "client alone"
_EXCERPT = 160  # characters


class Line(NamedTuple):
    """One message, in brief."""

    speaker: str  # user, model, tool, or client for all else
    tokens: int
    tools: tuple[str, ...]  # that it calls
    text: str


class Replaced(NamedTuple):
    """What one fold took out of the view."""

    request: int
    turn: ReplayedTurn
    lines: Sequence[Line]

    @property
    def tokens(self) -> int:
        return sum(line.tokens for line in self.lines)

    @property
    def tools(self) -> Counter[str]:
        return Counter(tool for line in self.lines for tool in line.tools)

    @property
    def said(self) -> list[str]:
        return [line.text for line in self.lines if line.speaker == "user"]


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    format: str
    model: str
    thresholds: Thresholds
    listed_prices: bool
    runs: Mapping[str, Run]
    baseline: Run  # the client alone where its limit is known, and otherwise no compression
    client: str | None
    folder: str | None
    time: datetime | None
    title: str
    compacts_at: int  # where the client does, or 0
    assumed_window: bool
    logged_cost: float | None  # of the usage that the log states
    by_hand: int  # compactions that the user asked for
    times: Sequence[float | None]  # of the requests, where the log has them
    lines: Sequence[Line]  # as far as any fold reaches
    incomplete: bool  # some of the file was not read

    def folds(self, strategy: str) -> list[Replaced]:
        return [
            Replaced(number, turn, self.lines[turn.replaced.start : turn.replaced.stop])
            for number, turn in enumerate(self.runs[strategy].turns, 1)
            if turn.memory
        ]


def compare(
    name: str, loaded: Loaded, recording: Recording, strategies: Sequence[str], setup: Setup
) -> Result:
    moments, window = recording.moments, recording.client_window
    if not moments:
        raise InvalidRequestError("it holds no request to replay")
    runs = dict(zip(strategies, simulate_all(recording, [(one, setup) for one in strategies]), strict=True))
    models = {moment.logged.model or recording.model for moment in moments}
    return Result(
        name,
        recording.form.name,
        recording.model,
        recording.thresholds,
        all(prices_of(model).listed for model in models),
        runs,
        alone(recording, setup) if window else runs["no compression"],
        loaded.client,
        loaded.folder,
        loaded.time,
        next((one_line(one.text, _EXCERPT) for one in recording.user_messages), ""),
        window.compacts_at if window else 0,
        bool(recording.listed and recording.listed.assumed_from),
        _logged_cost(recording) if recording.counted else None,
        sum(moment.logged.by_hand for moment in moments) if window else 0,
        [moment.logged.at if setup.as_logged else None for moment in moments],
        _lines(recording, max(turn.replaced.stop for one in OURS for turn in runs[one].turns)),
        loaded.incomplete,
    )


def totals(results: Sequence[Result]) -> dict[str, Score]:
    return {name: total(result.runs[name].score for result in results) for name in results[0].runs}


def baseline(results: Sequence[Result]) -> Score:
    return total(result.baseline.score for result in results)


def _logged_cost(recording: Recording) -> float:
    return sum(
        prices_of(one.model or recording.model).turn(
            one.prompt, one.output, repeated=one.cached, lifetime=recording.lifetime
        )
        for one in (moment.logged for moment in recording.moments)
    )


def _lines(recording: Recording, end: int) -> list[Line]:
    typed, lines = {one.at: one.text for one in reversed(recording.user_messages)}, []
    for at, entry in enumerate(recording.entries[:end]):
        parts, role = entry.message.parts, entry.message.role
        other = "tool" if any(part.kind == "result" for part in parts) else "client"
        shown = [part for part in parts if part.kind != "reasoning"] or parts
        text = " ".join(f"{part.name} {part.text[: 4 * _EXCERPT]}" for part in shown)
        lines.append(
            Line(
                "model" if role == "model" else "user" if at in typed else other,
                recording.scale.tokens(sum(part.tokens for part in parts)),
                tuple(part.name for part in parts if part.kind == "call"),
                one_line(typed.get(at, text), _EXCERPT),
            )
        )
    return lines
