"""A new API is one file and one row in the table. The toy's file is `support/toy_provider.py`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_args

import pytest
from support.fronts import KEY, proxy
from support.toy_provider import ToyProvider
from support.users import prose

from backfold import BackfoldError, Policy, Session, providers
from backfold.providers.replies import Usage

WINDOW = 6_000
SUMMARY = "The beads were sorted by colour."


class ToyServer(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.calls.append((self.path, self.headers["authorization"], body))
        heard = sum(len(line["words"]) for line in body["lines"]) // 4
        if heard > WINDOW:
            self.reply(400, {"fault": f"The jar holds {WINDOW} beads, not {heard}."})
        else:
            saying = f"<summary>{SUMMARY}</summary>" if is_summary(body) else "Fine."
            meter = {"heard": heard, "spoken": 7}
            self.reply(200, {"saying": saying, "ending": self.server.ending, "meter": meter})

    def do_GET(self):
        self.reply(404, {})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


def is_summary(body):
    return body["lines"][0]["role"] == "rules"


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(providers, "PROVIDERS", {**providers.PROVIDERS, "toy": ToyProvider()})
    with ThreadingHTTPServer(("127.0.0.1", 0), ToyServer) as server:
        server.calls, server.ending, server.url = [], "done", f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def conversation(rounds=40):
    lines = [{"role": "human", "words": "Sort the beads."}]
    for number in range(rounds):
        lines.append({"role": "bot", "words": prose(150, number)})
        lines.append({"role": "human", "words": f"Now jar {number}."})
    return {"model": "abacus", "lines": lines, "mood": "calm", "region": "eu"}


def talk(client, request):
    return client.post("/toy/talk", json=request, headers={"authorization": f"Bearer {KEY}"})


def test_the_proxy_folds_it_with_a_summary_from_its_own_model(toy):
    request = conversation()
    with proxy(toy.url, window=WINDOW) as client:
        response = talk(client, request)
    assert response.json()["saying"] == "Fine."
    assert response.headers["x-backfold"].startswith("compressed")
    assert {(path, key) for path, key, _ in toy.calls} == {("/toy/talk", f"Bearer {KEY}")}
    *summaries, view = (body for _, _, body in toy.calls)
    assert summaries and all(map(is_summary, summaries))
    assert all(body.keys() == {"model", "lines", "region"} for body in summaries)
    assert SUMMARY in view["lines"][0]["words"]
    assert view["lines"][-2:] == request["lines"][-2:] and len(view["lines"]) < 40
    assert view | {"lines": request["lines"]} == request


def test_the_proxy_learns_its_window_from_its_own_overflow_error(toy):
    with proxy(toy.url) as client:
        response = talk(client, conversation())
        small = talk(client, conversation(3) | {"region": "us"})
    assert toy.calls[0][2] == conversation()
    assert response.status_code == 200 and SUMMARY in toy.calls[-2][2]["lines"][0]["words"]
    assert small.headers["x-backfold"].startswith("unchanged")  # With no window it would be "passed".


def test_the_proxy_refuses_in_its_words(toy):
    request = {"model": "abacus", "lines": [{"role": "rules", "words": prose(9_000, 0)}]}
    with proxy(toy.url, window=WINDOW) as client:
        response = talk(client, request)
    assert (response.status_code, toy.calls) == (400, [])
    assert response.json()["error"]["message"].startswith("The jar holds ")


def test_a_session_detects_it_and_reads_its_usage(toy):
    request, reply = conversation(5), {"meter": {"heard": 1_500, "spoken": 7}}
    assert providers.usage_of(reply) == Usage(prompt=1_500, output=7)
    with Session(window=WINDOW) as session:
        assert session.prepare(request).tokens < 1_400
        session.observe(reply)
        assert session.prepare(request).tokens == 1_500


@pytest.mark.parametrize(("ending", "outcome"), [("done", "compressed"), ("out_of_breath", "failed")])
def test_it_can_be_named_as_a_summarizer_and_has_its_own_stop_reasons(toy, monkeypatch, ending, outcome):
    monkeypatch.setenv("TOY_URL", toy.url)
    toy.ending = ending
    with Session(window=WINDOW, summarizer="toy:abacus", format="toy") as session:
        assert session.prepare(conversation(34)).events[-1].kind == outcome


def test_a_message_that_we_add_has_its_name_for_the_role(toy):
    request = conversation()
    request["lines"].insert(0, {"role": "rules", "words": "Be brief."})
    view = Session(window=WINDOW, policy=Policy(frozen_messages=1)).prepare(request)
    assert [line["role"] for line in view.request["lines"][:3]] == ["rules", "human", "bot"]
    assert "previous_review_summary" in view.request["lines"][1]["words"]


def test_errors_list_it(toy):
    with pytest.raises(BackfoldError, match=r", toy$"):
        Session(format="other")
    with pytest.raises(BackfoldError, match=" or 'lines' field"):
        Session(window=WINDOW).prepare({})


def test_the_names_for_type_checkers_are_those_of_the_table():
    names = tuple(form.name for form in providers.PROVIDERS.values())
    assert get_args(providers.FormatName) == tuple(providers.PROVIDERS) == names
