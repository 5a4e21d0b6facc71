"""A file that backfold writes is private, and is whole or untouched."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from backfold import InvalidRequestError
from backfold.files import create_private, decode, write_private

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def in_a_process(path, before="", **options):
    program = f"from backfold.files import write_private\n{before}\nwrite_private({str(path)!r}, b'new' * 50)"
    return subprocess.run([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(("old", "new"), [(None, 0o600), (0o666, 0o600), (0o755, 0o600), (0o200, 0o200)])
def test_only_the_owner_has_rights_and_gains_none(old, new, tmp_path):
    file = tmp_path / ("x" * 250)
    if old:
        file.touch(old)
    write_private(file, b"new")
    assert (mode(file), file.stat().st_size, list(tmp_path.iterdir())) == (new, 3, [file])


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    file = tmp_path / "out"
    file.write_bytes(b"old")
    result = in_a_process(file, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))")
    assert "File too large" in result.stderr
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (b"old", [file])


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("make", [create_private, lambda path: write_private(path, b"")])
def test_a_link_leads_to_its_target(make, exists, tmp_path):
    link, target = tmp_path / "link", tmp_path / "target"
    link.symlink_to("target")
    if exists:
        target.touch(0o600)
    make(link)
    assert (link.is_symlink(), mode(target)) == (True, 0o600)


def test_creating_keeps_what_is_there(tmp_path):
    (tmp_path / "log").write_text("earlier")
    create_private(tmp_path / "log")
    assert (tmp_path / "log").read_text() == "earlier"


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(pipe.read_bytes)
        write_private(pipe, b"new")
    assert (read.result(), pipe.is_fifo()) == (b"new", True)


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_standard_output_by_name_is_not_replaced(name, tmp_path):
    assert in_a_process(name, stdout=subprocess.PIPE).stdout == "new" * 50
    file = tmp_path / "out"
    file.write_text("old")
    with file.open("a") as appended:
        in_a_process(name, stdout=appended)
    assert file.read_text() == "old" + "new" * 50


@pytest.mark.parametrize("name", ["", "missing/", "missing/file", "loop"])
def test_what_cannot_be_a_file_is_an_error(name, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError):
        write_private(f"{tmp_path}/{name}", b"new")
    assert [path.is_symlink() for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_decoded_with_or_without_a_byte_order_mark(encoding, mark):
    text = '{"text": "你好 🐍"}'
    assert decode((mark + text).encode(encoding)) == text


def test_bytes_that_are_no_text_are_refused_with_their_line_or_replaced():
    data = "a\nbé c".encode("latin-1")
    with pytest.raises(InvalidRequestError, match="line 2: not UTF-8 text"):
        decode(data)
    assert decode(data, "replace") == "a\nb\ufffd c"
