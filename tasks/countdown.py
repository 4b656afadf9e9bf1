"""Countdown: reach a target with + - * / from given numbers, each used once.

    python grpo.py --data countdown
    python grpo.py --data countdown --reward countdown countdown:well_formed --reward-weights 1 0.1

A template for a task that generates its rows.
"""

import ast
import operator
import random
import re
from fractions import Fraction
from typing import Any

SETTINGS = {"max_new_tokens": 256, "stop": ("</answer>",)}

_EVAL_ROWS, _TRAIN_ROWS = 128, 4096
_LONGEST_ANSWER = 200  # characters; bounds the parser's time and depth
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def rows(split: str) -> list[dict[str, Any]]:
    """Both splits are cut from one list of distinct problems, so they never overlap."""
    rng = random.Random(0)
    problems: dict[tuple[int, ...], dict[str, Any]] = {}
    while len(problems) < _EVAL_ROWS + _TRAIN_ROWS:
        nums = [rng.randint(1, 25) for _ in range(rng.randint(3, 4))]
        solution = _combine(nums, rng)
        target = _value(solution, nums)
        if target is not None and target.denominator == 1 and 1 <= target <= 100:
            nums.sort()  # their order must not give the solution away
            row = {"nums": nums, "target": int(target), "solution": solution}
            row["completion"] = f"<answer>{solution}</answer>"  # for sft.py
            problems[(*nums, int(target))] = row
    made = [prepare(row) for row in problems.values()]
    return {"eval": made[:_EVAL_ROWS], "train": made[_EVAL_ROWS:]}[split]


def prepare(row: dict[str, Any]) -> dict[str, Any]:
    """Write the prompt of a row that has only `nums` and `target`."""
    if "prompt" in row or not {"nums", "target"} <= row.keys():
        return row
    question = (
        f"Make {row['target']} from the numbers {', '.join(map(str, row['nums']))}. Use each "
        "exactly once, with + - * / and brackets. End with your expression in answer tags, "
        "like <answer>(1 + 2) * 3</answer>."
    )
    return {**row, "prompt": [{"role": "user", "content": question}]}


def reward(
    completions: list[Any], nums: list[list[int]], target: list[int], **kwargs: Any
) -> list[float]:
    """1 if the last answer uses each number once and equals the target, else 0."""
    return [
        float(_value(_answer(completion), given) == Fraction(wanted))
        for completion, given, wanted in zip(completions, nums, target, strict=True)
    ]


def well_formed(completions: list[Any], nums: list[list[int]], **kwargs: Any) -> list[float]:
    """1 if the last answer uses each number once, whatever its value: a first rung to learn."""
    return [
        float(_value(_answer(completion), given) is not None)
        for completion, given in zip(completions, nums, strict=True)
    ]


def _combine(nums: list[int], rng: random.Random) -> str:
    """A random expression over all of `nums`, in their order."""
    if len(nums) == 1:
        return str(nums[0])
    cut = rng.randrange(1, len(nums))
    left, right = (
        f"({_combine(part, rng)})" if len(part) > 1 else str(part[0])
        for part in (nums[:cut], nums[cut:])
    )
    return f"{left} {rng.choice('+-*/')} {right}"


def _answer(completion: Any) -> str:
    """The text in the last answer tags, without a closing "= 24"."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    _, opened, answer = text.rpartition("</answer>")[0].rpartition("<answer>")
    expression, equals, result = answer.partition("=")
    return expression if opened and (not equals or result.strip().isdigit()) else ""


def _value(expression: str, nums: list[int]) -> Fraction | None:
    """The exact value; None unless this is plain arithmetic on exactly `nums`. Nothing is run."""
    expression = " ".join(expression.split())
    if len(expression) > _LONGEST_ANSWER or not re.fullmatch(r"[0-9+\-*/() ]+", expression):
        return None
    if sorted(map(int, re.findall("[0-9]+", expression))) != sorted(nums):
        return None
    try:
        return _compute(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        return None


def _compute(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_compute(node.left), _compute(node.right))
    raise SyntaxError("only + - * / between two numbers")
