"""Sums and differences with a checked answer. The default task of grpo.py and distill.py."""

import random
import re

SETTINGS = {
    "max_new_tokens": 12,
    "grpo": {"steps": 30, "batch_size": 8, "lr": 1e-5, "kl_coeff": 0.01, "eval_group_size": 4},
    "ppo": {"steps": 60, "batch_size": 32, "lr": 1e-5, "kl_coeff": 0.01, "critic_lr": 1e-4},
    "distill": {"steps": 20, "batch_size": 16, "lr": 3e-5},
}


def rows(split: str) -> list[dict]:
    """A pair of numbers is held out with all its problems, so 3 + 5 cannot give 5 + 3 away."""
    pairs = [(a, b) for a in range(2, 30) for b in range(1, a)]
    random.Random(0).shuffle(pairs)
    result = []
    for a, b in pairs[:40] if split == "eval" else pairs[40:]:
        for question, answer in [
            (f"{a} + {b}", a + b),
            (f"{b} + {a}", a + b),
            (f"{a} - {b}", a - b),
        ]:
            prompt = [{"role": "user", "content": f"What is {question}?"}]
            result.append({"prompt": prompt, "answer": str(answer)})
    return result


def reward(completions: list, answer: list[str], **columns: list) -> list[float]:
    """1 if the last number in the response is the answer."""
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    numbers = [re.findall(r"(?:(?<!\d)-)?\d+(?:\.\d+)?", text) for text in texts]
    return [
        float(bool(found) and float(found[-1]) == float(right))
        for found, right in zip(numbers, answer, strict=True)
    ]
