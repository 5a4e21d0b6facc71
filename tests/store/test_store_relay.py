"""The proxy and the SDK transport on a store, and `backfold sessions`."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest
from click.testing import CliRunner
from support.client_edits import claude_code, codex, gemini_cli, opencode
from support.commands import serving
from support.conversations import Agent
from support.fronts import KEY, is_summary, post, proxy, settle, summaries, turns
from support.provider import Provider, path_for
from support.replicas import kill_one
from support.views import grown, text_of, with_messages

import backfold
from backfold.cli.mcp import recall_in
from backfold.cli.sessions import sessions
from backfold.store.database import database_at, default_url
from backfold.store.store import Store


@pytest.fixture
def provider():
    with Provider(reply=lambda call: f"<summary>Summary {call.number}.</summary>") as provider:
        yield provider
        assert provider.rejected == []


@pytest.fixture
def start(provider, store):
    with ExitStack() as stack:
        yield lambda **more: stack.enter_context(proxy(provider.url, store=store, **{"window": 6_000} | more))


def id_of(response):
    return response.headers["x-backfold"].rpartition("conversation=")[2]


def command(*arguments, code=0):
    result = CliRunner().invoke(sessions, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments and not code else result.output


@pytest.mark.one_format
def test_another_process_sends_the_same_bytes_with_no_new_summary(provider, start, format):
    agent = grown(format, 5_500)
    first = post(start(), agent)
    calls = len(summaries(provider))
    assert id_of(post(start(), agent)) == id_of(first)
    assert turns(provider)[0].raw == turns(provider)[1].raw
    assert len(summaries(provider)) == calls > 0


@pytest.mark.parametrize(
    ("format", "change"),
    [("anthropic", claude_code), ("responses", codex), ("openai", opencode), ("gemini", gemini_cli)],
)
@pytest.mark.one_format
def test_what_real_clients_change_across_a_restart_costs_no_summary(provider, start, format, change):
    agent = grown(format, 5_500, call_ids=True)
    first, second = start(), start()
    if format == "gemini":  # its collapsed results lack the text of the whole ones
        first.headers["x-backfold-owner"] = second.headers["x-backfold-owner"] = "ann"
    post(first, agent)
    calls = len(summaries(provider))
    assert post(second, agent, request=change(agent.step())).headers["x-backfold"].startswith("rewritten")
    assert len(summaries(provider)) == calls


def test_tenants_share_nothing_and_no_key_is_stored(provider, start, store):
    agent, client = grown("openai", 5_500), start()
    ids = [id_of(post(client, agent, key=key)) for key in (KEY, "sk-another-key")]
    memories = [text_of(call.body["messages"][1]) for call in turns(provider)]
    assert {call.headers["authorization"] for call in summaries(provider)} == {
        f"Bearer {KEY}",
        "Bearer sk-another-key",
    }
    with Store(database_at(store)) as opened:
        references = [re.search(r"asks for it: (\S+)", memory)[1] for memory in memories]
        assert [opened.holders(reference) for reference in references] == [[id] for id in ids]
        tables = ("meta", "conversations", "marks", "turns", "items", "leases", "windows")
        rows = [opened.run(f"SELECT * FROM backfold_{table}") for table in tables]
        texts = opened.contents([hash for (hash,) in opened.run("SELECT hash FROM backfold_contents")])
    assert ids[0] != ids[1]
    assert not re.search("callers-own|another-key", repr((rows, texts)))


def test_a_tenant_header_outlasts_a_rotating_key(provider, start):
    agent, client, ids = grown("openai", 5_500), start(tenant_header="X-Tenant"), []
    for key, tenant in (("sk-1", "ann"), ("sk-2", "ann"), ("sk-2", "bo"), ("sk-3", ""), ("sk-4", "")):
        client.headers["x-tenant"] = tenant
        ids.append(id_of(post(client, agent, key=key)))
    assert (ids[0], len(set(ids))) == (ids[1], 4)


def test_what_shadow_would_have_done_is_never_used(provider, start):
    agent = grown("openai", 5_500)
    post(start(shadow=True), agent)
    post(start(), agent)
    assert b"Summary " in turns(provider)[-1].raw


def test_a_learned_window_serves_the_next_process(store):
    with Provider(window=5_000) as provider:
        for seed in range(2):
            with proxy(provider.url, store=store, summarizer="digest") as client:
                assert post(client, grown("openai", 7_000, seed=seed, model="in-house")).status_code == 200
    assert len(provider.rejected) == 1


def test_runs_of_one_prompt_on_several_replicas_are_told_apart(start):
    clients, agents = [start(), start()], [Agent("openai", seed, plain=True) for seed in range(4)]
    for number, agent in enumerate(agents):
        agent.messages = list(agents[0].messages)
        post(clients[number % 2], agent)
    ids = [
        [id_of(post(clients[(n + turn) % 2], a.step())) for n, a in enumerate(agents)] for turn in range(4)
    ]
    assert (ids, len(set(ids[0]))) == ([ids[0]] * 4, 4)


def recalled_by(store, call, query="has a secret"):
    reference = re.search(r"asks for it: ([\w-]+)", text_of(call.body))[1]
    with Store(database_at(store)) as opened:
        return recall_in(opened, reference, query)


@pytest.mark.parametrize("shared", ["two requests", "a long history"])
def test_users_who_start_alike_cannot_recall_each_others_text(provider, start, store, shared):
    client, last, users = start(), {}, {}
    for name in ("Alice", "Bob"):
        agent = users[name] = Agent("openai", plain=True)
        if shared == "two requests":
            post(client, agent)
            post(client, agent.step(say="Hello."))
        else:
            agent.run(16)
        agent.step(say=f"{name} has a secret.")
    for _ in range(20):
        for name, agent in users.items():
            post(client, agent)
            last[name] = turns(provider)[-1]
            settle(client.relay)
            agent.step()
    found = {name: re.findall(r"(\w+) has a secret", recalled_by(store, call)) for name, call in last.items()}
    assert found == {"Alice": ["Alice"], "Bob": ["Bob"]}


def test_one_first_request_at_two_replicas_at_once_gives_the_same_bytes(provider, start):
    agent, clients = grown("openai", 5_500), [start(), start()]
    with ThreadPoolExecutor() as pool:
        assert [response.status_code for response in pool.map(post, clients, [agent] * 2)] == [200, 200]
    assert turns(provider)[0].raw == turns(provider)[1].raw


def test_shared_examples_do_not_make_one_conversation(start):
    client, examples = start(), grown("openai", 1_000).step(say="One more.")
    asked = ([*examples.messages[:-1], {"role": "user", "content": f"Case {n}?"}] for n in range(3))
    assert len({id_of(post(client, examples, request=with_messages(examples, each))) for each in asked}) == 3


def test_one_process_lands_what_another_wrote(provider, start):
    entered, gate, agent = threading.Event(), threading.Event(), grown("openai", 3_800)
    provider.reply = lambda call: (entered.set(), gate.wait(20), "Done.")[2] if is_summary(call) else "ok"
    first, second = start(), start()
    post(first, agent)
    assert entered.wait(20)
    post(second, agent.step())
    gate.set()
    settle(second.relay)
    assert post(start(), agent.step()).headers["x-backfold"].startswith("compressed")
    assert len(summaries(provider)) == 1


def test_the_sdk_transport_takes_a_store(provider, sqlite):
    agent = grown("openai", 5_500)
    for _ in range(2):
        with backfold.http_client(window=6_000, store=sqlite) as client:
            client.post(provider.url + path_for("openai"), json=agent.request())
    assert turns(provider)[0].raw == turns(provider)[1].raw != json.dumps(agent.request()).encode()


def test_serve_keeps_its_folds_in_the_data_folder_unless_told_not_to(provider):
    agent, file = grown("openai", 5_500), Path(default_url().removeprefix("sqlite:///"))
    with serving("--upstream", provider.url, "--window", 6_000, "--store", "memory") as client:
        post(client, agent)
    assert (command("list"), file.parent.exists()) == ("No conversation is stored.\n", False)
    for _ in range(2):
        with serving("--upstream", provider.url, "--window", 6_000) as client:
            id = id_of(post(client, agent))
    assert turns(provider)[1].raw == turns(provider)[2].raw
    assert [(found["id"], found["requests"]) for found in command("list", "--json")] == [(id, 2)]


def test_the_proxy_prunes_when_it_starts(provider, sqlite):
    with proxy(provider.url, store=sqlite, window=6_000) as client:
        post(client, grown("openai", 1_000))
    with serving("--upstream", provider.url, "--store", sqlite, "--keep-days", 0) as client:
        assert isinstance(client.get("/v1/models"), httpx2.Response)
    assert command("list", "--store", sqlite, "--json") == []


def test_list_show_export_delete(provider, start, store):
    agent, client = grown("anthropic", 1_000), start()
    agent.step(say="Never \x1b[2J clear \x9b the screen.")
    for _ in range(20):
        id = id_of(post(client, agent.step(output_chars=2_000)))
        settle(client.relay)
    (listed,) = command("list", "--store", store, "--json")
    assert (listed["id"], listed["requests"], listed["model"]) == (id, 20, agent.model)
    assert re.search(
        rf"{id} .* 20 +[\d,]+ of 5,500 +[\d,]+ +the whole history +OK +Please",
        command("list", "--store", store),
    )
    shown = command("show", id, "--store", store, "--json")
    folds = shown["folds"]
    assert len(folds) == sum(event["kind"] == "compressed" for event in shown["events"]) > 1
    assert [fold["first"] for fold in folds] == [1, *(fold["cut"] for fold in folds[:-1])]
    assert folds[-1]["memory"] in text_of(turns(provider)[-1].body)
    assert "Never  [2J clear   the screen." in command("show", id, "--store", store)
    assert command("export", id, "--store", store, "--json") == agent.messages[: folds[-1]["cut"]]
    assert command("prune", "--store", store, "--json") == {"deleted": []}
    assert command("delete", id, "--store", store, "--json") == {"deleted": [id]}
    assert "no conversation has the id" in command("export", id, "--store", store, code=1)
    # The client still sends it, so it is stored anew, and whole.
    post(client, agent)
    cut = command("show", id, "--store", store, "--json")["folds"][-1]["cut"]
    assert cut >= folds[-1]["cut"]
    assert command("export", id, "--store", store, "--json") == agent.messages[:cut]
    assert command("prune", "--store", store, "--keep-mb", 0) == "Conversations deleted: 1.\n"


def test_deleted_text_is_gone_from_the_disk(provider, sqlite, tmp_path):
    with proxy(provider.url, store=sqlite, window=6_000) as client:
        id = id_of(post(client, grown("openai", 5_500)))
    with Store(database_at(sqlite)) as opened:
        rows = opened.run("SELECT data FROM backfold_contents UNION SELECT outcome FROM backfold_leases")

    def on_disk():
        files = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        return [data for (data,) in rows if data[:24] in files]

    assert len(on_disk()) > 10
    command("delete", id, "--store", sqlite)
    assert on_disk() == []


def test_a_command_makes_no_store(store):
    assert "there is no store at" in command("list", "--store", store, code=1)
    assert "there is no store at" in command("list", "--store", store, code=1)


def test_three_processes_and_a_kill_during_a_summary(postgres):
    found = kill_one(postgres, conversations=8, rounds=30)
    assert (found["failed turns"], found["rejected"], found["written twice otherwise"]) == (0, 0, 0)
    assert found["killed"] and found["written again after the kill"] and found["folds"] >= 16
