"""For the same sampled turns, TRL's GRPOTrainer builds the same episodes and the same gradient."""

import pytest
from agents import CODE, hermes, llama, saying, stock_model, stretches
from probes import assert_matches, load, traced, turn
from scripts import write_lines
from test_scripts.test_against_trl import trainer_for

from infra.rows.tasks import import_file

SPY = """
CALLS = []

def spy(prompts, completions, completion_ids, environments, budget, **others):
    states = [(type(e).__name__, e.left, e.columns) for e in environments]
    CALLS.append([prompts, completions, completion_ids, states, budget])
    return length(completion_ids)
"""
GROUP = 3


def plans(template):
    call = llama if template.startswith("llama") else hermes
    both = call("buy", price=1) + ("\n" + call("shout", text="é\n") if call is hermes else "")
    first = [
        [call("buy", price=3), call("buy", price=90), "Spent."],
        ["No thanks."],
        [both, call("balance"), "Fine"],
    ]
    second = [
        [call("nothing", x=1), call("double", wrong=1), call("shout", text="hi"), "HI"],
        [call("double", n=4), call("buy", price=2), call("buy", price=2), call("balance")],
        ["Sure. " + call("buy", price=4), "Done."],
    ]
    return {"Apples": first, "Pears": second}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
def test_prompts_inserted_tokens_masks_rewards_and_gradient(template, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    lm, file = stock_model(tmp_path / "lm", template), tmp_path / "shop.py"
    file.write_text(CODE + SPY)
    rows = [
        {"prompt": [turn("user", f"{w}?")], "budget": 5 + i} for i, w in enumerate(plans(template))
    ]
    flags = [
        *("--model", lm, "--data", write_lines(tmp_path / "rows.jsonl", rows), "--no-shuffle"),
        f"--env {file}:Shop --tools {file}:double {file}:shout --reward {file}:spy --max-turns 4",
        f"--steps 1 --batch-size 2 --group-size {GROUP} --max-new-tokens 900 --log-samples 99",
        "--kl-coeff 0 --advantage dr-grpo --micro-batch-tokens 500",
    ]
    with saying(lm, plans(template)):
        trace = traced("grpo", tmp_path, *flags)
    samples, code = trace.samples(), import_file(str(file))
    assert len({tuple(sample["response_ids"]) for sample in samples}) == 6

    config = {"num_generations": GROUP, "per_device_train_batch_size": len(samples)}
    config |= {"max_completion_length": 900, "max_tool_calling_iterations": 3}
    config |= {"scale_rewards": "none", "loss_type": "dapo"}
    options = {"tools": [code.double, code.shout], "environment_factory": code.Shop}
    trainer = trainer_for(
        "GRPO", load(lm), rows, tmp_path, config, reward_funcs=code.spy, **options
    )
    firsts = iter(samples)

    def replay(contexts, *args, **kwargs):
        """Each context that TRL builds must be one of ours, at the start of a turn."""
        turns = []
        for context in contexts:
            fits = (
                s
                for s in samples
                if (s["prompt_ids"] + s["response_ids"])[: len(context)] == context
            )
            sample = next(firsts, None) or next(fits)
            done = len(context) - len(sample["prompt_ids"])
            rest = {key: sample[key][done:] for key in ("response_ids", "trained")}
            turns.append(stretches(rest, True)[0])
        return turns, None, None

    trainer._generate_single_turn = replay
    batch = trainer._generate_and_score_completions([dict(r) for r in rows for _ in range(GROUP)])
    for i, sample in enumerate(samples):
        kept = batch["completion_mask"][i].bool()
        assert (
            batch["prompt_ids"][i][batch["prompt_mask"][i].bool()].tolist() == sample["prompt_ids"]
        )
        assert batch["completion_ids"][i][kept].tolist() == sample["response_ids"]
        assert batch["tool_mask"][i][kept].bool().tolist() == sample["trained"]
    ours, theirs = code.CALLS
    assert ours == theirs
    assert_matches(trace, trainer.model, trainer.compute_loss(trainer.model, batch))

    [step], logged = trace.steps, trainer._metrics["train"]
    assert step["reward/Shop"] == pytest.approx(logged["rewards/Shop/mean"][0])
    assert step["calls"] == pytest.approx(logged["tools/call_frequency"][0])
    failures = step["unknown_calls"]
    failures += sum(step[f"calls/{n}"] * step[f"failures/{n}"] for n in ("buy", "double", "shout"))
    assert failures / step["calls"] == pytest.approx(logged["tools/failure_frequency"][0])
