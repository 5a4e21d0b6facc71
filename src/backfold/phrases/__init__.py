"""What users read. The phrases are in one TOML file for each language, which is read when first needed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from types import MappingProxyType

from backfold.errors import SettingError

LANGUAGES = ("en", "zh")

_TRIGGERS = ("soft", "hard", "manual", "economy", "agent")
_FAILURES = (
    *("error", "timeout", "empty", "cut_off", "refused", "looping", "oversized", "not_smaller"),
    *("cancelled", "circuit_breaker", "pins", "newest_round", "redaction"),
)
# Every kind of event, with the reasons that it can have. The metrics count any other reason as "other".
REASONS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "started": _TRIGGERS,
        "compressed": _TRIGGERS,
        "degraded": _FAILURES,
        "failed": (*_FAILURES, "frozen_zone"),
        "cleared": ("idle",),
        "shortened": ("oversized_output", "oversized_paste"),
        "stripped": ("signature", "bytes", "provider"),
        "pinned": (),
        "restored": ("open_call",),
        "skipped": ("nothing_to_compress", "late", "closed", "circuit_breaker", "server_held"),
        "unused": ("drops_rounds", "edits_opening", "edits_history"),
    }
)


def phrase(key: str, lang: str, /, **facts: object) -> str:
    """A phrase with its fields filled in, as in `phrase("review.round", "en", number=3)`."""
    return catalogue(lang)[key].format(**facts)


class Notice:
    """A log message that is a phrase. It prints in English, unless a command's log translates it."""

    def __init__(self, key: str, /, **facts: object) -> None:
        self._key, self._facts = key, facts

    def message(self, lang: str) -> str:
        return phrase(self._key, lang, **self._facts)

    def __str__(self) -> str:
        return self.message(LANGUAGES[0])


@cache
def catalogue(lang: str) -> Mapping[str, str]:
    """All phrases of one language, by "table.name". `lang` may be a locale, such as zh_CN.UTF-8."""
    import pkgutil
    import tomllib

    if (code := lang[:2].lower()) not in LANGUAGES:
        raise SettingError(f"unknown language {lang!r}: use {' or '.join(LANGUAGES)}")
    tables = tomllib.loads((pkgutil.get_data(__name__, f"{code}.toml") or b"").decode())
    return MappingProxyType(
        {f"{table}.{name}": text for table, texts in tables.items() for name, text in texts.items()}
    )
