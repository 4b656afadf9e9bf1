"""Writes and removals that a kill, a power cut or a full disk cannot leave half done."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SCRATCH = ".partial-"


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path to make a file or folder at. It becomes `target` once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not the process id, which machines that share a cache may have in common.
    scratch = target.with_name(f"{_SCRATCH}{uuid.uuid4().hex[:12]}-{target.name}")
    try:
        yield scratch
        for path in [*scratch.rglob("*"), scratch]:
            _sync(path)
        if target.is_dir():
            remove(target)
        scratch.replace(target)
        _sync(target.parent)
    finally:
        _delete(scratch)


def remove(target: Path) -> None:
    """Take a folder's name away first, so that nothing half deleted looks whole."""
    doomed = target.with_name(f"{_SCRATCH}old-{target.name}")
    _delete(doomed)
    _delete(target.rename(doomed))


def sweep(folder: Path) -> None:
    """Delete what a killed run left half written, in a folder that no one else is writing to."""
    for path in [*folder.glob(f"{_SCRATCH}*"), *folder.glob(f"*/{_SCRATCH}*")]:
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    with suppress(PermissionError):  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
