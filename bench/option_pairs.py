"""Run every pair of the memory, precision, LoRA, int8 and rank options once, on a CPU.

    python -m bench option-pairs
    python -m bench option-pairs --only tp lora --family qwen3

Each pair trains a tiny model with ppo.py, beside a reference, a reward model and a critic: one
step, and one more after --resume. It must run, or be refused before anything is logged. In float32,
pairs that differ only in options that should change nothing must have the same gradient norms.
Otherwise the exit status is 1. The CPU stands in for the GPU that --offload needs, and --compile
traces its graphs but builds no code. The pairs for one number of ranks share their processes.
"""

import contextlib
import functools
import io
import itertools
import json
import math
import os
import sys
import tempfile
import traceback
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy as np
import torch
import tyro

import ppo
from bench.made_up_models import write_model, write_weights
from bench.tables import table
from infra.cli import parse
from infra.dist.fsdp import make_mesh
from infra.errors import UsageError

_OPTIONS = {
    "recompute": "--activation-checkpointing",
    "in-backward": "--optimizer-in-backward --max-grad-norm 0",
    "off-optim": "--offload optimizer",
    "off-idle": "--offload idle",
    "off-params": "--offload parameters",
    "bf16": "--dtype bfloat16",
    "fp16": "--dtype float16",
    "bf16-params": "--param-dtype bfloat16",
    "bf16-adam": "--optim-dtype bfloat16",
    "int8-adam": "--optim-dtype int8",
    "compile": "--compile",
    "lora": "--lora-rank 4",
    "q-base": "--quantize base --lora-rank 4",
    "q-reference": "--quantize reference",
    "q-reward": "--quantize reward",
    "q-rollout": "--quantize rollout",
    "shards": "",
    "replicate": "--replicate 2",
    "tp": "--tp 2",
    "sequence": "--tp 2 --sequence-parallel",
}
# Each of these doubles the number of ranks.
_AXES = {"shards": "shard", "replicate": "replicate", "tp": "tp", "sequence": "tp"}
_RIVALS = ("bf16", "fp16"), ("bf16-adam", "int8-adam")  # two values of one flag
_NEUTRAL = {"recompute", "off-optim", "off-idle", "off-params", "compile", *_AXES}
_16_BIT = {"bf16", "fp16", "bf16-params"}  # where rounding soon changes a sampled token
_JOB = "--device cpu --batch-size 2 --max-new-tokens 3 --update-epochs 1 --eval-split 1 --lr 1e-3"
_Pair = tuple[str, str]
_Outcome = tuple[str, str, list[float]]  # runs, refused or FAILS; why; the gradient norms


def _flags(pair: _Pair) -> list[str]:
    """A flag that both name appears once, with the values of both."""
    values: dict[str, list[str]] = {}
    for part in " ".join(map(_OPTIONS.__getitem__, pair)).split("--")[1:]:
        flag, *own = part.split()
        values[flag] = list(dict.fromkeys([*values.get(flag, []), *own]))
    return [word for flag, own in values.items() for word in (f"--{flag}", *own)]


def _write_inputs(folder: Path, family: str) -> None:
    sizes = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"model_type": family, "tie_word_embeddings": family.startswith("qwen"), **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("policy", "reward"):
        write_model(str(folder), folder / name)
        write_weights(folder / name, name == "reward", torch.device("cpu"))
    rows = (json.dumps({"prompt": f"{7**i} ="}) + "\n" for i in range(7))
    (folder / "prompts.jsonl").write_text("".join(rows))


def _try(pair: _Pair, folder: Path) -> _Outcome:
    out = folder / "+".join(pair)
    flags = [*_JOB.split(), *_flags(pair), "--critic", "reward", "--out-dir", str(out)]
    flags += ["--model", f"{folder}/policy", "--reward", f"{folder}/reward"]
    flags += ["--data", f"{folder}/prompts.jsonl", "--cache-dir", f"{folder}/cache"]
    log, printed = out / "metrics.jsonl", io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            for length in (["--steps", "1"], ["--steps", "2", "--resume"]):
                ppo.main(parse(ppo.Args, "ppo", "sentiment", flags + length))
        assert "falling back" not in printed.getvalue(), printed.getvalue()
        lines = map(json.loads, log.read_text().splitlines())
        norms = [x for line in lines for name, x in line.items() if name.endswith("grad_norm")]
        assert len(norms) == 4 and all(0 < norm < math.inf for norm in norms), norms
    except Exception as error:
        if isinstance(error, UsageError) and not (log.exists() and log.read_text()):
            return "refused", str(error), []
        return "FAILS", traceback.format_exc(), []
    finally:
        if "compile" in pair:
            torch.compiler.reset()
    return "runs", "", norms


def _work(rank: int, size: int, pairs: list[_Pair], folder: Path) -> None:
    torch.set_num_threads(1)
    if size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store, patience = f"file://{folder}/store-{size}", timedelta(minutes=2)
        torch.distributed.init_process_group("gloo", store, patience, size, rank)
    with (
        mock.patch("infra.accel.host.is_apart_from", lambda device: True),
        mock.patch("infra.dist.fsdp.make_mesh", functools.cache(make_mesh)),  # or threads pile up
        mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager")),
    ):
        for pair in pairs:
            outcome = _try(pair, folder)
            if rank == 0:
                print(f"{' + '.join(pair)}:", *outcome, file=sys.stderr, flush=True)
                (folder / f"{'+'.join(pair)}.json").write_text(json.dumps(outcome))
    if size > 1:
        torch.distributed.destroy_process_group()


def _ranks(pair: _Pair) -> int:
    return 2 ** len({_AXES[name] for name in pair if name in _AXES})


def _compare(found: dict[_Pair, _Outcome]) -> None:
    """Hold each pair against the first that should give its result."""
    firsts: dict[frozenset[str], _Pair] = {}
    for pair, (kind, _, norms) in found.items():
        if kind == "runs" and _16_BIT.isdisjoint(pair):
            first = firsts.setdefault(frozenset(pair) - _NEUTRAL, pair)
            if not np.allclose(norms, expected := found[first][2], rtol=2e-3, atol=0):
                found[pair] = "FAILS", f"{norms}, but {' + '.join(first)} has {expected}", norms


def main(
    only: tuple[Literal[*_OPTIONS], ...] = (),  # type: ignore[valid-type]
    family: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama",
) -> None:
    """With `only`, just the pairs that hold one of those options."""
    pairs = [pair for pair in itertools.combinations(_OPTIONS, 2) if pair not in _RIVALS]
    pairs = [pair for pair in pairs if not only or set(only) & set(pair)]
    with tempfile.TemporaryDirectory() as name:
        _write_inputs(folder := Path(name), family)
        for size, own in itertools.groupby(sorted(pairs, key=_ranks), _ranks):
            torch.multiprocessing.spawn(_work, (size, list(own), folder), size)
        found = {p: json.loads((folder / f"{'+'.join(p)}.json").read_text()) for p in pairs}
    _compare(found)

    def partners(name: str, kind: str) -> list[str]:
        return [
            b if a == name else a for a, b in pairs if name in (a, b) and found[a, b][0] == kind
        ]

    rows = [
        [n, _OPTIONS[n], len(partners(n, "runs"))]
        + [", ".join(partners(n, kind)) for kind in ("refused", "FAILS")]
        for n in only or _OPTIONS
    ]
    print(table(["Option", "Flags", "Runs with", "Refused with", "Fails with"], rows))
    for message in dict.fromkeys(message for _, message, _ in found.values() if message):
        those = (" + ".join(pair) for pair in pairs if found[pair][1] == message)
        print(f"{', '.join(those)}:\n    {message}")
    counts = Counter(kind for kind, *_ in found.values())
    print(f"\n{counts['runs']} ran, {counts['refused']} were refused, {counts['FAILS']} failed.")
    sys.exit(bool(counts["FAILS"]))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
