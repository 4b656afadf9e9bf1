"""Host memory while weights load and export, the error of int8, and decoding time.

It runs on the CPU, on Linux.

python -m bench weights
"""

import multiprocessing
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from safetensors.torch import load_file

from generate import Sampling, generate
from infra.accel.allocator import keep_freed_memory
from infra.accel.compute import Compute
from infra.accel.lora import Lora
from infra.accel.quantize import int8_projections
from infra.hf.export import export
from infra.hf.weights import load_lm
from infra.storage.model_files import ModelFiles
from infra.text.tokenizer import load_tokenizer
from kernels.cpu_linear import thin_linears
from model import infer

CPU, BF16 = Compute("cpu"), Compute("cpu", "bfloat16", param_dtype="bfloat16")
PROMPTS = ["Why is the sky blue?", "Write a poem about rain.", "What is 17 * 23?", "Describe Rome."]


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _apart(function: Callable[..., None], *args: Any) -> None:
    """In a process of its own, whose peak starts afresh."""
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def _write_bin(model: str, folder: Path) -> None:
    files = ModelFiles(model)
    shutil.copy(str(files.find("config.json")), folder)
    torch.save(load_file(str(files.find("model.safetensors"))), folder / "pytorch_model.bin")


def _memory(label: str, model: str, source: str, options: dict[str, Any]) -> None:
    tokenizer, start = load_tokenizer(model), _mib("VmRSS")
    network = load_lm(source, options.pop("compute", CPU), True, **options)
    held, loaded = sum(p.nbytes for p in network.parameters()) / 2**20, _mib("VmHWM") - start
    with tempfile.TemporaryDirectory() as folder:
        export(network, source, tokenizer, Path(folder))
    print(f"| {label} | {held:.0f} | {loaded:.0f} | {_mib('VmHWM') - start:.0f} |", flush=True)


def _error(model: str) -> None:
    torch.manual_seed(0)
    tokenizer, exact = load_tokenizer(model), load_lm(model, CPU, False)
    chats = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in PROMPTS]
    sampling = Sampling(max_new_tokens=48, stop_ids=tokenizer.stop_ids)
    responses = generate(exact, [tokenizer.encode(chat) for chat in chats], sampling, 4)
    logp = torch.cat([r.output.logp for r in responses])
    d = infer(load_lm(model, CPU, False, int8=True), responses, 768).logp - logp
    print(
        f"\nint8 against float32 on {len(d)} sampled tokens: KL {(d.expm1() - d).mean():.4f} per "
        f"token; log-probabilities differ by {d.abs().mean():.3f}, at most by {d.abs().max():.2f}"
    )


def _decoding(label: str, model: str, options: dict[str, Any], rollout: bool) -> None:
    keep_freed_memory()
    network, start = load_lm(model, CPU, True, **options), time.process_time()
    with int8_projections(network, rollout), thin_linears(network):
        generate(network, [[1, 2, 3, 4]] * 2, Sampling(max_new_tokens=32), 8)
    print(f"16 responses of 32 tokens, {label}: {time.process_time() - start:.1f} CPU seconds")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """`model` must be a ChatML model in a single safetensors file."""
    lora = Lora(16, 32.0)
    print(
        "| MiB | Weights | Peak after loading | Peak after export |\n|---|---|---|---|", flush=True
    )
    with tempfile.TemporaryDirectory() as bin_folder:
        _apart(_write_bin, model, Path(bin_folder))
        cases: list[tuple[str, str, dict[str, Any]]] = [
            ("float32", model, {}),
            ("float32, from `.bin`", bin_folder, {}),
            ("bfloat16", model, {"compute": BF16}),
            ("LoRA, rank 16", model, {"lora": lora}),
            ("LoRA on an int8 base", model, {"lora": lora, "int8": True}),
        ]
        for label, source, options in cases:
            _apart(_memory, label, model, source, options)
    _apart(_error, model)
    _apart(_decoding, "int8 rollout", model, {}, True)
    for label, _, options in (cases[0], *cases[3:]):
        _apart(_decoding, label, model, options, False)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
