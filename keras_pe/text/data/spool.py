"""Rows of text that can be read many times without being held in memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

_IN_MEMORY = 2**24


class Spool:
    """Keeps rows in a nameless file in `scratch`, which not even a killed process leaves behind.

    No cell may hold a tab or a line feed. One iteration must be over before the next begins.
    """

    def __init__(self, scratch: str | os.PathLike[str] | None = None) -> None:
        folder = None if scratch is None else os.fspath(scratch)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=folder)  # noqa: SIM115
        self._count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def extend(self, rows: Iterable[Sequence[str]]) -> None:
        self._file.seek(0, os.SEEK_END)
        for row in rows:
            self._file.write("\t".join(row).encode() + b"\n")
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[str]]:
        self._file.seek(0)
        return (line[:-1].decode().split("\t") for line in self._file)
