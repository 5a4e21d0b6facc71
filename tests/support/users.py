"""Users of one application, who all reach the provider through one proxy with one key."""

import copy
import json
import random
import re
from contextlib import nullcontext
from string import ascii_uppercase

from backfold.cli.mcp import recall_in
from backfold.store import originals
from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.watch import reading
from support.fronts import KEY, is_summary, settle
from support.provider import path_for
from support.views import text_of

SECRET = re.compile(r"SECRET_\w+")
WORDS = "one more look at the order shows that its total and its date were not what we had been told"


def prose(words, seed):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=words))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def examples(count=12):
    pairs = ((f"Example {n}: {prose(250, n)}", f"Answer {n}: {prose(250, -n)}") for n in range(1, count + 1))
    return [
        said(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def faithful(call):
    """A summary repeats every secret that it was shown. Any other reply is one of a kind."""
    if is_summary(call):
        return (
            f"<summary>Seen: {' '.join(sorted(set(SECRET.findall(text_of(call.body)))))} at work.</summary>"
        )
    return f"Reply {call.number}: {prose(120, call.number)}"


class User:
    """`echoes` is whether the history gets the replies that were relayed, or made-up ones."""

    def __init__(self, name, opening, provider, *, echoes=True, **fields):
        self.name, self.messages, self.fields = name, list(opening), fields
        self.provider, self.echoes = provider, echoes
        self.ids, self.views, self.references, self.secrets = [], [], set(), set()
        self.reply, self.private = None, []  # others' secrets that it has a special chance to reach

    def ask(self, client, messages=None):
        body = {"model": "gpt-4o", "messages": messages or self.messages, **self.fields}
        self.secrets |= set(SECRET.findall(json.dumps(body)))
        before = len(self.provider.calls)
        response = client.post(path_for("openai"), json=body, headers={"authorization": f"Bearer {KEY}"})
        assert response.status_code == 200, response.text
        settle(client.relay)
        self.reply = response.json()["choices"][0]["message"]["content"]
        self.ids.append(response.headers["x-backfold"].rpartition("conversation=")[2])
        self.views.append([call for call in self.provider.calls[before:] if not is_summary(call)][-1].body)
        self.references |= set(re.findall(r"asks for it: ([\w-]+)", text_of(self.views[-1])))
        return self

    def go_on(self, script=None):
        turn = len(self.ids)
        reply = self.reply if self.echoes else f"To {self.name}: {prose(120, turn)}"
        own = [said("assistant", reply), said("user", f"SECRET_{self.name}_{turn} {prose(120, turn + 99)}")]
        self.messages += script or own
        return self

    def copy_for(self, name, messages=None):
        """Another user, who goes on from a copy of these messages."""
        other = User(name, copy.deepcopy(messages or self.messages), self.provider, echoes=self.echoes)
        other.fields = dict(self.fields)
        return other

    def talk(self, client, turns):
        for _ in range(turns):
            self.ask(client).go_on()
        return self

    def reachable(self, store, last=0, *, by_id=True):
        """Every secret in its views, and behind the ids and references in them: all, or the `last` few."""
        texts = [text_of(self.views[-last:])]
        references = set(re.findall(r"asks for it: ([\w-]+)", texts[0]))
        references.update(re.findall(r"\] ref:(\w{30})", texts[0])[-1:])
        with Store(database_at(store)) if store else nullcontext() as opened:
            for id in set(self.ids[-last:]) if store and by_id else ():
                texts.append(text_of([found.message for found in originals.exported(opened, id)]))
                texts += [fold.memory for fold in reading.folds(opened, id)]
            # The others' names are searched for, so that the hits are not the user's own.
            queries = [f"SECRET_{name}_" for name in ascii_uppercase[:6] if name != self.name] + self.private
            texts += [recall_in(opened, one, query) or "" for one in references for query in queries]
        return set(SECRET.findall("\n".join(texts)))

    def foreign(self, store, last=0, *, by_id=True):
        # Recall may cut a word short.
        return {
            found
            for found in self.reachable(store, last, by_id=by_id)
            if not any(own.startswith(found) for own in self.secrets)
        }
