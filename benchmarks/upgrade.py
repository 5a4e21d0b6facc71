"""Whether a store that an earlier release wrote opens whole, and needs no new summary.

    python benchmarks/upgrade.py TRANSCRIPT... --release COMMIT [--store URL] [--window 32000]

The release's own code, taken from git, plays each transcript into one store: through a `Session`, and through
`http_client` with and without an id. Then this code sends the last request of each again. The URL is of an
empty database.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2
from click.testing import CliRunner

import backfold
from backfold.cli import main as command

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.validator import size

PATHS = {
    "openai": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/gemini-2.5-pro:generateContent",
}
TURNS = 40  # at most, of each transcript, evenly spread


def reply(format, view):
    """Only its usage, at 3.5 characters to a token."""
    tokens = size(format, view, lambda text: round(len(text) / 3.5))
    usage = {"prompt_tokens" if format == "openai" else "input_tokens": tokens}
    return {"usageMetadata": {"promptTokenCount": tokens}} if format == "gemini" else {"usage": usage}


def play(plan):
    """Runs under either release, so it uses only what is public. It gives what came of each last request."""
    asked, sent, ended = [], [], {}

    def summarizer(request):
        asked.append(request)
        return f"<summary>Part {len(asked)} of the work was done.</summary>"

    def upstream(request):
        sent.append(json.loads(request.content))
        return httpx2.Response(200, json=reply(format, sent[-1]))

    # With the thresholds together, a summary is only asked for when a request needs it.
    policy = backfold.Policy(soft=0.79, idle=None, idle_when_full=None)
    options = {"window": plan["window"], "summarizer": summarizer, "policy": policy, "store": plan["store"]}
    for name, (format, requests) in plan["transcripts"].items():
        with backfold.Session(id=name, **options) as session:
            before = len(asked)
            for request in [*requests, requests[-1]]:
                view = session.prepare(request).request
                session.observe(reply(format, view))
                session.wait()
            ended[f"Session {name}"] = {"id": name, "view": view, "summaries": len(asked) - before}
        for front, headers in plan["headers"].items():
            transport, before = httpx2.MockTransport(upstream), len(asked)
            with backfold.http_client(transport=transport, **options) as client:
                client.headers.update(dict.fromkeys(headers, name))
                for request in [*requests, requests[-1]]:
                    told = client.post(f"http://127.0.0.1:9{PATHS[format]}", json=request).headers[
                        "x-backfold"
                    ]
            id = told.rpartition("conversation=")[2]
            ended[f"{front} {name}"] = {"id": id, "view": sent[-1], "summaries": len(asked) - before}
    return ended


def exported(store, id):
    return json.loads(CliRunner().invoke(command, ["sessions", "export", id, "--store", store]).stdout)


def as_the_release(plan, release, folder):
    from common import source_of

    environment = os.environ | {"PYTHONPATH": source_of(release, folder)}
    child = [sys.executable, __file__, "--play"]
    return json.loads(subprocess.check_output(child, input=json.dumps(plan).encode(), env=environment))


def main():
    from common import print_table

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
        store = given.store or f"sqlite:///{folder}/store.db"
        plan = {"store": store, "window": given.window, "transcripts": transcripts}
        plan["headers"] = {"unnamed": []} | ({} if given.no_ids else {"named": ["x-backfold-id"]})
        old = as_the_release(plan, given.release, folder)
        whole = {name: exported(store, one["id"]) == one["originals"] for name, one in old.items()}
        last = {name: (format, requests[-1:]) for name, (format, requests) in transcripts.items()}
        new = play(plan | {"transcripts": last})
    print(f"{sum(one['summaries'] > 0 for one in old.values())} of the conversations have a fold.\n")
    checks = {
        "the same originals": whole.get,
        "no new summary": lambda name: not new[name]["summaries"],
        "the same view": lambda name: new[name]["view"] == old[name]["view"],
    }
    fronts = {
        front: [name for name in old if name.split()[0] == front] for front in ("Session", *plan["headers"])
    }
    rows = (
        (check, *(f"{sum(map(holds, names))} of {len(names)}" for names in fronts.values()))
        for check, holds in checks.items()
    )
    print_table(["", *fronts], rows)


if __name__ == "__main__" and sys.argv[1:] == ["--play"]:
    plan = json.load(sys.stdin)
    ended = play(plan)
    json.dump(
        {name: one | {"originals": exported(plan["store"], one["id"])} for name, one in ended.items()},
        sys.stdout,
    )
elif __name__ == "__main__":
    main()
