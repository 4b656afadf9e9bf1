"""Split a run's gain on the arithmetic task into format and arithmetic.

    python -m bench format-or-arithmetic runs/grpo-...

Format: the share of held-out responses that end by themselves, with a number in them.
Arithmetic: each model's probability of the right number once `12 + 7 = ` has been written for it.
"""

import json
import re
from pathlib import Path

import torch
import transformers
import tyro

from tasks.arithmetic import rows


@torch.no_grad()
def forced_accuracy(name: str) -> tuple[float, float]:
    """How often the answer's digits and no more are written: at temperature 1, and greedily."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    digits = [i for token, i in tokenizer.get_vocab().items() if token[0].isdigit()]
    chances, greedy = [], []
    for row in rows("eval"):
        chat = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, tokenize=False
        )
        text = f"{chat}{re.findall(r'[0-9]+ . [0-9]+', row['prompt'][0]['content'])[0]} = "
        start, ids = len(tokenizer.encode(text)), tokenizer.encode(text + row["answer"])
        output = model(torch.tensor([ids]), logits_to_keep=len(ids) - start + 1)
        probs = output.logits[0].softmax(dim=-1)
        right = probs[range(len(ids) - start), ids[start:]].prod()
        chances.append(right * (1 - probs[-1, digits].sum()))
        *best, after = probs.argmax(dim=-1).tolist()
        greedy.append(best == ids[start:] and after not in digits)
    return torch.stack(chances).mean().item(), sum(greedy) / len(greedy)


def main(run: Path, /) -> None:
    lines = map(json.loads, (run / "samples.jsonl").read_text().splitlines())
    samples = [line for line in lines if line["split"] == "eval"]
    initial = json.loads((run / "config.json").read_text())["model"]
    end = transformers.AutoTokenizer.from_pretrained(initial).eos_token_id
    for step, model in [(samples[0]["step"], initial), (samples[-1]["step"], str(run / "final"))]:
        held = [sample for sample in samples if sample["step"] == step]
        formed = [
            s for s in held if s["response_ids"][-1] == end and re.search(r"\d", s["response"])
        ]
        sampled, greedy = forced_accuracy(model)
        print(
            f"step {step}: {sum(s['reward'] for s in held) / len(held):.1%} right; "
            f"{len(formed) / len(held):.1%} end with a number in them, and of those "
            f"{sum(s['reward'] for s in formed) / max(len(formed), 1):.1%} are right; "
            f"given the format, {sampled:.1%} are right, or {greedy:.1%} greedily"
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
