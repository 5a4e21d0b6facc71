"""The proxy under a provider that stalls, drops streams and answers 429 and 500. Does anything leak?

python benchmarks/soak.py [--minutes 20]

Traffic stops five times, and the proxy is measured at rest. It reads /proc, so it needs Linux.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import httpx2
import uvicorn
from proxy import PATH, add_round, megabytes, request_of, start_stub

AGENTS = 24
SETTINGS = "forget_after = 20\n[policy]\ntimeout = 3\ncooldown = 5\n"
# `backfold serve`, with a signal that makes it count its tasks.
LAUNCHER = """
import asyncio, signal, sys
from backfold.cli import main
signal.signal(signal.SIGUSR1, lambda *_: print("tasks", len(asyncio.all_tasks()), file=sys.stderr))
main()
"""


async def faulty(scope, receive, send):
    body = b""
    while (chunk := await receive()).get("more_body"):
        body += chunk["body"]
    body += chunk.get("body", b"")
    fault = random.choices(["none", "stall", "stall later", "drop", 429, 500], [80, 3, 3, 4, 5, 5])[0]
    if fault == "stall" or (b"STALL" in body and b"<summary></summary>" in body):
        return await receive()  # until the proxy hangs up
    streamed = fault not in (429, 500) and re.search(rb'"stream": ?true', body)
    kind = b"text/event-stream" if streamed else b"application/json"
    status = fault if fault in (429, 500) else 200
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind)]})
    answer = {
        "choices": [{"message": {"content": "Work went on."}}],
        "usage": {"prompt_tokens": len(body) // 4},
    }
    data = json.dumps(answer if status == 200 else {"error": {"message": "Try later."}}).encode()
    data = b"data: %b\n\ndata: [DONE]\n\n" % data if streamed else data
    await send({"type": "http.response.body", "body": data[:20], "more_body": True})
    if fault == "stall later":
        await receive()
    elif fault != "drop":
        await send({"type": "http.response.body", "body": data[20:]})


def serve_faulty(listener):
    uvicorn.Server(uvicorn.Config(faulty, log_level="critical", lifespan="off")).run([listener])


async def traffic(port, seconds, seen):
    end = time.monotonic() + seconds

    async def agent(client):
        while time.monotonic() < end:
            request = {"model": "m", "messages": [{"role": "user", "content": f"Task {random.random()}."}]}
            while time.monotonic() < end and len(request["messages"]) < 100:
                patience = random.choice([0.02, *[2] * 9])  # some hang up early
                try:
                    async with asyncio.timeout(patience):
                        response = await client.post(PATH, json=request | {"stream": random.random() < 0.5})
                except (TimeoutError, httpx2.TransportError):
                    seen["hung up or cut off"] += 1
                    continue
                seen[response.status_code] += 1
                seen[response.headers["x-backfold"].partition(";")[0]] += 1
                if response.is_success:
                    add_round(request)
                await asyncio.sleep(0.3)

    async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=None) as client:
        await asyncio.gather(*(agent(client) for _ in range(AGENTS)))


def at_rest(process, tasks):
    time.sleep(10)  # for the last summaries to end or time out
    process.send_signal(signal.SIGUSR1)
    folder = Path(f"/proc/{process.pid}")
    files = [os.readlink(path) for path in (folder / "fd").iterdir()]
    sockets, threads = sum(name.startswith("socket") for name in files), len(os.listdir(folder / "task"))
    counts = tasks.get(timeout=20), threads, sockets, len(files) - sockets, f"{megabytes(process):.0f} MB"
    return " | ".join(map(str, counts))


def exit_seconds(process, port):
    request = request_of(2_000)
    request["messages"][0]["content"] = "STALL"
    for _ in range(100):  # it grows until a summary starts
        add_round(request, lines=5)
        with suppress(httpx2.TransportError):
            response = httpx2.post(f"http://127.0.0.1:{port}{PATH}", json=request, timeout=1)
            if response.headers["x-backfold"].startswith("started"):
                break
    else:
        raise SystemExit("no summary started")
    began = time.perf_counter()
    process.terminate()
    process.wait()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    minutes, upstream = parser.parse_args().minutes, start_stub(serve_faulty)
    seen, tasks = Counter(), SimpleQueue()

    def read_log(lines):
        for line in lines:
            seen["tracebacks"] += line.startswith("Traceback")
            seen["store warnings"] += "store" in line
            if line.startswith("tasks"):
                tasks.put(int(line.split()[1]))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings.toml").write_text(SETTINGS)
        options = f"--port 0 --upstream http://127.0.0.1:{upstream} --window 8000 --config settings.toml"
        command = [sys.executable, "-c", LAUNCHER, "serve", *options.split(), "--store", "sqlite:///store.db"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
            try:
                port = int(re.search(r":(\d+) for", process.stderr.readline())[1])
                threading.Thread(target=read_log, args=[process.stderr], daemon=True).start()
                print("| minutes | tasks | threads | sockets | files | memory |\n" + "| --- " * 6 + "|")
                for part in range(1, 6):
                    asyncio.run(traffic(port, minutes * 12, seen))
                    print(f"| {minutes * part / 5:g} | {at_rest(process, tasks)} |", flush=True)
                print(f"Exit with a summary in flight: {exit_seconds(process, port):.2f} s")
            finally:
                process.kill()
    print(", ".join(f"{name}: {count:,}" for name, count in seen.most_common()))


if __name__ == "__main__":
    main()
