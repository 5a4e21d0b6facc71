"""The error for a framework that is not installed."""


def missing(extra: str, error: ImportError) -> ImportError:
    advice = f"pip install 'backfold[{extra}]'"
    return ImportError(f"this adapter needs the {extra} extra: {advice} ({error})", name=error.name)
