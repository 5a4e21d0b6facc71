"""Running `backfold` commands: in this process, or as a server of its own."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx2
from click.testing import CliRunner

from backfold.cli import main

BACKFOLD = [sys.executable, "-m", "backfold"]


@contextmanager
def serving(*arguments, **variables):
    command = [*BACKFOLD, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, encoding="utf-8", env=os.environ | variables
    ) as process:
        try:
            url = re.search(r"Listening on (\S+)", process.stderr.readline())[1]
            with httpx2.Client(base_url=url) as client:
                yield client
        finally:
            process.send_signal(signal.SIGTERM)
            client.log = process.communicate(timeout=20)[1]


def run(*arguments, input=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)
