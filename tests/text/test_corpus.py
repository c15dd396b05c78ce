import bz2
import csv
import io
import json
import os
import unicodedata

import pytest

from keras_pe.text import read_pairs
from keras_pe.text.data.corpus import Corpus, stream_pairs

pytestmark = pytest.mark.once

TABLE = 'the bear\tder Bär\n"Go," I say\t"Geh", sage ich\n'
PAIRS = [("the bear", "der Bär"), ('"Go," I say', '"Geh", sage ich')]
CATS = [("A cat sleeps.", "Eine Katze schläft."), ('"Go," I say; go.', '"Geh", sage ich.')]
CREDIT = "CC-BY 2.0 (France) Attribution: tatoeba.org #1 (CM) & #2 (Roujin)"


def tsv(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def spreadsheet(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_two_files_keep_or_count_empty_sides(save):
    files = save("a\tb\n\nc\nd\n\n\n", "en"), save('"x"\ny\n\nz\n', "de")
    assert list(stream_pairs(*files)) == [("a b", '"x"'), ("", "y"), ("c", ""), ("d", "z")]
    assert read_pairs(*files) == Corpus([("a b", '"x"'), ("d", "z")], skipped_empty=2)


@pytest.mark.parametrize("end", ["", "\n", " \n\n\n"])
def test_blank_lines_do_not_make_up_for_a_missing_one(save, end):
    files = save("a\nb\nc\n\n", "en"), save(f"x\nz\n{end}", "de")
    with pytest.raises(ValueError, match=r"en has 3 lines but .*de has 2, .*line 3"):
        read_pairs(*files)
    with pytest.raises(ValueError, match=r"de has 2 lines but .*en has 3"):
        read_pairs(*files[::-1])


@pytest.mark.parametrize(
    "text",
    [
        '{"text": "A cat sleeps."}\n' * 1500,
        "{'text': 'A cat sleeps.'}\n",
        '["A cat sleeps.", "Eine Katze schläft."]\n',
        json.dumps([{"text": "A cat sleeps."}], indent=2),
        tsv(CATS),
        '<doc docid="a">\n<seg id="1">A cat sleeps.</seg>\n<seg id=2>Go.\n</doc>\n',
        '<?xml version="1.0"?>\n<tmx>\n\t<tuv xml:lang="en"><seg>A cat.</seg></tuv>\n</tmx>',
    ],
    ids=lambda text: text[:20],
)
def test_two_files_of_records_or_markup_are_refused(save, text):
    with pytest.raises(ValueError, match=r"en holds .* not sentences. See line 1: .*--columns"):
        read_pairs(save(text, "en"), save(text, "de"))


def test_two_csv_files_are_not_source_and_target(save):
    with pytest.raises(ValueError, match=r"train\.csv is named as .*'en,de'.*--columns"):
        read_pairs(save("en,de\na,b\n", "train.csv"), save("en,de\nc,d\n", "test.csv"))


def test_brackets_and_rare_tabs_are_text_and_rare_markup_is_counted(save):
    lines = ["a\tb", "<3 you", "x < y > z", "<i>Hi</i>", "<unk> a <unk>", "{name} won", "[Music]"]
    file = save("\n".join(["<url>http://example.org</url>", *lines, '{"a": 1}']))
    pairs = [(line.replace("\t", " "),) * 2 for line in lines]
    assert read_pairs(file, file) == Corpus(pairs, 0, skipped_markup=2)


@pytest.mark.parametrize("size", [20_000, 300_000])
def test_an_overlong_line_is_skipped_and_counted(save, size):
    rows = [("x" * size, "y"), *CATS]
    sides = ["\n".join(side) for side in zip(*rows, strict=True)]
    corpora = [
        (save(sides[0], "en"), save(sides[1], "de")),
        (save(tsv(rows), "a.tsv"),),
        (save("x" * size + "\n" + tsv(CATS), "no-tab.tsv"),),
        (save(json_lines({"en": a, "de": b} for a, b in rows), "a.jsonl"),),
    ]
    if size < csv.field_size_limit():
        corpora.append((save(spreadsheet([("en", "de"), *rows]), "a.csv"),))
    for files in corpora:
        assert read_pairs(*files) == Corpus(CATS, 0, skipped_long=1)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n").rstrip(),
        TABLE + "\n\t\n \n",
        unicodedata.normalize("NFD", TABLE),
        TABLE.replace("\n", f"\t{CREDIT}\n"),
        TABLE.replace("\n", "\t\t\n"),
        TABLE.replace("\n", "\t\n", 1),
        TABLE.replace("the bear", "the\rbear"),
        'the bear\tder Bär\n"""Go,"" I say"\t"""Geh"", sage ich"\n',
    ],
)
def test_tables_as_people_save_them(save, text):
    assert read_pairs(save(text)) == Corpus(PAIRS, skipped_empty=0)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.csv", spreadsheet([("source", "target"), *CATS]), {}),
        ("a.csv", spreadsheet(CATS), {}),
        ("a.csv", tsv(CATS), {}),
        ("a.CSV", "\ufeff" + spreadsheet([("Quelle", "Ziel"), *CATS], delimiter=";"), {}),
        ("a.csv", spreadsheet([("Title", ""), ("English text", "German text"), *CATS]), {}),
        ("a.csv", spreadsheet([("en", "de"), CATS[0], ("en", "de"), CATS[1]]), {}),
        ("a.csv", spreadsheet([("en", "de"), ("A cat\nsleeps.", CATS[0][1]), CATS[1]]), {}),
        ("a.csv", spreadsheet([("", "en", "de"), *((0, *p) for p in CATS)]), {"columns": (2, 3)}),
        ("a", spreadsheet([("DE", "EN"), *(p[::-1] for p in CATS)]), {"columns": ("en", "de")}),
        ("a", tsv((1.2417, *pair) for pair in CATS), {"columns": (2, 3)}),
        ("a", tsv((7, a, 8, b) for a, b in CATS), {"columns": [2, 4]}),
        ("a", tsv([("No.", "en", "de"), *((0, *p) for p in CATS)]), {"columns": ("en", 3)}),
        ("a", tsv([(*CATS[0], ""), (*CATS[1], "a note")]), {"columns": (1, 2)}),
        ("a", tsv([("Quelle", "Ziel"), *CATS]), {"header": True}),
        ("a", spreadsheet([("a", "b"), *CATS], delimiter="\t", quoting=1), {"columns": ["a", "b"]}),
        ("a", json_lines({"translation": {"en": a, "de": b}} for a, b in CATS), {}),
        (
            "a",
            json_lines([{"a": CATS[0][0], "b": CATS[0][1]}, {"b": CATS[1][1], "a": CATS[1][0]}]),
            {},
        ),
        (
            "a.jsonl",
            json_lines({"id": 1, "translation": {"de": b, "en": a}} for a, b in CATS),
            {"columns": ("en", "translation.de")},
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_format_gives_the_true_pairs(save, name, text, options):
    assert read_pairs(save(text, name), **options) == Corpus(CATS, 0)
    assert read_pairs(save(bz2.compress(text.encode()), f"{name}.bz2"), **options).pairs == CATS


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="a pipe has no path here")
@pytest.mark.parametrize("delimiter", ",\t")
def test_a_table_may_be_a_pipe(delimiter):
    reader, writer = os.pipe()
    with open(writer, "w", encoding="utf-8") as sink:
        sink.write(spreadsheet([("en", "de"), *CATS], delimiter=delimiter))
    with open(reader):
        assert read_pairs(f"/dev/fd/{reader}", columns=("en", "de")).pairs == CATS


@pytest.mark.parametrize("first", ["1.2417", "s0001", "en-de", "7"])
def test_a_third_column_is_refused_with_the_first_row_shown(save, first):
    with pytest.raises(ValueError, match=r"line 1: 3 columns.*--columns A B") as error:
        read_pairs(save(tsv((first, *pair) for pair in CATS)))
    assert f"1: '{first}'\n  2: 'A cat sleeps.'\n  3: 'Eine Katze schläft.'" in str(error.value)


@pytest.mark.parametrize(
    ("header", "rows", "columns"),
    [
        (("Englisch", "Saksa"), CATS, None),
        (("Text in the source language", "Text in the target language"), CATS, None),
        (("英語", "日本語"), [("Go.", "行け。"), ("Hi.", "やあ。")], None),
        (("English", "French"), [("dog", "chien"), ("cat", "chat")], None),
        (("src_text", "tgt_text"), [("dog", "chien"), ("cat", "chat")], None),
        (("en", "fr"), [("dog", "chien"), ("cat", "chat")], None),
        (("No.", "English", "German"), [(0, *pair) for pair in CATS], (2, 3)),
        (("index", "one", "two"), [(0, "dog", "chien"), (1, "cat", "chat")], (2, 3)),
    ],
)
def test_a_first_row_that_may_be_a_header_is_never_learnt_silently(save, header, rows, columns):
    file, pairs = save(tsv([header, *rows])), [row[-2:] for row in rows]
    with pytest.raises(ValueError, match=rf"(?s)line 1: .*--header.*--no-header.*{header[-1]}"):
        read_pairs(file, columns=columns)
    assert read_pairs(file, columns=columns, header=True).pairs == pairs
    assert read_pairs(file, columns=columns, header=False).pairs == [header[-2:], *pairs]
    assert read_pairs(file, columns=header[-2:]).pairs == pairs


@pytest.mark.parametrize(
    "rows",
    [
        [("Go.", "Geh."), *CATS],
        [("Resumption of the session", "Wiederaufnahme der Sitzungsperiode"), *CATS],
        [("dog", "Hund"), ("cat", "Katze"), ("run", "laufen")],
    ],
)
def test_a_short_first_pair_needs_no_option(save, rows):
    assert read_pairs(save(tsv(rows))).pairs == rows


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ('"a"\t"b"\n"c"\t"d"', [("a", "b"), ("c", "d")]),
        ('"a, a"\t"b, b"\nc\t"d, d"', [("a, a", "b, b"), ("c", "d, d")]),
        ('"a"\t"b"\nc\td', [('"a"', '"b"'), ("c", "d")]),
        ('"a\tb\nc"\t"d ""e"""', [('"a', "b"), ('c"', '"d ""e"""')]),
    ],
)
def test_quotes_are_text_unless_a_spreadsheet_wrote_the_file(save, text, pairs):
    assert read_pairs(save(text), header=False).pairs == pairs


@pytest.mark.parametrize("added", [('A 5" nail', 'Ein 5" Nagel'), ("Yes, sir", "Ja, Herr")])
@pytest.mark.parametrize(
    ("rows", "quoting"), [(CATS * 2, csv.QUOTE_MINIMAL), (CATS[:1] * 3, csv.QUOTE_ALL)]
)
def test_a_line_added_to_a_spreadsheets_file(save, rows, quoting, added):
    text = spreadsheet(rows, delimiter="\t", quoting=quoting) + tsv([added])
    assert read_pairs(save(text)).pairs == [*rows, added]


def test_tables_count_empty_pairs(save):
    assert read_pairs(save("a\t\n\n\tb\nc\td\n\n")) == Corpus([("c", "d")], skipped_empty=3)
    text = json_lines([{"a": None, "b": "x"}, {"a": "c", "b": "d"}])
    assert read_pairs(save(text)) == Corpus([("c", "d")], skipped_empty=1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a", "a,b\n", "no tab separator in the first row, 'a,b'.*two files.*CSV"),
        ("a", "Title\na\tb\nc\td\n", "line 1: only one column, 'Title'"),
        ("a", "a\tb\nc\n", "line 2: 1 column where the first row has 2"),
        ("a", "a\tb\nc\td\te\n", "line 2: 3 columns where the first row has 2"),
        ("a", f"a.\tb.\t{CREDIT}\nd\t{CREDIT}\n", "line 2: 2 columns where the first row has 3"),
        ("a", f"a\tb\t{CREDIT}\n1\tc\td\n", "line 2: 3 columns, .*--columns"),
        ("a", "index\ten\tde\n0\ta\tb\n", "line 1: 3 columns, .*--columns"),
        ("a", "Title\t\nsource_text\ttarget_text\na\tb\n", "line 2: .*header"),
        ("a", spreadsheet(CATS * 2, delimiter="\t") + tsv(CATS * 3), "line 2 is quoted .* line 6"),
        ("a", "<?xml version='1.0'?>\n\t<tu>\n", "begins with markup"),
        ("a", "", "no usable"),
        ("a", "a\t\n", "no usable"),
        ("a.csv", "en,de\n", "no usable"),
        ("a.csv", "the dog,der Hund\nthe cat,die Katze\n", "line 1: .*--no-header"),
        ("a.csv", "en,de\nYes, sir,Ja\n", "line 2: 3 columns"),
        ("a.csv", 'en,de\na,b\n"Go,Geh\nc,d\n', "line 3: not valid CSV"),
        ("a.csv", "Yes, sir;Ja\n", "either ',' or ';'"),
        ("a", '{"id": 1, "text": "a"}\n', "line 1: .*--columns"),
        ("a", '{"a": "b", "c": "d"}\n{"a": "b"}\n', "line 2: no key 'c'"),
        ("a", '{"a": "b", "c": "d"}\n{"a": "b", "c": ["d"]}\n', "line 2: 'c' holds"),
        ("a", '{"a": "b", "c": "\\ud83d"}\n', "line 1: 'c' holds"),
        ("a", '{"a": "b", "c": "d"}\n{"a": "b\n', "line 2: not valid JSON"),
        ("a.json", '[{"a": "b", "c": "d"}]\n', "line 1: not a JSON object"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_tables(save, name, text, message):
    with pytest.raises(ValueError, match=rf"{name}\b.*{message}"):
        read_pairs(save(text, name))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"columns": bad}, "two names or numbers") for bad in ("en", (0, 1), (1,), (True, 2))),
        ({"columns": ("en", "fr")}, "(?s)no column 'fr'.*2: 'de'"),
        ({"columns": (1, 5)}, "no column 5"),
        ({"columns": ("en", "x")}, "more than one column 'x'"),
        ({"columns": ("en", 1)}, "both column 1"),
        ({"columns": ("en", "de"), "header": False}, "numbers where header=False"),
        ({"header": "yes"}, "header='yes'"),
        ({"columns": (1, 2), "target": "de.txt"}, "one file of pairs"),
    ],
)
def test_bad_columns(save, options, message):
    with pytest.raises(ValueError, match=message):
        read_pairs(save("en\tde\tx\tx\na\tb\tc\td\n"), **options)
