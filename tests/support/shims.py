"""A stand-in for a client's shim, which speaks to a real engine in a process of its own."""

import json
import subprocess
from itertools import count
from pathlib import Path

from support.commands import BACKFOLD

SUMMARY = "<summary>The agent read the files, and found the fault in the cart.</summary>"


class Shim:
    def __init__(self, client):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*BACKFOLD, "plugin", client], **pipes)
        self.answer = lambda ask: {"text": SUMMARY, "stop": "stop", "usage": [1000, 0, 0, 20]}
        self.asks, self.told, self.statuses = [], [], []
        self._ids, self._files = count(1), count()
        self._inbox = Path(self._hear()["inbox"]) if client == "claude" else None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        self.process.communicate(timeout=20)

    def call(self, name, **data):
        """Its result. Summaries are answered meanwhile."""
        self._send({"id": (id := next(self._ids)), "call": name, "size": 0, **data})
        while (message := self._hear()).get("id") != id:
            pass
        return message["result"] if "result" in message else RuntimeError(message["error"])

    def _send(self, message):
        line = json.dumps(message).encode() + b"\n"
        if self._inbox:
            (self._inbox / str(next(self._files))).write_bytes(line)
        else:
            self.process.stdin.write(line)
            self.process.stdin.flush()

    def _hear(self):
        message = json.loads(self.process.stdout.readline())
        if "ask" in message:
            self.asks.append(message)
            self._send({"answer": message["ask"], **self.answer(message)})
        self.told += filter(None, [message.get("tell")])
        self.statuses += filter(None, [message.get("status")])
        return message


def unspliced(originals, view):
    return [originals[one] if isinstance(one, int) else one for one in view]
