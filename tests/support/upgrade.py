"""The conversations in `fixtures/proxy-v1.db`, which the proxy of the first release stored."""

from support.users import User, examples, prose, said

UPSTREAM = "http://127.0.0.1:9"  # its address is part of the tenant; a mock transport stands in for it
WINDOW = 3_000
TURNS = 12


def noted(name):
    """An opening with a private note in it. Only user D's is stored."""
    return [*examples(6)[2:6], said("system", f"SECRET_{name}_note"), *examples(6)[6:], said("user", "hi")]


def users():
    alone = User("C", [said("user", f"Alone: {prose(20, 1)}")], None, echoes=False)
    return [alone, *(User(name, [*examples(5), said("user", "hi")], None, echoes=False) for name in "AB")]
