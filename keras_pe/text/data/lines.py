"""Read a text file line by line."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import BinaryIO

FilePath = str | os.PathLike[str]

MAX_LINE_CHARACTERS = 10_000
#: Stands in for a line that was too long to hold. It is itself past the limit.
TOO_LONG = "x" * (MAX_LINE_CHARACTERS + 1)

# Four bytes a character, a byte-order mark and CRLF.
_MAX_LINE_BYTES = 4 * MAX_LINE_CHARACTERS + 5
_OPENERS: dict[str, Callable[..., BinaryIO]] = {
    ".gz": gzip.open,  # type: ignore[dict-item]
    ".bz2": bz2.open,  # type: ignore[dict-item]
    ".xz": lzma.open,  # type: ignore[dict-item]
}
_COMPRESSED = re.compile(rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ|PK\x03\x04|\x28\xb5\x2f\xfd")


def clean(text: str) -> str:
    """Return `text` in NFC, stripped, with each run of whitespace turned into one space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def shown(text: str) -> str:
    """Quote `text` for a message, shortened, and with control characters spelt out."""
    return repr(text if len(text) <= 100 else text[:97] + "...")


def format_suffix(path: FilePath) -> str:
    """The extension under that of any compression: `.csv` for `pairs.CSV.gz`."""
    name = PurePath(os.fspath(path).lower())
    return (name.with_suffix("") if name.suffix in _OPENERS else name).suffix


def read_lines(file: FilePath | BinaryIO, name: str | None = None) -> Iterator[str]:
    """Yield each line of a UTF-8 file as it arrives, blank lines included.

    Args:
        file: A path, which is unpacked if it ends in `.gz`, `.bz2` or `.xz`, or a binary stream,
            which is left open.
        name: What error messages call the file. Defaults to its own name.

    Yields:
        Each line in NFC, without its byte-order mark and its LF or CRLF. A carriage return inside
        a line becomes a space.

    Raises:
        ValueError: The file is not UTF-8 text, or a line has more than 10,000 characters.
    """
    if isinstance(file, str | os.PathLike):
        name = name or os.fspath(file)
        lines = scan_lines(file, name=name)
    else:
        name = name or str(getattr(file, "name", "input"))
        lines = _scan_stream(file, name, _MAX_LINE_BYTES)
    for number, line in enumerate(lines, 1):
        line = unicodedata.normalize("NFC", line)
        if len(line) > MAX_LINE_CHARACTERS:
            raise ValueError(
                f"{name}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Put each sentence on a line of its own."
            )
        yield line


def scan_lines(
    path: FilePath, max_bytes: int = _MAX_LINE_BYTES, name: str | None = None
) -> Iterator[str]:
    """As `read_lines`, but without NFC, and with `TOO_LONG` for a line past `max_bytes`."""
    name, suffix = name or os.fspath(path), PurePath(path).suffix.lower()
    with _OPENERS.get(suffix, open)(path, "rb") as stream:
        yield from _scan_stream(stream, name, max_bytes)


def _scan_stream(stream: BinaryIO, name: str, max_bytes: int) -> Iterator[str]:
    number = 1
    try:
        while (raw := stream.readline(max_bytes + 1)) not in (b"", codecs.BOM_UTF8):
            if number == 1:
                _check_start(raw, name)
            if 0 in raw:
                raise _binary(f"{name}, line {number}")
            if len(raw) <= max_bytes:
                yield raw.decode().removeprefix("\ufeff").rstrip("\r\n").replace("\r", " ")
            else:
                yield TOO_LONG
                while raw and not raw.endswith(b"\n"):
                    raw = stream.readline(max_bytes)
            number += 1
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name}, line {number}: byte 0x{error.object[error.start]:02x} is not valid UTF-8. "
            "Save the file as UTF-8 text."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        # gzip and bz2 report bad data as an OSError with no error number.
        if isinstance(error, OSError) and (error.errno or isinstance(error, ValueError)):
            raise
        raise ValueError(
            f"{name}, line {number}: damaged or incomplete compressed data ({error}). Copy the "
            "file again or, if it is plain text, remove the last extension from its name."
        ) from None


def _check_start(raw: bytes, name: str) -> None:
    """Name the cause where the first line shows that the file is not lines of UTF-8 text."""
    where = f"{name}, line 1"
    if _COMPRESSED.match(raw):
        raise ValueError(
            f"{where}: this is compressed data or a workbook. Save it as plain text, or pass a "
            "path that ends in .gz, .bz2 or .xz if it is packed that way."
        )
    if 0 in raw or raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise _binary(where)
    if not raw.endswith(b"\n") and b"\r" in raw.rstrip(b"\r"):
        raise ValueError(
            f"{where}: a carriage return (CR) ends each line, with no line feed. Save the file "
            "with LF or CRLF line ends."
        )


def _binary(where: str) -> ValueError:
    return ValueError(
        f"{where}: NUL bytes or a UTF-16 mark, so this is UTF-16 or a binary file such as a "
        "workbook. Save it as UTF-8 text."
    )
