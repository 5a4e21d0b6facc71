"""Whether time and memory grow faster than the input: each case at a tenth of its size, and then whole.

    python benchmarks/growth.py [WORD]

Each run is a process of its own, with the digest as summarizer. Time is CPU time, the summary's included.
Memory is what the peak grows by once the input is built. It needs a Unix.
"""

import resource
import subprocess
import sys
import time

from common import print_table
from synthetic import Talk

from backfold import Session

WINDOW = 32_000


def folded(talk):
    """A first turn, which has to fold, and one more."""
    talk.add().add()

    def run(session):
        session.compress(talk.request)
        session.prepare(talk.add().request)
        session.recall("order_cart")

    return run


def newest(output):
    """The output is shortened while it is the newest, and then folded."""
    talk = Talk().add().add(output)

    def run(session):
        session.prepare(talk.request)
        session.compress(talk.add().request)
        session.recall("order_cart")

    return run


def rounds(count):
    talk = Talk().grow(messages=2 * count, lines=10)

    def run(session):
        for length in range(2, len(talk.messages), 2):
            session.prepare(talk.messages[:length])
            session.wait()

    return run


def filled(piece, size):
    return piece * (size // len(piece.encode()))


def paths(size):
    return Talk().add(arguments={"paths": [filled("~" * 40 + "文件/目录", 10_000)] * (size // 10_000)})


CASES = (
    ("{:,} messages", 100_000, lambda n: folded(Talk().grow(messages=n, lines=1))),
    ("a transcript of {:,} tokens", 10_000_000, lambda n: folded(Talk().grow(tokens=n))),
    ("one tool output of {:,} bytes", 50_000_000, lambda n: newest(filled(Talk().code(1000), n))),
    ("one character, {:,} times", 1_000_000, lambda n: newest("a" * n)),
    ("{:,} bytes of Chinese paths in a call", 1_000_000, lambda n: folded(paths(n))),
    ("{:,} rounds, a turn for each", 5_000, rounds),
)


def measure(case, size):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)

    run, session = CASES[case][2](size), Session(window=WINDOW)
    memory, began = peak(), time.process_time()
    run(session)
    print(time.process_time() - began, peak() - memory)


def row(case):
    label, size, _ = CASES[case]
    command = [sys.executable, __file__, "--measure", str(case)]
    (few_s, few_mb), (s, mb) = (
        map(float, subprocess.check_output([*command, str(n)]).split()) for n in (size // 10, size)
    )
    return label.format(size), f"{few_s:.2f} s", f"{s:.2f} s", f"{few_mb:.0f} MB", f"{mb:.0f} MB"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*map(int, sys.argv[2:]))
    else:
        chosen = [case for case, (label, *_) in enumerate(CASES) if "".join(sys.argv[1:]) in label]
        print_table(["", "time for a tenth", "for all", "memory for a tenth", "for all"], map(row, chosen))
