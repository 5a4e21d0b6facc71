"""What real coding agents change in their history from one request to the next."""


def claude_code(agent):
    agent.messages[0]["content"] = [
        {"type": "text", "text": agent.user_texts[0], "cache_control": {"type": "ephemeral"}}
    ]
    return agent.request() | {"system": "x-anthropic-billing-header: another version"}


def codex(agent):
    return agent.request() | {"client_metadata": {"turn": "2"}}


def opencode(agent):
    agent.messages[0]["content"] += " Today is another day."
    return agent.request()


def gemini_cli(agent):
    for message in agent.messages[1:-6]:
        for part in message["parts"]:
            if "functionResponse" in part:
                part["functionResponse"]["response"] = {
                    "output": "[Tool output collapsed from previous turn: 9 bytes]"
                }
            elif "text" in part:
                part["text"] += " "
            else:
                part["thoughtSignature"] = "skip_thought_signature_validator"
    agent.messages[0]["parts"].insert(0, {"text": "<session_context>Another day.</session_context>"})
    return agent.request()
