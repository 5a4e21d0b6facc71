"""Blocks that make tools available from their place in the history onward."""

from __future__ import annotations

from typing import Any

from backfold.providers.plain import get, items

_HOLDERS = ("tool_result", "tool_search_tool_result", "tool_search_tool_search_result")


def loaded_by(block: Any) -> tuple[str, ...]:
    """The names of the tools that a block, an item or a list of them loads."""
    if isinstance(block, list):
        return tuple(name for inner in block for name in loaded_by(inner))
    kind = block.get("type") if isinstance(block, dict) else None
    if kind in _HOLDERS:
        return loaded_by(block.get("content") or block.get("tool_references"))
    if kind == "tool_reference":
        return (str(block["tool_name"]),) if block.get("tool_name") else ()
    if kind == "mcp_tool_listing":
        return names_of(block.get("tools"), f"{block.get('mcp_server_name')}.")
    return names_of(block.get("tools")) if kind == "tool_search_output" else ()


def names_of(tools: Any, prefix: str = "") -> tuple[str, ...]:
    """A tool in a namespace is named as `namespace.tool`."""
    names: list[str] = []
    for tool in items(tools):
        name = f"{prefix}{get(tool, 'name') or get(tool, 'function', 'name') or get(tool, 'type')}"
        names += names_of(get(tool, "tools"), f"{name}.") or [name]
    return tuple(names)
