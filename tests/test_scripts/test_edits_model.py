"""Edits to model.py hold under every speed and memory option, and a loss can have the logits."""

import functools
import runpy
import sys
from unittest import mock

import pytest
import torch
from launcher import spawn
from probes import assert_same_gradient, gradients, load
from scripts import ROOT, steps, words, write_lines
from test_accel.test_gpu_path import random_batch, tiny

import model
from infra.accel import compiled, host
from infra.accel.compute import Compute


def edited(source, copy, changes):
    text = (ROOT / source).read_text(encoding="utf-8")
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    copy.write_text(text, encoding="utf-8")
    return copy


# Block.forward

LAST_LINE = "return self.after_attention(x, attend(self.layer, q, k, v).flatten(1))"
GATED = """gate = x.sigmoid() / (self.layer + 1)
        return gate * self.after_attention(x, attend(self.layer, q, k, v).flatten(1).tanh())"""
DROPOUT = "return self.after_attention(x, F.dropout(attend(self.layer, q, k, v).flatten(1)))"
OPTIONS = {
    "compile": {"compile": True},
    "checkpointing": {"activation_checkpointing": True},
    "offload": {"offload": ("parameters",)},
    "all": {"compile": True, "activation_checkpointing": True, "offload": ("parameters",)},
}


@pytest.fixture
def edit_block(tmp_path, monkeypatch):
    def edit_block(line):
        copy = runpy.run_path(str(edited("model.py", tmp_path / "model.py", {LAST_LINE: line})))
        monkeypatch.setattr(model.Block, "forward", copy["Block"].forward)

    monkeypatch.setattr(host, "is_apart_from", lambda device: True)  # the CPU stands in for a GPU
    return edit_block


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile makes. They go through autograd's tracing, then run eagerly."""
    made = []

    def backend(graph, inputs):
        made.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(compiled, "_compiled", functools.cache(compiled._compiled.__wrapped__))
    torch.compiler.reset()
    return made


def gradient(network):
    torch.manual_seed(0)
    for seed in range(3):
        sum(network(random_batch(seed, 20))).sum().backward()
    return gradients(network)


@pytest.mark.parametrize("option", OPTIONS)
def test_an_edit_to_the_block_holds_with_no_graph_per_layer_or_length(option, edit_block, graphs):
    before = gradient(tiny())
    edit_block(GATED)
    expected = gradient(tiny())
    assert not torch.allclose(expected["norm.weight"], before["norm.weight"], rtol=0.01)
    network = Compute("cpu", **OPTIONS[option]).apply(tiny())
    graphs.clear()  # the probe's
    assert_same_gradient(gradient(network), expected)
    assert len(graphs) == 2 * ("compile" in OPTIONS[option])


@pytest.mark.parametrize("option", ["checkpointing", "offload"])
def test_dropout_in_a_block_is_drawn_alike_when_it_is_recomputed(option, edit_block):
    edit_block(DROPOUT)
    network = Compute("cpu", **OPTIONS[option]).apply(tiny())
    assert_same_gradient(gradient(network), gradient(tiny()))


# The logits

ROWS = [{"prompt": "Hi", "completion": " there"}, {"prompt": "One, two", "completion": ", 3"}]
Z_LOSS = {  # Chowdhery et al. 2022
    "logp, entropy, _ = policy(batch)": (
        "logp, entropy, _, logits = policy(batch, with_logits=True)\n"
        "        logp = logp - logits.logsumexp(dim=-1) ** 2"
    )
}


def run_file(path, *parts):
    with mock.patch.object(sys, "argv", [str(path), *words(*parts)]):
        runpy.run_path(str(path), run_name="__main__")


@pytest.fixture
def z_loss(tiny_lm, tmp_path):
    """The command of an sft.py that has a z-loss."""
    script = edited("sft.py", tmp_path / "mine.py", Z_LOSS)
    data = write_lines(tmp_path / "rows.jsonl", ROWS)
    sizes = "--steps 1 --batch-size 2 --no-add-eos --device cpu --out-dir"
    return script, "--model", tiny_lm, "--data", data, sizes, tmp_path / "run"


@pytest.mark.parametrize(
    ("ranks", "flags", "tolerance"),
    [(1, "", 1e-4), (1, "--dtype float16", 1e-2), (3, "", 1e-4)],  # one of three ranks has no row
)
def test_a_loss_on_the_logits_equals_transformers(ranks, flags, tolerance, z_loss, tiny_lm):
    theirs, terms = load(tiny_lm), []
    for row in ROWS:
        ids, n = torch.tensor([*(row["prompt"] + row["completion"]).encode()]), len(row["prompt"])
        logits = theirs(ids[None]).logits[0, n - 1 : -1]
        cross_entropy = torch.nn.functional.cross_entropy(logits, ids[n:], reduction="none")
        terms.append(cross_entropy + logits.logsumexp(dim=-1) ** 2)
    loss = torch.cat(terms).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in theirs.parameters()])

    spawn(ranks, run_file, *z_loss, flags).succeeded() if ranks > 1 else run_file(*z_loss, flags)
    [step] = steps(z_loss[-1])
    assert step["loss"] == pytest.approx(loss.item(), rel=tolerance)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=tolerance)


def test_the_logits_are_refused_where_ranks_split_the_vocabulary(z_loss):
    job = spawn(2, run_file, *z_loss, "--tp 2")
    assert job.statuses == [2, 2] and "leave out --tp" in job.output
    assert "Traceback" not in job.output


def test_the_reference_under_adapters_gives_the_initial_logits(tiny_lm, tmp_path):
    line = "logp, entropy, _ = policy(batch)"
    drift = """from infra.accel.lora import WithoutAdapters
        logp, _, _, logits = policy(batch, with_logits=True)
        logits_ref = WithoutAdapters(policy)(batch, with_logits=True).logits
        entropy = (logits - logits_ref).abs().mean(dim=-1)
        stats.add(reference=logits_ref.mean(dim=-1))"""
    script = edited("sft.py", tmp_path / "mine.py", {line: drift})
    inputs = "--model", tiny_lm, "--data", write_lines(tmp_path / "rows.jsonl", ROWS)
    flags = "--steps 2 --batch-size 2 --lora-rank 2 --lr 0.05 --device cpu --out-dir"
    run_file(script, *inputs, flags, tmp_path / "run")
    first, second = steps(tmp_path / "run")
    assert first["entropy"] == 0 and second["entropy"] > 0.01
    assert second["reference"] == pytest.approx(first["reference"], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_logits_are_float32_and_give_the_logp_at_the_same_temperature(dtype):
    network, batch = tiny(dtype=dtype), random_batch(0, 20)
    *output, logits = network(batch, 0.7, with_logits=True)
    torch.testing.assert_close(output, list(network(batch, 0.7)), atol=0, rtol=0)
    logp = logits.log_softmax(dim=-1).gather(1, batch.targets[:, None])[:, 0]
    torch.testing.assert_close(logp, output[0])
