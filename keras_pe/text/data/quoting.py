"""Whether the quotes in a tab-separated file are text, or were added by a spreadsheet."""

import re
from collections import Counter
from collections.abc import Sequence

from keras_pe.text.data.columns import shown_row

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def unquote(cell: str) -> str:
    """Remove a spreadsheet's quoting from a cleaned cell. Any other cell is returned as it is."""
    if cell.startswith('"') and _QUOTED_CELL.fullmatch(cell):
        return cell[1:-1].replace('""', '"').strip()
    return cell


class QuoteTally:
    """Counts the ways in which the rows of one file use quotes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, tuple[int, Sequence[str]]] = {}

    def add(self, number: int, source: str, target: str) -> None:
        if '"' in source or '"' in target:
            style = _style((source, target))
            self._examples.setdefault(style, (number, (source, target)))
        else:
            style = "bare comma" if "," in source or "," in target else "bare"
        self._counts[style] += 1

    def is_quoted(self) -> bool:
        """Whether a spreadsheet wrote the file, apart perhaps from a few lines added later.

        Raises:
            ValueError: Both kinds of line are common.
        """
        counts = self._counts
        styles = ["doubled"]
        # Some writers quote every cell, and Excel those with a comma. One row may do so by chance.
        if counts["all"] + counts["all, commas"] > max(counts["bare"] + counts["bare comma"], 1):
            styles += ["all", "all, commas"]
        elif counts["commas"] + counts["all, commas"] > max(counts["bare comma"], 1):
            styles += ["commas", "all, commas"]
        quoted = sum(counts[style] for style in styles)
        if quoted > counts["raw"]:
            return True
        if not quoted or 10 * quoted < counts["raw"]:
            return False
        number, cells = min(self._examples[style] for style in styles if counts[style])
        raise ValueError(
            f"{self._name}: line {number} is quoted as by a spreadsheet, but line "
            f"{self._examples['raw'][0]} has plain quotes. Save the whole file in one way, or "
            f"give two files, source and target. Line {number} is:{shown_row(cells)}"
        )


def _style(cells: Sequence[str]) -> str:
    quoted = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED_CELL.fullmatch, quoted)):
        return "raw"
    if any('""' in cell[1:-1] for cell in quoted):
        return "doubled"
    by_commas = all(('"' in cell) == ("," in cell) for cell in cells)
    if len(quoted) == len(cells):
        return "all, commas" if by_commas else "all"
    return "commas" if by_commas else "bare"
