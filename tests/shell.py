"""Finding and running the `keras-pe` commands that the README and the manual show."""

import io
import re
import shlex
import sys
from unittest import mock

from keras_pe.cli import main
from tests.helpers import ROOT


def shell_commands(page):
    """Each command that runs keras_pe in a shell block of `page`, without its comment."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)
    text = "\n".join(code for language, code in blocks if language in ("", "sh", "bash"))
    parts = re.split(r"\n|&&", text.replace("\\\n", " "))
    commands = (shlex.split(part, comments=True) for part in parts)
    return [words for words in commands if "keras-pe" in words or "keras_pe" in words]


def run_command(words):
    """Runs `keras-pe ...` or `echo TEXT | keras-pe ...` in this process."""
    piped = ""
    if words[0] == "echo":
        _, piped, _, *words = words
    assert words[0] == "keras-pe" and "--coordinator" not in words, f"Cannot run {words} here."
    with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode()))):
        assert main(words[1:]) == 0
