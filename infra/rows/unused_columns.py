"""Columns that look meant for the model or the loss, but that a row's shape does not read."""

import functools
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from infra.errors import UsageError
from infra.rows.messages import Turns, as_turns

_PROMPTS = "prompt|question|instruction|query|problem|input|context|messages|conversation"
_ALL = ("prompts", "demonstrations", "pairs", "labelled")
# How a name ends -> the column of ours that it may be, and the kinds of rows that it matters to.
_LOOKS = {
    "system(_prompt|_message|_instruction)?": ("system", _ALL),
    _PROMPTS: ("prompt", _ALL),
    "(?<!rejected_)(response|completion|output|reply)": ("completion", ("demonstrations",)),
    "reasoning|thinking|cot|rationale": ("", ("demonstrations",)),
    "history": ("history", _ALL),
    "tools|functions": ("tools", _ALL),
    r"win_?rate(_\w+)?|chosen_prob\w*": ("chosen_win_rate", ("pairs",)),
    "^(sample_|loss_)?weight|^loss_mask|^margin": ("", _ALL[1:]),
    "^(image|video|audio|document)": ("", _ALL),
}


def unused_columns(
    columns: dict[str, Any], standard: Collection[str], kind: str, used: list[Turns], guessed: bool
) -> list[str]:
    """Notes on them. `used` has the prompt first; `guessed` says it is what a pair's texts share.

    A guessed prompt beside a column that looks like the real one is refused.
    """
    notes = []
    for name, ours in _unread(columns, standard, kind, used):
        if ours == "prompt" and "instruction" in columns and not columns.get("input"):
            ours = "input"
        fix = f"--columns {shlex.quote(f'{ours}={name}')} reads it, and " * (ours not in ("", name))
        fix += f"--columns {shlex.quote(f'{name}=')} ignores it"
        if guessed and ours == "prompt":
            raise UsageError(f"the pair has no `prompt`, but `{name}` looks like one; {fix}")
        notes.append(f"read without their column `{name}` ({fix})")
    if guessed:
        others = [
            f"`{name}`"
            for name, value in columns.items()
            if (name == "text" or name not in standard)
            and isinstance(value, str | list)
            and not _is_among(value, used)
        ]
        if others or not used[0]:
            among = f", such as {' or '.join(others)}" * bool(others)
            notes.append(f"read with no prompt column (--columns prompt=NAME names one{among})")
    return notes


def _unread(
    columns: dict[str, Any], standard: Collection[str], kind: str, used: list[Turns]
) -> Iterator[tuple[str, str]]:
    """Each column that looks meant, with the name that would have it read; "" if there is none."""
    for name, value in columns.items():
        ours = _meant_as(name, kind)
        if ours is None or name == "completions" or value in ("", [], {}, "[]"):
            continue
        if name not in standard and any(columns.get(other) == value for other in standard):
            continue  # --columns has copied it
        if ours in ("system", "prompt", "completion") or (isinstance(value, str) and not ours):
            is_read = isinstance(value, int | float) or _is_among(value, used)
        elif name in ("win_rate_1", "win_rate_2"):
            is_read = "output_1" in columns
        else:
            is_read = name in standard and (name != "history" or isinstance(used[0], list))
        if not is_read:
            yield name, ours


@functools.lru_cache(4096)
def _meant_as(name: str, kind: str) -> str | None:
    """`Prompt Text` and `userPrompt` look like prompts, and `prompt_id` does not."""
    words = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name.replace("CoT", "cot")))
    for ending, (ours, kinds) in _LOOKS.items():
        if re.search(rf"(^|_)({ending})s?(_text|_str|_content|_body)?$", words.lower()):
            return ours if kind in kinds else None
    return None


def _is_among(value: Any, used: list[Turns]) -> bool:
    """Whether the text is there; of a chat, the first after the system's; of a list, any."""
    with suppress(UsageError):
        wanted = as_turns(value, "")
        if isinstance(wanted, list):
            wanted = next((m["content"] for m in wanted if m["role"] != "system"), "")
        return wanted.strip() in "".join(map(_text, used))
    return isinstance(value, list) and any(_is_among(item, used) for item in value)


def _text(turns: Turns) -> str:
    if isinstance(turns, str):
        return turns
    return "".join(f"{turn.get('reasoning_content', '')}{turn['content']}" for turn in turns)
