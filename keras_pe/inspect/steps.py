"""The result of a trace, and its table."""

import difflib
import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_pe.layers.attention.mask import HIDDEN

_HEADER = ("layer", "step", "shape", "values")


@dataclass(frozen=True, eq=False)
class Step:
    """One intermediate value of a forward pass.

    Attributes:
        layer: The names of the layers that it was computed in, outermost first, joined by `/`.
        label: What it is, such as `"scores"`. A repeat in one layer is `"scores #2"`.
        value: A NumPy copy. Half precision is widened to float32.
    """

    layer: str
    label: str
    value: np.ndarray

    @property
    def name(self) -> str:
        """`layer/label`, which no other step of the trace has."""
        return f"{self.layer}/{self.label}"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `value`."""
        return self.value.shape

    def __repr__(self) -> str:
        return f"Step({self.name!r}, shape={self.shape})"


class Trace(Sequence[Step]):
    """The steps of a forward pass, in order. Index it by number or by name, or print it.

    Attributes:
        problems: A sentence for each fault found: a NaN, or a lost padding mask.
    """

    def __init__(self, steps: Sequence[Step], problems: Sequence[str] = ()) -> None:
        self._steps = tuple(steps)
        self.problems = tuple(problems)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return Trace(self._steps[key])
        if not isinstance(key, str):
            return self._steps[key]
        by_name = {step.name: step for step in self._steps}
        if key not in by_name:
            nearest = difflib.get_close_matches(key, by_name, cutoff=0)
            raise KeyError(f"No step is named {key!r}. The nearest names are {nearest}.")
        return by_name[key]

    def __contains__(self, item: object) -> bool:
        return any(item is step or item == step.name for step in self._steps)

    def _rows(self) -> Iterator[tuple[str, str, str, str]]:
        previous = None
        for step in self._steps:
            layer, previous = "" if step.layer == previous else step.layer, step.layer
            yield layer, step.label, str(step.shape), _summary(step.value)

    def __repr__(self) -> str:
        table = Table(*_HEADER, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
        for row in self._rows():
            table.add_row(*map(Text, row))
        # Wide enough never to cut a name short.
        console = Console(width=1000, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(table)
        lines = [line.rstrip() for line in captured.get().splitlines()]
        return "\n".join([*lines, *(f"\nProblem: {problem}" for problem in self.problems)])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            texts = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(texts)}</tr>"

        problems = "".join(f"<p><b>Problem:</b> {html.escape(text)}</p>" for text in self.problems)
        body = "".join(row("td", cells) for cells in self._rows())
        return f"{problems}<table><thead>{row('th', _HEADER)}</thead><tbody>{body}</tbody></table>"


def _summary(value: np.ndarray) -> str:
    if value.dtype.kind == "b":
        return f"{value.sum()} of {value.size} true"
    if value.dtype.kind not in "iuf":
        return ""
    masked = value == HIDDEN
    counts = {"masked": masked, "NaN": np.isnan(value), "infinite": np.isinf(value)}
    parts = [f"{where.sum()} {kind}" for kind, where in counts.items() if where.any()]
    ordinary = value[np.isfinite(value) & ~masked]
    if ordinary.size:
        style = ".3g" if value.dtype.kind == "f" else "d"
        parts.insert(0, f"{ordinary.min():{style}} to {ordinary.max():{style}}")
    return ", ".join(parts)
