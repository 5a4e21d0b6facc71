"""Whether a value could be a secret, by its own look."""

from __future__ import annotations

import re

JUDGED = 200  # characters of a value, by which it is judged
# What something else fills in, what stands where a secret would, and patterns, dates and versions.
_REFERENCE = re.compile(
    r"""\$\{|\$\(|\{\{|\{%|<%|\#\{|%\(|\.\.\.|…|\*{3}|[xX]{4}|\(\)
    |\A(?:\$[A-Za-z_]+\d?(?:\W.*)?|\$[A-Z_\d]+|\$env:\w+|%\w+%|%[sdrvq]|@\w+@|__\w+__|(?:\\[nrt])+)\Z
    |\A(?:<.*>|\[.*\]|\(.*\)|[\w :/-]*\{[\w.\[\]()'":!]*\}.*)\Z
    |\A(?:(?:~|\.\.?|/[a-z_.-]+)/[\w./-]*|[a-z+]+://.*|(?:arn|env|file|vault|urn|sha\d+):.*|ENC[\[(].*)\Z
    |\A(?:os\.environ|process\.env|env|var|local|secrets|settings|config|self|this)[./\[].*
    |\\[xu][\dA-Fa-f]{2}|\[[^]]*(?:a-z|0-9)|\A\d{4}-\d\d-\d\dT
    |\A(?:[\^~<>=v]{0,2}\d+(?:\.[\dx*]+)+(?:[-+ (].*)?|(?:workspace|npm):.*|latest)\Z""",
    re.VERBOSE,
)
# The name of a variable, a header or a type that holds a secret.
_NAME_OF_ONE = re.compile(
    r"[A-Z\d_]+_(?:PASS(?:WORD)?|SECRET|KEY|TOKEN|ID)|[a-z_-]+(?:(?:api|access)[_-]?key|[_-]token|[_-]id)"
    r"|[A-Za-z\d.]+(?:Private|Public|Access|Api)Key(?:Id)?"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# One of these makes a placeholder of any value that is made of words.
_TELLTALE = re.compile(r"your|example|placeholder|dummy|fake|sample|redacted|withheld|changeme|replace|todo")
# A value that has no other words than these, and those of its own name, is no secret either.
_COMMON = re.compile(
    r"pass(?:word|wd|phrase)?|pwd?|secrets?|tokens?|keys?|api(?:key)?|access|auth|client|private|session"
    r"|refresh|bearer|basic|id|x|my|some|new|old|current|the|a|an|here|change(?:it)?|me|this|not|no|yes|on|off"
    r"|set|test(?:ing)?|mock|foo|bar|baz|abc|xyz|123|value|user(?:name)?|admin|root|guest|postgres|db|default"
    r"|true|false|null|nil|none|undefined|empty|unset|unused|required|optional|enabled|disabled|inherit|hidden"
    r"|str(?:ing)?|bytes|int|bool(?:ean)?|text|any|read|write|invalid|wrong|bad"
)
_SENTENCE = re.compile(
    r"\A[A-Z][a-z]+ [a-z]|\b(?:the|an?|to|of|for|is|be|not|or|if|with|password|secret|token|key)\b"
)


def could_be_secret(value: str, name: str = "") -> bool:
    """False for a placeholder, a reference to a secret, or a sentence about one."""
    value = value[:JUDGED]
    if _is_scrambled(value):
        return True
    if len(value) < 4 or _REFERENCE.search(value) or _NAME_OF_ONE.fullmatch(value):
        return False
    if not value.isascii() and not is_mixed(value):  # A label in another language.
        return False
    if " " in value and _SENTENCE.search(value):
        return False
    if is_random(value):
        return True
    if _TELLTALE.search(value.lower()):
        return False
    own = words_of(name)
    return not all(word in own or _COMMON.fullmatch(word) for word in words_of(value))


def words_of(name: str) -> list[str]:
    """`dbPassword` and `DB_PASSWORD` both give `db` and `password`."""
    return [word.lower() for word in _WORD.findall(name)]


def is_mixed(value: str) -> bool:
    """Whether it is one word with letters and digits, as most passwords are and few other texts."""
    return (
        len(value) >= 6 and " " not in value and all(re.search(kind, value) for kind in (r"\d", "[A-Za-z]"))
    )


def is_random(value: str) -> bool:
    """Whether it looks drawn by a machine. A name such as `sha256_digest` has fewer and longer pieces."""
    if len(value) < 8 or " " in value:
        return False
    if _is_scrambled(value):
        return True
    pieces = _WORD.findall(value)
    short = sum(len(piece) <= 2 or piece.isdigit() for piece in pieces)
    if is_mixed(value):
        return short >= 3 and short * 2 >= len(pieces) and bool(re.search(r"\d[A-Za-z]", value))
    return len(value) >= 20 and short >= 5 and short * 2 >= len(pieces) and not value.islower()


def _is_scrambled(value: str) -> bool:
    """Whether it looks like a password manager's work, whose signs may spell `$(` or `()` by chance."""
    if not re.fullmatch(r"(?=.*[a-z])(?=.*[A-Z])(?=.+[!@#$%^&*(=])[\w!@#$%^&*()+=-]{12,}", value[:JUDGED]):
        return False
    pieces = _WORD.findall(value[:JUDGED])
    return len(pieces) >= 5 and sum(map(len, pieces)) <= 2.5 * len(pieces)
