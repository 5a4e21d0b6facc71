"""Draws an answer as Markdown while it streams.

A finished block is printed once. The open one is a draft, which is redrawn as it grows. Only this file
writes control sequences: the text is made `inert` before parsing, and again after, since parsing decodes.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections import Counter
from types import MappingProxyType
from typing import Any, ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Markdown
from rich.segment import Segment, Segments
from rich.syntax import Syntax
from rich.text import Text

from backfold.agents.display import inert

_LONGEST_STYLED_DRAFT = 2000  # A draft with more characters is shown plain, since each piece redraws it.
_REST = 3  # A rest lasts this many times as long as the last drawing took.
_FENCE = re.compile(r"(?:```|~~~)[\w+#-]*$", re.MULTILINE)


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Code gets no margin or background, so that it can be copied."""
        code = str(self.text).rstrip()
        yield Syntax(code, self.lexer_name, theme="ansi_dark", word_wrap=True, background_color="default")


class _Markdown(Markdown):
    elements: ClassVar[Any] = MappingProxyType(Markdown.elements | {"fence": _Code, "code_block": _Code})


def _parser() -> MarkdownIt:
    """A parser without the rules that hide text, such as the `<T>` of `List<T>`."""
    return (
        MarkdownIt(options_update={"html": False}).enable("table").disable(["entity", "image", "reference"])
    )


def _letters(text: str) -> Counter[str]:
    return Counter(filter(str.isalpha, text))


class MarkdownWriter:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._parser, self._block_parser = _parser(), _parser().disable("inline")
        self._open = ""  # the text of the block that may still grow
        self._draft: list[str] = []  # its lines on the screen
        self._after_block = False

    def write(self, piece: str) -> None:
        self._open += inert(piece)
        if "\n" in piece:
            *lines, rest = self._open.split("\n")
            tokens = self._block_parser.parse("\n".join(lines))
            starts = [token.map[0] for token in tokens if token.map and token.level == 0]
            for start, end in zip([0, *starts[1:]], starts[1:], strict=False):
                self._print("\n".join(lines[start:end]))
                self._open = "\n".join([*lines[end:], rest])
        width, height = self._console.size
        is_short = len(self._open) <= _LONGEST_STYLED_DRAFT
        lines = self._styled(self._open) if is_short else self._plain(self._open[-width * height :])
        # The cursor cannot go back to a line that has scrolled off.
        self._redraw(self._spaced(lines)[-max(height - 2, 1) :])

    def finish(self) -> None:
        if self._open:
            self._print(self._open)
        self._open, self._after_block = "", False

    def _print(self, block: str) -> None:
        self._redraw(self._spaced(self._styled(block)))
        self._draft, self._after_block = [], True

    def _spaced(self, lines: list[str]) -> list[str]:
        return ["", *lines] if lines and self._after_block else lines

    def _redraw(self, lines: list[str]) -> None:
        pairs = enumerate(zip(self._draft, lines, strict=False))
        same = next((at for at, (old, new) in pairs if old != new), min(len(self._draft), len(lines)))
        erase = "\x1b[A\x1b[2K" * (len(self._draft) - same)
        self._console.file.write(erase + "".join(f"{line}\n" for line in lines[same:]))
        self._console.file.flush()
        self._draft = lines

    def _styled(self, text: str) -> list[str]:
        markdown = _Markdown("", hyperlinks=False)  # A link then shows where it leads.
        markdown.parsed = self._parser.parse(text)
        for block in markdown.parsed:
            for token in block.children or ():
                if token.type == "softbreak":  # The model's own line breaks are kept.
                    token.type = "hardbreak"
        lines = self._console.render_lines(markdown, pad=False)
        drawn = "".join(segment.text for line in lines for segment in line)
        if _letters(_FENCE.sub("", text)) - _letters(drawn):  # A wide table or a deep list has lost words.
            return self._plain(text)
        return self._encoded(lines)

    def _plain(self, text: str) -> list[str]:
        return self._encoded(self._console.render_lines(Text(text, overflow="fold"), pad=False))

    def _encoded(self, lines: list[list[Segment]]) -> list[str]:
        """The lines with their styles, less the blanks around the block and at each line's end."""
        encoded = []
        for line in lines:
            text = Text.assemble(*((inert(part.text), part.style or "") for part in line if not part.control))
            text.rstrip()
            with self._console.capture() as captured:
                self._console.print(Segments(text.render(self._console)), end="", crop=False)
            encoded.append(captured.get())
        block = "\n".join(encoded).strip("\n")
        return block.split("\n") if block else []


class Paced:
    """Rests after each drawing, since a fast model sends pieces quicker than Markdown can be redrawn.

    The pieces that come during a rest are drawn together when it ends.
    """

    def __init__(self, writer: MarkdownWriter) -> None:
        self._writer = writer
        self._pieces: list[str] = []
        self._resting: asyncio.TimerHandle | None = None

    def write(self, piece: str) -> None:
        self._pieces.append(piece)
        if self._resting is None:
            self._draw()

    def finish(self) -> None:
        if self._resting:
            self._resting.cancel()
        self._flush()
        self._writer.finish()

    def _draw(self) -> None:
        began = time.monotonic()
        if self._flush():
            rest = (time.monotonic() - began) * _REST
            self._resting = asyncio.get_running_loop().call_later(rest, self._draw)

    def _flush(self) -> str:
        text, self._pieces, self._resting = "".join(self._pieces), [], None
        if text:
            self._writer.write(text)
        return text
