"""How an agent spells its requests and turns in each wire format."""

import json
from typing import NamedTuple

from support.models import claude_version, gemini_version, openai_reasons
from support.rules.anthropic import WAIT
from support.rules.converse import as_messages
from support.rules.gemini import signed_text
from support.signatures import blocks_of, linked_id, sign

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PNG_URL = f"data:image/png;base64,{PNG}"
SYSTEM = "You are a careful coding agent. Use the tools, and keep your answers short."
TOOLS = {"read_file": "path", "search": "pattern", "run": "command"}


class ToolCall(NamedTuple):
    id: str
    name: str
    args: dict
    output: str
    failed: bool
    stays_open: bool = False


def _definitions(schema_key):
    return [
        {
            "name": name,
            "description": f"Use {name} in the workspace.",
            schema_key: {"type": "object", "properties": {arg: {"type": "string"}}, "required": [arg]},
        }
        for name, arg in TOOLS.items()
    ]


class Dialect:
    """The first of a subclass's `models` is the plain one."""

    # Whether the user may speak directly after tool results.
    interruptible = True
    model_field = "model"
    has_open_calls = False  # with `late`, which gives one of them another result

    def __init__(self, model, options, rng):
        self.model, self.options, self.rng = model, options, rng

    def sometimes(self, option, chance=0.25):
        return bool(getattr(self.options, option)) and self.rng.random() < chance

    def content(self, text, kind="text", image=None, strange=False):
        extras = [image] if image and self.sometimes("images") else []
        if strange and self.sometimes("unknown"):
            extras.append({"type": "x_widget", "x_state": {"open": True}})
        if extras or self.sometimes("blocks", 0.6):
            return [self.tagged({"type": kind, "text": text}), *extras]
        return text

    def tagged(self, value):
        return value | {"x_trace": self.rng.randrange(1000)} if self.sometimes("unknown") else value

    def opening(self):
        return []

    def notice(self, text):
        return []

    def interrupt(self, messages, text):
        messages.append(self.user(text))

    def settle(self, messages):
        pass


class Chat(Dialect):
    models = ("gpt-4o", "gpt-4.1", "gpt-5.2", "deepseek-reasoner", "kimi-k2.5", "qwen3-coder")

    def parameters(self):
        body = {}
        if self.options.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in _definitions("parameters")]
        if self.options.limit:
            key = "max_completion_tokens" if openai_reasons(self.model) else "max_tokens"
            body[key] = self.options.limit
        return body

    def _instruction(self, text):
        return [{"role": "developer" if openai_reasons(self.model) else "system", "content": text}]

    def opening(self):
        return self._instruction(self.content(SYSTEM)) if self.options.system else []

    def notice(self, text):
        return [] if "qwen" in self.model.lower() else self._instruction(text)

    def user(self, text):
        image = {"type": "image_url", "image_url": {"url": PNG_URL}}
        return self.tagged({"role": "user", "content": self.content(text, image=image, strange=True)})

    def round(self, number, text, thought, calls, sent):
        message = self.tagged({"role": "assistant", "content": text and self.content(text)})
        if any(name in self.model.lower() for name in ("deepseek", "kimi", "qwen3.", "glm")):
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = [
                {
                    "id": f"call_{call.id}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.args)},
                }
                for call in calls
            ]
            if gemini_version(self.model) >= (3, 0):
                message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": sign({}, "")}}
        results = [
            {"role": "tool", "tool_call_id": f"call_{call.id}", "content": self.content(call.output)}
            for call in calls
        ]
        return [message, *map(self.tagged, results)]


class Responses(Dialect):
    models = ("gpt-4.1", "gpt-5.2", "gpt-5.5", "gpt-5.6-sol")
    has_open_calls = True

    def late(self, messages, call, ends):
        """This format has no reports of progress."""
        if ends:
            kind = next(item["type"] for item in messages if item.get("call_id") == f"call_{call.id}")
            messages.append({"type": f"{kind}_output", "call_id": f"call_{call.id}", "output": call.output})

    def _tools(self):
        tools = [{"type": "function", **tool} for tool in _definitions("parameters")]
        return [*tools, {"type": "custom", "name": "exec"}] if self.options.custom_tools else tools

    def parameters(self):
        body = {}
        if self.options.system and not self.options.inline_setup:
            body["instructions"] = SYSTEM
        if self.options.tools and not self.options.inline_setup:
            body["tools"] = self._tools()
        if self.options.limit:
            body["max_output_tokens"] = self.options.limit
        if self.options.thinking:
            body |= {"store": False, "include": ["reasoning.encrypted_content"]}
        return body

    def _message(self, role, content):
        typed = {} if isinstance(content, str) else {"type": "message"}
        return self.tagged({**typed, "role": role, "content": content})

    def opening(self):
        items = []
        if self.options.inline_setup and self.options.tools:
            items.append({"type": "additional_tools", "role": "developer", "tools": self._tools()})
        if self.options.inline_setup and self.options.system:
            items.append(self._message("developer", self.content(SYSTEM, "input_text")))
        return items

    def notice(self, text):
        tool = {"type": "function", "name": f"lint_{self.rng.randrange(10**6)}", "parameters": {}}
        items = [
            self._message("developer", self.content(text, "input_text")),
            {"type": "configuration_update", "reasoning": {"effort": self.rng.choice(["low", "high"])}},
            {"type": "additional_tools", "role": "developer", "tools": [tool]},
        ]
        return [self.rng.choice(items)]

    def _input(self, text, strange=False):
        return self.content(text, "input_text", {"type": "input_image", "image_url": PNG_URL}, strange)

    def user(self, text):
        return self._message("user", self._input(text, strange=True))

    def round(self, number, text, thought, calls, sent):
        made, outputs = [], []
        reasons = self.sometimes("thinking", 0.8)
        if text:
            message = self._message("assistant", self.content(text, "output_text"))
            if reasons:
                part = {"type": "output_text", "text": text, "annotations": []}
                phase = "commentary" if calls else "final_answer"
                message |= {"type": "message", "content": [part], "status": "completed", "phase": phase}
            made.append(("msg", message))
        for call in calls:
            arguments, link = json.dumps(call.args), {"call_id": f"call_{call.id}"}
            if self.sometimes("custom_tools", 0.4):
                script = f"await tools.{call.name}({arguments})"
                made.append(("ctc", {"type": "custom_tool_call", **link, "name": "exec", "input": script}))
            else:
                made.append(
                    ("fc", {"type": "function_call", **link, "name": call.name, "arguments": arguments})
                )
            if call.stays_open:
                made[-1][1]["async"] = True
                continue
            kind = made[-1][1]["type"] + "_output"
            outputs.append(self.tagged({"type": kind, **link, "output": self._input(call.output)}))
        if reasons:
            summary = [{"type": "summary_text", "text": thought}] if self.rng.random() < 0.7 else []
            made.insert(
                0, ("rs", {"type": "reasoning", "summary": summary, "encrypted_content": sign({}, "")})
            )
            for index, (kind, item) in enumerate(made):
                item["id"] = linked_id(kind, f"{number:04d}", index)
        return [item for _, item in made] + outputs


class Anthropic(Dialect):
    models = (
        *("claude-sonnet-4-5", "claude-haiku-4-5", "claude-sonnet-4-6", "claude-opus-4-8"),
        *("claude-opus-5-5", "claude-fable-5-2"),
    )
    image = (("type", "base64"), ("media_type", "image/png"), ("data", PNG))
    user_spoke = False

    @property
    def has_open_calls(self):
        return claude_version(self.model) >= (4, 8)

    def late(self, messages, call, ends):
        status = "running" if not ends else "failed" if call.failed else "completed"
        result = {"type": "tool_result", "tool_use_id": f"toolu_{call.id}", "content": call.output}
        messages[-1] = messages[-1] | {
            "content": [result | {"status": status}, *blocks_of(messages[-1]["content"])]
        }

    def parameters(self):
        options = self.options
        body = {"max_tokens": options.limit or 500}
        if options.system and options.cache:
            marker = {"type": "ephemeral", "ttl": "1h"}
            body["system"] = [{"type": "text", "text": SYSTEM, "cache_control": marker}]
        elif options.system:
            body["system"] = self.content(SYSTEM)
        if options.tools:
            body["tools"] = _definitions("input_schema")
        if options.open_calls and self.has_open_calls:
            body["tools"] = [*body.get("tools", ()), WAIT]
        if options.thinking == "enabled":
            # Below the real minimum of 1,024, since output limits are kept small for small windows.
            body["thinking"] = {"type": "enabled", "budget_tokens": body["max_tokens"] // 2}
        elif options.thinking:
            body["thinking"] = {"type": "adaptive"}
        return body

    def _input(self, text, strange=False):
        return self.content(text, image={"type": "image", "source": dict(self.image)}, strange=strange)

    def user(self, text):
        self.user_spoke = True
        return {"role": "user", "content": self._input(text, strange=True)}

    def interrupt(self, messages, text):
        message = self.user(text)
        if self.rng.random() < 0.5:
            message["content"] = messages.pop()["content"] + blocks_of(message["content"])
        messages.append(message)

    def notice(self, text):
        if claude_version(self.model) < (4, 8):
            return []
        if self.rng.random() < 0.3:
            return [{"role": "system", "content": [], "output_config": {"effort": "low"}}]
        return [{"role": "system", "content": self.content(text)}]

    def _thinking(self, thought, sent):
        spoke, self.user_spoke = self.user_spoke, False
        if not (spoke if self.options.thinking == "enabled" else self.sometimes("thinking", 0.8)):
            return []
        kinds = ["thinking"]
        if self.sometimes("redacted", 0.4):
            kinds = self.rng.choice([["redacted"], ["thinking", "redacted"]])
        thought = "" if self.sometimes("redacted") else thought
        return [
            {"type": "thinking", "thinking": thought, "signature": sign(sent, thought, position)}
            if kind == "thinking"
            else {"type": "redacted_thinking", "data": sign(sent, "", position)}
            for position, kind in enumerate(kinds)
        ]

    def round(self, number, text, thought, calls, sent):
        blocks, results = self._thinking(thought, sent), []
        if not blocks and not calls:
            return [{"role": "assistant", "content": self.content(text)}]
        if text:
            blocks.append(self.tagged({"type": "text", "text": text}))
        if self.sometimes("unknown", 0.1):
            blocks.append({"type": "x_widget", "x_state": {"open": False}})
        for call in calls:
            name = f"toolu_{call.id}"
            blocks.append({"type": "tool_use", "id": name, "name": call.name, "input": call.args})
            result = {"type": "tool_result", "tool_use_id": name, "content": self._input(call.output)}
            state = {"status": "running"} if call.stays_open else {"is_error": True} if call.failed else {}
            results.append(self.tagged(result | state))
        turn = {"role": "assistant", "content": blocks}
        return [turn, {"role": "user", "content": results}] if calls else [turn]

    def settle(self, messages):
        """Move the cache marker to the newest message. Messages are replaced, so old requests stay intact."""
        if not self.options.cache:
            return
        for i, message in enumerate(messages):
            blocks = blocks_of(message["content"])
            if any("cache_control" in block for block in blocks):
                blocks = [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]
                # Claude Code turns a lone text block into a string when it loses the marker.
                lone = len(blocks) == 1 and set(blocks[0]) == {"type", "text"}
                messages[i] = message | {"content": blocks[0]["text"] if lone else blocks}
        newest = -1 if messages[-1]["content"] else -2
        *rest, last = blocks_of(messages[newest]["content"])
        marked = last | {"cache_control": {"type": "ephemeral"}}
        messages[newest] = messages[newest] | {"content": [*rest, marked]}


class Gemini(Dialect):
    models = ("gemini-2.5-flash", "gemini-2.5-pro", "gemini-3.1-pro-preview", "gemini-3.6-flash")

    @property
    def interruptible(self):
        return gemini_version(self.model) < (3, 6)

    def parameters(self):
        body = {}
        if self.options.system:
            body["systemInstruction"] = {"parts": [{"text": SYSTEM}]}
        if self.options.tools:
            body["tools"] = [{"functionDeclarations": _definitions("parameters")}]
        if self.options.limit:
            body["generationConfig"] = {"maxOutputTokens": self.options.limit}
        return body

    def _images(self):
        return [{"inlineData": {"mimeType": "image/png", "data": PNG}}] if self.sometimes("images") else []

    def user(self, text):
        strange = [{"xWidget": {"open": True}}] if self.sometimes("unknown") else []
        return {"role": "user", "parts": [self.tagged({"text": text}), *self._images(), *strange]}

    def interrupt(self, messages, text):
        messages.append({"role": "user", "parts": messages.pop()["parts"] + self.user(text)["parts"]})

    def round(self, number, text, thought, calls, sent):
        parts = [{"text": thought, "thought": True}] if self.sometimes("thinking", 0.5) else []
        if text:
            parts.append(self.tagged({"text": text}))
        results = []
        for call in calls:
            link = {"name": call.name} | ({"id": f"call-{call.id}"} if self.options.call_ids else {})
            parts.append({"functionCall": {**link, "args": call.args}})
            response = {**link, "response": {"error" if call.failed else "output": call.output}}
            if images := self._images():
                response["parts"] = images
            results.append(self.tagged({"functionResponse": response}))
        if self.options.thinking or gemini_version(self.model) >= (3, 0):
            signed = parts[-max(len(calls), 1)]
            signed["thoughtSignature"] = sign({}, signed_text(signed))
        turn = {"role": "model", "parts": parts}
        return [turn, {"role": "user", "parts": results}] if calls else [turn]


class Converse(Dialect):
    models = (
        *("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "global.anthropic.claude-opus-5-5"),
        *("us.anthropic.claude-opus-4-8", "amazon.nova-pro-v1:0", "us.meta.llama3-3-70b-instruct-v1:0"),
    )
    model_field = "modelId"
    user_spoke = False

    @property
    def interruptible(self):
        return "llama" not in self.model

    def parameters(self):
        options, point = self.options, [{"cachePoint": {"type": "default", "ttl": "1h"}}] * self._caches()
        tools = [
            {"toolSpec": t | {"inputSchema": {"json": t["inputSchema"]}}} for t in _definitions("inputSchema")
        ]
        body = {"toolConfig": {"tools": [*tools, *point]}}  # a history with calls must have it
        if options.system:
            body["system"] = [{"text": SYSTEM}, *point]
        if options.limit:
            body["inferenceConfig"] = {"maxTokens": options.limit}
        if options.thinking:
            budget = {"budget_tokens": 100} if options.thinking == "enabled" else {}
            body["additionalModelRequestFields"] = {"thinking": {"type": options.thinking, **budget}}
        return body

    def _caches(self):
        return self.options.cache and "llama" not in self.model

    def _images(self):
        return [{"image": {"format": "png", "source": {"bytes": PNG}}}] if self.sometimes("images") else []

    def user(self, text):
        self.user_spoke = True
        found = {"searchResult": {"source": "wiki", "title": "Setup", "content": [{"text": "Run it."}]}}
        said = {"guardContent": {"text": {"text": text}}} if self.sometimes("blocks") else {"text": text}
        return {"role": "user", "content": [said, *self._images(), *[found] * self.sometimes("unknown")]}

    def interrupt(self, messages, text):
        messages.append({"role": "user", "content": messages.pop()["content"] + self.user(text)["content"]})

    def _reasoning(self, thought, sent):
        spoke, self.user_spoke = self.user_spoke, False
        if not (spoke if self.options.thinking == "enabled" else self.sometimes("thinking", 0.8)):
            return []
        if self.sometimes("redacted"):
            return [{"reasoningContent": {"redactedContent": sign(as_messages(sent), "")}}]
        signed = {"text": thought, "signature": sign(as_messages(sent), thought)}
        return [{"reasoningContent": {"reasoningText": signed}}]

    def round(self, number, text, thought, calls, sent):
        blocks, results = [*self._reasoning(thought, sent), *[{"text": text}] * bool(text)], []
        for call in calls:
            link = {"toolUseId": f"tooluse_{call.id}"}
            blocks.append({"toolUse": {**link, "name": call.name, "input": call.args}})
            result = {**link, "content": [{"text": call.output}, *self._images()]}
            results.append({"toolResult": result | {"status": "error"} if call.failed else result})
        turn = {"role": "assistant", "content": blocks}
        return [turn, {"role": "user", "content": results}] if calls else [turn]

    def settle(self, messages):
        """Move the cache point to the newest message."""
        if not self._caches():
            return
        for i, message in enumerate(messages):
            if "cachePoint" in message["content"][-1] or i == len(messages) - 1:
                blocks = [block for block in message["content"] if "cachePoint" not in block]
                point = [{"cachePoint": {"type": "default"}}] * (i == len(messages) - 1)
                messages[i] = message | {"content": [*blocks, *point]}


class Ollama(Dialect):
    models = ("qwen3:8b", "llama3.2", "gemma3:12b", "gpt-oss:20b")

    def parameters(self):
        body = {"options": {"num_predict": self.options.limit} if self.options.limit else {}}
        if self.options.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in _definitions("parameters")]
        return body

    def opening(self):
        return self.notice(SYSTEM) if self.options.system else []

    def notice(self, text):
        return [{"role": "system", "content": text}]

    def user(self, text):
        images = {"images": [PNG]} if self.sometimes("images") else {}
        return self.tagged({"role": "user", "content": text, **images})

    def round(self, number, text, thought, calls, sent):
        message, results = self.tagged({"role": "assistant", "content": text or ""}), []
        if self.sometimes("thinking", 0.8):
            message["thinking"] = thought
        for call in calls:
            made = {"function": {"name": call.name, "arguments": call.args}}
            links = [{"tool_name": call.name}, {}]
            if self.options.call_ids:
                made["id"] = f"call_{call.id}"
                links.append({"tool_call_id": made["id"]})
            message.setdefault("tool_calls", []).append(made)
            results.append(self.tagged({"role": "tool", "content": call.output, **self.rng.choice(links)}))
        return [message, *results]


DIALECTS = {
    "openai": Chat,
    "responses": Responses,
    "anthropic": Anthropic,
    "gemini": Gemini,
    "converse": Converse,
    "ollama": Ollama,
}
