"""A large request is served beside the others, or refused at once."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.fronts import post, proxy
from support.provider import Provider, path_for
from support.views import grown
from support.watching import id_of

from backfold.core import folding
from backfold.relay import bodies
from backfold.store import originals
from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.transcript import transcript


def long_chat(count):
    turns = ({"role": ("user", "assistant")[n % 2], "content": f"Line {n}."} for n in range(count + 1))
    return {"model": "gpt-4o", "messages": list(turns)}


@pytest.mark.parametrize(
    ("module", "name"), [(transcript, "message_tokens"), (folding, "plan_at"), (folding, "make_fold")]
)
def test_others_are_answered_while_a_large_request_is_worked_on(module, name, monkeypatch, sqlite):
    entered, gate, work = threading.Event(), threading.Event(), getattr(module, name)
    small, large = grown("openai", 100), long_chat(1_000)

    def held(*arguments):
        if not entered.is_set():
            entered.set()
            assert gate.wait(20)
        return work(*arguments)

    monkeypatch.setattr(module, name, held)
    with (
        Provider() as provider,
        proxy(provider.url, store=sqlite, window=6_000) as client,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(client.post, path_for("openai"), json=large)
        assert entered.wait(20)
        assert post(client, small).status_code == 200 and not waiting.done()
        gate.set()
        assert waiting.result().headers["x-backfold"].startswith("compressed")
    with Store(database_at(sqlite)) as opened:
        kept = [found.message for found in originals.exported(opened, id_of(waiting.result()))]
    assert kept == large["messages"][: len(kept)] and len(kept) > 600


def test_too_many_values_are_refused_unread():
    with Provider() as provider, proxy(provider.url, window=6_000) as client:
        response = client.post(path_for("openai"), json=long_chat(200_000))
    assert (response.status_code, provider.calls) == (413, [])
    assert "500,000 JSON values" in response.json()["error"]["message"]


@pytest.mark.parametrize("seed", range(3))
def test_signs_inside_strings_are_not_values(seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices('\\\\\\",[{', k=4_000)) for _ in range(500)]
    spare = bodies.MAX_VALUES - len(texts)
    assert bodies.request_of(json.dumps(texts + [0] * spare).encode(), "")[0][:500] == texts
    with pytest.raises(bodies.TooLargeError):
        bodies.request_of(json.dumps(texts + [0] * (spare + 1)).encode(), "")
