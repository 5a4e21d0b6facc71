"""A response's events are the same however its bytes are cut."""

import json

import pytest

from backfold.providers.framing import LINES, Framer

A, B = {"a": 1}, {"b": {"c": 2}}
SSE = "text/event-stream"
STREAMS = {
    "usual": (SSE, b'event: x\ndata: {"a": 1}\n\n: alive\n\ndata:{"b": {"c": 2}}\n\n'),
    "crlf and a byte order mark": (SSE, b'\xef\xbb\xbfdata: {"a": 1}\r\n\r\ndata: {"b": {"c": 2}}\r\n\r\n'),
    "an event on several lines": (SSE, b'data: {"a": 1}\n\ndata: {"b": {"c": 2}\ndata: }\n\n'),
    "no blank lines": (SSE, b'data: {"a": 1}\ndata: {"b": {"c": 2}}'),
    "mislabelled": ("application/json", b'data: {"a": 1}\n\ndata: {"b": {"c": 2}}\n\n'),
    "lines": (LINES, b'{"a": 1}\n\n{"b": {"c": 2}}'),
}


def read(kind, data, size):
    framer, events = Framer(kind), []
    for start in range(0, len(data), size):
        events += framer.feed(data[start : start + size])
    events += framer.feed(b"", last=True)
    return list(map(json.loads, events)), framer.rest


@pytest.mark.parametrize("name", STREAMS)
def test_events(name):
    for size in (1, 7, 1_000):
        assert read(*STREAMS[name], size) == ([A, B], b"")


@pytest.mark.parametrize(("before", "events"), [(b"", []), (b'event: x\ndata: {"a": 1}\n\n', [A])])
def test_plain_json_is_left_over_even_under_a_streams_label(before, events):
    found, rest = read(SSE, before + json.dumps(B, indent=2).encode(), 5)
    assert (found, json.loads(rest)) == (events, B)
