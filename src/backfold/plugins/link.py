"""The engine's end of its link to a shim. `shims/link.js` is the other end.

Each message is one line of JSON:

    from the shim   {id, call, ...}                    a call, which gets {id, result} or {id, error}
                    {answer, text | error, ...}        the outcome of an ask
    to the shim     {ask, session, seconds, ...}       make a model call
                    {tell}, {status}                   for the user: a notice; the status line
                    {busy}                             a summary is running, so an answer may take long
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

from backfold.errors import BackfoldError
from backfold.providers.plain import Json, decode_json
from backfold.summarizers.request import SummaryError
from backfold.text import one_line
from backfold.waiting import spawn

log = logging.getLogger("backfold")

PROTOCOL = 1  # raise it when an installed shim could not work with this engine
Calls = Mapping[str, Callable[[Json], object]]
_POLL_SECONDS, _POLLS_PER_BEAT = 0.025, 80


class Link:
    def __init__(self, incoming: Iterable[bytes], outgoing: IO[bytes]) -> None:
        self.incoming, self._outgoing = incoming, outgoing
        self._writing = threading.Lock()
        self._numbers = count(1)
        self._asked: dict[int, SimpleQueue[Json]] = {}

    def send(self, **message: object) -> bool:
        """False if the client has gone."""
        try:
            with self._writing:
                self._outgoing.write(json.dumps(message).encode() + b"\n")
                self._outgoing.flush()
        except (OSError, ValueError):
            return False
        return True

    def ask(self, seconds: float, **request: object) -> Json:
        """Has the client call its model, and waits for the outcome."""
        number = next(self._numbers)
        answers = self._asked[number] = SimpleQueue()
        try:
            self.send(ask=number, seconds=seconds, **request)
            return answers.get(timeout=seconds)
        except Empty:
            raise SummaryError("timeout") from None
        finally:
            del self._asked[number]

    def serve(self, calls: Calls, in_order: Iterable[str] = ()) -> None:
        """Answers until the input ends. A call may wait for a summary, so each has a thread.

        The calls named in `in_order` are quick, and end before the next one begins.
        """
        for line in self.incoming:
            message = decode_json(line)
            if "answer" in message:
                if answers := self._asked.get(message["answer"]):
                    answers.put(message)
            elif message["call"] in in_order:
                self._answer(calls, message)
            else:
                spawn(self._answer, calls, message)

    def _answer(self, calls: Calls, message: Json) -> None:
        try:
            self.send(id=message["id"], result=calls[message["call"]](message))
        except Exception as error:  # the shim tells the user, and lets the client go on alone
            log.debug("A call failed", exc_info=True)
            cause = str(error) if isinstance(error, BackfoldError) else f"{type(error).__name__}: {error}"
            self.send(id=message["id"], error=one_line(cause))

    def through_files(self, folder: Path) -> None:
        """For a shim that cannot keep our input open. It writes its lines to numbered files instead."""
        self.incoming = self._files(folder)
        self.send(inbox=str(folder))

    def _files(self, folder: Path) -> Iterator[bytes]:
        file = folder / "0"
        for poll in count():
            with suppress(FileNotFoundError):
                while (line := file.read_bytes()).endswith(b"\n"):  # or else it is still being written
                    with suppress(PermissionError):  # on Windows, its writer may still have it open
                        file.unlink()
                    file = folder / str(int(file.name) + 1)
                    yield line
            # No end of input shows that the client has gone, but a failed write does.
            if not poll % _POLLS_PER_BEAT and not self.send():
                return
            time.sleep(_POLL_SECONDS)
