"""The index of names in the memory text: the paths, symbols, ids and URLs that the agent may need again.

1. `names_in` finds the names in a text, without junk such as checksums and CSS classes. `found_in` does that
   for a whole message, and records how it uses each name.
2. `tally` adds up the uses in the folded messages, and ranks the names by their tokens and their odds of
   being used again. It is slow, so it runs in the background, beside the summary.
3. `index` chooses the best names that the view does not show. It runs as the fold lands, so it is quick.
4. `written` lays them out as text, which `read` reads back.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import exp, log, log1p
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from backfold.memory.voices import without_injected
from backfold.providers.message import Part
from backfold.text import Count, regex
from backfold.transcript.transcript import Entry

_SHORTEST = 4  # characters in a name
_LONGEST = 200

# Kinds of names

_FILES, _SYMBOLS, _IDS, _URLS = range(4)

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


def _kind_of(name: str) -> int:
    if "/" in name or "\\" in name:
        return _URLS if "://" in name else _FILES
    _, dot, ending = name.rpartition(".")
    if dot and ending.lower() in _FILE_ENDINGS and not ending.istitle() and name not in _NOT_FILES:
        return _FILES
    if _ID_START.match(name) or _ID_DIGITS.search(name) or "@" in name[1:]:
        return _IDS
    return _SYMBOLS


# Junk

# This junk is known only by the text around it. A pattern is tried only if the text contains its sign.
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
        ("{", r"(?m)^[\s\d→|]{0,16}+[.#][A-Za-z][\w .#:>,-]{0,200}+\{"),  # a CSS selector
        ("class", r"\bclass(?:Name)?=\\?[\"'][\w :/.%\[\]-]{1,400}+"),
        (' d="M', r' d="M[^"]{1,5000}+'),  # a path in SVG
        ("Chunk ID", r"Chunk ID: \w+"),  # the id that a shell tool gives each output
    )
)
_MAYBE_BASE64 = regex(r"(?<![A-Za-z\d+/])[A-Za-z\d+/]{16,}+={0,2}", re.ASCII)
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


def _without_noise(text: str) -> str:
    for sign, noise in _NOISE:
        if sign in text:
            text = noise.sub(" ", text)
    return _MAYBE_BASE64.sub(lambda run: " " if _is_base64(run[0]) else run[0], text)


def _is_base64(run: str) -> bool:
    """Base64 is longer than an id, and changes between cases and digits more often than a path or symbol."""
    if len(run) < 48 and "+" not in run and run[-1] != "=":
        return False
    sample = run[:200]
    return not run.islower() and len(_CASE_CHANGE.findall(sample)) > len(sample) / 5


# The names in a text

_READ_FROM_EACH_END = 60_000  # characters of a huge text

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
    r"[ \t\n\"'`,;:=]*+"  # No run starts with these, and skipping them here is quicker than trying each.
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


def names_in(text: str) -> list[str]:
    return list(_counts_in(text))


def _counts_in(text: str, *, command: bool = False) -> Counter[str]:
    """Counts each name in the text.

    Joined words, such as "coding-agent", are taken for prose unless they are quoted, fill a line, end with
    a slash, or stand in a `command`.
    """
    if len(text) > 2 * _READ_FROM_EACH_END:
        # The cuts fall on spaces, so that no name is split.
        start = text[:_READ_FROM_EACH_END].rpartition(" ")[0]
        end = text[-_READ_FROM_EACH_END:].partition(" ")[2]
        text = f"{start} {end}"
    counts: Counter[str] = Counter()
    rest = _take_unusual_names(text, counts)
    set_apart: set[str] = set()
    for run, times in Counter(_RUN.findall(rest)).items():
        is_plain_word = run.isalpha() and run[1:].islower()  # Most runs are, and this test is the quickest.
        if is_plain_word or len(run) < _SHORTEST or not _NAME_SHAPE.search(run):
            continue
        if run.isidentifier():  # An identifier needs none of the slower rules below.
            if len(run) <= _LONGEST and not _JUNK.fullmatch(run):
                counts[run] += times
            continue
        for name in filter(_is_name, _trimmed(run)):
            if not (command or run.endswith("/")) and _is_prose(name):
                set_apart = set_apart or {*text.split("\n"), *_QUOTED_WORDS.findall(text)}
                if name not in set_apart:
                    continue
            if not _COMMON_MEMBER.fullmatch(name):
                counts[name] += times
            for member in _members(name):
                counts[member] += times
    return counts


def _take_unusual_names(text: str, counts: Counter[str]) -> str:
    """Counts the names that `_RUN` would split, and returns the text without them and without noise.

    They are URLs, and paths that have spaces, backslashes or a script such as Chinese.
    """

    def take(name: str) -> str:
        if _SHORTEST <= len(name) <= _LONGEST and not name.endswith("..."):
            counts[name.rstrip(".,:;!?*$")] += 1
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

    rest = text
    if "://" in rest:
        rest = _URL.sub(lambda url: take(url[0]), rest)
    rest = _without_noise(rest)
    if " " in rest and ("/" in rest or "\\" in rest):
        rest = _QUOTED_PATH.sub(take_spaced, f'"{rest}')[1:]
    if "\\" in rest:
        rest = _WINDOWS_PATH.sub(take_windows, rest)
        rest = _BACKSLASHED_PATH.sub(take_backslashed, rest)
        rest = _ESCAPE.sub(" ", rest)
    if not rest.isascii() and _IS_UNSPACED.search(rest):
        rest = _UNSPACED_RUN.sub(take_unspaced, rest)
        rest = _IS_UNSPACED.sub(" ", rest)
    return rest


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
    return _SHORTEST <= len(name) <= _LONGEST and bool(_NAME_SHAPE.search(name)) and not _JUNK.fullmatch(name)


def _is_prose(name: str) -> bool:
    """Prose joins words too, as in "built-in", "and/or" and "macOS/Linux"."""
    if "-" not in name and "/" not in name:
        return False
    return bool(_ALTERNATIVES.fullmatch(name) or (name.count("/") < 2 and _JOINED_WORDS.fullmatch(name)))


def _members(name: str) -> list[str]:
    """Returns the parts of a dotted symbol that are names too, because code also uses them alone."""
    if "." not in name or "@" in name or _kind_of(name) == _FILES:
        return []
    return [member for member in name.split(".") if member.isidentifier() and _is_name(member)]


# The names in a message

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


def salience_among(names: int) -> int:
    """A name stands out more among a few names than among hundreds. Each doubling takes one point off."""
    return max(0, 12 - (names + 3).bit_length())


class MessageNames(NamedTuple):
    uses: list[tuple[str, Use]]
    shown: frozenset[str]  # This leaves out names in reasoning, because a view may drop the reasoning.


def found_in(entry: Entry) -> MessageNames:
    """Returns the names in a message, and caches them on its entry."""
    found: MessageNames = entry.names or _read_entry(entry)
    entry.names = found
    return found


def _read_entry(entry: Entry) -> MessageNames:
    uses: list[tuple[str, Use]] = []
    shown: set[str] = set()
    for part in entry.message.parts:
        in_part = _uses_in(part, entry.message.role)
        uses += in_part.items()
        if part.kind != "reasoning":
            shown.update(_with_pieces(in_part))
    return MessageNames(uses, frozenset(shown))


def _uses_in(part: Part, role: str) -> dict[str, Use]:
    is_call = part.kind == "call"
    counts: Counter[str] = Counter()
    aimed: set[str] = set()
    whole = without_injected(part, role)
    # A result's JSON keys are read too, because records are often listed under their ids.
    may_be_json = part.kind in ("call", "result", "other")
    texts = strings(whole, keys=part.kind == "result") if may_be_json else [whole]
    for text in texts:
        if is_call and len(text) <= _SHORT_ARGUMENT and "\n" not in text:
            found = _counts_in(text, command=not text[:1].isupper())  # A capital starts a sentence.
            aimed.update(found)
        else:
            found = _counts_in(text)
        counts.update(found)
    calls, mentions = (1, 0) if is_call else (0, 1)
    salience = salience_among(len(counts))
    return {
        name: Use(calls, 1 if name in aimed else 0, mentions, times - 1, salience)
        for name, times in counts.items()
    }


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


def _with_pieces(names: Iterable[str]) -> Iterator[str]:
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


# The odds of a name

# Each weight multiplies the feature of that name. `benchmarks/fit_names.py` fits such a table.
WEIGHTS = MappingProxyType(
    {
        "path": -0.3,
        "file": -0.7,
        "id": -1.0,
        "url": -1.4,
        "dots": -0.3,
        "joined words": -1.3,
        "called": 1.0,
        "aimed at a path": 0.9,
        "aimed at another name": 0.45,
        "mentions": 0.4,
        "repeats": 0.4,
        "salience": 0.2,
        "age": -0.8,
    }
)


def _odds_of(name: str, use: Use, clock: int) -> float:
    """How likely the agent is to use a name again. Only the ratio between two names' odds has a meaning."""
    return exp(sum([WEIGHTS[feature] * value for feature, value in features_of(name, use, clock).items()]))


def features_of(name: str, use: Use, clock: int) -> dict[str, float]:
    """Describes a name and its use in numbers. A feature that is left out is zero."""
    shape = _shape_of(name)
    return shape | {
        "called": min(use.calls, 1),
        "aimed at a path" if "path" in shape else "aimed at another name": log1p(use.aimed),
        "mentions": log1p(use.mentions),
        "repeats": log1p(use.repeats),
        "salience": use.salience,
        "age": log(10 + clock - use.last),
    }


def _shape_of(name: str) -> dict[str, float]:
    """A plain identifier has no feature, so the weights of the other shapes are relative to it."""
    kind = _kind_of(name)
    if kind == _FILES:
        return {"path": 1} if "/" in name or "\\" in name else {"file": 1}
    if kind != _SYMBOLS:
        return {"id": 1} if kind == _IDS else {"url": 1}
    if "." in name:
        return {"dots": 1 + name.count(".")}
    return {} if name.isidentifier() else {"joined words": 1}


# Tallying and ranking

_UNUSED = Use()
_AMONG_DOZENS = salience_among(64)
_INHERITED = Use(mentions=1, salience=8)  # This is assumed for a name in an index whose tally was lost.


class Tally(Struct):
    """The uses of each name so far. Each fold hands it to the next, so that a message is read only once."""

    uses: Mapping[str, Use] = field(default_factory=dict)
    clock: int = 0  # messages tallied

    # Only `index` needs these two, so they are not stored.
    ranked: Sequence[tuple[str, float]] = ()  # the best names first, each with its tokens
    inner: Mapping[str, Collection[str]] = field(default_factory=dict)  # the ranked names inside each name

    # A stored tally is loaded by this on demand, because it is large and only the next fold needs it.
    unread: Callable[[], Tally] | None = None

    def read(self) -> Tally:
        """Returns a loaded copy, because the conversation may release this tally while it is in use."""
        unread = self.unread
        return unread() if unread else replace(self)

    def release(self) -> None:
        self.uses, self.ranked, self.inner, self.unread = {}, (), {}, None


def tally(base: Tally, inherited: Iterable[str], entries: Sequence[Entry], share: int, count: Count) -> Tally:
    """Adds the entries that are being folded to `base`, and ranks the names for an index of `share` tokens.

    `inherited` holds the names of the previous index, which stand in for `base` if that is empty.
    """
    base = base.read()
    uses, clock = dict(base.uses or dict.fromkeys(inherited, _INHERITED)), base.clock
    for entry in entries:
        clock += 1
        # `found_in` would cache the names, which takes too much memory when a fold is huge.
        for name, use in (entry.names or _read_entry(entry)).uses:
            uses[name] = uses.get(name, _UNUSED).then(use, clock)
    odds = {name: _odds_of(name, use, clock) for name, use in uses.items()}

    # A rough order by length spares counting the tokens of every name. More names are ranked than can fit,
    # because `index` skips those that the view shows.
    rough = sorted(uses, key=lambda name: ((len(name) + 4) / odds[name], name))
    remembered = rough[: 300 + min(share, 15_000)]
    worthy = (name for name in rough if _is_worth_listing(name, uses[name]))
    candidates = list(islice(worthy, 300 + min(share, 5_000)))
    counted = dict(base.ranked)
    tokens = {name: counted.get(name) or _tokens_of(name, count) for name in candidates}
    inner = _inner_names(candidates)
    candidates.sort(key=lambda name: _price(name, inner.get(name, ()), tokens, odds))
    ranked = [(name, tokens[name]) for name in candidates]
    return Tally({name: uses[name] for name in remembered}, clock, ranked, inner)


def _is_worth_listing(name: str, use: Use) -> bool:
    """A name that came once among dozens is what a search or a listing happened to print."""
    if use.mentions + use.repeats <= 1 and use.salience <= _AMONG_DOZENS and not use.calls:
        return False
    return not _BUILT_IN.fullmatch(name) or _kind_of(name) == _FILES


def _price(name: str, inner: Sequence[str], tokens: Mapping[str, float], odds: Mapping[str, float]) -> float:
    """Returns the tokens that a name costs for each chance that it is used. The cheapest name is the best.

    A listed name replaces the names inside it, as `src/cart.py` does `cart.py`. Those that are cheaper are
    listed before it, so it pays only for the tokens that it adds. It gains the odds of the others.
    """
    own_price = tokens[name] / odds[name]
    cheaper = [piece for piece in inner if tokens[piece] / odds[piece] < own_price]
    gained = odds[name] + sum(odds[piece] for piece in inner if piece not in cheaper)
    already_paid = max((tokens[piece] for piece in cheaper), default=0)
    price = max(tokens[name] - already_paid, 1) / gained
    return max([price, *(tokens[piece] / odds[piece] for piece in cheaper)])


def _tokens_of(name: str, count: Count) -> float:
    """Counts four copies, because rounding each name up would waste a tenth of the index's share."""
    return max(count(f" {name}" * 4) - 0.5, 1) / 4


def _inner_names(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Maps each name that contains other names to those names."""
    known = set(names)
    lengths_by_start = defaultdict[str, set[int]](set)
    for name in names:
        lengths_by_start[name[:_SHORTEST]].add(len(name))
    found = {}
    for name in names:
        pieces = [
            name[at : at + length]
            for at in range(len(name) - _SHORTEST + 1)
            if (lengths := lengths_by_start.get(name[at : at + _SHORTEST]))
            for length in lengths
            if at + length <= len(name)
        ]
        if inner := known.intersection(pieces) - {name}:
            found[name] = tuple(sorted(inner))  # A set's order would differ between processes.
    return found


# Choosing


def most_tokens(tallied: Tally) -> int:
    """The tokens of an index that lists every name."""
    return round(sum(tokens + 1 for _, tokens in tallied.ranked)) + 4 * len(_HEADINGS)


def index(
    tallied: Tally, in_view: Iterable[Entry], known: Iterable[str], share: int, count: Count
) -> tuple[str, ...]:
    """Returns the best names that fit in `share` tokens, in the order in which they are written.

    A name is left out if it is `known`, if the view shows it, or if a chosen name contains it.
    """
    shown = set(_with_pieces(known))
    for entry in in_view:
        shown.update(found_in(entry).shown)
    chosen: dict[str, float] = {}  # the tokens of each name
    left = float(share)
    for name, tokens in tallied.ranked:
        if left < 2:
            break
        if name in shown:
            continue
        inner = tallied.inner.get(name, ())
        needed = tokens - sum(chosen.get(piece, 0) for piece in inner)
        if needed <= left:
            for piece in inner:
                chosen.pop(piece, None)
            shown.update(inner)
            chosen[name] = tokens
            left -= needed

    # Headings and line ends take room too, so the last names are dropped until the text fits.
    while chosen:
        text = written(chosen)
        excess = float(count(text) - share)
        if excess <= 0:
            return read(text)
        while chosen and excess > 0:
            _, tokens = chosen.popitem()
            excess -= max(tokens, 1)
    return ()


# The index as text

_HEADINGS = MappingProxyType(
    {_FILES: "Files and folders:", _SYMBOLS: "Symbols:", _IDS: "Ids:", _URLS: "URLs:"}
)
_WRITTEN_NAME = regex(r'"([^"\n]+)"|(\S+)')


def written(names: Iterable[str]) -> str:
    """Writes a heading for each kind of name, and a line for each folder.

    Every path is written in full, because a model copies a path more reliably than it joins one.
    """
    folders: dict[int, dict[str, list[str]]] = {}  # by kind
    for name in sorted(names):
        kind = _kind_of(name)
        folder = name[: max(name.rfind("/"), name.rfind("\\")) + 1] if kind == _FILES else ""
        folders.setdefault(kind, {}).setdefault(folder, []).append(f'"{name}"' if " " in name else name)
    lines = []
    for kind in sorted(folders):
        lines.append(_HEADINGS[kind])
        lines += (" ".join(group) for _, group in sorted(folders[kind].items()))
    return "\n".join(lines)


def read(text: str) -> tuple[str, ...]:
    """Returns the names in a written index, in its order. The headings may be missing."""
    lines = (line for line in text.split("\n") if line.strip() not in _HEADINGS.values())
    return tuple(quoted or bare for line in lines for quoted, bare in _WRITTEN_NAME.findall(line))
