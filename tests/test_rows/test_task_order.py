"""--data, --task and --reward each name a task: whose `prepare` runs in a script's set-up."""

import random
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from scripts import flags, write_lines
from tiny import make_model

from infra.errors import UsageError
from infra.inputs import Setup
from tasks import gsm8k

ASK = "\n\n" + gsm8k.ANSWER_FORMAT[1]
PREFIX = "def prepare(row): return row | {'question': 'Q: ' + row['question']}"
SHOUT = "def prepare(row): return row | {'prompt': row['prompt'][0]['content'].upper()}\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def set_up(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines("rows.jsonl", [{"question": "Twice 9?", "answer": "#### 18"}])

    def set_up(code, line):
        Path("mine.py").write_text(code)
        args = flags(
            "grpo", "--model", model, "--cache-dir cache --max-rows 1 --task mine.py", line
        )
        run = SimpleNamespace(args=args.run, started=datetime.now())
        setup = Setup(run, args.models, args.compute, args.sampling, args.rewards)
        setup.load_data(args.data, "prompts", 1)
        return setup

    return set_up


def asked(example):
    """The user's text, which must also be what the tokens spell."""
    prompt = example.row["prompt"]
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    assert text in bytes(token for token in example.prompt if token < 256).decode()
    return text


@pytest.mark.parametrize(
    "code, expected",
    [
        ("SETTINGS = {}", "Twice 9?" + ASK),
        (PREFIX, "Q: Twice 9?" + ASK),
        ("def prepare(row): return {'prompt': 'Sum: ' + row['question']}", "Sum: Twice 9?" + ASK),
        (PREFIX.replace("Q: ", "End with ####. "), "End with ####. Twice 9?"),
        (Path(gsm8k.__file__).read_text("utf-8"), "Twice 9?" + ASK),
    ],
    ids=["no prepare", "edited question", "own prompt", "own wording", "a copy"],
)
def test_the_format_that_a_reward_demands_is_asked_for_once(set_up, code, expected):
    assert asked(set_up(code, "--data rows.jsonl --reward gsm8k").train[0]) == expected


def test_a_reward_with_no_format_adds_nothing_aloud_and_the_cache_tells_them_apart(set_up, capsys):
    assert asked(set_up(PREFIX, "--data rows.jsonl --reward gsm8k").train[0]).endswith(ASK)
    assert "takes the place" not in capsys.readouterr().err
    setup = set_up(PREFIX, "--data rows.jsonl --reward gsm8k:flexible")
    assert asked(setup.train[0]) == "Q: Twice 9?"
    assert "takes the place of the one in --reward gsm8k" in capsys.readouterr().err


def test_a_task_prepares_and_augments_another_tasks_rows_and_may_keep_its_reward(set_up):
    code = SHOUT + "def augment(row, rng): return row | {'prompt': row['prompt'] + '!'}"
    setup = set_up(code, "--data arithmetic")
    assert asked(setup.train[0])[:7] == asked(setup.held_out[0])[:7] == "WHAT IS"
    assert asked(setup.train.read(0, random.Random(0))) == asked(setup.train[0]) + "!"
    assert setup.reward_specs == ["arithmetic"]


def test_the_datas_own_prepare_runs_first_and_none_runs_twice(set_up):
    own = "FILES = {'train': 'rows.jsonl'}\n" + PREFIX
    Path("theirs.py").write_text(own.replace("Q: ", "Theirs: "))
    assert asked(set_up(own, "--data theirs.py").train[0]) == "Q: Theirs: Twice 9?"
    assert asked(set_up(own, "--data mine.py").train[0]) == "Q: Twice 9?"


def test_in_a_mixture_with_files_a_task_prepares_only_those_and_says_so(set_up, capsys):
    train = set_up(PREFIX, "--data arithmetic rows.jsonl --max-rows 2").train
    assert (asked(train[0])[:7], asked(train[1])) == ("What is", "Q: Twice 9?")
    assert "arithmetic: --task prepares only the other sources" in capsys.readouterr().err


def test_a_failure_names_the_later_tasks_file(set_up):
    with pytest.raises(UsageError, match=r"arithmetic, train row 1: .*KeyError.*mine.py, line 1"):
        set_up(PREFIX, "--data arithmetic")
