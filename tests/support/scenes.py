"""Short scenes in any wire format, and what is left of them after a fold."""

import re

from backfold import Policy, Session
from backfold.memory import record
from backfold.memory.section import read_sections
from backfold.memory.text import parse
from support.conversations import Agent
from support.validator import validate
from support.views import memory_of


class Scene(Agent):
    def __init__(self, format="openai", **options):
        super().__init__(format, plain=True, **options)

    def call(self, name, arguments, result="ok"):
        return self.step(calls=[(name, arguments)], output=lambda marker, chars: result)

    def talk(self, model, *user):
        """A reply with no call, and then a message in the user's role for each text."""
        self.messages.extend(self._dialect.round(len(self.messages), model, "Hm.", [], self.request()))
        return self.hear(*user)

    def hear(self, *texts):
        self.messages.extend(map(self._dialect.user, texts))
        return self

    def work(self, rounds=8):
        """Rounds that change no working state."""
        return self.run(rounds, calls=[("search", {"pattern": "total"})])

    def folded(self, window=20_000, summarizer=lambda request: "Work went on.", **policy):
        session = Session(window=window, summarizer=summarizer, policy=Policy(target=0.01, **policy))
        view = session.compress(self.request())
        validate(self.format, view.request)
        assert memory_of(view)
        return view


def said(view):
    """The user's words in the memory text, each with its status."""
    return re.findall(r"<user_said (\w+)[^>]*>(.*?)</user_said>", memory_of(view), re.S)


def state(view, section):
    """A section of the working state: each item's body, by its head."""
    items = read_sections(parse(memory_of(view)).working).get(section.heading, {})
    return {head: item.body for head, item in items.items()}


def recorded(view, kind):
    """The record's steps of one kind: each body, by its head."""
    steps = record.read(parse(memory_of(view)).record)
    return {step.head: step.body for step in steps if step.kind is kind}


def down(request):
    raise RuntimeError("the summarizer is down")
