"""Bytes to text. chardet tells the encoding, unless the user has named it."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from typing import IO

import chardet

from infra.errors import UsageError, notify

CHUNK_SIZE = 1 << 16

# Given more code pages to choose from, chardet takes Windows-1252 for the others.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()
# chardet is shown a file's start if that has a mark or a zero byte, and else its first accents.
# It is shown little, or one stray byte further on would turn a UTF-8 file into Windows-1252.
_TELLING_START = re.compile(rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff|[^\0]{0,3}\0")
# By which of the first four bytes are not zero. chardet misreads these if little else is ASCII.
_UNMARKED: dict[tuple[int, ...], str] = {
    (1, 0, 1, 0): "utf-16-le",
    (0, 1, 0, 1): "utf-16-be",
    (1, 0, 0, 0): "utf-32-le",
    (0, 0, 0, 1): "utf-32-be",
}
_SAMPLE_SIZE, _ACCENTS = 128, 4
_FIRST_ACCENT = re.compile(r".{0,30}[^\0-\x7f].{0,30}")
# Not every valid pair counts: the end of a German quotation, ß“, is one by accident.
_UTF8 = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_FIX = "save the file as UTF-8, or name a data file's encoding, as in --encoding cp1250"

_BAD = "\udfff"  # stands for undecodable bytes, so that their line can be counted
codecs.register_error("plainrlhf.mark", lambda error: (_BAD, error.end))  # type: ignore[attr-defined]


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise UsageError(
            f"--encoding {encoding} is not a text encoding; use one of Python's names, "
            "such as utf-8, cp1250, mac-roman or shift-jis"
        ) from error


def text_chunks(
    name: str,
    stream: IO[bytes],
    encoding: str | None = None,
    note: Callable[[str], None] = notify,
    size: int = CHUNK_SIZE,
) -> Iterator[str]:
    """The text, with "\\n" line ends and no byte-order mark. `note` is told of a doubtful read."""
    line, all_ascii = 1, True

    def place(text: str, index: int) -> str:
        return f"{name}, line " + str(line + text.count("\n", 0, index))

    for text, used in _decode(name, stream, encoding, size):
        if "\0" in text:
            where = place(text, text.index("\0"))
            raise UsageError(f"{where}: a zero byte, so the file is binary or damaged; {_FIX}")
        if _BAD in text:
            raise UsageError(
                f"{place(text, text.index(_BAD))}: bytes that are not {_spelt(used)}, so the file "
                f"has another encoding, mixes two or is cut short; {_FIX}"
            )
        if used == "cp1252" and not encoding and (mixed := _UTF8.search(text.encode(used))):
            where = place(text, mixed.start())
            raise UsageError(f"{where}: the file mixes UTF-8 with another encoding; {_FIX}")
        if all_ascii and not text.isascii() and not used.startswith("utf"):
            all_ascii, found = False, _FIRST_ACCENT.search(text)
            assert found is not None
            read = f"{place(text, found.start())}: read as {_spelt(used)}, {found[0]!r}"
            if encoding is None:
                note(f"{read}, which is a guess. If it looks wrong, {_FIX}")
            elif _guess(_accents(found[0].encode(used, "replace"))) == "utf-8":
                note(f"{read}, but it looks like UTF-8. --encoding applies to every data file")
        line += text.count("\n")
        if text:
            yield text


def _decode(
    name: str, stream: IO[bytes], encoding: str | None, size: int
) -> Iterator[tuple[str, str]]:
    """Chunks, each with its encoding.

    These are the two parts of an `io.TextIOWrapper`, which would need the encoding at the start.
    The first accent may come after gigabytes of ASCII, in a stream that cannot be rewound.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    data, first = stream.read(size), True
    if encoding is None and _TELLING_START.match(data):
        data += stream.read(_SAMPLE_SIZE)
        encoding = _UNMARKED.get(tuple(map(bool, data[:4])))
        encoding = encoding or _guess(data[:_SAMPLE_SIZE] * 4)  # a tiny file would tell too little
    while encoding is None and data and data.isascii():
        yield newlines.decode(data.decode()), "ascii"
        data, first = stream.read(size), False
    if encoding is None and data:
        data += stream.read(size)  # the first accent may be cut in two
        encoding = _guess(_accents(data))

    encoding = codecs.lookup(encoding or "ascii").name
    decoder = codecs.getincrementaldecoder(encoding)("plainrlhf.mark")
    while True:
        try:
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeError as error:  # such as utf-16 without a mark to give the byte order
            raise UsageError(f"{name} is not {_spelt(encoding)} ({error}); {_FIX}") from error
        yield text.removeprefix("\ufeff") if first else text, encoding
        if not data:
            return
        data, first = stream.read(size), False


def _accents(data: bytes) -> bytes:
    """The first runs of bytes outside ASCII, with spaces for the ASCII between them."""
    spaced = re.sub(rb"[\0-\x7f]+", b" ", data)
    return b" " + b"".join(re.findall(rb"[^ ]+ ?", spaced)[:_ACCENTS])  # so it starts with no mark


def _guess(sample: bytes) -> str:
    found = chardet.detect(
        sample, max_bytes=_SAMPLE_SIZE, include_encodings=_ENCODINGS, compat_names=False
    )
    return found["encoding"] or "utf-8"  # none for a binary file, which decoding then refuses


def _spelt(encoding: str) -> str:
    return "Windows-1252" if encoding == "cp1252" else encoding.removesuffix("-sig").upper()
