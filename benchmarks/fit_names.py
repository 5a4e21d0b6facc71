"""Fits the odds that an agent uses a name again, and prints them as `memory/index.py` has them.

    pip install . -r benchmarks/requirements.txt
    python benchmarks/fit_names.py FOLDER

The folder holds transcripts. Each is cut at many points, as a fold would cut it. The fit then asks which of
the folded names, that are no longer in view, the next calls use. Every third transcript is held out.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import print_table, read_file
from scipy.optimize import minimize
from scipy.special import log_softmax

from backfold.memory.index import WEIGHTS, features_of
from backfold.memory.names import Finder, Use, with_pieces

IN_VIEW = 10  # messages after a cut that the view still shows
AHEAD = 30  # messages after those, whose calls need names; also the distance between cuts
ROOMS = (1000, 4000)  # characters in an index


class Cut(NamedTuple):
    """Each array has a row for each name that an index could list."""

    features: np.ndarray
    lengths: np.ndarray
    needed: np.ndarray


def cuts_of(path):
    entries, finder = read_file(path)[1].entries, Finder()
    found = [[pair for part in finder.uses_in(entry) for pair in part.items()] for entry in entries]
    uses = {}
    for clock, message in enumerate(found, 1):
        for name, use in message:
            uses[name] = uses.get(name, Use()).then(use, clock)
        if clock % AHEAD:
            continue
        shown = set(with_pieces(finder.shown(entries[clock : clock + IN_VIEW])))
        names = [name for name in uses if name not in shown]
        needed = set()
        for at in range(len(entries))[clock + IN_VIEW : clock + IN_VIEW + AHEAD]:
            needed.update(name for name, use in found[at] if use.calls and name not in shown)
            # A name that an output shows again is not needed from the index.
            shown.update(with_pieces(finder.shown([entries[at]])))
        if needed.intersection(names):
            features = (features_of(name, uses[name], clock) for name in names)
            yield Cut(
                np.array([[one.get(feature, 0) for feature in WEIGHTS] for one in features]),
                np.array([len(name) + 4 for name in names]),
                np.array([name in needed for name in names]),
            )


def loss(weights, cuts):
    """Returns how unlikely the needed names are among the names of their cuts, and the gradient of that."""
    total, gradient = weights @ weights / 2, weights.copy()  # This penalty keeps a rare feature near zero.
    for cut in cuts:
        chances = log_softmax(cut.features @ weights)
        total -= chances[cut.needed].sum()
        gradient += (cut.needed.sum() * np.exp(chances) - cut.needed) @ cut.features
    return total, gradient


def share_listed(weights, cuts, room):
    """Returns the share of the needed names in an index that takes the best odds for each character."""
    listed = 0
    for cut in cuts:
        order = np.argsort(cut.lengths / np.exp(cut.features @ weights), kind="stable")
        listed += cut.needed[order][np.cumsum(cut.lengths[order]) <= room].sum()
    return listed / sum(cut.needed.sum() for cut in cuts)


def main(folder):
    to_fit, held_out = [], []
    for number, path in enumerate(sorted(Path(folder).iterdir())):
        into = held_out if number % 3 == 0 else to_fit
        into += cuts_of(path)
    fitted = minimize(loss, np.zeros(len(WEIGHTS)), args=(to_fit,), jac=True, method="L-BFGS-B").x.round(2)
    print("WEIGHTS = {")
    for feature, weight in zip(WEIGHTS, fitted, strict=True):
        print(f'    "{feature}": {weight},')
    print("}\n")
    candidates = {
        "shipped": np.array(list(WEIGHTS.values())),
        "new": fitted,
        "age alone": np.array([-1 if feature == "age" else 0 for feature in WEIGHTS]),
    }
    rows = [
        [label, *(f"{share_listed(weights, held_out, room):.1%}" for room in ROOMS)]
        for label, weights in candidates.items()
    ]
    needed = sum(cut.needed.sum() for cut in held_out)
    print_table([f"of {needed} held-out names, listed", *(f"in {room} characters" for room in ROOMS)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER")
    main(parser.parse_args().folder)
