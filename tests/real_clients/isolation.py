"""A network namespace with nothing but loopback, and the processes that run in it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

BACKFOLD = [sys.executable, "-m", "backfold"]
_INSIDE = "BACKFOLD_TEST_NAMESPACE"


def enter():
    """Start this script again in a new namespace. It returns only there."""
    if _INSIDE not in os.environ:
        unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
        try:
            os.environ[_INSIDE] = os.readlink("/proc/self/ns/net")
            os.execvp("unshare", [*unshare, sys.executable, *sys.argv])
        except OSError as error:
            sys.exit(f"Refusing to run without a network namespace: {error}")
    moved = os.environ[_INSIDE] != os.readlink("/proc/self/ns/net")
    if not moved or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Refusing to run: this network namespace has more than loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def environment(home):
    """None of the caller's keys or settings."""
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    return kept | {"HOME": str(home), "LANG": "C.UTF-8"}


def processes():
    """The id and the command line of each in this namespace. Any account on the machine could read them."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "ns/net") == os.readlink("/proc/self/ns/net"):
                yield int(process.name), (process / "cmdline").read_text(errors="replace")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def started(command, log, **options):
    """A process whose children end with it."""
    with log.open("ab") as output:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, start_new_session=True, **pipes, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def serving(upstream, folder, *options):
    """The URL of a `backfold serve`, which logs JSON to `proxy.log`."""
    port, log = free_port(), folder / "proxy.log"
    command = [*BACKFOLD, "serve", "--upstream", upstream, "--port", str(port), "--log-format", "json"]
    with started([*command, *options], log, env=environment(folder)) as process:
        wait_for(lambda: "Listening" in log.read_text(), process)
        yield f"http://127.0.0.1:{port}"


def wait_for(ready, process=None):
    deadline = time.monotonic() + 120
    while not ready():
        if (process and process.poll() is not None) or time.monotonic() > deadline:
            raise RuntimeError(f"{process.args[0] if process else 'the work'} did not start")
        time.sleep(0.1)
