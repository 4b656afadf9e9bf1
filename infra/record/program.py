"""How the running script is called, for messages and a run's record."""

import sys
from pathlib import Path

_SOURCE = Path(__file__).resolve().parents[2]


def program() -> list[str]:
    """The words before the flags: `plainrlhf ppo` for a wheel's script, else `python ppo.py`."""
    script = Path(sys.argv[0])
    installed = (_SOURCE.parent / "__main__.py").exists() and _SOURCE.match("plainrlhf/source")
    if installed and script.parent == _SOURCE:
        return ["plainrlhf", script.stem]
    return ["python", sys.argv[0]]
