"""A coding agent that backfold does not know, in one file: a marker, a limit, a log reader and a launcher."""

from backfold.clients import kinds
from backfold.clients.client import Client, LogFolder, Marker
from backfold.clients.launching import Launcher, number
from backfold.clients.logs import LogReader
from backfold.providers.models import Window

NUDGE = "Toy says: look at the clock."
_ROLES = {"person": "user", "toy": "user", "model": "assistant"}


def limit(model, headers, compacts_at=6_000):
    return Window(100_000, 100_000, compacts_at)


def wire(wiring):
    wiring.environment["TOY_URL"] = wiring.through_proxy("https://toy.example/v1", "/v1")
    chosen = int(number(wiring.environment.get("TOY_LIMIT")))
    wiring.rule = lambda model, headers: limit(model, headers, chosen or 6_000)


LOG = LogReader(
    claims=lambda records: "speaker" in records[0] and "said" in records[0],
    request=lambda records: [{"role": _ROLES[one["speaker"]], "content": one["said"]} for one in records],
    client_texts=lambda records: [one["said"] for one in records if one["speaker"] == "toy"],
)
LAUNCHER = Launcher(wire)
CLIENT = Client(
    "Toy",
    markers=(Marker(kinds.OPENING, NUDGE, "Toy says:"),),
    user_agent="toy/",
    usual_limit=limit,
    command="toy",
    log_folders=(LogFolder("TOY_HOME", ".toy", "logs", "*.jsonl"),),
    log=f"{__name__}:LOG",
    launcher=f"{__name__}:LAUNCHER",
)
