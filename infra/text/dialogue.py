"""An episode's turns: sampled ids -> a message, and new messages -> the ids that follow them.

Sampled ids are never encoded again. What comes after them is cut from a stand-in chat, so it does
not matter whether a template rewrites earlier turns.
"""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from infra.errors import UsageError
from infra.text.call_syntax import SYNTAXES, Syntax, read_calls
from infra.text.calls import Message, edited
from infra.text.replies import END_THINK, THINK, Renderer, extended, rewrites
from infra.text.template_files import CHATML_TOOLS
from infra.text.tokenizer import Tokenizer

_HERE = "TURN7ENDS"
_WALL = "\0"  # merges with nothing, and takes the space that some tokenizers put before a text
_QUESTION = {"role": "user", "content": "Question"}


@dataclass(frozen=True)
class Dialogue:
    """A chat template with one row's tools and variables."""

    renderer: Renderer
    syntax: Syntax | None  # None without tools

    def opening(self, messages: list[Message], observation: str = "") -> list[int]:
        """The ids of a prompt, with an environment's text after its last message."""
        text = _Text(self.renderer.tokenizer, [*messages, observation])
        chat = extended(messages, text.defused(observation))
        return text.ids(self.renderer.opening(chat))

    def read(self, chat: list[Message], ids: list[int]) -> tuple[Message, bool]:
        """The message in the `ids` that were sampled after `chat`, and if a call is malformed."""
        tokenizer = self.renderer.tokenizer
        ids = ids[:-1] if ids[-1] in tokenizer.end_ids else ids
        message: Message = {"role": "assistant", "content": tokenizer.decode(ids)}
        if self.syntax is None:
            return message, False
        prefill = chat[-1]["content"] if chat[-1]["role"] == "assistant" else ""
        text, thought = prefill + tokenizer.decode(ids, skip_special=False), ""
        if self._opens_thought or text.lstrip().startswith(THINK):
            thought, end, text = text.partition(END_THINK)  # a call only thought of is not made
            thought += end
        content, calls, malformed = read_calls(text, self.syntax)
        if calls:
            content = tokenizer.control_pattern.sub("", (thought + content).removeprefix(prefill))
            message |= {"content": content, "tool_calls": calls}
        return message, malformed

    @functools.cached_property
    def _opens_thought(self) -> bool:
        return self.renderer.opening([_QUESTION]).rstrip().endswith(THINK)

    def between(self, said: Message, last: int, news: list[Message], room: int) -> list[int] | None:
        """The ids from the `last` sampled one, through the `news` that answer what was `said`, to
        the model's next turn. None if there are more than `room`."""
        tokenizer = self.renderer.tokenizer
        if sum(len(new["content"]) for new in news) > room * tokenizer.longest_token:
            return None  # without tokenising a megabyte to find that out
        text = _Text(tokenizer, news)
        stand_in: Message = {"role": "assistant", "content": _HERE}
        if calls := said.get("tool_calls"):
            names = (text.defused(new["name"]) for new in news)
            calls = [edited(call, name=next(names), arguments={_HERE: 0}) for call in calls]
            stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
        news = [{key: text.defused(value) for key, value in new.items()} for new in news]
        _, found, rest = self.renderer.render([_QUESTION, stand_in, *news], True).rpartition(_HERE)
        closer = tokenizer.closer_pattern.search(rest)
        if not found or (calls and not closer):
            raise rewrites("an assistant's turn")
        if closer and (calls or not rest[: closer.start()].strip()):
            ids = text.ids(rest[closer.start() :], follows=True)
            ids = ids[1:] if last in tokenizer.end_ids and ids[0] in tokenizer.end_ids else ids
        else:
            ids = text.ids(rest, follows=True)
        return ids if len(ids) <= room else None


def valid_text(text: str) -> str:
    """With no lone surrogate, such as a file's name may hold, and no tokenizer takes."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def find_syntax(tokenizer: Tokenizer, tools: list[Any]) -> Syntax:
    """The one that reads back a call which the template has written."""
    renderer, name = Renderer(tokenizer, tools, {}), tools[0]["function"]["name"]
    function = {"name": name, "arguments": {"key": "V7"}}
    calls = [{"type": "function", "function": function}]
    call = {"role": "assistant", "content": "", "tool_calls": calls}
    result = {"role": "tool", "name": name, "content": "R7"}
    written = ""
    with suppress(UsageError):
        shows_tools = renderer.opening([_QUESTION]) != tokenizer.render([_QUESTION], True)
        if shows_tools and "R7" in renderer.render([_QUESTION, call, result], True):
            written = renderer.turn([_QUESTION, call]).reply
    for syntax in SYNTAXES.values():
        if [found["function"] for found in read_calls(written, syntax).calls] == [function]:
            return syntax
    fault = "cannot show tools, a call and its result"
    if "V7" in written:
        fault = f"writes calls as {written!r}, and not as {', '.join(SYNTAXES)} do"
    is_chatml = tokenizer.control_pattern.fullmatch("<|im_start|>")
    fix = f"--chat-template {CHATML_TOOLS}" if is_chatml else "another with --chat-template FILE"
    raise UsageError(f"the chat template of {tokenizer.name} {fault}; give {fix}")


class _Text:
    """Keeps a marker such as <|im_end|> in a tool's text from becoming that token.

    A seam goes inside each marker before the template sees it. The two sides are encoded apart.
    """

    def __init__(self, tokenizer: Tokenizer, everything: object) -> None:
        self._tokenizer = tokenizer
        longest = max(map(len, re.findall("SEAM(7*)", ascii(everything))), default=0)
        self._seam = "SEAM" + "7" * (longest + 1) + "X"  # which is in none of it

    def defused(self, text: str) -> str:
        text = valid_text(text)
        tokens = zip(*self._tokenizer.encode_spans(text, add_special=False), strict=True)
        # A marker may take in the blank space around it.
        markers = (span for id_, span in tokens if id_ in self._tokenizer.marker_ids)
        starts = [end - len(text[start:end].lstrip()) for start, end in markers]
        cuts = sorted(at + 1 for at in [*starts, *(m.start() for m in re.finditer(_HERE, text))])
        return self._seam.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def ids(self, text: str, follows: bool = False) -> list[int]:
        """With `follows`, the text comes after other tokens."""
        tokenizer, ids = self._tokenizer, list[int]()
        for number, piece in enumerate(text.split(self._seam)):
            if number or (follows and not tokenizer.control_pattern.match(piece)):
                tokens = zip(*tokenizer.encode_spans(_WALL + piece, False), strict=True)
                ids += [id_ for id_, (_, end) in tokens if end > len(_WALL)]
            else:
                ids += tokenizer.encode(piece, not follows and not tokenizer.has_template)
        return ids
