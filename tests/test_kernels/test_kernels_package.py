"""Our `kernels` folder and PyPI's `kernels` package share one name."""

import importlib.metadata
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUN_TRANSFORMERS = """
import kernels, torch, transformers
config = transformers.LlamaConfig(
    vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
assert transformers.LlamaForCausalLM(config)(torch.tensor([[1, 2]])).logits.shape == (1, 2, 8)
from kernels.logprobs import torch_logprobs
"""


def run(script, *flags, path=()):
    script = f"import sys; sys.path += {[str(folder) for folder in path]}\n{script}"
    command = [sys.executable, *flags, "-c", script]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr


@pytest.fixture
def theirs():
    try:
        return Path(importlib.metadata.distribution("kernels").locate_file("kernels"))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("PyPI's kernels is not installed")


def test_transformers_runs_beside_the_other_package(theirs):
    run(RUN_TRANSFORMERS + "assert kernels.get_kernel and kernels.__version__")


def test_transformers_runs_without_the_other_package(tmp_path):
    site_packages = Path(importlib.metadata.distribution("transformers").locate_file(""))
    for entry in site_packages.iterdir():
        if entry.name.partition("-")[0] != "kernels":
            (tmp_path / entry.name).symlink_to(entry)
    script = RUN_TRANSFORMERS + "assert not hasattr(kernels, 'get_kernel')"
    run(script, "-S", path=[tmp_path])  # -S leaves out site-packages


def test_no_module_of_ours_hides_a_name_of_theirs(theirs):
    import kernels

    ours = {module.name for module in pkgutil.iter_modules([str(ROOT / "kernels")])}
    taken = {module.name for module in pkgutil.iter_modules([str(theirs)])}
    assert "logprobs" in ours and not ours & {*taken, *kernels._hidden_names()}


def test_the_other_package_runs_once_and_only_when_needed(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/part.py").write_text("answer = 42")
    (tmp_path / "kernels/__init__.py").write_text(
        "import sys; sys.runs += 1; from kernels import part; answer = part.answer"
    )
    script = """
sys.runs = 0
import kernels
from kernels import part
assert sys.runs == 0
assert kernels.answer == 42 and not hasattr(kernels, "question") and sys.runs == 1
"""
    run(script, "-S", path=[tmp_path])


def test_a_second_checkout_is_not_taken_for_the_other_package(tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    run("import kernels; assert not hasattr(kernels, 'get_kernel')", "-S", path=[tmp_path])
