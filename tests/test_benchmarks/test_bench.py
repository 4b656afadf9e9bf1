import json
from dataclasses import asdict
from os.path import commonprefix

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bench import compare, hotspots
from bench.flops import forward_flops, useful_flops
from bench.runs import Result
from bench.tables import comparison, machine
from bench.workloads import WORKLOADS, make_rows, stop_ids
from data import Sample, pack
from infra.errors import UsageError
from infra.hf.model_config import read_config
from infra.text.encode import encode_prompt, encode_responses
from infra.text.tokenizer import load_tokenizer


def test_rows_have_the_stated_token_counts(tiny_lm):
    tokenizer = load_tokenizer(tiny_lm)
    rows = {name: make_rows(work, tokenizer, steps=3) for name, work in WORKLOADS.items()}
    prompts = {k: [len(encode_prompt(tokenizer, r["prompt"])) for r in v] for k, v in rows.items()}
    assert prompts["grpo"] == [128] * 6 and prompts["grpo-long"] == [32] * 6
    assert (len(prompts["ppo"]), min(prompts["ppo"]), max(prompts["ppo"])) == (16, 32, 64)
    shapes = [(WORKLOADS[k].group_size, WORKLOADS[k].new_tokens) for k in rows if k != "dpo"]
    assert shapes == [(8, 32), (1, 32), (8, 256), (4, 32), (8, 32), (8, 192)]
    assert set(prompts["grpo-preamble"]) == {432}
    assert len(commonprefix([row["prompt"] for row in rows["grpo-preamble"]])) == 400
    assert len(stop_ids(WORKLOADS["grpo-long"], 49_152)) == 512

    assert len({row["prompt"] for row in rows["dpo"]}) == 12  # or the reference would be cached
    pairs = [
        encode_responses(tokenizer, r["prompt"], [r["chosen"], r["rejected"]]) for r in rows["dpo"]
    ]
    assert {len(sample.prompt) for pair in pairs for sample in pair} == {128}
    assert sorted(s.length for pair in pairs[:4] for s in pair) == list(range(16, 129, 16))


def test_flops_agree_with_torchs_counter(tiny_lm):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_lm, attn_implementation="eager")
    c, prompt, response = read_config(tiny_lm), 20, 7
    fed = prompt + response - 1
    with FlopCounterMode(display=False) as counter:
        model(
            torch.zeros(1, fed, dtype=torch.long), logits_to_keep=response
        ).logits.sum().backward()
    counts = counter.get_flop_counts()
    rotary = sum(sum(ops.values()) for name, ops in counts.items() if name.endswith("rotary_emb"))
    # Eager attention also multiplies the pairs that it then masks.
    masked = 4 * c.num_layers * c.num_heads * c.head_dim * fed * (fed - 1) // 2
    _, update = useful_flops(c, "grpo", [(prompt, [response])])
    assert counter.get_total_flops() - rotary == update + 3 * masked


def test_flops_count_a_shared_prompt_once(tiny_lm):
    c, batch = read_config(tiny_lm), pack([Sample([1] * 20, [2] * n) for n in (7, 1, 3)])
    per_pair = 4 * c.num_layers * c.num_heads * c.head_dim
    per_token = forward_flops(c, [(1, [1])], lm_head=False) - per_pair
    expected = per_token * len(batch.tokens) + per_pair * (batch.positions + 1).sum()
    assert forward_flops(c, [(20, [7, 1, 3])], lm_head=False) == expected


def test_flops_count_a_preamble_once(tiny_lm):
    c, batch = read_config(tiny_lm), pack([Sample([1] * 20 + [i] * 3, [2] * 5) for i in (3, 4, 5)])
    per_pair = 4 * c.num_layers * c.num_heads * c.head_dim
    per_token = forward_flops(c, [(1, [1])], lm_head=False) - per_pair
    forward = per_token * len(batch.tokens) + per_pair * (batch.positions + 1).sum()
    forward += 2 * c.vocab_size * c.hidden_size * len(batch.targets)
    assert useful_flops(c, "grpo", [(23, [5])] * 3, preamble=20)[1] == 3 * forward


def test_our_side_runs_and_reuses_the_peers_figures(tiny_lm, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(compare, "matmul_rate", lambda *_: 1e11)
    peer = Result(9.0, 1.0, [5.0] * 2, [{"update": 4.0}] * 2, [WORKLOADS["dpo"].lengths] * 2, "")
    earlier = {"model": str(tiny_lm), "machine": machine(), "date": "2001-02-03"}
    earlier["matmul_rate"] = 2e11
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    old.write_text(json.dumps(earlier | {"results": {"dpo": {"trl": [asdict(peer)]}}}))
    work = ("dpo", "ppo", "grpo-long")
    compare.main(compare.Args(work, str(tiny_lm), 2, 1, "ours", reuse=(old,), out=new), [])

    out = capsys.readouterr().out
    assert "| dpo | TRL (reused from 2001-02-03) | 5.00 |" in out and "200 GFLOP/s" in out
    ours = {k: sides["ours"][0] for k, sides in json.loads(new.read_text())["results"].items()}
    assert set(ours["ppo"]["phases"][1]) >= {"generate", "reference", "reward", "critic", "update"}
    uneven = [n for step in ours["grpo-long"]["lengths"] for _, group in step for n in group]
    assert len(uneven) == 32 and 8 * min(uneven) < max(uneven) <= 256
    with pytest.raises(UsageError, match="another model"):
        compare.earlier_results((old,), {"model": "another"})


def test_other_tokens_are_refused():
    compare.check_lengths([[(5, [2]), (3, [4])]], [[(3, [4]), (5, [2])]], "TRL")
    with pytest.raises(UsageError, match="TRL ran other tokens in step 1"):
        compare.check_lengths([[(3, [4])]], [[(3, [5])]], "TRL")


def test_tables_leave_out_the_first_step(tiny_lm):
    def run(seconds, memory, startup):
        phases = [{"update": x} for x in seconds]
        return [Result(startup, memory, seconds, phases, [WORKLOADS["grpo"].lengths] * 3, "")]

    results = {"grpo": {"ours": run([99, 1, 3], 1, 2), "trl": run([99, 7, 9], 4, 4)}}
    row = "| grpo | TRL | 8.00 | 7.00-9.00 (2) | 4.00 | 4.0 / 103.0 | 4.00x | 0.25x | 0.50x |"
    assert row in comparison(results, read_config(tiny_lm), 1e9)


def test_self_time_leaves_out_inner_operators():
    calls = [("linear", 0, 10), ("mm", 1, 6), ("copy", 2, 1), ("mm", 10, 4)]
    events = [{"name": name, "ts": ts, "dur": dur, "tid": 0} for name, ts, dur in calls]
    assert hotspots.self_times(events) == {"linear": [4], "mm": [5, 4], "copy": [1]}
