"""Which steps a run takes with --steps 0, and which of them --profile records."""

import json

import pytest
import torch
from safetensors.torch import load_file
from scripts import evaluations, read_lines

from infra.optim import Optimizer


@pytest.mark.parametrize("script", ["sft", "dpo", "rm"])
def test_no_steps_repeat_a_runs_last_evaluation_and_change_no_weight(script, train):
    trained = train(script, "trained", "--steps 3")
    reference = "--ref-model inputs/base/final" if script == "dpo" else ""
    evaluated = train(script, "evaluated", f"--steps 0 --model trained/final {reference}")

    [line], (first, last) = read_lines(evaluated / "metrics.jsonl"), evaluations(trained)
    assert last["eval/loss"] != pytest.approx(first["eval/loss"], rel=1e-4)
    assert line == pytest.approx(last | {"step": 0, "eval/seconds": line["eval/seconds"]})
    before, after = (load_file(run / "final/model.safetensors") for run in (trained, evaluated))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(("steps", "traced"), [(6, [2, 3, 4]), (3, [2, 3]), (1, [1])])
def test_a_profile_holds_three_steps_after_the_first(steps, traced, train, monkeypatch):
    def named_step(self, step=Optimizer.step):
        with torch.profiler.record_function(f"step {self.steps + 1}"):
            return step(self)

    monkeypatch.setattr(Optimizer, "step", named_step)
    run = train("sft", "run", f"--steps {steps} --profile")
    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert sorted(int(name[5:]) for name in names if name.startswith("step ")) == traced
