"""Finds the secrets in a text, and masks them.

Give it a file's whole text, before any of it is cut, numbered or searched. Often only an earlier line shows
that a value is a secret, and a piece of a secret may not be recognised at all.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from backfold.agents.secrets.files import syntax_of
from backfold.agents.secrets.values import Span, assigned_secrets, could_be_secret, is_random

MASK = "[secret withheld]"  # It is the same for every secret, so it does not tell the length.

# Each kind of token has its own pattern, since a search is much faster if it starts with fixed text.
_TOKENS = tuple(
    re.compile(rf"{start}(?<![A-Za-z0-9]{start}){rest}")
    for start, rest in (
        ("A[KS]IA", r"[A-Z0-9]{16}\b"),
        ("AIza", r"[\w-]{35}"),
        ("GOCSPX-", r"[\w-]{24,}"),
        (r"ya29\.", r"[\w.-]{30,}"),
        ("gh[pousr]_", "[A-Za-z0-9]{36,}"),
        ("github_pat_", r"\w{50,}"),
        ("gl[pdr]", r"(?:at|t)-[\w-]{20,}"),
        ("xox[abeprs]-", r"[\w-]{20,}"),
        ("xapp-", r"\d-[\w-]{20,}"),
        ("sk_", r"(?:live|test)_\w{20,}"),
        ("rk_", r"(?:live|test)_\w{20,}"),
        ("whsec_", r"[\w+/=]{24,}"),
        ("sk-", r"(?:(?:ant|proj|or|svcacct|admin)-[\w-]{32,}|[A-Za-z0-9]{32,})"),
        ("gsk_", "[A-Za-z0-9]{40,}"),
        ("xai-", "[A-Za-z0-9]{40,}"),
        ("hf_", "[A-Za-z0-9]{34,}"),
        ("npm_", "[A-Za-z0-9]{34,}"),
        ("pypi-", r"[\w-]{50,}"),
        ("dckr_pat_", r"[\w-]{24,}"),
        ("do[opr]_v1_", "[a-f0-9]{64}"),
        ("shp", "(?:at|ss|ca)_[a-f0-9]{32}"),
        (r"hvs\.", r"[\w-]{24,}"),
        (r"SG\.", r"[\w-]{22}\.[\w-]{43}"),
        ("AGE-SECRET-KEY-", "[A-Z0-9]{50,}"),
        ("eyJ", r"(?<![_-]eyJ)[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}"),
        ("LS0tLS1CRUdJTi", "(?:BQUklWQVRF|BSU0EgUFJJVkFU|BFQyBQUklWQVRF|BPUEVOU1NI)[A-Za-z0-9+/=]+"),
    )
)
# What stands in the first group is a credential, unless it is a placeholder.
_CREDENTIALS = tuple(
    map(
        re.compile,
        (
            r"""://[^\s:/"'<>]{0,100}:(?!\d{1,5}/)([^\s"'<>/]{1,200}|[^\s"'<>@]{1,200})@[\w\[$<{]""",
            r""":([^\s:"'@]{1,100}+)@(?:tcp|unix)\(""",
            r"""curl\b.{0,300}? (?:-u ?|--user[ =])["']?[^\s:"']{1,100}:([^\s"']+)""",
            r"""mysql\w{0,10} (?:.{0,300}? )?-p["']?([^\s"']+)""",
            r"""uthorization["']?\]? ?[:=,] ?["']?(?i:bearer|basic|token|bot|apikey) ([\w+/=.~:-]{8,}+)""",
            r"""sshpass -p ?["']?([^\s"']+)""",
            r"""hooks\.slack\.com/services/([\w/]{20,})""",
            r"""discord(?:app)?\.com/api/webhooks/\d+/([\w-]{20,})""",
        ),
    )
)
# The text around these groups is common in prose too, so the value must also look random.
_SCHEMES = tuple(
    map(
        re.compile,
        (
            *(rf"{scheme} ([\w+/=.~-]{{8,}})" for scheme in ("Bearer", "bearer", "Basic", "Token", "ApiKey")),
            r"://([\w-]{20,200})(?::[\w-]{0,20})?@",
            r"&sig=([\w%+/=]{20,})",
        ),
    )
)
_KEY_BLOCK = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----((?:(?!-----[BE]).){0,16000})", re.S
)
# This matches a line of a private key, also in quotes, in a comment, or between the `\n` of a string.
_KEY_LINE = re.compile(
    r"(?<![\\A-Za-z0-9+/])(?:\\[nr])*+([A-Za-z0-9+/]++={0,2})|\\[nr]([A-Za-z0-9+/]++={0,2})"
)
_SHORTEST_KEY_LINE = 40  # Only a key's last line may be shorter.
_ON_ONE_LINE = re.compile(r"\S(?:[^\r\n]*\S)?")


def find_secrets(text: str, name: str = "") -> list[Span]:
    """Where the secrets are, in order. No span overlaps another or holds the end of a line."""
    merged: list[Span] = []
    for start, end in sorted([*_by_shape(text), *assigned_secrets(text, syntax_of(name, text))]):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return [piece.span() for span in merged for piece in _ON_ONE_LINE.finditer(text, *span)]


def masked(text: str, name: str = "") -> str:
    """The text as the model may see it. Every line keeps its number. `name` is its file's, if it has one."""
    return mask(text, find_secrets(text, name))


def mask(text: str, secrets: list[Span]) -> str:
    kept, at = [], 0
    for start, end in secrets:
        kept.append(text[at:start])
        at = end
    return MASK.join([*kept, text[at:]])


def _by_shape(text: str) -> Iterator[Span]:
    for pattern in _TOKENS:
        yield from (found.span() for found in pattern.finditer(text))
    for pattern in _CREDENTIALS:
        yield from (found.span(1) for found in pattern.finditer(text) if could_be_secret(found[1]))
    for pattern in _SCHEMES:
        for found in pattern.finditer(text):
            if is_random(found[1]) and could_be_secret(found[1]):
                yield found.span(1)
    for block in _KEY_BLOCK.finditer(text):
        yield from _key_lines(text, block)


def _key_lines(text: str, block: re.Match[str]) -> Iterator[Span]:
    """The base64 between a key's BEGIN and END. Code that only mentions these markers stays readable."""
    follows_key_line = False
    for run in _KEY_LINE.finditer(text, *block.span(1)):
        start, end = run.span(run.lastindex or 0)
        is_long = end - start >= _SHORTEST_KEY_LINE
        if is_long or follows_key_line or (end - start >= 16 and is_random(text[start:end])):
            yield start, end
        follows_key_line = is_long
