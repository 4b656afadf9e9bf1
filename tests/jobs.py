"""Small jobs for the tests of several ranks. conftest.py shares the `jobs` fixture."""

import functools
import itertools
import random

import pytest
from launcher import assert_same_run, torchrun
from scripts import run, write_lines
from tiny import make_model

# No size divides evenly: 259 tokens, an MLP of 45, 5 rows a step. Each family has the biases of its
# released models: Qwen2 on queries, keys and values, and the others none.
MODELS = {
    "llama": {"intermediate_size": 45},
    "biased-llama": {"intermediate_size": 45, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"arch": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"arch": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "mistral": {"arch": "mistral", "sliding_window": 6, "hidden_size": 64, "intermediate_size": 64},
    "teacher": {"hidden_size": 48, "vocab_size": 264, "seed": 2},  # wider, with a padded head
    "reward": {"kind": "reward", "seed": 1},
}
_REWARD = """def reward(completion_ids, **kwargs):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def sparse(prompts, completion_ids, **kwargs):
    return [float(sum(ids) % 2 * (len(p) % 2)) for p, ids in zip(prompts, completion_ids)]
"""
# With this eps a step follows the gradient's size, which Adam would otherwise hide.
_COMMON = "--eval-split 3 --lr 0.02 --adam-eps 0.01 --batch-size 5 --micro-batch-tokens 50"
_RL = "--max-new-tokens 6 --log-samples 99 --stop-ids " + " ".join(map(str, range(0, 256, 7)))
_DATA = {"ppo": "prompts", "grpo": "prompts", "sft": "answers", "dpo": "pairs", "rm": "pairs"}
_DATA |= {"kto": "verdicts", "distill": "prompts"}


class Jobs:
    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()
        rng = random.Random(0)

        def text():
            return "".join(rng.choices("abcdefg éü語", k=rng.randint(1, 12)))

        for name, columns in {
            "prompts": [],
            "answers": ["completion"],
            "pairs": ["chosen", "rejected"],
        }.items():
            rows = [{"prompt": f"{i}{text()}:"} | {c: text() for c in columns} for i in range(14)]
            write_lines(folder / f"{name}.jsonl", rows)
        rows = [{"prompt": f"{i}:", "completion": text(), "label": i % 3 > 0} for i in range(14)]
        write_lines(folder / "verdicts.jsonl", rows)
        (folder / "score.py").write_text(_REWARD)
        self.alone = functools.cache(self._alone)

    def model(self, name):
        folder = self.folder / name
        return folder if folder.exists() else make_model(folder, **MODELS[name])

    def new_folder(self):
        return self.folder / f"run-{next(self._numbers)}"

    def flags(self, script, model, flags, out):
        """In `flags`, {reward} is a reward model and {score} the file of reward functions."""
        score = self.folder / "score.py"
        reward = self.model("reward") if "{reward}" in flags else None
        return [
            f"--model {self.model(model)} --data {self.folder}/{_DATA[script]}.jsonl --steps 2",
            f"--device cpu --out-dir {out} {_COMMON}",
            f"{_RL} --reward {score}" if _DATA[script] == "prompts" else "",
            f"--teacher {self.model('teacher')}" if script == "distill" else "",
            flags.format(reward=reward, score=score),
        ]

    def _alone(self, script, model, flags):
        run(script, *self.flags(script, model, flags, out := self.new_folder()))
        return out

    def on(self, ranks, script, model, flags, out=None, **options):
        """The job, and its folder."""
        out = out or self.new_folder()
        return torchrun(ranks, script, *self.flags(script, model, flags, out), **options), out

    def check(self, ranks, layout, script, model, flags="", tolerance=1e-3, **options):
        """The run on these ranks is that of one process."""
        job, out = self.on(ranks, script, model, f"{flags} {layout}", **options)
        job.succeeded()
        assert_same_run(out, self.alone(script, model, flags), self.model(model), tolerance)
        return job, out


@functools.cache
def _made(base):
    (base / "jobs").mkdir()
    return Jobs(base / "jobs")


@pytest.fixture
def jobs(tmp_path_factory):
    return _made(tmp_path_factory.getbasetemp())
