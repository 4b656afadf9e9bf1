"""Sums that are too large to do unaided, and three tools to do them with.

    python grpo.py --data calculator

A template for a task with tools: each public function but `rows` and `reward` is one.
"""

import random
import re

from infra.text.schemas import tool_schema

SETTINGS = {
    "tools": __file__,
    "chat_template": "chatml-tools",  # SmolLM2's own has no place for tools
    "max_new_tokens": 96,
    "grpo": {"steps": 12, "batch_size": 6, "lr": 1e-5, "kl_coeff": 0.0, "eval_group_size": 2},
    "ppo": {"steps": 10, "batch_size": 24, "lr": 1e-5, "kl_coeff": 0.0, "critic_lr": 1e-4}
    | {"update_epochs": 1, "gae_lambda": 1.0},  # the call is many tokens before the reward
}


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return int(a) + int(b)  # a model may pass anything: nothing checks the type hints


def subtract(a: int, b: int) -> int:
    """Take b from a.

    Args:
        a: One.
        b: The other.
    """
    return int(a) - int(b)


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One.
        b: The other.
    """
    return int(a) * int(b)


_SIGNS = {"plus": add, "minus": subtract, "times": multiply}


def _worked(a: int, sign: str, b: int) -> list[dict]:
    tool, result = _SIGNS[sign].__name__, _SIGNS[sign](a, b)
    call = {"type": "function", "function": {"name": tool, "arguments": {"a": a, "b": b}}}
    return [
        {"role": "user", "content": f"What is {a} {sign} {b}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": tool, "content": str(result)},
        {"role": "assistant", "content": f"It is {result}."},
    ]


def rows(split: str) -> list[dict]:
    """Two worked problems come before each question. `completion` and `tools` are for sft.py."""
    examples = [*_worked(512, "plus", 377), *_worked(64, "times", 19)]
    tools, rng = list(map(tool_schema, _SIGNS.values())), random.Random(0)
    result = []
    for a in rng.sample(range(10_000, 100_000), 1072):  # no problem is in both splits
        question, *turns = _worked(a, rng.choice(list(_SIGNS)), rng.randrange(1000, 10_000))
        row = {"prompt": [*examples, question], "answer": turns[1]["content"]}
        result.append(row | {"completion": turns, "tools": tools})
    return result[:48] if split == "eval" else result[48:]


def reward(completions: list, answer: list[str], **columns: list) -> list[float]:
    """1 if the last number in the model's last turn is the answer."""
    numbers = [re.findall(r"-?\d+", turns[-1]["content"].replace(",", "")) for turns in completions]
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer, strict=True)]
