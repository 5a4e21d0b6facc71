"""The settings of a session."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any

from backfold.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Thresholds are shares of the budget, and times are seconds."""

    soft: float = 0.6  # a background summary starts here
    hard: float = 0.8  # the caller waits here
    target: float = 0.35  # where a fold aims to land
    timeout: float = 120  # for each summary call, and for the caller's wait
    max_failures: int = 3  # in a row, before the breaker opens
    cooldown: float = 300  # before an open breaker lets one probe through
    stop_on_failure: bool = False  # raise rather than send a request that fits but was not folded
    never_wait: bool = False  # fold with the record alone rather than wait, and add the summary later
    economy: bool = False  # fold whenever that pays, also far below `soft`
    keep_recent: int = 6_000  # tokens of the newest rounds that such a fold leaves
    frozen_messages: int | None = None  # None: everything before the first model turn

    # What the summarizer is asked to cover: "agent", "review", "support", or your own headings or prompt.
    profile: str | Sequence[str] = "agent"
    instructions: str = ""  # added to the profile's instructions for the summarizer
    # The newest result of each distinct call of these is carried. None: no tool, or every tool for "support".
    carry_tools: Collection[str] | None = None
    # Whether a text in the user's role is a tool's output.
    is_observation: Callable[[str], object] | None = None

    keep_tool_outputs: int = 3
    clear_tools: Collection[str] | None = None  # None: every tool that is not protected
    protect_tools: Collection[str] = ()
    min_clear_tokens: int = 50  # smaller outputs are not worth clearing
    idle: float | None = 3600  # clear after this long a pause; None: never
    idle_when_full: float | None = 360  # the same, once the view is over `idle_full`
    idle_full: float = 0.7

    def __post_init__(self) -> None:
        for names, wanted, is_valid in _RULES:
            for name in names:
                value = getattr(self, name)
                if not (name in _OPTIONAL if value is None else is_valid(value)):
                    raise SettingError(f"Policy.{name} must be {wanted}, found {value!r}")
        if not self.target < self.soft <= self.hard:
            raise SettingError(
                f"Policy needs target < soft <= hard, found {self.target}, {self.soft} and {self.hard}"
            )
        if not isinstance(self.profile, str):
            object.__setattr__(self, "profile", "\n".join(self.profile) + "\n")
        for name in _TOOLS:
            if (tools := getattr(self, name)) is not None:
                object.__setattr__(self, name, frozenset(tools))


def _is_number(value: object, kind: type[float] = float) -> bool:
    return isinstance(value, int | kind) and not isinstance(value, bool)


def _is_profile(value: object) -> bool:
    """Any other single word is taken for a misspelt name."""
    if isinstance(value, str):
        is_word = value.isascii() and value.replace("-", "_").isidentifier()
        return value in ("agent", "review", "support") or (bool(value.strip()) and not is_word)
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(one, str) for one in value)


_SHARES = ("soft", "hard", "target", "idle_full")
_COUNTS = ("keep_tool_outputs", "min_clear_tokens", "keep_recent", "frozen_messages")
_TOOLS = ("protect_tools", "clear_tools", "carry_tools")
_OPTIONAL = ("idle", "idle_when_full", "frozen_messages", "is_observation", "clear_tools", "carry_tools")
# Some fields, what an error says that they must be, and the test for that.
_RULES: tuple[tuple[tuple[str, ...], str, Callable[[Any], bool]], ...] = (
    (_SHARES, "a share above 0 and at most 1", lambda it: _is_number(it) and 0 < it <= 1),
    (("timeout",), "a number of seconds above 0", lambda it: _is_number(it) and 0 < it <= 1e9),
    (("cooldown", "idle", "idle_when_full"), "a number of seconds", lambda it: _is_number(it) and it >= 0),
    (("max_failures",), "a whole number from 1", lambda it: _is_number(it, int) and it >= 1),
    (_COUNTS, "a whole number from 0", lambda it: _is_number(it, int) and it >= 0),
    (("profile",), '"agent", "review", "support", a prompt or a list of headings', _is_profile),
    (
        ("is_observation",),
        "a plain function of a message's text",
        lambda it: callable(it) and not iscoroutinefunction(it),
    ),
    (("instructions",), "a string", lambda it: isinstance(it, str)),
    (("stop_on_failure", "never_wait", "economy"), "true or false", lambda it: isinstance(it, bool)),
    (_TOOLS, "a list of tool names", lambda it: isinstance(it, Collection) and not isinstance(it, str)),
)
