"""Ordinary edits to a script's own lines: deleting flags, a late reference, stale rollouts."""

import re
import runpy
import sys

import pytest
from runs import result
from scripts import ROOT, read_lines, steps, words


@pytest.fixture
def fork(jobs, tmp_path, monkeypatch):
    """Run a copy of a script in which each pattern has been replaced."""

    def fork(path, edits, flags="", out=None):
        text, out = (ROOT / path).read_text(), out or jobs.new_folder()
        for pattern, new in edits.items():
            text, count = re.subn(pattern, new, text)
            assert count, pattern
        (tmp_path / "mine.py").write_text(text)
        script = (ROOT / path).stem
        argv = words(*jobs.flags(script, "mistral", flags, out))
        monkeypatch.setattr(sys, "argv", ["mine.py", *argv])
        runpy.run_path(str(tmp_path / "mine.py"), run_name="__main__")
        return out

    return fork


@pytest.mark.parametrize("path", ["ppo.py", "grpo.py", "tests/forks/ppo.py", "tests/forks/grpo.py"])
def test_flags_can_be_deleted_with_the_lines_that_use_them(fork, path):
    names = "no_stop_penalty|penalty_mode|min_response_len|short_penalty|overlong_\\w+"
    edits = {
        r"(?s)def penalize\(.*?\n\n\n": "",
        r"    scores = penalize\(.*\n": "",
        rf"\n    ({names}): .*": "",
    }
    if "forks" not in path:  # today's have their checks beside them
        edits[
            r'(?s)        only_with\(self, "no_stop_penalty".*?(?=        only_with\(self, "dyn)'
        ] = ""
        edits[r"(?s)        if self.min_response_len:.*?at most --max-new-tokens\"\)\n"] = ""
    flags = "--group-size 2 --resume --steps"
    whole, cut = fork(path, edits, f"{flags} 3"), fork(path, edits, f"{flags} 2")
    assert result(fork(path, edits, f"{flags} 3", cut)).items() >= result(whole).items()
    assert result(fork(path, {}, f"{flags} 3")) == result(whole)


@pytest.mark.parametrize("loader", ["load_reference(args.ref_model)", "load_policy()"])
def test_loading_a_model_in_mid_run_leaves_the_samples_as_they_were(fork, loader):
    edits = {r"( +)run.log\(stats\)\n": rf"\g<0>\1setup.{loader}\n"}
    edited, plain = (fork("grpo.py", each, "--group-size 2 --steps 3") for each in (edits, {}))
    assert read_lines(edited / "samples.jsonl") == read_lines(plain / "samples.jsonl")


def test_a_stale_rollout_gets_its_true_ratio(fork):
    edits = {
        r"    with run.resumable": r"    queue = []\n\g<0>",
        r"( +)r = (rollout\(.*\))\n": r"\1queue += [\2 for _ in range(2 - len(queue))]\n"
        r"\1r = queue.pop(0)\n",
    }
    fresh, *stale = steps(fork("grpo.py", edits, "--group-size 2 --steps 3"))
    assert fresh["approx_kl"] == 0 and all(line["approx_kl"] > 1e-3 for line in stale)
