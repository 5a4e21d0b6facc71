"""Finds the calls in a script, for clients whose models call their tools from JavaScript.

Nothing is run. An argument is known as far as literals, constants and loops over known lists show it. A field
that is not known is left out, and an unknown part of a text is written as `UNKNOWN`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from backfold.clients.calls import Call, per_call

UNKNOWN = "${…}"

_WORK = 3_000_000  # characters that reading may cost, since loops and constants can multiply a short script
_STEP = 30  # what looking at one node costs, in those characters
_MOST_CALLS = 200
_DEEPEST = 40
_TOKEN = (
    r"""(?s)\s+|//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
    r"|[\w$]+|=>|\.\.\.|[=!]==?|[+<>]=|."
)
_REGEX = r"/(?:[^/\\\[\n]|\\.|\[(?:[^\]\\\n]|\\.)*+\]?)*+/?"
_TEMPLATE_TEXT = r"(?s)(?:[^`\\$]|\\.|\$(?!\{))*+"
_ESCAPE = r"(?s)\\(?:u\{(10[0-9a-fA-F]{4}|[0-9a-fA-F]{1,5})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))"


class _Node(NamedTuple):
    """A token, or else a bracket or backtick with all that it encloses. A template's texts are nodes too."""

    text: str
    inside: Sequence[_Node] = ()


class _TooMuchError(Exception):
    """The script is too large or too deeply nested to be read to its end."""


def calls_in(call: Call) -> Sequence[Call]:
    """The calls that a script makes, in order. Any other call makes only itself.

    A call under a condition is not `sure`.
    """
    return _made_by_script(call) if call.script else (call,)


@per_call
def _made_by_script(call: Call) -> Sequence[Call]:
    reader = _ScriptReader(call.script)
    with suppress(_TooMuchError, RecursionError):
        reader.walk(reader.nodes())
    return reader.calls


class _ScriptReader:
    def __init__(self, source: str) -> None:
        self.calls: list[Call] = []
        self._source, self._at, self._left = source, 0, _WORK
        self._conditions = 0  # under which the nodes that are being walked stand
        self._names: dict[str, str] = {}  # Values are kept as JSON, so that each use pays for its size.

    def _spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0 or len(self.calls) >= _MOST_CALLS:
            raise _TooMuchError

    # The source becomes a tree of nodes.

    def nodes(self, depth: int = 0) -> list[_Node]:
        """The nodes up to the next closing bracket."""
        found: list[_Node] = []
        while token := self._take(_TOKEN):
            self._spend(_STEP if depth < _DEEPEST else _WORK)
            if token in (")", "]", "}"):
                break
            if token in ("(", "[", "{"):
                found.append(_Node(token, self.nodes(depth + 1)))
            elif token == "`":
                found.append(_Node(token, list(self._template(depth))))
            elif token == "/" and (not found or re.fullmatch(r"[=,:;!&|?]|=>|return", found[-1].text)):
                self._at -= 1
                found.append(_Node(self._take(_REGEX)))
            elif not (token.isspace() or token.startswith(("//", "/*"))):
                found.append(_Node(token))
        return found

    def _template(self, depth: int) -> Iterator[_Node]:
        yield _Node(f'"{self._take(_TEMPLATE_TEXT)}"')
        while self._take(r"\$\{|`") == "${":
            yield _Node("(", self.nodes(depth + 1))
            yield _Node(f'"{self._take(_TEMPLATE_TEXT)}"')

    def _take(self, regex: str) -> str:
        found = re.compile(regex).match(self._source, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    # The tree is gone through in order, for assignments, loops and calls.

    def walk(self, nodes: Sequence[_Node]) -> None:
        at = 0
        while at < len(nodes):
            self._spend(_STEP)
            match [node.text for node in nodes[at : at + 4]]:
                case ["tools", ".", name, "("]:
                    self._call(name, nodes[at + 3].inside)
                    at += 4
                case ["tools", "[", "(", *_]:
                    self._call(_text(self._value(nodes[at + 1].inside)), nodes[at + 2].inside)
                    at += 3
                case ["for", "(", opening, *_] if _Node("of") in nodes[at + 1].inside[2:3]:
                    head, end = nodes[at + 1].inside, at + 3 if opening == "{" else self._end(nodes, at)
                    self._each(head[1], self._value(head[3:]), nodes[at + 2 : end])
                    at = end
                case [_, ".", "map" | "flatMap" | "forEach", "("] if _Node("=>") in nodes[at + 3].inside[:3]:
                    function = nodes[at + 3].inside
                    arrow = function.index(_Node("=>"))
                    parameter = (function[arrow - 1].inside or function[arrow - 1 :])[0]
                    self.walk(nodes[at].inside)
                    self._each(parameter, self._value([nodes[at]]), function[arrow + 1 :])
                    at += 4
                case ["if" | "while" | "switch" | "catch", "(", *_] | [
                    "else" | "catch" | "?" | "&" | "|",
                    *_,
                ]:
                    at = self._maybe(nodes, at)
                case [_, "=" | "+=" | "=>" as sign, *_] if at == 0 or nodes[at - 1].text != ".":
                    given = [] if sign == "=>" else nodes[at + 2 : self._end(nodes, at + 2)]
                    self._bind(
                        nodes[at], self._value([nodes[at], _Node("+"), *given] if "+" in sign else given)
                    )
                    at += 2
                case _:
                    self.walk(nodes[at].inside)
                    at += 1

    def _maybe(self, nodes: Sequence[_Node], at: int) -> int:
        """Walks what a condition or a logical sign at `at` governs, and returns where that ends."""
        start = at + 1
        if nodes[at].text.isalpha() and nodes[start : start + 1] and nodes[start].text == "(":
            self.walk(nodes[start].inside)
            start += 1
        end = start + 1 if nodes[start : start + 1] and nodes[start].text == "{" else self._end(nodes, start)
        self._conditions += 1
        self.walk(nodes[start:end])
        self._conditions -= 1
        return max(end, start)

    def _end(self, nodes: Sequence[_Node], start: int) -> int:
        """Where a statement ends. With no semicolon, that is where a word follows a finished expression."""
        for at in range(start + 1, len(nodes)):
            self._spend(_STEP)
            before, text = nodes[at - 1].text, nodes[at].text
            finished = before[0] in "\"'`[{" or (before == "(" and nodes[start].text != "for")
            if text in (";", ",", "const", "let", "var") or (finished and text.isidentifier()):
                return at
        return len(nodes)

    def _call(self, name: str, arguments: Sequence[_Node]) -> None:
        self.walk(arguments)
        value = self._value(next(_split(arguments, ","), []))
        text = "" if value is None else value if isinstance(value, str) else _as_json(value)
        self._spend(len(text))
        self.calls.append(Call(name[:200], text, sure=not self._conditions))

    def _each(self, target: _Node, values: Any, body: Sequence[_Node]) -> None:
        for value in values if isinstance(values, list) else [None]:
            self._bind(target, value)
            self.walk(body)
        self._bind(target, None)

    def _bind(self, target: _Node, value: Any) -> None:
        """`target` is a name, or brackets that take a list or an object apart."""
        self._spend(_STEP)
        if not target.inside:
            self._names[target.text] = _as_json(value)
        for index, part in enumerate(_split(target.inside, ",")):
            if part:
                self._bind(part[-1], _member(value, part[0].text if target.text == "{" else index))

    # An expression gives its value, or None if that is not known.

    def _value(self, nodes: Sequence[_Node]) -> Any:
        self._spend(_STEP * len(nodes))
        terms = [self._term(term) for term in _split(nodes, "+")]
        if len(terms) > 1 and any(isinstance(term, str) for term in terms):
            return "".join(map(_text, terms))
        return terms[0] if len(terms) == 1 else None

    def _term(self, nodes: Sequence[_Node]) -> Any:
        match [node.text for node in nodes]:
            case ["String", ".", "raw", "`"]:
                return self._filled(nodes[3], raw=True)
            case ["JSON", ".", "stringify", "("]:
                return None if (value := self._value(nodes[3].inside)) is None else _as_json(value)
            case [*_, ".", "join", "("] if isinstance(items := self._value(nodes[:-3]), list):
                gap = _text(self._value(nodes[-1].inside)) if nodes[-1].inside else ","
                self._spend(len(gap) * len(items))
                return gap.join(map(_text, items))
            case [*_, ".", "trim", "("] if isinstance(text := self._value(nodes[:-3]), str):
                return text.strip()
            case [*_, ".", key]:
                return _member(self._value(nodes[:-2]), key)
            case [_, *_, "["]:
                return _member(self._value(nodes[:-1]), self._value(nodes[-1].inside))
            case [_]:
                return self._atom(nodes[0])
        return None

    def _atom(self, node: _Node) -> Any:
        self._spend(len(node.text))
        if node.text == "(":
            return self._value(node.inside)
        if node.text == "[":
            return [self._value(part) for part in _split(node.inside, ",") if part]
        if node.text == "{":
            return self._object(node.inside)
        if node.text == "`":
            return self._filled(node, raw=False)
        if node.text[0] in "\"'":
            return _unescaped(node.text[1:-1])
        is_literal = re.fullmatch(r"true|false|0|[1-9][0-9]{0,17}", node.text)
        known = node.text if is_literal else self._names.get(node.text, "null")
        self._spend(len(known))
        return json.loads(known)

    def _object(self, nodes: Sequence[_Node]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for part in _split(nodes, ","):
            match [node.text for node in part[:2]]:
                case ["...", _] if isinstance(others := self._value(part[1:]), dict):
                    fields |= others
                case [key, ":"]:
                    fields[key.strip("\"'")] = self._value(part[2:])
                case [key]:
                    fields[key] = self._value(part)
        return {key: value for key, value in fields.items() if value is not None}

    def _filled(self, template: _Node, *, raw: bool) -> str:
        self._spend(sum(len(one.text) for one in template.inside))
        return "".join(
            one.text[1:-1] if raw and one.text != "(" else _text(self._atom(one)) for one in template.inside
        )


def _split(nodes: Sequence[_Node], sign: str) -> Iterator[Sequence[_Node]]:
    start = 0
    for at, node in enumerate(nodes):
        if node.text == sign:
            yield nodes[start:at]
            start = at + 1
    if start < len(nodes):
        yield nodes[start:]


def _member(value: Any, key: Any) -> Any:
    if isinstance(value, list) and isinstance(key, int):
        return value[key] if key < len(value) else None
    return value.get(key) if isinstance(value, dict) and isinstance(key, str) else None


def _text(value: Any) -> str:
    return str(value) if type(value) in (str, int) else UNKNOWN


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _unescaped(text: str) -> str:
    def meant(escape: re.Match[str]) -> str:
        if escape[4] is None:
            return chr(int(escape[1] or escape[2] or escape[3], 16))
        return {"n": "\n", "t": "\t", "r": "\r", "\n": ""}.get(escape[4], escape[4])

    # An emoji may be written as two escapes, which only together are a character.
    return re.sub(_ESCAPE, meant, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
