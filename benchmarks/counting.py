"""How far backfold's token estimates are from a real tokenizer, and from what providers reported.

    python benchmarks/counting.py TRANSCRIPT... [--usage FILE]

Each line of the usage file is a JSON object with `format`, `model`, `request` and `usage`.
"""

import argparse
import json
import math
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import tiktoken
from common import NO_LIMIT, print_table, read, read_file

from backfold import Session, providers
from backfold.transcript.counting import estimate

PIECE = 8000  # bytes
KINDS = ("text only", "with tools", "with media")
COLUMNS = ["samples", "median error", "median size of error", "95th percentile"]


def against_tokenizer(paths):
    encoding = tiktoken.get_encoding("o200k_base")

    def error(texts):
        # In pieces, since tiktoken fails on a very long run of spaces.
        true = sum(len(encoding.encode_ordinary(piece)) for text in texts for piece in pieces(text, 100_000))
        return sum(map(estimate, texts)) / true - 1

    transcripts = [texts for path in paths if (texts := texts_in(path))]
    cut = [piece for texts in transcripts for piece in pieces("\n".join(texts), PIECE)]
    rows = [
        ["whole transcript", *spread([error(texts) for texts in transcripts])],
        ["8 kB piece", *spread([error([piece]) for piece in cut])],
    ]
    print_table(["against o200k_base", *COLUMNS], rows)
    parts = [text for texts in transcripts for text in texts]
    print(f"Speed: {speed(parts):.0f} MB/s part by part, {speed(cut):.0f} MB/s on 8 kB pieces.\n")


def texts_in(path):
    envelope, transcript, _ = read_file(path)
    parts = [part.text for entry in transcript.entries for part in entry.message.parts if part.text]
    return transcript.form.system_texts(envelope.system) + parts


def pieces(text, size):
    data = text.encode(errors="replace")
    return [data[at : at + size].decode(errors="ignore") for at in range(0, len(data), size)]


def speed(texts):
    def seconds():
        start = time.perf_counter()
        sum(map(estimate, texts))
        return time.perf_counter() - start

    return sum(len(text.encode(errors="replace")) for text in texts) / 1e6 / min(seconds() for _ in range(3))


def against_usage(path):
    errors, skipped = defaultdict(list), 0
    for line in map(json.loads, Path(path).read_text(encoding="utf-8").splitlines()):
        form = providers.named(line["format"])
        request = {"model": line["model"]} | line["request"]  # Gemini names its model in the URL
        reported = providers.prompt_tokens(line["usage"])
        if form.is_held(request) or not reported:
            skipped += 1
            continue
        with Session(window=NO_LIMIT, format=form.name) as session:
            errors[form.name, kind_of(request, form)].append(session.prepare(request).tokens / reported - 1)
    groups = [(name, kind) for name in providers.PROVIDERS for kind in KINDS if (name, kind) in errors]
    print_table(["against reported usage", *COLUMNS], [[", ".join(g), *spread(errors[g])] for g in groups])
    print(f"Skipped: {skipped} with a server-held history or no usable prompt size.")


def kind_of(request, form):
    envelope, transcript, _ = read(request, form)
    parts = [part for entry in transcript.entries for part in entry.message.parts]
    if any(part.media for part in parts):
        return "with media"
    return "with tools" if envelope.tools or any(part.kind == "call" for part in parts) else "text only"


def spread(errors):
    """A positive error is an overcount."""
    sizes = sorted(map(abs, errors))
    high = sizes[math.ceil(0.95 * len(sizes)) - 1]
    return len(errors), f"{median(errors):+.1%}", f"{median(sizes):.1%}", f"{high:.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="TRANSCRIPT")
    parser.add_argument("--usage", metavar="FILE")
    arguments = parser.parse_args()
    against_tokenizer(arguments.files)
    if arguments.usage:
        against_usage(arguments.usage)
