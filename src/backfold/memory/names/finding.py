"""Finding the names in a text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from backfold.memory.names.junk import is_junk, is_plumbing, without_noise
from backfold.memory.names.writing import FILES, kind_of

SHORTEST, _LONGEST = 4, 200
_READ = 60_000  # characters read from each end of a huge text

_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # prose in these scripts touches a name
_MARKS = r"\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # \w leaves out accents and vowel signs
_PIECE = rf"[\w{_MARKS}.@~$+-]"
_SPACED = rf"{_PIECE}++(?: (?:\(\w++\)|\w{_PIECE}*+)){{0,4}}"  # such as Program Files (x86)

_URL = re.compile(r"\b(?:https?|wss?|s3|gs)://[^\s\"'`<>()\[\]{}\\|\u2018-\u2026\u3000-\u303f\uff00-\uffef]+")
_WINDOWS = re.compile(
    rf"(?<![\w\\])(?:[A-Za-z]:|%\w{{1,30}}%|\\\\[\w.-]{{2,60}}+)(\\\\?)(?:{_SPACED}\1(?!\\)){{0,30}}+{_PIECE}++"
)
_BACKSLASHED = re.compile(rf"(?<!{_PIECE})(?<!\\){_PIECE}++(\\\\?){_PIECE}++(?:\1{_PIECE}++){{0,30}}+")
_ESCAPE = re.compile(r"\\+(?:u[\dA-Fa-f]{4}|x[\dA-Fa-f]{2}|[0-7]{3}|[nrt]|[bdswfv](?![a-z]{2}))?")
# Only quotes, or the ends of the text, show where a path with spaces ends.
_QUOTED_PATH = re.compile(rf"(?:^|(?<=[\"'`]))(?:~|\.\.?|[A-Za-z]:)?(?:[/\\]{_SPACED}){{2,30}}+(?=[\"'`]|\Z)")
_WIDE = re.compile(rf"[\w{_MARKS}.~/-]+")
_WIDE_NAME = re.compile(
    rf"(?:[{_UNSPACED}]++(?=[A-Za-z]|\.?/[A-Za-z]+/))?+"  # prose before the name
    rf"(.*\.[A-Za-z][A-Za-z\d]{{0,4}}(?![A-Za-z\d_/-])|~?/.*/.*|\w{{1,12}}_\w{{1,12}}$)"
)
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
# Brackets and signs belong to a path only where a web framework's routes have them.
_RUN = re.compile(
    rf"(?:[#$…]|[}}*)](?=/)|(?<=[a-z])>(?=/))?(?:[\w{_MARKS}@~./-]++|(?<=/)(?:\[{{1,2}}[\w.]{{1,40}}\]{{1,2}}|\([\w-]{{1,40}}\)(?=/)|[$+](?=\w)))++…?"
)
_SHAPED = re.compile(
    r"[^\W_][_/.@-]+\w|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]\d|\d[A-Za-z]|^_|^\d{5,}$|^#\d+$|^\.[a-z]+(?:rc|ignore)$|^\.env$"
)
_WORDS = re.compile(
    r"[^\W\d_][^\W\dA-Z_]*+(?:[-/](?:[^\W\d_][^\W\dA-Z_]*+|[A-Z]++))++|[A-Z]++(?:[-/][A-Za-z][a-z]*+|[-/][A-Z]++)++"
)
_ALTERNATIVES = re.compile(r"[a-z]*+[A-Z][A-Za-z]*+/[a-z]*+[A-Z][A-Za-z]*+")
_QUOTED = re.compile(r"[\"'`]([\w/-]{4,80})[\"'`]")
_HIDDEN = re.compile(r"\.(?:\w+_(?:cache|history|profile|aliases)|DS_Store)$")
_LINE_NUMBER = re.compile(r"(?<=\.[a-z])([a-z]{0,4})-\d+-.*")  # grep's context lines


def names_in(text: str) -> list[str]:
    return list(counts_in(text))


def counts_in(text: str, *, command: bool = False) -> Counter[str]:
    """Each name, and how often it occurs. In a `command`, joined words are a name even with no quotes."""
    if len(text) > 2 * _READ:  # cut at spaces, so that no name is
        text = f"{text[:_READ].rpartition(' ')[0]} {text[-_READ:].partition(' ')[2]}"
    counts: Counter[str] = Counter()
    rest = _without_whole_names(text, counts)
    apart = {*text.split("\n"), *_QUOTED.findall(text)}  # on a line of their own, as in a listing, or quoted
    for run, times in Counter(_RUN.findall(rest)).items():
        if len(run) < SHORTEST or not _SHAPED.search(run):
            continue
        if run.isidentifier():  # most are, and the rules for paths, prose and members pass them by
            counts[run] += times * (len(run) <= _LONGEST and not is_junk(run))
            continue
        for name in _trimmed(run):
            if not _is_name(name):
                continue
            if not (command or name in apart or run[-1] == "/") and _is_prose(name):
                continue
            counts[name] += times * (not is_plumbing(name))
            if "." in name and "@" not in name and kind_of(name) != FILES:  # members are used alone too
                for member in filter(_is_name, name.split(".")):
                    counts[member] += times * member.isidentifier()
    return +counts


def _without_whole_names(text: str, counts: Counter[str]) -> str:
    """Counts and takes out the names that a plain run of characters would cut: URLs, and unusual paths."""

    def take(name: str) -> str:
        if SHORTEST <= len(name) <= _LONGEST and not name.endswith("..."):
            counts[name.rstrip(".,:;!?*$")] += 1
        return " "

    def spaced(path: re.Match[str]) -> str:
        return take(path[0]) if " " in path[0] and _is_one_path(path[0]) else path[0]

    def relative(path: re.Match[str]) -> str:
        name = path[0].replace("\\\\", "\\")
        pieces = name.rstrip(".").split("\\")
        escapes = all(piece[:1] in "nrtux" for piece in pieces[1:]) and path[0] != text
        is_file = re.search(r"\w\.[A-Za-z]\w{0,6}$", pieces[-1])
        return take(name) if is_file and not escapes and min(map(len, pieces[1:])) > 1 else path[0]

    def wide(run: re.Match[str]) -> str:
        found = _IS_UNSPACED.search(run[0]) and _WIDE_NAME.match(run[0][:_LONGEST])
        if found and _IS_UNSPACED.search(found[1]) and not re.search(rf"\.[A-Za-z]+[{_UNSPACED}]", found[1]):
            return take(found[1]) + run[0][found.end() :]
        return run[0]

    rest = _URL.sub(lambda url: take(url[0]), text) if "://" in text else text
    rest = without_noise(rest)
    if " " in rest and ("/" in rest or "\\" in rest):
        rest = _QUOTED_PATH.sub(spaced, rest)
    if "\\" in rest:
        rest = _WINDOWS.sub(
            lambda path: path[0] if _is_escape(path[0]) else take(path[0].replace(path[1], "\\")), rest
        )
        rest = _ESCAPE.sub(" ", _BACKSLASHED.sub(relative, rest))
    if not rest.isascii() and _IS_UNSPACED.search(rest):
        rest = _IS_UNSPACED.sub(" ", _WIDE.sub(wide, rest))
    return rest


def _is_prose(name: str) -> bool:
    """Prose joins words too, as in "built-in", "and/or" and "macOS/Linux"."""
    if "-" not in name and "/" not in name:
        return False
    return bool(_ALTERNATIVES.fullmatch(name) or (name.count("/") < 2 and _WORDS.fullmatch(name)))


def _is_one_path(text: str) -> bool:
    """A program's path with its arguments, or a path and a remark, looks much the same."""
    first = text.partition(" ")[0]
    return not re.search(r"\.\w+$|\bs?bin/[^/]*$", first) and bool(
        re.search(r" [^ ]*(?:[/\\]|\.\w{1,5}$)", text)
    )


def _is_escape(path: str) -> bool:
    """Whether this is the likes of `for x in y:\\n`, and no drive."""
    return path[0].islower() and path[1] == ":" and path[3] in "nrt"


def _trimmed(run: str) -> Iterator[str]:
    """The run without the punctuation around it. Nothing, if an ellipsis shows that it was cut."""
    if "…" in run or (run.endswith("...") and not run.endswith("/...")) or run.startswith(".../"):
        return
    if run[0] in "}*)>":  # the start of the path is a variable or a pattern
        run = run[2:]
    if "-" in run:
        run = _LINE_NUMBER.sub(r"\1", run)
    if run.startswith(("a/", "b/")):  # a diff's two sides
        run = run[2:]
    if run.endswith("/..."):  # Go's pattern for the packages under a folder
        yield run
        return
    for name in re.split(r"(?<!/)\.{2,}(?![./])", run) if ".." in run else [run]:  # a range, a spread
        name = name.rstrip("./-@").lstrip("-")
        if name.startswith(("//", "$/")) or (name.startswith("$") and "/" not in name):
            name = name.lstrip("/$")
        if name.startswith("#") and not re.fullmatch(r"#(?:[A-Z-]*\d[A-Z\d-]*|[\dA-Fa-f]+)", name):
            name = name[1:]
        # A member that follows a call has no use for its dot, and a hidden file has.
        is_member = name[:1] == "." and "/" not in name and ("_" in name or not name.islower())
        yield name[1:] if is_member and not _HIDDEN.match(name) else name


def _is_name(name: str) -> bool:
    return SHORTEST <= len(name) <= _LONGEST and bool(_SHAPED.search(name)) and not is_junk(name)
