"""How much code there is to read: the files and functions that one training step enters.

    python -m bench reading --checkouts . ../an-older-clone

Each script of each checkout runs on a tiny model, and its second step is traced. A function that is
entered counts with all of its lines. These are counts, and the same on any machine.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

from bench import kills
from bench.tables import table

# Runs in the checkout. The second step lies between the first two calls of Run.log for a step.
_TRACE = """
import json, pathlib, runpy, sys
script, out = sys.argv[1], sys.argv.pop()
root, sys.argv[:] = pathlib.Path(script).parent, sys.argv[1:]
sys.path.insert(0, str(root))
from infra.run import Run
log, entered = Run.log, set()

def logged(run, stats):
    sys.setprofile(None)
    log(run, stats)
    if run.step == 1:
        sys.setprofile(lambda frame, event, _: entered.add(frame.f_code))

Run.log = logged
runpy.run_path(script, run_name="__main__")
lines = {}
for code in entered:
    path = pathlib.Path(code.co_filename)
    if path.is_relative_to(root) and ".venv" not in path.parts:
        last = max(line or 0 for *_, line in code.co_lines())
        lines.setdefault(path.name if path.parent == root else str(path), set()).update(
            range(code.co_firstlineno, last + 1)
        )
pathlib.Path(out).write_text(json.dumps({name: len(own) for name, own in lines.items()}))
"""


def _lines(*paths: Path) -> int:
    return sum(len(path.read_text("utf-8").splitlines()) for path in paths)


def _trace(script: Path, folder: Path) -> dict[str, int]:
    """By file, the lines of the functions that were entered."""
    flags = [*kills.inputs(script.stem, folder), "--steps", "2", "--batch-size", "2"]
    flags += ["--max-new-tokens", "4"] * (script.stem in ("ppo", "grpo"))
    command = [sys.executable, "-P", "-c", _TRACE, str(script), *flags, str(folder / "counts")]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return json.loads((folder / "counts").read_text())


def main(checkouts: tuple[Path, ...] = (Path("."),)) -> None:
    with tempfile.TemporaryDirectory() as name:
        kills.make_inputs(folder := Path(name))
        for root in map(Path.resolve, checkouts):
            rows = []
            for script in filter(Path.exists, (root / f"{each}.py" for each in kills.FLAGS)):
                read = _trace(script, folder)
                cells = _lines(script), len(read), sum(read.values()), read[script.name]
                rows.append([script.name, *cells])
            header = "Script", "Its lines", "Files entered", "Lines entered", "Of those, its own"
            print(f"{root.name}\n\n{table(header, rows)}")
            for part in ("infra", "infra/retired", "bench"):
                files = list((root / part).rglob("*.py"))
                print(f"{part}/: {len(files)} files, {_lines(*files):,} lines")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
