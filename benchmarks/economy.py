"""The bill with `economy`, as a share of the bill for the whole history, for the sessions that grow large.

python benchmarks/economy.py TRANSCRIPT... [--window 1000000] [--least 68000] [--keep-recent 6000 12000]
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import mean

from common import SETUP, print_table, simulate

from backfold import Policy
from backfold.replay.files import read
from backfold.replay.recording import Recording
from backfold.replay.report import share
from backfold.replay.score import total


def rows(recordings, least, floors):
    whole = ((recording, simulate(recording, "no compression", SETUP)) for recording in recordings)
    large = sorted(
        ((recording, run) for recording, run in whole if run.turns[-1].tokens >= least),
        key=lambda pair: pair[1].turns[-1].tokens,
    )
    print(f"{len(large)} sessions of up to {large[-1][1].turns[-1].tokens:,} tokens\n")
    for floor in floors:
        setup = replace(SETUP, policy=Policy(keep_recent=floor))
        scores = [simulate(recording, "economy", setup).score for recording, _ in large]
        bills = [score.cost / run.score.cost for score, (_, run) in zip(scores, large, strict=True)]
        score = total(scores)
        yield (
            f"{floor:,}",
            *(f"{bill:.2f}" for bill in (mean(bills), bills[-1], max(bills))),
            f"{score.folds}",
            share(score.summary_tokens_cached, score.summary_tokens),
            share(score.older_names_in_view, score.older_names),
            f"{score.rereads} of {score.edits}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="TRANSCRIPT")
    parser.add_argument("--window", type=int, default=1_000_000, metavar="N")
    parser.add_argument("--least", type=int, default=68_000, metavar="N")
    parser.add_argument("--keep-recent", type=int, nargs="+", default=(6_000, 12_000, 20_000), metavar="N")
    given = parser.parse_args()
    recordings = (
        Recording(read(Path(file).read_bytes(), print).request, given.window) for file in given.files
    )
    print_table(
        [
            "`keep_recent`",
            "mean",
            "longest",
            "worst",
            "folds",
            "summary input cached",
            "older names",
            "re-reads",
        ],
        rows(recordings, given.least, given.keep_recent),
    )
