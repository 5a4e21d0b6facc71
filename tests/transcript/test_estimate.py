"""The estimate against counts that tiktoken gave with o200k_base."""

import pytest
from support import machine_text
from support.machine_text import sample
from support.views import kinds

from backfold import Session
from backfold.transcript.counting import estimate

PROSE = (
    "The session remembers only which prefix was replaced, so a summary that fails can lose nothing. "
    "When the user comes back the next morning and asks what was decided, the answer should still be there. "
)
CODE = '''def total(orders: list[Order]) -> int:
    """The sum in cents."""
    if not orders:
        return 0
    return sum(order.price * order.count for order in orders if order.is_paid)
'''
COUNTS = {
    "browser_console": 1964,
    "browser_stack": 3936,
    "minified_stack": 1410,
    "node_stack": 1958,
    "java_stack": 3475,
    "python_traceback": 4520,
    "go_panic": 4998,
    "rust_backtrace": 4711,
    "ci_log": 2387,
    "android_log": 2647,
    "access_log": 4410,
    "json_log": 4581,
    "ansi_colours": 3429,
    "escaped_ansi": 4862,
    "progress_bars": 3166,
    "spinners": 811,
    "box_table": 2625,
    "file_tree": 905,
    "markdown_table": 1669,
    "hex_dump": 4927,
    "hashes": 2751,
    "uuids": 2396,
    "base64_data": 5354,
    "web_tokens": 8963,
    "random_ids": 1810,
    "url_encoded": 7623,
    "unicode_escapes": 4334,
    "csv_numbers": 2723,
    "long_numbers": 1399,
    "lock_file": 7991,
    "windows_log": 2635,
    "blank_lines": 301,
    "logged_floats": 4118,
    "typed_arrays": 9673,
    "small_numbers": 2630,
    "go_tests": 1748,
    "python_tests": 2379,
    "binary_data": 4649,
    "symbol_grid": 2619,
    "sequences": 3312,
    "letter_grid": 1639,
    "capitals": 752,
}
# Without a vocabulary, random letters are hard to tell from words.
TOLERANCES = {"sequences": 0.25, "letter_grid": 0.15}


@pytest.mark.parametrize("kind", machine_text.KINDS, ids=lambda kind: kind.__name__)
def test_what_programs_print(kind):
    name = kind.__name__
    assert estimate(sample(kind)) == pytest.approx(COUNTS[name], rel=TOLERANCES.get(name, 0.1))


@pytest.mark.parametrize(("text", "count"), [(PROSE, 781), (CODE, 920)], ids=["prose", "code"])
def test_prose_and_code(text, count):
    assert estimate(text * 20) == pytest.approx(count, rel=0.1)


@pytest.mark.parametrize("digits", [1, 3, 4, 9, 10, 17, 300])
def test_a_token_holds_three_digits(digits):
    assert estimate("7" * digits) == -(-digits // 3)


def test_no_character_is_free():
    chars = map(chr, [*range(0x3100), 0x4E00, 0xAC00, 0xD800, 0xE000, 0xFFFD, 0x1F600, 0x10FFFF])
    assert [char for char in chars if estimate(char * 1000) < 8] == []


def test_all_of_a_long_text_is_read():
    prose, log = PROSE * 3000, sample(machine_text.typed_arrays)
    assert estimate(prose + log + prose) == pytest.approx(2 * estimate(prose) + estimate(log), abs=10)


def test_a_console_log_larger_than_the_window_is_not_sent_whole():
    log = sample(machine_text.typed_arrays, lines=360)  # 34,835 tokens
    turns = [("user", "Fix the recorder."), ("assistant", "What does the console say?"), ("user", log)]
    with Session(window=32_000) as session:
        view = session.prepare([{"role": role, "content": text} for role, text in turns])
    assert kinds(view) == ["shortened"]
    assert len(view.request[-1]["content"]) / len(log) * 34_835 < 32_000


@pytest.mark.parametrize("kind", machine_text.KINDS, ids=lambda kind: kind.__name__)
def test_lines_that_fit_one_by_one_fit_together(kind):
    text = sample(kind)
    assert estimate(text) <= sum(estimate(line) + 1 for line in text.split("\n"))
