"""The limits of size, and what `import backfold` loads."""

import subprocess
import sys

import pytest
from support.logs import load

import backfold
from backfold import InvalidRequestError, Session
from backfold.replay.files import MAX_FILE

HELLO = {"role": "user", "content": "Hello."}


@pytest.mark.parametrize("wrap", [list, lambda messages: {"messages": messages}])
def test_too_many_messages(wrap):
    with pytest.raises(InvalidRequestError, match="500,001 messages; the limit is 500,000"):
        Session(window=8_000).prepare(wrap([HELLO] * 500_001))


def test_too_long_a_message_is_refused_before_it_is_counted_and_the_session_goes_on():
    counted = []
    session = Session(window=8_000, counter=lambda text: counted.append(len(text)) or 1)
    blocks = [{"type": "text", "text": "x" * 1_000_000}] * 101
    with pytest.raises(InvalidRequestError, match=r"messages\[1\]: 101,000,000 characters"):
        session.prepare([HELLO, {"role": "user", "content": blocks}])
    assert max(counted, default=0) < 100
    assert session.prepare([HELLO]).request == [HELLO]


def test_too_large_a_file():
    with pytest.raises(InvalidRequestError, match="larger than 256 MiB"):
        load(bytes(MAX_FILE + 1), print)


def test_public_names_are_loaded_on_first_use():
    script = "import sys, backfold; print([name for name in sys.modules if name.startswith('backfold.')])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
    assert [getattr(backfold, name).__name__ for name in backfold.__all__] == backfold.__all__
    assert set(backfold.__all__) <= set(dir(backfold))
    assert not hasattr(backfold, "Ladder")
