"""The ways in which models write tool calls. Each reads a turn's text into content and calls.

A reader raises ValueError where a call is begun but not well formed. `read_calls` catches that.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Call = dict[str, Any]
Syntax = Callable[[str], tuple[str, list[Call]]]

_DEEPEST = 50  # levels of nesting in arguments, which are later copied and logged recursively
_SPACE = re.compile(r"\s*")
_LLAMA_START = re.compile(r'<\|python_tag\|>|(?=\{\s*(?:"type":\s*"function",\s*)?"name":)')
_MISTRAL_HEAD = re.compile(r"([\w.-]+)\s*(?:\[CALL_ID\]\s*(\w+)\s*)?\[ARGS\]")


class Reading(NamedTuple):
    content: str
    calls: list[Call]
    malformed: bool = False


def read_calls(text: str, syntax: Syntax) -> Reading:
    """If one call is malformed, the whole text is plain content."""
    try:
        return Reading(*syntax(text))
    except (ValueError, RecursionError):
        return Reading(text, [], malformed=True)


def _hermes(text: str) -> tuple[str, list[Call]]:
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>, as Qwen writes it too."""
    content, calls, at = "", [], 0
    while (start := text.find("<tool_call>", at)) >= 0:
        content += text[at:start].removesuffix("\n")
        value, at = _json_at(text, start + len("<tool_call>"))
        at = _past("</tool_call>", text, at)
        calls.append(_call(value, "arguments"))
    return content + text[at:], calls


def _llama(text: str) -> tuple[str, list[Call]]:
    """{"name": ..., "parameters": {...}}, which ends the turn."""
    found = _LLAMA_START.search(text)
    if not found or not (found[0] or '"parameters"' in text):
        return text, []
    value, end = _json_at(text, found.end())
    if end < len(text):
        raise ValueError("something follows the call")
    return text[: found.start()].strip(), [_call(value, "parameters")]


def _mistral(text: str) -> tuple[str, list[Call]]:
    """[TOOL_CALLS] before a JSON list of calls or, in later models, before each name[ARGS]{...}."""
    content, calls = text.partition("[TOOL_CALLS]")[0], []
    at = len(content)
    while at < len(text):
        at = _past("[TOOL_CALLS]", text, at)
        head = _MISTRAL_HEAD.match(text, at)
        value, at = _json_at(text, head.end() if head else at)
        values = [{"name": head[1], "id": head[2], "arguments": value}] if head else value
        if not values or not isinstance(values, list):
            raise ValueError("it is not a list of calls")
        calls += [_call(value, "arguments") | _id_of(value) for value in values]
    return content, calls


SYNTAXES: dict[str, Syntax] = {"Qwen and Hermes": _hermes, "Mistral": _mistral, "Llama 3": _llama}


def _call(value: Any, key: str) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("it has no name")
    arguments = value.get(key, {})
    if not isinstance(arguments, dict) or not _is_plain(arguments, _DEEPEST):
        raise ValueError("its arguments are no plain JSON object")
    json.dumps(value, ensure_ascii=False).encode()  # which raises at an escape such as \ud800
    if key not in value and value.keys() - {"name", "id", "type"}:
        raise ValueError("its arguments are under another key")
    return {"type": "function", "function": {"name": value["name"], "arguments": arguments}}


def _id_of(value: dict[str, Any]) -> Call:
    """The template writes an id back beside the result, so it must be no more than an id."""
    id_ = value.get("id")
    return {"id": id_} if isinstance(id_, str) and re.fullmatch("[a-zA-Z0-9]{9}", id_) else {}


def _is_plain(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return not isinstance(value, float) or math.isfinite(value)


def _json_at(text: str, at: int) -> tuple[Any, int]:
    """The value that begins there, and where the blank space after it ends."""
    value, end = json.JSONDecoder().raw_decode(text, _past("", text, at))
    return value, _past("", text, end)


def _past(word: str, text: str, at: int) -> int:
    """Where `word`, which must stand at that place, and any blank space after it end."""
    if not text.startswith(word, at):
        raise ValueError(f"{word} is missing")
    space = _SPACE.match(text, at + len(word))
    return space.end() if space else len(text)
