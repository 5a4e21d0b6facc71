"""The model test, for as many steps as you have time for. Every twentieth run has a crowd of users.

python benchmarks/machine.py [--steps 1000000] [--first-seed 0] [--processes 2]
"""

import argparse
import logging
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import crowd
from support import machine as alone

STEPS = 200  # for each seed


def run(seed):
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        machine = (crowd.Crowd if seed % 20 == 19 else alone.Machine)(seed, f"sqlite:///{folder}/store.db")
        try:
            machine.run(STEPS)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            kind, where = getattr(machine, "format", "a crowd"), f"{Path(place.filename).name}:{place.lineno}"
            print(f"seed {seed}, {kind}: {error!r:.200} at {where}", flush=True)
            machine.seen["broken runs"] += 1
        return machine.seen


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    began, seen = time.monotonic(), Counter()
    with Pool(options.processes) as pool:
        seeds = range(options.first_seed, options.first_seed + options.steps // STEPS)
        with suppress(KeyboardInterrupt):  # what was done until then is still reported
            for counts in pool.imap_unordered(run, seeds):
                seen.update(counts)
    steps = sum(seen[name] for name in {*alone.WEIGHTS, *crowd.WEIGHTS})
    print(f"{steps:,} steps in {time.monotonic() - began:.0f} s; broken runs: {seen['broken runs']}")
    print(", ".join(f"{name} {count:,}" for name, count in seen.most_common()))
    return bool(seen["broken runs"])


if __name__ == "__main__":
    sys.exit(main())
