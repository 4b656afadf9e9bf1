"""One row -> one `Example`: tokenised, and within the length limits."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from data import Example, Sample
from infra.errors import UsageError
from infra.rows import shapes
from infra.text.encode import encode_prompt, encode_responses, encode_steps
from infra.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Recipe:
    """Every option that changes how a row is tokenised."""

    kind: shapes.Kind
    max_prompt_len: int | None
    max_len: int  # of a prompt and a response together
    reserve: int  # the part of max_len that is kept for a response yet to be sampled
    too_long: Literal["drop", "truncate", "error"]
    add_eos: bool
    step_separator: str


def make_example(
    columns: shapes.Columns, tokenizer: Tokenizer, recipe: Recipe, notes: Counter[str]
) -> Example | None:
    """None if the row is left out. That, and any other surprise, is counted in `notes`."""
    row = shapes.parse(columns, recipe.kind)
    if recipe.kind == "demonstrations" and row.labels:
        if row.labels[0] < 0.5:
            notes["left out for a false label"] += 1
            return None
        row = replace(row, labels=[])

    example = _fit(_encode(row, columns, tokenizer, recipe), tokenizer.bos_id, recipe, notes)
    if example is None:
        return None
    if _is_tie(example):
        notes["kept with identical chosen and rejected"] += 1
    if recipe.kind == "labelled" and len(example.samples) == 1 and not row.steps:
        return replace(example, step_ends=[len(example.samples[0].response)])
    return example


def _encode(
    row: shapes.Row, columns: shapes.Columns, tokenizer: Tokenizer, recipe: Recipe
) -> Example:
    tools, extras = shapes.template_inputs(columns)
    samples: list[Sample] = []
    ends: list[int] = []
    if row.steps:
        sample, ends = encode_steps(
            tokenizer, row.prompt, row.steps, recipe.step_separator, recipe.add_eos
        )
        samples = [sample]
    elif row.responses:
        samples = encode_responses(
            tokenizer, row.prompt, row.responses, recipe.add_eos, tools, extras
        )
    prompt = samples[0].prompt if samples else encode_prompt(tokenizer, row.prompt, tools, extras)
    return Example(0, shapes.reward_columns(columns, row.prompt), prompt, samples, row.labels, ends)


def _fit(whole: Example, bos_id: int | None, recipe: Recipe, notes: Counter[str]) -> Example | None:
    room = recipe.max_len - recipe.reserve
    length = len(whole.prompt) + max((len(s.response) for s in whole.samples), default=0)
    prompt_room = recipe.max_prompt_len or len(whole.prompt)
    if len(whole.prompt) > prompt_room:
        limit, length = f"--max-prompt-len {prompt_room}", len(whole.prompt)
    elif length > room:
        limit = f"--max-len {recipe.max_len}"
        limit += f" less --max-new-tokens {recipe.reserve}" if recipe.reserve else ""
    else:
        return whole

    if recipe.too_long == "error":
        raise UsageError(
            f"{length} tokens are over {limit}; raise the limit, or use --too-long drop or truncate"
        )
    if recipe.too_long == "drop":
        notes[f"dropped for being over {limit}"] += 1
        return None
    # Where responses are given, only --max-prompt-len says how much of the prompt may go.
    prompt = _cut_left(
        whole.prompt, prompt_room if whole.samples else min(prompt_room, room), bos_id
    )
    example = _cut_right(replace(whole, prompt=prompt), room - len(prompt))
    if not all(s.length for s in example.samples) or (_is_tie(example) and not _is_tie(whole)):
        notes[f"dropped as {limit} leaves nothing to learn"] += 1
        return None
    notes[f"truncated to {limit}"] += 1
    return example


def _cut_left(prompt: list[int], room: int, bos_id: int | None) -> list[int]:
    if len(prompt) <= room:
        return prompt
    start = prompt[:1] if prompt[0] == bos_id else []
    return start + prompt[len(prompt) - room + len(start) :]


def _cut_right(example: Example, room: int) -> Example:
    room = max(room, 0)
    ends = [end for end in example.step_ends if end <= room]
    if ends != example.step_ends:  # a step's label is about the whole step
        room = max(ends, default=0)
        example = replace(example, labels=example.labels[: len(ends)], step_ends=ends)
    samples = [
        Sample(example.prompt, s.response[:room], s.trained and s.trained[:room])
        for s in example.samples
    ]
    return replace(example, samples=samples)


def _is_tie(example: Example) -> bool:
    return len(example.samples) == 2 and example.samples[0].response == example.samples[1].response
