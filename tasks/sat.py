"""Random 3-SAT: read a formula, write a DPLL search, and end with the verdict.

A problem is one line, `clauses [SEP] trace SAT|UNSAT`, with a token between each two spaces:

    1 2 0 -1 2 0 -1 -2 0 [SEP] ( 1 0 2 0 ) ( -1 0 2 0 SAT

`x 0` sets a literal, `(` opens a guess and `)` gives it up. tools/make_sat.py writes a tokenizer
and a small model for this vocabulary; `--task sat --data FILE` trains on your own lines.
"""

import math
import random
import re
from collections import defaultdict

SETTINGS = {
    "max_new_tokens": 400,
    "stop": ["SAT"],  # UNSAT ends with it too
    "sft": {"steps": 1000, "batch_size": 16, "lr": 2e-3, "schedule": "cosine", "warmup": 50},
    "rm": {"steps": 300, "batch_size": 16, "lr": 5e-4, "step_separator": " 0", "add_eos": False},
    "grpo": {"pass_score": 0},
    "ppo": {"steps": 60, "minibatch_size": 16, "update_epochs": 1, "lr": 2e-4, "gae_lambda": 1}
    | {"kl_coeff": 0.01, "step_separator": " 0"},
}
MAX_ID = 30
LENGTH_COST = 0.01
VERDICTS = ("SAT", "UNSAT")
LITERALS = [str(x) for x in range(-MAX_ID, MAX_ID + 1)]  # with the 0 that ends a clause
VOCABULARY = [*LITERALS, "(", ")", "[SEP]", *VERDICTS, "[EOS]", "[UNK]"]


def dpll(clauses: list[list[int]]) -> list[str]:
    """The search as tokens. It ends with SAT, or with nothing if this branch fails."""
    trace = []
    while all(clauses) and (unit := next((c[0] for c in clauses if len(c) == 1), None)):
        trace += [str(unit), "0"]
        clauses = _assign(clauses, unit)
    if not clauses:
        return [*trace, "SAT"]
    if not all(clauses):
        return trace
    weights: dict[int, float] = defaultdict(float)
    for clause in clauses:
        for literal in clause:
            weights[abs(literal)] += 2.0 ** (1 - len(clause))
    variable = max(weights, key=weights.__getitem__)  # on a tie, the first seen
    for guess in (variable, -variable):
        trace += ["(", str(guess), "0", *dpll(_assign(clauses, guess))]
        if trace[-1] == "SAT":
            break
        trace.append(")")
    return trace


def _assign(clauses: list[list[int]], literal: int) -> list[list[int]]:
    return [[x for x in c if x != -literal] for c in clauses if literal not in c]


def solve(clauses: list[list[int]]) -> str:
    """A formula's whole line."""
    formula, trace = [str(x) for clause in clauses for x in (*clause, 0)], dpll(clauses)
    return " ".join([*formula, "[SEP]", *trace, *([] if "SAT" in trace else ["UNSAT"])])


def problems(count: int, rng: random.Random, smallest: int = 6, largest: int = 10) -> list[str]:
    """Half are satisfiable, at each size alike, so that a formula's length gives nothing away."""
    lines: list[str] = []
    while len(lines) < count:
        variables = range(1, rng.randint(smallest, largest) + 1)
        size = rng.randint(math.ceil(4.1 * len(variables)), math.floor(4.4 * len(variables)))
        found: dict[str, str] = {}
        while len(found) < 2:
            triples = [rng.sample(variables, 3) for _ in range(size)]
            line = solve([[v if rng.random() < 0.5 else -v for v in three] for three in triples])
            found[line.rpartition(" ")[2]] = line
        lines += found.values()
    return lines[:count]


def rows(split: str) -> list[dict]:
    """Two independent draws from some 10^70 formulas, so the splits never meet."""
    rng = random.Random(split)
    lines = problems(4096 if split == "train" else 512, rng)
    return [augment({"text": line}, rng) for line in lines]


def prepare(row: dict) -> dict:
    """Split a line into prompt, completion and answer, and add labelled steps for rm.py."""
    if "text" not in row:
        return row
    tokens = re.sub(r"-\s+", "-", row["text"]).replace("[EOS]", "").split()  # `- 3` is older
    if unknown := set(tokens) - set(VOCABULARY):
        raise ValueError(f"{min(unknown)!r} is not a SAT token; variables go up to {MAX_ID}")
    if tokens.count("[SEP]") != 1 or tokens[-1] not in VERDICTS:
        raise ValueError("a line must be `clauses [SEP] trace SAT|UNSAT`")
    formula, trace = " ".join(tokens).split("[SEP]")
    columns = {"prompt": formula + "[SEP]", "completion": trace, "answer": tokens[-1]}
    return columns | _labelled_steps(formula, trace)


def _labelled_steps(formula: str, trace: str) -> dict:
    """A step sets one literal, or gives the verdict. Half the traces end in a wrong step."""
    rng, steps = random.Random(formula), re.findall(r".*? 0|.+", trace)
    if rng.random() < 0.5:
        return {"completions": steps, "labels": [True] * len(steps)}
    at = rng.randrange(len(steps))
    right, literals = steps[at], sorted(set(formula.split()) - {"0"})
    while steps[at] == right:
        brackets = rng.choice(["", " (", " ) (", " )", re.sub(r" [^()]+$", "", right)])
        ending = rng.choice(VERDICTS) if rng.random() < 0.3 else f"{rng.choice(literals)} 0"
        steps[at:] = [f"{brackets} {ending}"]
    return {"completions": steps, "labels": [True] * at + [False]}


def augment(row: dict, rng: random.Random) -> dict:
    """Give the variables new names, each time a row is read."""
    names = [0, *rng.sample(range(1, MAX_ID + 1), MAX_ID)]

    def rename(text: str) -> str:
        return re.sub(r"\d+", lambda number: str(names[int(number[0])]), text)

    renamed = {key: rename(row[key]) for key in ("text", "prompt", "completion") if key in row}
    steps = {"completions": list(map(rename, row["completions"]))} if "completions" in row else {}
    return row | renamed | steps


def reward(completions: list[str], answer: list[str], **columns: list) -> list[float]:
    """exp(-0.01 x tokens) for the right verdict, else -1. The trace is not checked."""
    found = map(_verdict, completions)
    return [
        math.exp(-LENGTH_COST * length) if verdict == right else -1.0
        for (verdict, length), right in zip(found, answer, strict=True)
    ]


def accuracy(completions: list[str], answer: list[str], **columns: list) -> list[float]:
    """To log beside the reward: --reward sat sat:accuracy --reward-weights 1 0."""
    return [float(_verdict(c)[0] == right) for c, right in zip(completions, answer, strict=True)]


def _verdict(text: str) -> tuple[str, int]:
    """The first verdict, and the number of tokens up to and with it."""
    numbered = enumerate(text.split(), start=1)
    return next(((token, length) for length, token in numbered if token in VERDICTS), ("none", 0))
