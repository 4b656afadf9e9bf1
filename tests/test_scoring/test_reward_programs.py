"""Reward functions that fail, hang, fork and log, or were written for another trainer."""

import json
import math
import os
import random
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from infra.accel.compute import Compute
from infra.errors import UsageError
from infra.scoring import waiting
from infra.scoring.reward_function import Completion
from infra.scoring.rewards import RewardArgs, Rewards

KINDS = pytest.mark.parametrize("kind", ["def", "async def"])


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Rewards from a file with this source. `calls()` reads what it gave to `note`."""
    monkeypatch.setattr(waiting, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.chdir(tmp_path)

    def define(source, *names, file="mine.py", **flags):
        note = f"note = lambda x: print(x, file=open({str(tmp_path / 'calls')!r}, 'a'), flush=True)"
        Path(file).write_text(f"import asyncio, os, sys, time; {note}" + textwrap.dedent(source))
        return rewards(*[f"{file}:{name}" for name in names] or [file], **flags)

    return define


def rewards(*specs, **flags):
    return Rewards(RewardArgs(specs, **flags), None, Compute("cpu"))


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def batch(texts, **columns):
    return [Completion(i, {"prompt": "?", **columns}, text) for i, text in enumerate(texts)]


# Tries and limits


@KINDS
def test_one_failure_costs_one_more_call_and_logs_nothing(define, kind, capsys):
    source = f"""
        errors = [TimeoutError("slow judge")]
        {kind} reward(completions, log_metric, log_extra):
            note(len(completions))
            log_metric("left", len(errors)), log_extra("left", [len(errors)] * len(completions))
            if errors:
                raise errors.pop()
            return [1] * len(completions)
    """
    scores = define(source).score(batch("a" * 128))
    assert scores.total.tolist() == [1] * 128 and calls() == [128, 128]
    assert scores.metrics == [("left", 0)] and scores.extras == {"left": [0] * 128}
    assert "try 1 of 4: TimeoutError: slow judge" in capsys.readouterr().err


@KINDS
def test_the_failing_sample_is_found_in_few_calls_once_the_tries_are_spent(define, kind):
    source = f"""
        {kind} reward(completions):
            note(len(completions))
            return [1 / int(text) for text in completions]
    """
    picky, rng = define(source, reward_tries=3), random.Random(0)
    for size in [1, 2, 128, *rng.sample(range(3, 300), 12)]:
        Path("calls").write_text("")
        bad = rng.randrange(size)
        with pytest.raises(UsageError, match=rf"on sample {bad} \(row {bad + 1}, response '0'\):"):
            picky.score(batch("1" * bad + "0" + "1" * (size - bad - 1)))
        assert calls().count(size) == 3 and calls()[:3] == [size] * 3
        assert len(calls()) <= 3 + math.ceil(math.log2(size)) + 1
    with pytest.raises(UsageError, match="sample 0 .*, and perhaps on all: ZeroDivision"):
        picky.score(batch("0000"))


def test_the_note_of_a_failed_try_hides_a_urls_secrets(define, capsys):
    source = """
        errors = [OSError("no reply from https://me:secret@judge.test/v1?key=secret")]
        def reward():
            if errors:
                raise errors.pop()
            return [1]
    """
    define(source).score(batch("a"))
    assert "no reply from https://***@judge.test/v1?*** " in capsys.readouterr().err


def test_a_usage_error_is_final(define):
    source = """
        from infra.errors import UsageError
        def reward():
            note(0)
            raise UsageError("set the key")
    """
    with pytest.raises(UsageError, match="^reward mine.py: set the key$"):
        define(source).score(batch("ab"))
    assert calls() == [0]


HANGS = {
    "sleeps": ("def", "time.sleep(20)"),
    "holds the interpreter": ("def", "__import__('re').match('(a+)+b', 'a' * 29)"),
    "waits for its threads": ("def", "with Threads() as pool: pool.submit(gate.wait, 20).result()"),
    "awaits": ("async def", "await asyncio.sleep(20)"),
}


@pytest.mark.parametrize("hang", HANGS)
def test_a_try_ends_at_the_time_limit_and_the_next_one_scores(define, hang, capsys):
    kind, line = HANGS[hang]
    source = f"""
        from concurrent.futures import ThreadPoolExecutor as Threads
        tries, gate = [], __import__("threading").Event()
        {kind} reward():
            tries.append(0)
            if len(tries) == 1:
                {line}
                note("-1")
            gate.set(), note(len(tries))
            return [len(tries) > 1]
    """
    assert define(source, reward_timeout=0.2).score(batch("a")).total == 1 and calls()[0] == 2
    assert "try 1 of 4: TimeLimit: no result within --reward-timeout 0.2" in capsys.readouterr().err


def test_a_limit_that_a_bare_except_swallows_is_no_score_and_its_sample_is_named(define):
    source = """
        def reward(completions):
            try:
                time.sleep(20 * ("b" in completions))
            except:
                return [0] * len(completions)
            return [1] * len(completions)
    """
    with pytest.raises(UsageError, match=r"on sample 1 .*TimeLimit.*\(mine.py, line 4\)"):
        define(source, reward_timeout=0.3, reward_tries=1).score(batch("ab"))


def test_a_function_may_set_alarms_of_its_own_under_a_limit(define):
    source = """
        import signal
        def reward():
            earlier = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)  # only on the main thread
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                time.sleep(20)
            except ZeroDivisionError:
                return [3]
            finally:
                signal.signal(signal.SIGALRM, earlier)
    """
    assert define(source, reward_timeout=30).score(batch("a")).total == 3


# Processes, and the state of this one


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_start_afresh_import_the_file_whatever_its_name(define, method):
    source = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        def check(text):
            return len(text)
        def reward(completions):
            with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
                return list(pool.map(check, completions))
    """
    scores = define(source, file="json.py", reward_tries=1).score(batch(["a", "bc"]))
    assert scores.total.tolist() == [1, 2]


def test_an_exit_in_a_forked_child_ends_only_the_child(define):
    source = """
        def reward():
            if not (child := os.fork()):
                sys.exit(0)
            return [os.waitpid(child, 0)[1]]
    """
    parent = os.getpid()
    try:
        assert define(source, reward_tries=1).score(batch("a")).total == 0
    finally:
        if os.getpid() != parent:
            os._exit(1)


def test_an_exit_at_import_is_refused(define):
    with pytest.raises(UsageError, match=r"cannot be imported: SystemExit: 0 \(mine.py, line 2"):
        define("\nsys.exit(0)")


def test_an_exit_in_a_task_of_an_async_function_leaves_the_loop_running(define):
    source = """
        exits = [0]
        async def judge():
            return sys.exit(exits.pop()) if exits else 1
        async def reward():
            return await asyncio.gather(judge())
    """
    assert define(source).score(batch("a")).total == 1


# What functions log, and other trainers' functions


def test_logged_columns_become_json_and_one_of_the_wrong_length_gets_a_note(define, capsys):
    source = """
        import numpy, torch
        def a(log_extra):
            log_extra("x", [numpy.int64(1)]), log_extra("x", [{2}])
            log_extra("y", torch.tensor([0.5, torch.nan])), log_extra("short", [1])
            return [0, 0]
        def b(log_extra):
            log_extra("x", "pq")
            return [0, 0]
    """
    both = define(source, "a", "b")
    for _ in range(2):
        extras = both.score(batch("ab")).extras
        assert extras == {"x": [1, "{2}"], "y": [0.5, None], "b/x": ["p", "q"]}
    assert capsys.readouterr().err.count("1 values of 'short' for 2 responses") == 1


def test_trls_rewards_imported_by_name_give_trls_scores_and_columns():
    pytest.importorskip("math_verify")
    from trl import rewards as trl

    cases = {
        r"<think>a</think> So \boxed{\frac{2}{6}}": r"$\frac{1}{3}$",
        r"\boxed{\frac{1}{2}}": r"$\frac{1}{3}$",
        "<think>no idea</think>": "$4$",
        r"\boxed{5}": "",
    }
    chat, expected = [{"role": "user", "content": "?"}], {}
    names = ["accuracy_reward", "think_format_reward"]
    scores = rewards(*(f"trl.rewards:{name}" for name in names)).score(
        [Completion(0, {"prompt": chat, "solution": gold}, text) for text, gold in cases.items()]
    )
    for name in names:
        theirs = getattr(trl, name)(
            completions=[[{"role": "assistant", "content": text}] for text in cases],
            solution=list(cases.values()),
            log_extra=expected.__setitem__,
        )
        assert [None if math.isnan(x) else x for x in scores.parts[name].tolist()] == theirs
    assert scores.extras == expected and len(expected) == 3
    assert scores.total.tolist() == [2, 0, 1, 0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("absent.module:f", "No module named 'absent'.*an installed module"),
        ("json.decoder:f", "decoder.py has no function `f`"),
        ("sys:f", "sys has no function `f`"),
    ],
)
def test_a_module_or_function_that_is_not_installed_is_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        rewards(spec)


@KINDS
def test_verls_form_gets_one_sample_at_a_time_and_its_dict_is_logged(define, kind):
    source = f"""
        {kind} compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
            assert (data_source, extra_info, kwargs) == ("toy", dict(index=7), dict())
            right = int(solution_str) == ground_truth
            return dict(score=2 * right - 1, acc=right, pred=solution_str)
    """
    row = {"data_source": "toy", "reward_model": {"ground_truth": 2}, "extra_info": {"index": 7}}
    verls = define(source)
    scores = verls.score(batch("232", answer="2", **row))
    assert scores.parts["mine"].tolist() == [1, -1, 1]
    assert scores.extras == {"acc": [True, False, True], "pred": ["2", "3", "2"]}
    assert scores.metrics == [("acc", 1), ("acc", 0), ("acc", 1)]
    with pytest.raises(UsageError, match="on sample 1 .*ValueError"):
        verls.score(batch("2x2", **row))


def test_verls_form_takes_an_answer_for_the_ground_truth_and_refuses_a_row_with_neither(define):
    source = "\nf = lambda data_source, solution_str, ground_truth: solution_str == ground_truth"
    with pytest.raises(UsageError, match="needs `ground_truth`"):
        define(source, "f").score(batch("ab"))
    assert torch.equal(define(source, "f").score(batch("ab", answer="b")).total, torch.arange(2.0))
