"""Time spent waiting for summaries, by default and with `never_wait`, against folding only when blocked.

    python benchmarks/waiting.py TRANSCRIPT... [--window 32000 64000] [--summary-seconds 40]

It is `backfold replay --summarizer blank`, with both policies in one table.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from common import SETUP, print_table, simulate

from backfold import Policy
from backfold.replay.files import read
from backfold.replay.recording import Recording
from backfold.replay.score import total

RUNS = (
    ("blocking-only", "blocking-only", Policy()),
    ("default", "backfold", Policy()),
    ("`never_wait`", "backfold", Policy(never_wait=True)),
)


def rows(requests, window, seconds):
    recordings, blocking = [Recording(request, window) for request in requests], None
    for label, strategy, policy in RUNS:
        setup = replace(SETUP, summary_seconds=seconds, policy=policy)
        score = total(simulate(recording, strategy, setup).score for recording in recordings)
        blocking = blocking or score
        names, in_view = score.older_names, score.older_names_in_view
        yield (
            f"{window // 1000}k, {label}",
            f"{score.waiting_seconds:,.0f} s",
            f"{score.waiting_seconds / blocking.waiting_seconds:.0%}" if blocking.waiting_seconds else "-",
            f"${score.cost:,.2f}",
            f"{in_view * 1000 // names / 10:.1f}%" if names else "-",
            f"{score.older_names_recalled} of {names - in_view}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="TRANSCRIPT")
    parser.add_argument("--window", type=int, nargs="+", default=(32_000, 64_000), metavar="N")
    parser.add_argument("--summary-seconds", type=float, default=SETUP.summary_seconds, metavar="S")
    given = parser.parse_args()
    requests = [read(Path(file).read_bytes(), print).request for file in given.files]
    print_table(
        ["", "waiting", "of blocking-only's", "cost", "older names in view", "the rest, by recall"],
        (row for window in given.window for row in rows(requests, window, given.summary_seconds)),
    )
