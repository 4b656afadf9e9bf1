"""Watch a script's weights, gradients and passes as it runs, and redo its sums in transformers."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
from scripts import evaluations, read_lines, run, steps

from infra.optim import Optimizer
from model import Transformer


@dataclass
class Trace:
    folder: Path
    weights: list = field(default_factory=list)  # by name, before each optimiser step
    gradients: list = field(default_factory=list)  # likewise, before clipping
    tokens: Counter = field(default_factory=Counter)  # fed to a model, by kind of pass
    passes: Counter = field(default_factory=Counter)

    @property
    def steps(self):
        return steps(self.folder)

    @property
    def evaluations(self):
        return evaluations(self.folder)

    def samples(self, split="train"):
        return [s for s in read_lines(self.folder / "samples.jsonl") if s["split"] == split]


def traced(script, parent, *parts):
    """Run a script on the CPU in this process, with its output in a new folder under `parent`."""
    trace, trained = Trace(Path(tempfile.mkdtemp(dir=parent)) / "run"), []
    init, step, hidden_states = Optimizer.__init__, Optimizer.step, Transformer.hidden_states

    def spy_init(self, model, *args, **kwargs):
        trained.append(model)
        init(self, model, *args, **kwargs)

    def spy_step(self):
        trace.weights.append({n: p.detach().clone() for n, p in trained[0].named_parameters()})
        trace.gradients.append(gradients(trained[0]))
        return step(self)

    def spy_hidden_states(self, tokens, positions, attend):
        if self not in trained:
            kind = "frozen"
        elif hasattr(attend, "__self__"):  # a KV pool's
            kind = "generate"
        else:
            kind = "update" if torch.is_grad_enabled() else "no_grad"
        trace.tokens[kind] += len(tokens)
        trace.passes[kind] += 1
        return hidden_states(self, tokens, positions, attend)

    with (
        mock.patch.multiple(Optimizer, __init__=spy_init, step=spy_step),
        mock.patch.object(Transformer, "hidden_states", spy_hidden_states),
    ):
        run(script, "--device cpu --out-dir", trace.folder, *parts)
    return trace


def refusal(capsys, call, *args):
    """The message with which a call exits with status 2."""
    with pytest.raises(SystemExit) as caught:
        call(*args)
    assert caught.value.code == 2
    return capsys.readouterr().err


def gradients(model):
    return {
        name.removeprefix("model."): torch.zeros_like(p) if p.grad is None else p.grad.clone()
        for name, p in model.named_parameters()
    }


def assert_same_gradient(ours, theirs, tolerance=1e-4):
    """Relative to the largest entry, so that a small gradient cannot pass by being small."""
    assert ours.keys() == theirs.keys()
    size = max(g.abs().max() for g in theirs.values())
    assert size > 0
    assert max((ours[name] - theirs[name]).abs().max() for name in ours) <= tolerance * size


def assert_matches(trace, model, loss):
    """The run's first step had this loss of a transformers model, and its gradient."""
    loss.backward()
    assert trace.steps[0]["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
    assert_same_gradient(trace.gradients[0], gradients(model))


def load(folder, head="CausalLM", weights=None):
    """A transformers model, perhaps with a trace's weights."""
    import transformers

    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)
    # transformers gives the pad token's embedding no gradient, even where it is a real end token.
    model.get_input_embeddings().padding_idx = None
    if weights:
        set_weights(model, weights)
    return model


@torch.no_grad()
def set_weights(model, weights):
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name.removeprefix("model.")])


def logprobs(model, prompt, response, temperature=1.0):
    """Each response token's log-probability and entropy, from this sequence alone."""
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    dist = torch.distributions.Categorical(logits=logits / temperature)
    return dist.log_prob(torch.tensor(list(response))), dist.entropy()


def turn(role, content):
    return {"role": role, "content": content}
