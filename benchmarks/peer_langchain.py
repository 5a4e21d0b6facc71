"""LangChain's SummarizationMiddleware, called before each model turn as `create_agent` calls it."""

import json
from collections.abc import Callable
from functools import cache, partial

from common import SETUP, assistant, standing, summarize, tool, tool_call, turns
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import SimpleChatModel
from langchain_core.messages import AIMessage, convert_to_messages

from backfold.providers import OPENAI
from backfold.replay.score import Scorer
from backfold.transcript.counting import estimate, message_tokens


def default(window, room):
    return {"trigger": ("fraction", 0.8)}


def tuned(window, room, *, trigger=0.95, keep=0.6):
    """Counts as the scorer does, allows for the system text, and lets the summarizer read everything.

    Keeping more than this gains few names, for many more summaries and oversized requests.
    """
    count, known = cache(estimate), {}

    def tokens(message):
        if message.id not in known:
            known[message.id] = message_tokens(OPENAI.read(_to_chat(message), ""), OPENAI, "", count)
        return known[message.id]

    return {
        "trigger": ("tokens", round(trigger * room)),
        "keep": ("tokens", round(keep * room)),
        "token_counter": lambda messages: sum(map(tokens, messages)),
        "trim_tokens_to_summarize": None,
    }


class Summarizer(SimpleChatModel):
    write: Callable[[str], str]

    @property
    def _llm_type(self):
        return "replay"

    def _call(self, messages, *args, **kwargs):
        return self.write("\n".join(message.text for message in messages))


def replay(configure, recording):
    scorer, window = Scorer(recording), recording.window
    fixed, fixed_tokens = standing(recording)
    write = partial(summarize, window=window, scorer=scorer)
    model = Summarizer(write=write, profile={"max_input_tokens": window})
    settings = configure(window, window - fixed_tokens)
    middleware = SummarizationMiddleware(model, **settings)
    # A real provider's usage corrects the default counter. An exact counter needs no correction.
    provider = (
        {} if "token_counter" in settings else {"model_provider": model._get_ls_params()["ls_provider"]}  # noqa: SLF001
    )
    state = []
    for number, (moment, incoming, reply) in enumerate(turns(recording)):
        state += convert_to_messages(incoming if number else incoming[len(fixed["messages"]) :])
        if update := middleware.before_model({"messages": state}, None):
            state = update["messages"][1:]  # the first one says "remove all"
        scorer.score.waiting_seconds = scorer.score.summary_calls * SETUP.summary_seconds
        now = number * SETUP.turn_seconds + scorer.score.waiting_seconds
        sent = scorer.view(moment, fixed | {"messages": [*fixed["messages"], *map(_to_chat, state)]}, now)
        state.append(_reply(reply, sent, moment.reply_tokens, provider))
    return scorer.finish()


def _reply(message, sent, written, metadata):
    blocks = [{"type": "reasoning", "reasoning": text} for text in [message["reasoning_content"]] if text]
    return AIMessage(
        [*blocks, {"type": "text", "text": message["content"]}] if blocks else message["content"],
        tool_calls=[
            {"id": c["id"], "name": c["function"]["name"], "args": json.loads(c["function"]["arguments"])}
            for c in message["tool_calls"]
        ],
        usage_metadata={"input_tokens": sent, "output_tokens": written, "total_tokens": sent + written},
        response_metadata=metadata,
    )


def _to_chat(message):
    text = str(message.text)
    if message.type == "ai":
        reasoning = message.content[0]["reasoning"] if isinstance(message.content, list) else ""
        return assistant(
            text, reasoning, [tool_call(c["id"], c["name"], c["args"]) for c in message.tool_calls]
        )
    if message.type == "tool":
        return tool(message.tool_call_id, text)
    return {"role": "user" if message.type == "human" else "system", "content": text}
