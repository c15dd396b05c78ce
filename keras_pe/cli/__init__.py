"""The `keras-pe` command: argument parsing and printing only."""

import contextlib
import ctypes
import io
import os
import sys
from collections.abc import Sequence

from keras_pe.cli import commands, display
from keras_pe.cli.parser import build_parser
from keras_pe.installation import MissingPackageError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    options = vars(build_parser().parse_args(argv))
    command = getattr(commands, options.pop("command"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    _keep_freed_memory()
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


def _keep_freed_memory() -> None:
    """Has glibc reuse large blocks, which it would otherwise map and zero on every step."""
    if sys.platform == "linux":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        with contextlib.suppress(AttributeError):  # Other C libraries have no `mallopt`.
            for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
                ctypes.CDLL(None).mallopt(option, value)
