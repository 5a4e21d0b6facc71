"""The live page in Chromium."""

import re
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright
from support.commands import run
from support.fronts import post, settle
from support.logs import with_a_long_paste
from support.provider import Provider
from support.views import grown
from support.watching import MARKUP, PAGE_TOKEN, fill, stored_turn, summarize, talk, watched

from backfold import Session
from backfold.errors import StoreDownError

QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def client(sqlite):
    with Provider(reply=summarize) as provider, watched(provider.url, sqlite) as client:
        yield client


@pytest.fixture
def visit(browser, client):
    """Opens the page with a clock that `refresh` moves. No script may fail, and no request leave the page."""
    home, pages, faults = f"{client.base_url}/{PAGE_TOKEN}/_backfold/", [], []

    def visit(query="", **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "status of 503" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.clock.install()
        page.goto(home + query)
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


def refresh(page):
    page.clock.fast_forward(15_000)


def test_it_updates_by_itself_and_keeps_the_readers_place(client, visit):
    page = visit(viewport={"width": 1100, "height": 500})
    expect(page.get_by_text("No conversation yet")).to_be_visible()
    page.fill("input", "half an id")
    id, agent = talk(client)
    refresh(page)
    expect(page.locator("#list .wide meter")).to_have_count(1)
    expect(page.locator("input")).to_have_value("half an id")
    page.locator(f"#row-{id} a").click()
    folds = page.locator("#folds details").count()
    page.locator("#folds summary").last.click()
    memory, rounds = page.locator(".memory"), page.locator(".rounds")
    expect(memory).to_contain_text(MARKUP)
    expect(rounds).to_contain_text(MARKUP)
    rounds.evaluate("box => { box.scrollIntoView(); box.scrollTop = 120 }")
    place = rounds.bounding_box()
    assert memory.bounding_box()["y"] == place["y"]
    for _ in range(10):
        post(client, agent.step(output_chars=2_000))
        settle(client.relay)
    refresh(page)
    expect(page.locator("#requests")).to_have_text("22")
    assert page.locator("#folds details").count() > folds
    assert page.locator("#chart .sent").first.get_attribute("points").count(",") == 22
    assert rounds.evaluate("box => box.scrollTop") == 120
    assert rounds.bounding_box()["y"] == pytest.approx(place["y"], abs=2)
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    patched = page.inner_text("#events")
    page.reload()
    assert page.inner_text("#events") == patched
    page.locator("#chart a[href] circle").first.click()
    expect(page.locator("h1 a")).to_have_text(id)


def test_without_the_token_it_shows_figures_and_says_how_to_see_the_text(browser, client):
    id, _ = talk(client)
    page = browser.new_page()
    page.goto(f"{client.base_url}/_backfold/")
    expect(page.locator("#withheld")).to_contain_text("the address that backfold serve printed")
    page.get_by_role("link", name=id).click()
    expect(page.locator("#requests")).to_have_text("12")
    expect(page.locator("#withheld")).to_be_visible()
    assert "window.ran" not in page.content()
    page.close()


def test_rounds_are_paged_inside_their_fold(visit, sqlite):
    with Session(window=100_000, store=sqlite, id="long") as session:
        session.compress(grown("openai", 1_000).run(40, output_chars=300).request())
    page = visit("?id=long")
    page.click("#folds summary")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".rounds small").first).to_contain_text("23 ·")
    assert page.url.endswith("?id=long")


def test_it_says_when_it_is_stale_and_keeps_what_it_had(client, visit, sqlite):
    fill(sqlite, [("one", stored_turn(time.time(), 10))])
    page = visit()
    client.relay.store_client.probe = lambda: (yield from ())
    client.relay.store_client.fail(StoreDownError("gone"), reading=True)
    refresh(page)
    expect(page.locator("#stale")).to_be_visible()
    expect(page.locator("#stale")).to_contain_text(re.compile("The store is down.*gone"))
    expect(page.locator("#list")).to_contain_text("one")
    del client.relay.store_client.probe
    refresh(page)
    expect(page.locator("#stale")).to_be_hidden()


def test_chinese_and_dark_on_a_phone(client, visit):
    id, _ = talk(client)
    page = visit(locale="zh-CN", color_scheme="dark", viewport={"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.fill("input", id)
    page.press("input", "Enter")
    page.locator("#folds summary").first.click()
    expect(page.locator(".beside")).to_contain_text("记忆文本")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for scheme, paper in (("dark", "rgb(13, 17, 23)"), ("light", "rgb(255, 255, 255)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", paper)
        expect(page.locator(".chart .paper")).to_have_css("fill", paper)
    page.get_by_role("link", name="English").click()
    expect(page.locator("#folds h2")).to_have_text("Folds")


@pytest.mark.parametrize("hold", ["hover", "focus"])
@pytest.mark.broad
def test_rows_hold_still_under_the_pointer_and_the_keyboard(visit, sqlite, hold):
    fill(sqlite, [(id, stored_turn(time.time() - age, 10)) for age, id in enumerate(["one", "two", "three"])])
    page = visit()
    link, links = page.get_by_role("link", name="two"), page.locator("#list a")
    getattr(link, hold)()
    place = link.bounding_box()
    fill(sqlite, [(id, stored_turn(time.time() + 9, 77_777)) for id in ("three", "new")])
    refresh(page)
    expect(links).to_have_text(["one", "two", "three", "new"])
    expect(page.locator("#row-three")).to_contain_text("77,777")
    assert link.bounding_box() == place
    assert page.evaluate("document.querySelector('a:hover, a:focus').textContent") == "two"
    page.get_by_role("heading").click()
    refresh(page)
    expect(links.last).to_have_text("two")


def test_a_full_list_tells_of_new_and_failing_rows_under_a_resting_pointer(visit, sqlite):
    fill(sqlite, [(f"old-{age}", stored_turn(time.time() - age, 10)) for age in range(50)])
    page = visit()
    link = page.get_by_role("link", name="old-2", exact=True)
    link.hover()
    place = link.bounding_box()
    fill(sqlite, [("old-45", stored_turn(time.time() + 8, 10**6)), ("new", stored_turn(time.time() + 9, 10))])
    refresh(page)
    expect(page.locator("#held a")).to_have_text(["Refused: old-45", "new"])
    expect(page.locator("#held")).to_be_in_viewport()
    expect(page.locator("#list a").last).to_have_text("new")
    assert (link.bounding_box(), page.locator("#list a").count()) == (place, 50)
    page.get_by_role("heading").click()
    refresh(page)
    expect(page.locator("#held")).to_be_hidden()
    expect(page.locator("#list a").first).to_have_text("new")


def test_the_fold_that_took_a_hit_opens_at_its_message(visit, sqlite):
    agent = grown("openai", 1_000).run(40, output_chars=300)
    with Session(window=100_000, store=sqlite, id="long") as session:
        session.compress(agent.request())
    page = visit(f"?id=long&q={agent.output_markers[27]}", viewport={"width": 360, "height": 700})
    page.get_by_role("link", name="replaced by fold 1").click()
    expect(page.locator("#taken")).to_contain_text(agent.output_markers[27])
    expect(page.locator("#taken")).to_be_in_viewport()


def test_a_hit_opens_the_original_at_its_place(visit, sqlite):
    agent = grown("openai", 1_000).step(output_chars=10)
    agent.messages[-1]["content"] = "a line\n" * 5_000 + "The port is 4711.\n" + "a line\n" * 500
    with Session(window=100_000, store=sqlite, id="long") as session:
        session.compress(agent.run(3).request())
    page = visit("?id=lo")
    page.fill("[name=q]", "port is 4711")
    page.press("[name=q]", "Enter")
    page.locator(".hit", has_text="replaced by fold 1").get_by_role("link", name="tool output").click()
    expect(page.locator("mark")).to_be_in_viewport()
    expect(page.locator(".note")).to_contain_text("Characters 20,001 to")


def test_on_a_phone_the_chart_keeps_its_axis_and_legend_readable(client, visit):
    page = visit(f"?id={talk(client)[0]}", viewport={"width": 340, "height": 800})
    texts = [text for text in page.locator(".chart text").all() if text.is_visible()]
    boxes = {text.text_content(): text.bounding_box() for text in texts}
    assert boxes.keys() >= {"0", "budget", "sent", "without backfold", "cleared or shortened", "waiting"}
    for box in boxes.values():
        assert (box["x"] >= 0, box["x"] + box["width"] <= 340, box["height"] >= 12) == (True, True, True)


@pytest.mark.parametrize("lang", ["en", "zh"])
@pytest.mark.broad
def test_the_replay_page_fits_a_phone_and_a_dot_opens_its_fold(browser, saved, tmp_path, lang):
    file = tmp_path / "replay.html"
    run("replay", saved(with_a_long_paste("openai")), "--window", 16_000, "--lang", lang, "--html", file)
    with browser.new_page(viewport={"width": 375, "height": 700}) as page:
        page.goto(file.as_uri())
        expect(page.locator(".answer")).to_be_in_viewport()
        expect(page.locator(".losses li").first).to_contain_text("Here is the log")
        replaced = page.locator(".lines .user").first
        expect(replaced).to_be_hidden()
        page.locator(".chart a").first.click()
        expect(replaced).to_be_visible()
        expect(replaced).to_contain_text("Never touch prod.")
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert page.locator(".chart").first.bounding_box()["width"] <= 375
