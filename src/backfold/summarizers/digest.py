"""The summarizer that needs no model: what a colleague would hand over, extracted by code."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from backfold.memory.section import line
from backfold.memory.voices import Piece
from backfold.summarizers.request import SummaryRequest
from backfold.summarizers.steps import Step, steps_of
from backfold.text import Count

# Each kind of step: its label in English and in Chinese, and how many of its lines the others wait for. So a
# kind with a high number takes most of the room, and none crowds out the rest.
_KINDS = (
    ("asked", "Asked", "请求", 4.0),
    ("concluded", "Concluded", "结论", 3.0),
    ("changed", "Changed", "修改", 4.0),
    ("unsolved", "Failed, not solved", "失败，未解决", 2.0),
    ("refused", "Refused by the user", "用户拒绝", 2.0),
    ("solved", "Failed, later passed", "失败，后已通过", 0.8),
    ("ran", "Ran", "运行", 1.5),
    ("noted", "Found", "发现", 1.5),
    ("called", "Called", "调用", 0.7),
    ("looked", "Looked at", "查看", 0.5),
)
_ROOT = "Paths that start with …/ are in", "以 …/ 开头的路径位于"
_FOLDER = r"(?<![\w:/.…])(?:[A-Za-z]:)?(?:[/\\][\w.@-]{1,80}){2,20}[/\\]"


@dataclass(frozen=True)
class DigestRequest(SummaryRequest):
    """The digest reads pieces, or earlier summaries, in place of the transcript."""

    pieces: Sequence[Piece] = ()
    summaries: Sequence[str] = ()
    carries: Callable[[str], bool] = lambda tool: False


@dataclass(frozen=True)
class Digest:
    count: Count

    def __call__(self, request: SummaryRequest) -> str:
        assert isinstance(request, DigestRequest)
        said = "".join(piece.text[:200] for piece in request.pieces if piece.voice in ("user", "model"))
        said += "".join(summary[:2000] for summary in request.summaries)
        chinese = sum("\u4e00" <= char <= "\u9fff" for char in said) * 10 > len(said)
        steps = list(_read("\n".join(request.summaries))) or steps_of(request.pieces, request.carries)
        root = _common_folder([step.text for step in steps])
        labels = {kind: (english, other)[chinese] for kind, english, other, _ in _KINDS}
        lines = {_written(step, labels, root): step for step in steps}
        header = f"{_ROOT[chinese]} {root}"
        kept, room = set(), request.max_tokens - (self.count(header) + 1) * bool(root)
        for text in _best_first(lines):
            if room > 8 and (needed := self.count(text) + 1) <= room:
                kept.add(text)
                room -= needed
        body = "\n".join(text for text in lines if text in kept)
        return f"{header}\n{body}" if root and "…/" in body else body


def _written(step: Step, labels: dict[str, str], root: str) -> str:
    text = step.text.replace(root, "…/") if root else step.text
    text = f"{labels[step.kind]}: {text}" if step.kind in labels else text
    return f"- {text}{f' ref:{step.ref}' if step.ref else ''}"


def _best_first(lines: dict[str, Step]) -> list[str]:
    """Each kind gives its best line in turn. Of equal lines the newest is the best."""
    rates, seen, order = {kind: rate for kind, *_, rate in _KINDS}, Counter[str](), {}
    for text, step in sorted(reversed(lines.items()), key=lambda pair: -pair[1].weight):
        order[text] = (seen[step.kind] + 0.3) / rates.get(step.kind, 4.0)
        seen[step.kind] += 1
    return sorted(order, key=order.__getitem__)


def _read(summary: str) -> Iterator[Step]:
    """An earlier digest's steps. The lines of any other summary are kept as they are."""
    kinds, root = {label: kind for kind, *labels, _ in _KINDS for label in labels}, ""
    for text in filter(str.strip, summary.splitlines()):
        if text.startswith(_ROOT):
            root = text.rpartition(" ")[2]
            continue
        text = text.removeprefix("- ").replace("…/", root or "…/")
        label, _, rest = text.partition(": ")
        yield Step(kinds[label], rest) if label in kinds else Step("", line(text, 440))


def _common_folder(texts: list[str]) -> str:
    """The folder whose name, said once, saves the most."""
    folders = Counter[str]()
    for path in (path for text in texts for path in re.findall(_FOLDER, text)):
        folders.update(path[: end.end()] for end in re.finditer(r"[/\\]", path))
    best = max(folders, key=lambda folder: (folders[folder] - 1) * (len(folder) - 8), default="")
    return best if (folders[best] - 1) * (len(best) - 8) > 50 else ""
