"""The token that `backfold serve` makes for its page: where it is kept, and where it is shown."""

import json
import os
import re
import socket
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier

import httpx2
import pytest
from support.commands import BACKFOLD
from support.fronts import post
from support.watching import titled

from backfold.cli.tokens import kept_token, token_file

TITLE = "Rotate the zebra key."


@pytest.fixture
def served(provider, tmp_path):
    @contextmanager
    def served(*options, log_mode=0o600):
        """A client of a `backfold serve` that logs to a file. `client.log` is what it said as it started."""
        log = tmp_path / "serve.log"
        command = [*BACKFOLD, "serve", "--port", "0", "--upstream", provider.url, "--window", "6k", *options]
        log.touch()
        log.chmod(log_mode)
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
            try:
                while not (found := re.search(r"Listening on (\S+)", log.read_text())):
                    assert process.poll() is None, log.read_text()
                    time.sleep(0.02)
                with httpx2.Client(base_url=found[1], timeout=60) as client:
                    client.get("/_backfold/health").raise_for_status()
                    client.log = log.read_text()
                    yield client
            finally:
                process.terminate()

    return served


def printed_token(log):
    return re.search(r"shown at http://\S+/(\w+)/_backfold/\n", log)[1]


def titles(client, start=""):
    listed = client.get(f"{start}/_backfold/api").raise_for_status().json()
    return [row["title"] for row in listed["conversations"]["rows"]]


def test_text_needs_the_printed_address_which_outlasts_a_restart(served):
    with served() as client:
        post(client, titled(TITLE))
        token = printed_token(client.log)
        assert (titles(client), titles(client, f"/{token}")) == ([None], [TITLE])
        assert client.get("/_backfold/metrics").status_code == 200
    with served() as client:
        assert (printed_token(client.log), titles(client, f"/{token}")) == (token, [TITLE])
    assert stat.S_IMODE(token_file("page-token").stat().st_mode) == 0o600


@pytest.mark.parametrize(("log_format", "log_mode"), [("json", 0o600), ("text", 0o644), ("text", 0o640)])
@pytest.mark.broad
def test_a_log_that_others_may_read_names_the_file_in_place_of_the_token(served, log_format, log_mode):
    with served("--log-format", log_format, log_mode=log_mode) as client:
        token = token_file("page-token").read_text().strip()
        post(client, titled(TITLE))
        assert titles(client, f"/{token}") == [TITLE]
    assert token not in client.log and str(token_file("page-token")) in client.log
    assert log_format == "text" or json.loads(client.log)["level"] == "info"


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_pipe_gets_the_token_and_a_journals_socket_does_not(kind):
    read, write = os.pipe() if kind == "pipe" else (end.detach() for end in socket.socketpair())
    command = [*BACKFOLD, "serve", "--port", "0", "--upstream", "http://127.0.0.1:9"]
    with open(read) as log, subprocess.Popen(command, stderr=write) as process:
        os.close(write)
        line = log.readline()
        process.terminate()
    assert (token_file("page-token").read_text().strip() in line) == (kind == "pipe")


def test_proxies_that_start_at_once_agree(tmp_path):
    together = Barrier(8)

    def start(file):
        together.wait()
        return kept_token(file)

    with ThreadPoolExecutor(8) as pool:
        for number in range(20):
            file = tmp_path / str(number) / "page-token"
            assert len(set(pool.map(start, [file] * 8))) == 1
            assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [("a" * 24, 0o644, "other accounts have access"), ("", 0o600, "no token"), (None, 0, "folder writable")],
)
@pytest.mark.broad
def test_a_file_that_cannot_be_used_gives_a_token_for_this_start_only(served, sqlite, content, mode, cause):
    file = token_file("page-token")
    if content is None:
        file.parent.write_text("This is in the folder's way, even for root.")
    else:
        file.parent.mkdir()
        file.write_text(content)
        file.chmod(mode)
    with served("--store", sqlite) as client:
        post(client, titled(TITLE))
        assert titles(client, f"/{printed_token(client.log)}") == [TITLE]
        assert client.get(f"/{'a' * 24}/_backfold/api").status_code == 404
    assert cause in client.log and str(file) in client.log


@pytest.mark.parametrize("options", [("--store", "memory"), ("--operator-token", "chosen-by-hand")])
def test_no_file_is_written_for_a_store_in_memory_or_a_token_of_ones_own(served, options):
    with served(*options) as client:
        post(client, titled(TITLE))
        token = printed_token(client.log) if "memory" in options else options[1]
        assert titles(client, f"/{token}") == [TITLE]
    assert not token_file("page-token").exists() and "chosen-by-hand" not in client.log
