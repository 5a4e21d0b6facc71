"""The model test's other half: a seeded run of several users who share a key, and their openings."""

import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import httpx2

import backfold
from backfold.errors import StoreDownError
from backfold.store.store import Store
from support.provider import parse
from support.users import SECRET, User, examples, faithful, prose, said
from support.views import text_of

WINDOW = 2_500
WEIGHTS = {
    **{"talk": 50, "join": 4, "retry": 4, "rewind": 3, "side": 3, "note": 3, "tick": 4, "restart": 2},
    **{"share": 3, "skip_script": 2, "rewind_into_script": 2, "lock": 3},
}
SCRIPT = [
    [
        said("assistant", f"Scripted question {n}? {prose(100, n)}"),
        said("user", f"Choice {n}. {prose(100, -n)}"),
    ]
    for n in range(9)
]


class Crowd:
    """Each user gets the application's opening with some text of their own in it, and follows its script.

    No view or reference may ever reach another's text. A label's export may not either, unless the label
    may have passed between users whom nothing told apart. Those are the users in `alike`.
    """

    def __init__(self, seed, store):
        self.rng = rng = random.Random(seed)
        self.store = store if rng.random() < 0.8 else None
        self.provider = SimpleNamespace(calls=[])
        self.shared = examples(rng.choice([0, 2, 3, 5]))
        self.places = rng.sample(["system", "note", "reasoning", "field"], rng.randrange(3))
        self.scripted, self.echoes = rng.randrange(len(SCRIPT) + 1), rng.random() < 0.5
        self.users, self.seen, self.locked, self.alike = [], Counter(), False, set()
        self.named_apart = not {"system", "field"}.isdisjoint(self.places)

    def run(self, steps):
        def unless_locked(write):
            def call(*arguments):
                if self.locked:
                    raise StoreDownError("the database is locked")
                return write(*arguments)

            return call

        writes = {name: unless_locked(getattr(Store, name)) for name in ("save", "amend", "claim", "ping")}
        with patch.multiple(Store, **writes), ExitStack() as self.stack:
            self.replicas = [self._replica() for _ in range(self.rng.choice([1, 2]) if self.store else 1)]
            self.join(None)
            for name in self.rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=steps):
                self.seen[name] += 1
                # The newest users are the ones that are still at the shared opening.
                getattr(self, name)(self.rng.choice(self.users[-3:]))
            for user in self.users:
                assert not (found := user.foreign(self.store, by_id=False)), ("isolated", found)
                self._check(user)
        self.seen["summaries"] = sum(bool(call.summary) for call in self.provider.calls)
        return self.seen

    def _replica(self):
        def answer(request):
            call = parse("POST", request.url.path, dict(request.headers), request.content)
            call.number = len(self.provider.calls)
            self.provider.calls.append(call)
            choice = {"message": said("assistant", faithful(call)), "finish_reason": "stop"}
            tokens = len(request.content) // 5  # all of them cached, so that summaries are follow-ups
            usage = {"prompt_tokens": tokens, "prompt_tokens_details": {"cached_tokens": tokens}}
            return httpx2.Response(200, json={"choices": [choice], "usage": usage})

        options = {"transport": httpx2.MockTransport(answer), "base_url": "http://127.0.0.1:9"}
        client = self.stack.enter_context(backfold.http_client(window=WINDOW, store=self.store, **options))
        client.relay = client._relay  # noqa: SLF001
        return client

    def _ask(self, user, messages=None):
        if user.changes > 5:  # so many changes of the system prompt look like a client's habit
            self.alike.update(self.users)
        user.ask(self.rng.choice(self.replicas), messages)
        self._check(user)

    def _check(self, user):
        assert not (found := user.foreign(self.store, last=1, by_id=user not in self.alike)), (
            "isolated",
            found,
        )

    # The steps

    def _name(self):
        return f"{chr(ord('A') + len(self.users) % 26)}{len(self.users) // 26 or ''}"

    def join(self, _, step=0):
        name = self._name()
        own = {place: f"SECRET_{name}_{place}" for place in self.places}
        opening = [
            said("system", own.get("system", "Be brief.")),
            *map(dict, self.shared),
            said("user", "hi"),
        ]
        if self.shared and "note" in own:
            opening.insert(3, said("system", own["note"]))
        if self.shared and "reasoning" in own:
            opening[2]["reasoning_content"] = own["reasoning"]
        fields = {"user": name} if "field" in own else {}
        self.users.append(user := User(name, opening, self.provider, echoes=self.echoes, **fields))
        user.start, user.step = len(opening), step
        user.changes = 1 + max((one.changes for one in self.users[:-1]), default=0) if step else 0
        user.messages += [message for turn in SCRIPT[:step] for message in turn]
        if step and not self.named_apart:
            self.alike.update(self.users)
        self._ask(user)

    def skip_script(self, _):
        """A user sends some of the script whole, which looks like another user going on."""
        self.join(None, self.rng.randrange(self.scripted + 1))

    def share(self, user):
        """Another user goes on from a copy of the chat, with some private text of their own in its place."""
        other = user.copy_for(name := self._name())
        replaced = self.rng.sample(["system", "note", "reasoning", "field"], self.rng.randrange(4))
        for at, message in enumerate(other.messages):
            place = "note" if at else "system"
            if message["role"] == "system" and place in replaced:
                message["content"] = f"SECRET_{name}_{place}"
            if "reasoning" in replaced:
                message.pop("reasoning_content", None)
        if "field" in replaced:
            other.fields["user"] = name
        if user in self.alike or {"system", "field"}.isdisjoint(replaced):
            self.alike |= {user, other}
        other.private = sorted(user.secrets - set(SECRET.findall(text_of(other.messages))))[:3]
        other.start, other.step, other.reply = user.start, user.step, user.reply
        other.changes = user.changes + 1
        self.users.append(other)
        self.talk(other)

    def lock(self, _):
        self.locked = bool(self.store) and not self.locked

    def talk(self, user):
        user.go_on(SCRIPT[user.step] if user.step < self.scripted else None)
        user.step += 1
        self._ask(user)

    def retry(self, user):
        self._ask(user)

    def rewind_into_script(self, user):
        self.rewind(user, min(user.step, self.scripted))

    def rewind(self, user, furthest=None):
        user.step = self.rng.randrange((user.step if furthest is None else furthest) + 1)
        del user.messages[user.start + 2 * user.step :]
        self._ask(user)

    def side(self, user):
        self._ask(user, [*user.messages, said("user", f"A title for SECRET_{user.name}_side?")])

    def note(self, user):
        user.go_on()
        user.step += 1
        self._ask(user, [*user.messages, said("user", f"It is now {prose(3, len(user.ids))}.")])

    def tick(self, user):
        prompt, has_time, _ = user.messages[0]["content"].partition(" It is")
        user.changes += not has_time
        user.messages[0] = said("system", f"{prompt} It is 12:{len(user.ids):02}.")
        self.talk(user)

    def restart(self, user):
        at = self.rng.randrange(len(self.replicas))
        self.replicas[at].close()
        self.replicas[at] = self._replica()
