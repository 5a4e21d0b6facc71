"""CPU time through each interface, on a small and a large input, beside that of another commit.

    python benchmarks/speed.py TRANSCRIPT... [--beside COMMIT] [--only CASE...] [--runs 3]

The transcripts are requests in Anthropic's format, which are joined into one conversation. Each case is a
process of its own, and the two commits take turns, so a busy machine slows both alike. It needs Linux, and
the extra of each adapter that is timed.
"""

import argparse
import asyncio
import http.client
import json
import logging
import operator
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from urllib.parse import quote

WINDOW = 200_000
TURNS = 40
QUERIES = ("ConfigLoader", "why did the test fail", "src/index.ts", "permission denied", "commit hook retry")
ROUNDS = (300, 3_000)
ADAPTER = {"window": 64_000, "summarizer": "digest"}
TASK = "Fix the failing tests."
OUTPUT = "\n".join(f'    total = check("item", {line}) or load(order)' for line in range(20))


class Conversation:
    """The transcripts one after another, and from the start again if more is asked for."""

    def __init__(self, files):
        self.messages, between = [], {"role": "assistant", "content": "Done."}
        for file in files:
            self.messages += [*json.loads(Path(file).read_text("utf-8"))["messages"], between]

    def of(self, length):
        """A request of about so many messages. Its calls get new ids each time that they come again."""
        text, messages = json.dumps(self.messages), []
        while len(messages) <= length:
            messages += json.loads(re.sub('("(?:tool_use_)?id": ")', rf"\g<1>{len(messages)}", text))
        return {"model": "m", "messages": messages[: length // 2 * 2 + 1]}

    def sized(self, tokens):
        from backfold import Session

        def size(request):
            return Session(window=10**9).prepare(request).tokens

        length = len(self.messages)
        for _ in range(4):
            length = length * tokens // size(self.of(length))
        return self.of(length)

    def whole(self):
        return self.of(len(self.messages) - 2)


def prefixes(request, last=None):
    """The request as it stood before each of the model's turns."""
    messages = request["messages"]
    return [request | {"messages": messages[:end]} for end in range(1, len(messages) + 1, 2)[-(last or 0) :]]


def timed(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def command(*arguments, given=b""):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, "-m", "backfold", *arguments], input=given, capture_output=True, check=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def saved(request, folder):
    path = Path(folder, "request.json")
    path.write_text(json.dumps(request), "utf-8")
    return str(path)


# The cases. Each yields a label and its seconds.


def importing(talk, folder):
    script = (
        "import time; at = time.process_time(); from backfold import Session; print(time.process_time() - at)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(9)]
    yield "`from backfold import Session`", median(times)


def first_fold(talk, folder):
    from backfold import Session

    request = talk.whole()
    yield "the first fold of the whole conversation", timed(Session(window=WINDOW).prepare, request)


def landing(talk, folder):
    """Four rounds come in while each summary is written. A turn's time leaves out the summary's thread."""
    from backfold import Session

    for how, store in (("", None), (", with SQLite", f"sqlite:///{folder}/store.db")):
        session, times = Session(window=WINDOW, store=store), defaultdict(list)
        for request in (turns := iter(prefixes(talk.of(3 * len(talk.messages))))):
            began = time.thread_time()
            for event in session.prepare(request).events:
                times[event.kind].append(time.thread_time() - began)
                if event.kind == "started":
                    session.wait()
                    list(islice(turns, 3))
        yield f"a turn on which a fold starts{how}", median(times["started"])
        yield f"a turn on which a fold lands{how}", median(times["compressed"])


def library(talk, folder):
    from backfold import Session

    for tokens in (148_000, 1_500_000):
        session = Session(window=WINDOW // 2)
        times = [timed(session.prepare, request) for request in prefixes(talk.sized(tokens), TURNS)]
        yield f"a warm turn at {tokens:,} tokens", median(times)
        session.wait()
        first, *later = (timed(session.recall, query) for query in QUERIES * 2)
        yield f"the first recall in {tokens:,} tokens", first
        yield f"a later recall in {tokens:,} tokens", median(later)


def client(store=None, on_request=id):
    import httpx2

    from backfold import http_client

    def answer(request):
        on_request(request)
        return httpx2.Response(200, json={"content": []})

    return http_client(
        window=WINDOW // 2, summarizer="digest", store=store, transport=httpx2.MockTransport(answer)
    )


def post(client, body):
    client.post("http://127.0.0.1/v1/messages", content=body).raise_for_status()


def sessions(talk, folder):
    from backfold import Sessions

    def turn(request):
        with many.get("one", owner="somebody") as session:
            session.prepare(request)

    for tokens in (148_000, 1_500_000):
        with Sessions(window=WINDOW // 2, store=f"sqlite:///{folder}/{tokens}.db") as many:
            times = [timed(turn, request) for request in prefixes(talk.sized(tokens), TURNS)]
        yield f"`Sessions` on SQLite, a warm turn at {tokens:,} tokens", median(times)


def transport(talk, folder):
    for tokens in (148_000, 1_500_000):
        bodies = (json.dumps(request).encode() for request in prefixes(talk.sized(tokens), TURNS))
        with client() as relay:
            times = [timed(post, relay, body) for body in bodies]
        yield f"`http_client`, a warm turn at {tokens:,} tokens", median(times)


def proxy(talk, folder):
    """With its default SQLite store. The page, MCP and the commands then read what it has stored."""
    import proxy

    def ask(method, path, body=None):
        clock = ~process.pid << 3 | 2  # This is how Linux numbers the CPU clock of another process.
        before = time.clock_gettime(clock)
        connection.request(method, path, body, {"content-type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200 and response.read()
        return time.clock_gettime(clock) - before, response.headers

    upstream = proxy.start_stub()
    for tokens in (148_000, 1_500_000):
        at, store, turns = f"at {tokens:,} tokens", f"sqlite:///{folder}/{tokens}.db", talk.sized(tokens)
        os.environ["BACKFOLD_OPERATOR_TOKEN"] = token = os.urandom(16).hex()
        with proxy.proxy(upstream, WINDOW // 2, store, "--summarizer", "digest") as (port, process, _):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            asked = [ask("POST", "/v1/messages", json.dumps(one)) for one in prefixes(turns, TURNS)]
            yield f"the proxy, a warm turn {at}", median(took for took, _ in asked)
            id = re.search(r"conversation=(\w+)", asked[-1][1]["x-backfold"])[1]
            page = f"/{token}/_backfold/?id={id}"
            yield f"the page {at}", median(ask("GET", page)[0] for _ in range(3))
            first, *later = (ask("GET", f"{page}&q={quote(query)}")[0] for query in QUERIES)
            yield f"the page's first search {at}", first
            yield f"a later search {at}", median(later)
        yield f"`sessions export` {at}", command("sessions", "export", id, "--store", store)


def mcp(talk, folder):
    for tokens in (148_000, 1_500_000):
        store, sent = f"sqlite:///{folder}/{tokens}.db", []
        request = talk.sized(tokens) | {"tools": [{"name": "mcp__backfold__recall", "input_schema": {}}]}
        with client(store, sent.append) as relay:
            post(relay, json.dumps(request).encode())
        reference = re.search(rb"tool that asks for it: (.+?)\\n", sent[0].read())[1].decode()
        calls = (
            {"name": "recall", "arguments": {"conversation": reference, "query": one}} for one in QUERIES
        )
        lines = [
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": one}) for one in calls
        ]
        took = command("mcp", "--store", store, given="\n".join(lines).encode())
        yield f"`mcp`, its start and five recalls in {tokens:,} tokens", took


def commands(talk, folder):
    for label, request in (("20 rounds", talk.of(40)), ("the whole conversation", talk.whole())):
        for name in ("inspect", "compress"):
            yield f"`{name}` of {label}", command(name, saved(request, folder), f"--window={WINDOW}")


def replay(talk, folder):
    for label, request in (("a quarter", talk.of(len(talk.messages) // 4)), ("all", talk.whole())):
        file = saved(request | {"model": "claude-opus-4-5"}, folder)
        for window in (WINDOW, 64_000):
            took = command("replay", file, f"--window={window}")
            yield f"`replay` of {label} of it, in a window of {window:,}", took
    yield "the last with `--json`", command("replay", file, "--json", f"--window={window}")


def spent_in(function, times):
    """An async function that notes how long each call takes."""

    async def timing(*arguments, **options):
        began = time.process_time()
        result = await function(*arguments, **options)
        times.append(time.process_time() - began)
        return result

    return timing


def pydantic_ai(talk, folder):
    from pydantic_ai import Agent
    from pydantic_ai import messages as m
    from pydantic_ai.models.function import FunctionModel

    from backfold.integrations.pydantic_ai import BackfoldCapability

    def read(number: int) -> str:
        return OUTPUT

    def call(number):
        return m.ModelResponse([m.ToolCallPart("read", {"number": number}, f"c{number}")])

    async def model(messages, info):
        asked_at.append(time.process_time())
        return call(-len(times)) if len(times) < TURNS else m.ModelResponse([m.TextPart("Done.")])

    for rounds in ROUNDS:
        history, times, asked_at = [m.ModelRequest([m.UserPromptPart(TASK)])], [], []
        for number in range(rounds):
            history += [call(number), m.ModelRequest([m.ToolReturnPart("read", OUTPUT, f"c{number}")])]

        class Timed(BackfoldCapability):
            prepare_model_request = spent_in(BackfoldCapability.prepare_model_request, times)

        agent = Agent(FunctionModel(model), tools=[read], capabilities=[Timed(window=64_000)])
        agent.run_sync("Go on.", message_history=history)
        yield f"a step in Pydantic AI at {rounds:,} rounds", median(times)
        yield (
            f"the same at {rounds:,}, with Pydantic AI's own work",
            median(b - a for a, b in pairwise(asked_at)),
        )


def langchain(talk, folder):
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

    from backfold.integrations.langchain import BackfoldMiddleware

    def read(number: int) -> str:
        """Reads a file."""
        return OUTPUT

    def call(number):
        return AIMessage("", tool_calls=[{"name": "read", "args": {"number": number}, "id": f"c{number}"}])

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    class Timed(BackfoldMiddleware):
        def wrap_model_call(self, request, handler):
            reply = handler(request.override(messages=request.messages[:1]))
            times.append(timed(super().wrap_model_call, request, lambda request: reply))
            return reply

    for rounds in ROUNDS:
        history, times = [HumanMessage(TASK)], []
        for number in range(rounds):
            history += [call(number), ToolMessage(OUTPUT, tool_call_id=f"c{number}")]
        model = Model(messages=iter([*map(call, range(-TURNS, 0)), "Done."]))
        create_agent(model, [read], middleware=[Timed(window=64_000)]).invoke({"messages": history})
        yield f"a step in LangChain at {rounds:,} rounds", median(times)


def openai_agents(talk, folder):
    """The filter alone. It gets new copies of the items each time, as after loading a session."""
    from agents import Agent
    from agents.run import CallModelData, ModelInputData

    from backfold.integrations.openai_agents import BackfoldFilter

    async def steps(rounds):
        items, agent, times = (
            [{"role": "user", "content": TASK}],
            Agent("a", model="m"),
            [],
        )
        step = spent_in(BackfoldFilter(window=64_000), times)
        for number in range(rounds + TURNS):
            items += [
                {"type": "function_call", "call_id": f"c{number}", "name": "read", "arguments": "{}"},
                {"type": "function_call_output", "call_id": f"c{number}", "output": OUTPUT},
            ]
            if number >= rounds:
                await step(CallModelData(ModelInputData(list(map(dict, items)), None), agent, None))
        return median(times)

    for rounds in ROUNDS:
        yield f"a step in the OpenAI Agents SDK at {rounds:,} rounds", asyncio.run(steps(rounds))


# For each format: the opening, and then a call with this id and these arguments, and its result.
SPELLINGS = {
    "anthropic": lambda id, given: [
        {"role": "user", "content": TASK},
        {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "read", "input": given}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": OUTPUT}]},
    ],
    "converse": lambda id, given: [
        {"role": "user", "content": [{"text": TASK}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": id, "name": "read", "input": given}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": id, "content": [{"text": OUTPUT}]}}]},
    ],
    "chat": lambda id, given: [
        {"role": "user", "content": TASK},
        {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "read", "arguments": given}}]},
        {"role": "tool", "tool_call_id": id, "content": OUTPUT},
    ],
    "gemini": lambda id, given: [
        {"role": "user", "parts": [{"text": TASK}]},
        {"role": "model", "parts": [{"function_call": {"id": id, "name": "read", "args": given}}]},
        {"role": "user", "parts": [{"function_response": {"id": id, "response": {"result": OUTPUT}}}]},
    ],
}


def steps_in(name, format, times_of):
    """`times_of` takes a history as it stood at each turn, and gives the seconds of each."""
    for rounds in ROUNDS:
        history = SPELLINGS[format]("", {})[:1]
        for number in range(rounds + TURNS):
            history += SPELLINGS[format](f"c{number}", {"number": number})[1:]
        turns = [one["messages"] for one in prefixes({"messages": history}, TURNS)]
        yield f"a step in {name} at {rounds:,} rounds", median(times_of(turns))


def stub():
    import proxy

    return f"http://127.0.0.1:{proxy.start_stub()}"


def anthropic(talk, folder):
    """With the SDK's sending of the view, and without its own check of the whole history."""
    from anthropic import Anthropic

    from backfold.integrations.anthropic import BackfoldMiddleware

    def times_of(turns):
        client = Anthropic(base_url=stub(), api_key="none", middleware=[BackfoldMiddleware(**ADAPTER)])
        bodies = ({"model": "m", "max_tokens": 1000, "messages": one} for one in turns)
        return [timed(partial(client.post, "/v1/messages", body=body, cast_to=object)) for body in bodies]

    return steps_in("the Anthropic SDK", "anthropic", times_of)


def boto3(talk, folder):
    """With botocore's sending of the view."""
    from boto3 import client

    from backfold.integrations.boto3 import attach

    def times_of(turns):
        keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
        bedrock = attach(client("bedrock-runtime", "us-east-1", endpoint_url=stub(), **keys), **ADAPTER)
        return [timed(partial(bedrock.converse, modelId="m", messages=one)) for one in turns]

    return steps_in("boto3", "converse", times_of)


def ollama(talk, folder):
    """With the sending of the view."""
    import httpx

    from backfold.integrations.ollama import BackfoldTransport

    def times_of(turns):
        client = httpx.Client(base_url=stub(), transport=BackfoldTransport(**ADAPTER))
        bodies = (json.dumps({"model": "m", "stream": False, "messages": one}).encode() for one in turns)
        return [timed(partial(client.post, "/api/chat", content=body)) for body in bodies]

    return steps_in("Ollama's client", "chat", times_of)


def litellm(talk, folder):
    """The hook alone. Claude's messages are translated, and the others' are not."""
    # With these, LiteLLM asks no server for its tables.
    for table in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"):
        os.environ[f"LITELLM_LOCAL_{table}"] = "True"
    from backfold.integrations.litellm import BackfoldCallback

    class Record:
        def __init__(self):
            self.model_call_details = {}

    async def steps(model, turns):
        times, kind = [], SimpleNamespace(value="acompletion")
        hook = spent_in(BackfoldCallback(**ADAPTER).async_pre_call_deployment_hook, times)
        for one in turns:
            assert await hook({"model": model, "messages": one, "litellm_logging_obj": Record()}, kind)
        return times

    yield from steps_in("LiteLLM", "chat", lambda turns: asyncio.run(steps("m", turns)))
    yield from steps_in("LiteLLM for Claude", "chat", lambda turns: asyncio.run(steps("claude", turns)))


def google_adk(talk, folder):
    """The callback alone, in a real runner whose own history is replaced."""
    from google.adk.agents import LlmAgent
    from google.adk.models import BaseLlm, LlmResponse
    from google.adk.runners import InMemoryRunner
    from google.genai.types import Content, ModelContent

    from backfold.integrations.google_adk import BackfoldCallbacks

    class Model(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            yield LlmResponse(content=ModelContent("Done."))

    def times_of(turns):
        def fill(callback_context, llm_request):
            llm_request.contents = [Content(**one) for one in turns[len(times)]]

        times, agent = [], BackfoldCallbacks(**ADAPTER).attach(LlmAgent(name="a", model=Model(model="m")))
        agent.before_model_callback = [fill, spent_in(*agent.before_model_callback, times)]
        asyncio.run(InMemoryRunner(agent).run_debug([TASK] * TURNS, quiet=True))
        return times

    logging.getLogger("google_adk").setLevel(logging.ERROR)  # It warns of each answer that has no usage.
    return steps_in("Google's ADK", "gemini", times_of)


def strands(talk, folder):
    """From the start of the plugin's middleware until it calls the next one."""
    from strands import Agent
    from strands.middleware import InvokeModelStage
    from strands.models import Model

    from backfold.integrations.strands import BackfoldPlugin

    class Silent(Model):
        update_config = structured_output = None

        def get_config(self):
            return {}

        async def stream(self, *arguments, **options):
            yield {"messageStop": {"stopReason": "end_turn"}}

    def times_of(turns):
        async def note(context, send):
            moments.append(time.process_time())
            async for event in send(context):
                yield event

        moments, agent = [], Agent(Silent(), context_manager=False, callback_handler=None)
        agent.add_middleware(InvokeModelStage, note)
        BackfoldPlugin(**ADAPTER).init_agent(agent)
        agent.add_middleware(InvokeModelStage, note)
        for one in turns:
            agent.messages[:] = one
            agent()
        return map(operator.sub, moments[1::2], moments[::2])

    return steps_in("Strands", "converse", times_of)


CASES = {
    case.__name__: case
    for case in (
        *(importing, library, sessions, first_fold, landing, transport, proxy, mcp),
        *(langchain, pydantic_ai, openai_agents, anthropic, boto3, ollama, litellm, google_adk, strands),
        *(commands, replay),
    )
}


def measured(case, files, source, bytecode):
    """Code runs from bytecode, as it does once installed."""
    settings = {"PYTHONPATH": str(source), "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    child = [sys.executable, __file__, "--measure", case, *files]
    return json.loads(subprocess.check_output(child, env=os.environ | settings).splitlines()[-1])


def rows(case, given, sources, bytecode):
    """The least of the runs counts, since a busy machine only ever adds time."""
    runs = [[measured(case, given.files, one, bytecode) for one in sources] for _ in range(given.runs)]
    for label in runs[0][0]:
        times = [min(one[label] for one in side) for side in zip(*runs, strict=True)]
        cells = (f"{took:.1f} s" if took >= 1 else f"{took * 1000:.3g} ms" for took in times)
        yield label, *cells, *(f"{ours / theirs:.2f}" for theirs, ours in pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="TRANSCRIPT")
    parser.add_argument("--beside", metavar="COMMIT")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="CASE")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.measure:
            print(json.dumps(dict(CASES[given.measure](Conversation(given.files), folder))))
            return
        from common import print_table, source_of

        sources = [
            *([source_of(given.beside, folder)] if given.beside else []),
            Path(__file__).parents[1] / "src",
        ]
        bytecode = os.environ.get("PYTHONPYCACHEPREFIX", f"{folder}/bytecode")
        header = ["", given.beside, "now", "ratio"] if given.beside else ["", "now"]
        print_table(header, (row for case in given.only for row in rows(case, given, sources, bytecode)))


if __name__ == "__main__":
    main()
