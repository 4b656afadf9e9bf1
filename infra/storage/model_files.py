"""A model's files by name, wherever they are: a folder, the Hugging Face hub or an fsspec URL."""

import functools
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from infra.errors import UsageError, notify
from infra.storage import atomic
from infra.storage.files import cache_folder
from infra.storage.urls import download, redact, remote_errors

_Fetch = Callable[[str], Path | None]  # a file's name -> its local copy, if there is such a file
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# The keys under which fsspec's stores say which version of a file they hold.
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "mtime", "created", "blob_id")


class ModelFiles:
    """Fetches only the files that are asked for. A folder wins over a hub id of the same name."""

    def __init__(self, name: str) -> None:
        self.name = name = str(name)
        path = Path(os.path.expanduser(name.removeprefix("file://")))
        if "://" in name and not name.startswith("file://"):
            self._fetch = _from_url(name)
        elif not name.strip():
            raise UsageError("the model's name is empty; give a folder, a hub id or a URL")
        elif os.path.isdir(path):
            self._fetch = _from_folder(path)
        elif os.path.exists(path):
            raise UsageError(f"{name} is a file; give the model's folder, {path.parent}")
        else:
            self._fetch = _from_hub(name)

        # A run's folder has a config.json too, but that one holds flags.
        config = self.read_json("config.json") or {}
        if "model_type" not in config and any(
            map(self._fetch, ["metrics.jsonl", "final/config.json"])
        ):
            raise UsageError(
                f"{name} is a run's folder, not a model; "
                f"a finished run leaves its model in {name.rstrip('/')}/final"
            )

    def find(self, filename: str) -> Path | None:
        """A local copy of the file, or None if the model has no such file."""
        path = self._fetch(filename)
        if path is None:
            return None
        try:
            with path.open("rb") as file:
                start = file.read(len(_LFS_POINTER))
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}; check its permissions") from error
        if start == _LFS_POINTER:
            raise UsageError(
                f"{self.name}/{filename} is a Git LFS pointer, not the file itself; "
                "run `git lfs pull` in the clone"
            )
        return path

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if the model has no such file."""
        path = self.find(filename)
        if path is None:
            return None
        place, fix = f"{self.name}/{filename}", "repair it or download it again"
        try:
            value = json.loads(path.read_bytes())  # from bytes, it detects BOMs and UTF-16
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{place} is not valid JSON ({error}); {fix}") from error
        if not isinstance(value, dict):
            raise UsageError(f"{place} does not hold a JSON object; {fix}")
        return value


def _from_folder(folder: Path) -> _Fetch:
    return lambda filename: folder / filename if os.path.isfile(folder / filename) else None


@functools.cache
def _from_hub(repo: str) -> _Fetch:
    """One request finds the latest commit; the cache answers whatever it knows of that commit."""
    try:
        validate_repo_id(repo)
    except errors.HFValidationError as error:
        raise _hub_error(repo, error) from error
    cached = hub.try_to_load_from_cache(repo, "config.json")
    commit = Path(cached).parent.name if isinstance(cached, str) else None
    online = True
    try:
        if hub.get_hf_file_metadata(hub.hf_hub_url(repo, "config.json")).commit_hash != commit:
            commit = Path(hub.hf_hub_download(repo, "config.json")).parent.name
    except Exception as error:  # the classes of network errors change with the hub's version
        if isinstance(error, errors.EntryNotFoundError) and _status(error) == 404:
            commit = None  # the repository exists, without a config.json
        elif commit is None:
            raise _hub_error(repo, error) from error
        else:
            online = False
            notify(f"{repo}: the hub is out of reach, so only the files already cached are used")

    @functools.cache
    def fetch(filename: str) -> Path | None:
        known = hub.try_to_load_from_cache(repo, filename, revision=commit)
        if known is not None or not online:  # a path, or a record that there is no such file
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(hub.hf_hub_download(repo, filename, revision=commit))
        except Exception as error:
            if _status(error) == 404:
                return None
            raise _hub_error(repo, error) from error

    return fetch


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. Mirrors omit the headers that give it a telling class."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)


def _hub_error(repo: str, error: Exception) -> UsageError:
    if isinstance(error, errors.GatedRepoError):
        return UsageError(
            f"{repo} is a gated model; accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
        return UsageError(
            f"{repo}: no such folder exists, and the hub has no such model; check the spelling "
            "(a hub id is owner/name), or run `hf auth login` if the model is private"
        )
    return UsageError(
        f"{repo}: no such folder exists, and fetching it from the hub failed ({_brief(error)}); "
        "check the spelling, the network and HF_HUB_OFFLINE, or give a local folder"
    )


def _from_url(url: str) -> _Fetch:
    """Every look-up asks the store for the file's version, so a cached copy is never stale.

    fsspec's `filecache` would serve the first half of a broken download as the whole file.
    """
    with remote_errors(url):
        store, root = fsspec.core.url_to_fs(url)

    def fetch(filename: str) -> Path | None:
        remote = f"{root.rstrip('/')}/{filename}"
        with remote_errors(f"{redact(url)}/{filename}"), suppress(FileNotFoundError):
            store.invalidate_cache()
            info = store.info(remote)
            version = [info[key] for key in _VERSION_KEYS if key in info] or uuid.uuid4()
            versions = cache_folder() / "models" / _digest(url, filename)
            copy = versions / _digest(version, info["size"]) / filename
            if not copy.exists():
                with atomic.replacing(copy) as scratch:
                    download(store, remote, scratch)
                for old in set(versions.iterdir()) - set(copy.parents):
                    shutil.rmtree(old, ignore_errors=True)
            return copy
        return None

    with remote_errors(url):
        if fetch("config.json") is None and not store.exists(root):
            raise UsageError(f"{redact(url)}: no such folder exists; check the URL")
    return fetch


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
