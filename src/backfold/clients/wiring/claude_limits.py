"""Where Claude Code compacts: at the user's limit, or else at one that is set for this run.

Its default differs by model, version and account, and cannot be read. So it is fixed at the usual value.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from backfold.clients import compaction
from backfold.clients.wiring.base import Wiring, is_on, merged, number, table
from backfold.providers.models import Window
from backfold.providers.plain import Json

_KEY = "autoCompactWindow"
_LEAST, _MOST = 100_000, 1_000_000
_RESUMING = ("-c", "--continue", "-r", "--resume", "--from-pr", "--teleport")


def fix_limit(wiring: Wiring, layers: Sequence[Json], variables: Mapping[str, object]) -> Json:
    """Sets the rule, and returns the settings that make it true. A later layer beats an earlier one."""
    flags = (_size(option.value, bare=1_000) or "auto" for option in wiring.options("--autocompact"))
    chosen = _size(variables.get("CLAUDE_CODE_AUTO_COMPACT_WINDOW")) or [None, *flags][-1]
    is_off = any(is_on(variables.get(name)) for name in ("DISABLE_AUTO_COMPACT", "DISABLE_COMPACT"))
    if is_off or merged(*layers).get("autoCompactEnabled") is False:
        chosen = _MOST  # it still stops at the end of the window that it believes in
    context = 200_000 if is_on(variables.get("CLAUDE_CODE_DISABLE_1M_CONTEXT")) else _MOST
    custom = int(number(variables.get("CLAUDE_CODE_MAX_CONTEXT_TOKENS")))
    percent = number(variables.get("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE")) or 100

    def rule(model: str, headers: compaction.Headers) -> Window:
        size = _size(chosen or _setting(layers, model)) or compaction.CLAUDE_COMPACT_WINDOW
        believed = custom if custom and "claude" not in model else context
        return compaction.claude(model, headers, compact_window=size, context=believed, percent=percent)

    wiring.rule = rule
    # A resumed conversation may have grown under a higher default. Our limit would have it compacted at once.
    resumes = wiring.has(*_RESUMING) or wiring.options(*_RESUMING)
    if chosen or resumes or any(_KEY in layer for layer in layers):
        return {}
    # Our layer would hide the limits that the user chose for single models, so it repeats them.
    models = table(merged(*layers), "modelSettings")
    own = {model: {_KEY: table(models, model)[_KEY]} for model in models if _KEY in table(models, model)}
    return {_KEY: compaction.CLAUDE_COMPACT_WINDOW} | ({"modelSettings": own} if own else {})


def _setting(layers: Sequence[Json], model: str) -> object:
    name = re.sub(r"-\d{8}$", "", model)
    holders = (one for layer in reversed(layers) for one in (table(layer, "modelSettings", name), layer))
    return next((holder[_KEY] for holder in holders if _KEY in holder), None)


def _size(value: object, bare: int = 1) -> int:
    """A size such as 250000, 250k or 0.5m, or 0. On the command line, a bare 250 means thousands."""
    found = re.fullmatch(r"([\d.]+)([km]?)", str(value).strip().lower())
    if not found or not (size := number(found[1])):
        return 0
    size *= {"k": 1_000, "m": 1_000_000}.get(found[2], bare if size <= 1_000 else 1)
    return int(min(max(size, _LEAST), _MOST))
