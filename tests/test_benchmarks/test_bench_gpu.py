"""`python -m bench.gpu`, at toy sizes on the CPU."""

from unittest import mock

import pytest
import torch
import tyro

from bench import gpu, gpu_kernels, memory


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def in_this_process(section, args):
    with pytest.raises(SystemExit) as ended:
        exec(gpu._program(section, args.smoke), {})
    return "FAILED" if ended.value.code else "passed"


@pytest.mark.slow
def test_every_section_fills_its_table(capfd, monkeypatch):
    if not torch.cuda.is_available():  # only a new process can be kept from a GPU
        monkeypatch.setattr(gpu, "_run_apart", in_this_process)
    names = tuple(name for name in gpu.Args().sections if name not in ("tests", "memory"))  # below
    gpu.main(gpu.Args(smoke=True, sections=names))
    out = capfd.readouterr().out
    sections = dict(part.split("\n", 1) for part in out.split("\n## ")[1:])
    assert tuple(sections) == names and "failed" not in out
    assert all(text.count("\n|") >= 3 for text in sections.values())
    # A peer's row means that it has run our lengths.
    assert [out.count(f"| {side} (") for side in ("ours", "transformers", "trl")] == [3, 3, 2]


def test_the_section_of_tests_counts_each_outcome(tmp_path, monkeypatch, capfd):
    assert all(any(gpu.ROOT.glob(f"tests/*/test_{name}.py")) for name in gpu._TESTS)
    (tmp_path / "tests/some").mkdir(parents=True)
    bodies = ["pass"] * 4 + ["assert 0"] * 2 + ["pytest.skip()"] * 3
    code = "".join(f"def test_{i}(): {body}\n" for i, body in enumerate(bodies))
    file = tmp_path / "tests/some/test_kernels_int8.py"
    file.write_text(f"import pytest\n{code}def test_error(no_such_fixture): pass\n")
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert in_this_process("tests", gpu.Args(smoke=True)) == "FAILED"
    assert "test_kernels_int8 | 4 | 2 | 1 | 3 |" in capfd.readouterr().out


@pytest.mark.parametrize(("smoke", "jobs"), [(True, 1), (False, 5)])
def test_the_section_on_memory_gives_a_command_that_is_accepted(smoke, jobs):
    """test_bench_memory.py runs such a command."""
    with mock.patch("subprocess.run", return_value=mock.Mock(returncode=1)) as run:
        assert in_this_process("memory", gpu.Args(smoke=smoke)) == "FAILED"
    module, _, words = " ".join(run.call_args.args[0][2:]).partition(" ")
    own, _, flags = words.partition(" -- ")
    args = tyro.cli(memory.Args, args=own.split(), config=(tyro.conf.OmitArgPrefixes,))
    assert module == memory.__name__ and args.measure
    assert len(list(memory._jobs(args, flags))) == jobs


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
