"""Where a run can go on from, once its newest checkpoint has turned out to be damaged."""

from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from infra.dist import ranks, rng
from infra.errors import UsageError
from infra.record import checkpoint
from infra.record.run_layout import step_folders, step_of
from infra.record.uploads import Remote
from infra.storage import atomic


def read_run_state(folder: Path) -> dict[str, Any]:
    """state.json has no checksum, so see that it has its parts, and that they can be used."""
    state, generators = checkpoint.read_state(folder), rng.get_state()
    try:
        itemgetter("loader", "log_sizes", "fingerprints", "optimizer", "objects")(state)
        itemgetter("evaluated", "best", "best_step", "since_best")(state["progress"])
        itemgetter("position")(state["loader"])
        if (step := state["progress"]["step"]) != step_of(folder.name):
            raise ValueError(f"its step is {step}")
        rng.set_state(state["rng"])
    except Exception as error:
        cause = ValueError(f"it has no {error}") if isinstance(error, KeyError) else error
        raise checkpoint.Damaged(folder, cause, checkpoint.STATE_FILE) from error
    finally:
        rng.set_state(generators)
    return state


def load(newest: Path, remote: Remote | None, work: Callable[[], object]) -> None:
    """All ranks do the work. If one finds damage in its parts, all say how to go on."""

    def damage() -> str | None:
        try:
            work()
        except checkpoint.Damaged as error:
            return error.what
        return None

    if what := next(filter(None, ranks.each(damage)), None):
        raise UsageError(f"{what}. {ranks.first(_way_back, newest, remote)}")


def _way_back(newest: Path, remote: Remote | None) -> str:
    """Names the newest whole checkpoint, here or at the URL, and all that stands in its way."""
    run = newest.parents[1]
    copies: list[tuple[str, Remote | None]] = [(x.name, None) for x in step_folders(newest.parent)]
    copies += [(name, remote) for name in remote.checkpoints()] if remote else []
    in_the_way = [str(newest)]
    for name, store in sorted(copies, key=lambda copy: -step_of(copy[0])):  # local ones first
        place = f"{store.name}/checkpoints/{name}" if store else str(newest.with_name(name))
        if place == str(newest):
            continue
        if _is_whole(newest.with_name(name), store):
            if name != newest.name:  # a later step's model would pass for this one's
                in_the_way += [str(run / "final")] if (run / "final").exists() else []
                in_the_way += [f"{remote.name}/final"] if remote and remote.has("final") else []
            return (
                f"{place} is whole. To go on from it, move {' and '.join(in_the_way)} out of the "
                "run's folder, and run again with --resume"
            )
        in_the_way.append(place)
    return (
        "No other checkpoint of this run is whole. Put back a good copy of this one, or start a "
        "new run in another --out-dir; its --model can be a model that this run has exported"
    )


def _is_whole(folder: Path, store: Remote | None) -> bool:
    scratch = folder.with_name(".partial-copy")  # after a kill, the next start sweeps it away
    try:
        if store:
            store.fetch(f"checkpoints/{folder.name}", folder := scratch / folder.name)
        read_run_state(folder)
        checkpoint.verify(folder)
    except checkpoint.Damaged:
        return False
    finally:
        if scratch.exists():
            atomic.remove(scratch)
    return True
