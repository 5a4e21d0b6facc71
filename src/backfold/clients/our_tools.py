"""The names of the tools that backfold offers a model, and how clients spell them."""

from __future__ import annotations

RECALL_TOOL = "recall"
FOLD_TOOL = "fold_context"


def is_our_tool(name: str, tool: str) -> bool:
    """Whether a call's `name` means our `tool`. MCP clients put the server's name before the tool's."""
    return name == tool or name.endswith((f"backfold_{tool}", f"backfold__{tool}"))
