"""One cell of a data row, however it was saved -> plain text, or chat messages."""

import json
import re
import reprlib
from decimal import Decimal
from typing import Any

from infra.errors import UsageError
from infra.rows.cells import as_list, unfold
from infra.rows.masks import flags
from infra.rows.tool_calls import as_calls
from infra.text.chat import JsonText

Message = dict[str, Any]
Turns = str | list[Message]

_CALLS = ("function_call", "tool_call", "tool_calls")  # as a role, a key or a part's type
_RESULTS = ("observation", "observations", "function", "function_response", "tool_response")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLS), "assistant"),
    **dict.fromkeys(_RESULTS, "tool"),
}
_CALL_TYPES = (*_CALLS, "tool_use")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking")  # as a key or a part's type
_MESSAGE_KEYS = {"from": "role", "value": "content"}  # ShareGPT's words
_SAVED_CHAT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.IGNORECASE | re.DOTALL)


def as_text(value: Any, column: str) -> str:
    """A string, a number as people write it, a list of one of those, or a list of text parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float | Decimal) and value == value:
        return str(value).removesuffix(".0")  # a table with a gap holds 2 as 2.0
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_part(part, _TEXT_TYPES, column) for part in value)
    if isinstance(value, list) and len(value) == 1:
        return as_text(value[0], column)
    raise UsageError(f"`{column}` should be one text, but is {reprlib.repr(value)}")


def as_messages(value: Any, column: str) -> list[Message]:
    value = unfold(value)
    chat: list[Message] = []
    for given in [value] if isinstance(value, dict) else map(unfold, as_list(value, column)):
        message = _message(given, column)
        # ms-swift writes a reply's text and each of its calls as messages of their own.
        adds_calls = "tool_calls" in message and _role(_fields(given)) in _CALLS
        if adds_calls and not message["content"] and chat and chat[-1]["role"] == "assistant":
            calls = chat[-1].get("tool_calls", []) + message["tool_calls"]
            masks = (flags(chat[-1]) or [1]) + (flags(message) or [1])
            chat[-1] |= {"tool_calls": calls} | ({"loss_mask": masks} if 0 in masks else {})
        else:
            chat.append(message)
    if not chat:
        raise UsageError(f"`{column}` holds no messages")
    return chat


def as_turns(value: Any, column: str) -> Turns:
    """Messages if the cell holds any, else text."""
    if isinstance(value, str):
        chat = unfold(value) if _SAVED_CHAT.match(value) else None
        is_chat = isinstance(chat, list) and all(map(_is_message, chat))
        return as_messages(chat, column) if is_chat else value
    if not isinstance(value, list | tuple):
        return as_messages(value, column) if isinstance(value, dict) else as_text(value, column)
    if not value or any("role" in _fields(item) or _is_message(unfold(item)) for item in value):
        return as_messages(value, column)
    if len(value) == 1 and not isinstance(value[0], dict):
        return as_turns(value[0], column)
    return as_text(value, column)


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {}
    lowered = ((str(key).lower(), field) for key, field in value.items() if field is not None)
    return {_MESSAGE_KEYS.get(key, key): field for key, field in lowered}


def _role(fields: dict[str, Any]) -> str:
    return str(fields.get("role")).strip().lower()


def _is_message(value: Any) -> bool:
    fields = _fields(value)
    return _role(fields) in _ROLES and not fields.keys().isdisjoint(("content", *_CALLS))


def _message(value: Any, column: str) -> Message:
    fields = _fields(value)
    role = _ROLES.get(_role(fields))
    if "parts" in fields and "content" not in fields:  # Gemini's word
        fields["content"] = fields.pop("parts")
    if role == "tool" and value.get("content", "") is None:
        fields["content"] = JsonText("null")
    if "role" not in fields or fields.keys().isdisjoint(("content", "refusal", *_CALLS)):
        raise UsageError(
            f"`{column}` has {reprlib.repr(value)} where a message should be; "
            'write {"role": "user", "content": "..."}'
        )
    if role is None:
        raise UsageError(
            f"`{column}` has the unknown role {reprlib.repr(fields['role'])}; "
            "use system, user, assistant or tool"
        )
    content = fields.get("content", "")
    if content in ("", []):
        content = fields.get("refusal", content)
    message = {**fields, "role": role, "content": content}
    for key in filter(fields.__contains__, _CALLS):
        if calls := as_calls(message.pop(key), column, wrap=key != "tool_calls"):
            message["tool_calls"] = calls
    for key in ("reasoning_content", *_REASONING):  # the key stays: some templates read that one
        if isinstance(pieces := message.get(key), list):
            message[key] = "".join(
                _part(p, _REASONING, column) if isinstance(p, dict) else as_text(p, column)
                for p in pieces
            )
        if message.get(key) and isinstance(message[key], str):
            message.setdefault("reasoning_content", message[key])

    if _role(fields) in _CALLS:
        message |= _calls_in(content, column)
    elif role in ("tool", "ipython") and _is_data(content):
        message["content"] = JsonText(json.dumps(content, ensure_ascii=False, default=str))
    elif isinstance(content, list):
        message |= _parts(message, column)
    return {**message, "content": as_text(message["content"], column)}


def _calls_in(content: Any, column: str) -> Message:
    """A turn that is a call in JSON, perhaps after reasoning. In another syntax it stays text."""
    thought = end = ""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, end, content = content.partition("</think>")
    calls = unfold(content)
    objects = calls if isinstance(calls, list) else [calls]
    if not objects or not all(isinstance(unfold(call), dict) for call in objects):
        return {}
    return {"content": thought + end, "tool_calls": as_calls(calls, column)}


def _is_data(result: Any) -> bool:
    """Whether a tool returned a structure or a number, rather than a text or its parts."""
    if not isinstance(result, list):
        return isinstance(result, dict | int | float) and not isinstance(result, bool)
    is_one_text = len(result) == 1 and isinstance(result[0], str)
    types = [_fields(part).get("type") for part in result]
    return not is_one_text and not (types and all(kind in _TEXT_TYPES for kind in types))


def _parts(message: Message, column: str) -> Message:
    """The text, the reasoning, the calls and the masks among a message's parts."""
    found: Message = {"content": ""}
    masks = []
    for part in message["content"]:
        fields = _fields(part)
        masks += flags(fields) or [1]
        if fields.get("type") in _CALL_TYPES:
            calls = as_calls(fields.get("content", part), column)
            found["tool_calls"] = [*(message | found).get("tool_calls", ()), *calls]
        elif fields.get("type") in _REASONING:
            reasoning = _part(part, _REASONING, column)
            found["reasoning_content"] = found.get("reasoning_content", "") + reasoning
        else:
            found["content"] += part if isinstance(part, str) else _part(part, _TEXT_TYPES, column)
    return found | ({"loss_mask": masks} if 0 in masks else {})


def _part(part: Any, types: tuple[str, ...], column: str) -> str:
    """A part has its text under `text`, under `value` or `content`, or under its type's name."""
    fields = _fields(part)
    keys = ["text", "content", fields["type"]] if fields.get("type") in types else ["text"]
    for key in keys:
        if isinstance(fields.get(key), str):
            return fields[key]
    raise UsageError(f"`{column}` has a part that is not text: {reprlib.repr(part)}")
