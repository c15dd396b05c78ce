import bz2
import gzip
import io
import lzma
import os

import pytest

from keras_pe.text.data.lines import MAX_LINE_CHARACTERS, clean, read_lines

pytestmark = pytest.mark.once


def test_clean():
    assert clean(" Ba\u0308r\t\u2028\xa0x\r\n") == "Bär x"


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("", []),
        ("\ufeff", []),
        ("\ufeffa\r\n\r\n b ", ["a", "", " b "]),
        ("a\u2028b\x85c\fd\te\n\n", ["a\u2028b\x85c\fd\te", ""]),
        ("a\rb\nc\rd\r\r\ne\rf", ["a b", "c d", "e f"]),
        ("a\u0308\n", ["ä"]),
        pytest.param("\ufeff" + "🐈" * 10_000 + "\r\n", ["🐈" * 10_000], id="longest"),
    ],
)
def test_lines(save, text, lines):
    assert list(read_lines(save(text))) == lines
    for packer, name in ((gzip, "data.gz"), (bz2, "data.bz2"), (lzma, "data.XZ")):
        assert list(read_lines(save(packer.compress(text.encode()), name))) == lines


def test_pipe_yields_each_line_at_once_and_stays_open():
    reader, writer = os.pipe()
    with open(reader, "rb") as source, open(writer, "wb", buffering=0) as sink:
        lines = read_lines(source)
        for text in ("a", "", "b"):
            sink.write(f"{text}\n".encode())
            assert next(lines) == text
        lines.close()
        assert not source.closed


def test_long_line_is_refused_without_reading_it_all():
    stream = io.BytesIO(b"ok\n" + "ä".encode() * 10**6)
    with pytest.raises(ValueError, match="stdin, line 2: longer than the limit of 10,000"):
        list(read_lines(stream, "stdin"))
    assert stream.tell() < 5 * MAX_LINE_CHARACTERS


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"a\nB\xe4r\n", "f", "line 2: byte 0xe4 is not valid UTF-8"),
        ("猫".encode("utf-16"), "f", "line 1: .*UTF-16"),
        (b"a\nb\0\n", "f", "line 2: NUL"),
        (b"a\rb\r", "f", "line 1: a carriage return"),
        (b"a\r" * 30_000, "f", "line 1: a carriage return"),
        (b"a" * 10_001, "f", "line 1: longer"),
        (gzip.compress(b"a\n"), "f", "line 1: this is compressed"),
        (bz2.compress(b"a\n"), "f", "line 1: this is compressed"),
        (lzma.compress(b"a\n"), "f", "line 1: this is compressed"),
        (lzma.compress(b"a\n")[:30], "f.xz", r"line \d: damaged"),
        (b"plain text, not packed\n", "f.bz2", "line 1: .*plain text"),
        (b"plain text, not packed\n", "f.xz", "line 1: .*plain text"),
        (gzip.compress(b"a\n")[:-4], "f.gz", "line 2: damaged or incomplete compressed"),
        (gzip.compress(b"a\n")[:10] + b"\xff" * 9, "f.gz", "line 1: damaged"),
        (b"plain\n", "f.gz", "line 1: .*plain text"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_unreadable_files(save, data, name, message):
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        list(read_lines(save(data, name)))
