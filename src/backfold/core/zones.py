"""Where the frozen zone ends, and what the thresholds come to for one request."""

from __future__ import annotations

import math
from typing import NamedTuple

from msgspec import Struct

from backfold.clients.markers import memory_in
from backfold.core.learned import Calibration, Scale
from backfold.core.policy import Policy
from backfold.errors import UnknownWindowError
from backfold.providers.models import Window
from backfold.transcript.request import Preamble, Request
from backfold.transcript.transcript import Transcript, within

_GREETINGS = 2  # model turns that may come before the opening user message
_SCALED = 0.75  # above a large frozen zone, a threshold takes this much of its share of the room


class Frozen(Struct, frozen=True):
    """The frozen zone of one request."""

    end: int
    live: int  # where the server's last compaction is; it reads nothing before that
    tokens: int  # with the system text and the tools
    host: int | None  # the message that the memory text is appended to; None: it gets its own
    inherited: str = ""  # memory text that the host already has: the caller stored a view
    inherited_slot: int = 0
    preamble: bytes = b""  # a hash of the system text and the tools


def frozen_zone(transcript: Transcript, policy: Policy, preamble: Preamble) -> Frozen:
    entries = transcript.entries
    live = transcript.compactions[-1] if transcript.compactions else 0
    after = live + 1 if transcript.compactions else 0
    usual = end = _usual_end(transcript, after)
    if policy.frozen_messages is not None:
        end = _chosen_end(transcript, max(policy.frozen_messages, after))
    host, inherited, slot = None, "", 0
    for index in range(after, max(end, usual)):
        message = entries[index].message
        if not message.spoken:
            continue
        host = index if index < end else host
        for part in message.parts:
            if part.kind == "text" and (block := memory_in(part.text)):
                inherited, slot = block, part.slot
        if inherited:
            # What follows an earlier fold's memory text was carried by that fold, and is not frozen.
            host, end = index, max(index + 1, 0 if policy.frozen_messages is None else end)
            break
    tokens = sum(preamble.tokens) + transcript.tokens(live, end)
    if transcript.form.item_per_message:  # this format's compaction keeps user and system messages
        kept = (index for index in range(live) if entries[index].message.spoken or _system(transcript, index))
        tokens += sum(map(transcript.tokens_at, kept))
    return Frozen(end, live, tokens, host, inherited, slot, preamble.hash)


def _usual_end(transcript: Transcript, after: int) -> int:
    """The first model turn that follows a user message; in a run with no user, simply the first."""
    starts = []
    spoken = False
    for index in range(after, len(transcript)):
        if transcript.is_cut(index):
            if spoken:
                return index
            starts.append(index)
            if len(starts) > _GREETINGS:
                return starts[0]
        spoken = spoken or transcript.entries[index].message.spoken
    return len(transcript) if spoken or not starts else starts[0]


def _chosen_end(transcript: Transcript, wanted: int) -> int:
    """Leading system messages are always frozen, and no round is split."""
    while wanted < len(transcript) and all(_system(transcript, index) for index in range(wanted + 1)):
        wanted += 1
    if not within(transcript.starts, 0, wanted):
        return min(wanted, len(transcript))
    return next(
        (index for index in range(wanted, len(transcript)) if transcript.is_cut(index)), len(transcript)
    )


def _system(transcript: Transcript, index: int) -> bool:
    return transcript.entries[index].message.role == "system"


class Thresholds(NamedTuple):
    """The limits in the model's tokens, as users are shown them."""

    budget: int
    soft: int
    hard: int


class Limits(Struct, frozen=True):
    """One request's limits. They are in units, unless named as tokens."""

    budget_tokens: int
    budget: int
    room: int  # what the frozen zone leaves
    target: int
    soft: int
    hard: int
    safe: int  # the most that is sent unshortened; an estimate may be a little low
    full_tokens: int  # what the thresholds are shares of: the budget, or where the client compacts
    recent: int = 0  # in economy, what a fold leaves of the newest rounds

    def suits(self, budget: int) -> bool:
        """Whether a fold that was made for `budget` suits this request: that budget is not much smaller."""
        return budget >= 0.9 * self.budget_tokens


def budget_of(request: Request, listed: Window | None, learned: Calibration, scale: Scale) -> int:
    """The budget in tokens. What the provider's errors taught can only lower it, unless it was assumed."""
    model = request.envelope.model
    if listed and listed.assumed_from and (learned.window or learned.input_limit):
        listed = None
    if listed is None and not (learned.window or learned.input_limit):
        cause = f"the window of model {model!r} is unknown" if model else "the request names no model"
        raise UnknownWindowError(cause)
    window = min(listed.size if listed else math.inf, learned.window or math.inf)
    shared = request.transcript.form.output_shares_window
    reserve = min(request.envelope.output_limit, window / 2) if shared else 0
    ceiling = scale.tokens(learned.ceiling) if learned.ceiling else math.inf
    input_limit = min(listed.input_limit if listed else math.inf, learned.input_limit or math.inf)
    return max(1, int(min(window - reserve, input_limit, ceiling)))


def limits(
    budget: int, frozen: int, scale: Scale, policy: Policy, *, estimated: bool, compacts_at: int = 0
) -> Limits:
    taken = scale.tokens(frozen)
    # If the client compacts by itself, the thresholds are shares of that limit, unless no fold could meet it.
    full = min(budget, compacts_at) if taken < 0.9 * compacts_at else budget

    def at(share: float) -> int:
        # A large frozen zone may exceed a plain share of the budget, and then every turn would fold.
        return scale.units(max(share * full, taken + _SCALED * share * (full - taken)))

    units = scale.units(budget)
    margin = min(units // 20, (units - frozen) // 4) if estimated else 0
    soft = at(policy.soft)
    recent = max(scale.units(policy.keep_recent), 1) if policy.economy else 0
    room = scale.units(full) - frozen
    # A large frozen zone makes a summary no quicker, so the hard threshold keeps its distance where it can.
    apart = scale.units(scale.tokens(soft) + (policy.hard - policy.soft) * full)
    hard = max(at(policy.hard), min(apart, units - margin, frozen + room - room // 8))
    return Limits(budget, units, room, at(policy.target), soft, hard, max(hard, units - margin), full, recent)
