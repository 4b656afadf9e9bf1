"""The numbers of `bench.curves` as a picture and a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench import tables
from infra.errors import UsageError

Record = dict[str, Any]

_SHOWN = {
    "ppo": ("reward", "PPO: sentiment reward"),
    "grpo": ("reward", "GRPO: share of right sums"),
    "dpo": ("loss", "DPO: loss"),
}
_SIDES = {"ours": ("plainrlhf", "#0b62c4", "-"), "trl": ("TRL", "#e8710a", "--")}
_LENT = "On a CPU it is lent our output-head skip, allocator settings and matrix library."


def _sides(record: Record, script: str) -> Iterator[tuple[str, list[Record]]]:
    for side in _SIDES:
        if seeds := record["runs"].get(script, {}).get(side):
            yield side, list(seeds.values())


def _values(runs: list[Record], part: str, name: str) -> np.ndarray:
    """[seeds, steps or evaluations]"""
    return np.array([run[part][name] for run in runs], dtype=float)


def _spread(values: np.ndarray, digits: int) -> str:
    mean, low, high = (f"{x:.{digits}f}" for x in (values.mean(), values.min(), values.max()))
    return mean if low == high else f"{mean} ({low} to {high})"


def table(record: Record) -> str:
    rows, notes, setting = [], set(), record["setting"]
    for script, (metric, title) in _SHOWN.items():
        for side, runs in _sides(record, script):
            held_out, at = _values(runs, "held_out", metric), _values(runs, "train", "at")
            pace = f"{np.median(np.diff(at)):.2f}" if at.shape[1] > 1 else ""
            ends = [_spread(held_out[:, 0], 3), _spread(held_out[:, -1], 3)]
            times = [f"{at[:, 0].mean():.1f}", _spread(at[:, -1], 1), pace]
            rows.append([title, _SIDES[side][0], len(runs), at.shape[1], *ends, *times])
            notes |= {f"TRL's side: {run['versions']}. {_LENT}" for run in runs if run["versions"]}
        ours, theirs = (record["runs"].get(script, {}).get(side, {}) for side in _SIDES)
        if any(ours[seed]["prompts"] != theirs[seed]["prompts"] for seed in ours.keys() & theirs):
            notes.add(f"**In {script}, the two sides saw different prompt tokens.**")
    if setting["flags"]:
        notes.add(f"Our flags, of which TRL follows --device and --dtype: {setting['flags']}.")
    if setting["eval_rows"]:
        notes.add(f"Held-out rows: {setting['eval_rows']}.")
    if setting["peer_options"] != "{}":
        notes.add(f"TRL's options: {setting['peer_options']}.")
    header = ["Run", "Side", "Seeds", "Steps", "Held out, before", "Held out, after"]
    header += ["First step ends, s", "Last step ends, s", "s/step"]
    return (
        f"{tables.table(header, rows)}\nMeans over seeds, with their ranges; s/step is a median. "
        "Times are from the launch of the process, so they hold its start-up and first evaluation. "
        f"{setting['model']} on {setting['machine']}; runs at a time: {setting['parallel']}. "
        + " ".join(sorted(notes))
    )


def draw(record: Record, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError:
        raise UsageError("the picture needs matplotlib; install it, then use --redraw") from None
    scripts = [script for script in _SHOWN if any(_sides(record, script))]
    figure = Figure(figsize=(max(3.1 * len(scripts), 6), 4.7), layout="constrained")
    grid, legend = figure.subplots(2, len(scripts), squeeze=False, sharey="col"), {}
    for script, (by_step, by_time) in zip(scripts, grid.T, strict=True):
        metric, title = _SHOWN[script]
        for side, runs in _sides(record, script):
            name, color, style = _SIDES[side]
            y, at = _values(runs, "train", metric), _values(runs, "train", "at").mean(axis=0)
            for axes, x in (by_step, np.arange(1, len(at) + 1)), (by_time, at):
                axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=color, alpha=0.2, lw=0)
                (legend[name],) = axes.plot(x, y.mean(axis=0), style, color=color, lw=1.4)
            held_out = _values(runs, "held_out", metric).mean(axis=0)
            dot = {"ms": 7 if side == "ours" else 4.5, "mec": "white", "mew": 0.6, "zorder": 3}
            by_step.plot([0, len(at)], held_out, "o", color=color, **dot)
        by_step.set(title=title, xlabel="step")
        by_step.locator_params("x", integer=True, nbins=6)
        by_time.set(xlabel="seconds since launch", xlim=(0, None))
        for axes in by_step, by_time:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
    legend["range of the seeds"] = Line2D([], [], color="gray", alpha=0.3, lw=7)
    legend["held out"] = Line2D([], [], color="gray", marker="o", ls="")
    title = "Lines: training batches, mean of seeds"
    figure.legend(
        legend.values(), legend, title=title, loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=110)
