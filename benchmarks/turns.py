"""What a turn costs in time, as a conversation grows.

python benchmarks/turns.py
"""

import statistics
import subprocess
import sys
import time

from proxy import add_round, opening

from backfold import Session


def milliseconds(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return (time.perf_counter() - began) * 1000, result


def warm(messages):
    """The median turn of a conversation that has been folded, and the turn on which a fold lands."""
    request, session = opening(), Session(window=200_000)
    while len(request["messages"]) < messages:
        add_round(request)
    session.prepare(request)
    quiet, landing = [], []
    for _ in range(400):
        add_round(request)
        took, view = milliseconds(session.prepare, request)
        (landing if view.events and view.events[-1].kind == "compressed" else quiet).append(took)
        session.wait()
    return statistics.median(quiet), statistics.median(landing)


def first(tokens):
    request, meter = opening(), Session(window=10**9)
    while meter.prepare(request).tokens < tokens:
        add_round(request)
    return statistics.median(milliseconds(Session(window=10**9).prepare, request)[0] for _ in range(5))


def importing():
    script = "import time; t = time.perf_counter(); import backfold; print(time.perf_counter() - t)"
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", script])) * 1000 for _ in range(9)
    )


if __name__ == "__main__":
    print("| | ms |\n| --- | --: |")
    for messages in (1_000, 10_000):
        quiet, landing = warm(messages)
        print(f"| a turn, from {messages:,} messages on | {quiet:.1f} |")
    print(f"| a turn on which a fold lands, 200k window | {landing:.0f} |")
    print(f"| the first turn of a 1M-token history | {first(1_000_000):.0f} |")
    print(f"| `import backfold` | {importing():.0f} |")
