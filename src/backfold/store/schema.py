"""The stored format's tables, and the way from each version to the next.

A released step never changes. A new format, of tables or of the records in them, is one more step.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from backfold.errors import NoStoreError, SettingError
from backfold.store.database import Connection, Database

_TABLES = """
CREATE TABLE backfold_meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE backfold_conversations (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL,
    created DOUBLE PRECISION NOT NULL, updated DOUBLE PRECISION NOT NULL,
    opening BIGINT NOT NULL, origin {binary},
    requests BIGINT NOT NULL, sent BIGINT NOT NULL, original BIGINT NOT NULL, size BIGINT NOT NULL,
    stamp {binary}, state {binary}, latest {binary});
CREATE INDEX backfold_conversations_by_age ON backfold_conversations (updated);

CREATE TABLE backfold_marks (
    key {binary} NOT NULL, kind TEXT NOT NULL, conversation TEXT NOT NULL, value {binary} NOT NULL,
    PRIMARY KEY (key, kind));
CREATE INDEX backfold_marks_by_conversation ON backfold_marks (conversation);

CREATE TABLE backfold_turns (number {serial}, conversation TEXT NOT NULL, value {binary} NOT NULL);
CREATE INDEX backfold_turns_by_conversation ON backfold_turns (conversation, number);

CREATE TABLE backfold_items (
    number {serial}, conversation TEXT NOT NULL, kind TEXT NOT NULL,
    key {binary} NOT NULL, parent {binary} NOT NULL, hash {binary} NOT NULL,
    UNIQUE (conversation, kind, key));
CREATE INDEX backfold_items_by_hash ON backfold_items (hash);

CREATE TABLE backfold_contents (hash {binary} PRIMARY KEY, data {binary} NOT NULL);

CREATE TABLE backfold_leases (
    key {binary} PRIMARY KEY, conversation TEXT NOT NULL, holder {binary} NOT NULL,
    expires DOUBLE PRECISION NOT NULL, outcome {binary});
CREATE INDEX backfold_leases_by_conversation ON backfold_leases (conversation);

CREATE TABLE backfold_windows (
    key {binary} PRIMARY KEY, learned DOUBLE PRECISION NOT NULL, value {binary} NOT NULL)
"""

_VERSION_2 = """
ALTER TABLE backfold_conversations ADD COLUMN mark {binary};
ALTER TABLE backfold_conversations ADD COLUMN tip {binary};
ALTER TABLE backfold_conversations ADD COLUMN settled {binary};
ALTER TABLE backfold_conversations ADD COLUMN round {binary};
ALTER TABLE backfold_conversations ADD COLUMN fold {binary};
ALTER TABLE backfold_conversations ADD COLUMN owner {binary};
ALTER TABLE backfold_conversations ADD COLUMN name {binary};
ALTER TABLE backfold_conversations ADD COLUMN about {binary};
ALTER TABLE backfold_conversations ADD COLUMN side BIGINT NOT NULL DEFAULT 0;
CREATE INDEX backfold_conversations_by_owner ON backfold_conversations (owner) WHERE owner IS NOT NULL;
CREATE INDEX backfold_conversations_by_name ON backfold_conversations (name) WHERE name IS NOT NULL;
CREATE INDEX backfold_conversations_by_settled ON backfold_conversations (settled);
CREATE INDEX backfold_conversations_by_round ON backfold_conversations (round);

CREATE TABLE backfold_outcomes (number {serial}, conversation TEXT NOT NULL, value {binary} NOT NULL);
CREATE INDEX backfold_outcomes_by_conversation ON backfold_outcomes (conversation, number);

CREATE TABLE backfold_references (
    hash {binary} NOT NULL, conversation TEXT NOT NULL, shared BIGINT NOT NULL,
    PRIMARY KEY (hash, conversation));
CREATE INDEX backfold_references_by_conversation ON backfold_references (conversation)
"""

# The labels of earlier versions were guessed, and may hold several users. With no tip, none is continued.
# Version 1 did not copy the mark of a conversation's latest request into its row.
_VERSION_3 = """
UPDATE backfold_conversations SET tip = NULL, settled = NULL, round = NULL WHERE tip IS NOT NULL;
UPDATE backfold_conversations SET mark = (
    SELECT value FROM backfold_marks
    WHERE key = substr(stamp, 1, 20) AND kind = 'request' AND conversation = id)
WHERE mark IS NULL;

CREATE TABLE backfold_holders (
    hash {binary} NOT NULL, conversation TEXT NOT NULL, PRIMARY KEY (hash, conversation));
INSERT INTO backfold_holders SELECT hash, conversation FROM backfold_references;
DROP TABLE backfold_references;
ALTER TABLE backfold_holders RENAME TO backfold_references;
CREATE INDEX backfold_references_by_conversation ON backfold_references (conversation)
"""


def _run(statements: str, database: Database, connection: Connection) -> None:
    for statement in statements.format(serial=database.serial, binary=database.binary).split(";"):
        connection.run(statement)


def _create(database: Database, connection: Connection) -> None:
    _run(_TABLES, database, connection)
    connection.run("INSERT INTO backfold_meta VALUES ('salt', ?)", os.urandom(32).hex())


# Step N makes version N + 1.
STEPS: tuple[Callable[[Database, Connection], None], ...] = (
    _create,
    partial(_run, _VERSION_2),
    partial(_run, _VERSION_3),
)


def migrate(database: Database, connection: Connection, *, create: bool) -> None:
    """Brings the tables up to date in one transaction, which only one of many starting processes runs."""
    version = _version(database, connection)
    if not (version or create):
        raise NoStoreError(database.name)
    if version < len(STEPS):
        with connection.transaction(alone=True):
            for step in STEPS[_version(database, connection) :]:
                step(database, connection)
            connection.set_version(len(STEPS))


def _version(database: Database, connection: Connection) -> int:
    version = connection.version()
    if not 0 <= version <= len(STEPS):
        raise SettingError(
            f"{database.name} has format version {version}, and this backfold reads up to {len(STEPS)}. "
            "It was left as it is: upgrade backfold, or use another store"
        )
    return version
