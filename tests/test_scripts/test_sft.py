import math
import shutil

import pytest
import torch
from probes import assert_matches, load, logprobs, traced, turn
from scripts import write_lines
from tiny import IM_END, IM_START, VOCAB_SIZE

# Two neighbours have the same prompt, and three the same first token.
TEXTS = [("1+1=", "2"), ("1+1=", "two"), ("10 is", " ten, of course"), ("Hi", "!")]
ROWS = [{"prompt": p, "completion": c} for p, c in TEXTS]
CHAT = [turn("user", "Hi"), turn("assistant", "Yes?"), turn("user", "Bye"), turn("assistant", "Oh")]


@pytest.fixture
def train(tiny_lm, tmp_path):
    def train(*parts, rows=ROWS, model=tiny_lm):
        data = write_lines(tmp_path / "rows.jsonl", rows)
        common = ("--model", model, "--data", data, "--eval-data", data, "--no-shuffle")
        return traced("sft", tmp_path, *common, *parts)

    return train


def alone(model, sequences):
    """Log-probabilities and entropies of all targets, with each sequence in a pass of its own."""
    return map(torch.cat, zip(*(logprobs(model, *pair) for pair in sequences), strict=True))


@pytest.mark.parametrize(("budget", "passes"), [(1, 4), (24, 2), (2048, 1)])
def test_packed_rows_give_the_token_mean_of_rows_run_alone(budget, passes, train, tiny_lm):
    trace, model = train(f"--micro-batch-tokens {budget}"), load(tiny_lm)
    logp, entropy = alone(model, [(p.encode(), [*c.encode(), IM_END]) for p, c in TEXTS])
    assert_matches(trace, model, -logp.mean())
    assert trace.steps[0]["entropy"] == pytest.approx(entropy.mean().item(), rel=1e-5)
    assert trace.passes["update"] == passes


def test_train_on_prompt_trains_all_but_a_rows_first_token(train, tiny_lm):
    trace, model = train("--train-on-prompt"), load(tiny_lm)
    rows = [[*(p + c).encode(), IM_END] for p, c in TEXTS]
    logp, _ = alone(model, [(ids[:1], ids[1:]) for ids in rows])
    assert_matches(trace, model, -logp.mean())


def test_no_add_eos_trains_no_end_token(train, tiny_lm):
    trace, model = train("--no-add-eos"), load(tiny_lm)
    logp, _ = alone(model, [(p.encode(), c.encode()) for p, c in TEXTS])
    assert_matches(trace, model, -logp.mean())


def test_a_chat_trains_each_assistant_turn_and_its_end_token_only(train, tiny_lm):
    trace, model = train(rows=[{"messages": CHAT}]), load(tiny_lm)
    ids, sequences = [], []
    for message in CHAT:
        ids += [IM_START, *f"{message['role']}\n".encode()]
        said = [*message["content"].encode(), IM_END]
        if message["role"] == "assistant":
            sequences.append((list(ids), said))
        ids += [*said, *b"\n"]
    assert_matches(trace, model, -next(alone(model, sequences)).mean())


def test_batch_size_sets_the_steps_but_not_the_held_out_loss(train):
    whole, parts = train(), train("--batch-size 3")
    assert (len(whole.steps), len(parts.steps)) == (1, 2)
    assert parts.evaluations[0]["eval/loss"] == pytest.approx(whole.steps[0]["loss"])


def test_preference_rows_train_on_the_chosen_response(train):
    pairs = [{"prompt": p, "chosen": c, "rejected": "wrong"} for p, c in TEXTS]
    assert train(rows=pairs).steps[0]["loss"] == train().steps[0]["loss"]


@pytest.mark.parametrize(
    ("options", "rows", "shown"),
    [
        ("", ROWS, "\n1+1=⟦2<|im_end|>⟧\n"),
        ("--train-on-prompt", ROWS, "\n1⟦+1=2<|im_end|>⟧\n"),
        (
            "",
            [{"messages": CHAT}],
            "assistant\n⟦Yes?<|im_end|>⟧\n<|im_start|>user\nBye<|im_end|>\n"
            "<|im_start|>assistant\n⟦Oh<|im_end|>⟧\n",
        ),
    ],
)
def test_it_prints_its_first_row_with_the_trained_tokens_marked(
    options, rows, shown, train, capsys
):
    train(options, rows=rows)
    assert shown in capsys.readouterr().err


def test_from_scratch_needs_no_weights_and_learns_to_answer_and_stop(train, tiny_lm, tmp_path):
    config = shutil.copytree(tiny_lm, tmp_path / "config", ignore=lambda *_: ["model.safetensors"])
    trace = train("--from-scratch --steps 60 --lr 1e-2 --batch-size 3", rows=ROWS[1:], model=config)
    before, after = (line["eval/loss"] for line in trace.evaluations)
    assert before == pytest.approx(math.log(VOCAB_SIZE), abs=0.2) and after < 0.2
    model = load(trace.folder / "final")
    written = model.generate(torch.tensor([list(b"1+1=")]), max_new_tokens=9, do_sample=False)
    assert written.tolist() == [[*b"1+1=two", IM_END]]
