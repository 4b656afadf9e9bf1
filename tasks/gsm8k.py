"""GSM8K (Cobbe et al. 2021): grade-school word problems whose answer is one number.

    python grpo.py --data gsm8k
    python grpo.py --data gsm8k_train.jsonl.gz --task gsm8k --reward gsm8k:flexible

A template for a task whose rows are in files.
"""

import re
from decimal import Decimal
from typing import Any

FILES = {"train": "openai/gsm8k:main@train", "eval": "openai/gsm8k:main@test"}
SETTINGS = {"max_new_tokens": 256}

_INSTRUCTION = "Think step by step, then end with a line of the form `#### number`."
# The look-behinds keep the dash of "10-12" and the last dot of "so...12" out of the number.
_NUMBER = r"(?:(?<![\w)])-)?(?:[0-9][0-9,]*(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
_ANYWHERE, _MARKED = re.compile(_NUMBER), re.compile(rf"#### *({_NUMBER})")


def prepare(row: dict[str, Any]) -> dict[str, Any]:
    """Add the format that `reward` wants to a question. Other rows stay as they are."""
    if not isinstance(row.get("question"), str):
        return row
    return {**row, "question": f"{row['question']}\n\n{_INSTRUCTION}"}


def reward(completions: list[Any], answer: list[Any], **kwargs: Any) -> list[float | None]:
    """1 if the last `#### number` is the answer, else 0."""
    return [_score(c, a, _MARKED) for c, a in zip(completions, answer, strict=True)]


def flexible(completions: list[Any], answer: list[Any], **kwargs: Any) -> list[float | None]:
    """1 if the last number anywhere is the answer, else 0."""
    return [_score(c, a, _ANYWHERE) for c, a in zip(completions, answer, strict=True)]


def _score(completion: Any, answer: Any, rule: re.Pattern[str]) -> float | None:
    if answer is None or answer == "":
        return None  # a row of another task
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return float(_last(rule, text) == _target(answer, rule))


def _target(answer: Any, rule: re.Pattern[str]) -> Decimal:
    """The answer is a bare number, or a worked solution."""
    if isinstance(answer, int | float):
        return Decimal(str(answer))
    text = str(answer).strip()
    bare = _ANYWHERE.fullmatch(text.removesuffix("."))
    for pattern in [_ANYWHERE] if bare else [_MARKED, rule]:
        if (number := _last(pattern, text)) is not None:
            return number
    raise ValueError(f"the answer {text[-80:]!r} is neither a number nor ends in `#### number`")


def _last(pattern: re.Pattern[str], text: str) -> Decimal | None:
    """As a Decimal, which unlike float is exact, and unlike int reads any length in linear time."""
    found = pattern.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None
