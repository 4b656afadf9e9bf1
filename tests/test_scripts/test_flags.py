"""Every flag is read in a real run. Here too are those that other tests set only in infra."""

import dataclasses
import importlib
import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from pages import SCRIPTS
from probes import assert_same_gradient, load, refusal, traced, turn
from scripts import ROOT, words, write_lines
from test_record.test_trackers import _leveldb_records
from tiny import edit_json, make_tokenizer

from infra import sampling
from infra.cli import parse
from infra.record import config
from infra.rows.tasks import import_file

# Flags that switch on the code which reads others.
SHARED = "--eval-split 2 --eval-every 1 --patience 9 --schedule cosine --lora-rank 2"
ROLLOUTS = """--reward {reward} --max-new-tokens 4 --group-size 2 --no-stop-penalty -1
    --min-response-len 2 --short-penalty 1 --overlong-buffer 1 --dynamic-sampling
    --penalty-mode add --quantize rollout"""
SWITCHES = {
    "ppo": ROLLOUTS + " --kl-target 1 --maxent-coeff 0.1 --process-reward {rm}",
    "grpo": ROLLOUTS + " --advantage reinforce++ --update-epochs 2",
    "distill": "--teacher {lm} --reward {reward} --max-new-tokens 4 --divergence jsd",
}
ELSEWHERE = {
    *("config", "out_dir", "resume", "upload_to"),  # read before there is an Args, or by name
    "sequence_parallel",  # needs ranks
    *("max_turns", "tool_timeout", "tool_threads"),  # need episodes: see test_agents/
}


def classes(args):
    yield type(args)
    for value in vars(args).values():
        yield from classes(value) if dataclasses.is_dataclass(value) else ()


def is_a_use(frame):
    """Checking a flag, recording it, and copying or comparing its group do not count."""
    if frame.f_code.co_name in ("replace", "_replace", "__eq__", "__hash__", "__repr__"):
        return False
    if frame.f_globals["__name__"] in ("infra.flags", "infra.record.config"):
        return False
    while frame and frame.f_code.co_name != "__post_init__":
        frame = frame.f_back
    return frame is None


@pytest.fixture
def unread(tiny_lm, tiny_rm, tmp_path):
    """The flags that a script's `main` never reads from its real `Args` in two steps."""
    (tmp_path / "varied.py").write_text(REWARD)

    def unread(script, module):
        answers = {"chosen": " a", "rejected": " b"} if script == "dpo" else {"completion": " a"}
        rows = [{"prompt": str(i), "label": script == "sft" or i % 2, **answers} for i in range(6)]
        inputs = "--model", tiny_lm, "--data", write_lines(tmp_path / "rows.jsonl", rows)
        switches = SWITCHES.get(script, "").format(
            reward=tmp_path / "varied.py", rm=tiny_rm, lm=tiny_lm
        )
        sizes = "--epochs 1 --batch-size 2 --device cpu --out-dir", tmp_path / "run"
        args = parse(module.Args, script, "sentiment", words(*inputs, *sizes, SHARED, switches))
        left = set(config.flatten(args))

        def spy(self, name):
            if name in left and is_a_use(sys._getframe(1)):
                left.remove(name)
            return object.__getattribute__(self, name)

        with ExitStack() as stack:
            for cls in classes(args):
                stack.enter_context(mock.patch.object(cls, "__getattribute__", spy))
            module.main(args)
        return sorted(left - ELSEWHERE)

    return unread


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_flag_is_read_in_a_real_run(script, unread):
    assert unread(script, importlib.import_module(script)) == []


def test_a_flag_that_is_only_named_checked_and_recorded_counts_as_unread(unread, tmp_path):
    text = (ROOT / "dpo.py").read_text(encoding="utf-8")
    for old, new in ("args.label_smoothing", "0.0"), ("args.sft_coeff", "0.0"):
        text = text.replace(old, new)
    (tmp_path / "mine.py").write_text(text + "\n# args.sft_coeff\n", encoding="utf-8")
    assert unread("dpo", import_file(str(tmp_path / "mine.py"))) == ["label_smoothing", "sft_coeff"]


REWARD = "def reward(completion_ids, **_):\n    return [sum(ids) % 17 for ids in completion_ids]"


@pytest.fixture
def train(tiny_lm, tmp_path):
    (tmp_path / "varied.py").write_text(REWARD)

    def train(*parts, rows=({"prompt": "Hi"},), script="ppo"):
        data = write_lines(tmp_path / "rows.jsonl", rows)
        inputs = "--model", tiny_lm, "--data", data, "--reward", tmp_path / "varied.py"
        sizes = f"--steps 1 --batch-size {len(rows)} --max-new-tokens 6 --log-samples 99"
        return traced(script, tmp_path, *inputs, sizes, "--no-shuffle", *parts)

    return train


def prompts(trace, split="train"):
    return [sample["prompt"] for sample in trace.samples(split)]


def test_the_template_and_the_system_prompt_reach_the_sampled_prompt(train, tmp_path):
    chat = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompts(train()) == ["Hi"]
    assert prompts(train("--chat-template always")) == [chat]
    rows, template = [{"prompt": [turn("user", "Hi")]}], tmp_path / "mine.jinja"
    assert prompts(train("--chat-template none", rows=rows)) == ["Hi"]
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}")
    trace = train("--system-prompt Hush --chat-template", template, rows=rows)
    assert prompts(trace) == ["system: Hush;user: Hi;"]


def test_another_tokenizer_encodes_the_prompts_and_is_exported(train, tmp_path):
    file = make_tokenizer(tmp_path / "other") / "tokenizer.json"
    edit_json(file, normalizer={"type": "Lowercase"})
    trace = train("--tokenizer", file.parent)
    assert trace.samples()[0]["prompt_ids"] == list(b"hi")
    assert (trace.folder / "final/tokenizer.json").read_text() == file.read_text()


def test_columns_and_limits_choose_the_rows(train, capsys):
    rows = [{"prompt": "unused", "ask": text} for text in ("ab", "abcdef", "cd", "ef")]

    def first_three(options):
        return prompts(train("--columns prompt=ask --batch-size 3", options, rows=rows))

    assert first_three("--max-rows 2") == ["ab", "abcdef", "ab"]
    assert first_three("--max-prompt-len 3") == first_three("--max-len 9") == ["ab", "cd", "ef"]
    assert first_three("--max-prompt-len 3 --too-long truncate") == ["ab", "def", "cd"]
    assert "--max-prompt-len 3" in refusal(
        capsys, first_three, "--max-prompt-len 3 --too-long error"
    )


def test_held_out_rows_are_split_off_and_capped(train):
    rows = [{"prompt": text} for text in "abcdef"]
    whole, capped = (train(f"--eval-split 3 {cap}", rows=rows) for cap in ("", "--max-eval-rows 2"))
    assert len(set(prompts(whole))) == 3 and set(prompts(whole)).isdisjoint(prompts(whole, "eval"))
    assert [len(set(prompts(trace, "eval"))) for trace in (whole, capped)] == [3, 2]


def test_data_weights_set_each_sources_share(train, tmp_path):
    files = [write_lines(tmp_path / f"{text}.jsonl", [{"prompt": text}] * 4) for text in "ab"]
    trace = train("--batch-size 8 --data-weights 3 1 --data", *files)
    assert sorted(prompts(trace)) == list("aaaaaabb")


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ("--top-k 3", lambda p, token, seen: (p > p[token]).sum() < 3),
        ("--top-p 0.2", lambda p, token, seen: p[p > p[token]].sum() < 0.2),
        ("--repetition-penalty 1e9 --top-k 3", lambda p, token, seen: token not in seen),
    ],
)
def test_a_filter_keeps_out_tokens_that_are_drawn_without_it(options, allowed, train, tiny_lm):
    model = load(tiny_lm)

    def obeyed(options):
        for s in train("--group-size 8 --max-new-tokens 16", options).samples():
            ids = s["prompt_ids"] + s["response_ids"]
            p = model(torch.tensor([ids])).logits[0].softmax(-1)
            yield from (allowed(p[t - 1], ids[t], ids[:t]) for t in range(2, len(ids)))

    assert all(obeyed(options)) and not all(obeyed(" ".join(options.split()[2:])))


def test_stop_texts_end_a_response_but_not_before_min_new_tokens(train):
    def lengths(*parts):
        samples = train("--group-size 16", *parts).samples()
        return {len(sample["response_ids"]) for sample in samples}

    letters = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    for sample in train("--group-size 16 --stop", *letters).samples():
        *before, last = map(chr, sample["response_ids"])
        assert set(before).isdisjoint(letters) and (last in letters or len(before) == 5)
    assert min(lengths("--stop-ids", *range(200))) == 1
    assert min(lengths("--min-new-tokens 3 --stop-ids", *range(200))) == 4


def test_reinforce_plus_plus_is_ppo_with_values_of_zero(train, monkeypatch):
    """So PPO's --normalize-reward serves it. In the second step, the KL and the head could act."""

    def same_draws(*args, real=sampling.generate, **options):
        torch.manual_seed(0)
        return real(*args, **options)

    monkeypatch.setattr(sampling, "generate", same_draws)
    common = "--steps 2 --group-size 4 --kl-coeff 0.5 --gamma 0.9 --lr 0.05 --adam-eps 0.1"
    as_ppo = "--value-coeff 0 --gae-lambda 1 --update-epochs 1"
    expected = train(common, "--advantage reinforce++", script="grpo").gradients[1]
    plain, normalised = (train(common, as_ppo, more) for more in ("", "--normalize-reward"))
    assert_same_gradient({name: plain.gradients[1][name] for name in expected}, expected)
    assert normalised.steps[1]["grad_norm"] != pytest.approx(plain.steps[1]["grad_norm"], rel=1e-3)


def test_a_process_reward_model_remembers_its_separator(train, tiny_lm, tmp_path, capsys):
    def judge(model, **row):
        data = write_lines(tmp_path / "labelled.jsonl", [{"prompt": "Hi"} | row])
        trace = traced("rm", tmp_path, "--step-separator ; --model", model, "--data", data)
        return trace.folder / "final"

    def warned(*parts):
        train("--process-reward", *parts)
        return "trained with --step-separator ';'" in capsys.readouterr().err

    stepwise = judge(tiny_lm, completions=["a", "b"], labels=[True, False])
    assert warned(stepwise) and not warned(stepwise, "--step-separator ;")
    assert not warned(judge(stepwise, chosen="a", rejected="b"))


def test_wandb_takes_its_project_entity_and_tags_from_its_own_variables(
    train, monkeypatch, tmp_path
):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    settings = dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path / "home"))
    settings |= {"MODE": "offline", "ERROR_REPORTING": "false"}
    for name, value in (settings | {"PROJECT": "dpo", "ENTITY": "lab", "TAGS": "a,b"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        [log] = train("--tracker wandb").folder.glob("wandb/offline-*/*.wandb")
    finally:
        wandb.teardown()
    records = map(Record.FromString, _leveldb_records(log.read_bytes()))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.entity, list(run.tags)) == ("dpo", "lab", ["a", "b"])


def test_ppo_prints_its_first_prompt(train, capsys):
    train()
    assert "The first example:\nHi\n" in capsys.readouterr().err
