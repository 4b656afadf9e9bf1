"""Record a checkout's runs: `python tests/released_runs.py FOLDER ARCHIVE.tar.xz`.

`released_runs.tar.xz` is that record for the last release, and `forks/` has its five scripts. The
archive holds tiny inputs and, per script, the config and logs of four steps. PPO, GRPO and DPO also
keep their checkpoint of step 2, and their export of step 4 as released-final/.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

_COMMON = "--data rows.jsonl --steps 4 --batch-size 2 --save-every 2 --device cpu"
_COMMON += " --lr 0.01 --adam-eps 0.001"  # so that a step does not magnify a rounding difference
_RL = "--model small --reward score.py --max-new-tokens 4 --group-size 2"
RUNS = {
    "ppo": f"{_RL} --critic policy --normalize-reward --kl-target 0.01 --kl-horizon 8",
    "grpo": f"{_RL} --lora-rank 2",
    "dpo": "--model wide --optim-dtype int8",
    "sft": "--model small",
    "rm": "--model small",
}
_SIZES = {"num_hidden_layers": 1, "intermediate_size": 8, "tie_word_embeddings": True}
_SCORE = "def reward(completion_ids, **_):\n    return [sum(x) % 7 / 7 for x in completion_ids]\n"


def _record(checkout):
    from tiny import make_model

    make_model("small", hidden_size=8, **_SIZES)
    make_model("wide", hidden_size=64, head_dim=4, **_SIZES)  # narrower rows get no 8-bit moments
    rows = (
        {"prompt": f"{i}+1=", "completion": f"{i + 1}", "chosen": f"{i + 1}", "rejected": "no"}
        for i in range(6)
    )
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("score.py").write_text(_SCORE)
    Path("release").symlink_to(checkout)  # config.json records the command
    for script, flags in RUNS.items():
        words = f"{_COMMON} {flags} --out-dir {script}".split()
        subprocess.run([sys.executable, f"release/{script}.py", *words], check=True)
        if script in ("sft", "rm"):
            shutil.rmtree(f"{script}/checkpoints")
            shutil.rmtree(f"{script}/final")
        else:
            shutil.rmtree(f"{script}/checkpoints/step-000004")
            Path(script, "final").rename(f"{script}/released-final")


def _keep(entry):
    return None if entry.name.endswith((".lock", "__pycache__", "release")) else entry


if __name__ == "__main__":
    checkout, target = (Path(word).resolve() for word in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _record(checkout)
        with tarfile.open(target, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=_keep)
