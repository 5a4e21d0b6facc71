"""Spans and events, with OpenTelemetry's own SDK."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.views import grown
from support.web import WINDOW, serve

from backfold import ModelSummarizer, Session, Sessions


@pytest.fixture
def spans(monkeypatch):
    """Gives the finished spans, by name."""
    exporter, tracers = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracers)  # it can be set only once
    return lambda: {span.name: span for span in exporter.get_finished_spans()}


def request(name):
    return trace.get_tracer("app").start_as_current_span(name)


def test_a_summary_has_a_span_that_links_to_the_request_that_started_it(spans, provider):
    provider.reply, agent = "<summary>It read MKR0001Z.</summary>", grown("openai", 5_000)
    summarizer = ModelSummarizer("anthropic:claude-haiku-4-5", base_url=provider.url)
    sessions = Sessions(window=WINDOW, summarizer=summarizer)
    for name in ("first", "second"):
        with request(name):
            serve(sessions, agent.step(output_chars=100))
        assert sessions.drain()
    first, second, summary = map(spans().get, ("first", "second", "chat claude-haiku-4-5"))
    assert (summary.parent, [link.context for link in summary.links]) == (None, [first.context])
    assert summary.attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "anthropic"),
        ("gen_ai.request.model", "claude-haiku-4-5"),
        ("gen_ai.conversation.id", "ticket"),
        ("gen_ai.usage.input_tokens", provider.calls[0].tokens),
    }
    assert [event.name for event in (*first.events, *second.events)] == [
        "backfold.started",
        "backfold.compressed",
    ]
    assert (dict(first.attributes), dict(second.attributes)) == ({}, {"gen_ai.conversation.compacted": True})
    assert "MKR" not in "".join(span.to_json() for span in spans().values())


def test_a_functions_own_spans_are_children_and_its_error_is_not_quoted(spans):
    def summarize(given):
        with request("own call"):
            pass
        raise RuntimeError(given.transcript)

    with request("first"):
        Session(window=WINDOW, summarizer=summarize).compress(grown("openai", 5_000).request())
    summary = spans()["backfold summary"]
    assert spans()["own call"].parent == summary.context
    assert (summary.attributes["error.type"], summary.status.is_ok) == ("error", False)
    assert not [name for name in summary.attributes if name.startswith("gen_ai.")]  # nobody gave it an id
    assert "turn_" not in "".join(span.to_json() for span in spans().values())
