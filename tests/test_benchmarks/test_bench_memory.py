"""`bench.memory` against sizes worked by hand, and against a real run."""

import json
import subprocess
import sys

import pytest
import torch
from pytest import approx
from scripts import ROOT

from bench.fake_tensors import FakeTensors


def test_fake_tensors_count_what_is_held_and_small_ones_keep_their_values():
    fake = FakeTensors()
    with fake.counting():
        weight = torch.randn(2**15, 2**15, requires_grad=True)  # 4 GiB, never touched
        (torch.ones(8, 2**15) @ weight).sum().backward()
        assert weight.grad.shape == weight.shape and torch.arange(4.0).sum().item() == 6
        weight.grad = None
    assert (fake.held["device"], fake.peak["device"]) == approx((2**32, 2**33), rel=1e-3)


def config(folder, hidden, layers):
    """Returns the number of weights."""
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_hidden_layers": layers}
    others = {"model_type": "llama", "vocab_size": 512, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps(sizes | others))
    return 7 * hidden**2 * layers + 2 * 512 * hidden


def output(*argv):
    done = subprocess.run([sys.executable, *argv], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


PREDICT = """
import json, sys
from dataclasses import replace
from bench.memory import JOBS, Job, predict
sizes = {"model": sys.argv[1], "prompt_len": 2, "response_len": 2}
plain, tune = Job("sft", "--batch-size 1", **sizes), replace(JOBS["torchtune"], **sizes)
tune = replace(tune, flags=tune.flags + " --batch-size 2")
sharded = Job("sft", "--batch-size 8 --offload optimizer", ranks=8, **sizes)
print(json.dumps([predict(job) for job in (plain, tune, sharded)]))
"""


@pytest.mark.slow
def test_predictions_for_a_gpu_have_the_bytes_per_weight_worked_by_hand(tmp_path):
    weights = config(tmp_path, 4096, 2)
    plain, torchtune, sharded = json.loads(output("-c", PREDICT, str(tmp_path)))
    assert plain[:2] == approx([16 * weights, 0], rel=0.03)  # weight, gradient and two moments
    # Two of four bfloat16 models, and two matrices' gradients and moments. Three have a home.
    assert torchtune[0] == approx(2 * 2 * weights + (2 + 2 * (2 + 2.25)) * 4096**2, rel=0.06)
    assert torchtune[1] == approx((3 * 2 + 2 * 2.25) * weights, rel=0.1)
    # Three models come in and the critic goes back. Two models' moments go both ways.
    assert torchtune[-1] == approx((4 * 2 + 2 * 2 * 2.25) * weights, rel=0.02)
    assert 1 <= sharded[1] / (8 * weights / 8) < 1.25  # with the unused end of a slab
    assert 8 * weights / 8 + 2 * 7 * 4096**2 < sharded[0] < plain[0] / 2  # and a whole block


@pytest.mark.slow
def test_a_prediction_is_within_15_percent_of_the_memory_that_a_real_run_takes(tmp_path):
    weights = config(tmp_path, 1024, 4)
    line = f"--script dpo --model {tmp_path} --prompt-len 4 --response-len 4 --cpu --measure"
    row = output("-m", "bench.memory", *line.split(), "--", "--batch-size", "1").splitlines()[-1]
    predicted, _, _, measured = map(float, row.split("|")[2:6])
    assert predicted == approx(measured, rel=0.15) and measured > 18e-9 * weights
