"""Make a tiny model say given turns, and tools and environments for it to say them to."""

import functools
import importlib.util
import json
from itertools import groupby
from pathlib import Path
from unittest import mock

import tokenizers
import torch
from tiny import edit_json, make_model
from tokenizer_cases import write_bpe
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from generate import Engine
from infra.text.tokenizer import load_tokenizer

STOCK = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CHATML = ["<|im_end|>", "<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
QWENS_PLAIN = [
    f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")
]

CODE = '''
import asyncio, os, signal, sqlite3, sys, threading, time
from pathlib import Path

def double(n: int) -> int:
    """Twice a number.

    Args:
        n: The number.
    """
    return 2 * n

async def shout(text: str) -> str:
    """In capitals.

    Args:
        text: What to say.
    """
    await asyncio.sleep(0)
    return text.upper()

class Shop:
    def reset(self, budget, **row):
        self.left, self.columns = budget, sorted(row)
        return f" You have {budget}."

    def buy(self, price: int) -> dict:
        """Spend money.

        Args:
            price: How much.
        """
        if price > self.left:
            raise ValueError(f"only {self.left} left")
        self.left -= price
        return {"left": self.left}

    def balance(self) -> int:
        """What is left."""
        return self.left

    def _secret(self):
        raise AssertionError

    def get_reward(self):
        return 1 / (1 + self.left)

class Parrot:
    """It pays for each `a`, and hangs up on a `c`."""

    def reset(self, **row):
        self.turns = 0
        if "LOG" in os.environ:
            with open(os.environ["LOG"], "a") as log:
                print(os.environ.get("RANK", 0), file=log)

    def get_reply(self, text):
        self.turns += 1
        return None if "c" in text else text[::-1][:3] + "?", text.count("a") / 2 - 0.25

    async def get_reward(self):
        return self.turns / 4

def turns(environments, **columns):
    return [float(getattr(environment, "turns", 0)) for environment in environments]

def length(completion_ids, **columns):
    return [len(ids) % 7 / 7 for ids in completion_ids]
'''


def stock_model(folder, template):
    """With a released template, and a small BPE that has its family's markers."""
    is_llama = template.startswith("llama")
    special = [*LLAMA, "<|python_tag|>"] if is_llama else CHATML
    names = {"eos_token": special[0], "pad_token": special[1]}
    names |= {"bos_token": special[1]} if is_llama else {}
    make_model(folder, vocab_size=420, max_position_embeddings=4096)
    write_bpe(folder, "llama3", special, "$A", **names)
    raw = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    # As in both families, and unlike in GPT-2, line breaks stay together whatever follows them.
    words = tokenizers.Regex(r"[^\r\n\w]?\w+| ?[^\s\w]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    steps = Split(words, "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)
    raw.pre_tokenizer = Sequence(list(steps))
    raw.add_tokens(QWENS_PLAIN * (not is_llama))
    raw.save(str(folder / "tokenizer.json"))
    for file in "config.json", "generation_config.json":
        edit_json(folder / file, eos_token_id=raw.token_to_id(special[0]), pad_token_id=None)
    (folder / "chat_template.jinja").write_text((STOCK / f"{template}.jinja").read_text("utf-8"))
    return folder


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def llama(name, **arguments):
    return json.dumps({"name": name, "parameters": arguments})


def saying(folder, plans):
    """A patch under which each response follows one of `plans`: lists of turns, by a word of
    the prompt. Responses take that word's in turn. All outputs are the model's."""
    tokenizer = load_tokenizer(folder)

    @functools.cache
    def script(engine, row):
        prompt = tokenizer.decode(row.prompt)
        [options] = [own for word, own in plans.items() if word in prompt]
        plan = options[row.index % len(options)]
        return [t for turn in plan for t in [*tokenizer.encode(turn, False), tokenizer.eos_id]]

    def sample(engine, rows, hidden):
        tokens = [script(engine, row)[len(row.outputs)] for row in rows]
        drawn = torch.distributions.Categorical(logits=engine.head(hidden))
        tokens, values = torch.tensor(tokens), engine.model.values(hidden)
        numbers = torch.stack([tokens, drawn.log_prob(tokens), drawn.entropy(), values], dim=1)
        return numbers[:, None].tolist()

    return mock.patch.object(Engine, "_sample", sample)


def start_saying(folder, plans, rank):
    saying(folder, plans).start()


def stretches(sample, trained):
    """The runs of a logged episode's tokens that were sampled, or those that were inserted."""
    pairs = groupby(zip(sample["response_ids"], sample["trained"], strict=True), lambda x: x[1])
    return [[token for token, _ in run] for own, run in pairs if own == trained]
