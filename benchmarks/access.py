"""The summaries that a conversation buys when its client changes text that a fold was made from.

    python benchmarks/access.py

Each client talks for 40 turns through a proxy with a window of 6,000 tokens: with no owner, and with one.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from common import print_table
from support.fronts import proxy, summaries
from support.provider import Provider
from support.users import User, faithful, said


def with_time(messages, turn):
    messages[0] = said("system", f"It is 12:{turn:02}.")


def changes_prompt(messages, turn):
    messages[0] = said("system", "Be brief." if turn < 25 else "Be very brief.")


def drops_reasoning(messages, turn):
    for message in messages if turn % 10 == 0 else ():
        message.pop("reasoning_content", None)
    if turn:
        messages[-2]["reasoning_content"] = "Thinking it over."


CLIENTS = {
    "only appends": lambda messages, turn: None,
    "has the time in its system prompt": with_time,
    "changes its system prompt once": changes_prompt,
    "drops old reasoning every ten turns": drops_reasoning,
}


def bought(change, headers):
    with Provider(reply=faithful) as provider, proxy(provider.url, window=6_000) as client:
        client.headers.update(headers)
        user = User("A", [said("system", "Be brief."), said("user", "hi")], provider)
        for turn in range(40):
            change(user.messages, turn)
            user.talk(client, 1)
    return len(summaries(provider))


if __name__ == "__main__":
    rows = [
        (name, bought(one, {}), bought(one, {"x-backfold-owner": "ann"})) for name, one in CLIENTS.items()
    ]
    print_table(["the client", "summary calls with no owner", "with an owner"], rows)
