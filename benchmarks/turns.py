"""What a turn costs in time, beside LangChain's SummarizationMiddleware where that is installed.

python benchmarks/turns.py
"""

import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from statistics import median

from common import NO_LIMIT, print_table
from synthetic import Talk

from backfold import Policy, Session

TURNS = 100


def milliseconds(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return (time.perf_counter() - began) * 1000, result


def langchain():
    """Its check before a model call, with nothing to summarize. Converting messages is not timed."""
    from langchain.agents.middleware import SummarizationMiddleware
    from langchain_core.messages import convert_to_messages
    from peer_langchain import Summarizer

    model = Summarizer(write=str, profile={"max_input_tokens": NO_LIMIT})
    middleware, state = SummarizationMiddleware(model, trigger=("fraction", 0.8)), []

    def turn(messages):
        state.extend(convert_to_messages(messages[len(state) :]))
        return milliseconds(middleware.before_model, {"messages": state}, None)[0]

    return turn


def backfold(window):
    session = Session(window=window)

    def turn(messages):
        took = milliseconds(session.prepare, {"model": "m", "messages": messages})[0]
        session.wait()
        return took

    return turn


def warm(length):
    """Each system sees the same conversation grow by a round a turn."""
    messages = Talk().grow(messages=length + 4 * TURNS, lines=20).messages
    systems = [backfold(NO_LIMIT), backfold(64_000), *([langchain()] if find_spec("langchain") else [])]
    # In long runs each has the processor's caches to itself; turn about, each finds them cold.
    for label, start, run in (("", length, TURNS // 5), (", turn about", length + 2 * TURNS, 1)):
        times = [[] for _ in systems]
        for at in range(start, start + 2 * TURNS, 2 * run):
            for turn, taken in zip(systems, times, strict=True):
                taken += [turn(messages[:end]) for end in range(at, at + 2 * run, 2)]
        whole, folded, *peer = map(median, times)
        for what, took in ((label, whole), (", with a fold", folded))[: 1 if label else 2]:
            beside = f"{peer[0]:.1f} ms: {peer[0] / took:.1f} times as long" if peer else "not installed"
            yield f"a turn at {length:,} messages{what}", f"{took:.2f} ms", beside


def first():
    request = Talk().grow(tokens=1_000_000).request
    return median(milliseconds(Session(window=NO_LIMIT).prepare, request)[0] for _ in range(7))


def restarted():
    """A new session's first turn, from opening the store on."""
    messages = Talk().grow(messages=2_000).messages

    def turns(ends):
        with Session(window=64_000, store=f"sqlite:///{folder}/store.db", id="one") as session:
            for end in ends:
                session.prepare({"model": "m", "messages": messages[:end]})
                session.wait()

    with tempfile.TemporaryDirectory() as folder:
        turns([*range(100, 2_001, 100), 2_000])
        return median(milliseconds(turns, [2_000])[0] for _ in range(9))


def clearing():
    """The turn after an idle pause, which here is any pause."""
    request, session = Talk().grow(tokens=1_000_000).request, Session(window=NO_LIMIT, policy=Policy(idle=0))
    session.prepare(request)
    took, view = milliseconds(session.prepare, request)
    assert view.events[-1].kind == "cleared"
    return took


def importing(statement):
    script = f"import time; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return median(float(subprocess.check_output([sys.executable, "-c", script])) * 1000 for _ in range(9))


def helping():
    command = [sys.executable, "-m", "backfold", "--help"]
    return median(milliseconds(subprocess.check_output, command)[0] for _ in range(9))


if __name__ == "__main__":
    # Imports are timed from bytecode, as they run once installed.
    bytecode = tempfile.TemporaryDirectory()
    os.environ.update(PYTHONPYCACHEPREFIX=bytecode.name, PYTHONDONTWRITEBYTECODE="")
    alone = {
        "the first turn of a 1M-token history": first(),
        "a new session's first turn on 2,000 stored messages": restarted(),
        "clearing a 1M-token history": median(clearing() for _ in range(5)),
        "`import backfold`": importing("import backfold"),
        "`backfold --help`, with Python's start": helping(),
    }
    rows = [*warm(1_000), *warm(10_000), *((label, f"{took:.0f} ms", "") for label, took in alone.items())]
    print_table(["", "backfold", "LangChain"], rows)
