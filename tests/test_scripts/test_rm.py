import math

import pytest
import torch
import torch.nn.functional as F
from probes import assert_matches, load, refusal, traced, turn
from scripts import read_lines, run, steps, write_lines
from tiny import IM_END
from torch import tensor

import rm

TEXTS = [("1+1=", "2", "eleven"), ("The sky is", " blue today", " red"), ("Hi", "!", "... what?")]
PAIRS = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TEXTS]
POINTS = [
    {"prompt": p, "completion": text, "label": text == c} for p, c, r in TEXTS for text in (c, r)
]
STEPS = [
    {"prompt": "1+1+1?", "completions": ["1+1=2", "2+1=4"], "labels": [True, False]},
    {"prompt": "2*2?", "completions": ["4"], "labels": [True]},
    {"prompt": "Count", "completions": ["one", "five", "three"], "labels": [True, False, True]},
]
HEAD = "SequenceClassification"


@pytest.fixture
def train(tiny_rm, tmp_path):
    def train(rows, *parts, model=tiny_rm, held_out=None):
        data = ["--data", write_lines(tmp_path / "rows.jsonl", rows)]
        data += ["--eval-data", write_lines(tmp_path / "held_out.jsonl", held_out or rows)]
        return traced("rm", tmp_path, "--model", model, *data, *parts)

    return train


def logits(model, ids):
    """The head's logit at every position of one sequence."""
    return model.score(model.model(tensor([list(ids)])).last_hidden_state)[0, :, 0]


def labelled(model, rows, every_token=False, separator="\n\n"):
    """The logits that pointwise or stepwise rows label, and their labels."""
    found, labels = [], []
    for row in rows:
        *texts, last = row.get("completions") or [row["completion"]]
        pieces = [*((text + separator).encode() for text in texts), [*last.encode(), IM_END]]
        ids = list(row["prompt"].encode())
        for piece, label in zip(pieces, row.get("labels") or [row["label"]], strict=True):
            ids += piece
            count = len(piece) if every_token else 1
            found.append(logits(model, ids)[-count:])
            labels += [float(label)] * count
    return torch.cat(found), tensor(labels)


def test_the_pairwise_loss_favours_the_chosen_response():
    loss, margin = rm.pairwise_loss(tensor([[3.0, 2], [-500, 500]]))
    assert loss.tolist() == pytest.approx([0.31326, 1000], abs=1e-5)
    assert margin.tolist() == [1, -1000]


def test_the_pointwise_and_process_loss_is_binary_cross_entropy():
    loss, margin = rm.pointwise_loss(tensor([2.0, 2, 0]), tensor([1.0, 0, 0]))
    assert loss[:2].tolist() == pytest.approx([0.12693, 2.12693], abs=1e-5)
    assert loss[::2].mean().item() == pytest.approx(0.41004, abs=1e-5)
    assert margin.tolist() == [2, -2, 0]


@pytest.mark.parametrize(
    ("options", "end"),
    [("--micro-batch-tokens 1", [IM_END]), ("", [IM_END]), ("--no-add-eos", [])],
)
def test_a_pair_is_judged_at_each_responses_last_token(options, end, train, tiny_rm):
    trace, model = train(PAIRS, options), load(tiny_rm, HEAD)
    z = [logits(model, [*(p + text).encode(), *end])[-1] for p, *pair in TEXTS for text in pair]
    gap = torch.stack(z[::2]) - torch.stack(z[1::2])
    assert_matches(trace, model, -F.logsigmoid(gap).mean())
    assert trace.steps[0]["margin"] == pytest.approx(gap.mean().item(), abs=1e-5)
    assert trace.steps[0]["accuracy"] == pytest.approx((gap > 0).float().mean().item())


@pytest.mark.parametrize("budget", [1, 2048])
@pytest.mark.parametrize("every_token", ["", "--every-token"])
@pytest.mark.parametrize("rows", [POINTS, STEPS], ids=["pointwise", "process"])
def test_labels_give_the_mean_loss_over_their_positions(rows, every_token, budget, train, tiny_rm):
    trace, model = train(rows, every_token, "--micro-batch-tokens", budget), load(tiny_rm, HEAD)
    z, y = labelled(model, rows, bool(every_token))
    assert_matches(trace, model, -(y * F.logsigmoid(z) + (1 - y) * F.logsigmoid(-z)).mean())
    assert trace.steps[0]["accuracy"] == pytest.approx(((z > 0) == y).float().mean().item())
    assert trace.passes["update"] == (len(rows) if budget == 1 else 1)


def test_the_step_separator_joins_steps_and_belongs_to_the_one_before(train, tiny_rm):
    trace, model = train(STEPS, "--step-separator ;;;"), load(tiny_rm, HEAD)
    z, y = labelled(model, STEPS, separator=";;;")
    assert_matches(trace, model, F.binary_cross_entropy_with_logits(z, y))


def test_batch_size_sets_the_steps_but_not_the_held_out_loss(train):
    whole, parts = train(STEPS), train(STEPS, "--batch-size 2")
    assert (len(whole.steps), len(parts.steps)) == (1, 2)
    assert parts.evaluations[0]["eval/loss"] == pytest.approx(whole.steps[0]["loss"])


def test_a_language_model_gets_a_head_of_zeros(train, tiny_lm):
    trace = train(PAIRS, model=tiny_lm)
    assert not trace.weights[0]["score.weight"].any()
    assert trace.steps[0]["loss"] == pytest.approx(math.log(2)) and trace.steps[0]["accuracy"] == 0


def test_a_random_head_follows_the_seed_and_has_about_unit_norm(train, tiny_lm):
    first, again, other = (
        train(PAIRS, f"--head-init random --seed {seed}", model=tiny_lm).weights[0]["score.weight"]
        for seed in (0, 0, 1)
    )
    assert first.equal(again) and not first.equal(other) and 0.6 < first.norm() < 1.4


@pytest.mark.parametrize(
    ("rows", "options", "named"),
    [
        (PAIRS, "--head-init random", "would erase"),
        (PAIRS, "--every-token", "--every-token needs labels"),
        (PAIRS + POINTS, "", "rows.jsonl"),
    ],
)
def test_rows_and_flags_that_do_not_fit_are_refused(rows, options, named, train, capsys):
    assert named in refusal(capsys, train, rows, options)


def test_held_out_rows_of_another_kind_are_refused(train, capsys):
    assert "held_out.jsonl" in refusal(capsys, lambda: train(PAIRS, held_out=POINTS))


@pytest.mark.parametrize(
    ("rows", "options", "shown"),
    [
        (PAIRS, "", "chosen:\n1+1=2⟦<|im_end|>⟧\nrejected:\n1+1=eleven⟦<|im_end|>⟧"),
        (POINTS, "", "1+1=2⟦<|im_end|>⟧\nlabels: 1"),
        (STEPS, "", "1+1+1?1+1=2\n⟦\n⟧2+1=4⟦<|im_end|>⟧\nlabels: 1 0"),
        (STEPS, "--every-token", "1+1+1?⟦1+1=2\n\n⟧⟦2+1=4<|im_end|>⟧\nlabels: 1 0"),
    ],
)
def test_it_prints_its_first_row_with_the_judged_tokens_marked(rows, options, shown, train, capsys):
    train(rows, options)
    assert shown in capsys.readouterr().err


def lessons(kind):
    """Rows in which "aaa" is good and "zzz" is bad."""
    for i in range(48):
        prompt, words = f"Item {i}:", ["aaa", "zzz"][:: 1 if i % 2 else -1]
        yield {"prompt": prompt} | {
            "pairwise": {"chosen": "aaa", "rejected": "zzz"},
            "pointwise": {"completion": words[0], "label": words[0] == "aaa"},
            "process": {"completions": words, "labels": [word == "aaa" for word in words]},
        }[kind]


@pytest.fixture(scope="module")
def taught(tiny_lm, tmp_path_factory):
    """A run of each kind, from a language model whose pad token is its end token."""
    folder, traces = tmp_path_factory.mktemp("taught"), {}
    for kind in ("pairwise", "pointwise", "process"):
        data = write_lines(folder / f"{kind}.jsonl", lessons(kind))
        options = "--eval-split 8 --steps 25 --batch-size 8 --lr 1e-2"
        traces[kind] = traced("rm", folder, "--model", tiny_lm, "--data", data, options)
    return traces


@pytest.mark.parametrize("kind", ["pairwise", "pointwise", "process"])
def test_it_teaches_a_tiny_model_to_judge_held_out_rows(kind, taught):
    after = taught[kind].evaluations[-1]
    assert after["eval/accuracy"] == 1 and after["eval/loss"] < 0.2


@pytest.mark.parametrize("chat", [False, True])
def test_the_export_scores_the_same_in_transformers_alone_and_padded(chat, train, tiny_lm):
    from transformers import AutoTokenizer

    rows = PAIRS
    if chat:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        rows = [{key: [turn(roles[key], text)] for key, text in row.items()} for row in PAIRS]
    trace = train(rows, "--steps 2 --batch-size 3 --lr 1e-2", model=tiny_lm)
    model = load(trace.folder / "final", HEAD)
    tokenizer = AutoTokenizer.from_pretrained(trace.folder / "final")
    assert type(model).__name__ == "LlamaForSequenceClassification"
    texts = [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
    if chat:  # the score is read at the end token, not at the line break that ChatML adds
        texts = [tokenizer.apply_chat_template(text, tokenize=False) for text in texts]
    else:
        texts = [text + tokenizer.eos_token for text in texts]

    def scores(texts, side="right"):
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        return model(**batch).logits[:, 0].detach()

    z = torch.cat([scores([text]) for text in texts])
    for side in ("left", "right"):
        torch.testing.assert_close(scores(texts, side), z, atol=1e-5, rtol=0)
    margin = trace.evaluations[-1]["eval/margin"]
    assert margin > 0.01 and (z[::2] - z[1::2]).mean().item() == pytest.approx(margin, abs=1e-5)


def test_exports_serve_ppo_as_reward_critic_and_process_reward(taught, tiny_lm, tmp_path):
    judge, stepwise = (taught[kind].folder / "final" for kind in ("pairwise", "process"))
    data = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "Item 1:"}, {"prompt": "Hi"}])

    def ppo(name, *parts):
        shape = "--steps 1 --batch-size 2 --max-new-tokens 5 --out-dir"
        run("ppo", "--model", tiny_lm, "--data", data, shape, tmp_path / name, *parts)
        return steps(tmp_path / name)[0]

    plain = ppo("plain", "--reward", judge, "--critic reward")
    model = load(judge, HEAD)
    for sample in read_lines(tmp_path / "plain" / "samples.jsonl"):
        z = logits(model, sample["prompt_ids"] + sample["response_ids"])[-1]
        assert sample["reward"] == pytest.approx(z.item(), abs=1e-4)
    assert ppo("named", "--reward", judge, "--critic", judge)["loss"] == plain["loss"]
    process = ppo("process", "--reward", judge, "--critic reward --process-reward", stepwise)
    assert process["reward"] == plain["reward"] and process["loss"] != plain["loss"]
