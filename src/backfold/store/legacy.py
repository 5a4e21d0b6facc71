"""All that is needed only for what earlier releases stored.

`STEPS` bring the tables up to date. Records are not rewritten, since there may be gigabytes of them, so the
functions below read the old ones. A field that was added later needs no code, since it has a default.
"""

from __future__ import annotations

import json
from typing import Any

from backfold.memory.index import Tally
from backfold.memory.names import Use, names_in, salience_among
from backfold.text import printable
from backfold.transcript.seal import Seal

_TO_VERSION_2 = """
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

# The labels of earlier versions were guessed, and may hold several users. So no tip is copied, and none of
# them is continued. Version 1 did not keep the mark of a conversation's latest request in its row.
# Neither version noted what a client would have sent alone, so their requests count as saving nothing.
_TO_VERSION_3 = """
CREATE TABLE backfold_rows (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, owner {binary}, name {binary},
    created DOUBLE PRECISION NOT NULL, updated DOUBLE PRECISION NOT NULL, size BIGINT NOT NULL,
    stamp {binary}, state {binary}, mark {binary}, fold {binary},
    tip {binary}, settled {binary}, round {binary},
    requests BIGINT NOT NULL, sent BIGINT NOT NULL, baseline BIGINT NOT NULL,
    summaries BIGINT NOT NULL DEFAULT 0, unfit BIGINT NOT NULL DEFAULT 0,
    latest {binary}, about {binary}, side BIGINT NOT NULL DEFAULT 0);
INSERT INTO backfold_rows (
    id, tenant, owner, name, created, updated, size, stamp, state, fold,
    requests, sent, baseline, latest, about, side, mark)
SELECT
    id, tenant, owner, name, created, updated, size, stamp, state, fold,
    requests, sent, sent, latest, about, side, COALESCE(mark, (
        SELECT value FROM backfold_marks
        WHERE key = substr(stamp, 1, 20) AND kind = 'request' AND conversation = id))
FROM backfold_conversations;
DROP TABLE backfold_conversations;
ALTER TABLE backfold_rows RENAME TO backfold_conversations;
CREATE INDEX backfold_conversations_by_age ON backfold_conversations (updated);
CREATE INDEX backfold_conversations_by_owner ON backfold_conversations (owner) WHERE owner IS NOT NULL;
CREATE INDEX backfold_conversations_by_name ON backfold_conversations (name) WHERE name IS NOT NULL;
CREATE INDEX backfold_conversations_by_settled ON backfold_conversations (settled);
CREATE INDEX backfold_conversations_by_round ON backfold_conversations (round);

CREATE TABLE backfold_holders (
    hash {binary} NOT NULL, conversation TEXT NOT NULL, PRIMARY KEY (hash, conversation));
INSERT INTO backfold_holders SELECT hash, conversation FROM backfold_references;
DROP TABLE backfold_references;
ALTER TABLE backfold_holders RENAME TO backfold_references;
CREATE INDEX backfold_references_by_conversation ON backfold_references (conversation);

ALTER TABLE backfold_leases ADD COLUMN folds_since BIGINT NOT NULL DEFAULT 0;
UPDATE backfold_leases SET folds_since = CAST(-expires AS BIGINT), expires = 0 WHERE expires < 0
"""

# The first step upgrades version 1. A step that has been released never changes.
STEPS: tuple[str, ...] = (_TO_VERSION_2, _TO_VERSION_3)


def seal_of(cut: int, key: bytes) -> Seal:
    """Before version 3, few folds and jobs said what they were made from. Only an owner may use those."""
    return Seal(cut, key)


def edit_kind(stored: str) -> str:
    """Version 2 had a kind of its own for outputs that were cleared while a summary ran."""
    return "cleared" if stored == "bridged" else stored


def holder_of(reference: str) -> str:
    """Version 1 did not note who held a fold's reference, but began it with its conversation's id."""
    return printable(reference.rpartition("-")[0])


def is_plain(data: bytes) -> bool:
    """Version 1 did not compress turns and the outcomes of summaries."""
    return data.startswith(b"{")


def tally_in(data: bytes) -> Tally | None:
    """The tally, if the record is of version 1, which counted other things about a name."""
    if not data.startswith(b'{"uses"'):
        return None
    old: Any = json.loads(data)
    uses = {}
    for name, (calls, mentions, salience, _defined, _changed, last, _worth) in old["uses"].items():
        if name in names_in(name):  # version 1 took more for a name
            stood_out = salience_among(round(1 / max(salience, 1e-6)))
            uses[name] = Use(int(calls), int(calls), int(mentions), 0, stood_out, int(last))
    return Tally(uses, int(old["clock"]))
