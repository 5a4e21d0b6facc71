"""Requests as a web backend makes them: each takes the conversation, prepares one view and leaves."""

import sqlite3
import zlib
from contextlib import closing, suppress
from pathlib import Path

import psycopg

from backfold.store import contents, records
from backfold.store.database import database_at
from backfold.store.store import Store
from support.validator import validate

WINDOW = 8_000
TABLES = ("conversations", "marks", "turns", "items", "contents", "leases", "references")


def serve(sessions, agent, id="ticket", owner="ann"):
    with sessions.get(id, owner=owner) as session:
        view = session.prepare(agent.request())
    validate(agent.format, view.request)
    return view


def talk(sessions, agent, turns, **who):
    """Each summary is ready by the next turn. `sessions` may be a list of workers, which take turns."""
    workers, views = sessions if isinstance(sessions, list) else [sessions], []
    for turn in range(turns):
        views.append(serve(worker := workers[turn % len(workers)], agent, **who))
        agent.step(sent=views[-1].request)
        assert worker.drain(20)
    return views


def rows(url):
    """All that a store holds about conversations, by table."""
    opened = sqlite3.connect(url.removeprefix("sqlite:///")) if "sqlite" in url else psycopg.connect(url)
    with closing(opened):
        return {table: opened.execute(f"SELECT * FROM backfold_{table}").fetchall() for table in TABLES}


def stored_text(url):
    """Every value in a store, unpacked, and for SQLite the bytes of its files too."""
    tables = rows(url)
    values = [value for table in tables.values() for row in table for value in row]
    with Store(database_at(url)) as store:
        values += store.contents([hash for hash, _ in tables["contents"]])
    for value in [value for value in values if isinstance(value, bytes)]:
        for unpacker in (contents.unpacker(), zlib.decompressobj(zdict=records._USUAL_TURN)):  # noqa: SLF001
            with suppress(zlib.error):
                values.append(unpacker.decompress(value))
    if "sqlite" in url:
        file = Path(url.removeprefix("sqlite:///"))
        values += [
            found.read_bytes() for found in file.parent.glob(f"{file.name}*") if "shm" not in found.name
        ]
    return "\n".join(
        value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values
    )
