"""What keeps a request from waiting longer than one summary takes."""

import threading

from support.conversations import Agent
from support.summarizers import PATIENCE
from support.views import kinds, play

from backfold import Policy, Session
from backfold.core.learned import Calibration, Scale
from backfold.core.zones import limits
from backfold.replay.simulation import blank


def is_merge(request):
    return request.instructions.startswith("Merge")


def test_a_merge_runs_beside_the_summary():
    summarized, merges = threading.Event(), []

    def summarizer(request):
        if is_merge(request):
            merges.append(summarized.wait(PATIENCE))
        else:
            summarized.set()
        return blank(request)

    agent, session = Agent("openai", plain=True), Session(window=8_000, summarizer=summarizer)
    while not merges:
        summarized.clear()
        play(session, agent, 1)
    assert merges == [True]
    assert kinds(session.prepare(agent.request())) == ["compressed"]


def test_a_fold_that_is_waited_for_puts_a_merge_off():
    def folds_until_a_merge(policy):
        asked = []
        session = Session(window=8_000, summarizer=lambda r: asked.append(r) or blank(r), policy=policy)
        agent = Agent("openai", plain=True)
        while not any(map(is_merge, asked)):
            play(session, agent, 1)
        return len(asked) - 1

    assert folds_until_a_merge(Policy(soft=0.8)) == folds_until_a_merge(Policy(soft=0.7)) + 1


def test_the_thresholds_stay_apart_beside_a_large_frozen_zone():
    def at(frozen):
        found = limits(32_000, frozen, Scale(Calibration(), 1.0), Policy(), estimated=True)
        return found.soft, found.hard

    assert at(2_000) == (19_200, 25_600)
    assert at(12_000) == (21_000, 27_400)
    assert at(18_000) == (24_300, 30_250)
