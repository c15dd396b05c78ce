"""Read sentences and sentence pairs from text files."""

import codecs
import gzip
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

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
    sides = [[clean(line) for line in read_lines(path)] for path in (source, target)]
    length = max((n for side in sides for n, line in enumerate(side, 1) if line), default=0)
    sources, targets = (side[:length] for side in sides)
    if len(sources) != len(targets):
        raise ValueError(
            f"{source} has {len(sources)} lines but {target} has {len(targets)}, so line "
            f"{min(len(sources), len(targets)) + 1} has no partner. Each line of one file must "
            "translate the same line of the other: look for a missing, extra or split line."
        )
    return list(zip(sources, targets, strict=True))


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
    rows = _read_table(source) if target is None else read_aligned(source, target)
    pairs = [pair for pair in rows if all(pair)]
    if not pairs:
        where = source if target is None else f"{source} and {target}"
        raise ValueError(
            f"{where}: no usable sentence pair. Give at least one line with both a source "
            "sentence and its translation."
        )
    return Corpus(pairs, skipped_empty=len(rows) - len(pairs))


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
            line = unicodedata.normalize("NFC", content.decode("utf-8-sig"))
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


def _read_table(path: FilePath) -> list[tuple[str, str]]:
    """Return one pair per line of a tab-separated file, up to its last line with text."""
    lines = _unquote([[clean(cell) for cell in line.split("\t")] for line in read_lines(path)])
    rows = {number: cells for number, cells in enumerate(lines, 1) if any(cells)}
    if not rows:
        return []
    _check_columns(path, rows)
    _check_contents(path, rows)
    return [(cells[0], cells[1]) if any(cells) else ("", "") for cells in lines[: max(rows)]]


def _unquote(rows: list[list[str]]) -> list[list[str]]:
    """Undo spreadsheet quoting if the whole file shows it, and otherwise keep every quote."""
    cells = [cell for row in rows for cell in row if cell]
    quoted = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED_CELL.fullmatch, quoted)):
        return rows
    doubles_quotes = any('""' in cell[1:-1] for cell in quoted)
    # Some writers quote every cell and Excel those with a comma. One pair could do so by chance.
    follows_rule = len(quoted) > 2 and quoted in (cells, [cell for cell in cells if "," in cell])
    if not (doubles_quotes or follows_rule):
        return rows
    return [[clean(c[1:-1].replace('""', '"')) if '"' in c else c for c in row] for row in rows]


def _check_columns(path: FilePath, rows: dict[int, list[str]]) -> None:
    """Require two or three columns throughout. Empty columns after those do not count."""
    used = {n: max(2, *(i for i, c in enumerate(cells, 1) if c)) for n, cells in rows.items()}
    [(width, _)] = Counter(used.values()).most_common(1)
    for number, cells in rows.items():
        where = f"{path}, line {number}"
        if len(cells) == 1 and any(len(other) > 1 for other in rows.values()):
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
        if used[number] > 3:
            raise ValueError(
                f"{where}: {used[number]} columns. Keep only source, target and an optional "
                f"attribution, with no tab inside a sentence, or {_TWO_FILES}."
            )
        if not used[number] <= width <= len(cells):
            raise ValueError(
                f"{where}: {used[number]} columns where other lines have {width}, so the pair is "
                f"ambiguous. Look for a missing tab or a tab inside a sentence, or {_TWO_FILES}."
            )


def _check_contents(path: FilePath, rows: dict[int, list[str]]) -> None:
    """Refuse a header or a column of row numbers, which would be learnt as sentences."""
    pairs = {number: cells for number, cells in rows.items() if cells[0] and cells[1]}
    if not pairs:
        return
    number, first = next(iter(pairs.items()))
    if all(map(_COLUMN_NAME.fullmatch, first[:2])):
        raise ValueError(
            f"{path}, line {number}: {first[0]!r} and {first[1]!r} look like a header row. "
            "Delete the line or, if it is a real pair, move it further down."
        )
    for column in (0, 1):
        if all(cells[column].isdecimal() and any(cells[2:]) for cells in pairs.values()):
            raise ValueError(
                f"{path}, line {number}: column {column + 1} holds only numbers. Delete that "
                "column, so that source and target come first."
            )
