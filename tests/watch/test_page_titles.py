"""Which agent a row is."""

import pytest
from support.fronts import KEY, post
from support.views import grown
from support.watching import api, id_of, page_of, watched

from backfold import Session, Sessions
from backfold.clients.markers import folder_in

CLAUDE = {"x-api-key": KEY, "user-agent": "claude-cli/2.1.0 (external, cli)"}
TOOLS = [{"name": "Read", "input_schema": {"type": "object"}}]


def ask(client, messages, headers=CLAUDE, **more):
    body = {"model": "claude-opus-4-6", "max_tokens": 500, "messages": messages} | more
    return id_of(client.post("/v1/messages", json=body, headers=headers).raise_for_status())


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def test_a_title_is_what_the_user_typed_with_the_client_and_the_project(provider):
    opening = said(
        "<system-reminder>\nBe brief.\n</system-reminder>\nFix the\nlogin. Key sk-ant-api03-abcdefghijkl"
    )
    with watched(provider.url) as client:
        id = ask(client, opening, system="Env:\n - Primary working directory: /home/zoe/shop\n", tools=TOOLS)
        row, page = api(client, id=id[:4])["conversation"], page_of(client)
    assert (row["title"], row["client"], row["project"]) == ("Fix the login. Key ***", "Claude Code", "shop")
    assert "Claude Code · shop · claude-opus-4-6" in page


@pytest.mark.parametrize(
    "text",
    [
        "<environment_context>\n  <cwd>/a/shop</cwd>",
        "<env>\n  Working directory: /a/shop\n",
        "I'm currently working in the directory: /a/shop\nHere is",
        "- **Workspace Directories:**\n  - /a/shop\n",
        "# Current Working Directory (/a/shop) Files",
    ],
)
def test_each_clients_folder_is_found(text):
    assert folder_in(text) == "/a/shop"


def test_a_title_is_redacted_withheld_and_follows_an_erasure(provider, sqlite):
    with Sessions(window=6_000, store=sqlite, redact=lambda text: text.replace("Zoe", "X")) as sessions:
        sessions.get("kept").prepare(said("I am Zoe."))
        for opening in ("My secret.", "Hello."):
            sessions.get("erased").prepare(said(opening))
    with Session(window=6_000, store=sqlite, id="unredacted", redact=lambda text: 1 / 0) as session:
        session.prepare(said("I am Zoe."))
    with watched(provider.url, sqlite) as client:
        titles = {row["id"]: row["title"] for row in api(client)["conversations"]["rows"]}
    assert titles == {"kept": "I am X.", "erased": "Hello.", "unredacted": None}
    with watched(provider.url, sqlite, token="t") as client:
        client.headers.update({"x-backfold-token": "t", "x-forwarded-for": "10.0.0.1"})
        assert "Hello." not in page_of(client) + page_of(client, id="erased") + repr(api(client))


@pytest.mark.parametrize("headers", [CLAUDE, {"x-api-key": KEY}])
def test_side_requests_are_listed_apart_and_leave_the_model_alone(provider, headers):
    history, small = (
        said("Fix it.", (plan := "I will look at the handler first. " * 4), "Go on."),
        {"model": "claude-haiku-4-5"},
    )
    provider.reply = plan
    with watched(provider.url) as client:
        ask(client, history[:1], headers, tools=TOOLS)
        id = ask(client, history, headers, tools=TOOLS)
        for number in range(12):
            ask(client, said(f"Name this: {number}"), headers, **small)
        assert ask(client, history, headers, tools=TOOLS, **small) == id
        shown = api(client)
        assert [(row["id"], row["model"]) for row in shown["conversations"]["rows"]] == [
            (id, "claude-opus-4-6")
        ]
        assert (shown["side_requests"]["total"], len(api(client, id=id)["chart"])) == (12, 2)
        ask(client, [*history, *said("", "Done.", "Thanks.")[1:]], headers, tools=TOOLS, **small)
        assert api(client, id=id)["conversation"]["model"] == "claude-haiku-4-5"


def test_a_new_chat_is_no_side_request_and_one_that_goes_on_is_listed(provider):
    with watched(provider.url) as client:
        post(client, grown("openai", 1_000, tools=False))
        post(client, grown("openai", 0, tools=False, seed=2))
        ask(client, said("Hello."))
        assert api(client)["conversations"]["total"] == 2
        ask(client, said("Hello.", "ok", "More."))
        assert api(client)["conversations"]["total"] == 3


def test_a_prefix_must_be_unique(provider, store):
    for id in ("ticket", "ticket-1", "ticket-22"):
        with Session(window=6_000, store=store, id=id) as session:
            session.prepare(said("Hello."))
    with watched(provider.url, store) as client:
        assert [api(client, id=id)["conversation"]["id"] for id in ("ticket", "ticket-2")] == [
            "ticket",
            "ticket-22",
        ]
        assert api(client, 404, id="ticket-")["error"] == "several_conversations"
        assert api(client, 404, id="%")["error"] == "no_conversation"
