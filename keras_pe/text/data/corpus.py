"""A parallel corpus, from two files of sentences or one file of pairs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Literal

from keras_pe.text.data.aligned import aligned_pairs
from keras_pe.text.data.columns import Columns, Layout
from keras_pe.text.data.lines import MAX_LINE_CHARACTERS, FilePath
from keras_pe.text.data.markup import is_markup
from keras_pe.text.data.tables import table_pairs


@dataclass
class Corpus:
    """Sentence pairs, ready for training.

    Attributes:
        pairs: Cleaned (source, target) sentences in file order. Neither side is empty.
        skipped_empty: How many pairs were left out because a side was empty.
        skipped_long: How many because a side had more than 10,000 characters.
        skipped_markup: How many because a side was a record or markup, such as `<url>...</url>`.
    """

    pairs: list[tuple[str, str]]
    skipped_empty: int
    skipped_long: int = 0
    skipped_markup: int = 0


def read_pairs(
    source: FilePath,
    target: FilePath | None = None,
    *,
    columns: Columns | None = None,
    header: bool | None = None,
) -> Corpus:
    """Read a parallel corpus, skipping and counting the pairs that are not two sentences.

    Args:
        source: The source sentences, one per line. Without `target`, a file of pairs:
            tab-separated, CSV or JSON Lines.
        target: The translations, line for line.
        columns: The source and target columns of a file of pairs, by name or by number from 1.
            Not needed for two columns, or for Tatoeba's three.
        header: Whether the first row is a header. Needed only where an error asks for it.

    Raises:
        ValueError: A file is unreadable as text, is ambiguous, or holds no usable pair.
    """
    pairs: list[tuple[str, str]] = []
    skipped: Counter[str] = Counter()
    for pair in stream_pairs(source, target, layout=layout_for(columns, header, target is None)):
        if reason := skip_reason(*pair):
            skipped[reason] += 1
        else:
            pairs.append(pair)
    return Corpus(pairs, skipped["empty"], skipped["long"], skipped["markup"])


def layout_for(columns: Columns | None, header: bool | None, has_table: bool) -> Layout:
    """Check the two arguments, which are refused where there is no file of pairs to use them."""
    layout = Layout.checked(columns, header)
    if not has_table and (layout.columns or layout.header):
        raise ValueError(
            "`columns` and `header` (--columns, --header) describe one file of pairs. Two files "
            "must hold one plain sentence on each line."
        )
    return layout


def skip_reason(source: str, target: str) -> Literal["empty", "long", "markup"] | None:
    """Why a cleaned pair is not to be learnt, or None if it is."""
    if not (source and target):
        return "empty"
    if len(source) > MAX_LINE_CHARACTERS or len(target) > MAX_LINE_CHARACTERS:
        return "long"
    return "markup" if is_markup(source) or is_markup(target) else None


def stream_pairs(
    source: FilePath,
    target: FilePath | None = None,
    *,
    layout: Layout | None = None,
    scratch: FilePath | None = None,
) -> Iterator[tuple[str, str]]:
    """As `read_pairs`, but yield the pairs one by one, those with a `skip_reason` too.

    Each file is read once. An error may come after the last pair, so use none before the end.
    """
    if target is None:
        rows = table_pairs(source, layout or Layout(), scratch)
    else:
        rows = aligned_pairs(source, target)
    usable = False
    for pair in _without_blank_end(rows):
        usable = usable or not skip_reason(*pair)
        yield pair
    if not usable:
        where = source if target is None else f"{source} and {target}"
        raise ValueError(
            f"{where}: no usable sentence pair. Give at least one line with both a source sentence "
            f"and its translation, as plain text of at most {MAX_LINE_CHARACTERS:,} characters."
        )


def _without_blank_end(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    blanks = 0
    for pair in pairs:
        if not any(pair):
            blanks += 1
            continue
        if blanks:
            yield from repeat(("", ""), blanks)
            blanks = 0
        yield pair
