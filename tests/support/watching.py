"""A proxy to look at, and conversations for it to show."""

from contextlib import contextmanager, nullcontext

import httpx2

from backfold.core.events import Event
from backfold.relay import server
from backfold.relay.pipeline import Relay
from backfold.relay.proxy import Proxy
from backfold.relay.settings import Settings
from backfold.session.config import Config
from backfold.store.database import database_at
from backfold.store.store import Batch, LogRow, Store, Totals
from backfold.watch.baseline import Baseline
from backfold.watch.journal import StoredTurn, dump_turn
from support.fronts import is_summary, post, settle
from support.scenes import Scene
from support.views import grown

MARKUP = '</pre></title><script>window.ran = 1</script><img src=x onerror="window.ran = 1"> {{ 7 * 7 }} 你好'
PAGE_TOKEN = "opens-the-text"


def summarize(call):
    return f"<summary>Summary {call.number}: {MARKUP}</summary>" if is_summary(call) else "ok"


@contextmanager
def watched(
    upstream, store="memory", token=None, operator_token=None, window=6_000, summarizer=None, **settings
):
    """Unless the proxy is given a token, the client sends the page's."""
    more = {name: settings.pop(name, None) for name in ("redact", "compacts_at")}
    relay = Relay(Settings(Config(window, summarizer, store=store, **more), **settings))
    listener = server.listen("127.0.0.1", 0)
    with (
        server.in_background(Proxy(relay, {"": upstream}, token, operator_token, PAGE_TOKEN), listener),
        httpx2.Client(base_url=server.url_of(listener), timeout=20) as client,
    ):
        if not (token or operator_token):
            client.headers["x-backfold-token"] = PAGE_TOKEN
        client.relay = relay
        yield client


def api(client, status=200, **query):
    response = client.get("/_backfold/api", params=query)
    assert response.status_code == status, response.text
    return response.json()


def page_of(client, **query):
    return client.get("/_backfold/", params=query).raise_for_status().text


def id_of(response):
    return response.headers["x-backfold"].rpartition("conversation=")[2]


def talk(client, format="openai", rounds=12, **options):
    """A conversation with folds, in which the user typed markup. Returns its id and its agent."""
    agent = grown(format, 1_000, **options).step(say=MARKUP)
    for _ in range(rounds):
        id = id_of(post(client, agent.step(output_chars=2_000)))
        settle(client.relay)
    return id, agent


def titled(title):
    """An agent whose user began by typing this."""
    agent = Scene()
    agent.messages[1] = {"role": "user", "content": title}
    return agent


def stored_turn(at, tokens, original=None, *events, fold=None, model="in-house", waited=0):
    limits = 100_000, 60_000, 80_000
    original = original or tokens
    baseline = Baseline(original, fits=original <= limits[0])
    return StoredTurn(
        at, "openai", model, 2, tokens, original, *limits, waited, events, fold, False, baseline=baseline
    )


def event(kind, before, after=None, **facts):
    return Event(kind=kind, reason="soft", tokens_before=before, tokens_after=after or before, **facts)


def fill(url, turns):
    """Writes (conversation, turn) pairs straight to a store, far faster than a proxy could."""
    with Store(database_at(url)) as store, store.connection.transaction():
        store.connection.transaction = nullcontext  # one for all
        for id, turn in turns:
            totals = Totals(requests=1, sent=turn.tokens, baseline=turn.original)
            row = LogRow("turns", turn.at, dump_turn(turn), totals)
            store.save(Batch(id, "", turn.at, log=[row], columns={"latest": row.value}))
