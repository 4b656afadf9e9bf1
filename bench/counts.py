"""What a GPU would be asked to do in one step: kernels, bytes and host reads. Counts, not times.

    python -m bench counts --checkouts ../an-older-clone .

Each job of bench/memory_jobs.py runs its real script on fake tensors, with the GPU's paths but
without --compile, and its second step is counted. A kernel's bytes are those of its inputs and
outputs, once each; attention's reads of the KV cache are left out. Kernels inside a CUDA graph
count at each replay. Two more lines are about this checkout's decoding.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import tyro

from bench.made_up_models import write_model
from bench.memory_jobs import JOBS
from bench.tables import table
from bench.workloads import WORKLOADS
from generate import Engine, KVPool, Sampling, generate
from infra.accel.compiled import compile_blocks
from infra.accel.graph_decode import GraphPool
from model import Config, Transformer

_AROUND_ATTENTION = 4  # stacking keys and values, storing them, and Triton's two kernels


@dataclass(frozen=True)
class Args:
    checkouts: tuple[Path, ...] = (Path("."),)  # Copies of this project, to count side by side.
    jobs: tuple[str, ...] = ("grpo-1.5b", "grpo-lora")  # From bench/memory_jobs.py.
    card: float = 80  # The GPU's memory in GB, from which micro-batches are sized.


def count(checkout: Path, job: str, card: float) -> Counter[str]:
    probe = Path(__file__).resolve().with_name("counts_probe.py")
    env = os.environ | {"PYTHONPATH": str(checkout.resolve()), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder:  # an older checkout may not know the model
        write_model(JOBS[job].model, Path(folder, "model"))
        fields = vars(JOBS[job]) | {"model": f"{folder}/model"}
        argv = [sys.executable, "-P", str(probe), json.dumps(fields), str(card)]
        return Counter(json.loads(subprocess.check_output(argv, env=env).splitlines()[-1]))


def kernels_per_layer() -> int:
    """Of a compiled block in decoding, as Inductor fuses it for a CPU."""
    model = Transformer(Config(32, 64, 128, 1, 4, 2, 16))
    nodes: list[Any] = []
    model.compute_dtype = torch.bfloat16
    model.new_pool = partial(GraphPool, fused=True)
    compile_blocks(model)

    def fused(graph: list[Any]) -> list[Any]:
        nodes.extend(node for node in graph if type(node).__name__ != "NopKernelSchedulerNode")
        return graph

    settings = {"_post_fusion_custom_pass": fused, "force_disable_caches": True}
    with torch._inductor.config.patch(settings):
        generate(model, [[1, 2, 3]], Sampling(3), 4)
    return len(nodes) + _AROUND_ATTENTION


def places_in_use(pool: type[KVPool]) -> float:
    """While rows wait: the share of places that sample a token which is kept."""
    work, model = WORKLOADS["generation"], Transformer(Config(64, 8, 8, 1, 1, 1, 8))
    assert work.places and work.stop_one_in
    stops = tuple(range(64 // work.stop_one_in))
    sampling = Sampling(work.new_tokens, temperature=work.temperature, stop_ids=stops)
    torch.manual_seed(0)
    with mock.patch.object(model, "new_pool", pool):
        engine = Engine(
            model, [[1]] * len(work.lengths), sampling, work.group_size, places=work.places
        )
    rounds = 0
    while engine.waiting:
        for row in engine.step():
            engine.finish(row)
        rounds += 1
    return sum(len(row.outputs) for row in engine.rows) / (rounds * pool.ROUND * work.places)


def main(args: Args) -> None:
    header = ["Job", "Checkout", "Micro-batch tokens", "Kernels", "GB moved", "Host reads"]
    print(table([*header, "Graph captures", "Peak GB"], []), end="")
    for job in args.jobs:
        for checkout in args.checkouts:
            c = count(checkout, job, args.card)
            numbers = c["budget"], c["kernels"], c["bytes"] / 1e9, c["reads"], c["captures"]
            cells = [job, str(checkout), *(f"{x:,.0f}" for x in (*numbers, c["peak"] / 1e9))]
            print(f"| {' | '.join(cells)} |", flush=True)
    cpu, gpu = map(places_in_use, (KVPool, GraphPool))
    print(f"\nPlaces in use while prompts wait: {cpu:.0%} on a CPU, and {gpu:.0%} on a GPU.")
    print(f"Kernels of a compiled layer in decoding: {kernels_per_layer()}.")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
