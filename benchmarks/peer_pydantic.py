"""pydantic-ai-harness: a real Agent whose model and tools play the recording back, on a simulated clock."""

import asyncio
import logging
import selectors
from functools import cache

import pydantic_ai_harness as harness
from common import SETUP, assistant, standing, summarize, tool, tool_call, turns
from pydantic_ai import Agent, ModelRequestNode, Tool, UsageLimits
from pydantic_ai import messages as m
from pydantic_ai.capabilities import CompactionThreshold
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage
from pydantic_ai_harness.tool_output_limits import Band, Truncate

from backfold.replay.score import Scorer
from backfold.transcript.counting import estimate

# It warns on every turn that a target is out of reach; the table says so once.
logging.getLogger("pydantic_ai_harness").setLevel(logging.ERROR)


class Kit:
    """The harness's strategies for one recording. Sizes are shares of what the system text leaves."""

    def __init__(self, window, room, summarizer):
        self.window, self.room, self.summarizer = window, room, summarizer
        self.count = cache(estimate)  # the scorer's own counter

    def total(self, share):
        return self.window - round((1 - share) * self.room)

    def at(self, share):
        return CompactionThreshold(tokens=self.total(share))

    def truncate(self, share):
        """Cuts a large tool output as it arrives. Without this, a single one can overflow the window."""
        most = round(share * self.room)
        band = Band(over=most, action=Truncate(max_chars=2 * most))
        return harness.ToolOutputLimits(bands=[band], over_tokens=True, tokenizer=self.count)

    def clear(self, pairs):
        return harness.ClearToolResults(keep_pairs=pairs, tokenizer=self.count)

    def slide(self, keep):
        return harness.SlidingWindowCompaction(keep_tokens=round(keep * self.room), tokenizer=self.count)

    def summary(self, keep):
        return harness.SummarizingCompaction(
            self.summarizer,
            keep_tokens=round(keep * self.room),
            keep_user_messages=True,
            keep_messages=1000,  # beside `keep_tokens`, this only caps the user messages
            keep_user_messages_max_chars=1000,
            tokenizer=self.count,
        )

    def tiers(self, target, *tiers):
        return harness.TieredCompaction(tiers, target_tokens=self.total(target), tokenizer=self.count)

    def background(self, due, start, *chain):
        return harness.FallbackCompaction(
            chain, max_tokens=self.total(due), background_start=start, tokenizer=self.count
        )


def background(kit):
    """Of the settings tried, these kept the most older names with no oversized request."""
    return [kit.truncate(0.1), kit.at(0.95), kit.background(0.95, 0.8, kit.summary(0.6), kit.slide(0.3))]


def tiered(kit):
    """The order that its README advises, in small steps so that no more is cleared than must be."""
    steps = [*map(kit.clear, (40, 20, 10, 3, 1)), kit.summary(0.6), kit.summary(0.2), kit.clear(0)]
    return [kit.truncate(0.1), kit.at(0.95), kit.tiers(0.9, *steps)]


class Clock(selectors.DefaultSelector):
    """Jumps to the next timer instead of sleeping, so background work overlaps as it would in real time."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(None if timeout is None else 0)


def replay(configure, recording):
    clock = Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(_replay(configure, recording, clock))


async def _replay(configure, recording, clock):
    scorer, window, script = Scorer(recording), recording.window, list(turns(recording))
    fixed, fixed_tokens = standing(recording)
    outputs = {x["tool_call_id"]: x["content"] for _, new, _ in script for x in new if x["role"] == "tool"}
    names = {call["function"]["name"] for _, _, reply in script for call in reply["tool_calls"]}

    async def write(messages, info):
        prompt = "\n".join([info.instructions or "", *(x["content"] for x in _to_chat(messages))])
        summary = summarize(prompt, window, scorer)
        await asyncio.sleep(SETUP.summary_seconds)
        return m.ModelResponse([m.TextPart(summary)])

    async def answer(messages, info):
        number = scorer.score.requests
        moment, _, reply = script[number]
        scorer.score.waiting_seconds = clock.now - number * SETUP.turn_seconds
        sent = scorer.view(moment, fixed | {"messages": list(_to_chat(messages))}, clock.now)
        await asyncio.sleep(SETUP.turn_seconds)
        usage = RequestUsage(input_tokens=sent, output_tokens=moment.reply_tokens)
        return m.ModelResponse(list(_reply(reply)), usage=usage)

    async def run_tool(context, /, **arguments):
        return outputs[context.tool_call_id]

    profile = {"context_window": window, "supports_inline_system_prompts": True}
    agent = Agent(
        FunctionModel(answer, profile=profile),
        tools=[Tool.from_schema(run_tool, name, "", {"type": "object"}, takes_ctx=True) for name in names],
        capabilities=configure(Kit(window, window - fixed_tokens, FunctionModel(write, profile=profile))),
    )
    # Stepping by hand keeps it one run, in which the user can speak at any point.
    async with agent.iter("", usage_limits=UsageLimits(request_limit=None)) as run:
        node = await run.next(run.next_node)
        for _, incoming, _ in script:
            if any(message["role"] == "tool" for message in incoming):
                node = await run.next(node)
            else:
                node = ModelRequestNode(m.ModelRequest([]))
            node.request.parts = [*node.request.parts, *_prompts(incoming)]
            node = await run.next(node)
    return scorer.finish()


def _prompts(messages):
    kinds = {"system": m.SystemPromptPart, "user": m.UserPromptPart}
    return [kinds[message["role"]](message["content"]) for message in messages if message["role"] in kinds]


def _reply(message):
    if message["reasoning_content"]:
        yield m.ThinkingPart(message["reasoning_content"])
    if message["content"]:
        yield m.TextPart(message["content"])
    for call in message["tool_calls"]:
        yield m.ToolCallPart(call["function"]["name"], call["function"]["arguments"], call["id"])


def _to_chat(messages):
    for message in messages:
        if isinstance(message, m.ModelResponse):
            calls = [tool_call(c.tool_call_id, c.tool_name, c.args_as_dict()) for c in message.tool_calls]
            yield assistant(message.text or "", message.thinking, calls)
            continue
        for part in message.parts:
            if isinstance(part, m.ToolReturnPart):
                yield tool(part.tool_call_id, part.model_response_str())
                continue
            role = "system" if isinstance(part, m.SystemPromptPart) else "user"
            for item in [part.content] if isinstance(part.content, str) else part.content:
                yield {"role": role, "content": item if isinstance(item, str) else item.content}
