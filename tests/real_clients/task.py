"""The scripted model: it reads one file a round, and checks that each arrives. Then it may recall."""

import random
import re

from agents import write
from support.prose import Prose
from support.provider import Reply

SUMMARY = (
    "<summary>\nGoal: read the notes in order.\nDone: read {}.\nNext step: read the next note.\n</summary>"
)
# In plain words, which the memory text's index of names does not pick up. By note.
DETAILS = (("the lighthouse keeper", "feeds seven otters"), ("the ferry pilot", "collects blue kettles"))
NOTE = re.compile(r"NOTE-(\d+)-TEXT")
MEMORY = re.compile(r"<previous_review_summary>.*?</previous_review_summary>", re.S)


class Task:
    def __init__(self, client, folder):
        self.client, self.folder = client, folder
        self.prose = Prose(random.Random(0), wide=False)
        self.asked = self.rounds = self.goal = 0
        self.output_chars, self.remark_chars = client.output_chars, 0
        self.prompt_every = self.prompted = 0
        self.turns, self.summaries = [], []
        self.compactions = []  # for each summary of the client's own, the size of the turn before it
        self.summarized_from = 0  # the latest note that a summary has begun with
        self.repeats = []  # for each call that went back to it or before, the turn that it came after
        self.last_words = "Finished."
        self.wanted = None  # a detail to recall once the notes are read
        self.recalls = []  # the turns that called the tool

    def __call__(self, call):
        sent = call.raw.decode(errors="replace") if call.body is None else str(call.body)
        if "<summary></summary>" in sent:
            return self._summary(call, sent)
        if self.client.compacts(call):
            self.compactions.append(self.turns[-1].tokens)
            return SUMMARY.format("the earlier notes")
        if not self.client.is_turn(call):
            return "Reading notes"
        self.turns.append(call)
        self.rounds += self.asked > self.rounds and f"NOTE-{self.asked}-TEXT" in sent
        # The first reference is the oldest, and the details are in the first notes.
        reference = re.search(r"(?:asks for it:|give the reference) ([\w-]+)", sent)
        if self.rounds >= self.goal and self.wanted and reference:
            arguments, self.wanted = {"conversation": reference[1], "query": self.wanted}, None
            self.recalls.append(call)
            return self.client.recall(call, arguments)
        if self.asked > self.rounds or self.asked >= self.goal or self.compactions:
            return Reply(self.last_words, thinking="That was the last note.")
        if self.prompt_every and self.asked - self.prompted >= self.prompt_every:
            self.prompted = self.asked
            write(self.folder / "paused", "")
            return Reply("Shall I go on?")
        self.asked += 1
        path = self.folder / f"note{self.asked}.txt"
        details = [" ".join(detail) for detail in DETAILS[self.asked - 1 : self.asked]]
        text = self.prose.output(f"NOTE-{self.asked}-TEXT", self.output_chars)
        lines = text.split("\n")
        if details:  # The record quotes lines by their starts, so a detail goes inside a long one.
            lines[1:13] = [" ".join([*lines[1:11], *details, *lines[11:13]])]
        write(path, "\n".join(lines))
        remark = self.prose.output("Noted.", self.remark_chars) if self.remark_chars else self.prose.remark()
        return Reply(remark, [self.client.read(call, path)], thinking=self.prose.remark())

    def _summary(self, call, sent):
        self.summaries.append(call)
        # One that continues the agent's request also sees the newest rounds, so only its start tells.
        notes = map(int, NOTE.findall(MEMORY.sub("", sent)))
        first = next((note for note in notes if note > len(DETAILS)), 0)  # recall quotes the others
        if 0 < first <= self.summarized_from:
            self.repeats.append(len(self.turns))
        self.summarized_from = max(first, self.summarized_from)
        return SUMMARY.format(f"the notes from number {first} on" if first else "the earlier notes")
