"""What a store adds to the proxy, when empty and with 10,000 conversations; and a replica's death.

python benchmarks/stores.py [--postgres URL]

The URL is of an empty database. Memory and CPU time are read from /proc, so it needs Linux.
"""

import argparse
import http.client
import os
import statistics
import sys
import tempfile
from pathlib import Path

from proxy import add_round, added, megabytes, opening, proxy, request_of, start_stub, timed

from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.watch import reading

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.replicas import kill_one

WINDOW = 120_000
STORED = 10_000


def cpu_ms(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


def distinct(request, name):
    return request | {"messages": [{"role": "user", "content": f"Task {name}."}, *request["messages"][1:]]}


def turns(upstream, store, name):
    """A warm turn, its CPU time, and a turn in a process that has never seen the conversation."""
    requests = [distinct(request_of(100_000), f"{name} {number}") for number in range(10)]
    with proxy(upstream, WINDOW, store) as (port, process, _):
        for request in requests:
            timed(http.client.HTTPConnection("127.0.0.1", port), request)
        before = cpu_ms(process)
        warm = added(upstream, port, requests[0])
        cpu = (cpu_ms(process) - before) / len(warm)
    with proxy(upstream, WINDOW, store) as (port, process, _):
        idle = megabytes(process)
        direct, relayed = (http.client.HTTPConnection("127.0.0.1", p) for p in (upstream, port))
        cold = [timed(relayed, request) - timed(direct, request) for request in requests[1:]]
    cold_ms = f"{statistics.median(cold):.0f} ms" if store != "memory" else "a new summary"
    return f"{statistics.median(warm):.1f} ms | {cpu:.1f} ms | {cold_ms} | {idle:.0f} MB"


def fill(upstream, store):
    """Conversations of two requests and one fold each, through one process. Its memory on the way."""
    request, memory = opening(), []
    for _ in range(6):
        add_round(request, lines=12)
    with proxy(upstream, 1_500, store, "--summarizer", "digest") as (port, process, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for number in range(1, STORED + 1):
            timed(connection, each := distinct(request, number))
            add_round(each, lines=2)
            timed(connection, each)
            if number in (STORED // 5, STORED // 2, STORED):
                memory.append(f"{megabytes(process):.0f} MB after {number:,}")
    return ", ".join(memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--postgres", metavar="URL")
    postgres, upstream, notes = parser.parse_args().postgres, start_stub(), []
    print("| store | warm turn | its CPU time | cold turn | idle memory |\n| --- | --- | --- | --- | --- |")
    print(f"| memory | {turns(upstream, 'memory', 'a')} |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, store in (("SQLite", f"sqlite:///{folder}/store.db"), ("PostgreSQL", postgres)):
            if store:
                print(f"| {name} | {turns(upstream, store, 'a')} |", flush=True)
                with Store(database_at(store)) as opened:
                    folded = [found for found in reading.conversations(opened, 20) if found.latest.fold]
                once, *_, often = sorted(folded, key=lambda found: found.totals.requests)
                each = (often.size - once.size) / (often.totals.requests - once.totals.requests)
                notes.append(f"{name}: {once.size / 1024:.0f} KB a conversation, {each:.0f} bytes a turn")
                notes.append(f"{name}, filling: {fill(upstream, store)}")
                print(f"| {name}, {STORED:,} stored | {turns(upstream, store, 'b')} |", flush=True)
    if postgres:
        notes.append(f"Three replicas: {dict(kill_one(postgres, conversations=40, rounds=50))}")
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
