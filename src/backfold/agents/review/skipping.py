"""What a review keeps from the model: likely secrets, and text that nobody wrote by hand."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from pathspec import GitIgnoreSpec

from backfold.agents.errors import AgentError

HEAD_BYTES = 8000  # of a file, by which its kind is told
KINDS = ("excluded", "secret", "lock", "minified", "generated")

_SETTINGS = ("json", "yaml", "yml", "toml", "ini", "cfg", "conf", "properties", "xml", "csv", "txt")
_SECRETS = (
    *(".env", ".env.*", ".env-*", ".env_*", ".env~", "*.env", ".envrc", ".dev.vars", ".flaskenv", ".secrets"),
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx", "*.secret"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "id_*_sk", ".ssh/", ".aws/", ".gnupg/", ".kube/"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".git-credentials", ".htpasswd"),
    *("*.tfvars", "*.tfvars.json", "*.tfstate", "*.tfstate.*", "kubeconfig", "**/.docker/config.json"),
    *("client_secret*.json", "service?account*.json", "serviceaccount*.json", "auth.json", "token.json"),
    *(f"{stem}.{end}" for stem in ("*credentials", "secret", "*secrets", "secrets.*") for end in _SETTINGS),
    *("credentials", "!credentials/", "!*.example", "!*.sample", "!*.template", "!*.dist", "!example.env"),
    # A virtual environment may be called .env, and code may be called .env.ts.
    *(f"!*.{end}" for end in ("py", "js", "ts", "md")),
)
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
_KEY_FILE = re.compile(rb'\A\s*(?:-----BEGIN [A-Z ]*PRIVATE KEY|\{[^{}]*"private_key": *"-----BEGIN)')
_MINIFIABLE = (".js", ".mjs", ".cjs", ".css")
_MINIFIED_LINE = 500  # bytes, on average
_HEADER_LINES = 5
_COMMENT = r"""^\s*(?://|/?\*|#|--|;|<!--|"{3})"""
_GENERATED_MARK = re.compile(
    rf"{_COMMENT}.{{0,200}}(?:@generated\b|<auto-?generated|generated\b.{{0,200}}\bdo not (?:edit|modify))",
    re.IGNORECASE,
)
_TOKEN = re.compile(
    r"\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{50,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{20,}|[sr]k_live_\w{20,}|sk-(?:ant|proj|or)-[\w-]{32,}"
    r"|sk-[A-Za-z0-9]{32,}|(?:hf|npm)_[A-Za-z0-9]{34,}|pypi-[\w-]{50,})"
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?:(?!-----BEGIN|-----END).){0,8000}", re.DOTALL
)
_KEY_LINE = re.compile(r"[A-Za-z0-9+/]{60,}={0,2}")
_MASK = "[secret withheld]"


class Skipping:
    """Globs are in the style of `.gitignore`. `exclude` wins over `include`, and that over the defaults."""

    def __init__(self, exclude: Sequence[str] = (), include: Sequence[str] = ()) -> None:
        self._exclude, self._include = _given(exclude), _given(include)
        defaults = {"secret": _SECRETS, "lock": _LOCKS, "minified": _MINIFIED, "generated": _GENERATED}
        self._defaults = {kind: GitIgnoreSpec.from_lines(globs) for kind, globs in defaults.items()}
        self.generated: frozenset[str] = frozenset()  # the names that the repository's attributes call so

    def reason(self, name: str, head: Callable[[], bytes]) -> str | None:
        """One of `KINDS`, if the file is skipped."""
        if self._exclude.match_file(name):
            return "excluded"
        if self._include.match_file(name):
            return None
        for kind, globs in self._defaults.items():
            if globs.match_file(name.lower()):
                return kind
        start = head().removeprefix(b"\xef\xbb\xbf")
        if _KEY_FILE.match(start):
            return "secret"
        if name.endswith(_MINIFIABLE) and len(start) > _MINIFIED_LINE * (start.count(b"\n") + 1):
            return "minified"
        header = start.decode(errors="replace").splitlines()[:_HEADER_LINES]
        return "generated" if name in self.generated or any(map(_GENERATED_MARK.match, header)) else None


def masked(text: str) -> str:
    """The text without keys of a well-known shape. Every line keeps its number."""
    return _TOKEN.sub(_MASK, _PRIVATE_KEY.sub(lambda key: _KEY_LINE.sub(_MASK, key[0]), text))


def _given(globs: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(re.sub(r"\A\./", "/", glob) for glob in globs)
    except (ValueError, re.error) as error:
        raise AgentError("review.glob", detail=error) from None
