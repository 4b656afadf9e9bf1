"""Find a task, or any Python file of the user's, and import it."""

import functools
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from infra.errors import UsageError

_FOLDER = Path(__file__).resolve().parents[2] / "tasks"


def builtin_tasks() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.py"))


def find_task(name: str) -> ModuleType | None:
    """The built-in task or task file that `name` stands for; None if it is neither."""
    if name in builtin_tasks():
        return importlib.import_module(f"tasks.{name}")
    return import_file(name) if name.endswith(".py") else None


def import_file(path: str) -> ModuleType:
    """Run a Python file once, as a module that can import the files beside it."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise UsageError(f"{path}: no such Python file; check the path")
    return _import(file)


@functools.cache
def _import(file: Path) -> ModuleType:
    name = f"_user_{len(sys.modules)}_{file.stem}"  # never shadows a real module
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise UsageError(f"{file} is not a Python file; give a path that ends in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UsageError(f"{file} cannot be imported: {describe(error, file)}") from error
    return module


def describe(error: BaseException, file: Path | str) -> str:
    """An exception from the user's code in one line, with the last line of `file` that ran."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(file)]
    place = f" ({Path(file).name}, line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {error}{place}"
