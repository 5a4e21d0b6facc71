"""What has the look of a name, and is none."""

from __future__ import annotations

import re

# Junk that only its surroundings give away. Each pattern comes with a text that it cannot match without.
_NOISE = tuple(
    (sign, re.compile(pattern))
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
        ("Chunk ID", r"Chunk ID: \w+"),  # a shell tool numbers each output
    )
)
_ENCODED = re.compile(r"(?<![A-Za-z\d+/])[A-Za-z\d+/]{16,}+={0,2}", re.ASCII)
_TURN = re.compile(r"[a-z][A-Z\d]|\d[A-Za-z]|[A-Z]\d")
_STEP = r"(?:\d{1,3}(?:\.5|/\d{1,2})?|\d?x[sl]|sm|md|lg|px|auto|full|none|screen)"
_JUNK = re.compile(
    # Utility classes of CSS.
    r"(?:[mp][trblxyse]?|[whz]|(?:min|max)-[wh]|gap|space|inset|top|left|right|bottom|size|col|row|grid|flex"
    r"|text|bg|border|ring|rounded|shadow|opacity|leading|tracking|font|duration|delay|translate|scale|rotate"
    r"|divide|outline|line-clamp|from|via|to|fill|stroke|placeholder|accent|fs|fw|g[xy]?)"
    rf"(?:-[a-z]+){{0,2}}-{_STEP}(?:/\d+)?"
    r"|(?:bg|text|font|flex|items|justify|align|border|overflow|cursor|transition|whitespace|d)"
    r"-(?:white|black|center|left|right|start|end|between|bold|semibold|medium|mono|col|row|wrap|nowrap"
    r"|hidden|pointer|colors|all|base|flex|block|muted|primary|secondary|transparent|radius|color|[trblxy])"
    r"|#(?![A-F]\d{5}$)(?=\d*[A-Fa-f]|0)(?:[\dA-Fa-f]{3}|[\dA-Fa-f]{6}|[\da-f]{8})"  # a colour
    r"|[\da-f]{56,}|0x[\dA-Fa-f]{8,}"  # a checksum, an address in memory
    r"|\d+(?:\.\d+|-\d{1,3})?(?:[a-z]{1,3}|[KMGT]i?B?|-[a-z]+)|\d+\.\d+(?:e-?\d+)?|[1-9]\d?0{3,}"  # amounts
    r"|\d{4}-\d\d(?:-\d\d(?:T[\d.Z-]*)?)?|\d{1,4}(?:[/-]\d{1,4}|/\d\d?/\d{1,4})|[\d.]+Z"  # a date, a range
    r"|(?:[A-Za-z]\.)+[A-Za-z]|[\W_]+|\w/--.*"  # e.g., signs alone, and -c/--config
)
# A local variable with a member that every string or list has, or a loop's variable with any member.
_PLUMBING = re.compile(
    r"[a-z]\w*\.(?:length|push|map|filter|forEach|slice|splice|includes|some|every|has|find|findIndex|indexOf"
    r"|sort|trim|split|replace|substring|toString|toFixed|toLowerCase|append|[lr]?strip|(?:start|end)s[Ww]ith)"
    r"|[a-z]\.[A-Za-z]{6,}|(?:self|this)\.\w+"
)


def without_noise(text: str) -> str:
    for sign, noise in _NOISE:
        if sign in text:
            text = noise.sub(" ", text)
    return _ENCODED.sub(lambda run: " " if _is_encoded(run[0]) else run[0], text)


def is_junk(name: str) -> bool:
    return bool(_JUNK.fullmatch(name))


def is_plumbing(name: str) -> bool:
    """Whether a dotted name says no more than its members do."""
    return bool(_PLUMBING.fullmatch(name))


def _is_encoded(run: str) -> bool:
    """Base64 turns between cases and digits far more often than a path or a symbol. Ids are shorter."""
    if len(run) < 48 and "+" not in run and run[-1] != "=":
        return False
    return not run.islower() and len(_TURN.findall(run[:200])) > len(run[:200]) / 5
