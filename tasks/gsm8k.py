"""GSM8K (Cobbe et al. 2021): grade-school word problems whose answer is one number.

    python grpo.py --data gsm8k
    python grpo.py --data gsm8k_train.jsonl.gz --task gsm8k --reward gsm8k:flexible

A template for a task whose rows are in files.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

FILES = {"train": "openai/gsm8k:main@train", "eval": "openai/gsm8k:main@test"}
SETTINGS = {"max_new_tokens": 256}

_INSTRUCTION = "Think step by step, then end with a line of the form `#### number`."
ANSWER_FORMAT = ("####", _INSTRUCTION)  # asked for in prompts that another task has prepared

# The look-behinds keep the dash of "10-12" and the last dot of "so...12" out of the number.
_NUMBER = r"(?:(?<![\w)])-)?(?:[0-9][0-9,]*(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
_ANYWHERE = re.compile(_NUMBER)
_MARKED = re.compile(
    r"""
    \#\#\#\# [ ]*+ (?:\*\*)? (?P<sign>[-−]?) (?:\\?[$€£][ ]?)?   # perhaps bold, or money
    (?P<number> -? (?: (?:\d{1,3}(?:,\d\d)*(?:,\d{3})+ | \d+) (?:\.\d+)? | \.\d+ ))
    (?P<more>  # which makes it something else, as in 18,5 or 18 000; 18/5 or 18-20; 18e3; 18½
        [.,]?\d | ,?[ ]++\d | [ ]*+ (?:[-−–+*/×÷^:x]|\\times) [ ]*+ [-$({]*\d
        | [eE][-+]?\d | [²³¼½¾]
    )?
    """,
    re.VERBOSE | re.ASCII,
)
# Unlike float a Decimal is exact, and unlike int it reads any length in linear time.
_Rule = Callable[[str], Decimal | None]


def prepare(row: dict[str, Any]) -> dict[str, Any]:
    """Add the format that `reward` wants to a question. Other rows stay as they are."""
    if not isinstance(row.get("question"), str):
        return row
    return {**row, "question": f"{row['question']}\n\n{_INSTRUCTION}"}


def reward(completions: list[Any], answer: list[Any], **kwargs: Any) -> list[float | None]:
    """1 if the last `#### number` is the answer, else 0. `$18` is 18, and `18/5` is no number."""
    return [_score(c, a, _marked) for c, a in zip(completions, answer, strict=True)]


def flexible(completions: list[Any], answer: list[Any], **kwargs: Any) -> list[float | None]:
    """1 if the last number anywhere is the answer, else 0."""
    return [_score(c, a, _anywhere) for c, a in zip(completions, answer, strict=True)]


def _score(completion: Any, answer: Any, rule: _Rule) -> float | None:
    if answer is None or answer == "":
        return None  # a row of another task
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return float(rule(text) == _target(answer, rule))


def _target(answer: Any, rule: _Rule) -> Decimal:
    """The answer is a bare number, or a worked solution."""
    if isinstance(answer, int | float):
        return Decimal(str(answer))
    text = str(answer).strip()
    bare = _ANYWHERE.fullmatch(text.removesuffix("."))
    for read in [_anywhere] if bare else [_marked, rule]:
        if (number := read(text)) is not None:
            return number
    raise ValueError(f"the answer {text[-80:]!r} is neither a number nor ends in `#### number`")


def _marked(text: str) -> Decimal | None:
    sign, number, more = (_MARKED.findall(text) or [("", "", "")])[-1]
    if more or not number or (sign and number[0] == "-"):
        return None
    return Decimal("-" * len(sign) + number.replace(",", ""))


def _anywhere(text: str) -> Decimal | None:
    found = _ANYWHERE.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None
