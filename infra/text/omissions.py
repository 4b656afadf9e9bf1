"""What a chat template leaves out of a row.

Templates trim, escape and reorder what they keep, so looking for the row's own text would mislead.
Instead each piece gets a mark of its own, the chat is written again, and the marks are looked for.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from infra.errors import UsageError
from infra.text.calls import Message, edited, function_of
from infra.text.replies import END_THINK, THINK, Renderer, Turn

_CALLS = "tool calls"
_TEXTS = {"assistant": "an assistant's text", "user": "a user's text", "tool": "a tool's result"}
# Content that some data sets keep on a message, and that few templates look for there.
_KEYS = ("tools", "functions", "image", "images", "audio", "video", "reasoning_details")
_TAG = re.compile(f"({THINK}|{END_THINK})")
_Mark = Callable[[str], str]  # what is to be marked -> its mark


class EmptiedReply(UsageError):
    """Training on it would teach the model to say nothing."""


def omitted(
    renderer: Renderer, messages: list[Message], turns: dict[int, Turn], text: str
) -> set[str]:
    """What is missing from a prompt's `text`, or from a chat with these trained `turns`."""
    if renderer.tokenizer.system_prompt and all(m["role"] != "system" for m in messages):
        messages = [{"role": "system", "content": renderer.tokenizer.system_prompt}, *messages]
        turns = {i + 1: turn for i, turn in turns.items()}
    homes = [turns[i].reply if i in turns else text for i in range(len(messages))]
    if not renderer.tools and all(map(_is_text_in, messages, homes)):
        return set()  # most rows, with no more rendering

    pieces: list[tuple[int, str, str]] = []  # the message, what of it, and the mark

    def marker(place: int) -> _Mark:
        def mark(what: str) -> str:
            pieces.append((place, what, f"Q7{len(pieces)}Q"))
            return pieces[-1][2]

        return mark

    marked = [_marked(message, marker(i)) for i, message in enumerate(messages)]
    tools = renderer.tools and [_renamed(tool, marker(-1)("tools")) for tool in renderer.tools]
    renderer = replace(renderer, tools=tools)
    again = {i: renderer.turn(marked[: i + 1]) for i in turns}
    seen = "".join(turn.text for turn in again.values()) or renderer.opening(marked)
    replies = {i: turn.reply for i, turn in again.items()}
    lost = [(i, what) for i, what, mark in pieces if mark not in replies.get(i, seen)]

    for i in turns:
        mine = [what for place, what in lost if place == i]
        if _CALLS in mine:
            raise UsageError(
                "the chat template writes no tool calls, so this reply's would not be trained; "
                "give --chat-template FILE one that does, such as Qwen2.5's or Llama 3.1's"
            )
        if mine and len(mine) == sum(place == i for place, _, _ in pieces):
            raise EmptiedReply("the chat template leaves nothing of a reply")
    earlier = "the reasoning of earlier turns"
    return {earlier if what == "reasoning" and i not in turns else what for i, what in lost}


def unread_keys(messages: list[Message], source: str) -> list[str]:
    """The messages' keys that hold content, and that a template's `source` never looks up."""
    given = (key for key in _KEYS if any(message.get(key) for message in messages))
    return [key for key in given if not re.search(rf"""[."']{key}\b""", source)]


def _is_text_in(message: Message, text: str) -> bool:
    only_text = message.keys() <= {"role", "content", "train"}
    return only_text and (message.get("content") or "").strip() in text


def _marked(message: Message, mark: _Mark) -> Message:
    message, content = dict(message), message.get("content") or ""
    # Texts and the tags between them, in turn. Templates cut replies at these.
    pieces = _TAG.split(content) if message["role"] == "assistant" else [content]
    for i in range(0, len(pieces), 2):
        if words := pieces[i].rstrip():
            is_thought = END_THINK in pieces[i:]
            what = "reasoning" if is_thought else _TEXTS.get(message["role"], "a system message")
            pieces[i] = words + mark(what) + pieces[i][len(words) :]
    if field := str(message.get("reasoning_content") or "").strip():
        field += mark("reasoning")
        message |= {
            k: field for k in ("reasoning_content", "reasoning", "thinking") if k in message
        }
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_renamed(call, mark(_CALLS)) for call in calls]
    return message | {"content": "".join(pieces)}


def _renamed(tool: Any, mark: str) -> Any:
    if not isinstance(tool, dict):
        return f"{tool}{mark}"
    # No longer than it was, if it is long: some templates limit a name's length.
    return edited(tool, name=str(function_of(tool).get("name", ""))[:32] + mark)
