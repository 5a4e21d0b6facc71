"""Writes conversation.json: a made-up agent that moves a shop's modules from floats to decimals."""

import json
from pathlib import Path

MODULES = ["cart", "coupons", "invoices", "ledger", "payouts", "refunds", "shipping", "tax"]
MODULES += [f"{name}_export" for name in MODULES]
AMOUNTS = ["subtotal", "discount", "fee", "credit", "rounding", "balance", "deposit"]
ASIDES = {3: "Leave migrations/ alone, it is generated.", 9: "Round half to even everywhere, from now on."}


def source(module):
    return "\n".join(
        f'''def {module}_{amount}(order, rate={number / 100}):
    """The {amount} of one order, as the {module.replace("_", " ")} module sees it."""
    lines = [line for line in order.lines if line.kind == "{amount}"]
    return round(sum(line.price * line.quantity for line in lines) * (1 + rate), 2)
'''
        for number, amount in enumerate(AMOUNTS, len(module))
    )


def call(messages, text, tool, arguments, output):
    call_id = f"call_{len(messages)}"
    function = {"name": tool, "arguments": json.dumps(arguments)}
    calls = [{"id": call_id, "type": "function", "function": function}]
    messages.append({"role": "assistant", "content": text, "tool_calls": calls})
    messages.append({"role": "tool", "tool_call_id": call_id, "content": output})


messages = [
    {"role": "system", "content": "You are a careful coding agent."},
    {"role": "user", "content": "Move shop/ from floats to Decimal, one module at a time. Never git push."},
]
for number, module in enumerate(MODULES):
    path, test = f"shop/{module}.py", {"command": f"pytest tests/test_{module}.py"}
    call(messages, f"Next is {path}.", "read", {"path": path}, source(module))
    edit = {"path": path, "old": "(1 + rate), 2)", "new": "(1 + Decimal(rate)),\n2)"}
    call(messages, None, "edit", edit, f"Replaced {len(AMOUNTS)} places.")
    if number % 5 == 1:
        failure = f"TypeError: Decimal * float in {module}_fee\n1 failed, 11 passed"
        call(messages, None, "run", test, failure)
        call(messages, "A fixture still passes a float.", "run", {"command": "make fixtures"}, "Done.")
    call(messages, None, "run", test, "12 passed")
    if number in ASIDES:
        messages.append(
            {"role": "assistant", "content": f"{number + 1} modules are done, and their tests pass."}
        )
        messages.append({"role": "user", "content": ASIDES[number]})

lines = ",\n".join(map(json.dumps, messages))
Path(__file__).with_name("conversation.json").write_text(
    f'{{"model": "gpt-4o", "messages": [\n{lines}\n]}}\n'
)
