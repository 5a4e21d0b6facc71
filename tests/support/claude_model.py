"""Claude for the OpenAI Agents SDK, converted as its LiteLLM model does, without that dependency."""

import json

import agents
import anthropic
from agents.models.chatcmpl_converter import Converter
from openai.types.chat import ChatCompletionMessage


class ClaudeModel(agents.Model):
    def __init__(self, model, thinking=None):
        self.model, self.client = model, anthropic.AsyncAnthropic()
        self.thinking = thinking or {"type": "adaptive"}

    async def get_response(self, system_instructions, input, model_settings, tools, *others, **named):
        chat = Converter.items_to_messages(input, model=self.model, preserve_thinking_blocks=True)
        reply = await self.client.messages.create(
            model=self.model,
            max_tokens=500,
            system=system_instructions,
            messages=[_message(message) for message in chat],
            tools=[{"name": tool.name, "input_schema": tool.params_json_schema} for tool in tools],
            thinking=self.thinking,
        )
        blocks = [block.to_dict() for block in reply.content]
        message = ChatCompletionMessage(
            role="assistant",
            content="".join(block.get("text", "") for block in blocks),
            thinking_blocks=[block for block in blocks if block["type"] == "thinking"],
            tool_calls=[_call(block) for block in blocks if block["type"] == "tool_use"],
        )
        items = Converter.message_to_output_items(message, provider_data={"model": self.model})
        return agents.ModelResponse(items, agents.Usage(input_tokens=reply.usage.input_tokens), None)

    def stream_response(self, *arguments, **named):
        raise NotImplementedError


def _call(block):
    function = {"name": block["name"], "arguments": json.dumps(block["input"])}
    return {"id": block["id"], "type": "function", "function": function}


def _message(message):
    content = message.get("content") or []
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
        return {"role": "user", "content": [result]}
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": message["role"], "content": [*message.get("thinking_blocks", ()), *blocks]}
