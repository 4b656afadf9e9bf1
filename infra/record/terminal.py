"""What a person sees of a run: the progress bar, a few responses and the summary."""

import io
import sys
import time
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from infra import errors
from infra.errors import notify, printable

_HEADLINE = ("reward", "loss", "accuracy", "kl")
_SHOWN = 4  # responses
_SHOWN_TURNS = 10
_SILENT_STEPS = 5


class Report:
    def __init__(self, step: int, total: int) -> None:
        self._first, self._total, self._began = step, total, time.monotonic()
        # A bar that redraws itself would fill a job's log file: there, print a line per step.
        self._live = sys.stderr.isatty() and not errors.quiet
        self._bar = tqdm(
            total=total,
            initial=step,
            unit="step",
            smoothing=0.1,
            mininterval=0,
            file=sys.stderr if self._live else _Nowhere(),
            dynamic_ncols=self._live,
        )
        self._silent = 0  # steps in a row in which no group had a signal
        self._evaluations: list[dict[str, Any]] = []

    def line(self, line: dict[str, Any], samples: list[dict[str, Any]], has_eval: bool) -> None:
        step, evaluation = line["step"], "eval/rows" in line
        if evaluation:
            self._evaluations.append(line)
            self._bar.unpause()  # keep the evaluation's time out of the estimate
            _say(f"Held out, step {step}: {_headline(line, 'eval/')}")
        elif "seconds" in line:
            self._watch_signal(line)
            self._bar.set_postfix_str(printable(_headline(line)), refresh=False)
            self._bar.update()
            if not self._live:
                notify(str(self._bar))
        first = 0 if has_eval else 1
        if evaluation == has_eval and step in (first, self._total):
            distinct = {sample["prompt"]: sample for sample in reversed(samples)}
            for prompt in list(dict.fromkeys(sample["prompt"] for sample in samples))[:_SHOWN]:
                response, reward = distinct[prompt]["response"], distinct[prompt]["reward"]
                shown = f"{_clip(prompt)!r} -> {_clip(response)!r}"
                if turns := distinct[prompt].get("messages"):
                    shown = "\n         ".join([repr("..." + prompt[-120:]), *_dialogue(turns)])
                _say(f"  {'none' if reward is None else f'{reward:+.2f}'}  {shown}")

    def _watch_signal(self, line: dict[str, Any]) -> None:
        self._silent = self._silent + 1 if line.get("no_signal") == 1 else 0
        if self._silent % 50 == _SILENT_STEPS:
            notify(
                f"Warning: for {self._silent} steps in a row, all responses to a prompt got the "
                "same reward, so there is no signal to learn from. The task may be too hard or too "
                f"easy ({line['cut_off']:.0%} of responses were cut off by --max-new-tokens). Read "
                "samples.jsonl; try a larger --group-size or --temperature, or partial credit."
            )

    def summary(self, step: int, ending: str) -> None:
        self._bar.close()
        minutes = (time.monotonic() - self._began) / 60
        _say(f"Trained {step - self._first:,} steps in {minutes:.1f} minutes.")
        for line in self._evaluations[:1] + self._evaluations[1:][-1:]:
            _say(f"  held out, step {line['step']}: {_headline(line, 'eval/')}")
        _say(ending)

    def close(self) -> None:
        self._bar.close()


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


def _say(text: str) -> None:
    if errors.quiet:
        return
    encoding = sys.stdout.encoding or "utf-8"  # a model may write what the terminal cannot show
    with suppress(OSError):
        tqdm.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def _clip(text: str, limit: int = 160) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def _dialogue(messages: list[dict[str, Any]]) -> list[str]:
    """A line for each turn, and only the first and last turns of a long episode."""
    lines = []
    for message in messages:
        calls = (call["function"] for call in message.get("tool_calls", ()))
        parts = [_clip(f"{call['name']!r:.80} {call['arguments']}") for call in calls]
        text = [repr(_clip(message["content"]))] * bool(message["content"] or not parts)
        lines.append(f"{message['role']}: " + " calls ".join([*(text or [""]), *parts]).lstrip())
    hidden = len(lines) - _SHOWN_TURNS
    return [*lines[:6], f"({hidden} more turns)", *lines[6 + hidden :]] if hidden > 1 else lines


def _headline(line: dict[str, Any], prefix: str = "") -> str:
    names = [*_HEADLINE, *(k.removeprefix(prefix) for k in line if "pass@" in k)]
    values = {name: line.get(prefix + name) for name in names}
    return ", ".join(f"{name} {value:.3f}" for name, value in values.items() if value is not None)
