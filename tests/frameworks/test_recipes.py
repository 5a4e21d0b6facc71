"""The manual's recipes for LlamaIndex and smolagents, run as they are written."""

import asyncio
import json

import pytest
from support.errands import RULE, SUMMARY, Errand, read
from support.fronts import is_summary, summaries, turns
from support.offline import CLEARED, manual, need
from support.provider import Provider, Reply

smolagents = need("smolagents")
need("llama_index.llms.openai")

WINDOW = 16_000
ROUNDS = 24


def llamaindex(stream):
    code = manual("LlamaIndex")[0].replace("tools=tools", f"tools=tools, streaming={stream}")
    body = "".join(f"    {line}\n" for line in code.split("\n"))
    exec(f"async def main():\n{body}    return answer", names := {"tools": [read], "task": RULE})
    return str(asyncio.run(names["main"]()))


def smol(block, stream):
    class Read(smolagents.Tool):
        name, description, output_type = "read", "Read one shelf.", "string"
        inputs = {"shelf": {"type": "string", "description": "Its name."}}  # noqa: RUF012

        def forward(self, shelf):
            return read(shelf)

    code = manual("smolagents")[block].replace("=100", f"=100, verbosity_level=-1, stream_outputs={stream}")
    exec(code, names := {"tools": [Read()], "task": RULE})
    return names["answer"]


def as_calls(reply):
    """LlamaIndex's agent has no `recall`."""
    return reply if reply.calls and reply.calls[0][0] == "read" else Reply("Done")


def as_final_answer(reply):
    return reply if as_calls(reply).calls else Reply(calls=[("final_answer", {"answer": "Done"})])


def as_code(reply):
    lines = [f"print({name}(**{json.dumps(arguments)}))" for name, arguments in as_calls(reply).calls]
    return "Thought: Next.\n<code>\n" + "\n".join(lines or ['final_answer("Done")']) + "\n</code>"


RECIPES = {
    "llamaindex": (llamaindex, as_calls),
    "smolagents": (lambda stream: smol(0, stream), as_code),
    "smolagents on litellm": (lambda stream: smol(1, stream), as_final_answer),
}


@pytest.fixture(params=RECIPES)
def run(request, monkeypatch):
    def run(stream=False, window=WINDOW, count=lambda text: len(text) // 4, **options):
        errand = Errand(ROUNDS, **options)
        reply = lambda call: errand(call) if is_summary(call) else spoken(errand(call))  # noqa: E731
        with Provider(window, count, reply) as provider:
            for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
                monkeypatch.setenv(name, f"{provider.url}/v1")
            monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
            for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
                monkeypatch.setenv(name, "the-callers-key")
            assert recipe(stream) == "Done"
        return provider

    recipe, spoken = RECIPES[request.param]
    return run


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_it_folds_with_the_callers_key_and_counts_by_the_usage(run, stream):
    provider = run(stream, count=lambda text: len(text) * 9 // 20)
    last = turns(provider)[-1]
    assert provider.rejected == [] and last.stream == stream
    assert SUMMARY.encode() in last.raw and RULE.encode() in last.raw
    folded = read("run0shelf2").splitlines()  # the record may quote a few of these lines
    assert sum(json.dumps(line)[1:-1].encode() in last.raw for line in folded) < len(folded) / 2
    assert all("the-callers-key" in str(call.headers) for call in summaries(provider))


def test_outputs_are_cleared_while_summaries_fail(run):
    provider = run(outage=range(99))
    assert provider.rejected == [] and CLEARED in turns(provider)[-1].raw


def test_an_overflow_is_sent_again(run):
    provider = run(window=8000)
    assert provider.rejected and SUMMARY.encode() in turns(provider)[-1].raw
