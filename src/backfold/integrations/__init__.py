"""Adapters for agent frameworks, one module for each. A module needs the extra of its own name."""


def missing(extra: str, error: ImportError) -> ImportError:
    """The error for a framework that is not installed."""
    advice = f"pip install 'backfold[{extra}]'"
    return ImportError(f"this adapter needs the {extra} extra: {advice} ({error})", name=error.name)
