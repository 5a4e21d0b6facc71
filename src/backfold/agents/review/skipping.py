"""What a review keeps from the model: likely secrets, and text that nobody wrote by hand."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pathspec import GitIgnoreSpec

from backfold.agents.errors import AgentError
from backfold.agents.secrets.files import is_secret_file

KINDS = ("excluded", "secret", "lock", "minified", "generated")

_LOCKS = (
    *("*.lock", "*.lockb", "*.lockfile", "*-lock.json", "*-lock.yaml", "*.lock.json", "*.lock.hcl"),
    *("npm-shrinkwrap.json", "go.sum", "go.work.sum", "package.resolved", "pylock.toml", "pylock.*.toml"),
)
_MINIFIED = ("*.min.*js", "*.min.css", "*-min.js", "*.js.map", "*.mjs.map", "*.css.map", "*.ts.map")
_GENERATED = (
    *("*_pb2.py", "*_pb2.pyi", "*_pb2_grpc.py", "*.pb.go", "*.pb.cc", "*.pb.h", "*_pb.js", "*_pb.d.ts"),
    *("*.generated.*", "*.g.dart", "*.freezed.dart", "*.designer.cs", "*.tsbuildinfo", "zz_generated*.go"),
    *("node_modules/", "__generated__/", "__pycache__/"),
)
_MINIFIABLE = (".js", ".mjs", ".cjs", ".css")
_MINIFIED_LINE = 500  # bytes, on average
_HEADER_LINES = 5
_COMMENT = r"""^\s*(?://|/?\*|#|--|;|<!--|"{3})"""
_GENERATED_MARK = re.compile(
    rf"{_COMMENT}.{{0,200}}(?:@generated\b|<auto-?generated|generated\b.{{0,200}}\bdo not (?:edit|modify))",
    re.IGNORECASE,
)


class Skipping:
    """Globs are in the style of `.gitignore`. `exclude` wins over `include`, and that over the defaults."""

    def __init__(self, exclude: Sequence[str] = (), include: Sequence[str] = ()) -> None:
        self._exclude, self._include = _given(exclude), _given(include)
        defaults = {"lock": _LOCKS, "minified": _MINIFIED, "generated": _GENERATED}
        self._defaults = {kind: GitIgnoreSpec.from_lines(globs) for kind, globs in defaults.items()}
        self.generated: frozenset[str] = frozenset()  # the names that the repository's attributes call so

    def reason(self, name: str, head: bytes = b"") -> str | None:
        """One of `KINDS`, if the file is of one. `head` is its start."""
        if self._exclude.match_file(name):
            return "excluded"
        if self._include.match_file(name):
            return None
        start = head.removeprefix(b"\xef\xbb\xbf")
        if is_secret_file(name, start):
            return "secret"
        for kind, globs in self._defaults.items():
            if globs.match_file(name.lower()):
                return kind
        if name.endswith(_MINIFIABLE) and len(start) > _MINIFIED_LINE * (start.count(b"\n") + 1):
            return "minified"
        header = start.decode(errors="replace").splitlines()[:_HEADER_LINES]
        return "generated" if name in self.generated or any(map(_GENERATED_MARK.match, header)) else None


def is_installed(name: str) -> bool:
    """Whether a package manager put the file there, with thousands of others."""
    return "node_modules" in name.split("/")[:-1]


def _given(globs: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(re.sub(r"\A\./", "/", glob) for glob in globs)
    except (ValueError, re.error) as error:
        raise AgentError("review.glob", detail=error) from None
