"""Read sentences and sentence pairs from text files."""

import codecs
import gzip
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import BinaryIO

from keras_pe.text.data.spool import Spool

MAX_LINE_CHARACTERS = 10_000

# Four bytes a character, a byte-order mark and CRLF.
_MAX_LINE_BYTES = 4 * MAX_LINE_CHARACTERS + 5
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_COLUMN_NAME = re.compile(
    r"(?:(?:source|src|target|tgt|trg|input|output|original|translation|reference|text|sentence"
    r"|lang|language|column|id|en|de|fr|es|it|pt|nl|ru|zh|ja|eng|deu|fra|spa|english|german|french"
    r"|spanish|italian|portuguese|dutch|russian|chinese|japanese|deutsch)[ _\d-]*)+",
    re.IGNORECASE,
)
_TWO_FILES = "give two files, source and target, with one sentence per line"

FilePath = str | os.PathLike[str]
_Rows = Iterator[tuple[int, list[str]]]  # The number and the cells of each line that has text.


@dataclass
class Corpus:
    """Sentence pairs, ready for training.

    Attributes:
        pairs: Cleaned (source, target) sentences in file order. Neither side is empty.
        skipped_empty: How many pairs were left out because a side was empty.
    """

    pairs: list[tuple[str, str]]
    skipped_empty: int


def clean(text: str) -> str:
    """Return `text` in NFC, stripped, with each run of whitespace turned into one space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_lines(file: FilePath | BinaryIO, name: str | None = None) -> Iterator[str]:
    """Yield each line of a UTF-8 file as it arrives, blank lines included.

    Args:
        file: A path, read as gzip if it ends in `.gz`, or a binary stream, which is left open.
        name: What error messages call the file. Defaults to its own name.

    Yields:
        Each line in NFC, without its byte-order mark and its LF or CRLF.

    Raises:
        ValueError: The file is not UTF-8 text, or a line is past `MAX_LINE_CHARACTERS`.
    """
    if not isinstance(file, str | os.PathLike):
        yield from _stream_lines(file, name or str(getattr(file, "name", "input")))
        return
    path = os.fspath(file)
    with gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as stream:
        yield from _stream_lines(stream, name or path)


def read_aligned(source: FilePath, target: FilePath) -> list[tuple[str, str]]:
    """Pair the cleaned lines of two files, keeping empty sides but not trailing blank pairs.

    Raises:
        ValueError: A file is unreadable as text, or has a sentence past the end of the other.
    """
    return list(_without_blank_end(_aligned_rows(source, target)))


def read_pairs(source: FilePath, target: FilePath | None = None) -> Corpus:
    """Read a parallel corpus, skipping and counting the pairs that have an empty side.

    Args:
        source: The source sentences. Without `target`, a tab-separated file with no header and
            the columns source, target and, optionally, an attribution that is ignored. Quotes
            are plain text, unless the whole file is quoted the way a spreadsheet does it.
        target: The translations, line for line.

    Raises:
        ValueError: A file is unreadable as text, is ambiguous, or holds no usable pair.
    """
    rows = list(stream_pairs(source, target))
    pairs = [pair for pair in rows if all(pair)]
    return Corpus(pairs, skipped_empty=len(rows) - len(pairs))


def stream_pairs(
    source: FilePath, target: FilePath | None = None, *, scratch: FilePath | None = None
) -> Iterator[tuple[str, str]]:
    """As `read_pairs`, but yield the pairs one by one, those with an empty side too.

    Each file is read once. A tab-separated one is copied to a nameless file in `scratch`, to be
    checked as a whole before its first pair is yielded.
    """
    rows = _table_rows(source, scratch) if target is None else _aligned_rows(source, target)
    usable = False
    for pair in _without_blank_end(rows):
        usable = usable or all(pair)
        yield pair
    if not usable:
        where = source if target is None else f"{source} and {target}"
        raise ValueError(
            f"{where}: no usable sentence pair. Give at least one line with both a source "
            "sentence and its translation."
        )


def _without_blank_end(rows: Iterable[Sequence[str]]) -> Iterator[tuple[str, str]]:
    """Yield the first two cells of each row, up to the last row with text."""
    blanks = 0
    for cells in rows:
        if not any(cells):
            blanks += 1
            continue
        for _ in range(blanks):
            yield "", ""
        blanks = 0
        yield cells[0], cells[1]


def _aligned_rows(source: FilePath, target: FilePath) -> Iterator[tuple[str, str]]:
    shared = last = 0
    longer = None
    for number, (first, second) in enumerate(zip_longest(*map(read_lines, (source, target))), 1):
        if first is not None and second is not None:
            shared = number
            yield clean(first), clean(second)
        elif clean(first or second or ""):
            last, longer = number, first is not None
    if last:
        sources, targets = (last, shared) if longer else (shared, last)
        raise ValueError(
            f"{source} has {sources} lines but {target} has {targets}, so line {shared + 1} has "
            "no partner. Each line of one file must translate the same line of the other: look "
            "for a missing, extra or split line."
        )


def _stream_lines(stream: BinaryIO | gzip.GzipFile, name: str) -> Iterator[str]:
    number = 1
    try:
        while (raw := stream.readline(_MAX_LINE_BYTES + 1)) not in (b"", codecs.BOM_UTF8):
            yield _decode(raw, f"{name}, line {number}")
            number += 1
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{name}, line {number}: damaged or incomplete gzip data ({error}). Copy the file "
            "again or, if it is plain text, remove .gz from its name."
        ) from None


def _decode(raw: bytes, where: str) -> str:
    if raw.startswith(b"\x1f\x8b"):
        raise ValueError(f"{where}: this is gzip data. Unpack it, or pass a path that ends in .gz.")
    if b"\0" in raw or raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(
            f"{where}: NUL bytes or a UTF-16 mark, so this is UTF-16 or a binary file such as a "
            "workbook. Save it as UTF-8 text."
        )
    content = raw.rstrip(b"\r\n")
    if b"\r" in content:
        raise ValueError(
            f"{where}: a carriage return (CR) with no line feed after it. Save the file with LF "
            "or CRLF line ends or, if the CR is inside a sentence, remove it."
        )
    if len(raw) <= _MAX_LINE_BYTES:
        try:
            line = unicodedata.normalize("NFC", content.removeprefix(codecs.BOM_UTF8).decode())
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{where}: byte 0x{error.object[error.start]:02x} is not valid UTF-8. Save the "
                "file as UTF-8 text."
            ) from None
        if len(line) <= MAX_LINE_CHARACTERS:
            return line
    raise ValueError(
        f"{where}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Put each "
        "sentence on a line of its own."
    )


def _table_rows(path: FilePath, scratch: FilePath | None) -> Iterator[list[str]]:
    """Yield the cells of each line of a tab-separated file."""
    with Spool(scratch) as spool:
        spool.extend([clean(cell) for cell in line.split("\t")] for line in read_lines(path))
        quoted = _is_spreadsheet_quoted(spool)

        def lines() -> Iterator[list[str]]:
            return map(_unquote, spool) if quoted else iter(spool)

        def rows() -> _Rows:
            return ((number, cells) for number, cells in enumerate(lines(), 1) if any(cells))

        _check_columns(path, rows())
        _check_contents(path, rows)
        yield from lines()


def _is_spreadsheet_quoted(rows: Iterable[list[str]]) -> bool:
    """Whether the whole file shows spreadsheet quoting. Otherwise every quote is text."""
    count, doubles_quotes, every_cell, by_commas = 0, False, True, True
    for cell in (cell for row in rows for cell in row if cell):
        quoted = '"' in cell
        if quoted and not _QUOTED_CELL.fullmatch(cell):
            return False
        count += quoted
        doubles_quotes = doubles_quotes or (quoted and '""' in cell[1:-1])
        every_cell, by_commas = every_cell and quoted, by_commas and quoted == ("," in cell)
    # Some writers quote every cell and Excel those with a comma. One pair could do so by chance.
    return doubles_quotes or (count > 2 and (every_cell or by_commas))


def _unquote(cells: list[str]) -> list[str]:
    return [clean(cell[1:-1].replace('""', '"')) if '"' in cell else cell for cell in cells]


def _check_columns(path: FilePath, rows: _Rows) -> None:
    """Require two or three columns throughout. Empty columns after those do not count."""
    widths: Counter[int] = Counter()
    examples: dict[tuple[int, int], tuple[int, list[str]]] = {}  # The first line of each shape.
    for number, cells in rows:
        used = max(len(cells), 2)
        while used > 2 and not cells[used - 1]:
            used -= 1
        widths[used] += 1
        examples.setdefault((used, len(cells)), (number, cells))
    width = max(widths, key=widths.__getitem__, default=2)
    for (used, _), (number, cells) in examples.items():
        where = f"{path}, line {number}"
        if len(cells) == 1 and any(count > 1 for _, count in examples):
            raise ValueError(
                f"{where}: no tab, unlike other lines. Put a tab between source and target, join "
                "a sentence that is split over lines, or delete the line if it is a title or note."
            )
        if len(cells) == 1:
            marks = {",": "commas", ";": "semicolons", "|": "vertical bars"}
            seen = " and ".join(name for mark, name in marks.items() if mark in cells[0])
            raise ValueError(
                f"{where}: no tab separator{f', only {seen}' if seen else ''}. Save the file "
                f"with a tab between source and target, or {_TWO_FILES}."
            )
        if used > 3:
            raise ValueError(
                f"{where}: {used} columns. Keep only source, target and an optional "
                f"attribution, with no tab inside a sentence, or {_TWO_FILES}."
            )
        if not used <= width <= len(cells):
            raise ValueError(
                f"{where}: {used} columns where other lines have {width}, so the pair is "
                f"ambiguous. Look for a missing tab or a tab inside a sentence, or {_TWO_FILES}."
            )


def _check_contents(path: FilePath, rows: Callable[[], _Rows]) -> None:
    """Refuse a header or a column of row numbers, which would be learnt as sentences."""

    def pairs() -> _Rows:
        return ((number, cells) for number, cells in rows() if cells[0] and cells[1])

    number, first = next(pairs(), (0, []))
    if not first:
        return
    if all(map(_COLUMN_NAME.fullmatch, first[:2])):
        raise ValueError(
            f"{path}, line {number}: {first[0]!r} and {first[1]!r} look like a header row. "
            "Delete the line or, if it is a real pair, move it further down."
        )
    for column in (0, 1):
        if all(cells[column].isdecimal() and any(cells[2:]) for _, cells in pairs()):
            raise ValueError(
                f"{path}, line {number}: column {column + 1} holds only numbers. Delete that "
                "column, so that source and target come first."
            )
