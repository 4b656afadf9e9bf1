"""Tool calls and tool lists, however they were saved -> the form that chat templates take.

Keys keep their order and objects their wrapping, since templates print them as they are.
"""

import reprlib
from typing import Any

from infra.errors import UsageError
from infra.rows.cells import as_list, unfold

Object = dict[str, Any]


class _Bare(Object):
    """A schema without OpenAI's wrapper, which also serves templates that ask `tool.function`."""

    type = "function"

    @property
    def function(self) -> Object:
        return {key: value for key, value in self.items() if key not in ("type", "id")}

    def __or__(self, other: Any) -> Any:
        return self.__class__({**self, **other})


class _BareCall(_Bare):
    @property
    def function(self) -> Object:
        return {"name": self["name"], "arguments": self.get("arguments", {})}


def as_calls(value: Any, column: str, wrap: bool = True) -> list[Object]:
    """One call or several, with `arguments` as a dict. `wrap` puts a bare one under `function`."""
    calls = []
    for call in _objects(value, column):
        function = unfold(call.get("function", call))
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UsageError(
                f"`{column}` has {reprlib.repr(call)} where a tool call should be; "
                'write {"name": "...", "arguments": {...}}'
            )
        function = _with_arguments(function, column)
        if "function" in call:
            function.setdefault("arguments", {})
            calls.append(call | {"type": "function", "function": function})
        elif wrap:
            ids = {"id": call["id"]} if "id" in call else {}
            calls.append(ids | {"type": "function", "function": _BareCall(function).function})
        else:
            calls.append(_BareCall(function))
    return calls


def _with_arguments(function: Object, column: str) -> Object:
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "")
    if not key:
        return dict(function)
    arguments = unfold(function[key] or {})
    if not isinstance(arguments, dict):
        raise UsageError(
            f"`{column}` calls {function['name']} with {reprlib.repr(function[key])}; "
            "give `arguments` as an object, or as the JSON text of one"
        )
    return function | {"arguments": arguments}


def as_tools(value: Any, column: str) -> list[Object]:
    """The schemas, with any JSON text in place of a list, a tool or its parameters unfolded."""
    tools = []
    for tool in _objects(value, column):
        function = unfold(tool.get("function", tool))
        if isinstance(function, dict) and "parameters" in function:
            function = function | {"parameters": unfold(function["parameters"])}
        if "function" in tool:
            tools.append(tool | {"function": function})
        else:
            tools.append(_Bare(function) if tool.get("type") in (None, "function") else function)
    return tools


def _objects(value: Any, column: str) -> list[Object]:
    value = unfold(value or [])
    if isinstance(value, str) and value.strip() in ("", "null"):
        return []
    items = [value] if isinstance(value, dict) else list(map(unfold, as_list(value, column)))
    for item in items:
        if not isinstance(item, dict):
            raise UsageError(f"`{column}` has {reprlib.repr(item)} where a JSON object should be")
    return items
