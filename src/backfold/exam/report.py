"""The exam's result, for a terminal, as JSON and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from msgspec import to_builtins
from rich import box
from rich.console import Console
from rich.table import Table

from backfold.exam import scores
from backfold.exam.questions import KINDS
from backfold.exam.scores import Mean
from backfold.exam.sitting import CLIENT, CONTROL, DIGEST, OURS, PLAIN, Graded, Sitting
from backfold.phrases import phrase
from backfold.providers.plain import Json
from backfold.text import printable
from backfold.watch.drawing import Templates


class Miss(NamedTuple):
    question: str
    lines: list[str]


@dataclass(frozen=True)
class ExamReport:
    sittings: Sequence[Sitting]
    model: str
    settings: Json  # the window, and the policy's flags
    calls: int  # of this run, like `dollars`
    dollars: float
    lang: str

    def say(self, name: str, /, **facts: object) -> str:
        return phrase(f"exam.{name}", self.lang, **facts)

    @cached_property
    def graded(self) -> list[Graded]:
        return [one for sitting in self.sittings for one in sitting.graded]

    @cached_property
    def systems(self) -> list[str]:
        """Those that are compared. The control is not, since only what it answers counts."""
        return [name for name in (OURS, DIGEST, PLAIN, CLIENT) if scores.score(self.sittings, name)]

    def counts(self) -> dict[str, int]:
        folded = [one for one in self.graded if one.folded]
        counted = sum(one.counts for one in folded)
        return {
            "asked": len(self.graded),
            "counted": counted,
            "not_folded": len(self.graded) - len(folded),
            "failed_by_control": len(folded) - counted,
        }

    def view_tokens(self, system: str) -> int:
        return round(fmean(one.view_tokens[system] for one in self.sittings if system in one.view_tokens))

    def memory_tokens(self, system: str) -> int:
        return round(fmean(one.memory_tokens[system] for one in self.sittings if system in one.memory_tokens))

    def wrong(self, system: str) -> int:
        marks = [one.answers[system].mark for one in self.graded if one.counts and system in one.answers]
        return marks.count("wrong")

    # The words and the table, which the terminal and the page share

    def verdicts(self) -> list[str]:
        ours = scores.score(self.sittings, OURS)
        assert ours
        lines = [self.say("score", score=_shown(ours), questions=ours.questions, files=len(self.sittings))]
        for other in self.systems[1:]:
            lead = scores.lead(self.sittings, other)
            assert lead
            points = f"{100 * lead.value:+.0f} ±{100 * lead.margin:.0f}"
            name = self.say(f"against_{other}")
            lines.append(self.say(lead.verdict, other=name, points=points, questions=lead.questions))
        return lines

    def table(self) -> list[list[str]]:
        rows = [["", *(self.say(name) for name in self.systems)]]
        for kind in (None, *KINDS):
            means = [scores.score(self.sittings, name, kind) for name in self.systems]
            if means[0]:
                label = f"{self.say(f'kind_{kind}' if kind else 'all')} ({means[0].questions})"
                rows.append([label, *(_shown(mean) if mean else "-" for mean in means)])
        rows.append([self.say("wrong"), *(str(self.wrong(name)) for name in self.systems)])
        rows.append([self.say("view_tokens"), *(f"{self.view_tokens(name):,}" for name in self.systems)])
        rows.append([self.say("memory_tokens"), *(f"{self.memory_tokens(name):,}" for name in self.systems)])
        return rows

    def notes(self) -> list[str]:
        facts = {"model": printable(self.model), "window": f"{self.settings['window']:,}"}
        notes = [self.say("counts", control=f"{self.view_tokens(CONTROL):,}", **self.counts())]
        if CLIENT in self.systems:
            notes.append(
                self.say("client_note", files=sum(CLIENT in one.view_tokens for one in self.sittings))
            )
        return [
            *notes,
            self.say("method", **facts),
            self.say("spent", calls=self.calls, dollars=self.dollars),
        ]

    def misses(self) -> list[Miss]:
        found = []
        for sitting in self.sittings:
            for one in sitting.graded:
                question, ours = one.question, one.answers[OURS]
                if one.counts and ours.mark != "right":
                    lines = [
                        self.say("key", key=question.key),
                        self.say("answered", answer=ours.answer, mark=self.say(f"mark_{ours.mark}")),
                        self.say(
                            "evidence", file=sitting.file, message=question.message, quote=question.quote
                        ),
                    ]
                    title = f"[{self.say(f'kind_{question.kind}')}] {question.question}"
                    found.append(Miss(printable(title), list(map(printable, lines))))
        return found

    def draw(self) -> None:
        """The misses come first, so that the answer is what stays on the screen."""
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        if misses := self.misses():
            console.print(self.say("misses", count=len(misses)), style="bold")
        for miss in misses:
            console.print("", miss.question, *(f"  {line}" for line in miss.lines), sep="\n")
        headings, *rows = self.table()
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for at, heading in enumerate(headings):
            table.add_column(heading, justify="right" if at else "left")
        for row in rows:
            table.add_row(*row)
        console.print("", *self.verdicts(), sep="\n", style="bold")
        console.print(table, soft_wrap=False)
        console.print(*self.notes(), sep="\n")

    def as_html(self) -> bytes:
        return Templates().render("exam.html", lang=self.lang, report=self)

    def as_json(self, problems: Sequence[str]) -> Json:
        def mean(found: Mean | None) -> Json | None:
            return found._asdict() if found else None

        systems = {}
        for name in self.systems:
            systems[name] = {
                "score": mean(scores.score(self.sittings, name)),
                "by_kind": {kind: mean(scores.score(self.sittings, name, kind)) for kind in KINDS},
                "wrong": self.wrong(name),
                "view_tokens": self.view_tokens(name),
                "memory_tokens": self.memory_tokens(name),
            }
            if name != OURS and (lead := scores.lead(self.sittings, name)):
                systems[name]["backfold_lead"] = lead._asdict() | {"verdict": lead.verdict}
        return {
            "model": self.model,
            "settings": self.settings,
            "calls": self.calls,
            "dollars": self.dollars,
            "questions": self.counts(),
            "systems": systems,
            "files": list(map(_sitting_json, self.sittings)),
            "errors": list(problems),
        }


def _sitting_json(sitting: Sitting) -> Json:
    questions = [
        to_builtins(one.question) | {"counts": one.counts, "answers": to_builtins(one.answers)}
        for one in sitting.graded
    ]
    facts = {"file": sitting.file, "messages": sitting.messages, "view_tokens": dict(sitting.view_tokens)}
    return facts | {"questions": questions}


def _shown(mean: Mean) -> str:
    return f"{mean.value:.0%} ±{100 * mean.margin:.0f}"
