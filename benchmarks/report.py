"""The results as a Markdown table."""

from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_COLUMNS = ("row", "contender", "median", "ratio", "first call", "peak MB", "outputs", "notes")


def pairs(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def print_table(title: str, records: list[dict[str, Any]]) -> None:
    table = Table(*_COLUMNS, box=box.MARKDOWN)
    for record in records:
        for index, result in enumerate(record["results"]):
            label = "" if index else pairs(record["label"])
            chosen = " ".join(("" if on else "no-") + k for k, on in result["settings"].items())
            notes = "; ".join(filter(None, (chosen, result["note"])))
            table.add_row(label, result["side"], *_figures(result), result["agreement"], notes)
    console = Console(markup=False, emoji=False, highlight=False, width=240)
    console.print(f"## {title}", table)


def _figures(result: dict[str, Any]) -> list[str]:
    if not result["seconds"]:
        return [""] * 4
    facts, seconds, ratios = result["facts"], median(result["seconds"]), result["ratios"]
    ratio = f"{median(ratios):.2f}x" if ratios else ""
    if len(ratios) > 1:
        ratio += f" ({min(ratios):.2f}-{max(ratios):.2f})"
    memory = f"{facts['peak_bytes'] / 1e6:,.0f} (+{facts['added_bytes'] / 1e6:,.0f})"
    return [
        f"{facts['tokens'] / seconds:,.0f} tokens/s" if facts["tokens"] else _duration(seconds),
        ratio,
        _duration(facts["first_call"]),
        memory if facts["new_process"] else f"~{memory}",
    ]


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
