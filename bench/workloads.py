"""The work that is timed: rows with exact token counts, and the models that go with them."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from infra.accel.compute import Compute
from infra.hf.export import export
from infra.hf.weights import check_model, load_scalar
from infra.storage.model_files import ModelFiles
from infra.text.tokenizer import Tokenizer, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD = Path(__file__).resolve().with_name("cheap_reward.py")
_WORDS = "the of and to in is that for it as with was on be by at this from or an they which"

# One step's tokens. Per prompt: its length, and the length of each of its responses.
Lengths = list[tuple[int, list[int]]]


@dataclass(frozen=True)
class Workload:
    script: Literal["grpo", "dpo", "ppo", "distill"]
    lengths: Lengths  # with `stop_one_in`, the responses' are upper limits
    kl_coeff: float = 0.04
    # One token in this many ends a response. Sampling is then so hot that all tokens are equally
    # likely, which gives every model the same geometric distribution of lengths.
    stop_one_in: int | None = None
    peer_micro_batch: int | None = None  # on a CPU; by default the whole step
    preamble: int = 0  # of each prompt's tokens, those that all of a step's have in common
    places: int | None = None  # responses at a time. Such a workload only generates.
    beside_trl: bool = True

    @property
    def group_size(self) -> int:
        return len(self.lengths[0][1])

    @property
    def new_tokens(self) -> int:
        return max(self.lengths[0][1])

    @property
    def temperature(self) -> float:
        return 1e4 if self.stop_one_in else 1.0


def groups(prompts: int, prompt_len: int, group_size: int, new_tokens: int) -> Lengths:
    return [(prompt_len, [new_tokens] * group_size)] * prompts


WORKLOADS = {
    # Four rows at a time, TRL is no slower than with all 16, and needs about half the memory.
    "grpo": Workload("grpo", groups(2, 128, 8, 32), peer_micro_batch=4),
    # TRL pads a micro-batch to its longest row, so uneven rows are fastest a few at a time.
    "dpo": Workload(
        "dpo",
        [(128, [16, 64]), (128, [128, 80]), (128, [48, 112]), (128, [96, 32])],
        peer_micro_batch=1,
    ),
    "ppo": Workload(
        "ppo",
        [(32 + round(i * 32 / 15), [32]) for i in range(16)],
        kl_coeff=0.05,
        peer_micro_batch=4,
    ),
    "grpo-long": Workload("grpo", groups(2, 32, 8, 256), stop_one_in=96, peer_micro_batch=4),
    "grpo-preamble": Workload("grpo", groups(8, 432, 4, 32), peer_micro_batch=2, preamble=400),
    "grpo-prompt": Workload("grpo", groups(1, 2000, 8, 32), beside_trl=False),
    "generation": Workload(
        "grpo", groups(32, 16, 8, 192), 0.0, stop_one_in=32, places=32, beside_trl=False
    ),
}
WorkName = Literal["grpo", "dpo", "ppo", "grpo-long", "grpo-preamble", "grpo-prompt", "generation"]


def local_model(name: str) -> str:
    """The model's folder, fetched now so that no timed process waits for a network."""
    check_model(name, "lm")
    load_tokenizer(name)
    config = ModelFiles(name).find("config.json")
    assert config is not None
    return str(config.absolute().parent)


def make_rows(work: Workload, tokenizer: Tokenizer, steps: int) -> list[dict[str, str]]:
    """New text for each step, so that no cache helps, with the same lengths in every step."""

    def one_token(piece: str) -> bool:
        return len(tokenizer.encode(piece * 3)) == len(tokenizer.encode(piece)) + 2

    words = [f" {word}" for word in _WORDS.split() if one_token(f" {word}")]
    pieces, rng = words or list("abcdefghijklmnopqrstuvwxyz"), random.Random(0)
    opening = len(tokenizer.encode(pieces[0])) - 1  # such as a BOS

    def text(tokens: int) -> str:
        return "".join(rng.choices(pieces, k=tokens))

    rows, preamble = [], text(work.preamble)
    # TRL's PPO always shuffles, so only a data set of one batch gives both sides the same rows.
    for prompt, responses in work.lengths * (1 if work.script == "ppo" else steps):
        rows.append({"prompt": preamble + text(prompt - work.preamble - opening)})
        if work.script == "dpo":  # both sides add an end token
            rows[-1] |= {"chosen": text(responses[0] - 1), "rejected": text(responses[1] - 1)}
    return rows


def stop_ids(work: Workload, vocab_size: int) -> list[int]:
    """Neighbours, so that a rounding error that picks the next token changes no length."""
    count = max(1, round(vocab_size / work.stop_one_in)) if work.stop_one_in else 0
    return list(range(vocab_size // 2, vocab_size // 2 + count))


@dataclass(frozen=True)
class Job:
    """A workload made ready: what either side is given."""

    work: Workload
    model: str
    steps: int
    data: Path
    reward: str  # a function as file.py:name; for PPO, a model's folder
    stop_ids: list[int]
    lora_rank: int = 0


def prepare(work: Workload, model: str, steps: int, folder: Path, scorer: str = "") -> Job:
    """`scorer` is PPO's reward model; by default the model itself, with a random head."""
    tokenizer, data = load_tokenizer(model), folder / "rows.jsonl"
    reward = f"{REWARD}:{'tied' if work.places else 'reward'}"
    data.write_text("".join(json.dumps(row) + "\n" for row in make_rows(work, tokenizer, steps)))
    if work.script == "ppo":
        reward = scorer or _with_random_head(model, tokenizer, folder / "reward")
    return Job(work, model, steps, data, reward, stop_ids(work, tokenizer.vocab_size))


def _with_random_head(model: str, tokenizer: Tokenizer, folder: Path) -> str:
    scorer = load_scalar(model, Compute("cpu"), trainable=False, new_head_ok=True)
    assert scorer.score is not None
    scorer.score.weight.data.normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
    export(scorer, model, tokenizer, folder)
    return str(folder)
