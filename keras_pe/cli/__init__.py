"""The `keras-pe` command: argument parsing and printing only."""

import io
import os
import sys
from collections.abc import Sequence

from keras_pe.cli import commands, display, process
from keras_pe.cli.parser import parse
from keras_pe.installation import MissingPackageError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    options = parse(argv)
    command = getattr(commands, options.pop("command"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    process.keep_freed_memory()
    try:
        with display.messages():
            command(**options)
    except BrokenPipeError:  # The reader has what it wanted, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MissingPackageError, OSError, ValueError) as error:
        print(f"keras-pe: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
