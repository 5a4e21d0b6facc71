"""Hand-written bodies on both sides of every rule, to test the validator itself."""

from support.signatures import linked_id, sign


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def claude(*messages, model="claude-opus-4-8", **more):
    return {"model": model, "messages": list(messages), **more}


def chat(*messages, model="gpt-4o", **more):
    return {"model": model, "messages": list(messages), **more}


def items(*input, **more):
    return {"model": "gpt-5.5", "input": list(input), **more}


def turns(*contents, model="gemini-2.5-pro"):
    return {"model": model, "contents": list(contents)}


def asks(*parts):
    return {"role": "user", "parts": list(parts)}


def says(*parts):
    return {"role": "model", "parts": list(parts)}


HI = {"role": "user", "content": "Hi."}
YES = {"role": "assistant", "content": "Yes."}
NOTE = {"role": "system", "content": "Note."}

USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "x"}
ROUND = (assistant(USE), user(RESULT))
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
THOUGHT = {"type": "thinking", "thinking": "Hmm.", "signature": sign({}, "Hmm.")}
REDACTED = {"type": "redacted_thinking", "data": sign({}, "", 1)}
COMPACTION = {"type": "compaction", "content": "Earlier.", "signature": "abc"}
CACHE = {"cache_control": {"type": "ephemeral"}}
LONG_CACHE = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
ENABLED = {"type": "enabled", "budget_tokens": 1024}
DROP = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}

TOOL_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]}
TOOL = {"role": "tool", "tool_call_id": "a", "content": "x"}

CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "x"}
REASONING = {"type": "reasoning", "id": linked_id("rs", "1"), "summary": []}
FOLLOWER = CALL | {"id": linked_id("fc", "1", 1)}

ASK = asks({"text": "Hi."})
F, G = ({"functionCall": {"name": name, "args": {}}} for name in "fg")
F_DONE, G_DONE = ({"functionResponse": {"name": name, "response": {"output": "x"}}} for name in "fg")
SKIP = {"thoughtSignature": "skip_thought_signature_validator"}

_BROKEN = {
    "anthropic": [
        ("at least one message", claude()),
        ("malformed", claude("Hi.")),
        ('Unexpected role "tool"', claude(HI, TOOL)),
        ("first message must use", claude(YES, HI)),
        ("ids were found without", claude(HI, assistant(USE), HI)),
        ("ids were found without", claude(HI, assistant(USE), user(text("First."), RESULT))),
        ("unexpected `tool_use_id`", claude(HI, YES, user(RESULT))),
        ("single result", claude(HI, assistant(USE), user(RESULT, RESULT))),
        ("ids must be unique", claude(HI, *ROUND, *ROUND)),
        ("can only be in `assistant`", claude(user(USE))),
        ("if `is_error`", claude(HI, assistant(USE), user(RESULT | {"content": "", "is_error": True}))),
        ("`web_search` tool use", claude(HI, assistant(SEARCH, USE), user(RESULT, text("More.")))),
        ("`server_tool_use` block", claude(HI, assistant(RESULT | {"type": "web_search_tool_result"}), HI)),
        ("prefill", claude(HI, YES)),
        ("trailing whitespace", claude(HI, assistant(text("So ")), model="claude-haiku-4-5")),
        ("non-empty content", claude(HI, assistant(), HI)),
        ("must be non-empty", claude(user(text("")))),
        ("non-whitespace", claude(HI, assistant(USE), user(RESULT | {"content": [text(" \n")]}))),
        ('Unexpected role "system"', claude(HI, NOTE, model="claude-sonnet-4-5-20250929")),
        ("must follow a 'user'", claude(NOTE, HI)),
        ("must follow a 'user'", claude(HI, YES, NOTE)),
        ("must precede an 'assistant'", claude(HI, NOTE, HI)),
        ("Found 5", claude(user(*[text("x", **CACHE)] * 3), tools=[{"name": "f", **CACHE}], **CACHE)),
        ("must not come after", claude(user(text("x", **LONG_CACHE)), system=[text("x", **CACHE)])),
        ("thinking.cache_control", claude(HI, assistant(THOUGHT | CACHE, text("x")), HI)),
        ("for empty text", claude(user(text("", **CACHE)))),
        ("Expected `thinking`", claude(HI, *ROUND, thinking=ENABLED)),
        ("cannot be modified", claude(HI, assistant(THOUGHT | {"thinking": "Eh."}, USE), user(RESULT))),
        ("cannot be modified", claude(HI, assistant(REDACTED, THOUGHT, USE), user(RESULT))),
        ("signature: Field required", claude(HI, assistant({"type": "thinking", "thinking": "x"}), HI)),
        ("block_binding", claude(HI, thinking={"type": "disabled", **DROP})),
        ("must be sent first", claude(HI, assistant(COMPACTION), HI)),
    ],
    "openai": [
        ("empty array", chat()),
        ("empty array", chat(HI, YES | {"tool_calls": []})),
        ("Invalid value: 'model'", chat(HI, YES | {"role": "model"})),
        ("Invalid value: 'input_text'", chat(user({"type": "input_text", "text": "x"}))),
        ("got null", chat(HI, {"role": "assistant"}, HI)),
        ("must be followed by tool messages", chat(HI, CALLING)),
        ("must be followed by tool messages", chat(HI, CALLING, HI, TOOL)),
        ("preceeding message", chat(HI, TOOL)),
        ("preceeding message", chat(HI, CALLING, TOOL, TOOL)),
        ("Duplicate value", chat(HI, CALLING | {"tool_calls": [TOOL_CALL] * 2}, TOOL, TOOL)),
        ("at the beginning", chat(NOTE, HI, NOTE, model="Qwen/Qwen3-32B")),
        ("passed back", chat(HI, CALLING, TOOL, model="deepseek-reasoner")),
        ("passed back", chat(HI, YES, HI, model="deepseek-reasoner", tools=[{}])),
        ("reasoning_content is missing", chat(HI, CALLING, TOOL, model="kimi-k2.5")),
        ("missing a thought_signature", chat(HI, CALLING, TOOL, model="google/gemini-3.5-flash")),
    ],
    "responses": [
        ("must be provided", items()),
        ("Mutually exclusive", items(HI, previous_response_id="r", conversation="c")),
        ("No tool output found for function call", items(HI, CALL)),
        ("No tool output found for custom tool call", items(HI, CALL | {"type": "custom_tool_call"})),
        ("No tool call found for function call output", items(HI, OUTPUT, CALL)),
        ("required following item", items(HI, REASONING | {"id": "rs_foreign"}, HI)),
        ("required following item", items(HI, REASONING, CALL, OUTPUT)),
        ("required 'reasoning' item", items(HI, FOLLOWER, OUTPUT)),
        ("not persisted", items(HI, REASONING, FOLLOWER, OUTPUT, store=False)),
        ("be verified", items(HI, REASONING | {"encrypted_content": sign({}, "")[:-9]}, FOLLOWER, OUTPUT)),
        ("Duplicate item", items(HI, YES | {"id": "m"}, YES | {"id": "m"})),
        ("final input item", items({"type": "compaction_trigger"}, HI)),
        ("Invalid value: 'text'", items(user(text("x")))),
        ("Invalid value: 'input_text'", items(HI, assistant({"type": "input_text", "text": "x"}))),
    ],
    "gemini": [
        ("not specified", turns()),
        ("valid role", turns(ASK | {"role": "assistant"})),
        ("must not be empty", turns(asks())),
        ("one initialized field", turns(asks({"text": ""}))),
        ("protobuf.Struct", turns(ASK, says(F), asks({"functionResponse": {"name": "f", "response": "x"}}))),
        ("alternate", turns(ASK, ASK)),
        ("alternate", turns(says({"text": "x"}), ASK)),
        ("end with a user role", turns(ASK, says({"text": "x"}))),
        ("ending with a model turn", turns(ASK, says({"text": "x"}), model="gemini-4-neon")),
        (
            "ending with a model turn",
            turns(ASK, says(F | SKIP), asks(F_DONE, {"text": "x"}), model="gemini-4"),
        ),
        ("function call turn comes immediately after", turns(says(F), asks(F_DONE))),
        ("function response turn comes immediately after", turns(asks(F_DONE))),
        ("number of function response parts", turns(ASK, says(F, G), asks(F_DONE))),
        ("number of function response parts", turns(ASK, says(F, G), asks(G_DONE, F_DONE))),
        (
            "missing a thought_signature",
            turns(ASK, says(F, G | SKIP), asks(F_DONE, G_DONE), model="gemini-3"),
        ),
        ("Corrupted", turns(ASK, says(F | {"thoughtSignature": sign({}, "another part")}), asks(F_DONE))),
    ],
}
BROKEN = [(format, *case) for format, cases in _BROKEN.items() for case in cases]

TOLERATED = [
    ("anthropic", claude(HI, HI, assistant(USE), user(RESULT), user(text("Half an emoji: \ud83d")))),
    ("anthropic", claude(HI, YES, model="claude-sonnet-4-20250514")),
    ("anthropic", claude(HI, NOTE, *ROUND, NOTE | {"content": [], "output_config": {"effort": "low"}})),
    ("anthropic", claude(HI, *ROUND, YES, HI, thinking=ENABLED)),
    ("anthropic", claude(HI, assistant(THOUGHT, REDACTED, USE), user(RESULT), thinking=ENABLED)),
    ("anthropic", claude(HI, assistant(THOUGHT | {"signature": "foreign"}), HI, model="claude-fable-5-2")),
    ("anthropic", claude(assistant(COMPACTION), HI)),
    ("anthropic", claude(user(RESULT), thread={"type": "continue"})),
    ("openai", chat(HI, CALLING, TOOL, CALLING, TOOL, NOTE, model="deepseek-chat")),
    ("responses", items(HI, CALL, OUTPUT, {"type": "compaction_trigger"})),
    ("responses", items(OUTPUT, previous_response_id="r")),
    ("gemini", turns(ASK, says(F), asks(F_DONE), says({"text": "x"}), ASK, model="gemini-4-neon")),
    ("gemini", turns(ASK, says(F | SKIP, G), asks(F_DONE, G_DONE), model="gemini-4-neon")),
]
