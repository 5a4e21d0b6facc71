"""The exception tree.

BackfoldError
    InvalidRequestError
    SettingError
        NoStoreError
    StoreDownError
    RedactionError
    CompressionError, which carries an event and so is in core/events.py
        ContextOverflowError
"""


class BackfoldError(Exception):
    """The base of every error that backfold raises."""


class InvalidRequestError(BackfoldError, ValueError):
    """The request cannot be read. The message names the place and the cause."""


class ShapeError(InvalidRequestError):
    """What stands at `place` in a message is of the wrong type or value. `value` is None if nothing does."""

    def __init__(self, message: str, place: str = "", value: object = None) -> None:
        super().__init__(message)
        self.place, self.value = place, value


class NestingError(InvalidRequestError):
    """The request is nested too deeply. The relay refuses it, though it forwards other unreadable ones."""

    def __str__(self) -> str:
        return f"{self.args[0]}: nested too deeply, or contains itself"


class UnknownWindowError(InvalidRequestError):
    """The model's window is unknown. `cause` holds no advice, so that a command can name its own flag."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause}: give the window, as in Session(window=128_000)"


class ForeignFormatError(InvalidRequestError):
    """The request is in a format that no provider reads. `cause` does not list those that are read."""

    def __init__(self, cause: str, known: str) -> None:
        super().__init__(cause, known)
        self.cause, self.known = cause, known

    def __str__(self) -> str:
        return f"{self.cause}; backfold reads {self.known}"


class SettingError(BackfoldError, ValueError):
    """An argument has a value that cannot work. Callers catch it as either of its bases."""


class NoStoreError(SettingError):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no store at {name}. Check the URL, or leave out --store for the default")


class StoreDownError(BackfoldError):
    """The store cannot be used just now. Turns go on from memory, so only commands and deletions show it."""


class RedactionError(BackfoldError):
    """The caller's `redact` function failed, so its text was neither stored nor sent."""
