"""Whether the stores and chats that an earlier release wrote open whole, and need no new summary.

    python benchmarks/upgrade.py TRANSCRIPT... --release COMMIT [--store URL] [--window 32000]

The release's own code, taken from git, plays each transcript into one store: through a `Session`, and through
`http_client` with and without an id. It also holds one chat for each, which pastes parts of the transcript.

This code then migrates both stores, and is killed before the first statement, then before the second, and so
on, until a migration ends. It sends each last request again, then a next one, and resumes each chat. The exit
code is 1 if a check fails. A view that the release left above the soft threshold may be folded further, as
long as it keeps its old summaries. The URL is of an empty database. Chats are always in SQLite.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from itertools import count
from pathlib import Path

import httpx2
from click.testing import CliRunner

import backfold
from backfold.cli import main as command

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.validator import messages_of, size

PATHS = {
    "openai": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/gemini-2.5-pro:generateContent",
}
TURNS = 40  # at most, of each transcript, evenly spread
PASTES, CHAT_WINDOW = 16, 8_000
MEMORY, PIN = "<previous_review_summary>", "Never touch the invoices."
ORIGINALS, SAME_VIEW, NO_SUMMARY = "the same originals", "the same view", "no new summary"
SUMMARIES_KEPT, SOFT = "the old summaries are used", 0.79


def tokens_in(format, view):
    return size(format, view, lambda text: round(len(text) / 3.5))


def keeps_summaries(old_view, *shown):
    """Whether each of its summaries is in a later view, or was given to the summarizer to be merged."""
    found = re.findall(r"<earlier_summary>\\n(.*?)\\n</earlier_summary>", str(old_view))
    assert found or "<earlier_summary>" not in str(old_view)
    return all(one in str(shown) for one in found)


def reply(format, view):
    """Only its usage."""
    tokens = tokens_in(format, view)
    usage = {"prompt_tokens" if format == "openai" else "input_tokens": tokens}
    return {"usageMetadata": {"promptTokenCount": tokens}} if format == "gemini" else {"usage": usage}


def play(plan):
    """Runs under either release, so it uses only what is public. It gives what came of each last request."""
    asked, sent, ended = [], [], {}

    def summarizer(request):
        asked.append(request.transcript)
        return f"<summary>Part {len(asked)} of the work was done.</summary>"

    def upstream(request):
        sent.append(json.loads(request.content))
        return httpx2.Response(200, json=reply(format, sent[-1]))

    # With the thresholds together, a summary is only asked for when a request needs it.
    policy = backfold.Policy(soft=SOFT, idle=None, idle_when_full=None)
    options = {"window": plan["window"], "summarizer": summarizer, "policy": policy, "store": plan["store"]}
    for name, (format, requests) in plan["transcripts"].items():
        with backfold.Session(id=name, **options) as session:
            before = len(asked)
            for request in [*requests, requests[-1]]:
                view = session.prepare(request).request
                session.observe(reply(format, view))
                session.wait()
            ended[f"Session {name}"] = {"id": name, "view": view, "summaries": asked[before:]}
        for front, headers in plan["headers"].items():
            transport, before = httpx2.MockTransport(upstream), len(asked)
            with backfold.http_client(transport=transport, **options) as client:
                client.headers.update(dict.fromkeys(headers, name))
                for request in [*requests, requests[-1]]:
                    told = client.post(f"http://127.0.0.1:9{PATHS[format]}", json=request).headers[
                        "x-backfold"
                    ]
            id = told.rpartition("conversation=")[2]
            ended[f"{front} {name}"] = {"id": id, "view": sent[-1], "summaries": asked[before:]}
    return ended


def exported(store, id):
    return json.loads(CliRunner().invoke(command, ["sessions", "export", id, "--store", store]).stdout)


def with_next_turn(format, request):
    if format == "gemini":
        turn = [{"role": role, "parts": [{"text": "Go on."}]} for role in ("model", "user")]
    else:
        turn = [{"role": role, "content": "Go on."} for role in ("assistant", "user")]
    field = {"gemini": "contents", "responses": "input"}.get(format, "messages")
    return request | {field: [*request[field], *turn]}


def migrate(url, statements):
    """Opens a store, and is killed once it has run that many statements of the migration."""
    from backfold.store.database import database_at
    from backfold.store.schema import migrate

    database = database_at(url)
    connection, numbers = database.connect(create=False), count()
    if url.startswith("sqlite"):  # With no cache, half a migration reaches the disk, as in a large store.
        connection.run("PRAGMA cache_size = 0")
    run = connection.run

    def mortal(*statement):
        if next(numbers) == statements:
            os.kill(os.getpid(), signal.SIGKILL)
        return run(*statement)

    connection.run = mortal
    migrate(database, connection, create=False)


def migrate_with_kills(url):
    """Gives a line for the report."""
    from backfold.store.database import database_at

    def version():
        with closing(database_at(url).connect(create=False)) as connection:
            return connection.version()

    old, kills = version(), 0
    while code := subprocess.run([sys.executable, __file__, "--migrate", url, str(kills)]).returncode:
        assert code == -signal.SIGKILL and version() == old
        kills += 1
    assert version() > old
    return f"went from version {old} to {version()}, after {kills} kills"


class Chat:
    """One conversation of `backfold chat`, with the tests' strict provider."""

    def __init__(self, format, request, model, home):
        self._format, self._model, self._home = format, model, home
        text = re.sub(r"\s+", " ", json.dumps(request, ensure_ascii=False))
        starts = range(0, len(text), len(text) // PASTES + 1)
        self._pastes = [f"PASTE_{at}_END {text[at : at + 2_000]}" for at in starts]

    def hold(self, release):
        """It ends on a fold and one short turn, so that the next turn is far from the soft threshold."""
        earlier = set(self._home.rglob("*.json"))
        lines = [self._pastes[0], f"/pin {PIN}", *self._pastes[1:], "/compress", "Go on."]
        _, calls = self._run(release, lines)
        (self._file,) = set(self._home.rglob("*.json")) - earlier
        self._saved, self._view = self._read(), messages_of(calls[-1].body)
        assert MEMORY in str(self._view)

    def resume(self):
        marker = self._pastes[1].split()[0]
        printed, calls = self._run(os.environ, [f"/recall {marker}", "And on."], "--resume", self._file.stem)
        saved, before = self._read(), self._saved["messages"]
        view = messages_of(calls[-1].body)
        return {
            ORIGINALS: saved["messages"][:-2] == before and saved["pins"] == [PIN] and marker in printed,
            SUMMARIES_KEPT: keeps_summaries(self._view, view),
            SAME_VIEW: without_cache_markers(view[:-2]) == without_cache_markers(self._view),
            NO_SUMMARY: not any(call.summary for call in calls),
        }

    def _read(self):
        return json.loads(self._file.read_bytes())

    def _run(self, environment, lines, *more):
        """What it printed, and its calls."""
        calls, options = self._model.provider.calls, self._model.options(self._format, CHAT_WINDOW)
        earlier, homes = len(calls), dict.fromkeys(("HOME", "XDG_DATA_HOME"), str(self._home))
        printed = subprocess.check_output(
            [sys.executable, "-m", "backfold", "chat", *options, *more],
            input="".join(f"{line}\n" for line in lines).encode(errors="replace"),
            env=environment | homes,
            cwd=self._home,
        )
        return printed.decode(), [call for call in calls[earlier:] if call.format]


def without_cache_markers(messages):
    """A marker moves to the newest message with each turn."""
    return json.loads(
        json.dumps(messages), object_hook=lambda one: {k: v for k, v in one.items() if k != "cache_control"}
    )


def check_chats(transcripts, release, home):
    from support.agents import Model

    home.mkdir()
    with (model := Model()).provider:
        chats = [Chat(format, requests[-1], model, home) for format, requests in transcripts.values()]
        for chat in chats:
            chat.hold(release)
        (store,) = home.rglob("sessions.db")
        print(f"The chats' store {migrate_with_kills(f'sqlite:///{store}')}.\n")
        return [chat.resume() for chat in chats]


def check_store(plan, release):
    """For each front, the checks of each conversation."""
    child = [sys.executable, __file__, "--play"]
    old = json.loads(subprocess.check_output(child, input=json.dumps(plan).encode(), env=release))
    folded = [one for one in old.values() if one["summaries"]]
    assert folded and all(one["originals"] for one in folded)
    print(f"{len(folded)} of the store's {len(old)} conversations have a fold.")
    print(f"The store {migrate_with_kills(plan['store'])}.")

    def sending(change):
        played = plan["transcripts"].items()
        last = {name: (format, [change(format, requests[-1])]) for name, (format, requests) in played}
        return play(plan | {"transcripts": last})

    whole = {name: exported(plan["store"], one["id"]) == one["originals"] for name, one in old.items()}
    again, after = sending(lambda format, request: request), sending(with_next_turn)
    fronts = defaultdict(list)
    for name in old:
        checks = {
            ORIGINALS: whole[name],
            SUMMARIES_KEPT: keeps_summaries(old[name]["view"], again[name]["view"], again[name]["summaries"]),
            SAME_VIEW: again[name]["view"] == old[name]["view"],
            NO_SUMMARY: not (again[name]["summaries"] or after[name]["summaries"]),
        }
        front, transcript = name.split(maxsplit=1)
        tokens = tokens_in(plan["transcripts"][transcript][0], old[name]["view"])
        fronts[front].append(checks | {"full": tokens >= SOFT * plan["window"]})
    return fronts


def main():
    from common import print_table, source_of

    from backfold.replay.files import read
    from backfold.replay.recording import Recording

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="TRANSCRIPT", type=Path)
    parser.add_argument("--release", required=True, metavar="COMMIT")
    parser.add_argument("--store", metavar="URL")
    parser.add_argument("--window", type=int, default=32_000, metavar="N")
    parser.add_argument("--no-ids", action="store_true", help="for a release that has no x-backfold-id")
    given = parser.parse_args()
    transcripts = {}
    for file in given.files:
        recording = Recording(read(file.read_bytes(), print).request, given.window)
        moments = recording.moments[:: -(len(recording.moments) // TURNS + 1)][::-1]
        transcripts[file.stem] = recording.form.name, list(map(recording.request, moments))
    with tempfile.TemporaryDirectory() as folder:
        release = os.environ | {"PYTHONPATH": source_of(given.release, folder)}
        store = given.store or f"sqlite:///{folder}/store.db"
        plan = {"store": store, "window": given.window, "transcripts": transcripts}
        plan["headers"] = {"unnamed": []} | ({} if given.no_ids else {"named": ["x-backfold-id"]})
        fronts = check_store(plan, release)
        fronts["chat"] = check_chats(transcripts, release, Path(folder, "home"))
    rows = (
        (check, *(f"{sum(one[check] for one in found)} of {len(found)}" for found in fronts.values()))
        for check in (ORIGINALS, SUMMARIES_KEPT, SAME_VIEW, NO_SUMMARY)
    )
    print_table(["", *fronts], rows)
    # An old fold does not say what it was made from, so only a conversation with a name may use it.
    needed = [one[ORIGINALS] for one in fronts.pop("unnamed")]
    for one in (one for found in fronts.values() for one in found):
        needed += one[ORIGINALS], one[SUMMARIES_KEPT], one.get("full") or (one[SAME_VIEW] and one[NO_SUMMARY])
    sys.exit(not all(needed))


if __name__ == "__main__" and sys.argv[1:] == ["--play"]:
    plan = json.load(sys.stdin)
    ended = play(plan)
    json.dump(
        {name: one | {"originals": exported(plan["store"], one["id"])} for name, one in ended.items()},
        sys.stdout,
    )
elif __name__ == "__main__" and sys.argv[1:2] == ["--migrate"]:
    migrate(sys.argv[2], int(sys.argv[3]))
elif __name__ == "__main__":
    main()
