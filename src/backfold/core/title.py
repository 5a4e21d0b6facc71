"""What tells one conversation from another at a glance."""

from __future__ import annotations

from backfold.clients import markers
from backfold.core.rewrite import Layout
from backfold.providers.plain import plain
from backfold.text import headline, one_line
from backfold.transcript.request import Request

_FURTHER = 20  # messages after the opening, which may be all a client's own
_LENGTH = 120


def title_of(layout: Layout) -> tuple[str, int]:
    """The first words that the user typed, and how many leading messages decide that."""
    frozen = layout.frozen
    for end in (frozen.end, frozen.end + _FURTHER):
        for piece in layout.redacted.read(frozen.live, end):
            if piece.voice == "user" and (title := headline(piece.text, _LENGTH)):
                return title, piece.place[0] + 1
    return "", end


def project_of(request: Request, layout: Layout) -> str:
    """The name of the folder in which a coding agent says that it works."""
    transcript = layout.transcript
    texts = [text for text in transcript.form.system_texts(plain(request.envelope.system)) if text]
    texts += (part.text for entry in transcript.entries[: layout.frozen.end] for part in entry.message.parts)
    folder = transcript.cleaned(next(filter(None, map(markers.folder_in, texts)), ""))
    return one_line(folder.replace("\\", "/").rstrip("/").rpartition("/")[2], 60)
