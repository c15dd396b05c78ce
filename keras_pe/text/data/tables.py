"""Read sentence pairs from one file: tab-separated, CSV or JSON Lines."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from keras_pe.text.data.columns import HOW_TO_CHOOSE, Layout, find_columns, shown_row
from keras_pe.text.data.header import is_header
from keras_pe.text.data.json_lines import json_pairs
from keras_pe.text.data.lines import (
    MAX_LINE_CHARACTERS,
    TOO_LONG,
    FilePath,
    clean,
    format_suffix,
    scan_lines,
    shown,
)
from keras_pe.text.data.markup import is_markup
from keras_pe.text.data.quoting import QuoteTally, unquote
from keras_pe.text.data.spool import Spool

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TWO_FILES = "give two files, source and target, with one sentence on each line"

#: A row holds two sentences, which JSON may spell with escapes, and any other columns.
_MAX_ROW_BYTES = 2**18
#: The number of lines that are read to learn the layout.
_HEAD = 100
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_ATTRIBUTION = re.compile(r'"?CC[- ]?(?:BY|0)\b')  # Tatoeba's third column.

_Row = tuple[int, list[str]]  # The number of its line, and its cells as written.


def table_pairs(
    path: FilePath, layout: Layout, scratch: FilePath | None
) -> Iterator[tuple[str, str]]:
    """Yield the cleaned source and target of each row below the header. The file is read once."""
    name, suffix = os.fspath(path), format_suffix(path)
    rest = scan_lines(path, _MAX_ROW_BYTES)
    head = _head(rest)
    lines, sample = chain(head, rest), [line for line in head if _has_text(line)]
    if not sample:
        yield from ((line, line) for line in lines if line == TOO_LONG)
    elif suffix in JSON_SUFFIXES or _JSON_OBJECT.match(sample[0]):
        yield from json_pairs(name, lines, layout.columns)
    elif is_markup(sample[0].strip()) and "\t" not in sample[0].strip():
        raise ValueError(
            f"{name} begins with markup, {shown(sample[0])}, and not with a pair. Convert it to "
            f"tab-separated text, CSV or JSON Lines, or {_TWO_FILES}."
        )
    elif "\t" in sample[0] or 2 * sum("\t" in line for line in sample) > len(sample):
        yield from _tsv_pairs(name, lines, layout, scratch)
    elif suffix == ".csv" or layout.columns:  # A pipe has no name to go by.
        rows = _csv_rows(name, lines, _delimiter(name, sample))
        yield from (pair for _, pair in _select(name, rows, layout, is_csv=True))
    else:
        raise ValueError(
            f"{name}: no tab separator in the first row, {shown(sample[0])}. Put a tab between "
            f"source and target, or {_TWO_FILES}. For CSV, end the name in .csv or pass "
            f"{HOW_TO_CHOOSE}."
        )


def _head(lines: Iterator[str]) -> list[str]:
    """Take the first lines, and more for as long as none of them has text to go by."""
    head: list[str] = []
    while part := list(islice(lines, _HEAD)):
        head += part
        if any(map(_has_text, part)):
            break
    return head


def _has_text(line: str) -> bool:
    return bool(line.strip()) and line != TOO_LONG


def _tsv_pairs(
    name: str, lines: Iterable[str], layout: Layout, scratch: FilePath | None
) -> Iterator[tuple[str, str]]:
    """Only the whole file shows what its quotes mean, so the pairs wait in `scratch`."""
    rows = ((number, line.split("\t")) for number, line in enumerate(lines, 1))
    quotes = QuoteTally(name)

    def tallied() -> Iterator[tuple[str, str]]:
        for number, pair in _select(name, rows, layout, is_csv=False):
            quotes.add(number, *pair)
            yield pair

    with Spool(scratch) as spool:
        spool.extend(tallied())
        quoted = quotes.is_quoted()
        for source, target in spool:
            yield (unquote(source), unquote(target)) if quoted else (source, target)


def _csv_rows(name: str, lines: Iterable[str], delimiter: str) -> Iterator[_Row]:
    def whole_lines() -> Iterator[str]:
        for line in lines:
            if line == TOO_LONG:  # It cannot be skipped: it may open or close a quoted cell.
                raise csv.Error(f"a line of more than {_MAX_ROW_BYTES:,} bytes")
            yield line + "\n"

    reader = csv.reader(whole_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {number}: not valid CSV ({error}). Look for a quote that is not "
            'closed. A quote inside a quoted cell is written twice: "a 5"" nail".'
        ) from None


def _delimiter(name: str, sample: Sequence[str]) -> str:
    """The separator that gives the most rows as many cells as the first, and more than one."""
    fits = {}
    for delimiter in ",;|":
        widths = []
        try:
            for _, cells in _csv_rows(name, sample, delimiter):
                widths.append(len(cells))
        except ValueError:  # Judge by the rows so far. Reading with this delimiter raises again.
            pass
        fits[delimiter] = widths.count(widths[0]) if widths and widths[0] > 1 else 0
    best, second, _ = sorted(fits, key=lambda delimiter: -fits[delimiter])
    if fits[best] == fits[second] > 0:
        raise ValueError(
            f"{name}: either {best!r} or {second!r} could separate the cells of the first row, "
            f"{shown(sample[0])}. Add a header row that holds only the separator and plain names."
        )
    return best


def _select(
    name: str, rows: Iterator[_Row], layout: Layout, is_csv: bool
) -> Iterator[tuple[int, tuple[str, str]]]:
    """Yield each row's number and its two sentences, checking that it has the table's shape."""
    head: list[_Row] = []
    filled: list[_Row] = []  # The first rows with text, cleaned and without quoting.
    for number, cells in rows:
        head.append((number, cells))
        if _used(cells) and not (len(cells) == 1 and _is_overlong(cells)):
            filled.append((number, [clean(c) if is_csv else unquote(clean(c)) for c in cells]))
            if len(filled) == _HEAD:
                break
    if not filled:
        return
    first_number, first = filled[0]
    source, target = _choose_columns(f"{name}, line {first_number}", first, layout)
    header = first_number if layout.header else 0
    if layout.header is None:
        header = _find_header(name, filled, source, target, is_csv)
    names = dict(head).get(header)
    width = max(_used(names or first), source + 1, target + 1)
    # Chosen by number, the pair may be followed by columns that the first row leaves empty.
    most = len(first) if layout.columns and not header else width
    attributed = layout.columns is None and width == 3
    for number, cells in chain(head, rows):
        if number <= header or cells == names:  # Files that were joined repeat their header.
            continue
        if len(cells) != width:
            if not _used(cells) or _is_overlong(cells):
                yield number, (TOO_LONG, TOO_LONG) if _used(cells) else ("", "")
                continue
            if len(cells) < width or _used(cells) > most:
                raise _misshapen(name, number, cells, width, is_csv)
        if attributed and cells[2].strip() and not _ATTRIBUTION.match(cells[2].strip()):
            raise _columns_needed(f"{name}, line {number}", cells)
        yield number, (clean(cells[source]), clean(cells[target]))


def _used(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    used = len(cells)
    while used and not cells[used - 1].strip():
        used -= 1
    return used


def _is_overlong(cells: Sequence[str]) -> bool:
    """Whether a cell is past the limit, other than by a stray quote that swallowed many lines."""
    return any(len(cell) > MAX_LINE_CHARACTERS and "\n" not in cell for cell in cells)


def _choose_columns(where: str, first: Sequence[str], layout: Layout) -> tuple[int, int]:
    if len(first) == 1:
        raise ValueError(
            f"{where}: only one column, {shown(first[0])}. Delete the line if it is a title or "
            f"a note. Otherwise put a separator between source and target, or {_TWO_FILES}."
        )
    if layout.columns is not None:
        return find_columns(where, first, layout.columns)
    if _used(first) <= 2 or (_used(first) == 3 and _ATTRIBUTION.match(first[2])):
        return 0, 1
    raise _columns_needed(where, first)


def _find_header(name: str, rows: Sequence[_Row], source: int, target: int, is_csv: bool) -> int:
    """Return the line number of the header, or 0. A title above it has an empty side."""
    whole = [
        (number, cells)
        for number, cells in rows
        if len(cells) > max(source, target) and cells[source] and cells[target]
    ]
    if not whole:
        return 0
    number, cells = whole[0]
    verdict = is_header([cells for _, cells in whole], source, target, usual=is_csv)
    if verdict is None:
        title = "Delete the lines above it. " if number != rows[0][0] else ""
        raise ValueError(
            f"{name}, line {number}: this could be a header or a pair. {title}Pass header=True "
            f"(--header) to leave it out, or header=False (--no-header) to read it:"
            f"{shown_row(cells)}"
        )
    return number if verdict else 0


def _columns_needed(where: str, cells: Sequence[str]) -> ValueError:
    return ValueError(
        f"{where}: {_used(cells)} columns, so it is not clear which are the sentences. Choose "
        f"source and target with {HOW_TO_CHOOSE}:{shown_row(cells)}"
    )


def _misshapen(
    name: str, number: int, cells: Sequence[str], width: int, is_csv: bool
) -> ValueError:
    count, separator = len(cells), "separator" if is_csv else "tab"
    return ValueError(
        f"{name}, line {number}: {count} column{'s' * (count > 1)} where the first row has "
        f"{width}. Look for a missing {separator}, a {separator} inside a sentence, a sentence "
        f"that is split over lines, or a note:{shown_row(cells)}"
    )
