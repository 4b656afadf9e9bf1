"""Prompts that share their openings at several depths, and a model's output with no sharing."""

import torch

from model import Config, Transformer


def tiny(window=None):
    torch.manual_seed(0)
    model = Transformer(Config(60, 32, 48, 2, 4, 2, 8, window=window), scalar_head=True)
    torch.nn.init.normal_(model.score.weight, std=0.2)
    return model


def random_prompts(rng):
    """Each is new, or repeats, cuts or branches off an earlier one."""
    prompts = []
    for _ in range(rng.randint(1, 7)):
        stem = rng.choice([[], *prompts, *prompts])
        stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        prompts.append(stem + rng.choices(range(60), k=rng.choice([0, 1, 20, 45])) or [3])
    return prompts


def by_definition(model, sample, shift=True, temperature=1.0, windows=None):
    """logp, entropy and value [3, length], from one sequence and a dense softmax."""
    tokens = torch.tensor(sample.prompt + sample.response)
    at = torch.arange(len(tokens))
    age = at[:, None] - at

    def attend(layer, q, k, v):
        window = (windows[layer] if windows else model.config.window) or len(tokens)
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k) / q.size(2) ** 0.5
        weights = scores.masked_fill((age < 0) | (age >= window), -torch.inf).softmax(dim=-1)
        return torch.einsum("hij,jhd->ihd", weights, v)

    targets = at[len(sample.prompt) :][
        torch.tensor(sample.trained or [True] * len(sample.response))
    ]
    hidden = model.hidden_states(tokens, at, attend)[targets - int(shift)]
    logp = (model.lm_head(hidden) / temperature).log_softmax(dim=-1)
    chosen = logp.gather(1, tokens[targets, None])[:, 0]
    return torch.stack([chosen, -(logp.exp() * logp).sum(dim=-1), model.values(hidden)])
