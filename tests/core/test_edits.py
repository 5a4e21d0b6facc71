"""What a shortened output keeps, which reads a fold drops, which pictures come back, and where refs stand."""

import json
import re

import pytest
from support.dialects import PNG
from support.fronts import KEY
from support.promises import Run, Turn, covered, untouched
from support.provider import Provider, path_for
from support.scenes import Scene, down
from support.summarizers import Recorder
from support.users import prose, said
from support.validator import messages_of, validate
from support.views import CLEARED, kinds, memory_of, text_of
from support.web import stored_text

import backfold
from backfold import ModelSummarizer, Policy, Session
from backfold.core.shortening import cut_down
from backfold.transcript.counting import estimate

GAP = r"\n\[[\w :]*?\d+ characters left out\](?: ref:\w+)?\n"
REPEATED = "[A later call gave the same lines]"


def log(**lines):
    """A build log, in which `at_3000="…"` replaces a line."""
    return "\n".join(lines.get(f"at_{n}", f"   Compiling crate_{n} v0.{n}.1") for n in range(6_000))


def test_a_shortened_log_keeps_its_error_with_context_in_whole_lines(format):
    whole = log(at_3000="error[E0425]: cannot find `levy`", at_3001=" --> src/tax.rs:7:5")
    view = Session(window=6_000).prepare(Scene(format).call("bash", {"command": "make"}, whole).request())
    shown = re.search(r"(?s)   Compiling crate_0 .*v0.5999.1", text_of(view.request))[0]
    assert "v0.2999.1\nerror[E0425]: cannot find `levy`\n --> src/tax.rs:7:5\n" in shown
    assert set(re.sub(GAP, "\n", shown).splitlines()) <= set(whole.splitlines())
    assert sum(map(int, re.findall(r"(\d+) characters left", shown))) + len(re.sub(GAP, "", shown)) == len(
        whole
    )


@pytest.mark.parametrize("tokens", [300, 3_000])
def test_one_error_of_another_kind_outlasts_thousands(tokens):
    lines = {f"at_{n}": f"ERROR retry {n}: {prose(5, n)}" for n in range(0, 6_000, 2)}
    shown = cut_down(log(**lines, at_4001="fatal: the disk is full"), tokens, estimate)
    assert "fatal: the disk is full" in shown and "v0.5999.1" in shown
    assert 0.75 * tokens < estimate(shown) <= tokens


def test_a_log_inside_json_keeps_its_error():
    shown = cut_down(json.dumps({"output": log(at_3000="error: no levy"), "code": 1}), 500, estimate)
    assert "error: no levy" in shown and all(one.endswith("\\n") for one in re.split(GAP, shown)[:-1])


@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"separators": (",", ":")}])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"data": {"rows": rows}, "next": None}])
def test_json_is_cut_between_records(style, wrap):
    rows = [{"id": n, "note": 'a "}, {" b\\', "tags": [{"a": 1}, {"b": 2}], "end": n} for n in range(2_000)]
    rows[900]["note"] = "FAILED"
    shown = cut_down(json.dumps(wrap(rows), **style), 900, estimate)
    kept = json.loads(re.sub(GAP, "", shown))
    kept = kept if isinstance(kept, list) else kept["data"]["rows"]
    assert all(row == rows[row["id"]] for row in kept) and {0, 900, 1_999} <= {row["id"] for row in kept}
    assert all(re.match(r'\s*\{\s*"id"', piece) for piece in re.split(GAP, shown)[1:])


@pytest.mark.parametrize("unit", ["x", '\\"', "[", "错", "ERROR "])
def test_a_text_with_no_lines_still_keeps_both_ends(unit):
    shown = cut_down(f'start "{unit * 200_000} end', 200, estimate)
    assert shown.startswith("start") and shown.endswith("end") and estimate(shown) <= 200


def test_a_stored_view_with_errors_in_the_middle_is_read_whole():
    whole = log(at_1000="error: one", at_2000="ONLY_IN_THE_ORIGINAL", at_3000="error: two")
    messages = [said("user", "Build."), said("assistant", "Action: bash\nAction Input: make")]
    session = Session(window=6_000, summarizer=(summarizer := Recorder()))
    stored = session.prepare([*messages, said("user", f"Observation: {whole}")]).request
    assert "error: two" in text_of(stored) and "ONLY_IN" not in text_of(stored)
    session.compress([*stored, said("assistant", "Hm."), said("user", "Go on.")])
    assert "ONLY_IN_THE_ORIGINAL" in summarizer.read


def test_a_secret_that_is_cut_in_two_stays_out_of_the_store(sqlite):
    whole = log(at_3000="error: bad key", at_3001="BEGIN KEY", at_3002="hunter2", at_3020="END KEY")
    request, views = Scene().call("bash", {"command": "make"}, whole).request(), []

    def redact(text):
        return re.sub(r"(?s)BEGIN KEY.*?END KEY", "[key]", text)

    for _ in range(2):
        with Session(window=6_000, id="t", store=sqlite, redact=redact) as session:
            views.append(session.prepare(request))
    assert "hunter2" in text_of(views[0].request) and "hunter2" not in stored_text(sqlite)
    assert (kinds(views[1]), views[1].request) == ([], views[0].request)


# Repeated reads

FILE = "\n".join(f"{n}\tRATE_{n} = {prose(6, n)}" for n in range(100))
READ = "Read", {"file_path": "rates.py"}


def rereading(format="openai", first=FILE):
    scene = Scene(format).work(60).call("search", {"q": "oldest"}, prose(20, 1)).call(*READ, first)
    return scene.call(*READ, FILE).call(*READ, FILE).call("search", {"q": "newest"})


def fold(scene, **options):
    session = Session(window=30_000, **({"summarizer": lambda request: "Work went on."} | options))
    return session, session.compress(scene.request())


def in_rounds(view):
    return text_of(view.request).replace(memory_of(view), "")


def test_a_fold_drops_repeated_reads_and_keeps_more_rounds(format):
    scene, policy = rereading(format), Policy(target=0.35)
    view, protected = fold(scene)[1], fold(scene, policy=Policy(protect_tools=["Read"]))[1]
    validate(format, view.request)
    assert (in_rounds(view).count("RATE_50 "), in_rounds(view).count(REPEATED)) == (1, 2)
    assert in_rounds(view).count("MKR") > in_rounds(protected).count("MKR")  # each round has this marker
    assert REPEATED not in in_rounds(protected)
    run = Run(
        format, 30_000, policy, digest=True, turns=[Turn(format, scene.request(), scene.request(), view)]
    )
    covered(run)
    untouched(run)


@pytest.mark.parametrize(
    ("first", "notes", "kept"),
    [
        ("\n".join(FILE.splitlines()[20:60]), 2, ""),
        (FILE[:1_000].replace("RATE_5 ", "OLD_RATE "), 1, "OLD_RATE"),
        (f"{FILE}\n\n<system-reminder>\nUse cents.\n</system-reminder>", 2, "Use cents."),
    ],
    ids=["a part", "changed since", "with a reminder"],
)
def test_only_what_is_repeated_is_dropped(first, notes, kept):
    shown = in_rounds(fold(rereading(first=first))[1])
    assert shown.count(REPEATED) == notes and kept in shown


@pytest.mark.parametrize("how", ["same process", "restart", "stored view"])
def test_no_note_points_at_a_cleared_read(how, sqlite):
    scene, options = rereading(), {"id": "t", "store": sqlite, "summarizer": (summarizer := Recorder())}
    session, view = fold(scene, **options)
    if how == "restart":
        session.close()
        session = Session(window=30_000, **options)
        assert session.prepare(scene.request()).request == view.request
    elif how == "stored view":
        scene.messages = list(messages_of(view.request))
    summarizer.fault = "error"
    with session:
        later = session.prepare(scene.run(14, output_chars=5_000).request())
    assert (
        "degraded" in kinds(later) and "RATE_50 " not in in_rounds(later) and REPEATED not in in_rounds(later)
    )


def test_a_rewind_brings_a_dropped_read_back():
    session, _ = fold(scene := rereading())
    del scene.messages[-6:]
    shown = in_rounds(session.prepare(scene.request()))
    assert "RATE_50 " in shown and REPEATED not in shown


@pytest.mark.parametrize("stores", [False, True])
def test_the_next_summary_is_still_a_follow_up(provider, stores):
    provider.reply, scene = "<summary>It read on.</summary>", rereading()
    session, view = fold(
        scene, summarizer=ModelSummarizer(f"openai:{scene.model}", base_url=f"{provider.url}/v1")
    )
    assert REPEATED in in_rounds(view)
    if stores:
        scene.messages = list(messages_of(view.request))
    while "started" not in kinds(view := session.prepare(scene.work(1).request())):
        pass
    assert view.events[-1].cached and session.wait(20)


# Pictures


def pictures(view):
    return json.dumps(view.request, default=str).count(PNG[:40])


def screenshot(format, *call):
    """Its round has the only picture. OpenAI's chat API takes that only in a message of the user's."""
    scene = Scene(format).work(2).call(*call, f"Captured. {prose(80, 1)}")
    last, url = scene.messages[-1], f"data:image/png;base64,{PNG}"
    if format == "openai":
        scene.messages.append(said("user", [{"type": "image_url", "image_url": {"url": url}}]))
    elif format == "responses":
        last["output"] = [{"type": "input_image", "image_url": url}]
    elif format == "anthropic":
        source = {"type": "base64", "media_type": "image/png", "data": PNG}
        last["content"][0]["content"] = [{"type": "image", "source": source}]
    elif format == "gemini":
        last["parts"][0]["functionResponse"]["parts"] = [
            {"inlineData": {"mimeType": "image/png", "data": PNG}}
        ]
    elif format == "converse":
        last["content"][0]["toolResult"]["content"].append(
            {"image": {"format": "png", "source": {"bytes": PNG}}}
        )
    else:
        last["images"] = [PNG]
    return scene


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("summarizer", [None, down], ids=["folded", "cleared"])
def test_an_unchanged_screen_has_its_picture_in_view(format, summarizer, later):
    scene = screenshot(format, "computer", {"action": "click", "at": [1, 2]}).run(16, output_chars=5_000)
    session = Session(window=20_000, summarizer=summarizer)
    if later:
        session.prepare(scene.request())
    view = session.prepare(scene.call("computer", {"action": "screenshot"}, "Screen unchanged.").request())
    validate(format, view.request)
    assert pictures(view) == 1 and (memory_of(view) or CLEARED in text_of(view.request))
    after = session.prepare(scene.call("search", {}).request())
    assert messages_of(after.request)[: len(messages_of(view.request))] == messages_of(view.request)


@pytest.mark.parametrize(
    ("call", "answer", "count"),
    [
        (("browser_click", {"ref": 3}), "Clicked. No visual change.", 1),
        (("browser_screenshot", {}), "Identical to the previous screenshot.", 1),
        (("browser_screenshot", {}), "屏幕没有变化。", 1),
        (("browser_screenshot", {}), "The browser has closed.", 0),
        (READ, "File unchanged since last read.", 0),
    ],
)
def test_which_answers_mean_the_picture(call, answer, count):
    scene = screenshot("anthropic", "browser_screenshot", {}).work(20)
    assert pictures(scene.call(*call, answer).folded()) == count


def test_an_unchanged_image_file_comes_back():
    read = "Read", {"file_path": "chart.png"}
    assert pictures(
        screenshot("anthropic", *read).work(20).call(*read, "File unchanged since last read.").folded()
    )


# Refs


@pytest.mark.parametrize("opener", [None, "tool", "store"])
def test_behind_a_relay_notes_have_refs_only_if_something_opens_them(opener, sqlite):
    request = Scene().run(8, output_chars=3_000).call("bash", {"command": "make"}, log()).request()
    if opener == "tool":
        request["tools"] = [Session().recall_tool("openai")]
    events, store = [], sqlite if opener == "store" else None
    client = backfold.http_client(window=6_000, summarizer=down, store=store, on_event=events.append)
    with Provider() as provider, client:
        for _ in range(2):
            told = len(events)
            client.post(
                provider.url + path_for("openai"), json=request, headers={"authorization": f"Bearer {KEY}"}
            )
    notes = re.findall(
        r"(cleared|shortened) to save context[^\]]*\]( ref:)?", text_of(provider.calls[0].body)
    )
    assert set(notes) == {(kind, " ref:" if opener else "") for kind in ("cleared", "shortened")}
    assert provider.calls[1].body == provider.calls[0].body and not any(
        event.success for event in events[told:]
    )
