"""`backfold exam`, with LangChain's SummarizationMiddleware in the place of the plain summary.

    python benchmarks/exam_peer.py TRANSCRIPT... --model FORMAT:MODEL --questions FILE

The middleware has its own prompt. It is set to read all that it summarizes, which by default it does not, and
to keep so much that its view is about as large as backfold's.
"""

import sys

from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from peer_langchain import Summarizer

from backfold.cli import main
from backfold.exam import views
from backfold.exam.calls import Prompt
from backfold.exam.history import text_of
from backfold.providers.message import Message, Part
from backfold.providers.plain import as_object
from backfold.replay.simulation import blank
from backfold.summarizers.request import SummaryRequest
from backfold.transcript.counting import estimate

KEPT = 0.28  # of the room
SUMMARY_TOKENS = 4_000


def by_langchain(history, window, policy, asker):
    """Like the exam's other systems, it folds whenever the window fills, and once more at the end."""
    messages = history.messages(0, history.length)
    first = next(at for at, one in enumerate(messages) if one.role != "system")
    room, state, start = window - history.view_tokens(messages[:first]), [], first

    def write(prompt):
        stand_in = blank(SummaryRequest("", prompt, SUMMARY_TOKENS // 4))
        return asker.ask(Prompt("summary", "", prompt, str, SUMMARY_TOKENS, stand_in))

    def tokens(some):
        return sum(estimate(one.text + str(getattr(one, "tool_calls", ""))) for one in some)

    for end in history.ends:
        state += [one for at in range(start, end) for one in converted(messages[at], at)]
        middleware = SummarizationMiddleware(
            Summarizer(write=write),
            trigger=("tokens", round(policy.hard * room) if end < history.length else 1),
            keep=("tokens", round(KEPT * room)),
            token_counter=tokens,
            trim_tokens_to_summarize=None,
        )
        if update := middleware.before_model({"messages": state}, None):
            state = update["messages"][1:]  # the first one says "remove all"
        start = end
    summary, kept_from = Message("user", [Part("text", state[0].text)]), int(state[1].id.partition(":")[0])
    return views.Shown([*messages[:first], summary, *messages[kept_from:]], range(first, kept_from))


def converted(message, at):
    """The message as LangChain's messages, whose ids start with its index."""
    said = text_of(
        Message(message.role, [one for one in message.parts if one.kind not in ("call", "result")])
    )
    if message.role == "model":
        calls = [
            {"id": one.id, "name": one.name, "args": as_object(one.text) or {"input": one.text}}
            for one in message.parts
            if one.kind == "call"
        ]
        return [AIMessage(said, tool_calls=calls, id=f"{at}:")] if said or calls else []
    results = [
        ToolMessage(one.text, tool_call_id=one.id, id=f"{at}:{position}")
        for position, one in enumerate(message.parts)
        if one.kind == "result"
    ]
    return [*results, HumanMessage(said, id=f"{at}:")] if said else results


if __name__ == "__main__":
    views.by_plain_summary = by_langchain
    main(["exam", *sys.argv[1:]])
