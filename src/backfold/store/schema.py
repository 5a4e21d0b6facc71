"""The stored format's tables.

To change them, or the records in them, also add a step to `legacy.py` that upgrades the version before.
"""

from __future__ import annotations

import os

from backfold.errors import NoStoreError, SettingError
from backfold.store import legacy
from backfold.store.database import Connection, Database

# Statements are split at semicolons, so a comment must not hold one.
_TABLES = """
-- The salt, the limits of retention, and how many requests outages have kept out of the journal.
CREATE TABLE backfold_meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- The one row of a conversation that changes with every turn. `Head` in store.py explains most columns.
CREATE TABLE backfold_conversations (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, owner {binary}, name {binary},  -- the last three are salted
    created DOUBLE PRECISION NOT NULL, updated DOUBLE PRECISION NOT NULL, size BIGINT NOT NULL,
    -- What the next turn needs:
    stamp {binary}, state {binary}, mark {binary}, fold {binary},
    -- How a request with no id finds its label:
    tip {binary}, settled {binary}, round {binary},
    -- The journal's totals, its latest turn, and where it says that the conversation stands:
    requests BIGINT NOT NULL, sent BIGINT NOT NULL, baseline BIGINT NOT NULL,
    summaries BIGINT NOT NULL DEFAULT 0, unfit BIGINT NOT NULL DEFAULT 0,
    latest {binary}, about {binary}, side BIGINT NOT NULL DEFAULT 0);
CREATE INDEX backfold_conversations_by_age ON backfold_conversations (updated);
CREATE INDEX backfold_conversations_by_owner ON backfold_conversations (owner) WHERE owner IS NOT NULL;
CREATE INDEX backfold_conversations_by_name ON backfold_conversations (name) WHERE name IS NOT NULL;
CREATE INDEX backfold_conversations_by_settled ON backfold_conversations (settled);
CREATE INDEX backfold_conversations_by_round ON backfold_conversations (round);

-- A mark hangs on a prefix key, and says how that prefix was sent or folded.
CREATE TABLE backfold_marks (
    key {binary} NOT NULL, kind TEXT NOT NULL, conversation TEXT NOT NULL, value {binary} NOT NULL,
    PRIMARY KEY (key, kind));
CREATE INDEX backfold_marks_by_conversation ON backfold_marks (conversation);

-- An item is a message, fold, tally, rewrite or pin that a conversation owns. Its content never changes.
CREATE TABLE backfold_items (
    number {serial}, conversation TEXT NOT NULL, kind TEXT NOT NULL,
    key {binary} NOT NULL, parent {binary} NOT NULL, hash {binary} NOT NULL,
    UNIQUE (conversation, kind, key));
CREATE INDEX backfold_items_by_hash ON backfold_items (hash);
CREATE TABLE backfold_contents (hash {binary} PRIMARY KEY, data {binary} NOT NULL);

-- Which conversations were shown a fold's reference, or a long ref.
CREATE TABLE backfold_references (
    hash {binary} NOT NULL, conversation TEXT NOT NULL, PRIMARY KEY (hash, conversation));
CREATE INDEX backfold_references_by_conversation ON backfold_references (conversation);

-- Who is writing a summary. Afterwards the row keeps its outcome, until a few more folds have been made.
CREATE TABLE backfold_leases (
    key {binary} PRIMARY KEY, conversation TEXT NOT NULL, holder {binary} NOT NULL,
    expires DOUBLE PRECISION NOT NULL, outcome {binary}, folds_since BIGINT NOT NULL DEFAULT 0);
CREATE INDEX backfold_leases_by_conversation ON backfold_leases (conversation);

-- The journal's two logs. No view depends on them.
CREATE TABLE backfold_turns (number {serial}, conversation TEXT NOT NULL, value {binary} NOT NULL);
CREATE INDEX backfold_turns_by_conversation ON backfold_turns (conversation, number);
CREATE TABLE backfold_outcomes (number {serial}, conversation TEXT NOT NULL, value {binary} NOT NULL);
CREATE INDEX backfold_outcomes_by_conversation ON backfold_outcomes (conversation, number);

-- The windows that providers' errors have taught the relay.
CREATE TABLE backfold_windows (
    key {binary} PRIMARY KEY, learned DOUBLE PRECISION NOT NULL, value {binary} NOT NULL)
"""


def migrate(database: Database, connection: Connection, *, create: bool) -> None:
    """Brings the tables up to date in one transaction, which only one of many starting processes runs."""
    current = len(legacy.STEPS) + 1
    version = _version(database, connection, current)
    if not (version or create):
        raise NoStoreError(database.name)
    if version == current:
        return
    with connection.transaction(alone=True):
        if version := _version(database, connection, current):
            for step in legacy.STEPS[version - 1 :]:
                _run(step, database, connection)
        else:
            _run(_TABLES, database, connection)
            connection.run("INSERT INTO backfold_meta VALUES ('salt', ?)", os.urandom(32).hex())
        connection.set_version(current)


def _run(statements: str, database: Database, connection: Connection) -> None:
    for statement in statements.format(serial=database.serial, binary=database.binary).split(";"):
        connection.run(statement)


def _version(database: Database, connection: Connection, current: int) -> int:
    """The version of the store's tables, which is 0 if it has none."""
    version = connection.version()
    if not 0 <= version <= current:
        raise SettingError(
            f"{database.name} has format version {version}, and this backfold reads up to {current}. "
            "It was left as it is: upgrade backfold, or use another store"
        )
    return version
