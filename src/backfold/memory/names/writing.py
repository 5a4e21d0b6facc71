"""The index as text: a heading for each kind of name, and a line for each folder."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby

FILES, SYMBOLS, IDS, URLS = range(4)
_HEADINGS = ("Files and folders:", "Symbols:", "Ids:", "URLs:")

# With no folder before it, only the ending tells a file from a dotted symbol.
_ENDINGS = frozenset(
    re.findall(
        r"\w+",
        "bat c cc cfg cjs conf cpp cs csproj css csv dart db dll docx env ex exe exs gif go gradle gz h hpp "
        "hs html ini ipynb jar java jpeg jpg js json jsonl jsx kt lock log lua md mdx mjs mod pdf php png "
        "pptx proto ps1 py pyi rb rs rst scala scss sh sln sql svelte svg swift tar tex tf tgz toml ts tsv "
        "tsx txt vue xlsx xml yaml yml zip gitignore",
    )
)
_NO_FILES = ("console.log", "process.env", "import.meta.env", "Node.js", "Next.js", "Vue.js")
# Kept apart, since a pattern that starts with a class is searched for several times as fast.
_ID_START = re.compile(r"[#\d]|[\da-f]{7,}$|[A-Z]+\d+[A-Z][A-Z\d]*$")
_ID_DIGITS = re.compile(r"\d(?:\d\d|(?<=-\d)|[A-Za-z]+\d+[A-Za-z]+\d)")
_NAME = re.compile(r'"([^"\n]+)"|(\S+)')


def kind_of(name: str) -> int:
    if "/" in name or "\\" in name:
        return URLS if "://" in name else FILES
    ending = name.rpartition(".")[2]
    if "." in name and not ending.istitle() and ending.lower() in _ENDINGS and name not in _NO_FILES:
        return FILES
    return IDS if _ID_START.match(name) or _ID_DIGITS.search(name) or "@" in name[1:] else SYMBOLS


def line_of(name: str) -> tuple[int, str]:
    """The name's kind, and its folder if it has one."""
    kind = kind_of(name)
    return kind, name[: max(name.rfind("/"), name.rfind("\\")) + 1] if kind == FILES else ""


def written(names: Iterable[str]) -> str:
    """Every path is whole, since a model copies one more reliably than it joins one."""
    lines, heading = [], None
    for (kind, _), group in groupby(sorted((line_of(name), name) for name in names), lambda pair: pair[0]):
        if kind != heading:
            lines.append(_HEADINGS[heading := kind])
        lines.append(" ".join(f'"{name}"' if " " in name else name for _, name in group))
    return "\n".join(lines)


def read(text: str) -> tuple[str, ...]:
    """The names in a written index, in its order. A plain list with spaces between is read too."""
    lines = (line for line in text.split("\n") if line.strip() not in _HEADINGS)
    return tuple(quoted or bare for line in lines for quoted, bare in _NAME.findall(line))
