"""A made-up tool conversation through backfold, against a real llama.cpp server."""

import json
import random

import httpx2
import isolation
from support.prose import Prose

CONTEXT = 2_048


def check(binary, model, folder):
    """The problems found."""
    port = isolation.free_port()
    server = f"http://127.0.0.1:{port}"
    command = [binary, "-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", str(CONTEXT)]
    command += ["-np", "1", "-t", "2", "--jinja"]
    with (
        httpx2.Client(timeout=300, trust_env=False) as http,
        isolation.started(command, folder / "llama.log", env=isolation.environment(folder)) as process,
    ):
        isolation.wait_for(lambda: _healthy(http, server), process)
        with isolation.serving(server, folder, "--summarizer", "digest") as proxy:
            request, sizes = {"model": "local", "max_tokens": 4, "messages": _opening()}, []
            prose = Prose(random.Random(0), wide=False)
            while (whole := _tokens(http, server, request)) < 2 * CONTEXT:
                request["messages"] += _round(prose, len(sizes))
                response = http.post(f"{proxy}/v1/chat/completions", json=request)
                if response.is_error:
                    return [f"llama.cpp: round {len(sizes) + 1} failed: {response.text}"]
                sizes.append(response.json()["usage"]["prompt_tokens"])
        # The proxy would hide an overflow by resending, so the server's log is the witness.
        overflows = (folder / "llama.log").read_text(errors="replace").count("exceeds the available context")
        direct = http.post(f"{server}/v1/chat/completions", json=request)
    events = [json.loads(line) for line in (folder / "proxy.log").read_text().splitlines()]
    folds = [event for event in events if event.get("kind") == "compressed"]
    budgets = {event["budget"] for event in folds}
    print(
        f"\nllama.cpp: {len(sizes)} rounds, {whole:,} tokens, {len(folds)} folds, {overflows} overflows, "
        f"largest prompt {max(sizes):,} / {CONTEXT:,}; without the proxy: HTTP {direct.status_code}"
    )
    checks = {
        f"the budgets were {budgets}": budgets == {CONTEXT - request["max_tokens"]},
        "a request overflowed": not overflows,
        "the same conversation did not overflow without the proxy": "exceeds the available" in direct.text,
        "the proxy warned": all(event["level"] in ("debug", "info") for event in events),
    }
    return [f"llama.cpp: {problem}" for problem, holds in checks.items() if not holds]


def _healthy(http, server):
    try:
        return http.get(f"{server}/health").is_success
    except httpx2.TransportError:
        return False


def _tokens(http, server, request):
    """By the server's own template and tokenizer."""
    prompt = http.post(f"{server}/apply-template", json=request).raise_for_status().json()["prompt"]
    return len(http.post(f"{server}/tokenize", json={"content": prompt}).json()["tokens"])


def _opening():
    return [
        {"role": "system", "content": "You are a coding agent."},
        {"role": "user", "content": "Read the notes in order."},
    ]


def _round(prose, number):
    function = {"name": "read", "arguments": json.dumps({"path": f"note{number}.txt"})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": prose.remark(), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": prose.output(f"NOTE-{number}", 600)},
    ]
