"""Episodes in metrics.jsonl and samples.jsonl."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from generate import Response
from infra.agents.seats import UNKNOWN
from infra.agents.toolbox import Toolbox
from infra.text.turns import ENDINGS, Episode


def add_episodes(add: Callable[..., None], responses: Sequence[Response], toolbox: Toolbox) -> None:
    """`add` is that of a `Stats`."""
    logs = [r.transcript for r in responses if isinstance(r, Episode)]
    columns: dict[str, list[Any]] = {
        "turns": [sum(m["role"] == "assistant" for m in log.messages) for log in logs],
        "tool_seconds": [log.seconds for log in logs],
        "idle_seconds": [toolbox.workers.idle_seconds],
    }
    columns |= {f"ended/{why}": [log.ending == why for log in logs] for why in ENDINGS}
    if names := toolbox.tool_names:
        columns["calls"] = [len(log.calls) for log in logs]
        columns["malformed_calls"] = [log.malformed_calls for log in logs]
        columns["unknown_calls"] = [log.calls.count((UNKNOWN, True)) for log in logs]
    for name in names:
        failed = [[failed for tool, failed in log.calls if tool == name] for log in logs]
        columns[f"calls/{name}"] = list(map(len, failed))
        columns[f"failures/{name}"] = [x for own in failed for x in own]
    add(**{name: torch.tensor(values, dtype=torch.float64) for name, values in columns.items()})


def as_sample(episode: Episode) -> dict[str, Any]:
    log, trained = episode.transcript, episode.trained or [True] * len(episode.response)
    return {"trained": trained, "messages": log.messages, "ending": log.ending}
