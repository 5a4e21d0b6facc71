"""What the relay is told, from arguments, flags or a TOML file."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from backfold.core.events import Event
from backfold.core.policy import Policy
from backfold.errors import SettingError
from backfold.session.session import check_window
from backfold.stores.database import default_url
from backfold.stores.retention import Retention
from backfold.summarizers.model import ModelSummarizer, split_name
from backfold.summarizers.request import Summarizer

_MEMORY_MB = 64  # what a store in memory keeps, unless told
_FOR_MODELS = (("window", int), ("summarizer", str), ("summarizer_url", str))
_FOR_COMMANDS = (
    *_FOR_MODELS,
    ("upstream", str),
    ("host", str),
    ("port", int),
    ("token", str),
    ("operator_token", str),
    ("shadow", bool),
    ("lang", str),
    ("log_format", str),
    ("max_summaries", int),
    ("forget_after", int),
    ("store", str),
    ("tenant_header", str),
    ("keep_days", Real),
    ("keep_mb", Real),
)


@dataclass(frozen=True)
class ModelSettings:
    window: int | None = None
    summarizer: str | Summarizer | None = None  # None: the request's own model, at its own upstream
    summarizer_url: str | None = None
    policy: Policy = field(default_factory=Policy)

    def __post_init__(self) -> None:
        check_window(self.window)
        named = isinstance(self.summarizer, str) and self.summarizer != "digest"
        if named:
            split_name(str(self.summarizer))
        elif self.summarizer_url and self.summarizer != "digest":
            raise SettingError("a summarizer's URL needs a summarizer, as FORMAT:MODEL")
        if named and self.summarizer_url:
            ModelSummarizer(str(self.summarizer), base_url=self.summarizer_url)


@dataclass(frozen=True)
class Settings:
    default: ModelSettings = field(default_factory=ModelSettings)
    models: tuple[tuple[str, ModelSettings], ...] = ()  # by pattern; the first match counts
    shadow: bool = False
    max_summaries: int = 16  # jobs at once, over all conversations
    forget_after: float = 2 * 3600  # seconds without a request
    on_event: Callable[[Event], object] | None = None
    store: str | None = None
    retention: Retention = field(default_factory=Retention)
    tenant_header: str | None = None  # names the tenant, in place of its credential

    def __post_init__(self) -> None:
        if self.max_summaries < 1 or self.forget_after <= 0:
            raise SettingError("max_summaries and forget_after must be above 0")
        if self.tenant_header is not None and not re.fullmatch(r"[\w-]+", self.tenant_header, re.ASCII):
            raise SettingError("tenant_header must be a header's name, such as x-tenant-id")

    def of(self, model: str) -> ModelSettings:
        return next((found for pattern, found in self.models if fnmatchcase(model, pattern)), self.default)


def read_toml(text: str) -> dict[str, Any]:
    try:
        values = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingError(f"not valid TOML: {error}") from None
    _check(values, dict(_FOR_COMMANDS) | {"policy": dict, "models": dict}, "")
    return values


def settings_from(file: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    values = _overlaid(file, flags)
    policy = dict.fromkeys((setting.name for setting in fields(Policy)), object)
    _check(values.get("policy", {}), policy, "policy.")
    forced = _chosen(flags, "never_wait")
    default = ModelSettings(
        **{name: values.get(name) for name, _ in _FOR_MODELS},
        policy=Policy(**_policy(values.get("policy", {})) | forced),
    )
    models = []
    for pattern, table in values.get("models", {}).items():
        place = f'models."{pattern}"'
        if not isinstance(table, dict):
            raise SettingError(f"{place} must be a table")
        _check(table, dict(_FOR_MODELS) | policy, f"{place}.")
        own = _overlaid(_overlaid(file, table), flags)
        try:
            changed = replace(
                default.policy, **_policy({k: v for k, v in table.items() if k in policy}) | forced
            )
            models.append(
                (pattern, ModelSettings(**{name: own.get(name) for name, _ in _FOR_MODELS}, policy=changed))
            )
        except SettingError as error:
            raise SettingError(f"{place}: {error}") from None
    store = values.get("store") or default_url()
    limits = {"keep_mb": _MEMORY_MB} if store.startswith("memory") else {}
    retention = Retention(**limits | _chosen(values, "keep_days", "keep_mb"))
    rest = _chosen(values, "shadow", "max_summaries", "forget_after", "tenant_header")
    return Settings(default, tuple(models), store=store, retention=retention, **rest)


def _chosen(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """One summarizer's URL is never used for another, which would send it that one's key."""
    another = "summarizer" in under and over.get("summarizer", under["summarizer"]) != under["summarizer"]
    return {**under, **({"summarizer_url": None} if another else {}), **over}


def _policy(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no None, so false turns an idle clearing off."""
    return {
        name: None if value is False and name.startswith("idle") else value for name, value in table.items()
    }


def _check(table: Mapping[str, Any], known: Mapping[str, type], place: str) -> None:
    for name, value in table.items():
        if name not in known:
            raise SettingError(f"unknown setting {place}{name}; known are {', '.join(sorted(known))}")
        if not isinstance(value, known[name]):
            kind = {
                "int": "a whole number",
                "str": "a string",
                "bool": "true or false",
                "dict": "a table",
                "Real": "a number",
            }
            raise SettingError(f"{place}{name} must be {kind[known[name].__name__]}")
