"""A copy of the run's folder at an fsspec URL, complete enough to resume from."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec

from infra import atomic
from infra.checkpoint import STATE_FILE
from infra.errors import UsageError

_LOGS = ("config.json", "metrics.jsonl", "samples.jsonl")


class Remote:
    """Object stores cannot rename, so a folder's marker file goes up last and is removed first."""

    def __init__(self, url: str, folder: Path) -> None:
        self.url, self.folder = url, folder
        self._sent: set[tuple[str, int]] = set()  # folders, with the time they were written
        with self._explained():
            self.fs, root = fsspec.core.url_to_fs(url)
        self.root = root.rstrip("/")
        if "file" in self.fs.protocol and Path(self.root).resolve() == folder.resolve():
            raise UsageError(f"--upload-to {url} is --out-dir itself; give another place")

    def holds_run(self) -> bool:
        config, metrics = f"{self.root}/config.json", f"{self.root}/metrics.jsonl"
        with self._explained():
            self.fs.invalidate_cache()
            foreign = self.fs.exists(config) and not _is_record(self.fs.cat_file(config))
            logged = self.fs.exists(metrics) and self.fs.size(metrics) > 0
        if foreign:
            raise UsageError(
                f"{self.url} has a config.json that is not a run's, and would be lost; "
                "choose another URL"
            )
        return logged

    def upload(self, keep: int) -> None:
        """Send what is new, then keep only the newest checkpoints there."""
        with self._explained():
            for name in (*_LOGS, "trace.json"):  # first: a checkpoint counts on the logs' length
                if (self.folder / name).exists():
                    self._put(self.folder / name)
            for pattern in ("best/step-*", "checkpoints/step-*", "exports/step-*", "final"):
                for folder in sorted(self.folder.glob(pattern)):
                    self._put_folder(folder)
            kept = self._steps("checkpoints")[-keep:]
            for path in self.fs.glob(f"{self.root}/checkpoints/step-*"):  # half-sent ones too
                name = path.rpartition("/")[2]
                if name[5:].isdigit() and name not in kept:
                    self._remove(f"checkpoints/{name}")
            for name in self._steps("best"):
                if not (self.folder / "best" / name).exists():
                    self._remove(f"best/{name}")

    def download(self, newer_than: str | None) -> None:
        """Fetch the newest whole checkpoint and the logs, unless the local one is as new."""
        with self._explained():
            newest = self._steps("checkpoints")[-1:]
            newer = newest and (newer_than is None or int(newest[0][5:]) > int(newer_than[5:]))
            if newer or newer_than is None:
                for name in _LOGS:
                    if self.fs.exists(f"{self.root}/{name}"):
                        with atomic.replacing(self.folder / name) as scratch:
                            self.fs.get_file(f"{self.root}/{name}", str(scratch))
            if newer:
                for name in self._steps("best"):
                    self._get_folder(f"best/{name}")
                self._get_folder(f"checkpoints/{newest[0]}")

    def _steps(self, parent: str) -> list[str]:
        self.fs.invalidate_cache()
        markers = self.fs.glob(f"{self.root}/{parent}/step-*/{_marker(parent)}")
        names = [path.split("/")[-2] for path in markers]
        return sorted((name for name in names if name[5:].isdigit()), key=lambda n: int(n[5:]))

    def _put(self, file: Path) -> None:
        target = f"{self.root}/{file.relative_to(self.folder).as_posix()}"
        if "file" in self.fs.protocol:  # an object store's upload is atomic; a copy is not
            with atomic.replacing(Path(target)) as scratch:
                self.fs.put_file(str(file), str(scratch))
        else:
            self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
            self.fs.put_file(str(file), target)

    def _put_folder(self, folder: Path) -> None:
        name = folder.relative_to(self.folder).as_posix()
        if (name, folder.stat().st_mtime_ns) in self._sent:
            return
        marker = folder / _marker(name)
        there = f"{self.root}/{name}/{marker.name}"
        # A checkpoint that is already there stays: for a while it would be nowhere.
        same = name.startswith("checkpoints") and self.fs.exists(there)
        if not (same and self.fs.cat_file(there) == marker.read_bytes()):
            self._remove(name)
            for file in sorted(filter(Path.is_file, folder.rglob("*")), key=marker.__eq__):
                self._put(file)
        self._sent.add((name, folder.stat().st_mtime_ns))

    def _get_folder(self, name: str) -> None:
        with atomic.replacing(self.folder / name) as scratch:
            for path in self.fs.find(f"{self.root}/{name}"):
                file = scratch / path.rpartition(f"/{name}/")[2]
                if ".." not in file.relative_to(scratch).parts:  # a store allows any key
                    file.parent.mkdir(parents=True, exist_ok=True)
                    self.fs.get_file(path, str(file))
        self._sent.add((name, (self.folder / name).stat().st_mtime_ns))

    def _remove(self, name: str) -> None:
        for path in (f"{self.root}/{name}/{_marker(name)}", f"{self.root}/{name}"):
            if self.fs.exists(path):
                self.fs.rm(path, recursive=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise UsageError(f"{self.url}: {error}; run pip install '.[remote]'") from error
        except Exception as error:  # each storage driver has errors of its own
            raise UsageError(
                f"{self.url} cannot be reached ({type(error).__name__}: {error}); "
                "check the URL, the network and your credentials"
            ) from error


def _is_record(content: bytes) -> bool:
    try:
        return "command" in json.loads(content)
    except (ValueError, TypeError):
        return False


def _marker(name: str) -> str:
    return STATE_FILE if name.startswith("checkpoints") else "config.json"
