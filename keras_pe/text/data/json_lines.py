"""Read sentence pairs from JSON Lines: one object on each line."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from keras_pe.text.data.columns import HOW_TO_CHOOSE, Columns, find_columns, shown_row
from keras_pe.text.data.lines import TOO_LONG, clean, shown

_Keys = tuple[str, ...]  # The way to a value, through nested objects.
_SURROGATE = re.compile("[\ud800-\udfff]")


def json_pairs(
    name: str, lines: Iterable[str], columns: Columns | None
) -> Iterator[tuple[str, str]]:
    """Yield a pair for each line. The first object gives the keys, and `null` is an empty side."""
    keys: list[_Keys] = []
    for number, line in enumerate(lines, 1):
        if line == TOO_LONG:
            yield line, line
        elif not line.strip():
            yield "", ""
        else:
            where = f"{name}, line {number}"
            record = _parse(where, line)
            keys = keys or _choose_keys(where, record, columns)
            yield _sentence(where, record, keys[0]), _sentence(where, record, keys[1])


def _parse(where: str, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"not valid JSON ({getattr(error, 'msg', error)})"
    else:
        if isinstance(record, dict):
            return record
        cause = "not a JSON object"
    raise ValueError(
        f"{where}: {cause}: {shown(line)}. Save the file as JSON Lines, with one whole object on "
        'each line, such as {"en": "A cat.", "de": "Eine Katze."}.'
    )


def _fields(record: dict[str, Any], outer: _Keys = ()) -> Iterator[tuple[_Keys, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _fields(value, (*outer, key))
        else:
            yield (*outer, key), value


def _choose_keys(where: str, record: dict[str, Any], columns: Columns | None) -> list[_Keys]:
    fields = dict(_fields(record))
    keys, names = list(fields), [clean(".".join(keys)) for keys in fields]
    if columns is not None:
        return [keys[index] for index in find_columns(where, names, columns)]
    if len(fields) == 2 and all(isinstance(value, str | None) for value in fields.values()):
        return keys
    row = [f"{name} = {value}" for name, value in zip(names, fields.values(), strict=True)]
    raise ValueError(
        f"{where}: this object is not just two sentences. Choose the keys of source and target "
        f"with {HOW_TO_CHOOSE}:{shown_row(row)}"
    )


def _sentence(where: str, record: dict[str, Any], keys: _Keys) -> str:
    value: Any = record
    for key in keys:
        if not isinstance(value, dict) or key not in value:
            raise ValueError(
                f"{where}: no key {'.'.join(keys)!r}, which the first object has. Add it, with "
                "null if there is no sentence, or delete the line."
            )
        value = value[key]
    if value is None:
        return ""
    if not isinstance(value, str) or _SURROGATE.search(value):
        raise ValueError(
            f"{where}: {'.'.join(keys)!r} holds {shown(json.dumps(value))}, which is not valid "
            f"text. Correct the line, or choose other keys with {HOW_TO_CHOOSE}."
        )
    return clean(value)
