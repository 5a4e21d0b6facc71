"""How much a conversation grows while one summary is written."""

from __future__ import annotations

import math
from dataclasses import dataclass

from backfold.core.transcript import Transcript


@dataclass(slots=True)
class Pace:
    growth: float = 0  # units; each turn's fade over one summary's time, so the sum is about one summary's
    _length: int = 0
    _key: bytes | None = None
    _at: float = 0

    def note(self, transcript: Transcript, now: float, latency: float | None) -> None:
        extends = self._length <= len(transcript) and transcript.keys[self._length] == self._key
        added = sum(transcript.tokens[self._length :]) if extends else 0
        self.growth = self.growth * math.exp(min(self._at - now, 0) / latency) + added if latency else 0
        self._length, self._key, self._at = len(transcript), transcript.keys[-1], now
