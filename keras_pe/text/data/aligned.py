"""Read sentence pairs from two files, line for line."""

from collections.abc import Iterator
from itertools import zip_longest

from keras_pe.text.data.columns import HOW_TO_CHOOSE
from keras_pe.text.data.lines import FilePath, clean, format_suffix, scan_lines, shown
from keras_pe.text.data.markup import is_markup
from keras_pe.text.data.tables import JSON_SUFFIXES

#: A file of records is refused after so many lines, without reading the rest.
_EARLY_CHECK = 1000
_FIX = (
    "Give two files with one plain sentence on each line, or one file of pairs (tab-separated, "
    f"CSV or JSON Lines) with {HOW_TO_CHOOSE}."
)


def aligned_pairs(source: FilePath, target: FilePath) -> Iterator[tuple[str, str]]:
    """Yield the cleaned lines of both files, whose last sentences must be on the same line."""
    sources = targets = 0  # The number of the last line with text.
    lines = zip_longest(_sentences(source), _sentences(target), fillvalue="")
    for number, (first, second) in enumerate(lines, 1):
        if first:
            sources = number
        if second:
            targets = number
        yield first, second
    if sources != targets:
        raise ValueError(
            f"{source} has {sources} lines but {target} has {targets}, not counting blank ones at "
            f"the end, so line {min(sources, targets) + 1} has no partner. Each line of one file "
            "must translate the same line of the other: look for a missing, extra or split line."
        )


def _sentences(path: FilePath) -> Iterator[str]:
    """Yield each line cleaned, unless most of them are rows of a table, records or markup."""
    filled, records, example = 0, 0, ""
    for number, line in enumerate(scan_lines(path), 1):
        if text := clean(line):
            if not filled and format_suffix(path) in (".csv", *JSON_SUFFIXES):
                raise ValueError(
                    f"{path} is named as a file of records, not of sentences. Its first row is "
                    f"{shown(line)}. {_FIX} If it holds plain sentences, rename it."
                )
            filled += 1
            if ("\t" in line and "\t" in line.strip()) or is_markup(text):
                records += 1
                example = example or f"line {number}: {shown(line)}"
            if filled == _EARLY_CHECK and 2 * records > filled:
                break
        yield text
    if 2 * records > filled:
        raise ValueError(
            f"{path} holds tab-separated rows, records or markup, and not sentences. See "
            f"{example}. {_FIX}"
        )
