"""One file under each strategy. The result drops the recording, so that a hundred take little memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

from backfold.clients import history
from backfold.core.zones import Thresholds
from backfold.errors import InvalidRequestError
from backfold.providers.price_list import prices_of
from backfold.replay.baseline import client_alone
from backfold.replay.files import Loaded
from backfold.replay.recording import Recording
from backfold.replay.simulation import (
    OURS,
    UNCOMPRESSED,
    ReplayedTurn,
    ReplaySetup,
    Run,
    simulate_all,
)
from backfold.text import one_line

_EXCERPT = 160  # characters


class MessageExcerpt(NamedTuple):
    """One message, in brief."""

    speaker: str  # user, model, tool, or client for all else
    tokens: int
    tools: tuple[str, ...]  # that it calls
    text: str


class Replaced(NamedTuple):
    """What one fold took out of the view."""

    request: int
    turn: ReplayedTurn
    lines: Sequence[MessageExcerpt]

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
class FileResult:
    name: str
    format: str
    model: str
    thresholds: Thresholds
    listed_prices: bool
    runs: Mapping[str, Run]
    baseline: Run  # the client alone for a log, and otherwise no compression
    client: str | None
    folder: str | None
    time: datetime | None
    title: str
    compacts_at: int  # the tokens at which the client compacts, or 0 if unknown
    assumed_window: bool
    logged_cost: float | None  # of the usage that the log states
    by_hand: int  # compactions that the user asked for
    times: Sequence[float | None]  # of the requests, where the log has them
    folds: Mapping[str, Sequence[Replaced]]  # of each of our strategies
    incomplete: bool  # some of the file was not read


def compare(
    name: str, loaded: Loaded, size: int | None, strategies: Sequence[str], setup: ReplaySetup
) -> FileResult:
    """`size` is the window that the user gave."""
    limits = partial(history.limits, loaded.client, loaded.replies)
    recording = Recording(loaded.request, size, loaded.form, loaded.replies, limits, loaded.client_texts)
    moments, window = recording.moments, recording.client_window
    if not moments:
        raise InvalidRequestError("it holds no request to replay")
    runs = simulate_all(recording, strategies, setup)
    lines = _excerpts(recording, max(turn.replaced.stop for one in OURS for turn in runs[one].turns))
    models = {moment.logged.model or recording.model for moment in moments}
    return FileResult(
        name=name,
        format=recording.form.name,
        model=recording.model,
        thresholds=recording.thresholds,
        listed_prices=all(prices_of(model).listed for model in models),
        runs=runs,
        baseline=client_alone(recording, loaded.compactions, setup) if loaded.client else runs[UNCOMPRESSED],
        client=loaded.client,
        folder=loaded.folder,
        time=loaded.time,
        title=next((one_line(one.text, _EXCERPT) for one in recording.user_messages), ""),
        compacts_at=window.compacts_at if window else 0,
        assumed_window=bool(recording.model_window and recording.model_window.assumed_from),
        logged_cost=_logged_cost(recording) if recording.has_usage else None,
        by_hand=sum(moment.logged.by_hand for moment in moments),
        times=[moment.logged.at if setup.as_logged else None for moment in moments],
        folds={one: _folds(runs[one], lines) for one in OURS},
        incomplete=loaded.incomplete,
    )


def _folds(run: Run, lines: Sequence[MessageExcerpt]) -> list[Replaced]:
    folded = ((number, turn) for number, turn in enumerate(run.turns, 1) if turn.memory)
    return [Replaced(at, turn, lines[turn.replaced.start : turn.replaced.stop]) for at, turn in folded]


def _logged_cost(recording: Recording) -> float:
    return sum(
        prices_of(one.model or recording.model).turn(
            one.prompt, one.output, repeated=one.cached, lifetime=recording.lifetime
        )
        for one in (moment.logged for moment in recording.moments)
    )


def _excerpts(recording: Recording, end: int) -> list[MessageExcerpt]:
    typed, lines = {one.at: one.text for one in reversed(recording.user_messages)}, []
    for at, entry in enumerate(recording.entries[:end]):
        parts = entry.message.parts
        if entry.message.role == "model":
            speaker = "model"
        elif at in typed:
            speaker = "user"
        else:
            speaker = "tool" if any(part.kind == "result" for part in parts) else "client"
        shown = [part for part in parts if part.kind != "reasoning"] or parts
        text = " ".join(f"{part.name} {part.text[: 4 * _EXCERPT]}" for part in shown)
        tokens = recording.scale.tokens(sum(part.tokens for part in parts))
        tools = tuple(part.name for part in parts if part.kind == "call")
        lines.append(MessageExcerpt(speaker, tokens, tools, one_line(typed.get(at, text), _EXCERPT)))
    return lines
