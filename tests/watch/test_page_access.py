"""Who may see the page, its API and the metrics."""

import pytest
from support.fronts import is_summary, post
from support.provider import Provider, Raw
from support.views import grow
from support.watching import PAGE_TOKEN, api, id_of, summarize, talk, titled, watched

from backfold import BackfoldError
from backfold.watch.monitor import Access, Sight

ROUTES = ("/_backfold/", "/_backfold/api", "/_backfold/metrics")
AFAR = {"host": "proxy.example:8787"}


@pytest.fixture
def provider():
    with Provider(reply=summarize) as provider:
        yield provider
        assert all(call.format for call in provider.calls)  # nothing of ours went upstream


def statuses(client, start="", **headers):
    return [client.get(start + route, headers=headers).status_code for route in ROUTES]


def test_without_a_token_only_loopback_names_and_its_own_origin_are_served(provider):
    with watched(provider.url) as client:
        del client.headers["x-backfold-token"]
        for host in ("localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:8787"):
            assert statuses(client, host=host) == statuses(client, host=host, origin=f"http://{host}")
            assert statuses(client, host=host) == [200] * 3
        for host in ("rebound.example:8787", "localhost.rebound.example", "127.0.0.1.rebound.example", ""):
            assert statuses(client, host=host) == [403] * 3
        for origin in ("https://other.example", "null", "http://127.0.0.1:1", ""):
            assert statuses(client, origin=origin) == [403] * 3


def test_the_token_goes_in_the_path_or_a_header(provider):
    with watched(provider.url, token="secret") as client:
        assert statuses(client) == statuses(client, "/wrong") == statuses(client, "/é", **AFAR) == [401] * 3
        assert statuses(client, "/secret", **AFAR) == [200] * 3
        assert statuses(client, **AFAR, **{"x-backfold-token": "secret"}) == [200] * 3
        assert statuses(client, "/secret", origin="https://other.example") == [403] * 3
        assert "令牌" in client.get("/_backfold/?lang=zh").text
        page = client.get("/secret/_backfold?lang=zh", follow_redirects=True)
        assert (page.url.raw_path, "secret" in page.text) == (b"/secret/_backfold/?lang=zh", False)


@pytest.mark.parametrize(
    ("token", "headers"),
    [(None, {}), (None, {"x-backfold-token": "guess"}), ("shared", {}), ("shared", AFAR)],
)
def test_only_the_pages_own_token_opens_text(provider, token, headers):
    with watched(provider.url, token=token) as client:
        client.headers["x-backfold-token"] = token or ""
        id, _ = talk(client)
        provider.reply = lambda call: (
            Raw(400, {"error": {"message": "Quoted."}}) if is_summary(call) else "ok"
        )
        failing = id_of(post(client, grow(titled("Rotate the zebra key."), 5_500)))
        client.headers.update(headers)
        key = api(client, id=id)["folds"]["rows"][0]["key"]
        figures = [{}, {"q": "zebra"}, {"id": id}, {"id": failing}]
        texts = [{"fold": key}, {"q": "window.ran"}, {"q": "absent"}, {"edited": 1}, {"message": "memory"}]
        for route in ROUTES[:2]:
            words = ("zebra key", "window.ran", "Quoted.")
            hidden = "".join(client.get(route, params=query).raise_for_status().text for query in figures)
            shown = "".join(client.get(f"/{PAGE_TOKEN}{route}", params=query).text for query in figures)
            assert "raised an error" in hidden
            assert [(word in hidden, word in shown) for word in words] == [(False, True)] * len(words)
            for query in texts:
                refused = client.get(route, params={"id": id} | query)
                assert (refused.status_code, "/TOKEN/_backfold/" in refused.text) == (403, True)
        found, absent = (api(client, 403, id=id, q=text) for text in ("window.ran", "absent"))
        assert found == absent


def test_an_address_with_a_wrong_or_misplaced_token_says_so_and_stays_here(provider):
    with watched(provider.url) as client:
        stale = client.get("/yesterdays/_backfold/")
        assert (stale.status_code, "not the page's token" in stale.text) == (404, True)
        for path in (f"/{PAGE_TOKEN}", f"/{PAGE_TOKEN}/backfold/"):
            assert client.get(path).status_code == 404
    assert provider.calls == []


def test_one_token_can_serve_both_the_clients_and_the_operator(provider):
    with watched(provider.url, token="both", operator_token="both") as client:
        client.base_url = client.base_url.join("/both/")
        id, _ = talk(client)
        assert api(client, id=id, q="window.ran")["hits"]["total"]


def test_a_loopback_name_does_not_make_another_address_local():
    def sight(token, address):
        headers = [(b"host", b"localhost"), (b"x-backfold-token", b"shared")]
        scope = {"headers": headers, "server": (address, 8787)}
        return Access(token, None, None, behind_gateway=False).sight(scope, "")

    assert (sight("shared", "127.0.0.1"), sight("shared", "192.0.2.1")) == (
        Sight.STORE_PROBLEM,
        Sight.FIGURES,
    )
    assert sight(None, "192.0.2.1") == Sight.HEALTH


def test_the_operator_token_alone_opens_the_page_and_relays_nothing(provider):
    with watched(provider.url, token="shared", operator_token="mine") as client:
        assert (statuses(client, "/shared"), statuses(client, "/mine")) == ([401, 401, 200], [200] * 3)
        client.headers["x-backfold-token"] = "shared"
        id, agent = talk(client)
        client.headers.update(AFAR | {"x-backfold-token": "mine"})
        key = client.get("/_backfold/api", params={"id": id}).json()["folds"]["rows"][-1]["key"]
        assert "window.ran" in client.get("/_backfold/api", params={"id": id, "fold": key}).text
        assert post(client, agent).status_code == 401
    with watched(provider.url, operator_token="mine") as client:
        assert (statuses(client), statuses(client, "/mine")) == ([401, 401, 200], [200] * 3)
    with pytest.raises(BackfoldError, match="letters, digits"), watched(provider.url, operator_token="a/b"):
        pass


def test_it_only_reads_and_nothing_under_it_goes_upstream(provider):
    with watched(provider.url) as client:
        for route in (*ROUTES, "/_backfold/health"):
            assert {client.request(m, route).status_code for m in ("POST", "PUT", "DELETE", "OPTIONS")} == {
                405
            }
            head = client.head(route)
            assert (head.status_code, head.content) == (200, b"")
        for path in ("/_backfold/v1/chat/completions", "/v1/_backfold/", "/%5Fbackfold/x", "/a/b/_backfold"):
            assert client.post(path, json={}).status_code == 404
    assert provider.calls == []


def test_every_answer_has_the_strict_headers(provider):
    with watched(provider.url) as client:
        for path in (*ROUTES, "/_backfold/health", "/_backfold/x", "/_backfold/?id=none"):
            headers = client.get(path).headers
            assert (headers["cache-control"], headers["referrer-policy"]) == ("no-store", "no-referrer")
            policy = headers["content-security-policy"]
            assert policy.startswith("default-src 'none'; base-uri 'none'; frame-ancestors 'none'")
            assert "unsafe" not in policy
