"""Judges whether a value is a secret, by its own look and by the name that it is given to.

The first half goes by the value alone: `could_be_secret` rules out placeholders, and `is_random` spots what a
machine drew. The second half, `assigned_secrets`, finds names such as `password` in any syntax, and judges
the value after each. Every scan from a name is bounded, or ends where the next begins, so the time is linear.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from backfold.agents.secrets.files import Syntax

_JUDGED = 200  # A value is judged by this many of its first characters.
# These are no secrets: template variables, blanked-out values, paths, URLs, patterns, dates and versions.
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
# Such a value only names the variable, the header or the type that holds a secret.
_HOLDER_NAME = re.compile(
    r"[A-Z\d_]+_(?:PASS(?:WORD)?|SECRET|KEY|TOKEN|ID)|[a-z_-]+(?:(?:api|access)[_-]?key|[_-]token|[_-]id)"
    r"|[A-Za-z\d.]+(?:Private|Public|Access|Api)Key(?:Id)?"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# A value that is not random and has one of these words is a placeholder.
_PLACEHOLDER_WORD = re.compile(
    r"your|example|placeholder|dummy|fake|sample|redacted|withheld|changeme|replace|todo"
)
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
    value = value[:_JUDGED]
    if _is_scrambled(value):
        return True
    if len(value) < 4 or _REFERENCE.search(value) or _HOLDER_NAME.fullmatch(value):
        return False
    if not value.isascii() and not is_mixed(value):  # It is a label in another language.
        return False
    if " " in value and _SENTENCE.search(value):
        return False
    if is_random(value):
        return True
    if _PLACEHOLDER_WORD.search(value.lower()):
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
    if not re.fullmatch(r"(?=.*[a-z])(?=.*[A-Z])(?=.+[!@#$%^&*(=])[\w!@#$%^&*()+=-]{12,}", value[:_JUDGED]):
        return False
    pieces = _WORD.findall(value[:_JUDGED])
    return len(pieces) >= 5 and sum(map(len, pieces)) <= 2.5 * len(pieces)


Span = tuple[int, int]

_SHORTEST_KEY = 16  # Most values that are called a key are shorter, and are no secret.
_BEHIND = 200  # characters in front of a name that are looked at
_INDENT = 80  # the most characters in front of a name that starts its line
_CLOSERS = ")]}.:"  # After a value, these belong to the text around it.
# This is matched against lower case, which is several times faster than ignoring case.
_NAME_END = re.compile(r"(?:pass|pw|secret|token|key|auth|cred|cookie|salt|identified by)[\w-]{0,30}+")
_NAME_START = re.compile(r"[\w.-]{0,100}")  # This is matched against reversed text.
# These three are matched against a name's words, with a space between them.
# Any literal that is given to such a name is a secret.
_SECRET_NAME = re.compile(
    r"(?:pass ?(?:word|wd|phrase|code)|(?: |db|require|store|key)(?:pass|pwd?)|\Apass|secret|identified by"
    r"|(?:api|access|secret|private|signing|encryption|master|account|app|auth|license) ?key(?: base)?"
    r"|(?:api|access|auth|refresh|bearer|bot|secret|private) ?token)(?: (?:\d|prod|production|live))?\Z"
)
# Under such a name, a value is a secret if it also looks random.
_SUSPECT_NAME = re.compile(
    r"(?:pass(?:word|wd|phrase)?|pwd?|secret|token|key|auth|authorization|cred|credential|cookie|salt)s?\b"
)
_PUBLIC_NAME = re.compile(
    r"\b(?:pub|public|publishable|cache|idempotency|primary|partition) ?key"
    r"|\b(?:page|next|continuation|request) token"
    r"|\b(?:name|file|path|dir|ur[il]|arn|type|version|algorithm|id|fingerprint|sha \d+)s?\Z"
)
_JOINER = re.compile(
    r"""(?:\\?["'`])?\]?(?:
      # <add key="password" value="…">, and Kubernetes' `name: PASSWORD` above `value: …`
      (?P<pair>,?\s{0,80}["']?(?<!\w)value["']?\ ?[:=]\ ?)
      # A type or a size may stand between the name and the sign.
      |(?P<sign>(?:\ ?:\ ?[\w&][\w.\[\]|&'<>?\ ]{0,40}?\ (?==)|\ string|\[\d{0,4}\])?
        [ \t]{0,40}(?::=|=>|\?=|[=!]==?|=|:-(?=\w)|:(?!:))[ \t]{0,40})
      |(?P<tag>>(?:<!\[CDATA\[)?|</key>\s{0,80}<string>)
      # setPassword("…"), env.PASSWORD || "…" and getenv("PASSWORD", "…")
      |(?P<call>(?:\(|\)?\ (?:or|\|\||\?\?)\ )(?=b?["']))
      |(?P<argument>,\s{0,80}(?:default=)?(?=b?["']))
      |(?P<space>[ \t]{1,40}(?:(?:is|to)\ )?)
    )""",
    re.VERBOSE,
)
_QUOTED = re.compile(
    r'''(?:\(?[ ]?\\?\r?\n[ \t]{1,80}(?=.{1,200}["'][,;)]?\r?$)|(?:Secret\w{0,9}|\[\]byte|String::from)\()?
    [bru@]?(?:"""(?P<long>[^"]{1,8000}+)"""|\'\'\'(?P<long_single>[^']{1,8000}+)\'\'\'
      |"(?P<double>(?:[^"\\\n]|\\.)*+)"|'(?P<single>(?:[^'\\\n]|\\.)*+)'|`(?P<back>[^`\n]*+)`
      |\\"(?P<escaped>[^"\\\n]*+)\\")''',
    re.VERBOSE | re.MULTILINE,
)
_BARE_VALUE = re.compile(r"""[^\s"'`,;&<\\]+""")
_REST_OF_LINE = re.compile(r"(?:\S|[ \t]{1,40}(?![\s#\\]|&&|\Z))++")
_ELEMENT = re.compile(r"\s{0,80}([^<>\s][^<>\n]{0,2000}?)(?:\]\]>)?\s{0,80}</")
_BLOCK = re.compile(r"[|>][+-]?\r?\n(([ \t]{1,80}+)\S.*(?:\n\2.*){0,200})")
_STARTS_LINE = re.compile(r"\ufeff?[\s#;-]*(?:(?:export|set|ENV|ARG|name:) +)?[\"']?")
_EXPRESSION = re.compile(r"[A-Za-z_][\w.:]*[(\[]|[{\[(]|[*&!][A-Za-z!][A-Za-z_-]*(?:\s|\Z)|[-=>|+]")
_TOKEN = re.compile(r"[\w+/-]+={0,2}")


def assigned_secrets(text: str, syntax: Syntax) -> Iterator[Span]:
    done = 0
    # U+0130 is the only letter whose lower case is longer, which would shift every later position.
    for ending in _NAME_END.finditer(text.replace("\u0130", "I").lower()):
        if ending.start() < done or not (joiner := _JOINER.match(text, ending.end())):
            continue
        before = text[max(0, ending.start() - _BEHIND) : ending.start()].rpartition("\n")[2]
        stem = _NAME_START.match(before[::-1])
        length = stem.end() if stem else 0
        name = text[ending.start() - length : ending.end()]
        words = " ".join(words_of(name))
        if _PUBLIC_NAME.search(words) or not (_SUSPECT_NAME.search(words) or _SECRET_NAME.search(words)):
            continue
        has_secret_name = bool(_SECRET_NAME.search(words)) and syntax != "translations"
        assignment = _Assignment(text, syntax, before[: len(before) - length], name, has_secret_name, joiner)
        if span := assignment.secret():
            done = span[1]
            yield span


@dataclass(frozen=True)
class _Assignment:
    """A name in a text, and the start of what may be its value."""

    text: str
    syntax: Syntax
    before: str  # what the line has in front of the name
    name: str
    has_secret_name: bool  # whether the name alone says that its value is a secret
    joiner: re.Match[str]  # what joins the name to the value

    def secret(self) -> Span | None:
        """Where the value is, if it is a secret."""
        text, at, kind = self.text, self.joiner.end(), self.joiner.lastgroup
        if kind == "tag":
            element = _ELEMENT.match(text, at)
            return self._judged(element.span(1), is_literal=self.syntax != "code") if element else None
        if kind == "argument" and not self.before.endswith(('("', "('")):  # It is only an item of a list.
            return None
        if kind == "space" and self.name.lower() == "pass":  # It is the verb.
            return None
        if self.joiner[0] == ":" and self.before.endswith(":"):  # It is a part of an address, such as an ARN.
            return None
        if quoted := _QUOTED.match(text, at):
            return self._quoted(quoted)
        if block := _BLOCK.match(text, at):
            return self._judged((block.end(2), block.end(1)), is_literal=True)
        # In settings, a password may hold a bracket or start with a sign, but then it looks random.
        if _EXPRESSION.match(text, at, at + _JUDGED) and not (
            self.syntax == "settings" and is_random(text[at : at + _JUDGED].split(maxsplit=1)[0])
        ):
            return None
        if self.syntax == "settings" and kind in ("pair", "sign") and self._starts_line():
            rest = _REST_OF_LINE.match(text, at)
            # In a shell, a command may follow `NAME=value`.
            if rest and not (self.joiner[0] == "=" and self.name.isupper() and " " in rest[0]):
                return self._judged(rest.span(), is_literal=not rest[0].endswith((",", "{")))
        return self._word()

    def _quoted(self, quoted: re.Match[str]) -> Span | None:
        span, kind = quoted.span(quoted.lastgroup or 0), self.joiner.lastgroup
        # In `input("Password: ") + "!"` the quote ends a string, and what follows it is code.
        if self.text.startswith(tuple(" ),;+]}."), span[0]) and not is_random(self.text[slice(*span)]):
            return None
        is_sql = kind == "space" and self.name.isupper() and quoted.lastgroup == "single"
        is_choice = self.before.rstrip("\"'").endswith("? ")  # as in `hidden ? "password" : "search"`
        return self._judged(span, is_literal=(kind in ("sign", "pair") or is_sql) and not is_choice)

    def _word(self) -> Span | None:
        """A value without quotes, which in code or prose is more often a variable or an ordinary word."""
        at = self.joiner.end()
        if not (word := _BARE_VALUE.match(self.text, at, at + _JUDGED)):
            return None
        value, is_flag = word[0].rstrip(_CLOSERS), self.name.startswith("-")
        # A setting is a flag, a query, a connection string or a shell's variable, even in a string in code.
        is_setting = self.joiner[0] == "=" and (
            is_flag or self.before.endswith((";", "?", "&", '"', "'")) or self.syntax != "code"
        )
        if self.syntax == "code" and not is_setting and not (_TOKEN.fullmatch(value) and is_random(value)):
            return None
        if self.joiner.lastgroup == "space" and not (is_flag or self._starts_line() or is_random(value)):
            return None
        is_argument = self.syntax == "prose" and self.before.endswith(("(", ", "))  # in a sample of code
        if not self._judged((at, at + len(value)), is_literal=is_setting and not is_argument):
            return None
        whole = _BARE_VALUE.match(self.text, at) or word
        return at, at + len(whole[0].rstrip(_CLOSERS))

    def _starts_line(self) -> bool:
        return len(self.before) < _INDENT and bool(_STARTS_LINE.fullmatch(self.before))

    def _judged(self, span: Span, *, is_literal: bool) -> Span | None:
        """The span, if it holds a secret. `is_literal` means that it is certainly this name's value."""
        value = self.text[span[0] : min(span[1], span[0] + _JUDGED)].strip()
        if self.has_secret_name:
            fits = is_literal or is_mixed(value)
        else:
            is_long = len(value) >= _SHORTEST_KEY or re.search("pass|pw|secret|token", self.name, re.I)
            fits = bool(is_long) and is_random(value)
        return span if fits and could_be_secret(value, self.name) else None
