"""Fuzzes one parser with atheris, and prints the smallest case of each kind of fault.

pip install atheris && python tests/fuzz/run.py request|log|stream|error [SECONDS]

The fuzzer's bytes choose a valid sample and changes to it, since random bytes are hardly ever JSON.
Once a fault is fixed, add its line to cases.jsonl, which the tests replay.
"""

import copy
import json
import logging
import sys
import traceback
from pathlib import Path

import atheris

sys.path.insert(1, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["backfold"]):
    from support.parsers import TARGETS

from support.conversations import Agent
from support.logs import CLAUDE, CODEX, GEMINI
from support.provider import Provider, path_for
from support.validator import FORMATS

import backfold

ODD = (
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    10**400,
    float("nan"),
    float("inf"),
    "",
    "\ud800",
    [],
    {},
    [None],
    [[]],
    [{}],
)


def samples(target):
    if target == "log":
        return [CLAUDE, CODEX, GEMINI]
    agents = [Agent(format, seed).run(4, output_chars=300).run(2) for format in FORMATS for seed in range(6)]
    requests = [agent.request() for agent in agents]
    if target == "request":
        return requests + [backfold.Session(window=4_000).compress(each).request for each in requests[::3]]
    import httpx2

    found = []
    with Provider(window=None if target == "stream" else 100) as provider:
        for agent in agents[::6]:
            url = provider.url + path_for(agent.format, agent.model, target == "stream")
            streamed = {"stream": True} if target == "stream" and agent.format != "gemini" else {}
            response = httpx2.post(url, json=agent.request() | streamed)
            lines = [line[5:] for line in response.text.splitlines() if line.startswith("data: {")]
            found.append(list(map(json.loads, lines)) if target == "stream" else response.json())
    return found


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def changed(data, sample, pieces, words):
    value = copy.deepcopy(sample)
    for _ in range(data.ConsumeIntInRange(1, 6)):
        if not (found := list(places(value))):
            break
        holder, key = data.PickValueInList(found)
        old, choice = holder[key], data.ConsumeIntInRange(0, 5)
        if choice == 0:
            del holder[key]
        elif choice == 1 and isinstance(old, str):
            at, cut = data.ConsumeIntInRange(0, len(old)), data.ConsumeIntInRange(0, 8)
            holder[key] = old[:at] + data.ConsumeUnicode(data.ConsumeIntInRange(0, 24)) + old[at + cut :]
        elif choice == 2:
            holder[key] = data.PickValueInList(words)
        else:
            key = data.PickValueInList(words) if choice == 3 and isinstance(holder, dict) else key
            holder[key] = copy.deepcopy(data.PickValueInList(list(ODD) if data.ConsumeBool() else pieces))
    return value


def fault(target, value):
    try:
        TARGETS[target](value)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"


def smallest(target, value, kind):
    index = 0
    while index < len(list(places(value))):
        less = copy.deepcopy(value)
        holder, key = list(places(less))[index]
        del holder[key]
        value, index = (less, index) if fault(target, less) == kind else (value, index + 1)
    return value


def literals():
    """The field names and values that our parsers know."""
    import re

    files = Path(backfold.__file__).parent.joinpath("formats").rglob("*.py")
    return sorted({word for file in files for word in re.findall(r'"([\w$./:;,-]{2,40})"', file.read_text())})


def main():
    target, seconds = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 300
    logging.disable()
    valid, words, seen = samples(target), literals(), set()
    pieces = [holder[key] for sample in valid for holder, key in places(sample)]

    def one(data):
        data = atheris.FuzzedDataProvider(data)
        value = changed(data, data.PickValueInList(valid), pieces, words)
        if (kind := fault(target, value)) and kind not in seen:
            seen.add(kind)
            print(
                json.dumps({"target": target, "was": kind, "input": smallest(target, value, kind)}),
                flush=True,
            )

    atheris.Setup([sys.argv[0], f"-max_total_time={seconds}", "-max_len=256", "-len_control=0"], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
