"""Markdown in the chat, as a terminal emulator shows it."""

import asyncio
import random
import re
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from support import agents
from support.screens import ANSWER, shown, written

from backfold.agents.chat.markdown import Paced
from backfold.cli import main

folder, model = agents.folder, agents.model


def test_marks_become_styles_and_no_text_is_hidden():
    drawn = shown([ANSWER])
    assert "Use bold, code and a link (https://example.com/a).\nA List<T> stays." in drawn
    assert 'def f():\n\n    return "**kept**"' in drawn
    assert "##" not in drawn and "```" not in drawn and "\x1b[1mbold" in written([ANSWER])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("text", [ANSWER, "```\n" + "".join(f"line {n}\n" for n in range(30)) + "```\nEnd."])
def test_a_stream_ends_up_as_the_whole_text_would(text, seed):
    cuts = sorted(random.Random(seed).sample(range(len(text)), 40))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert shown(pieces) == shown([text])


@pytest.mark.parametrize("text", ["\x1b[2J", "&#27;[2J", "[a](x%1b[2J)", "<http://a/%1B[2J>", "[red]a[/red]"])
def test_no_spelling_of_a_control_code_reaches_the_terminal(text):
    assert not re.search(r"\x1b(\[2J|\[31m|\])", written([text]))


def test_a_terminal_gets_it_rendered_and_a_pipe_as_it_is(folder, model):
    model.turn = lambda call: "It is **done**."
    assert CliRunner().invoke(main, ["chat", *model.options()], "Hi").stdout == "It is **done**.\n"
    with agents.terminal("chat", *model.options()) as screen:
        screen.prompt()
        assert "It is done.\n" in screen.enter("Hi")


def test_pieces_that_come_during_a_rest_are_drawn_together_with_no_further_piece():
    async def stream():
        drawn, caught_up = [], asyncio.Event()
        writer = SimpleNamespace(write=lambda text: (drawn.append(text), caught_up.set()), finish=list)
        paced = Paced(writer)
        for piece in "abc":
            paced.write(piece)
        caught_up.clear()
        await caught_up.wait()
        paced.write("d")
        paced.finish()
        return drawn

    assert asyncio.run(stream()) == ["a", "bc", "d"]
