"""Each provider's prompt cache, by its documented rules, and what a request costs with it.

A prompt is cut into blocks, and an entry is the digest of all blocks up to one of them. Where the
documents leave a rule open, the reading that loses more of the cache is taken.
"""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from urllib.parse import parse_qs

from support.models import claude_before, claude_version, gemini_version, gpt_version
from support.signatures import THINKING, blocks_of
from support.validator import listed, messages_of, since_compaction, size_of

SECONDS = {"5m": 300, "15m": 900, "30m": 1800, "1h": 3600, "12h": 43_200, "24h": 86_400}
WRITE_PRICE = {"5m": 1.25, "1h": 2, "30m": 1.25, "12h": 2.5}
OUTPUT_PRICE = 5
LOOKBACK = 20
PIECE = 512  # characters; caches without markers can match a part of a long block

_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_OPENAI_SETTINGS = (
    *("parallel_tool_calls", "text", "response_format", "verbosity", "reasoning_effort"),
    *("context_management", "prompt_cache_key", "service_tier", "previous_response_id", "conversation"),
)


@dataclass(frozen=True)
class Usage:
    """One request's tokens. `uncached`, `read` and `written` add up to the prompt."""

    uncached: int = 0
    read: int = 0
    written: dict = field(default_factory=dict)  # by lifetime, such as {"5m": 1200}
    output: int = 0  # with thinking

    @property
    def writes(self):
        return sum(self.written.values())

    @property
    def prompt(self):
        return self.uncached + self.read + self.writes


def cost(model, usage):
    """In multiples of the model's price for one input token."""
    written = sum(WRITE_PRICE[ttl] * tokens for ttl, tokens in usage.written.items())
    prompt = usage.uncached + _read_price(model) * usage.read + written
    on_prompt, on_output = _long_prompt_factors(model, usage.prompt)
    return on_prompt * prompt + on_output * OUTPUT_PRICE * usage.output


def _read_price(model):
    claude, gpt = claude_version(model), gpt_version(model)
    if "fable" in model and claude >= (5, 1):
        return 0.025
    if (
        (claude >= (5, 5) and re.search("opus|sonnet", model))
        or (gpt >= (6, 1) and re.search("sol|terra", model))
        or gemini_version(model) >= (4, 0)
    ):
        return 0.05
    return {(4, 0): 0.5, (4, 1): 0.25}.get(gpt, 0.1)


def _long_prompt_factors(model, tokens):
    if "haiku" in model and claude_version(model) == (5, 5) and tokens > 100_000:
        return 5, 5
    pro = "pro" in model and gemini_version(model) in ((2, 5), (3, 1))
    if (pro and tokens > 200_000) or (gpt_version(model) >= (5, 4) and tokens > 272_000):
        return 2, 1.5
    return 1, 1


class Point(NamedTuple):
    """A place where a cached prefix can end."""

    digest: bytes
    tokens: int


class Plan(NamedTuple):
    """What a request asks of the cache."""

    reads: list  # the points that it tries
    writes: list  # (point, lifetime) pairs, shortest prefix first
    least: int
    billed: bool = True  # whether writes are charged and reported
    step: int = 1  # reads are rounded down to a multiple of this


class PromptCache:
    """Time stands still until a test moves `now`, or replaces `clock` with its own."""

    def __init__(self):
        self.now = 0.0
        self.clock = lambda: self.now
        self.enabled = True  # False: nothing is read or written
        self.reported = True  # False: replies have no cache fields, though the cache works
        self._entries = {}  # digest: (lifetime, when last used)
        self._lock = threading.Lock()

    def clear(self):
        with self._lock:
            self._entries.clear()

    def look_up(self, call, count):
        """The prompt's usage, and a function that stores its entries once the reply begins."""
        if not self.enabled:
            return Usage(call.tokens), lambda: None
        now = self.clock()
        plan = _PLANS[call.format](call, _Prompt(call, count))
        writes = [(point, ttl) for point, ttl in plan.writes if point.tokens >= plan.least]
        with self._lock:
            hits = [point for point in plan.reads if self._lifetime(point, now)]
        longest = max(hits, key=lambda point: point.tokens, default=None)
        read = longest.tokens // plan.step * plan.step if longest else 0
        written, covered = {}, read
        for point, ttl in writes if plan.billed else ():
            if point.tokens > covered:
                written[ttl] = written.get(ttl, 0) + point.tokens - covered
                covered = point.tokens

        def store():
            with self._lock:
                for point, ttl in [(longest, None), *writes] if longest else writes:
                    # A read renews an entry, but does not buy it a longer lifetime.
                    if ttl := self._lifetime(point, now) or ttl:
                        _, used = self._entries.get(point.digest, (ttl, now))
                        self._entries[point.digest] = ttl, max(used, now)

        return Usage(call.tokens - covered, read, written), store

    def _lifetime(self, point, now):
        """None unless there is a live entry."""
        ttl, used = self._entries.get(point.digest, (None, 0))
        return ttl if ttl and now - used < SECONDS[ttl] else None


class _Prompt:
    """A running digest and token count, with a point after each block."""

    def __init__(self, call, count):
        self.points, self.tokens, self.count = [], 0, count
        self._hash = hashlib.sha256()
        keys = [call.headers.get(name) for name in ("authorization", "x-api-key", "x-goog-api-key")]
        self.depend_on(call.format, call.model, keys, parse_qs(call.query).get("key"))

    def depend_on(self, *settings):
        """Make every later point differ when these do."""
        self._hash.update(_serial(settings))

    def add(self, block, tokens=None, split=False):
        tokens = size_of(block, self.count) if tokens is None else tokens
        data = _serial(_unmarked(block))
        step = PIECE if split else len(data)
        for start in range(0, len(data), step):
            self._hash.update(data[start : start + step])
            share = tokens * min(start + step, len(data)) // len(data)
            self.points.append(Point(self._hash.digest(), self.tokens + share))
        self.tokens += tokens
        return self.points[-1]

    def tools_size(self, tools):
        return size_of({"tools": tools}, self.count)

    def unmarked_plan(self, ttl, least, step=1):
        """Any prefix that was sent before can be read, and writing is free."""
        return Plan(self.points, [(point, ttl) for point in self.points], least, billed=False, step=step)


def _serial(value):
    return json.dumps(value, sort_keys=True).encode()


def _unmarked(block):
    if not isinstance(block, dict):
        return block
    block = {key: value for key, value in block.items() if key not in _MARKERS}
    if block.get("type") == "tool_result":
        block["content"] = [_unmarked(inner) for inner in _with_inner(block)[:-1]]
    return block


def _with_inner(block):
    return [*(blocks_of(block.get("content")) if block.get("type") == "tool_result" else ()), block]


def _anthropic(call, prompt):
    body, markers = call.body, []

    def mark(holder):
        if holder.get("cache_control"):
            markers.append((len(prompt.points), "1h" if holder["cache_control"].get("ttl") == "1h" else "5m"))

    def add(block, tokens=None):
        prompt.add(block, tokens)
        for holder in _with_inner(block):
            mark(holder)

    history = since_compaction(body["messages"])
    blocks = [(message["role"], block) for message in history for block in blocks_of(message["content"])]
    nested = [inner for _, block in blocks for inner in _with_inner(block)]
    searches = [tool for tool in body.get("tools") or [] if str(tool.get("type")).startswith("web_search")]
    tools = [tool for tool in body.get("tools") or [] if tool not in searches]
    betas = sorted({name.strip() for name in call.headers.get("anthropic-beta", "").split(",")} - {""})
    config = dict(body.get("output_config") or {})
    effort = config.pop("effort", None)

    prompt.depend_on([_unmarked(tool) for tool in tools], betas, config, body.get("context_management"))
    # Web search comes last, because switching it leaves the other tools cached.
    ordered = tools + searches
    for i, tool in enumerate(ordered, 1):
        add(tool, prompt.tools_size(ordered[:i]) - prompt.tokens)

    cites = any(b.get("type") == "document" and (b.get("citations") or {}).get("enabled") for b in nested)
    prompt.depend_on(body.get("speed"), cites)
    for block in blocks_of(body.get("system") or []):
        add(block)

    images = sum(block.get("type") == "image" for block in nested)
    prompt.depend_on(body.get("tool_choice"), body.get("thinking"), effort, images)
    dropped_before = _thinking_dropped_before(call.model, blocks)
    for i, (role, block) in enumerate(blocks):
        if block["type"] in THINKING and i < dropped_before:
            prompt.tokens += size_of(block, prompt.count)  # `size` still counts it
        else:
            prompt.depend_on(role)
            add(block)
    if prompt.points:
        mark(body)

    reads = [point for end, _ in markers for point in prompt.points[max(0, end - LOOKBACK) : end]]
    return Plan(reads, [(prompt.points[end - 1], ttl) for end, ttl in markers], _claude_least(call.model))


def _thinking_dropped_before(model, blocks):
    if not claude_before(model, (4, 5) if "opus" in model else (4, 6)):
        return 0
    # Text that follows tool results in the same message counts as plain too.
    plain = [i for i, (role, block) in enumerate(blocks) if role == "user" and block["type"] != "tool_result"]
    return max(plain, default=0)


def _claude_least(model):
    version = claude_version(model)
    if version >= (5, 5) or "fable" in model or ("opus" in model and version >= (5, 0)):
        return 512
    if "opus" in model:
        return {(4, 5): 4096, (4, 6): 4096, (4, 7): 2048}.get(version, 1024)
    return 4096 if "haiku" in model else 1024


def _openai(call, prompt):
    body, split = call.body, gpt_version(call.model) < (5, 6)
    effort = (body.get("reasoning") or {}).get("effort")
    prompt.depend_on([body.get(name) for name in _OPENAI_SETTINGS], effort)
    prompt.add(body.get("tools"), prompt.tools_size(body.get("tools")))
    prompt.add(body.get("instructions"), split=split)

    options = body.get("prompt_cache_options") or {}
    explicit, endings = [], []
    for is_result, items in groupby(_as_rendered(body, call.model), _is_result):
        for item in items:
            header, parts = _header_and_parts(item)
            prompt.add(header, split=split)
            for part in parts:
                point = prompt.add(part, split=split)
                if isinstance(part, dict) and (marker := part.get("prompt_cache_breakpoint")):
                    explicit.append((point, _openai_lifetime(marker, options)))
            if item.get("role") == "user":
                endings.append(prompt.points[-1])
        if is_result:
            endings.append(prompt.points[-1])

    if split:
        ttl = "5m" if body.get("prompt_cache_retention") == "in_memory" else "24h"
        return prompt.unmarked_plan(ttl, 1024, step=128)
    if options.get("mode") == "explicit":
        endings = []
    implicit = [(point, _openai_lifetime({}, options)) for point in endings[-1:]]
    reads = [point for point, _ in explicit[:2] + explicit[-50:]] + endings[-LOOKBACK - 1 :]
    return Plan(reads, sorted((explicit + implicit)[-4:], key=lambda write: write[0].tokens), 1024)


def _as_rendered(body, model):
    """The history without the reasoning that the model is not shown: often, that of earlier turns."""
    history, context = messages_of(body) or [], (body.get("reasoning") or {}).get("context", "auto")
    keeps = (
        gpt_version(model) >= (5, 6) or "deepseek-v4" in model
        if context == "auto"
        else context == "all_turns"
    )
    if keeps or body.get("preserve_thinking") or (body.get("thinking") or {}).get("clear_thinking") is False:
        return history
    turn = max((i for i, item in enumerate(history) if item.get("role") == "user"), default=0)
    earlier = [item for item in history[:turn] if item.get("type") != "reasoning"]
    return [{k: v for k, v in item.items() if k != "reasoning_content"} for item in earlier] + history[turn:]


def _openai_lifetime(marker, options):
    return "12h" if (marker.get("ttl") or options.get("ttl")) == "12h" else "30m"


def _is_result(item):
    return item.get("role") in ("tool", "function") or str(item.get("type")).endswith("_output")


def _header_and_parts(item):
    # A string and a list of one text are the same prompt, so a client can add a breakpoint to either.
    key = "output" if "output" in item else "content"
    header = {name: value for name, value in item.items() if name not in (key, "id", "status")}
    if header.get("type") == "message":
        del header["type"]
    parts = [{"text": part} if isinstance(part, str) else part for part in listed(item.get(key) or [])]
    return header, [p | {"type": "text"} if isinstance(p, dict) and "text" in p else p for p in parts]


def _gemini(call, prompt):
    body, version = call.body, gemini_version(call.model)
    config = _either(body, "generationConfig") or {}
    prompt.depend_on(_either(body, "toolConfig"), _either(config, "thinkingConfig"))
    prompt.add(body.get("tools"), prompt.tools_size(body.get("tools")))
    prompt.add(_either(body, "systemInstruction"), split=True)
    for content in messages_of(body):
        for part in listed(content.get("parts") or []):
            prompt.depend_on(content.get("role"))
            prompt.add(part, split=True)
    if version < (2, 5):
        return Plan([], [], 0)
    # Google states no lifetime. Users report that entries are gone after 15 minutes.
    return prompt.unmarked_plan("15m", 2048 if version < (3, 0) else 4096)


def _either(fields, name):
    return fields.get(name) or fields.get(re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", name))


_PLANS = {"anthropic": _anthropic, "openai": _openai, "responses": _openai, "gemini": _gemini}
