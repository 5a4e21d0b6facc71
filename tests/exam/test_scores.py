import random

from backfold.exam import scores
from backfold.exam.questions import Marked, Question
from backfold.exam.sitting import CONTROL, OURS, PLAIN, Graded, Sitting


def sitting(ours, theirs):
    """From two lists, which say for each question whether a system got it right."""

    def graded(*right):
        marks = (Marked("", "right" if one else "none") for one in (*right, True))
        return Graded(
            Question("user", "", "", 1, ""), dict(zip((OURS, PLAIN, CONTROL), marks, strict=True)), True
        )

    return Sitting("", 1, dict.fromkeys((OURS, PLAIN), 1), {}, list(map(graded, ours, theirs)))


def drawn(chance, conversations, ours, theirs, spread):
    """Each system does better or worse in each conversation, by up to `spread`."""

    def answers(mean):
        here = mean + chance.uniform(-spread, spread)
        return [chance.random() < here for _ in range(12)]

    return [sitting(answers(ours), answers(theirs)) for _ in range(conversations)]


def test_equal_systems_seldom_get_a_verdict_and_intervals_hold_the_truth():
    chance = random.Random(1)
    for conversations, spread in ((1, 0), (3, 0.3), (8, 0.3)):
        exams = [drawn(chance, conversations, 0.7, 0.7, spread) for _ in range(500)]
        assert sum(scores.lead(one, PLAIN).verdict != "unclear" for one in exams) <= 40
        means = [scores.score(one, OURS) for one in exams]
        assert sum(abs(mean.value - 0.7) > mean.margin for mean in means) <= 40


def test_a_large_difference_is_told_either_way():
    chance = random.Random(2)
    assert scores.lead(drawn(chance, 8, 0.9, 0.5, 0.1), PLAIN).verdict == "ahead"
    assert scores.lead(drawn(chance, 8, 0.5, 0.9, 0.1), PLAIN).verdict == "behind"


def test_a_few_questions_that_all_agree_prove_nothing():
    few = [sitting([True] * 3, [False] * 3)]
    assert scores.lead(few, PLAIN).verdict == "unclear" and scores.score(few, OURS).margin > 0.5
