"""A full-screen program on an emulated terminal, which a script can type into and read."""

import re
import time

import pexpect
import pyte

_ROWS, _COLUMNS = 50, 200
_FOR_OTHER_TERMINALS = re.compile(r"\x1b\[[<>=][\d;]*[a-z]")  # keyboard modes, which pyte would print


class Terminal:
    def __init__(self, command, folder, variables):
        self._screen = pyte.Screen(_COLUMNS, _ROWS)
        self._stream = pyte.Stream(self._screen)
        variables = variables | {"TERM": "xterm-256color"}
        options = {"encoding": "utf-8", "codec_errors": "replace", "dimensions": (_ROWS, _COLUMNS)}
        self._program = pexpect.spawn(command[0], command[1:], cwd=folder, env=variables, **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._program.close(force=True)

    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).strip()

    def shows(self, pattern, seconds=60):
        """The match, once the screen has one, or else None."""
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self.text())) and time.monotonic() < deadline:
            try:
                self._stream.feed(_FOR_OTHER_TERMINALS.sub("", self._program.read_nonblocking(1 << 16, 0.2)))
            except pexpect.TIMEOUT:
                continue
            except pexpect.EOF:
                break
        return found

    def enter(self, line):
        """The key comes after a pause, since a program takes what arrives at once for a paste."""
        self._program.send(line)
        self.shows("(?!)", 1)
        self._program.send("\r")
