"""Reads a text file however it was saved: compressed or not, in any common encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

import chardet
from xopen import xopen

from ..backend.memory import check_memory
from ..errors import InputError

MAX_BYTES = 512 * 2**20  # after decompression
_PEAK_PER_BYTE = 4  # at least, while a file is read
_CHARACTERS_A_CHUNK = 2**16
_LINE_END = re.compile(r"\r\n?|\n")
_NOT_TEXT = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"PAR1": "a Parquet file"}
# A table of numbers has too few letters to tell one code page from another.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# A terminal's colours and DOS's end of file, which chardet would take for signs of binary data.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\x1b\x1a", b"  ")


def read_text(path: Path, limit: int | None = None) -> str:
    """Reads a file's text. `limit` is the most bytes that it may have once decompressed."""
    return text_and_encoding(path, limit)[0]


def text_and_encoding(
    path: Path, limit: int | None = None, encoding: str | None = None
) -> tuple[str, str]:
    """Reads a file's text, and names its encoding, which is detected unless it is given."""
    data = _decompressed(path, limit or MAX_BYTES)
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InputError(f"{path}: this is {kind}; save the table as CSV")
    name = encoding or chardet.detect(
        data.translate(_CONTROLS_AS_SPACES), max_bytes=len(data) + 1, include_encodings=_ENCODINGS
    ).get("encoding")
    if name is None:
        raise InputError(f"{path}: not a text file")
    try:
        text = data.decode(name, "strict" if encoding else "replace")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(name, "replace").count("\n") + 1
        raise InputError(f"{path}, line {line}: is not {name} text (read.encoding)") from error
    except (LookupError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as read.encoding={name} ({error})") from error
    text = text.removeprefix("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise InputError(f"{path}: not a text file" + (f" in {name}" if encoding else ""))
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    return text, codecs.lookup(name).name


def _decompressed(path: Path, limit: int) -> bytes:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    # Given no name, xopen goes by the content: browsers unpack a file and leave its suffix.
    with file, open(file.fileno(), "rb", closefd=False) as nameless:
        try:
            with xopen(nameless, "rb", threads=0) as stream:
                data = stream.read(limit + 1)
        except MemoryError:
            raise
        except Exception as error:  # each kind of compression has errors of its own
            raise InputError(f"{path}: the data is damaged or cut short ({error})") from error
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit // 2**20} MiB of text")
    check_memory(_PEAK_PER_BYTE * len(data), f"read a part of {path}")
    return data


def lines_of(text: str) -> Iterator[str]:
    """Yields the lines, with any ending as a newline, and without a copy of the whole text."""
    start = 0
    while start < len(text):
        ending = _LINE_END.search(text, start + _CHARACTERS_A_CHUNK)
        end = ending.end() if ending else len(text)
        chunk, start = text[start:end], end
        yield from io.StringIO(chunk if chunk[-1] in "\r\n" else chunk + "\n", newline=None)
