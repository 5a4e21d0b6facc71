"""All that a review learns from the repository before it calls a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from backfold.agents.review import briefing
from backfold.agents.review.changes import changed_anywhere, find_changes
from backfold.agents.review.comparison import Comparison, compare
from backfold.agents.review.git import git_line, repository_prefix
from backfold.agents.review.selection import is_never_read, marked_generated, select
from backfold.agents.review.skipping import Skipping
from backfold.agents.review.snapshot import Snapshot


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The arguments that say what to review."""

    arguments: Sequence[str]
    commit: str | None
    staged: bool
    exclude: Sequence[str]
    include: Sequence[str]
    instructions: Sequence[str]


class Plan:
    def __init__(self, scope: Scope) -> None:
        self.prefix = repository_prefix()
        self.comparison = comparison = compare(scope.arguments, scope.commit, scope.staged)
        given = list(map(briefing.instructions, scope.instructions))
        skipping = Skipping(scope.exclude, scope.include)
        self.files, old = Snapshot(comparison.head.id, skipping), _before(comparison, skipping)
        anywhere = changed_anywhere(comparison)
        if comparison.base:
            skipping.generated = marked_generated(self.files.names("."), comparison.base.id)
        found = find_changes(comparison, lambda name: is_never_read(name, skipping))
        self.changes = [select(change, skipping, old, self.files) for change in found]
        self.outside = 0 if comparison.paths else sum(not name.startswith(self.prefix) for name in anywhere)
        self.undone, self.commits = comparison.commits()
        # Rules come from before the commits under review, which so cannot change what they are judged by.
        top, plain = git_line("rev-parse", "--show-toplevel"), Skipping()
        reviewed = Snapshot(comparison.head.id, plain, top)
        trusted = _before(comparison, plain, top) if comparison.is_committed or self.commits else reviewed
        messages = comparison.messages(briefing.MOST_COMMITS)
        self.briefing = briefing.Briefing(given, self.changes, messages, self.prefix, trusted, reviewed)


def _before(comparison: Comparison, skipping: Skipping, root: str = ".") -> Snapshot | None:
    return Snapshot(comparison.base.id, skipping, root) if comparison.base else None
