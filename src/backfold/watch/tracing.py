"""OpenTelemetry spans and events, by its GenAI conventions. They hold no text of a conversation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from backfold import providers
from backfold.core.events import Event
from backfold.core.folding import Failure, Written
from backfold.core.state import Job

_PRIVATE = ("kind", "detail", "conversation")  # a summarizer's error may quote what it was sent


class Tracing(Struct, frozen=True):
    api: Any  # the module `opentelemetry.trace`
    id: str
    given: bool  # by the application. The conventions rule out any other id

    def turn(self, events: Sequence[Event], *, folded: bool) -> None:
        span = self.api.get_current_span()
        if not span.is_recording():
            return
        for event in events:
            facts = {name: value for name, value in vars(event).items() if name not in _PRIVATE}
            known = {f"backfold.{name}": value for name, value in facts.items() if value is not None}
            span.add_event(f"backfold.{event.kind}", known | self._conversation())
        if folded:
            span.set_attribute("gen_ai.conversation.compacted", True)

    def summary(self, job: Job, summarizer: str, write: Callable[[], Written | Failure]) -> Written | Failure:
        """A summary outlives its request, so it has a trace of its own, with a link to that request."""
        api = self.api
        form, _, model = summarizer.partition(":")
        facts = {"backfold.reason": job.ticket.reason, "backfold.summarizer": summarizer}
        name = "backfold summary"
        if provider := model and providers.PROVIDERS.get(form):
            name = f"{provider.trace_operation} {model}"
            facts["gen_ai.operation.name"] = provider.trace_operation
            facts["gen_ai.provider.name"] = provider.trace_name or provider.name
            facts["gen_ai.request.model"] = model
        request = api.get_current_span().get_span_context()
        with api.get_tracer("backfold").start_as_current_span(
            name,
            api.set_span_in_context(api.INVALID_SPAN),
            api.SpanKind.CLIENT if provider else api.SpanKind.INTERNAL,
            facts | self._conversation(),
            [api.Link(request)] if request.is_valid else [],
            record_exception=False,
        ) as span:
            outcome = write()
            # A function's own SDK may report its calls, and they must not be counted twice.
            if provider and (spent := outcome.spent) and spent.input_tokens and not spent.estimated:
                span.set_attribute("gen_ai.usage.input_tokens", spent.input_tokens)
                span.set_attribute("gen_ai.usage.output_tokens", spent.output_tokens)
                span.set_attribute("gen_ai.usage.cache_read.input_tokens", spent.cached_tokens)
            if isinstance(outcome, Failure):
                span.set_attribute("error.type", outcome.reason)
                span.set_status(api.StatusCode.ERROR)
            return outcome

    def _conversation(self) -> dict[str, str]:
        return {"gen_ai.conversation.id" if self.given else "backfold.conversation.id": self.id}
