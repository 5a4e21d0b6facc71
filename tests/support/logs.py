"""A small log in the format of each coding agent."""

from backfold.replay.files import read
from support.conversations import Agent


def claude(uuid, parent, role, content, reply=None, **more):
    message = {"role": role, "content": content} | (
        {"id": reply, "model": "claude-sonnet-4-5"} if reply else {}
    )
    return {"type": role, "uuid": uuid, "parentUuid": parent, "message": message, **more}


def use(id):
    return [{"type": "tool_use", "id": id, "name": "Read", "input": {}}]


def result(id):
    return [{"type": "tool_result", "tool_use_id": id, "content": f"output {id}"}]


CLAUDE = [
    {"type": "file-history-snapshot"},
    claude("1", None, "user", "first"),
    claude("2", "1", "assistant", use("a"), "m1"),
    claude("3", "2", "user", result("a")),
    claude("4", "2", "assistant", use("b") + use("unanswered"), "m1"),
    claude("5", "4", "user", result("b")),
    claude("s", None, "user", "a subagent's", isSidechain=True),
    claude("6", "5", "assistant", "done", "m2"),
    claude("7", "6", "user", "rewound"),
    claude("8", "7", "assistant", "rewound too", "m3"),
    claude("c", None, "user", "its own summary", isCompactSummary=True),
    claude("9", "6", "user", "second"),
    claude("10", "9", "assistant", "最后的回复", "m4"),
]
CODEX = [
    {"type": "session_meta", "payload": {"base_instructions": {"text": "Be brief."}}},
    {"type": "turn_context", "payload": {"model": "gpt-5"}},
    *(
        {"type": "response_item", "payload": item}
        for item in [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "first"}]},
            {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "output a"},
            {"type": "reasoning", "summary": [], "encrypted_content": "x"},
            {"type": "function_call", "call_id": "unanswered", "name": "read", "arguments": "{}"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "second"}]},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "最后的回复"}],
            },
        ]
    ),
]
ANSWERED = {
    "id": "a",
    "name": "read",
    "args": {},
    "result": [{"functionResponse": {"id": "a", "name": "read", "response": {"output": "output a"}}}],
}
HEADER = {"sessionId": "s", "projectHash": "p"}
GEMINI = [
    {"id": "1", "type": "user", "content": "first"},
    {
        "id": "2",
        "type": "gemini",
        "content": "",
        "model": "gemini-3-pro",
        "toolCalls": [ANSWERED, {"id": "unanswered"}],
    },
    {"id": "3", "type": "gemini", "content": "done"},
    {"id": "4", "type": "user", "content": [{"text": "second"}]},
    {"id": "5", "type": "gemini", "content": "最后的回复"},
]


def with_a_long_paste(format):
    """A request with three user messages. The last is too long for a memory text."""
    paste = "\n".join(f"line {number}: worker {number * 7} lost its lease" for number in range(450))
    agent = Agent(format, plain=True).step(say="Never touch prod.").step(say=f"Here is the log:\n{paste}")
    return agent.run(60).request()


def load(data, warn):
    """The request in a file's bytes."""
    return read(data, warn).request
