"""`/_backfold/health` and `/_backfold/metrics`."""

import asyncio
import os
import subprocess
import sys
import threading

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.conversations import Agent
from support.fronts import KEY, is_summary, post, proxy, settle, summaries
from support.provider import Provider, Raw, path_for
from support.views import grown
from support.watching import event, id_of, summarize, talk, watched

from backfold.core.events import Event
from backfold.phrases import REASONS
from backfold.relay.channel import AsyncChannel
from backfold.relay.pipeline import Relay
from backfold.relay.proxy import Proxy
from backfold.relay.settings import Settings
from backfold.session.config import Config
from backfold.waiting import drive
from backfold.watch.metrics import Metrics


@pytest.fixture
def provider():
    with Provider(reply=summarize) as provider:
        yield provider


def parsed(text):
    return {
        " ".join([sample.name.removeprefix("backfold_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(client):
    return parsed(client.get("/_backfold/metrics").text)


def own(metrics):
    return parsed(metrics.text(conversations=0, open_breakers=0, store_up=True).decode())


def test_outcomes_tokens_and_latency_of_one_relay(provider):
    with watched(provider.url) as client, watched(provider.url) as other:
        empty = scrape(other)
        id, agent = talk(client)
        assert scrape(client)["wait_seconds_sum"] == 0
        post(client, grown("openai", 5_500, seed=1))
        found, totals, text = scrape(client), client.relay.totals, client.get("/_backfold/metrics").text
        assert scrape(other) == empty
    assert found.keys() == empty.keys()
    assert found["requests_total unchanged"] + found["requests_total rewritten"] == 13
    assert found["events_total compressed soft"] == totals["compressed"] - 1 > 0
    assert found["events_total compressed hard"] == 1
    assert found["tokens_before_total"] > client.relay.tokens.sent
    assert found["tokens_after_total"] == client.relay.tokens.sent
    assert (found["wait_seconds_bucket 0.0"], found["wait_seconds_count"]) == (12, 13)
    assert found["summary_seconds_count written"] == totals["started"]
    assert min(found["summary_seconds_sum written"], found["wait_seconds_sum"]) > 0
    assert (found["conversations"], found["open_breakers"], found["store_up"]) == (2, 0, 1)
    assert not any(word in text for word in (id, KEY, agent.model))


def test_degrading_and_an_open_breaker_show_in_the_metrics_and_on_the_page(provider):
    provider.reply = lambda call: Raw(400, {"error": {"message": "Not today."}}) if is_summary(call) else "ok"
    agent = grown("openai", 1_000)
    with watched(provider.url) as client:
        for _ in range(25):
            id = id_of(post(client, agent.step(output_chars=2_000)))
            settle(client.relay)
        found, page = scrape(client), client.get("/_backfold/", params={"id": id}).text
        client.relay.clock.now = lambda: 1e12  # long after the cool-down
        assert scrape(client)["open_breakers"] == 0
    assert (found["open_breakers"], found["summary_seconds_count failed"]) == (1, 3)
    assert found["events_total degraded circuit_breaker"] > 0
    assert all(text in page for text in ('<span class="bad">open', "failures in a row: 3", "Not today."))


def test_a_summary_that_another_replica_wrote_is_timed_once(provider, sqlite):
    agent = grown("openai", 3_800)
    with watched(provider.url, sqlite) as first, watched(provider.url, sqlite) as second:
        post(first, agent)
        settle(first.relay)
        assert post(second, agent.step()).headers["x-backfold"].startswith("compressed")
        counts = [scrape(client)["summary_seconds_count written"] for client in (first, second)]
    assert (counts, len(summaries(provider))) == ([1, 0], 1)


def test_refused_and_passed_requests_are_counted(provider):
    with proxy(provider.url, window=100) as small, proxy(provider.url) as unknown:
        assert post(small, grown("openai", 1_000)).status_code == 400
        post(unknown, Agent("openai", model="in-house", plain=True))
        found = scrape(small)
        assert (found["requests_total refused"], found["events_total failed frozen_zone"]) == (1, 1)
        assert scrape(unknown)["requests_total passed"] == 1


def test_the_wait_of_a_client_that_hangs_up_is_counted():
    entered, gate = threading.Event(), threading.Event()
    relay = Relay(Settings(Config(6_000, lambda request: (entered.set(), gate.wait(20), "Done.")[2])))
    Proxy(relay, {})

    async def hang_up():
        url, body = "http://127.0.0.1" + path_for("openai"), grown("openai", 5_500).request()
        handling = asyncio.create_task(
            relay.handle(httpx2.Request("POST", url, json=body), AsyncChannel(None))
        )
        assert await asyncio.to_thread(entered.wait, 20)
        handling.cancel()
        await asyncio.wait([handling])

    asyncio.run(hang_up())
    found = own(relay.metrics)
    drive(relay.close())
    gate.set()
    assert (found["requests_total hung_up"], found["wait_seconds_bucket 0.0"]) == (1, 0)


def test_labels_are_bounded():
    metrics = Metrics()
    odd = [Event(kind="failed", reason=f"reason {n}") for n in range(50)]
    metrics.request("passed", [*odd, event("started", 1)], None, 0)
    assert own(metrics).keys() - own(Metrics()).keys() == {"events_total failed other"}


def test_every_known_reason_is_counted_under_its_own_name():
    metrics = Metrics()
    known = [(kind, reason) for kind, reasons in REASONS.items() for reason in reasons]
    metrics.request("passed", [Event(kind=kind, reason=reason) for kind, reason in known], None, 0)
    counted = {name: count for name, count in own(metrics).items() if name.startswith("events")}
    assert counted == {f"events_total {kind} {reason}": 1 for kind, reason in known}
    assert {("cleared", "idle"), ("skipped", "late")} <= set(known)


def test_a_folder_for_another_programs_metrics_is_left_alone(tmp_path):
    script = "from backfold.watch.metrics import Metrics; Metrics().summary(1, written=True)"
    variables = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=variables, timeout=60, check=True)
    assert list(tmp_path.iterdir()) == []


def test_health_needs_no_token_and_outlasts_the_store(provider, tmp_path):
    (tmp_path / "folder").write_text("in the way")
    with watched(provider.url, f"sqlite:///{tmp_path}/folder/store.db", token="secret") as client:
        bare = client.get("/_backfold/health", headers={"host": "balancer.example"})
        assert (bare.status_code, bare.json()) == (200, {"status": "ok", "store": "down"})
        client.headers["x-backfold-token"] = "secret"
        assert "folder" in client.get("/_backfold/health").json()["problem"]
        assert scrape(client)["store_up"] == 0
        page = client.get("/_backfold/")
        assert (page.status_code, "The store is down" in page.text) == (503, True)
        assert "folder" not in client.get("/_backfold/", headers={"host": "proxy.example"}).text
        (tmp_path / "folder").unlink()
        store_client = client.relay.store_client
        for _ in range(2):  # the first may find an earlier probe still under way
            client.get("/_backfold/health")
            assert store_client.spare.submit(lambda store: None, "always").wait(20)
        assert client.get("/_backfold/health").json() == {"status": "ok", "store": "up"}


def test_nothing_is_loaded_before_somebody_looks():
    script = """
import sys, backfold
backfold.http_client().close()
assert not {"prometheus_client", "backfold.watch.page"} & set(sys.modules)
from backfold.relay.proxy import Proxy, Relay
from backfold.relay.settings import Settings
from backfold.session.config import Config
Proxy(Relay(Settings(Config(store="memory"))), {})
print({"jinja2", "genai_prices"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60, text=True) == "set()\n"
