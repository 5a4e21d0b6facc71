"""Conversations of any size, with about as many distinct paths and symbols as a coding agent's."""

import json
import random

from backfold.transcript.counting import estimate

_WORDS = (
    "order user cart price stock token cache queue retry batch index parse load save check merge "
    "route event batch limit owner draft audit grant quota shard lease trace scope field"
)


class Talk:
    """A Chat Completions request that grows by one round at a time."""

    def __init__(self):
        self.messages = [
            {"role": "system", "content": "You are a coding agent."},
            {"role": "user", "content": "Fix the failing tests."},
        ]
        self.request = {"model": "m", "messages": self.messages}
        self.tokens = 0
        self._words = _WORDS.split()
        self._random = random.Random(0)

    def add(self, output=None, *, arguments=None, lines=40):
        output = self.code(lines) if output is None else output
        arguments = arguments or {"path": f"src/{self._name('/', 2)}/{self._name('_', 2)}.py"}
        function = {"name": "read", "arguments": json.dumps(arguments, ensure_ascii=False)}
        call = {"id": f"c{len(self.messages)}", "type": "function", "function": function}
        self.messages += [
            {"role": "assistant", "content": "Reading on.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": output},
        ]
        self.tokens += estimate(output)
        return self

    def grow(self, *, messages=0, tokens=0, lines=40):
        while len(self.messages) < messages or self.tokens < tokens:
            self.add(lines=lines)
        return self

    def code(self, lines):
        return "\n".join(
            f"    {self._name('_', 2)} = self.{self._name('_', 3)}(item, {line})  # see above"
            for line in range(lines)
        )

    def _name(self, separator, words):
        return separator.join(self._random.choices(self._words, k=words))
