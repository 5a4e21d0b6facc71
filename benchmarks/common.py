"""What the benchmarks share: reading transcripts, one format for every system, the summarizer, tables."""

import io
import json
import subprocess
import sys
import tarfile
from collections import defaultdict, deque
from itertools import chain, count, groupby, takewhile
from pathlib import Path

from backfold.replay import files
from backfold.replay.simulation import ReplaySetup, blank, simulate_all
from backfold.summarizers.request import SummaryRequest
from backfold.transcript.counting import estimate
from backfold.transcript.request import Request

SETUP = ReplaySetup(turn_seconds=10, summary_seconds=40, blank=True)
SUMMARY_SHARE = 0.025  # of the window; about what backfold asks of one summary
NO_LIMIT = 10**7


def simulate(recording, strategy, setup):
    return simulate_all(recording, [strategy], setup)[strategy]


def read(request, form=None):
    """A request's envelope, its messages as backfold reads them, and its tokens."""
    found = Request.blank(form).read(request)
    return found.envelope, found.transcript, sum(found.preamble.tokens) + found.transcript.tokens(0)


def read_file(path):
    loaded = files.read(Path(path).read_bytes(), lambda warning: print(f"{path}: {warning}", file=sys.stderr))
    return read(loaded.request)


def as_chat(path):
    """A transcript as an OpenAI chat request with all its text. Images and encrypted reasoning are left out.

    The peers need each call's arguments to be an object and its id to be unique, so both are made so.
    """
    envelope, transcript, _ = read_file(path)
    chat = [{"role": "system", "content": text} for text in transcript.form.system_texts(envelope.system)]
    numbers, unanswered = count(), defaultdict(deque)

    def call(part):
        unanswered[part.id].append(f"call_{next(numbers)}")
        return tool_call(unanswered[part.id][-1], part.name, _arguments(part.text))

    for role, entries in groupby(transcript.entries, lambda entry: entry.message.role):
        parts = [part for entry in entries for part in entry.message.parts]
        texts = [part.text for part in parts if part.text and part.kind in ("text", "media", "other")]
        if role != "model" and not texts and all(part.kind != "result" for part in parts):
            texts = ["[media]"]  # or the model's turns on either side would merge
        if role == "model":
            reasoning = "\n".join(part.text for part in parts if part.text and part.kind == "reasoning")
            chat.append(assistant("\n".join(texts), reasoning, [call(p) for p in parts if p.kind == "call"]))
        else:
            chat += [tool(unanswered[p.id].popleft(), p.text) for p in parts if p.kind == "result"]
            chat += [{"role": role, "content": text} for text in texts]
    return {"model": envelope.model, "messages": chat} | ({"tools": envelope.tools} if envelope.tools else {})


def assistant(text, reasoning, calls):
    return {"role": "assistant", "content": text, "reasoning_content": reasoning or None, "tool_calls": calls}


def tool_call(id, name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": id, "type": "function", "function": function}


def tool(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def _arguments(text):
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"input": text}


def standing(recording):
    """The request with only what frameworks never compress, the tools and leading system text; its tokens."""
    request = recording.request(recording.moments[0])
    request["messages"] = list(takewhile(lambda message: message["role"] == "system", request["messages"]))
    return request, read(request, recording.form)[2]


def turns(recording):
    """Each moment, the messages that came in since the model last spoke, and its recorded reply, if any."""
    messages, start = recording.request(recording.moments[-1])["messages"], 0
    for moment in recording.moments:
        reply = messages[moment.length] if moment.length < len(messages) else assistant("", "", [])
        yield moment, messages[start : moment.length], reply
        start = moment.length + 1


def summarize(prompt, window, scorer):
    """A peer's summary call: written by the summarizer that backfold gets, and billed the same way."""
    summary = blank(SummaryRequest("", prompt, round(window * SUMMARY_SHARE)))
    scorer.summary(estimate(prompt), estimate(summary))
    return summary


def source_of(commit, folder):
    """Unpacks a commit's code into the folder, and returns the path from which to import it."""
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return f"{folder}/src"


def print_table(header, rows):
    for cells in chain([header, ["---", *["--:"] * (len(header) - 1)]], rows):
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()
