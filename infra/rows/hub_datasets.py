"""A Hugging Face data set, `owner/name[:config][@split]`, as files in the hub's own cache."""

import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from fsspec.utils import glob_translate
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from infra.errors import UsageError, notify
from infra.rows.text_files import read_text
from infra.storage import atomic
from infra.storage.files import DataFile, LocalFile, format_suffix, is_clutter, is_data
from infra.storage.urls import remote_errors

HUB_SPEC = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^@:]+))?(?:@([^@/]+))?")

_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_IN_FOLDER_NAME = r"(^|[-._ 0-9/])({})([-._ 0-9][^/]*)?/"
_IN_FILE_NAME = r"(^|[-._ 0-9/])({})[-._ 0-9][^/]*$"
_PREFERRED = [".txt", ".tsv", ".csv", ".json", ".jsonl", ".parquet"]  # last wins a tie


def hub_files(spec: str, default_split: str) -> list[DataFile]:
    parts = HUB_SPEC.fullmatch(spec)
    assert parts is not None
    repo, config_name, split = parts[1], parts[2], parts[3] or default_split
    commit, paths = _listing(repo)
    card = read_text(_download(repo, commit, "README.md")) if "README.md" in paths else ""
    try:
        config = _pick_config(repo, _configs(card), config_name)
        splits = _splits(config, paths)
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"{repo}: the configs in its README.md are malformed ({error}); "
            f"name its files, as in hf://datasets/{repo}/train.jsonl"
        ) from error
    if not any(splits.values()):
        raise UsageError(f"{spec} has no data files; data sets that are scripts are not supported")
    if not splits.get(split):
        choices = ", ".join(f"{spec.partition('@')[0]}@{name}" for name in splits if splits[name])
        raise UsageError(f"{repo} has no split {split!r}; choose from {choices}")
    return [
        LocalFile(f"{repo}/{path}", _download(repo, commit, path))
        for path in _one_format(spec, splits[split])
    ]


def splits_by_name(paths: list[str]) -> dict[str, list[str]]:
    """The hub's conventions in its order: shard names, folder names, file names, all as train."""
    splits: dict[str, list[str]] = {}
    for path in paths:
        if shard := _SHARD.fullmatch(path):
            splits.setdefault(shard[1], []).append(path)
    for pattern in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        splits = splits or {
            split: found
            for split, words in _SPLIT_WORDS.items()
            if (found := [path for path in paths if re.search(pattern.format(words), path)])
        }
    return splits or {"train": paths}


def _listing(repo: str) -> tuple[str, list[str]]:
    """The newest commit and its files.

    The list is kept for use offline, where the cache alone would pass off the shards of an
    interrupted download as the whole split.
    """
    saved = huggingface_hub.cached_assets_path("plainrlhf", repo) / "files.json"
    try:
        info = huggingface_hub.HfApi().dataset_info(repo, timeout=10)
    except RepositoryNotFoundError as error:
        raise UsageError(
            f"{repo} is neither a path here nor a hub data set that you can see; "
            "check the spelling, and run `hf auth login` if it is private or gated"
        ) from error
    except Exception as error:  # which ones depends on the HTTP client of the hub's version
        if not saved.exists():
            raise UsageError(
                f"{repo} is not a path here, is not cached, and the hub cannot be reached "
                f"({error}); check the spelling and the network"
            ) from error
        notify(f"{repo}: the hub cannot be reached, so the cached copy is used")
        commit, paths = json.loads(saved.read_text())
        return commit, paths
    commit, paths = str(info.sha), sorted(file.rfilename for file in info.siblings or [])
    with atomic.replacing(saved) as scratch:
        scratch.write_text(json.dumps([commit, paths]))
    return commit, paths


def _download(repo: str, commit: str, path: str) -> Path:
    with remote_errors(f"{repo}/{path}"):
        try:
            return Path(
                huggingface_hub.hf_hub_download(repo, path, repo_type="dataset", revision=commit)
            )
        except GatedRepoError as error:
            raise UsageError(
                f"{repo} is gated; accept its terms at https://huggingface.co/datasets/{repo} "
                "and run `hf auth login`"
            ) from error


def _configs(card: str) -> dict[str, dict[str, Any]]:
    # DatasetCard would log a warning about a card with no metadata, which is no fault here.
    metadata: Any = huggingface_hub.DatasetCard(card).data if card.lstrip()[:3] == "---" else {}
    configs = {str(config["config_name"]): config for config in metadata.get("configs") or []}
    return configs or {"default": {}}


def _pick_config(repo: str, configs: dict[str, dict[str, Any]], name: str | None) -> dict[str, Any]:
    defaults = [
        key
        for key in configs
        if len(configs) == 1 or key == "default" or configs[key].get("default")
    ]
    if name is None and len(defaults) == 1:
        name = defaults[0]
    if name is not None and name in configs:
        return configs[name]
    problem = "has several configs" if name is None else f"has no config {name!r}"
    raise UsageError(f"{repo} {problem}; choose from {', '.join(f'{repo}:{c}' for c in configs)}")


def _splits(config: dict[str, Any], paths: list[str]) -> dict[str, list[str]]:
    folder = Path(config.get("data_dir") or "").as_posix()
    prefix = "" if folder == "." else f"{folder}/"
    data = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    data = [path for path in data if is_data(path) and not is_clutter(path)]
    declared = config.get("data_files")
    if not declared:
        splits = splits_by_name(data)
    elif isinstance(declared, list) and isinstance(declared[0], dict):
        splits = {str(entry["split"]): _matching(entry["path"], data) for entry in declared}
    else:
        splits = {"train": _matching(declared, data)}
    return {split: [prefix + path for path in found] for split, found in splits.items()}


def _matching(patterns: str | list[str], paths: list[str]) -> list[str]:
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found += filter(re.compile(glob_translate(pattern.removeprefix("./"))).match, paths)
    return list(dict.fromkeys(found))


def _one_format(spec: str, paths: list[str]) -> list[str]:
    """The commonest format, as on the hub: repositories often hold the same rows in two."""
    suffixes = [format_suffix(path) for path in paths]
    best = max([*reversed(_PREFERRED), *suffixes], key=suffixes.count)
    family = {".json", ".jsonl"} if best in (".json", ".jsonl") else {best}
    if skipped := [path for path in paths if format_suffix(path) not in family]:
        notify(f"{spec}: reading its {best} files, not {len(skipped)} other(s) like {skipped[0]}")
    return [path for path in paths if format_suffix(path) in family]
