"""What a file's name and first bytes tell: whether it is all secret, and how its text is to be read."""

from __future__ import annotations

import posixpath
import re
from functools import cache
from typing import Literal

from pathspec import GitIgnoreSpec

HEAD_BYTES = 8000  # A file's kind is told from this much of its start.
Syntax = Literal["code", "prose", "settings", "translations"]

_DATA = ("json", "yaml", "yml", "toml", "ini", "cfg", "conf", "properties", "xml", "csv", "txt")
_SECRET_NAMES = (
    *(".env", ".env.*", ".env-*", ".env_*", ".env~", "*.env", ".envrc", ".dev.vars", ".flaskenv", ".secrets"),
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx", "*.secret"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "id_*_sk", ".ssh/", ".aws/", ".gnupg/", ".kube/"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".git-credentials", ".htpasswd"),
    *("*.tfvars", "*.tfvars.json", "*.tfstate", "*.tfstate.*", "kubeconfig", "**/.docker/config.json"),
    *("client_secret*.json", "service?account*.json", "serviceaccount*.json", "auth.json", "token.json"),
    *(".vault-token", ".vault_pass*", ".s3cfg", ".boto", ".dockercfg", "password.txt", "passwords.txt"),
    *(f"{stem}.{end}" for stem in ("*credentials", "secret", "*secrets", "secrets.*") for end in _DATA),
    *("credentials", "!credentials/", "!*.example", "!*.sample", "!*.template", "!*.dist", "!example.env"),
    # A virtual environment may be called .env, and code may be called .env.ts.
    *(f"!*.{end}" for end in ("py", "js", "ts", "md")),
)
_KEY_FILE = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*"
    rb'(?:-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File-|\{[^{}]*"private_key": *"-----BEGIN)'
)
_CODE = re.compile(
    r"\.(?:py[iwx]?|ipynb|[cm]?[jt]sx?|vue|svelte|astro|html?|s?css|java|kts?|scala|groovy|gradle|go|rs|swift"
    r"|[ch](?:pp|xx)?|cc|hh|mm?|cs|fs|vb|rb|erb|php|p[lm]|lua|r|jl|dart|exs?|erl|hs|ml|clj|zig|nim|sol|sql"
    r"|tf|hcl|nix|proto|graphql|prisma|ps1)\Z"
)
_INTERPRETER = re.compile(r"#!.{0,80}(?:python|node|ruby|perl|php)")
_PROSE = re.compile(r"\.(?:mdx?|rst|adoc|tex|patch|diff)\Z")
_SETTINGS = re.compile(
    rf"(?:\.(?:{'|'.join(_DATA)}|(?:ba|z|fi)?sh|bat|cmd|mk|pth)|(?:docker|make|jenkins|gem|rake)file)\Z"
)
_TRANSLATIONS = re.compile(r"(?:\A|/)(?:locales?|i18n|l10n|lang|translations?)/")


@cache
def _secret_names() -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(_SECRET_NAMES)


def is_secret_file(name: str, head: bytes = b"") -> bool:
    """Whether nothing of the file may be shown. `head` is its start."""
    return _secret_names().match_file(posixpath.normpath(name).lower()) or bool(_KEY_FILE.match(head))


def is_named_as_text(name: str) -> bool:
    return any(names.search(name.lower()) for names in (_CODE, _PROSE, _SETTINGS))


def syntax_of(name: str, text: str) -> Syntax:
    """Text with no name is prose. A file of an unknown kind is read as settings, which masks the most."""
    name = name.lower()
    if _CODE.search(name) or _INTERPRETER.match(text):
        return "code"
    if _TRANSLATIONS.search(name):
        return "translations"
    if not name or _PROSE.search(name):
        return "prose"
    return "settings"
