"""The words and figures of a report, which the terminal and the page both show.

A report opens with its `answer`: what would have been saved, the waiting, and which settings to use. Then
come the table of figures, the files, their losses and folds, and the notes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import PureWindowsPath
from typing import NamedTuple

from backfold import clients
from backfold.phrases import phrase
from backfold.replay import advice
from backfold.replay.comparison import FileResult, Replaced
from backfold.replay.score import Loss, Score, total
from backfold.replay.simulation import OURS, UNCOMPRESSED, ReplaySetup
from backfold.text import one_line

ALONE, MIXED = "client alone", "without backfold"
_BILL_ROWS = ("cost", "waiting", "oversized", "folds", "summaries", "cached", "tokens")
_NOT_OF_CLIENT = ("cleared", "recalled")  # rows that no log tells


class FigureRow(NamedTuple):
    label: str
    meaning: str
    cells: list[str]


class Report:
    def __init__(
        self, results: Sequence[FileResult], setup: ReplaySetup, lang: str, window: int | None = None
    ) -> None:
        """`window` is the one that the user gave."""
        self.results, self.setup, self.lang, self.window = results, setup, lang, window
        self.base = total(result.baseline.score for result in results)  # without backfold
        self.baseline = _name_of_baseline(results)
        self.unscored = sum(not result.baseline.scored for result in results)
        self.scores = {name: total(result.runs[name].score for result in results) for name in results[0].runs}
        self.recommended, self._reason = advice.advise(self.base, {name: self.scores[name] for name in OURS})
        self.cited = self.recommended or OURS[0]  # the column that the answer is about

    def of(self, result: FileResult) -> Report:
        return Report([result], self.setup, self.lang, self.window)

    def say(self, key: str, /, **facts: object) -> str:
        numbers = {name: f"{value:,}" for name, value in facts.items() if isinstance(value, int)}
        return phrase(f"replay.{key}", self.lang, **facts | numbers)

    def joined(self, sentences: Sequence[str]) -> str:
        return ("" if self.lang == "zh" else " ").join(sentences)

    def flags(self) -> list[str]:
        return advice.flags(self.cited, self.setup.policy, self.window)

    def command(self) -> str:
        names = {result.client for result in self.results}
        program = next((one.command for one in clients.CLIENTS if {one.name} == names), "")
        return " ".join(["backfold run", *self.flags(), "--", program or "YOUR-AGENT"])

    def answer(self) -> str:
        say, base, cited = self.say, self.base, self.scores[self.cited]
        found = [
            say(
                "answer",
                where=say("in_one") if len(self.results) == 1 else say("in_many", count=len(self.results)),
                baseline=say(f"against_{_key(self.baseline)}"),
                setting=say(f"setting_{self.cited}"),
                bill=self._bill(cited),
                wait=self._wait(cited),
            )
        ]
        if base.oversized or cited.oversized:
            found.append(say("overflow", without=base.oversized, within=cited.oversized, count=base.requests))
        if self.recommended:
            found.append(say(f"use_for_{self._reason}", command=self.command()))
        if cited.oversized:
            found.append(say("use_larger_window"))
        elif not self.recommended:
            found.append(say("use_no_window" if self.window else "use_nothing"))
        if self.recommended == "economy":
            found.append(say("economy_keeps_less"))
        elif not cited.oversized and abs(self.scores["economy"].cost - cited.cost) >= advice.HALF_CENT:
            found.append(say("not_economy", bill=self._bill(self.scores["economy"])))
        return self.joined(found)

    def _bill(self, score: Score) -> str:
        """Nobody pays for a request that is too large, so a bill that has one shows no saving."""
        if self.base.oversized or score.oversized:
            return self.say("costs", amount=_dollars(score.cost))
        saved, bill = self.base.cost - score.cost, _dollars(self.base.cost)
        if abs(saved) < advice.HALF_CENT:
            return self.say("same", bill=bill)
        part = abs(saved) / self.base.cost if self.base.cost else 1
        percent = f"{part:.1%}" if part < 0.01 else f"{part:.0%}"
        key = "less" if saved > 0 else "more"
        return self.say(key, amount=_dollars(abs(saved)), bill=bill, share=percent)

    def _wait(self, score: Score) -> str:
        ours, theirs = round(score.waiting_seconds), round(self.base.waiting_seconds)
        if theirs:
            return self.say("wait_against", seconds=ours, alone=theirs)
        return self.say("wait", seconds=ours) if ours else self.say("no_wait")

    def lost(self, strategy: str) -> str:
        """What one strategy would have lost, in two sentences."""
        score = self.scores[strategy]
        losses = [loss for result in self.results for loss in result.runs[strategy].losses]
        words = self.say(
            "words",
            setting=self.say(f"with_{strategy}"),
            count=score.user_messages,
            whole=score.user_messages_kept,
            cut=score.user_messages_cut,
            dropped=score.user_messages_dropped,
        )
        found = sum(loss.recalled for loss in losses)
        rest = self.say("lacked", count=len(losses), found=found) if losses else self.say("lacked_nothing")
        return self.joined([words, rest])

    def _columns(self, brief: bool) -> dict[str, Score]:
        """The baseline stands next to the two settings. The others are only for comparison."""
        first = {name: self.scores[name] for name in OURS} | {self.baseline: self.base}
        return first if brief else first | self.scores

    def columns(self, *, brief: bool = False) -> list[tuple[str, str]]:
        """Each strategy's name and meaning."""
        keys = map(_key, self._columns(brief))
        return [(self.say(f"column_{key}"), self.say(f"column_{key}_is")) for key in keys]

    def rows(self, *, brief: bool = False) -> Iterator[FigureRow]:
        columns = {name: self._cells(score) for name, score in self._columns(brief).items()}
        for key in columns["backfold"]:
            is_unknown = self.unscored == len(self.results) and key not in _BILL_ROWS
            if self.baseline != UNCOMPRESSED and (is_unknown or key in _NOT_OF_CLIENT):
                columns[self.baseline][key] = "-"
            cells = [column[key] for column in columns.values()]
            if not brief or set(cells) != {"-"}:
                yield FigureRow(self.say(f"row_{key}"), self.say(f"row_{key}_is"), cells)

    def gaps(self) -> list[str]:
        """What the baseline's column leaves out."""
        count = len(self.results)
        return [self.say("note_unscored", unscored=self.unscored, count=count)] if self.unscored else []

    def file_columns(self) -> list[str]:
        keys = ("file", "requests", "without", "backfold", "economy", "waiting", "losses")
        return [self.say(f"files_{key}") for key in keys]

    def file_cells(self, result: FileResult) -> list[str]:
        ours = [result.runs[name] for name in OURS]
        return [
            f"{result.baseline.score.requests:,}",
            *(_dollars(run.score.cost) for run in (result.baseline, *ours)),
            " / ".join(f"{run.score.waiting_seconds:,.0f}" for run in ours),
            " / ".join(f"{len(run.losses):,}" for run in ours),
        ]

    def about(self, result: FileResult) -> str:
        project = result.folder and PureWindowsPath(result.folder).name  # It takes either separator.
        day = result.time and _local(result.time.timestamp(), "%Y-%m-%d")
        window = self.say("assumed" if result.assumed_window else "budget", tokens=result.thresholds.budget)
        limit = result.compacts_at and self.say("compacts_at", tokens=result.compacts_at)
        facts = (result.client or result.format, result.model, project, day, window, limit)
        return " · ".join(one_line(fact, 100) for fact in facts if fact)

    def when(self, result: FileResult, request: int, last: int = 0) -> str:
        at, span = result.times[request - 1], f"{request}–{last}" if last > request else f"{request}"
        time = "" if at is None else _local(at, "%m-%d %H:%M")
        return self.say("request", number=span) + (f" ({time})" if time else "")

    def what(self, loss: Loss) -> str:
        return self.say(f"loss_{loss.kind}", missing=loss.missing, characters=loss.characters)

    def recalled(self, loss: Loss) -> str:
        return self.say("recalled" if loss.recalled else "not_recalled")

    def fold(self, result: FileResult, number: int, fold: Replaced) -> str:
        replaced = fold.turn.replaced
        return self.say(
            "fold",
            number=number,
            when=self.when(result, fold.request),
            first=replaced.start + 1,
            last=replaced.stop,
            tokens=fold.tokens,
            said=len(fold.said),
            calls=fold.tools.total(),
            after=fold.turn.tokens,
        )

    def tools(self, fold: Replaced) -> str:
        return ", ".join(f"{one_line(name, 60)} × {count}" for name, count in fold.tools.most_common())

    def notes(self) -> list[str]:
        """What the figures rest on."""
        results, setup, count = self.results, self.setup, len(self.results)
        timed = sum(any(at is not None for at in result.times) for result in results)
        notes = [self.say("note_prices"), self.say("note_summary", seconds=f"{setup.summary_seconds:g}")]
        if timed:
            notes.append(self.say("note_timed"))
        if timed < count:
            notes.append(self.say("note_untimed", seconds=f"{setup.turn_seconds:g}"))
        if counted := [result for result in results if result.logged_cost is not None]:
            logged = sum(result.logged_cost or 0 for result in counted)
            ours = sum(result.baseline.score.cost for result in counted)
            notes.append(self.say("note_check", logged=_dollars(logged), replayed=_dollars(ours)))
        if unlisted := sum(not result.listed_prices for result in results):
            notes.append(self.say("note_unlisted", unlisted=unlisted, count=count))
        if by_hand := sum(result.by_hand for result in results):
            notes.append(self.say("note_by_hand", count=by_hand))
        return [*notes, *self.gaps(), self.say("note_limits")]

    def _cells(self, score: Score) -> dict[str, str]:
        def of(part: int, whole: int) -> str:
            return self.say("of", part=part, whole=whole) if whole else "-"

        return {
            "cost": _dollars(score.cost),
            "waiting": f"{score.waiting_seconds:,.0f} s",
            "oversized": f"{score.oversized:,}",
            "invalid": f"{score.invalid:,}",
            "folds": f"{score.folds:,}",
            "summaries": f"{score.summary_calls:,}",
            "cached": share(score.summary_tokens_cached, score.summary_tokens),
            "cleared": f"{score.outputs_cleared:,}",
            "tokens": f"{score.tokens_sent / 1e6:,.2f}M",
            "whole": of(score.user_messages_kept, score.user_messages),
            "cut": f"{score.user_messages_cut:,}",
            "dropped": f"{score.user_messages_dropped:,}",
            "names": share(score.older_names_in_view, score.older_names),
            "recalled": of(score.older_names_recalled, score.older_names - score.older_names_in_view),
            "tasks": share(score.open_tasks_in_view, score.open_tasks),
            "answers": share(score.answers_in_view, score.answers),
            "edits": share(score.edits_in_view, score.edits),
            "rereads": of(score.rereads, score.edits),
        }


def _name_of_baseline(results: Sequence[FileResult]) -> str:
    logs = sum(bool(result.client) for result in results)
    return ALONE if logs == len(results) else MIXED if logs else UNCOMPRESSED


def _key(column: str) -> str:
    return column.replace("-", "_").replace(" ", "_")


def share(part: int, whole: int) -> str:
    """A percentage that is rounded down, so that 100% means all."""
    return f"{part * 1000 // whole / 10:.1f}%" if whole else "-"


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def _local(seconds: float, pattern: str) -> str:
    with suppress(ValueError, OverflowError, OSError):  # A log can state any time.
        return datetime.fromtimestamp(seconds).astimezone().strftime(pattern)
    return ""
