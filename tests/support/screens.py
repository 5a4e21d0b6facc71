"""What a terminal shows of the chat's Markdown."""

import io

import pyte
from rich.console import Console

from backfold.agents.chat.markdown import MarkdownWriter

WIDTH = 60
ANSWER = """## Plan

Use **bold**, `code` and a [link](https://example.com/a).
A List<T> stays.

1. one
2. two

```python
def f():

    return "**kept**"
```

| a | b |
|---|---|
| 1 | 2 |

The end."""


def written(pieces, height=12):
    console = Console(
        file=io.StringIO(), force_terminal=True, width=WIDTH, height=height, color_system="standard"
    )
    writer = MarkdownWriter(console)
    for piece in pieces:
        writer.write(piece)
    writer.finish()
    return console.file.getvalue()


def shown(pieces, height=12):
    """Every line of a terminal emulator, with those that scrolled off."""
    screen = pyte.HistoryScreen(WIDTH, height, history=10_000)
    pyte.Stream(screen).feed(written(pieces, height).replace("\n", "\r\n"))
    gone = ["".join(line[at].data for at in range(WIDTH)) for line in screen.history.top]
    return "\n".join(line.rstrip() for line in [*gone, *screen.display]).strip()
