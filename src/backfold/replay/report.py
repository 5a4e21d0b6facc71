"""The words and figures of a report, which the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import PureWindowsPath
from typing import NamedTuple

from backfold.phrases import phrase
from backfold.replay.comparison import ALONE, OURS, Replaced, Result, baseline, totals
from backfold.replay.losses import Loss
from backfold.replay.score import Score
from backfold.replay.simulation import Setup
from backfold.replay.verdict import Verdict, dollars
from backfold.text import one_line

_OF_THE_CLIENT = ("cost", "waiting", "folds", "summaries", "cached", "tokens")  # all that is known of it


class Row(NamedTuple):
    label: str
    meaning: str
    cells: list[str]


def share(part: int, whole: int) -> str:
    return f"{part * 1000 // whole / 10:.1f}%" if whole else "-"  # never rounded up to 100


class Report:
    def __init__(self, results: Sequence[Result], setup: Setup, lang: str) -> None:
        self.results, self.setup, self.lang = results, setup, lang
        self.scores = scores = totals(results)
        self.verdict = Verdict(
            results, setup.policy, baseline(results), scores["backfold"], scores["economy"]
        )
        if any(result.compacts_at for result in results):
            self.scores[ALONE] = self.verdict.base

    def of(self, result: Result) -> Report:
        return Report([result], self.setup, self.lang)

    def say(self, key: str, /, **facts: object) -> str:
        numbers = {name: f"{value:,}" for name, value in facts.items() if isinstance(value, int)}
        return phrase(f"replay.{key}", self.lang, **facts | numbers)

    def joined(self, sentences: Sequence[str]) -> str:
        return ("" if self.lang == "zh" else " ").join(sentences)

    def answer(self) -> str:
        return self.joined(self.verdict.sentences(self.lang))

    def lost(self, strategy: str) -> str:
        """What one strategy would have lost, in two sentences."""
        score, losses = self.scores[strategy], [loss for _, loss in self.losses(strategy)]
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

    def losses(self, strategy: str) -> list[tuple[Result, Loss]]:
        return [(result, loss) for result in self.results for loss in result.runs[strategy].losses]

    def columns(self) -> list[tuple[str, str]]:
        """Each strategy's name and meaning."""
        keys = (name.replace("-", "_").replace(" ", "_") for name in self.scores)
        return [(self.say(f"column_{key}"), self.say(f"column_{key}_is")) for key in keys]

    def rows(self) -> list[Row]:
        columns = [
            {key: cell if name != ALONE or key in _OF_THE_CLIENT else "-" for key, cell in cells.items()}
            for name, cells in zip(self.scores, map(self._cells, self.scores.values()), strict=True)
        ]
        return [
            Row(self.say(f"row_{key}"), self.say(f"row_{key}_is"), [column[key] for column in columns])
            for key in columns[0]
        ]

    def file_columns(self) -> list[str]:
        keys = ("file", "requests", "without", "backfold", "economy", "waiting", "losses")
        return [self.say(f"files_{key}") for key in keys]

    def file_cells(self, result: Result) -> list[str]:
        ours = [result.runs[name] for name in OURS]
        return [
            f"{result.baseline.score.requests:,}",
            *(dollars(run.score.cost) for run in (result.baseline, *ours)),
            " / ".join(f"{run.score.waiting_seconds:,.0f}" for run in ours),
            " / ".join(f"{len(run.losses):,}" for run in ours),
        ]

    def about(self, result: Result) -> str:
        project = result.folder and PureWindowsPath(result.folder).name  # which takes either separator
        day = result.time and _local(result.time.timestamp(), "%Y-%m-%d")
        window = self.say("assumed" if result.assumed_window else "budget", tokens=result.thresholds.budget)
        limit = result.compacts_at and self.say("compacts_at", tokens=result.compacts_at)
        facts = (result.client or result.format, result.model, project, day, window, limit)
        return " · ".join(one_line(fact, 100) for fact in facts if fact)

    def when(self, result: Result, request: int, last: int = 0) -> str:
        at, span = result.times[request - 1], f"{request}–{last}" if last > request else f"{request}"
        time = "" if at is None else _local(at, "%m-%d %H:%M")
        return self.say("request", number=span) + (f" ({time})" if time else "")

    def what(self, loss: Loss) -> str:
        return self.say(f"loss_{loss.kind}", missing=loss.missing, characters=loss.characters)

    def recalled(self, loss: Loss) -> str:
        return self.say("recalled" if loss.recalled else "not_recalled")

    def fold(self, result: Result, number: int, fold: Replaced) -> str:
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
        if counted := [result for result in results if result.logged_cost is not None and result.compacts_at]:
            logged, ours = sum(result.logged_cost or 0 for result in counted), baseline(counted).cost
            notes.append(self.say("note_check", logged=dollars(logged), replayed=dollars(ours)))
        if unlisted := sum(not result.listed_prices for result in results):
            notes.append(self.say("note_unlisted", unlisted=unlisted, count=count))
        if by_hand := sum(result.by_hand for result in results):
            notes.append(self.say("note_by_hand", count=by_hand))
        return [*notes, self.say("note_limits")]

    def _cells(self, score: Score) -> dict[str, str]:
        def of(part: int, whole: int) -> str:
            return self.say("of", part=part, whole=whole) if whole else "-"

        return {
            "cost": dollars(score.cost),
            "waiting": f"{score.waiting_seconds:,.0f} s",
            "oversized": f"{score.oversized:,}",
            "invalid": f"{score.invalid:,}",
            "folds": f"{score.folds:,}",
            "summaries": f"{score.summary_calls:,}",
            "cached": share(score.summary_tokens_cached, score.summary_tokens),
            "cleared": f"{score.outputs_cleared:,}",
            "tokens": f"{score.tokens_sent / 1e6:,.2f}M",
            "whole": f"{score.user_messages_kept:,}",
            "cut": f"{score.user_messages_cut:,}",
            "dropped": f"{score.user_messages_dropped:,}",
            "names": share(score.older_names_in_view, score.older_names),
            "recalled": of(score.older_names_recalled, score.older_names - score.older_names_in_view),
            "tasks": share(score.open_tasks_in_view, score.open_tasks),
            "answers": share(score.answers_in_view, score.answers),
            "edits": share(score.edits_in_view, score.edits),
            "rereads": of(score.rereads, score.edits),
        }


def _local(seconds: float, pattern: str) -> str:
    with suppress(ValueError, OverflowError, OSError):  # a log can state any time
        return datetime.fromtimestamp(seconds).astimezone().strftime(pattern)
    return ""
