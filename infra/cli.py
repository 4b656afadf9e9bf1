"""From the command line to `main(args)`, and from its failures to one clear message."""

import argparse
import errno
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import tyro

from generate import Sampling
from infra.dist import ranks
from infra.dist.watchdog import Watchdog
from infra.errors import UsageError, notify
from infra.flags import spell
from infra.record import config
from infra.record.program import program
from infra.record.signals import Interrupted
from infra.rows.tasks import builtin_tasks, find_task
from infra.storage.urls import is_redacted

_T = TypeVar("_T")
_SCRIPTS = ("ppo", "grpo", "dpo", "sft", "rm")


def launch(
    main: Callable[[_T], None],
    cls: type[_T],
    script: str,
    default_task: str,
    description: str | None = None,
) -> None:
    """Parse the flags and run `main`. `script` picks a task's settings for this kind of script."""
    try:
        ranks.join()
        with ranks.one_per_node_first():  # so that --help and a bad flag are printed once
            args = parse(cls, script, default_task, sys.argv[1:], description)
        main(args)
        ranks.leave()
    except BaseException as error:
        ending, watchdog = _explain(error, cls), ranks.world.watchdog
        if watchdog:
            watchdog.end(*ending or _unexplained(error, watchdog))
        if ending is None:
            raise
        if ending[0]:
            notify(ending[0])
        sys.exit(ending[1])


def _explain(error: BaseException, cls: type) -> tuple[str | None, int] | None:
    """The message and the exit status, unless the error is a bug."""
    if isinstance(error, ranks.PeerFailed):
        return None, 2
    if isinstance(error, UsageError):
        return f"error: {error}", 2
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", 128 + (error.signal if isinstance(error, Interrupted) else 2)
    if not isinstance(error, Exception):
        return None
    code = _errno(error)
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"error: the disk is full ({error}); free some space and run again with --resume", 2
    exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError) or code == errno.ENOMEM
    if not exhausted and "allocate memory" not in str(error):
        return None
    cause = str(error).strip().partition("\n")[0] or "MemoryError"
    return f"error: out of memory. {_memory_advice(config.flag_types(cls))} The cause: {cause}", 2


def _unexplained(error: BaseException, watchdog: Watchdog) -> tuple[str, int]:
    """What Python would print and exit with, for one rank of several."""
    if isinstance(error, SystemExit):
        return (error.code, 1) if isinstance(error.code, str) else ("", error.code or 0)
    watchdog.let_it_speak_first()
    return f"Rank {ranks.world.rank} failed:\n{''.join(traceback.format_exception(error))}", 1


def _memory_advice(types: dict[str, Any]) -> str:
    def listed(*names: str) -> str:
        return " or ".join(spell(name) for name in names if name in types)

    savers = listed("precompute_ref", "activation_checkpointing", "offload")
    add = f", or add {savers}" if savers else ""
    return (
        f"Lower {listed('micro_batch_tokens', 'rollout_batch_size')}{add}: that changes "
        "results only by rounding, and works with --resume. A new run can also lower "
        f"{listed('max_len', 'max_new_tokens')}, or take a smaller --model."
    )


def _errno(error: Exception) -> int | None:
    """safetensors, tokenizers and shutil.copytree give the number only in their message."""
    found = re.search(r"(?:\(os error|\[Errno) (\d+)", str(error))
    return int(found[1]) if found else getattr(error, "errno", None)


def parse(
    cls: type[_T],
    script: str,
    default_task: str,
    argv: Sequence[str],
    description: str | None = None,
) -> _T:
    """Each layer wins over the one before: defaults, the task's settings, --config, flags."""
    types, given = config.flag_types(cls), _peek(argv)
    saved = _saved_flags(given["config"], types, "resume" in given) if "config" in given else {}
    typed = {word.partition("=")[0].replace("_", "-") for word in argv}
    if hidden := [spell(k) for k, v in saved.items() if is_redacted(v) and spell(k) not in typed]:
        raise UsageError(
            f"{given['config']} does not record passwords and queries in URLs; "
            f"give {' and '.join(hidden)} again on the command line"
        )

    known = saved | given
    data = known.get("data")
    if not data:  # an evaluation of the user's own rows must not inherit the demo's settings
        only_evaluates = known.get("steps") in (0, "0") and known.get("eval_data")
        data = known["eval_data"] if only_evaluates else [known.get("task") or default_task]
    settings = _task_settings(known.get("task"), data, script, types)
    if known.get("critic") not in (None, settings.get("critic", "shared")):
        settings.pop("critic_lr", None)  # a value head's rate would wreck a whole model

    defaults: dict[str, Any] = {"data": tuple(data)}
    for layer in (settings, saved):
        if layer.get("epochs"):  # --steps wins over --epochs, but not from a weaker layer
            defaults.pop("steps", None)
        defaults |= layer
    if "epochs" in given:
        defaults.pop("steps", None)

    try:
        with _reader_may_leave():
            args = tyro.cli(
                cls,
                prog=" ".join(program()).removeprefix("python "),
                args=list(argv),
                default=config.with_flags(cls(), defaults, check=False),
                description=description,
                config=(tyro.conf.OmitArgPrefixes,),
            )
    except UsageError:  # a value out of range also breaks rules between flags: name the cause
        config.checked(_typed_values(argv, types), types)
        raise
    flags = config.checked(config.flatten(args), types)
    used = [f"{spell(k)} {v!r}" for k, v in settings.items() if flags[k] == v]
    if used:
        notify("Settings from the task: " + ", ".join(used))
    return args


@contextmanager
def _reader_may_leave() -> Iterator[None]:
    """End quietly if nothing reads the rest of the output, as in `--help | head`."""
    try:
        try:
            yield
        finally:
            print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit too
        sys.exit(0)


def _peek(argv: Sequence[str]) -> dict[str, Any]:
    """The few flags that decide where the defaults of all others come from."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for flag in ("--config", "--task", "--steps", "--epochs", "--critic"):
        parser.add_argument(flag)
    parser.add_argument("--data", nargs="*")
    parser.add_argument("--eval-data", "--eval_data", nargs="*")
    parser.add_argument("--resume", action="store_true")
    return {k: v for k, v in vars(parser.parse_known_args(argv)[0]).items() if v != "None"}


def _typed_values(argv: Sequence[str], types: dict[str, Any]) -> dict[str, Any]:
    """The flags on the command line that have values, as text."""
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in argv:
        if word.startswith("--"):
            flag, _, value = word[2:].partition("=")
            current = values[flag.replace("-", "_")] = [value] if value else []
        else:
            current.append(word)
    given = {k: v for k, v in values.items() if k in types and v not in ([], ["None"])}
    return {name: words[0] if len(words) == 1 else words for name, words in given.items()}


def _saved_flags(path: str, types: dict[str, Any], resume: bool) -> dict[str, Any]:
    saved = config.read_config(path)
    dropped = list(config.RECORD_KEYS)
    if "command" in saved:  # a run's own record: repeat the run elsewhere, unless resuming it
        dropped += ["resume"] if resume else ["resume", "out_dir", "upload_to", "run_name"]
    return config.checked({k: v for k, v in saved.items() if k not in dropped}, types, path)


def _task_settings(
    name: str | None, data: Sequence[str], script: str, types: dict[str, Any]
) -> dict[str, Any]:
    if name is not None and find_task(name) is None:
        raise UsageError(f"--task {name}: give a .py file, or one of {', '.join(builtin_tasks())}")
    if name is None and (len(set(data)) > 1 or find_task(data[0]) is None):
        return {}  # the user's own data, and any mixture, gets the real defaults
    name = name or data[0]
    settings = getattr(find_task(name), "SETTINGS", {})
    sampling = config.flag_types(Sampling)  # a script that does not sample passes over these
    common = {
        key: value
        for key, value in settings.items()
        if key not in _SCRIPTS and (key in types or key not in sampling)
    }
    return config.checked(common | settings.get(script, {}), types, f"SETTINGS of task {name}")
