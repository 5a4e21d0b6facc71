"""Fits the token estimate's weights to o200k_base, and prints them as `transcript/weights.py` has them.

    pip install . -r benchmarks/requirements.txt
    python benchmarks/fit_weights.py FOLDER...

Each folder holds UTF-8 files of one kind of text. Every fifth file is held out, to measure the error.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import tiktoken
from common import print_table
from counting import COLUMNS, PIECE, pieces, spread
from scipy.optimize import lsq_linear

from backfold.transcript import weights
from backfold.transcript.counting import estimate, pairs_in

MOST_PIECES = 600  # from one folder, so that a large folder does not outweigh the others
PULL = 0.002  # Moving a weight 100 from its start costs as much as an error of 20% in one piece.
SET_BY_HAND = (0x00, 0xE2, 0xE4, 0xEE, 0xF0)  # the ranges of ASCII, symbols, Han, private use and emoji
RUNS = ("DIGIT_RUN_COST", "CAPITAL_RUN_COST", "PADDING_COST")

# A vector of weights has the 256 pairs, then the runs, then the scripts that are fitted.
FIRST_BYTES = [first for first, _ in weights.SCRIPT_RANGES]
SCRIPTS = [first for first in FIRST_BYTES if first not in SET_BY_HAND]
SHIPPED = np.array(
    [*weights.PAIRS, *(getattr(weights, run) for run in RUNS), *(weights.SCRIPTS[first] for first in SCRIPTS)]
)


def read_folder(folder):
    """Returns pieces of text to fit on, and pieces of other files to hold out."""
    fitted, held_out = [], []
    for number, path in enumerate(sorted(path for path in Path(folder).rglob("*") if path.is_file())):
        into = held_out if number % 5 == 0 else fitted
        into += pieces(path.read_text(encoding="utf-8"), PIECE)
    return [random.Random(0).sample(texts, min(len(texts), MOST_PIECES)) for texts in (fitted, held_out)]


def histogram(data):
    return np.bincount(np.frombuffer(data, np.uint8), minlength=256)


def features(text):
    """Returns how often the estimate adds each weight for this text."""
    data = text.encode()
    pairs = pairs_in(data)
    padding = data.translate(weights.SPACING).count(weights.PADDING)
    runs = [pairs.count(weights.DIGIT_RUN), pairs.count(weights.CAPITAL_RUN), padding]
    by_range = dict(zip(FIRST_BYTES, np.add.reduceat(histogram(data), FIRST_BYTES), strict=True))
    return [*histogram(pairs), *runs, *(by_range[first] for first in SCRIPTS)]


def measure(texts, encoding):
    """Returns each text's features, the cost of its terms that are not fitted, and its true cost."""
    counts = np.array([features(text) for text in texts])
    not_fitted = 100 * np.array([estimate(text) for text in texts]) - counts @ SHIPPED
    return counts, not_fitted, 100 * np.array([len(encoding.encode_ordinary(text)) for text in texts])


def starting_weights(texts, encoding):
    """A pair starts from how often a token begins at it. Runs and scripts start from the shipped weights."""
    seen, began = np.ones(256), np.ones(256)  # A pair that never occurs costs a whole token.
    for text in texts:
        pairs = np.frombuffer(pairs_in(text.encode()), np.uint8)
        tokens = encoding.decode_tokens_bytes(encoding.encode_ordinary(text))
        starts = np.cumsum([0, *map(len, tokens[:-1])])
        seen += histogram(pairs)
        began += histogram(pairs[starts])
    began[15::16] = 0  # A byte beyond ASCII is paid for by its script.
    return np.concatenate([100 * began / seen, SHIPPED[256:]])


def fit(texts, encoding):
    """Minimizes the squares of the relative errors, with a weak pull towards the starting weights."""
    counts, not_fitted, true = measure(texts, encoding)
    rows = np.vstack([counts / true[:, None], PULL * np.eye(len(SHIPPED))])
    wanted = np.concatenate([1 - not_fitted / true, PULL * starting_weights(texts, encoding)])
    highest = np.full(len(SHIPPED), 255.0)  # Pairs and scripts are kept in tables of bytes.
    highest[256 : 256 + len(RUNS)] = np.inf
    return lsq_linear(rows, wanted, bounds=(0, highest), method="bvls").x.round().astype(int)


def print_weights(fitted):
    print("PAIRS = bytes((")
    for row in fitted[:256].reshape(16, 16):
        print("   " + "".join(f"{cost:4}," for cost in row))
    print("))")
    for run, cost in zip(RUNS, fitted[256:], strict=False):
        print(f"{run} = {cost}")
    scripts = dict(zip(SCRIPTS, fitted[256 + len(RUNS) :], strict=True))
    print("SCRIPT_RANGES = (")
    for first, cost in weights.SCRIPT_RANGES:
        print(f"    (0x{first:02X}, {scripts.get(first, cost)}),")
    print(")\n")


def main(folders):
    encoding = tiktoken.get_encoding("o200k_base")
    texts = {Path(folder).name: read_folder(folder) for folder in folders}
    fitted = fit([text for to_fit, _ in texts.values() for text in to_fit], encoding)
    print_weights(fitted)
    rows = []
    for name, (_, held_out) in texts.items():
        counts, not_fitted, true = measure(held_out, encoding)
        for label, vector in (("shipped", SHIPPED), ("new", fitted)):
            rows.append([f"{name}, {label}", *spread((counts @ vector + not_fitted) / true - 1)])
    print_table(["held-out pieces", *COLUMNS], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", metavar="FOLDER")
    main(parser.parse_args().folders)
