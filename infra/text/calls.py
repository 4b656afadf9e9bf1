"""Tool calls in the form that a chat template takes. Rows hold them in transformers' form."""

import hashlib
import json
from typing import Any, NamedTuple

Message = dict[str, Any]


class CallForm(NamedTuple):
    text_arguments: bool = False  # the template joins `arguments` to other text
    no_content: bool = False  # it writes calls only where `content` is null, as R1's does

    def apply(self, message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        calls = message["tool_calls"]
        if self.text_arguments:
            calls = [edited(call, arguments=_text(call)) for call in calls]
        return message | {"tool_calls": calls} | ({"content": None} if self.no_content else {})


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a call or a tool that has its name."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def edited(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | (fields if function is call else {"function": function | fields})


def _text(call: dict[str, Any]) -> str:
    arguments = function_of(call).get("arguments", {})
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def with_ids(messages: list[Message]) -> list[Message]:
    """Give calls and their results the ids of nine characters that Mistral's templates demand."""
    result: list[Message] = []
    waiting: list[str] = []  # a result with no id answers the oldest of these
    for i, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [_nine(call.get("id") or (i, j, call)) for j, call in enumerate(calls)]
            calls = [call | {"id": id_} for call, id_ in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            id_ = _nine(message.get("tool_call_id") or next(iter(waiting), i))
            waiting = [other for other in waiting if other != id_]
            message = message | {"tool_call_id": id_}
        result.append(message)
    return result


def _nine(key: Any) -> str:
    fits = isinstance(key, str) and len(key) == 9
    return key if fits else hashlib.sha256(ascii(key).encode()).hexdigest()[:9]
