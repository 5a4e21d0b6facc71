"""What the commands write is private and whole, or they say where the write failed."""

import os
import subprocess
from pathlib import Path

import pytest
from support.commands import BACKFOLD

resource = pytest.importorskip("resource")

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "conversation.json")
PING = '{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n'


def backfold(*arguments, **options):
    return subprocess.run([*BACKFOLD, *arguments], stderr=subprocess.PIPE, text=True, umask=0, **options)


def with_little_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))


@pytest.mark.parametrize("command", [("compress", EXAMPLE, "-o"), ("replay", EXAMPLE, "--html")])
@pytest.mark.broad
def test_a_file_is_private_and_outlives_a_failed_write(command, tmp_path):
    (folder := tmp_path / "out").mkdir()
    file = folder / "file"
    assert backfold(*command, file).returncode == 0
    good = file.read_bytes()
    failed = backfold(*command, file, preexec_fn=with_little_room)
    assert (failed.returncode, failed.stderr.splitlines()[-1]) == (1, f"Error: {file}: File too large")
    assert (file.read_bytes(), file.stat().st_mode & 0o777, list(folder.iterdir())) == (good, 0o600, [file])


@pytest.mark.parametrize(
    "command",
    [
        ("compress", EXAMPLE),
        ("compress", EXAMPLE, "-o", "/dev/stdout"),
        ("inspect", EXAMPLE),
        ("inspect", EXAMPLE, "--json"),
        ("replay", EXAMPLE),
        ("sessions", "list"),
        ("mcp",),
        ("--help",),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.broad
def test_a_failed_write_to_standard_output_names_it(command, unbuffered, tmp_path):
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with (tmp_path / "out").open("w") as file:
        result = backfold(*command, stdout=file, input=PING, preexec_fn=with_little_room, env=environment)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert result.stderr.splitlines()[-1] == "Error: standard output: File too large"


def test_a_closed_standard_output_is_no_success():
    result = backfold("inspect", EXAMPLE, preexec_fn=lambda: os.close(1))
    assert (result.returncode, result.stderr) == (1, "Error: standard output: Bad file descriptor\n")


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.broad
def test_a_reader_that_has_left_gets_no_complaint(options):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        result = backfold("inspect", EXAMPLE, *options, stdout=pipe)
    assert (result.returncode, result.stderr) == (1, "")
