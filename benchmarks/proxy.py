"""What the proxy adds: time per request, start-up, memory; and whether many conversations stay apart.

    python benchmarks/proxy.py [--conversations 200]

The upstream is a stub on loopback that answers at once. Memory is read from /proc, so it needs Linux.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import uvicorn

from backfold import Session

PATH = "/v1/chat/completions"


async def stub(scope, receive, send):
    """Answers with the tags of the conversations that it saw in the request, summaries included."""
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    body = b"".join(chunk.get("body", b"") for chunk in chunks)
    tags = sorted(set(re.findall(r"talk_\d+_end", body.decode()))) if len(body) < 100_000 else []
    said = f"The agent read the files and ran the tests. Seen: {' '.join(tags)}"  # It must pass as a summary.
    answer = json.dumps({"choices": [{"message": {"content": said}}], "bytes": len(body)}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": answer})


def serve_stub(listener):
    uvicorn.Server(uvicorn.Config(stub, log_level="error", lifespan="off", timeout_keep_alive=120)).run(
        [listener]
    )


def start_stub(serve=serve_stub):
    """Its port."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    multiprocessing.Process(target=serve, args=[listener], daemon=True).start()
    return listener.getsockname()[1]


@contextmanager
def proxy(upstream, window, store, *more):
    """Yields the port, the process, and the seconds until its first answer."""
    began = time.perf_counter()
    options = ["--port", "0", "--upstream", f"http://127.0.0.1:{upstream}", "--window", str(window)]
    with subprocess.Popen(
        [sys.executable, "-m", "backfold", "serve", *options, "--store", store, *more], stderr=subprocess.PIPE
    ) as process:
        try:
            port = int(re.search(rb":(\d+) for", process.stderr.readline())[1])
            threading.Thread(target=process.stderr.read, daemon=True).start()
            timed(http.client.HTTPConnection("127.0.0.1", port), opening())
            yield port, process, time.perf_counter() - began
        finally:
            process.terminate()
            process.wait()


def megabytes(process):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def opening():
    return {"model": "m", "messages": [{"role": "user", "content": "Fix the failing tests."}]}


def add_round(request, tag="talk", lines=40):
    number = len(request["messages"])
    call = {
        "id": f"c{number}",
        "type": "function",
        "function": {"name": "read", "arguments": f'{{"x": "{tag}"}}'},
    }
    output = "\n".join(f'    total = check("item", {line}) or load_{number}(order)' for line in range(lines))
    request["messages"] += [
        {"role": "assistant", "content": "Reading on.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": output},
    ]


def timed(connection, request):
    body = json.dumps(request).encode()
    began = time.perf_counter()
    connection.request("POST", PATH, body, {"content-type": "application/json"})
    response = connection.getresponse()
    response.read()
    assert response.status == 200
    return (time.perf_counter() - began) * 1000


def request_of(tokens):
    request, meter = opening(), Session(window=10**9)
    while meter.prepare(request).tokens < tokens:
        add_round(request)
    return request


def added(upstream, port, request):
    """Milliseconds, for requests that are each one small round longer, as an agent's are."""
    direct, relayed = (http.client.HTTPConnection("127.0.0.1", p) for p in (upstream, port))
    timed(relayed, request)
    times = []
    for _ in range(100):
        add_round(request, lines=2)
        times.append(timed(relayed, request) - timed(direct, request))
    return times


def latency(upstream, window, store, label):
    with proxy(upstream, window, store) as (port, _, _):
        times = added(upstream, port, request_of(100_000))
    slowest = statistics.quantiles(times, n=20)[-1]
    print(
        f"| added to a warm 100k-token request, {label} "
        f"| {statistics.median(times):.1f} ms (95%: {slowest:.1f}) |"
    )


async def crowd(port, conversations, rounds=30):
    faults = {"errors": 0, "mix-ups": 0, "folds": 0}

    async def talk(number):
        request, tag = opening(), f"talk_{number}_end"
        async with httpx2.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=300, verify=False
        ) as client:
            for _ in range(rounds):
                add_round(request, tag)
                response = await client.post(PATH, json=request)
                faults["errors"] += response.is_error or response.headers["x-backfold"].startswith(
                    ("fail", "degr", "pass")
                )
                faults["folds"] += response.headers["x-backfold"].startswith("compressed")
                faults["mix-ups"] += re.findall(r"talk_\d+_end", response.text) != [tag]

    await asyncio.gather(*map(talk, range(conversations)))
    return ", ".join(f"{count} {name}" for name, count in faults.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=200)
    conversations = parser.parse_args().conversations
    upstream, folder = start_stub(), tempfile.TemporaryDirectory()
    store = f"sqlite:///{folder.name}/store.db"
    print("| | measured |\n| --- | --- |")
    latency(upstream, 1_000_000, store, "passed unchanged")
    latency(upstream, 120_000, store, "folded")
    with proxy(upstream, 8_000, store) as (port, process, seconds):
        print(f"| from launch to the first answer | {seconds:.2f} s |")
        print(f"| memory when idle | {megabytes(process):.0f} MB |")
        outcome = asyncio.run(crowd(port, conversations))
        print(
            f"| {conversations} conversations at once, 30 rounds each "
            f"| {outcome}; {megabytes(process):.0f} MB |"
        )


if __name__ == "__main__":
    main()
