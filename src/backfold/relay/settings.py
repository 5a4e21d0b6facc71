"""What the relay is told, from arguments, flags or a TOML file."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from functools import partial
from types import MappingProxyType
from typing import Annotated, Any, Literal

from msgspec import Meta, ValidationError, convert

from backfold.core.policy import Policy
from backfold.errors import SettingError
from backfold.phrases import LANGUAGES
from backfold.session.config import Config
from backfold.store.database import default_url
from backfold.store.retention import Retention

_MEMORY_MB = 64  # the default of keep_mb for a store in memory
_POLICY_FLAGS = ("never_wait", "economy", "keep_recent")

# What each key of the file may hold. A description completes the sentence "KEY must be ...".
_Text = Annotated[str, Meta(description="a string")]
_Count = Annotated[int, Meta(ge=1, le=10**18, description="a whole number above 0")]
_Limit = Annotated[float, Meta(ge=0, description="a number from 0, or inf for no limit")]
_Tools = Annotated[list[str], Meta(description="a list of tool names")]
_Table = Annotated[dict[str, Any], Meta(description="a table")]
_FOR_MODELS = MappingProxyType(
    {"window": _Count, "compacts_at": _Count, "summarizer": _Text, "summarizer_url": _Text}
)
_FOR_POLICY = MappingProxyType(  # Policy checks its other values itself
    {setting.name: Any for setting in fields(Policy)}
    | dict.fromkeys(("clear_tools", "protect_tools", "carry_tools"), _Tools)
    | {"is_observation": _Text}
)
_FOR_FILE = MappingProxyType(
    {
        **_FOR_MODELS,
        **dict.fromkeys(("upstream", "host", "token", "operator_token", "store", "tenant_header"), _Text),
        **dict.fromkeys(("max_summaries", "forget_after"), _Count),
        **dict.fromkeys(("keep_days", "keep_mb"), _Limit),
        **dict.fromkeys(("policy", "models"), _Table),
        "port": Annotated[int, Meta(ge=0, le=65535, description="a whole number from 0 to 65535")],
        "redact": Annotated[list[str], Meta(description="a list of regular expressions")],
        "shadow": Annotated[bool, Meta(description="true or false")],
        "lang": Annotated[Literal[LANGUAGES], Meta(description=" or ".join(LANGUAGES))],
        "log_format": Annotated[Literal["text", "json"], Meta(description="text or json")],
    }
)


@dataclass(frozen=True)
class Settings:
    """A config for each model, and what only a relay needs. The default summarizer is a request's model."""

    default: Config = field(default_factory=Config)
    models: tuple[tuple[str, Config], ...] = ()  # by pattern; the first match counts
    shadow: bool = False
    max_summaries: int = 16  # jobs at once, over all conversations
    forget_after: float = 2 * 3600  # seconds without a request
    retention: Retention = field(default_factory=Retention)
    tenant_header: str | None = None  # names the tenant, in place of its credential

    def __post_init__(self) -> None:
        if self.max_summaries < 1 or self.forget_after <= 0:
            raise SettingError("max_summaries and forget_after must be above 0")
        if self.tenant_header is not None and not re.fullmatch(r"[\w-]+", self.tenant_header, re.ASCII):
            raise SettingError("tenant_header must be a header's name, such as x-tenant-id")

    def of(self, model: str) -> Config:
        return next((found for pattern, found in self.models if fnmatchcase(model, pattern)), self.default)


def read_toml(text: str) -> dict[str, Any]:
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"not valid TOML: {error}") from None
    _check(values, _FOR_FILE, "")
    _check(values.get("policy", {}), _FOR_POLICY, "policy.")
    for pattern, table in values.get("models", {}).items():
        _check_value(table, _Table, f'models."{pattern}"')
        _check(table, _FOR_MODELS | _FOR_POLICY, f'models."{pattern}".')
    return values


def settings_from(file: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """Flags beat a model's table in the file, and that table beats the rest of the file."""
    values = {**file, **flags}
    store = values.get("store") or default_url()
    # A flag adds to the file's patterns, so that it cannot switch one off by accident.
    patterns = [_pattern(text, "redact") for text in (*file.get("redact", ()), *flags.get("redact", ()))]
    redact = partial(_redacted, patterns) if patterns else None

    def for_model(table: Mapping[str, Any]) -> Config:
        own = _overlaid(_overlaid(file, table), flags)
        policy = file.get("policy", {}) | _chosen(table, *_FOR_POLICY) | _chosen(flags, *_POLICY_FLAGS)
        # TOML has no None, so false turns an idle clearing off.
        policy |= {name: None for name in ("idle", "idle_when_full") if policy.get(name) is False}
        if "is_observation" in policy:
            policy["is_observation"] = _pattern(policy["is_observation"], "is_observation").search
        return Config(**_chosen(own, *_FOR_MODELS), policy=Policy(**policy), store=store, redact=redact)

    default, models = for_model({}), []
    for pattern, table in file.get("models", {}).items():
        try:
            models.append((pattern, for_model(table)))
        except SettingError as error:
            raise SettingError(f'models."{pattern}": {error}') from None
    limits = {"keep_mb": _MEMORY_MB} if store == "memory" else {}
    retention = Retention(**limits | _chosen(values, "keep_days", "keep_mb"))
    rest = _chosen(values, "shadow", "max_summaries", "forget_after", "tenant_header")
    return Settings(default, tuple(models), retention=retention, **rest)


def _redacted(patterns: Sequence[re.Pattern[str]], text: str) -> str:
    for pattern in patterns:
        text = pattern.sub(lambda found: found[0] and "[redacted]", text)
    return text


def _pattern(text: str, setting: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise SettingError(f"{setting} must be a regular expression: {error}") from None


def _chosen(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Choosing another summarizer drops the URL of the first, whose server must not get the other's key."""
    another = "summarizer" in under and over.get("summarizer", under["summarizer"]) != under["summarizer"]
    return {**under, **({"summarizer_url": None} if another else {}), **over}


def _check(table: Mapping[str, Any], known: Mapping[str, Any], place: str) -> None:
    for name, value in table.items():
        if name not in known:
            raise SettingError(f"unknown setting {place}{name}; known are {', '.join(sorted(known))}")
        _check_value(value, known[name], place + name)


def _check_value(value: object, kind: Any, name: str) -> None:
    try:
        convert(value, kind)
    except ValidationError:  # the value is left out of the message, since it may be a token
        raise SettingError(f"{name} must be {kind.__metadata__[0].description}") from None
