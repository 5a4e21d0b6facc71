"""Which model an agent uses, and the choice that is saved as the default."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import msgspec
import platformdirs
from msgspec.structs import asdict, replace

from backfold.agents.display import AgentError
from backfold.files import write_private

# A URL may hold a credential in its user part, or in any query other than Azure's API version.
_CREDENTIAL = re.compile(r"://[^/]*@|[?&](?!api-version=)")


class Choice(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model with the options that go with it. The fields are named after their flags."""

    model: str | None = None
    base_url: str | None = None
    window: Annotated[int, msgspec.Meta(gt=0)] | None = None
    summarizer: str | None = None
    summarizer_url: str | None = None

    @property
    def format(self) -> str:
        return (self.model or "").partition(":")[0]

    @property
    def has_credential(self) -> bool:
        return any(_CREDENTIAL.search(url or "") for url in (self.base_url, self.summarizer_url))

    def over(self, earlier: Choice) -> Choice:
        """This choice, with its gaps filled by those options of an earlier one that still apply.

        A server is never kept for a model of another format, since it would get that format's key.
        """
        if self.model and self.format != earlier.format:
            return self
        if self.base_url and self.base_url != earlier.base_url:
            earlier = Choice(earlier.model)
        if self.model and self.model != earlier.model:
            earlier = replace(earlier, window=None)
            if not earlier.summarizer:  # The earlier model wrote its own summaries, at that URL.
                earlier = replace(earlier, summarizer_url=None)
        if self.summarizer and self.summarizer != earlier.summarizer:
            earlier = replace(earlier, summarizer_url=None)
        return replace(earlier, **{name: value for name, value in asdict(self).items() if value})


def default_file() -> Path:
    return platformdirs.user_config_path("backfold", appauthor=False).absolute() / "default-model.json"


def default() -> Choice:
    """The saved choice, or an empty one if none was saved."""
    try:
        return msgspec.json.decode(default_file().read_bytes().decode("utf-8-sig"), type=Choice)
    except (FileNotFoundError, NotADirectoryError):
        return Choice()
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        detail = error.strerror if isinstance(error, OSError) else error
        raise AgentError("default.damaged", path=default_file(), detail=detail) from None


def save_default(choice: Choice) -> None:
    if choice.has_credential:
        raise AgentError("default.credential")
    file = default_file()
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(file, msgspec.json.format(msgspec.json.encode(choice)) + b"\n")
    except OSError as error:
        raise AgentError("default.unwritable", path=file, detail=error.strerror) from None
