"""Bytes to text, as people save them: compression, encodings and line ends."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from infra.errors import UsageError, notify
from infra.rows.limits import MAX_ROW_SIZE, too_large
from infra.storage.charsets import CHUNK_SIZE, text_chunks

_MAX_LAYERS = 3  # a browser may gzip a .gz again; more is a loop
_BZ2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")  # "BZh" alone could begin a text
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd starts with a skip frame
_SPREADSHEET = "is a spreadsheet or Office file; save the sheet as 'CSV UTF-8'"


def read_text(path: str | Path) -> str:
    """A small text file in any usual encoding, with "\\n" line ends and no byte-order mark."""
    try:
        with Path(path).expanduser().open("rb") as stream:
            data = stream.read(MAX_ROW_SIZE + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; check the path") from error
    if len(data) > MAX_ROW_SIZE:
        raise UsageError(f"{path} is over {MAX_ROW_SIZE >> 20} MiB; is it the right file?")
    return "".join(decode(str(path), io.BytesIO(data)))


@contextmanager
def unpack(name: str, raw: IO[bytes]) -> Iterator[tuple[io.BufferedReader, str | None]]:
    """The uncompressed bytes, going by magic numbers, and the file's name inside a zip."""
    member = None
    with ExitStack() as stack:
        stream: Any = raw
        try:
            for _ in range(_MAX_LAYERS + 1):
                stream = stack.enter_context(io.BufferedReader(stream, CHUNK_SIZE))
                magic = stream.peek(512)
                if magic.startswith(b"\x1f\x8b"):
                    stream = gzip.open(stream)  # noqa: SIM115
                elif _BZ2.match(magic):
                    stream = bz2.open(stream)  # noqa: SIM115
                elif magic.startswith(b"\xfd7zXZ\0"):
                    stream = lzma.open(stream)  # noqa: SIM115
                elif _ZSTD.match(magic):
                    stream = import_pyarrow(name, "zstd").CompressedInputStream(stream, "zstd")
                elif magic.startswith((b"PK\3\4", b"PK\5\6")):
                    stream, member = _only_member(name, zipfile.ZipFile(stream))
                else:
                    _refuse_known_binaries(name, magic)
                    yield stream, member
                    return
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"{name} is cut short or damaged ({error}); download or write it again"
            ) from error
    raise UsageError(f"{name} is compressed more than {_MAX_LAYERS} times; unpack it first")


def import_pyarrow(name: str, needed_for: str) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError(
            f"{name}: reading {needed_for} needs pyarrow; run pip install pyarrow"
        ) from error
    return pyarrow


def decode(
    name: str, stream: IO[bytes], encoding: str | None = None, note: Callable[[str], None] = notify
) -> Iterator[str]:
    """The text in chunks, with "\\n" line ends and no byte-order mark."""
    line, blank = 1, 0
    for text in text_chunks(name, stream, encoding, note, CHUNK_SIZE):
        blank = blank + len(text) if text.isspace() else 0
        if blank > MAX_ROW_SIZE:  # belongs to no row, so nothing else would stop it
            raise too_large(f"{name}, line {line}")
        line += text.count("\n")
        yield text


def split_lines(name: str, chunks: Iterator[str]) -> Iterator[str]:
    """Lines without their ends. Unlike `str.splitlines`, U+2028 and form feeds end no line."""
    pending, number = "", 1
    for chunk in chunks:
        first, *rest = chunk.split("\n")
        pending += first
        if len(pending) > MAX_ROW_SIZE:
            raise too_large(f"{name}, line {number}")
        for following in rest:
            yield pending.removeprefix("\ufeff")  # `cat` leaves each file's mark behind
            pending, number = following, number + 1
    if pending:
        yield pending.removeprefix("\ufeff")


def _only_member(name: str, archive: zipfile.ZipFile) -> tuple[IO[bytes], str]:
    members = [
        member
        for member in archive.namelist()
        if not member.endswith("/") and not Path(member).name.startswith(".")  # macOS adds ._*
    ]
    if {"[Content_Types].xml", "mimetype"} & set(members):
        raise UsageError(f"{name} {_SPREADSHEET}")
    if len(members) != 1:
        raise UsageError(f"{name} holds {len(members)} files, not one; unzip it into a folder")
    try:
        return archive.open(members[0]), members[0]
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise UsageError(f"{name} cannot be opened ({error}); unzip it first") from error


def _refuse_known_binaries(name: str, magic: bytes) -> None:
    if magic.startswith(b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{name} {_SPREADSHEET}")
    if magic[257:263] in (b"ustar\0", b"ustar ") and b"\0" in magic[:257]:
        raise UsageError(f"{name} is a tar archive; extract it into a folder")
    if magic.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        raise UsageError(f"{name} is an Arrow file; export it with to_parquet() or to_json()")
