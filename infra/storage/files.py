"""One data file, on disk or behind a URL: how to open it, and how to tell when it changes."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol

from infra.errors import UsageError
from infra.storage.progress import blocks
from infra.storage.urls import remote_errors

_TEXT = {".txt", ".text"}
_FORMATS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *_TEXT}
_COMPRESSIONS = {".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip"}
_NOT_DATA = {"readme", "license", "licence", "copying", "notice", "citation", "changelog"}
_PROSE = {"", ".txt", ".md", ".rst", ".cff"}
_METADATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_METADATA |= {"state.json", "metadata.json", "dataset-metadata.json", "dummy_data.zip"}
_METADATA |= {"_success", "_metadata", "_common_metadata", "thumbs.db", "desktop.ini"}
# As S3 and HTTP, Google Cloud Storage (two), and the Hugging Face hub name them.
_CHECKSUMS = ("ETag", "md5Hash", "crc32c", "blob_id")


class DataFile(Protocol):
    @property
    def name(self) -> str:
        """What messages call the file."""

    def open(self) -> IO[bytes]:
        """The bytes as stored, seekable."""

    def digest(self) -> str:
        """A hash that changes whenever the file's rows could."""


@dataclass(frozen=True)
class LocalFile:
    name: str
    path: Path

    def open(self) -> IO[bytes]:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise UsageError(f"{self.name}: {error.strerror}; check the file") from error

    def digest(self) -> str:
        return _content_digest(self)


@dataclass(frozen=True)
class RemoteFile:
    name: str
    filesystem: Any
    path: str
    info: Mapping[str, Any]

    def open(self) -> IO[bytes]:
        """A temporary copy: Parquet and zip need to seek, which many servers do not allow."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        streaming = {"block_size": 0} if self.path.startswith(("http://", "https://")) else {}
        with (
            remote_errors(self.name),
            self.filesystem.open(self.path, "rb", **streaming) as source,
        ):
            copy.writelines(blocks(source, f"Downloading {self.name}", self.info.get("size")))
        copy.seek(0)
        return copy

    def digest(self) -> str:
        checksum = next((self.info[key] for key in _CHECKSUMS if self.info.get(key)), None)
        if checksum is None or checksum.startswith("W/"):  # a weak ETag promises no equal bytes
            return _content_digest(self)
        # An ETag tells versions of one URL apart, not one URL from another.
        return hashlib.sha256(
            f"{self.path} {self.info.get('size')} {checksum}".encode()
        ).hexdigest()


def format_suffix(name: str) -> str:
    """The extension under any compression: ".jsonl" for "a.JSONL.gz"."""
    path = PurePosixPath(name.lower())
    while path.suffix in _COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix


def stem(name: str) -> str:
    """The path without its format and compression: "d/a" for "d/a.JSONL.gz"."""
    root, suffix = os.path.splitext(name)
    if suffix.lower() in _COMPRESSIONS:
        return stem(root)
    return root if suffix.lower() in _FORMATS else name


def is_text(name: str) -> bool:
    return format_suffix(name) in _TEXT


def is_data(name: str) -> bool:
    """Whether the name is that of a format that we read, or of a bare compressed file."""
    suffix = format_suffix(name)
    return suffix in _FORMATS or (not suffix and PurePosixPath(name).suffix in _COMPRESSIONS)


def is_clutter(relative_path: str) -> bool:
    """Hidden files, Office's lock files, READMEs, licences and metadata."""
    parts = PurePosixPath(relative_path.lower()).parts
    return (
        any(part.startswith((".", "__", "~$")) for part in parts)
        or parts[-1] in _METADATA
        or (parts[-1].partition(".")[0] in _NOT_DATA and format_suffix(parts[-1]) in _PROSE)
    )


def _content_digest(file: DataFile) -> str:
    # The extension counts, since the same bytes can be a table as .csv and lines as .txt.
    digest = hashlib.sha256(format_suffix(file.name).encode() + b"\0")
    with file.open() as stream:
        for block in blocks(stream, f"Hashing {file.name}", os.fstat(stream.fileno()).st_size):
            digest.update(block)
    return digest.hexdigest()


def cache_folder(cache_dir: str | None = None) -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "plainrlhf")
    return Path(os.path.expanduser(cache_dir or default))
