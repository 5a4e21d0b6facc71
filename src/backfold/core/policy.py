"""The settings of a session."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Literal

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
    stop_on_failure: bool = False  # raise rather than send a request that fits but was not compressed
    never_wait: bool = False  # start summaries early, and clear rather than wait if the view then fits
    economy: bool = False  # fold whenever that pays, also far below `soft`
    keep_recent: int = 6_000  # tokens of the newest rounds that such a fold leaves
    frozen_messages: int | None = None  # None: everything before the first model turn

    profile: Literal["agent", "review", "support"] = "agent"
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
        for name in ("soft", "hard", "target", "idle_full"):
            self._check(name, float, 0, "a share above 0 and at most 1", most=1, above=True)
        if not self.target < self.soft <= self.hard:
            raise SettingError(
                f"Policy needs target < soft <= hard, found {self.target}, {self.soft} and {self.hard}"
            )
        self._check("timeout", float, 0, "a number of seconds above 0", most=1e9, above=True)
        for name in ("cooldown", "idle", "idle_when_full"):
            self._check(name, float, 0, "a number of seconds", optional=name != "cooldown")
        self._check("max_failures", int, 1, "a whole number from 1")
        for name in ("keep_tool_outputs", "min_clear_tokens", "keep_recent", "frozen_messages"):
            self._check(name, int, 0, "a whole number from 0", optional=name == "frozen_messages")
        if self.profile not in ("agent", "review", "support"):
            self._refuse("profile", '"agent", "review" or "support"')
        given = self.is_observation
        if given is not None and (not callable(given) or iscoroutinefunction(given)):
            self._refuse("is_observation", "a plain function of a message's text")
        if not isinstance(self.instructions, str):
            self._refuse("instructions", "a string")
        for name in ("stop_on_failure", "never_wait", "economy"):
            if not isinstance(getattr(self, name), bool):
                self._refuse(name, "true or false")
        for name in ("protect_tools", "clear_tools", "carry_tools"):
            if (tools := getattr(self, name)) is None and name != "protect_tools":
                continue
            if isinstance(tools, str) or not isinstance(tools, Collection):
                self._refuse(name, "a list of tool names")
            object.__setattr__(self, name, frozenset(tools))

    def _check(
        self,
        name: str,
        kind: type[int | float],
        least: float,
        wanted: str,
        *,
        most: float = float("inf"),
        above: bool = False,
        optional: bool = False,
    ) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        number = isinstance(value, int | kind) and not isinstance(value, bool)
        if not (number and least <= value <= most) or (above and value == least):
            self._refuse(name, wanted)

    def _refuse(self, name: str, wanted: str) -> None:
        raise SettingError(f"Policy.{name} must be {wanted}, found {getattr(self, name)!r}")


def may_clear(policy: Policy, tool: str) -> bool:
    return (policy.clear_tools is None or tool in policy.clear_tools) and tool not in policy.protect_tools


def carries(policy: Policy, tool: str) -> bool:
    return policy.profile == "support" if policy.carry_tools is None else tool in policy.carry_tools
