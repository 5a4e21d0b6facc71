"""Fuzzes one parser with atheris, and prints the smallest case of each kind of fault.

pip install atheris && python tests/fuzz/run.py TARGET [SECONDS]

The targets are the functions of support/parsers.py.

The fuzzer's bytes choose a valid sample and changes to it, since random bytes are hardly ever JSON.
Once a fault is fixed, add its line to cases.jsonl, which the tests replay.
"""

import ast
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

import samples

import backfold

OF_TEXT = ("text", "wire", "patch", "markdown", "client")  # whose strings are edited, and not replaced
# Where a target's words come from, if not from the providers and the clients.
ROOMS = {"wire": ("relay",), "patch": (), "markdown": (), "client": ("clients", "plugins", "exam")}
MARKS = (
    *"\n\r\t\0\x1b\x85\u2028\\\"'`*_#>|&;$<[]()",
    "\n\n",
    "```",
    "- ",
    "1. ",
    "nan",
    "inf",
    "-1",
    "9" * 30,
)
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


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def changed(data, sample, pieces, words, is_text):
    value = copy.deepcopy(sample)
    for _ in range(data.ConsumeIntInRange(1, 6)):
        if not (found := list(places(value))):
            break
        holder, key = data.PickValueInList(found)
        old, choice = holder[key], data.ConsumeIntInRange(0, 5)
        if isinstance(old, str) and is_text and choice:
            choice = 1
        if choice == 0:
            del holder[key]
        elif choice == 1 and isinstance(old, str):
            at, cut = data.ConsumeIntInRange(0, len(old)), data.ConsumeIntInRange(0, 8)
            new = data.PickValueInList(words) if data.ConsumeBool() else data.ConsumeUnicode(cut * 3)
            holder[key] = old[:at] + new + old[at + cut * data.ConsumeBool() :]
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


def literals(target):
    """The field names, values and markers that our parsers know."""
    folders = [Path(backfold.__file__).parent / name for name in ROOMS.get(target, ("providers", "clients"))]
    assert all(map(Path.is_dir, folders)), folders
    files = (file for folder in folders for file in folder.rglob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    strings = {node.value for node in nodes if isinstance(getattr(node, "value", None), str)}
    return sorted(word for word in strings if len(word) <= 60) + list(MARKS) * (
        20 if target in OF_TEXT else 1
    )


def main():
    target, seconds = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 300
    logging.disable()
    valid, words, seen = getattr(samples, target)(), literals(target), set()
    pieces = [holder[key] for sample in valid for holder, key in places(sample)]

    def one(data):
        data = atheris.FuzzedDataProvider(data)
        value = changed(data, data.PickValueInList(valid), pieces, words, target in OF_TEXT)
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
