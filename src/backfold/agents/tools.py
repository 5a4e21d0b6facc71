"""What a tool is, and how a model's call of one is answered."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from backfold import Session
from backfold.providers.plain import Json
from backfold.providers.replies import ToolCall


class ToolError(Exception):
    """The model's mistake, so the model is told."""


@dataclass(frozen=True)
class Parameter:
    description: str
    type: type[str | int] = str
    required: bool = True
    choices: tuple[str, ...] = ()

    @property
    def schema(self) -> Json:
        schema: Json = {"type": "integer" if self.type is int else "string", "description": self.description}
        return schema | ({"enum": list(self.choices)} if self.choices else {})

    def read(self, name: str, value: object) -> object:
        if self.type is int and isinstance(value, str | float) and str(value).removesuffix(".0").isdecimal():
            value = int(str(value).removesuffix(".0")[:18])
        if type(value) is not self.type:
            raise ToolError(f"{name} must be {'a whole number' if self.type is int else 'a string'}")
        return value


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Parameter]
    run: Callable[..., Awaitable[str]]

    @property
    def schema(self) -> Json:
        properties = {name: one.schema for name, one in self.parameters.items()}
        required = [name for name, one in self.parameters.items() if one.required]
        return {"type": "object", "properties": properties, "required": required}


async def run_call(call: ToolCall, tools: Sequence[Tool], session: Session) -> str:
    try:
        if call.name == "recall":
            return await session.arecall(str(Parameter("").read("query", call.arguments.get("query"))))
        tool = next((tool for tool in tools if tool.name == call.name), None)
        if tool is None:
            raise ToolError(f"there is no tool named {call.name!r:.100}")
        arguments = {
            name: parameter.read(name, call.arguments.get(name))
            for name, parameter in tool.parameters.items()
            if parameter.required or call.arguments.get(name) is not None
        }
        return await tool.run(**arguments)
    except ToolError as error:
        return f"Error: {error}."
    except OSError as error:
        return f"Error: {error.strerror}."
