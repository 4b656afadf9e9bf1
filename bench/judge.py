"""Judge a run of the sentiment task with a classifier that had no part in training.

    python -m bench judge runs/ppo-...

For the first and last evaluation in samples.jsonl, it prints how many responses DistilBERT
(fine-tuned on SST-2) calls negative, and two signs that the text is still English: the initial
model's perplexity on the responses, and how many of them differ.
"""

import json
from pathlib import Path

import torch
import transformers
import tyro

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@torch.no_grad()
def main(run: Path, /) -> None:
    lines = map(json.loads, (run / "samples.jsonl").read_text().splitlines())
    samples = [line for line in lines if line["split"] == "eval"]
    judge = transformers.pipeline("text-classification", JUDGE)
    initial = json.loads((run / "config.json").read_text())["model"]
    model = transformers.AutoModelForCausalLM.from_pretrained(initial, dtype=torch.float32)

    for step in (samples[0]["step"], samples[-1]["step"]):
        rows = [sample for sample in samples if sample["step"] == step]
        verdicts = judge([row["prompt"] + row["response"] for row in rows])
        negative = sum(verdict["label"] == "NEGATIVE" for verdict in verdicts)
        losses = []
        for row in rows:
            ids = torch.tensor([row["prompt_ids"] + row["response_ids"]])
            labels = torch.tensor([[-100] * len(row["prompt_ids"]) + row["response_ids"]])
            losses.append(model(ids, labels=labels).loss)
        print(
            f"step {step}: {negative} of {len(rows)} negative, perplexity "
            f"{torch.stack(losses).mean().exp():.1f}, {len({r['response'] for r in rows})} distinct"
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
