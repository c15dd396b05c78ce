"""Whether the first row of a table is a header, judged by its shape beside the rows below it."""

import re
import unicodedata
from collections.abc import Callable, Sequence

_Pair = Sequence[str]
_LONGEST_NAME = 60
_DIGIT = re.compile(r"\d")
_SENTENCE_ENDS = tuple(".!?…。！？؟।։።")
_CLOSING_MARKS = "\"'“”‘’«»)」』 "
#: In a list of words, a header can differ from the entries only in how it is spelt.
_SPELLINGS: tuple[Callable[[str], bool], ...] = (
    lambda cell: cell[0].isupper(),
    lambda cell: "_" in cell,
    lambda cell: len(cell) <= 2,
    lambda cell: any(unicodedata.name(letter, "").startswith("LATIN") for letter in cell),
)


def is_header(rows: Sequence[Sequence[str]], source: int, target: int, usual: bool) -> bool | None:
    """Return True if the first row is a header, False if it is a pair, and None if in doubt.

    Args:
        rows: The first rows that have text in both of the columns below.
        source: The index of the source column.
        target: The index of the target column.
        usual: Whether files of this format usually have a header, as CSV does.
    """
    first, *rest = ((row[source], row[target]) for row in rows)
    if any(_ends_sentence(cell) or len(cell) > _LONGEST_NAME for cell in first):
        return False
    words = max(len(cell.split()) for cell in first)
    # Longer names of columns tend to share words: "Text in the source language".
    share_words = not set(first[0].casefold().split()).isdisjoint(first[1].casefold().split())
    names = words <= 3 or (words <= 6 and share_words)
    stands_out = (
        _is_shorter(first, rest)
        or _is_spelt_differently(first, rest)
        or any(_heads_numbers(rows, i) for i in range(len(rows[0])) if i not in (source, target))
    )
    if not usual:
        return None if names and stands_out else False
    if words == 1 or (names and stands_out and share_words):
        return True
    return None if names or stands_out else False


def _ends_sentence(cell: str) -> bool:
    return cell.rstrip(_CLOSING_MARKS).endswith(_SENTENCE_ENDS)


def _heads_numbers(rows: Sequence[Sequence[str]], column: int) -> bool:
    """Whether a column's first cell alone has no digit, as above ids or scores."""
    first, *rest = ("".join(row[column : column + 1]) for row in rows)
    return not _DIGIT.search(first) and all(map(_DIGIT.search, rest)) and bool(first or rest)


def _is_shorter(first: _Pair, rest: Sequence[_Pair]) -> bool:
    """Whether most rows are much longer than `first`, or end as sentences do."""
    text = " ".join(first)

    def outgrows(pair: _Pair) -> bool:
        other = " ".join(pair)
        return (
            len(other.split()) >= 2 * len(text.split())
            or len(other) >= 3 * len(text)
            or any(map(_ends_sentence, pair))
        )

    return 2 * sum(map(outgrows, rest)) > len(rest)


def _is_spelt_differently(first: _Pair, rest: Sequence[_Pair]) -> bool:
    """Whether hardly any row is spelt like `first`. With few rows, both columns must show it."""
    for spelling in _SPELLINGS:
        alike = [sum(spelling(row[i]) == spelling(first[i]) for row in rest) for i in (0, 1)]
        if 20 * (min(alike) if len(rest) >= 10 else max(alike)) < len(rest):
            return True
    return False
