"""Triton kernels, each beside its plain-torch twin.

The rest of this file is about a name clash. transformers imports a PyPI package that is also
called `kernels`, which this folder would hide from any reward function that uses transformers.
So the two share the name: whatever is not found here is looked up there, on first use.
"""

import contextlib
import functools
import importlib.util
import pkgutil
import runpy
from pathlib import Path
from typing import Any

__path__ = pkgutil.extend_path(__path__, __name__)  # finds the other package's submodules
with contextlib.suppress(ModuleNotFoundError):  # this folder also works without it
    importlib.import_module("infra.moved")  # serves the old paths of modules that have left


@functools.cache
def _hidden_names() -> dict[str, Any]:
    """What the other package's `__init__` defines; nothing if it is not installed."""
    for folder in __path__:
        init = Path(folder, "__init__.py")
        ours = Path(folder, "chunked_softmax.py").exists()  # this checkout, or another
        if init.is_file() and not ours:
            return runpy.run_path(str(init))
    return {}


def __getattr__(name: str) -> Any:
    # `from kernels import submodule` asks here first, and imports it only if we decline.
    is_submodule = name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}")
    if is_submodule or name not in _hidden_names():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _hidden_names()[name]
