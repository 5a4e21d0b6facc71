"""The room that recorded conversations take in SQLite, against that of their transcripts.

    python benchmarks/store_size.py TRANSCRIPT... [--window 32000]

Each is sent turn by turn, with the digest, into a file of its own. A transcript is measured as compact JSON.
"""

import argparse
import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from common import print_table

from backfold import Session
from backfold.replay.files import read
from backfold.replay.recording import Recording


def stored_bytes(request, window):
    recording = Recording(request, window)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "store.db")
        with Session(window=window, store=f"sqlite:///{path}", id="one") as session:
            for moment in recording.moments:
                session.prepare(recording.request(moment))
                session.wait()
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return path.stat().st_size


def row(name, text, stored):
    return name, f"{text // 1000:,} KB", f"{stored // 1000:,} KB", f"{stored / text:.0%}"


def rows(files, window):
    sizes = []
    for file in map(Path, files):
        request = read(file.read_bytes(), print).request
        text = json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
        sizes.append((len(text), stored_bytes(request, window)))
        yield row(file.name, *sizes[-1])
    yield row("all", *map(sum, zip(*sizes, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="TRANSCRIPT")
    parser.add_argument("--window", type=int, default=32_000, metavar="N")
    given = parser.parse_args()
    print_table(["", "transcript", "store", "share"], rows(given.files, given.window))
