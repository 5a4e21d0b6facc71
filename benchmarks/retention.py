"""What backfold and its peers keep in view, on the same transcripts, summarizer, clock and scorer.

    pip install . -r benchmarks/requirements.txt
    python benchmarks/retention.py TRANSCRIPT... [--window 32000 64000]

No model is called: the summaries name nothing, so the table shows what survives by code alone.
"""

import argparse
from dataclasses import replace
from functools import partial

import peer_langchain
import peer_pydantic
from common import SETUP, as_chat, print_table, simulate

from backfold import Policy
from backfold.providers import OPENAI
from backfold.replay.recording import Recording
from backfold.replay.report import share
from backfold.replay.score import total


def backfold(strategy, recording, **policy):
    return simulate(recording, strategy, replace(SETUP, policy=Policy(**policy))).score


OURS = {
    "backfold": partial(backfold, "backfold"),
    "backfold, never_wait": partial(backfold, "backfold", never_wait=True),
    "backfold, blocking-only": partial(backfold, "blocking-only"),
}
PEERS = {
    "LangChain, default": partial(peer_langchain.replay, peer_langchain.default),
    "LangChain, tuned": partial(peer_langchain.replay, peer_langchain.tuned),
    "pydantic-ai-harness, background": partial(peer_pydantic.replay, peer_pydantic.background),
    "pydantic-ai-harness, tiered": partial(peer_pydantic.replay, peer_pydantic.tiered),
}
COLUMNS = ["invalid", "oversized", "waiting", "summary calls", "cost", "user messages kept"]
IN_VIEW = ["open tasks in view", "answers in view", "edited text in view", "re-reads", "older names in view"]


def row(system, replay, recordings):
    score = total(map(replay, recordings))
    names, in_view = score.older_names, score.older_names_in_view
    return [
        system,
        score.invalid,
        score.oversized,
        f"{score.waiting_seconds:,.0f} s",
        score.summary_calls,
        f"${score.cost:,.2f}",
        f"{score.user_messages_kept} of {score.user_messages}",
        share(score.open_tasks_in_view, score.open_tasks),
        share(score.answers_in_view, score.answers),
        share(score.edits_in_view, score.edits),
        f"{score.rereads} of {score.edits}",
        share(in_view, names),
        # A peer can be given a search tool apart from its compaction, so a zero would be unfair.
        f"{score.older_names_recalled} of {names - in_view}" if system in OURS else "not measured",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="TRANSCRIPT")
    parser.add_argument("--window", type=int, nargs="+", action="extend", metavar="N")
    arguments = parser.parse_args()
    requests = list(map(as_chat, arguments.files))
    for window in arguments.window or (32_000, 64_000):
        recordings = [Recording(request, window, OPENAI) for request in requests]
        recordings = [recording for recording in recordings if recording.moments]
        moments = [moment for recording in recordings for moment in recording.moments]
        names = sum(len(moment.older_names) for moment in moments)
        print(f"Window {window:,}: {len(moments):,} requests, whose calls use {names:,} older names.\n")
        rows = [row(system, replay, recordings) for system, replay in (OURS | PEERS).items()]
        print_table(["system", *COLUMNS, *IN_VIEW, "the rest by recall"], rows)
