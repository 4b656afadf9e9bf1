"""One cell of a data row, however it was saved -> plain text, a list, or chat messages."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from infra.errors import UsageError

Message = dict[str, Any]
Turns = str | list[Message]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_MESSAGE_KEYS = {"from": "role", "value": "content"}  # ShareGPT's words
LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_SAVED_CHAT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.IGNORECASE | re.DOTALL)


def as_text(value: Any, column: str) -> str:
    """A string, a number as people write it, or a list of text parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float | Decimal) and value == value:
        return str(value).removesuffix(".0")  # a table with a gap holds 2 as 2.0
    if isinstance(value, list):
        return "".join(_part(part, column) for part in value)
    raise UsageError(f"`{column}` should be text, but is {reprlib.repr(value)}")


def as_list(value: Any, column: str) -> list[Any]:
    value = unfold(value)
    if not isinstance(value, list | tuple):
        raise UsageError(f"`{column}` should be a list, but is {reprlib.repr(value)}")
    return list(value)


def as_messages(value: Any, column: str) -> list[Message]:
    messages = [value] if isinstance(value, dict) else as_list(value, column)
    if not messages:
        raise UsageError(f"`{column}` holds no messages")
    return [_message(message, column) for message in messages]


def as_turns(value: Any, column: str) -> Turns:
    """Messages if the cell holds any, else text."""
    if isinstance(value, str):
        chat = unfold(value) if _SAVED_CHAT.match(value) else None
        is_chat = isinstance(chat, list) and all(map(_is_message, chat))
        return as_messages(chat, column) if is_chat else value
    if isinstance(value, list) and value and all(map(_is_part, value)):
        return as_text(value, column)
    if isinstance(value, list | tuple | dict):
        return as_messages(value, column)
    return as_text(value, column)


def unfold(value: Any) -> Any:
    """The list or dict that a table's cell spells as JSON or as Python; else the cell itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(*LITERAL_ERRORS):
            return literal(value)
    return value


def literal(text: str, make_dict: Callable[[Any], Any] = dict) -> Any:
    try:
        return json.loads(text.strip(), object_pairs_hook=make_dict)
    except json.JSONDecodeError:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            # pandas prints an array with line breaks for commas; repr puts none inside a string.
            return ast.literal_eval(text.strip().replace("}\n {", "}, {"))


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {}
    lowered = ((str(key).lower(), field) for key, field in value.items() if field is not None)
    return {_MESSAGE_KEYS.get(key, key): field for key, field in lowered}


def _is_message(value: Any) -> bool:
    fields = _fields(value)
    return "content" in fields and str(fields.get("role")).strip().lower() in _ROLES


def _is_part(value: Any) -> bool:
    fields = _fields(value)
    return "type" in fields and "role" not in fields


def _part(part: Any, column: str) -> str:
    text = _fields(part).get("text")
    if not isinstance(text, str):
        raise UsageError(f"`{column}` has a part that is not text: {reprlib.repr(part)}")
    return text


def _message(value: Any, column: str) -> Message:
    fields = _fields(value)
    if "role" not in fields or not ("content" in fields or "tool_calls" in fields):
        raise UsageError(
            f"`{column}` has {reprlib.repr(value)} where a message should be; "
            'write {"role": "user", "content": "..."}'
        )
    role = _ROLES.get(str(fields["role"]).strip().lower())
    if role is None:
        raise UsageError(
            f"`{column}` has the unknown role {reprlib.repr(fields['role'])}; "
            "use system, user, assistant or tool"
        )
    content = fields.get("content", "")
    if isinstance(content, list):
        content = "".join(p if isinstance(p, str) else _part(p, column) for p in content)
    return {**fields, "role": role, "content": as_text(content, column)}
