"""For `bench.gpu`: pretrain a small model with sft.py, and then improve it with grpo.py.

The task is to write six digits backwards. In the demonstrations one digit in five is drawn at
random, so a model that imitates them perfectly gets 30% of its answers right.
"""

import json
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.made_up_models import write_model
from bench.runs import ROOT
from bench.tables import table

_REWARD = """def reward(completions, answer, **_):
    return [float(text == right) for text, right in zip(completions, answer)]
"""
_LEAST_GAIN = 0.25  # in the held-out share of right answers


def _row(rng: random.Random) -> dict[str, str]:
    digits = "".join(rng.choices(string.digits, k=6))
    noisy = (rng.choice(string.digits) if rng.random() < 0.2 else d for d in digits[::-1])
    return {"prompt": f"{digits}=", "completion": "".join(noisy), "answer": digits[::-1]}


def _train(script: str, flags: str, folder: Path) -> tuple[list[dict[str, Any]], float, bool]:
    """The run's metrics, its seconds, and whether it kept all fast paths."""
    common = f"--data rows.jsonl --cache-dir cache --out-dir {script}"
    command = [sys.executable, str(ROOT / f"{script}.py"), *f"{common} {flags}".split()]
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    fell_back = "falling back" in done.stderr
    if done.returncode or fell_back:
        print(done.stderr[-4000:], file=sys.stderr)
    done.check_returncode()
    lines = (folder / script / "metrics.jsonl").read_text().splitlines()
    return list(map(json.loads, lines)), time.monotonic() - start, not fell_back


def pretrain_and_improve(toy: bool) -> bool:
    rng, rows, passed = random.Random(0), [], True
    count, held_out, sft_steps, grpo_steps = (80, 2, 2, 1) if toy else (20_000, 256, 300, 60)
    stages = {
        "sft": f"--model blank --from-scratch --steps {sft_steps} --batch-size 64 --lr 1e-3"
        " --warmup 0.1 --schedule cosine",
        "grpo": f"--model sft/final --reward reward.py --steps {grpo_steps} --lr 1e-4"
        " --kl-coeff 0.01 --max-new-tokens 8",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model("toy" if toy else "llama-3m", folder / "blank")
        lines = (json.dumps(_row(rng)) + "\n" for _ in range(count))
        (folder / "rows.jsonl").write_text("".join(lines))
        (folder / "reward.py").write_text(_REWARD)
        for script, metric in ("sft", "loss"), ("grpo", "pass@1"):
            log, seconds, fast = _train(script, f"{stages[script]} --eval-split {held_out}", folder)
            before, after = (line[f"eval/{metric}"] for line in log if "eval/rows" in line)
            cells = f"{before:.3f}", f"{after:.3f}", f"{seconds:.0f}"
            rows.append([f"{script}.py", log[-1]["step"], metric, *cells])
            passed &= fast
    print(table(["Script", "Steps", "Held out", "Before", "After", "Seconds in all"], rows))
    return passed and (toy or after - before >= _LEAST_GAIN)
