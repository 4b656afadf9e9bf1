"""`python -m bench.gpu`, at toy sizes on the CPU."""

import pytest
import torch

from bench import gpu, gpu_kernels


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_every_section_fills_its_table(capfd):
    gpu.main(gpu.Args(smoke=True))
    out = capfd.readouterr().out
    sections = dict(part.split("\n", 1) for part in out.split("\n## ")[1:])
    assert tuple(sections) == gpu.Args().sections and "failed" not in out
    assert all(text.count("\n|") >= 3 for text in sections.values())
    # A peer's row means that it has run our lengths.
    assert [out.count(f"| {side} (") for side in ("ours", "transformers", "trl")] == [3, 3, 2]


def test_a_section_that_fails_or_hangs_costs_only_itself(monkeypatch, capfd):
    programs = {"tests": "1 / 0", "head": "import time; time.sleep(60)", "memory": "print('ran')"}
    monkeypatch.setattr(gpu, "_program", lambda name, toy: programs[name])
    with pytest.raises(SystemExit, match="1"):
        gpu.main(gpu.Args(smoke=True, sections=tuple(programs), minutes=0.05))
    out = capfd.readouterr().out
    assert all(x in out for x in ("tests | FAILED", "head | OUT OF TIME", "ran", "memory | passed"))


@pytest.mark.parametrize("name", ["plain logits", "Triton with a tile", "Triton", "FlexAttention"])
def test_a_table_fails_if_what_runs_depend_on_does_not_fit(name, capsys):
    def too_big():
        raise torch.OutOfMemoryError

    cases = [("Work", name, too_big), ("Work", "the next", dict)]
    excused = name in ("plain logits", "Triton with a tile")
    assert gpu_kernels._print_table([cases], gpu_kernels._TOY) == excused
    assert "| Work | the next | 0." in capsys.readouterr().out
