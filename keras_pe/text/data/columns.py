"""Which two columns of a table hold the sentences."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from keras_pe import arguments
from keras_pe.text.data.lines import clean, shown

Columns = Sequence[str | int]
HOW_TO_CHOOSE = "columns=(A, B) (--columns A B), by name or by number from 1"


@dataclass(frozen=True)
class Layout:
    """What the user says about a file of pairs. None leaves it to the file."""

    columns: tuple[str | int, ...] | None = None
    header: bool | None = None

    @classmethod
    def checked(cls, columns: Any, header: Any) -> Self:
        header = None if header is None else arguments.flag("header", header)
        if columns is None:
            return cls(None, header)
        if not (
            isinstance(columns, Sequence)
            and not isinstance(columns, str | bytes)
            and len(columns) == 2
            and all(map(_is_column, columns))
        ):
            arguments.refuse("columns", columns, "two names or numbers from 1, such as (2, 3)")
        named = any(isinstance(column, str) for column in columns)
        if named and header is False:
            arguments.refuse("columns", columns, "numbers where header=False (--no-header)")
        chosen = tuple(clean(c) if isinstance(c, str) else int(c) for c in columns)
        return cls(chosen, named or header)


def find_columns(where: str, names: Sequence[str], columns: Columns) -> tuple[int, int]:
    """Return the indices of `columns` in the first row, whose cells are `names`."""
    source, target = (_find(where, names, column) for column in columns)
    if source == target:
        raise ValueError(f"{where}: source and target are both column {source + 1}. Choose two.")
    return source, target


def shown_row(cells: Sequence[str]) -> str:
    """The cells with their numbers, one to a line, to end a message."""
    lines = [f"\n  {number}: {shown(cell)}" for number, cell in enumerate(cells[:20], 1)]
    return "".join(lines) + "\n  ..." * (len(cells) > 20)


def _is_column(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _find(where: str, names: Sequence[str], column: str | int) -> int:
    if isinstance(column, int):
        found = [column - 1] if column <= len(names) else []
    else:
        found = [i for i, name in enumerate(names) if name == column]
        # Otherwise case does not count, and "en" finds the nested key "translation.en".
        ending = f".{column.casefold()}"
        found = found or [i for i, n in enumerate(names) if f".{n.casefold()}".endswith(ending)]
    if len(found) != 1:
        raise ValueError(
            f"{where}: {'more than one' if found else 'no'} column {column!r} in the first row. "
            f"Delete any title above the header, or choose with {HOW_TO_CHOOSE}:{shown_row(names)}"
        )
    return found[0]
