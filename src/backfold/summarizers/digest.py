"""The summarizer that needs no model: an extract of what was asked, done and found."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from backfold.core.names import strings
from backfold.core.text import Count
from backfold.summarizers import prompts
from backfold.summarizers.request import SummaryRequest

# label in English and Chinese, rank (the lowest is kept first), characters
_KINDS = (
    ("Concluded", "结论", 0, 420),
    ("Asked", "请求", 1, 100),
    ("Failed", "失败", 2, 220),
    ("Noted", "说明", 3, 220),
    ("Did", "执行", 3, 200),
)
_CONCLUDED, _ASKED, _FAILED, _NOTED, _DID = range(5)
_ERROR = re.compile(r"(?m)^(?:[\w.]*Error:|error(?:\[\w+\])?:|FAILED\b|fatal:|panic:).*")


@dataclass(frozen=True)
class Digest:
    count: Count

    def __call__(self, request: SummaryRequest) -> str:
        blocks = prompts.read(request.transcript)
        prose = "".join(text[:200] for tag, _, text in blocks if tag in ("turn_user", "turn_model"))
        chinese = sum("\u4e00" <= char <= "\u9fff" for char in prose) * 5 > len(prose)
        ranks = {
            f"- {_KINDS[kind][chinese]}: {_clip(text, _KINDS[kind][3])}": _KINDS[kind][2]
            for kind, text in _extract(blocks)
        }
        for text in (text for tag, _, text in blocks if tag == "earlier_summary"):
            ranks |= {_clip(line, 440): _rank(line) for line in text.splitlines() if line.strip()}
        # Each kind gives its newest line in turn, the better kinds more often, so none crowds out the rest.
        seen = [0] * len(_KINDS)
        order = {}
        for line, rank in reversed(ranks.items()):
            order[line] = (seen[rank] + 0.2) * (1 + rank / 2)
            seen[rank] += 1
        kept, room = set(), request.max_tokens
        for line in sorted(order, key=order.__getitem__):
            if room > 8 and (needed := self.count(line) + 1) <= room:
                kept.add(line)
                room -= needed
        return "\n".join(line for line in ranks if line in kept) or f"- {len(blocks)} earlier steps."


def _extract(blocks: list[prompts.Block]) -> Iterator[tuple[int, str]]:
    calls: list[str] = []
    for index, (tag, attributes, text) in enumerate(blocks):
        following = blocks[index + 1][0] if index + 1 < len(blocks) else ""
        if tag == "turn_user":
            yield _ASKED, text
        elif tag == "turn_model":
            yield _NOTED if following == "turn_call" else _CONCLUDED, text
        elif tag == "turn_call":
            tool = attributes.split('"')[1]
            calls.append(f"{tool}({_clip(', '.join(_clip(value, 100) for value in strings(text)), 110)})")
        elif tag == "turn_result":
            call = calls.pop(0) if calls else "a tool"
            error = _ERROR.search(text[:1000]) or _ERROR.search(text[-1000:])
            failed = attributes.endswith(" failed") or error
            yield _FAILED if failed else _DID, f'{call} gave "{_clip(error[0] if error else text, 80)}"'
            if following != "turn_result":
                calls.clear()


def _rank(line: str) -> int:
    return next((rank for en, zh, rank, _ in _KINDS if line.startswith((f"- {en}:", f"- {zh}:"))), 0)


def _clip(text: str, length: int) -> str:
    """One line, cut between words."""
    text = " ".join(text[: length * 4].split())
    if len(text) <= length:
        return text
    return f"{text[:length].rpartition(' ')[0] if ' ' in text[length // 2 : length] else text[:length]}…"
