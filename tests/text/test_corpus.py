import gzip
import io
import os
import unicodedata

import pytest

from keras_pe.text.data.corpus import (
    MAX_LINE_CHARACTERS,
    Corpus,
    clean,
    read_aligned,
    read_lines,
    read_pairs,
)

pytestmark = pytest.mark.once

TABLE = 'the bear\tder Bär\n"Go," I say\t"Geh", sage ich\n'
PAIRS = [("the bear", "der Bär"), ('"Go," I say', '"Geh", sage ich')]


@pytest.fixture
def save(tmp_path):
    def save(data, name="data.txt"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


def test_clean():
    assert clean(" Ba\u0308r\t\u2028\xa0x\r\n") == "Bär x"


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("", []),
        ("\ufeff", []),
        ("\ufeffa\r\n\r\n b ", ["a", "", " b "]),
        ("a\u2028b\x85c\fd\te\n\n", ["a\u2028b\x85c\fd\te", ""]),
        ("a\u0308\n", ["ä"]),
        pytest.param("\ufeff" + "🐈" * 10_000 + "\r\n", ["🐈" * 10_000], id="longest"),
    ],
)
def test_lines(save, text, lines):
    assert list(read_lines(save(text))) == lines
    assert list(read_lines(save(gzip.compress(text.encode()), "data.gz"))) == lines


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
        (gzip.compress(b"a\n"), "f", "line 1: this is gzip"),
        (gzip.compress(b"a\n")[:-4], "f.gz", "line 2: damaged or incomplete gzip"),
        (gzip.compress(b"a\n")[:10] + b"\xff" * 9, "f.gz", "line 1: damaged"),
        (b"plain\n", "f.gz", "line 1: .*plain text"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_unreadable_files(save, data, name, message):
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        list(read_lines(save(data, name)))


def test_aligned_files_keep_or_count_empty_sides(save):
    files = save("a\tb\n\nc\n\n\n\n", "en"), save('"x"\ny\n\n', "de")
    assert read_aligned(*files) == [("a b", '"x"'), ("", "y"), ("c", "")]
    assert read_pairs(*files) == Corpus([("a b", '"x"')], skipped_empty=2)


def test_unequal_files(save):
    with pytest.raises(ValueError, match=r"en has 3 lines but .*de has 2, so line 3"):
        read_pairs(save("a\nb\nc\n\n", "en"), save("x\ny\n", "de"))


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n").rstrip(),
        TABLE + "\n\t\n \n",
        unicodedata.normalize("NFD", TABLE),
        TABLE.replace("\n", "\tCC-BY 2.0\n"),
        TABLE.replace("\n", "\t\t\n"),
        TABLE.replace("\n", "\t\n", 1),
        'the bear\tder Bär\n"""Go,"" I say"\t"""Geh"", sage ich"\n',
    ],
)
def test_tables_as_people_save_them(save, text):
    assert read_pairs(save(text)) == Corpus(PAIRS, skipped_empty=0)


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ('"a"\t"b"\n"c"\t"d"', [("a", "b"), ("c", "d")]),
        ('"a, a"\t"b, b"\nc\t"d, d"', [("a, a", "b, b"), ("c", "d, d")]),
        ('"a"\t"b"\nc\td', [('"a"', '"b"'), ("c", "d")]),
        ('"a\tb\nc"\t"d ""e"""', [('"a', "b"), ('c"', '"d ""e"""')]),
    ],
)
def test_quotes_are_text_unless_the_whole_file_is_spreadsheet_quoted(save, text, pairs):
    assert read_pairs(save(text)).pairs == pairs


def test_table_counts_empty_pairs(save):
    assert read_pairs(save("a\t\n\n\tb\nc\td\n\n")) == Corpus([("c", "d")], skipped_empty=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n", "line 1: no tab separator, only commas.*two files"),
        ("a;b\n", "line 1: no tab separator, only semicolons"),
        ("Title\na\tb\n", "line 1: no tab, unlike"),
        ("a\tb\tc\nd\te\nf\tg\n", "line 1: 3 columns where other lines have 2"),
        ("a\tb\tc\nd\te\n", "line 2: 2 columns where other lines have 3"),
        ("a\tb\tc\td\n", "line 1: 4 columns"),
        ("English\tGerman\na\tb\n", "line 1: .*header"),
        ("Title\t\nsource_text\ttarget_text\na\tb\n", "line 2: .*header"),
        ("1\ta\tb\n2\tc\td\n", "line 1: column 1 holds only numbers"),
        ("\ta\tb\n0\tc\td\n", "line 2: column 1 holds only numbers"),
        ("", "no usable"),
        ("a\t\n", "no usable"),
    ],
)
def test_ambiguous_tables(save, text, message):
    with pytest.raises(ValueError, match=rf"data\.txt.*{message}"):
        read_pairs(save(text))
