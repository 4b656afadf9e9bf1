"""Run a job with our scripts or with TRL, in a process of its own, and return what it measured."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

from bench.workloads import Job, Lengths
from infra.accel.compute import Compute
from infra.storage.files import cache_folder
from infra.text.encode import encode_responses
from infra.text.tokenizer import load_tokenizer

ROOT = Path(__file__).resolve().parent.parent
_LR = 1e-6
# 1.12.0 is the last TRL with PPO.
_PEERS = {"grpo": "1.20.*", "dpo": "1.20.*", "distill": "1.20.*", "ppo": "1.12.0"}


@dataclass
class Result:
    """One process. Each list has an entry per step."""

    startup: float  # seconds from launching it to the start of its first step
    memory: float  # peak GiB: allocated on the GPU, or else resident
    seconds: list[float]
    phases: list[dict[str, float]]
    lengths: list[Lengths]
    settings: str
    reused: str | None = None  # the date, if it comes from an earlier benchmark


def command(job: Job, folder: Path, flags: Sequence[str] = (), checkout: Path = ROOT) -> list[str]:
    """Our script's command line. It writes to `folder`/run."""
    work = job.work
    words: list[Any] = [sys.executable, checkout / f"{work.script}.py", "--model", job.model]
    words += ["--data", job.data, "--no-shuffle", "--cache-dir", folder / "cache"]
    words += ["--out-dir", folder / "run", "--steps", job.steps, "--lr", _LR]
    words += ["--batch-size", len(work.lengths), "--lora-rank", job.lora_rank]
    if work.script in ("grpo", "ppo"):
        words += ["--reward", job.reward, "--kl-coeff", work.kl_coeff, "--update-epochs", 1]
    if work.script != "dpo":
        words += ["--group-size", work.group_size, "--temperature", work.temperature]
        words += ["--log-samples", len(work.lengths) * work.group_size]
        words += ["--max-new-tokens", work.new_tokens]
        fixed = ["--min-new-tokens", work.new_tokens]
        words += ["--stop-ids", *job.stop_ids] if job.stop_ids else fixed
    if work.places:
        words += ["--rollout-batch-size", work.places]
    if work.script == "ppo":
        words += ["--critic", "reward"]
    return [*map(str, words), *flags]


def run_ours(job: Job, flags: Sequence[str] = (), checkout: Path = ROOT) -> Result:
    with tempfile.TemporaryDirectory() as name, open(Path(name, "log"), "w") as log:
        folder, launched, first_end = Path(name), time.time(), None
        metrics, steps = folder / "run" / "metrics.jsonl", list[dict[str, Any]]()
        process = subprocess.Popen(command(job, folder, flags, checkout), stdout=log, stderr=log)
        try:
            while len(steps) < job.steps:
                time.sleep(0.05 if first_end is None else 0.2)
                ended = process.poll() is not None
                steps = [line for line in _read(metrics) if "seconds" in line]
                if steps and first_end is None:
                    first_end = metrics.stat().st_mtime
                if ended and len(steps) < job.steps:
                    sys.exit(f"{job.work.script}.py failed:\n{(folder / 'log').read_text()}")
        finally:
            process.kill()  # its checkpoint and export are not measured
            process.wait()
        # The data is exactly as long as the run, so a pass over it is shared among all steps.
        setup = sum(line.get("setup_seconds", 0) for line in _read(metrics)) / job.steps
        samples = _read(folder / "run" / "samples.jsonl")
        slower = re.findall("falling back.*", (folder / "log").read_text())

    if not job.work.places and any(line.get("no_signal") for line in steps):
        sys.exit("a group's rewards were all equal, so its update may have been skipped")
    phases = [
        {key.removeprefix("seconds/"): x for key, x in line.items() if key.startswith("seconds/")}
        for line in steps
    ]
    assert first_end is not None
    return Result(
        startup=first_end - steps[0]["seconds"] - launched,
        memory=steps[-1].get("peak_gpu_memory_gib") or steps[-1]["peak_memory_gib"],
        seconds=[line["seconds"] + setup for line in steps],
        phases=[p | {"reference": p.get("reference", 0) + setup} for p in phases],
        lengths=_pair_lengths(job, steps) if job.work.script == "dpo" else _lengths(samples),
        settings="; ".join([" ".join(flags) or "defaults", *slower]),
    )


def _read(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a file that may still be written to."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def _lengths(samples: list[dict[str, Any]]) -> list[Lengths]:
    return [
        [
            (len(prompt), [len(sample["response_ids"]) for sample in group])
            for prompt, group in groupby(step, key=lambda sample: sample["prompt_ids"])
        ]
        for _, step in groupby(samples, key=lambda sample: sample["step"])
    ]


def _pair_lengths(job: Job, steps: list[dict[str, Any]]) -> list[Lengths]:
    """DPO logs no samples: encode its rows as it does, and check that against its token rate."""
    tokenizer, size, pairs = load_tokenizer(job.model), len(job.work.lengths), []
    for row in _read(job.data):
        pair = encode_responses(tokenizer, row["prompt"], [row["chosen"], row["rejected"]])
        pairs.append((len(pair[0].prompt), [sample.length for sample in pair]))
    lengths = [pairs[start : start + size] for start in range(0, len(pairs), size)]
    for line, batch in zip(steps, lengths, strict=True):
        rate = sum(prompt + sum(responses) for prompt, responses in batch) / line["seconds"]
        assert abs(rate - line["tokens_per_second"]) < 0.06, "dpo.py ran other tokens"
    return lengths


def peer_python(script: str) -> Path:
    """The interpreter of the peer's own environment, which is made on first use.

    On a machine with no network, TRL_PYTHON names an interpreter that has the right TRL.
    """
    if "TRL_PYTHON" in os.environ:
        return Path(os.environ["TRL_PYTHON"])
    trl, torch = _PEERS[script], version("torch").partition("+")[0]
    folder = cache_folder() / "peers" / f"trl-{trl.removesuffix('.*')}"
    python, ready = folder / "bin" / "python", folder / f"ready-torch-{torch}"
    if not ready.exists():
        print(f"Installing TRL {trl} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for package in (f"torch=={torch}", f"trl=={trl}"):  # or TRL would pick its own torch
            subprocess.run([python, "-m", "pip", "install", "--quiet", package], check=True)
        ready.touch()
    return python


def run_peer(
    job: Job,
    lengths: list[Lengths],
    micro_batch: int | None,
    head_skip: bool,
    keep_memory: bool,
    options: dict[str, Any],
    onednn: bool = False,
    installed: str | None = None,
) -> Result:
    """TRL on the same job. Its GRPO ends each response at the length in `lengths`.

    With `installed`, trl or transformers, that peer runs from this environment.
    """
    work, compute, peer = job.work, Compute(), installed or "trl"
    python = sys.executable if installed else peer_python(work.script)
    rows = len(work.lengths) * (work.group_size if work.script in ("grpo", "distill") else 1)
    on_cpu = compute.torch_device.type == "cpu"
    micro_batch = min(rows, micro_batch or (on_cpu and work.peer_micro_batch) or rows)
    if rows % micro_batch:
        sys.exit(f"--peer-micro-batch {micro_batch} must divide the step's {rows} rows")
    spec = {
        "script": work.script,
        "model": job.model,
        "reward": job.reward,
        "rows": _read(job.data),
        "lengths": lengths,
        "steps": job.steps,
        "batch": rows,
        "micro_batch": micro_batch,
        "group_size": work.group_size,
        "new_tokens": work.new_tokens,
        "temperature": work.temperature,
        "kl_coeff": work.kl_coeff,
        "lr": _LR,
        "bf16": compute.torch_dtype.itemsize == 2,
        "head_skip": head_skip,
        "onednn": onednn,
        "options": options,
        "lora_rank": job.lora_rank,
    }
    measured = launch_peer(python, peer, spec, keep_memory and on_cpu)
    measured["settings"] += "; freed memory kept" * (keep_memory and on_cpu)
    measured["settings"] += f"; {options}" * bool(options)
    return Result(**measured)


def launch_peer(
    python: Path | str, peer: str, spec: dict[str, Any], keep_memory: bool
) -> dict[str, Any]:
    """Run bench/peer_`peer`.py on `spec`, and return the fields of its `Result`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spec.json").write_text(json.dumps(spec))
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if keep_memory:  # what `infra/accel/allocator.py` does for us
            env |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**60)}
        argv, launched = [str(python), "-P", str(ROOT / "bench" / f"peer_{peer}.py")], time.time()
        done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{peer} failed with status {done.returncode}:\n{done.stderr[-4000:]}")
        measured = json.loads(Path(folder, "result.json").read_text())
    measured["startup"] = measured.pop("first_step_at") - launched
    return measured
