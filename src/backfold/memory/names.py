"""Finds the names in a text or a message: paths, symbols, ids and URLs, without junk such as checksums.

`index.py` chooses the ones that the memory text lists.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from msgspec import Struct

from backfold.memory.voices import without_injected
from backfold.providers.message import Part
from backfold.text import regex
from backfold.transcript.transcript import Entry

SHORTEST = 4  # characters in a name
_LONGEST = 200

# Kinds of names

FILES, SYMBOLS, IDS, URLS = range(4)

# When a name has no folder, only its ending tells a file from a dotted symbol.
# fmt: off
_FILE_ENDINGS = frozenset({
    "bat", "c", "cc", "cfg", "cjs", "conf", "cpp", "cs", "csproj", "css", "csv", "dart", "db", "dll", "docx",
    "env", "ex", "exe", "exs", "gif", "gitignore", "go", "gradle", "gz", "h", "hpp", "hs", "html", "ini",
    "ipynb", "jar", "java", "jpeg", "jpg", "js", "json", "jsonl", "jsx", "kt", "lock", "log", "lua", "md",
    "mdx", "mjs", "mod", "pdf", "php", "png", "pptx", "proto", "ps1", "py", "pyi", "rb", "rs", "rst", "scala",
    "scss", "sh", "sln", "sql", "svelte", "svg", "swift", "tar", "tex", "tf", "tgz", "toml", "ts", "tsv",
    "tsx", "txt", "vue", "xlsx", "xml", "yaml", "yml", "zip",
})
# fmt: on
_NOT_FILES = ("console.log", "process.env", "import.meta.env", "Node.js", "Next.js", "Vue.js")
# These two are not joined, because a search is several times as fast if its pattern starts with a class.
_ID_START = regex(r"[#\d]|[\da-f]{7,}$|[A-Z]+\d+[A-Z][A-Z\d]*$")
_ID_DIGITS = regex(r"\d(?:\d\d|(?<=-\d)|[A-Za-z]+\d+[A-Za-z]+\d)")


def kind_of(name: str) -> int:
    if "/" in name or "\\" in name:
        return URLS if "://" in name else FILES
    _, dot, ending = name.rpartition(".")
    if dot and ending.lower() in _FILE_ENDINGS and not ending.istitle() and name not in _NOT_FILES:
        return FILES
    if _ID_START.match(name) or _ID_DIGITS.search(name) or "@" in name[1:]:
        return IDS
    return SYMBOLS


# Junk

# This junk is known only by the text around it. A pattern is tried only on the lines that contain its sign.
_NOISE = tuple(
    (sign, regex(pattern))
    for sign, pattern in (
        ("[", r"(?:\x1b|\\(?:x1[bB]|u001[bB]|033|e))\[[\d;?]{0,20}[A-Za-z]"),  # terminal colours
        ("#", r"(?:olou?r|ackground|fill|stroke|order[:-]|solid|hadow)[^\n#]{0,30}#[\dA-Fa-f]{3,8}\b"),
        ("sha", r"sha(?:1|256|384|512)[-:=][\w+/=-]{20,}"),  # checksums in lock files
        ("base64,", r"base64,[\w+/=]+"),
        ("index ", r"index [\da-f]{7,40}\.\.[\da-f]{7,40}(?: \d{6})?"),  # a diff's blobs
        (" mode ", r" mode 1\d{5}\b"),
        ("s/", r"(?<=['\"])[\d,$]*s/[^\n'\"]{1,200}/[gI]?(?=['\";])"),  # sed's s/old/new/
        ("</", r"</[\w:-]{1,60}>"),  # a closing tag
        ("rw", r"[-dl][-rwxsStT]{9}[@+.]? +\d+ +\S{1,40} +\S{1,40} +\d+"),  # modes and sizes from ls -l
        ("{", r"^[\s\d→|]{0,16}+[.#][A-Za-z][\w .#:>,-]{0,200}+\{"),  # a CSS selector
        ("class", r"\bclass(?:Name)?=\\?[\"'][\w :/.%\[\]-]{1,400}+"),
        (' d="M', r' d="M[^"]{1,5000}+'),  # a path in SVG
        ("Chunk ID", r"Chunk ID: \w+"),  # the id that a shell tool gives each output
    )
)
_SHORT_BASE64, _LONG_BASE64 = 16, 48  # characters; a short one must have a sign that an id lacks
_MAYBE_BASE64 = regex(rf"(?<![A-Za-z\d+/])[A-Za-z\d+/]{{{_SHORT_BASE64},}}+={{0,2}}", re.ASCII)
_CASE_CHANGE = regex(r"[a-z][A-Z\d]|\d[A-Za-z]|[A-Z]\d")
_CSS_SIZE = r"(?:\d{1,3}(?:\.5|/\d{1,2})?|\d?x[sl]|sm|md|lg|px|auto|full|none|screen)"
_JUNK = regex(
    # Utility classes of CSS.
    r"(?:[mp][trblxyse]?|[whz]|(?:min|max)-[wh]|gap|space|inset|top|left|right|bottom|size|col|row|grid|flex"
    r"|text|bg|border|ring|rounded|shadow|opacity|leading|tracking|font|duration|delay|translate|scale|rotate"
    r"|divide|outline|line-clamp|from|via|to|fill|stroke|placeholder|accent|fs|fw|g[xy]?)"
    rf"(?:-[a-z]+){{0,2}}-{_CSS_SIZE}(?:/\d+)?"
    r"|(?:bg|text|font|flex|items|justify|align|border|overflow|cursor|transition|whitespace|d)"
    r"-(?:white|black|center|left|right|start|end|between|bold|semibold|medium|mono|col|row|wrap|nowrap"
    r"|hidden|pointer|colors|all|base|flex|block|muted|primary|secondary|transparent|radius|color|[trblxy])"
    r"|#(?![A-F]\d{5}$)(?=\d*[A-Fa-f]|0)(?:[\dA-Fa-f]{3}|[\dA-Fa-f]{6}|[\da-f]{8})"  # a colour
    r"|[\da-f]{56,}|0x[\dA-Fa-f]{8,}"  # a checksum, an address in memory
    r"|\d+(?:\.\d+|-\d{1,3})?(?:[a-z]{1,3}|[KMGT]i?B?|-[a-z]+)|\d+\.\d+(?:e-?\d+)?|[1-9]\d?0{3,}"  # amounts
    r"|\d{4}-\d\d(?:-\d\d(?:T[\d.Z-]*)?)?|\d{1,4}(?:[/-]\d{1,4}|/\d\d?/\d{1,4})|[\d.]+Z"  # a date, a range
    r"|(?:[A-Za-z]\.)+[A-Za-z]|[\W_]+|\w/--.*"  # e.g., signs alone, and -c/--config
)
# A name such as `lines.push` or `self.total` says no more than its parts do, so only the parts are counted.
_COMMON_MEMBER = regex(
    r"[a-z]\w*\.(?:length|push|map|filter|forEach|slice|splice|includes|some|every|has|find|findIndex|indexOf"
    r"|sort|trim|split|replace|substring|toString|toFixed|toLowerCase|append|[lr]?strip|(?:start|end)s[Ww]ith)"
    r"|[a-z]\.[A-Za-z]{6,}|(?:self|this)\.[\w.]+"
)
# A model knows what a language and its library define, so none of that needs listing.
_BUILT_IN = regex(
    r"(?:Math|JSON|Object|Array|Number|String|Promise|Date|console|document|os|sys|fs|re|fmt|strings|filepath"
    r"|bytes|errors|time|json|path|assert|t)\.\w+|process\.(?!env\.)[\w.]+|__[a-z]+__"
    r"|(?:Assertion|Attribute|Import|Index|Key|Name|Runtime|Syntax|Type|Value)Error|UTF-8|utf-8"
    r"|forEach|indexOf|findIndex|(?:start|end)sWith|to(?:String|Fixed|(?:Lower|Upper)Case|Be\w*|Equal|Contain)"
    r"|parse(?:Int|Float)|(?:set|clear)(?:Timeout|Interval)|(?:add|remove)EventListener|querySelector(?:All)?"
    r"|getElementById|classList|preventDefault|assert[A-Z]\w+"
)


def is_built_in(name: str) -> bool:
    return bool(_BUILT_IN.fullmatch(name)) and kind_of(name) != FILES


def _is_base64(run: str) -> bool:
    """Base64 is longer than an id, and changes between cases and digits more often than a path or symbol."""
    if len(run) < _LONG_BASE64 and "+" not in run and run[-1] != "=":
        return False
    sample = run[:200]
    return not run.islower() and len(_CASE_CHANGE.findall(sample)) > len(sample) / 5


# The names in a word

_READ_FROM_EACH_END = 60_000  # characters of a huge text
_REMEMBERED = 50_000  # words
_PROSE = " "  # marks a name that may be prose; no name starts with it

# Thai, Japanese, Chinese and Korean prose may touch a name, with no space between.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_MARKS = r"\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # accents and vowel signs, which \w leaves out
_CHAR = rf"[\w{_MARKS}.@~$+-]"  # a character of a file's or a folder's name
_SPACED = rf"{_CHAR}++(?: (?:\(\w++\)|\w{_CHAR}*+)){{0,4}}"  # such as Program Files (x86)

_URL = regex(r"\b(?:https?|wss?|s3|gs)://[^\s\"'`<>()\[\]{}\\|\u2018-\u2026\u3000-\u303f\uff00-\uffef]+")
_WINDOWS_PATH = regex(
    rf"(?<![\w\\])(?:[A-Za-z]:|%\w{{1,30}}%|\\\\[\w.-]{{2,60}}+)(\\\\?)(?:{_SPACED}\1(?!\\)){{0,30}}+{_CHAR}++"
)
_BACKSLASHED_PATH = regex(rf"(?<!{_CHAR})(?<!\\){_CHAR}++(\\\\?){_CHAR}++(?:\1{_CHAR}++){{0,30}}+")
_ESCAPE = regex(r"\\+(?:u[\dA-Fa-f]{4}|x[\dA-Fa-f]{2}|[0-7]{3}|[nrt]|[bdswfv](?![a-z]{2}))?")
# Only quotes, or the ends of the text, show where a path with spaces ends.
_QUOTED_PATH = regex(rf"[\"'`]((?:~|\.\.?|[A-Za-z]:)?(?:[/\\]{_SPACED}){{2,30}}+)(?=[\"'`]|\Z)")
_UNSPACED_RUN = regex(rf"[\w{_MARKS}.~/-]+")
_UNSPACED_NAME = regex(
    rf"(?:[{_UNSPACED}]++(?=[A-Za-z]|\.?/[A-Za-z]+/))?+"  # prose before the name
    rf"(.*\.[A-Za-z][A-Za-z\d]{{0,4}}(?![A-Za-z\d_/-])|~?/.*/.*|\w{{1,12}}_\w{{1,12}}$)"
)
_IS_UNSPACED = regex(f"[{_UNSPACED}]")
# A run of characters that may be a name. It takes in brackets and signs only where the routes of web
# frameworks have them, as in app/[slug]/page.tsx.
_RUN = regex(
    r"((?:[#$…]|[}*)](?=/)|(?<=[a-z])>(?=/))?"
    rf"(?:[a-zA-Z\w{_MARKS}@~./-]++"
    r"|(?<=/)(?:\[{1,2}[\w.]{1,40}\]{1,2}|\([\w-]{1,40}\)(?=/)|[$+](?=\w)))++…?)"
)
# A name has something that a plain word lacks: inner punctuation, a capital in the middle, or a digit.
_NAME_SHAPE = regex(
    r"[^\W_][_/.@-]+\w|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]\d|\d[A-Za-z]|^_|^\d{5,}$|^#\d+$|^\.[a-z]+(?:rc|ignore)$|^\.env$"
)
_JOINED_WORDS = regex(
    r"[^\W\d_][^\W\dA-Z_]*+(?:[-/](?:[^\W\d_][^\W\dA-Z_]*+|[A-Z]++))++|[A-Z]++(?:[-/][A-Za-z][a-z]*+|[-/][A-Z]++)++"
)
_ALTERNATIVES = regex(r"[a-z]*+[A-Z][A-Za-z]*+/[a-z]*+[A-Z][A-Za-z]*+")
_QUOTED_WORDS = regex(r"[\"'`]([\w/-]{4,80})[\"'`]")
_HIDDEN_FILE = regex(r"\.(?:\w+_(?:cache|history|profile|aliases)|DS_Store)$")
_GREP_CONTEXT = regex(r"(?<=\.[a-z])([a-z]{0,4})-\d+-.*")  # as in cart.py-12-pass


def _set_apart(text: str) -> set[str]:
    return {*text.split("\n"), *_QUOTED_WORDS.findall(text)}


def _names_in_word(in_run: Callable[[str], tuple[str, ...]], word: str) -> tuple[str, ...]:
    """A word is whatever stands between two spaces, such as `load(cart.items),`."""
    if word.isalnum() and len(word) < _LONG_BASE64 and word.isascii():
        return in_run(word)
    if len(word) >= _SHORT_BASE64:
        word = _MAYBE_BASE64.sub(lambda run: " " if _is_base64(run[0]) else run[0], word)
    return tuple(chain.from_iterable(map(in_run, _RUN.findall(word))))


def _names_in_run(run: str) -> tuple[str, ...]:
    is_plain_word = run.isalpha() and run[1:].islower()  # Most runs are, and this test is the quickest.
    if is_plain_word or len(run) < SHORTEST or not _NAME_SHAPE.search(run):
        return ()
    if run.isidentifier():  # An identifier needs none of the slower rules below.
        return (run,) if len(run) <= _LONGEST and not _JUNK.fullmatch(run) else ()
    found = []
    for name in filter(_is_name, _trimmed(run)):
        if not _COMMON_MEMBER.fullmatch(name):
            found.append(_PROSE + name if not run.endswith("/") and _is_prose(name) else name)
        found += _members(name)
    return tuple(found)


def _unusual_names(text: str) -> tuple[list[str], str]:
    """Returns the names that `_RUN` would split, and the text without them and without noise.

    They are URLs, and paths that have spaces, backslashes or a script such as Chinese.
    """
    taken: list[str] = []

    def take(name: str) -> str:
        if SHORTEST <= len(name) <= _LONGEST and not name.endswith("..."):
            taken.append(name.rstrip(".,:;!?*$"))
        return " "

    def take_spaced(quoted: re.Match[str]) -> str:
        quote, path = quoted[0][0], quoted[1]
        return quote + take(path) if " " in path and _is_one_path(path) else quoted[0]

    def take_windows(path: re.Match[str]) -> str:
        return path[0] if _is_escape(path[0]) else take(path[0].replace(path[1], "\\"))

    def take_backslashed(path: re.Match[str]) -> str:
        name = path[0].replace("\\\\", "\\")
        pieces = name.rstrip(".").split("\\")
        only_escapes = all(piece[:1] in "nrtux" for piece in pieces[1:]) and path[0] != text
        is_file = re.search(r"\w\.[A-Za-z]\w{0,6}$", pieces[-1])
        if is_file and not only_escapes and min(map(len, pieces[1:])) > 1:
            return take(name)
        return path[0]

    def take_unspaced(run: re.Match[str]) -> str:
        found = _IS_UNSPACED.search(run[0]) and _UNSPACED_NAME.match(run[0][:_LONGEST])
        if found and _IS_UNSPACED.search(found[1]) and not re.search(rf"\.[A-Za-z]+[{_UNSPACED}]", found[1]):
            return take(found[1]) + run[0][found.end() :]
        return run[0]

    rest = _replaced(text, "://", _URL, lambda url: take(url[0]))
    for sign, noise in _NOISE:
        if sign in rest:
            rest = _replaced(rest, sign, noise, " ")
    if " " in rest and ("/" in rest or "\\" in rest):
        rest = _QUOTED_PATH.sub(take_spaced, f'"{rest}')[1:]
    if "\\" in rest:
        rest = _replaced(rest, "\\", _WINDOWS_PATH, take_windows)
        rest = _replaced(rest, "\\", _BACKSLASHED_PATH, take_backslashed, " ")
        rest = _ESCAPE.sub(" ", rest)
    if not rest.isascii() and _IS_UNSPACED.search(rest):
        rest = _UNSPACED_RUN.sub(take_unspaced, rest)
        rest = _IS_UNSPACED.sub(" ", rest)
    return list(filter(None, taken)), rest


def _replaced(
    text: str,
    sign: str,
    pattern: re.Pattern[str],
    by: str | Callable[[re.Match[str]], str],
    apart: str = "\n",
) -> str:
    """Replaces a pattern, but searches only the lines that contain its sign, which is many times as quick."""
    if sign not in text:
        return text
    return apart.join([pattern.sub(by, one) if sign in one else one for one in text.split(apart)])


def _is_one_path(text: str) -> bool:
    """Tells one path that has spaces from a path that is followed by arguments or by a remark."""
    first_word = text.partition(" ")[0]
    if re.search(r"\.\w+$|\bs?bin/[^/]*$", first_word):  # It is a whole file or program already.
        return False
    return bool(re.search(r" [^ ]*(?:[/\\]|\.\w{1,5}$)", text))


def _is_escape(path: str) -> bool:
    """Whether a drive is really the end of a line of code, as in `for x in y:\\n`."""
    return path[0].islower() and path[1] == ":" and path[3] in "nrt"


def _trimmed(run: str) -> list[str]:
    """Returns the candidates in a run, without punctuation. A run that an ellipsis cut short has none."""
    if "…" in run or (run.endswith("...") and not run.endswith("/...")) or run.startswith(".../"):
        return []
    if run[0] in "}*)>":  # The path started with a variable or a pattern.
        run = run[2:]
    if "-" in run and "." in run:
        run = _GREP_CONTEXT.sub(r"\1", run)
    if run.startswith(("a/", "b/")):  # A diff names its two sides so.
        run = run[2:]
    if run.endswith("/..."):  # Go writes this for all the packages under a folder.
        return [run]
    if ".." in run:  # A range, such as main..topic, holds two names.
        return [_without_punctuation(name) for name in re.split(r"(?<!/)\.{2,}(?![./])", run)]
    return [_without_punctuation(run)]


def _without_punctuation(name: str) -> str:
    name = name.rstrip("./-@").lstrip("-")
    if name.startswith(("//", "$/")) or (name.startswith("$") and "/" not in name):
        name = name.lstrip("/$")
    if name.startswith("#") and not re.fullmatch(r"#(?:[A-Z-]*\d[A-Z\d-]*|[\dA-Fa-f]+)", name):
        name = name[1:]
    # The member in `load().base_commit` loses its dot, but a hidden file keeps it.
    is_member = name.startswith(".") and "/" not in name and ("_" in name or not name.islower())
    return name[1:] if is_member and not _HIDDEN_FILE.match(name) else name


def _is_name(name: str) -> bool:
    return SHORTEST <= len(name) <= _LONGEST and bool(_NAME_SHAPE.search(name)) and not _JUNK.fullmatch(name)


def _is_prose(name: str) -> bool:
    """Prose joins words too, as in "built-in", "and/or" and "macOS/Linux"."""
    if "-" not in name and "/" not in name:
        return False
    return bool(_ALTERNATIVES.fullmatch(name) or (name.count("/") < 2 and _JOINED_WORDS.fullmatch(name)))


def _members(name: str) -> list[str]:
    """Returns the parts of a dotted symbol that are names too, because code also uses them alone."""
    if "." not in name or "@" in name or kind_of(name) == FILES:
        return []
    return [member for member in name.split(".") if member.isidentifier() and _is_name(member)]


# The names in a text, and in a message

_SHORT_ARGUMENT = 400  # characters
_LARGEST_JSON = 1_000_000  # characters; a larger text is not parsed


class Use(Struct, frozen=True, gc=False):
    """How a name was used, in one part or in many. The fields are whole numbers, which store compactly."""

    calls: int = 0  # calls that had it
    aimed: int = 0  # calls that had it in a short argument, such as a path or a command
    mentions: int = 0  # other parts that had it
    repeats: int = 0  # further occurrences in the same part
    salience: int = 0  # the highest `salience_among` the names of a part that had it
    last: int = 0  # the tally's clock when it was last seen

    def then(self, later: Use, clock: int) -> Use:
        """Adds a later use, which was seen at `clock`."""
        return Use(
            self.calls + later.calls,
            self.aimed + later.aimed,
            self.mentions + later.mentions,
            self.repeats + later.repeats,
            max(self.salience, later.salience),
            clock,
        )


MessageUses = list[dict[str, Use]]  # by part, and then by name


def salience_among(names: int) -> int:
    """A name stands out more among a few names than among hundreds. Each doubling takes one point off."""
    return max(0, 12 - (names + 3).bit_length())


class Finder:
    """Finds names. A conversation uses the same words again and again, so each is looked at only once."""

    def __init__(self) -> None:
        in_run = lru_cache(_REMEMBERED)(_names_in_run)
        self._in_word = lru_cache(_REMEMBERED)(partial(_names_in_word, in_run))

    def counts_in(self, text: str, *, command: bool = False) -> Counter[str]:
        """Counts each name in the text.

        Joined words, such as "coding-agent", are taken for prose unless they are quoted, fill a line, end
        with a slash, or stand in a `command`.
        """
        if len(text) > 2 * _READ_FROM_EACH_END:
            # The cuts fall on spaces, so that no name is split.
            start = text[:_READ_FROM_EACH_END].rpartition(" ")[0]
            end = text[-_READ_FROM_EACH_END:].partition(" ")[2]
            text = f"{start} {end}"
        unusual, rest = _unusual_names(text)
        counts = Counter(chain(unusual, chain.from_iterable(map(self._in_word, rest.split()))))
        set_apart: set[str] = set()
        for marked in [name for name in counts if name[0] == _PROSE]:
            name, times = marked[1:], counts.pop(marked)
            if command or name in (set_apart := set_apart or _set_apart(text)):
                counts[name] += times
        return counts

    def uses_in(self, entry: Entry) -> MessageUses:
        """How each part of a message uses each of its names. An entry that has been `shown` knows already."""
        return entry.names or [self._uses_in(part, entry.message.role) for part in entry.message.parts]

    def shown(self, entries: Iterable[Entry]) -> set[str]:
        """The names that the messages show. Those in reasoning are left out, since a view may drop that."""
        found: set[str] = set()
        for entry in entries:
            entry.names = self.uses_in(entry)
            for part, uses in zip(entry.message.parts, entry.names, strict=True):
                if part.kind != "reasoning":
                    found.update(uses)
        return found

    def _uses_in(self, part: Part, role: str) -> dict[str, Use]:
        is_call = part.kind == "call"
        counts: dict[str, int] = {}
        aimed: set[str] = set()
        whole = without_injected(part, role)
        # A result's JSON keys are read too, because records are often listed under their ids.
        may_be_json = part.kind in ("call", "result", "other")
        for text in strings(whole, keys=part.kind == "result") if may_be_json else [whole]:
            if is_call and len(text) <= _SHORT_ARGUMENT and "\n" not in text:
                found = self.counts_in(text, command=not text[:1].isupper())  # A capital starts a sentence.
                aimed.update(found)
            else:
                found = self.counts_in(text)
            for name, times in found.items():
                counts[name] = counts.get(name, 0) + times
        calls, mentions = (1, 0) if is_call else (0, 1)
        salience = salience_among(len(counts))
        return {
            name: Use(calls, 1 if name in aimed else 0, mentions, times - 1, salience)
            for name, times in counts.items()
        }


def names_in(text: str) -> list[str]:
    return list(Finder().counts_in(text))


def strings(text: str, *, keys: bool = False) -> list[str]:
    """Returns the unescaped values in a JSON text. Any other text is returned whole."""

    def walk(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            if keys:
                yield from value
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                yield from walk(item)
        elif isinstance(value, str | int) and not isinstance(value, bool):
            yield str(value)

    if not text.startswith(("{", "[")) or len(text) >= _LARGEST_JSON:
        return [text]
    try:
        return list(walk(json.loads(text)))
    except (ValueError, RecursionError):
        return [text]


def with_pieces(names: Iterable[str]) -> Iterator[str]:
    """Yields each name with its starts and ends: whoever sees `src/cart.py` also sees `src` and `cart.py`."""
    for name in names:
        yield name
        if "/" in name:
            separator = "/"
        elif "\\" in name:
            separator = "\\"
        else:
            separator = "."
        at = name.find(separator)
        while at >= 0:
            yield from (name[:at], name[at + 1 :])
            at = name.find(separator, at + 1)
