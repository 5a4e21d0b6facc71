"""How long one large request holds up the proxy's other requests.

python benchmarks/stalls.py
"""

import base64
import http.client
import json
import multiprocessing
import random
import tempfile
import time

from common import print_table
from proxy import PATH, opening, proxy, start_stub, timed
from synthetic import Talk


def tiny(count):
    pair = [{"role": "assistant", "content": "b"}, {"role": "user", "content": "a"}]
    return [pair[1], *pair * (count // 2)]


def pictures(count):
    url = f"data:image/png;base64,{base64.b64encode(random.Random(0).randbytes(3_000_000)).decode()}"
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return [*[picture, {"role": "assistant", "content": "b"}] * count, *tiny(0)]


CASES = {
    "146,000 tokens": lambda: Talk().grow(tokens=146_000).messages,
    "1,000,000 tokens": lambda: Talk().grow(tokens=1_000_000).messages,
    "8,000,000 tokens": lambda: Talk().grow(tokens=8_000_000).messages,
    "100,000 messages": lambda: tiny(100_000),
    "400,000 messages": lambda: tiny(400_000),
    "57 MiB of pictures": lambda: pictures(15),
    "one output of 56 MiB": lambda: Talk().add("some words here. " * 3_500_000).messages,
}


def send(port, body, outcome):
    connection, began = http.client.HTTPConnection("127.0.0.1", port), time.perf_counter()
    connection.request("POST", PATH, body, {"content-type": "application/json"})
    outcome.put((connection.getresponse().status, f"{time.perf_counter() - began:.1f} s"))


def row(upstream, name):
    """The request is new to the proxy, and small ones are sent for as long as it takes."""
    body, outcome, times = json.dumps({"model": "m", "messages": CASES[name]()}), multiprocessing.Queue(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        proxy(upstream, 128_000, f"sqlite:///{folder}/store.db", "--summarizer", "digest") as (port, _, _),
    ):
        large = multiprocessing.Process(target=send, args=(port, body, outcome))
        large.start()
        connection = http.client.HTTPConnection("127.0.0.1", port)
        while large.is_alive():
            times.append(timed(connection, opening()))
            time.sleep(0.005)
    return name, *outcome.get(), f"{max(times):.0f} ms"


if __name__ == "__main__":
    stub = start_stub()
    print_table(
        ["the large request", "status", "its own time", "the slowest other"],
        (row(stub, name) for name in CASES),
    )
