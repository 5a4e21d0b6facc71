"""The markers that clients, such as coding agents, leave in a conversation."""

from __future__ import annotations

import re

# Claude Code's user field ends in the id of the run, in one of two spellings.
_RUN_ID = r'_session_[0-9a-f-]{36}$|"session_id": ?"[^"]{0,100}"'


def without_run_id(user: str) -> str:
    return re.sub(_RUN_ID, "", user)
