"""The arguments that describe a file of pairs, which `train` and `evaluate` share."""

import argparse


def add_arguments(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("a file of pairs (tab-separated, CSV or JSON Lines)")
    group.add_argument(
        "--columns",
        nargs=2,
        type=_column,
        metavar=("A", "B"),
        help="the source and target columns, by name or by number from 1",
    )
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row is a header, where that is not clear",
    )


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text
