import numpy as np
import pytest
from matplotlib import pyplot

import keras_pe as pe
from keras_pe.cli import main
from tests.helpers import DATA, close

pytestmark = pytest.mark.once
FOLDER = DATA / "format_1" / "translator"
SENTENCE = "the dog bites the man"


def cli(capsys, *arguments):
    return main(list(map(str, arguments))), *capsys.readouterr()


def test_trace_prints_the_example_and_its_staircase(capsys):
    status, out, _ = cli(capsys, "trace")
    assert status == 0 and out.startswith(str(pe.inspect.trace_example()))
    assert "[[1.00 0.00 0.00 0.00]" in out.split("decoder_0/self_attention/weights")[1]
    assert "prediction/argmax (2, 4)\n[[" in cli(capsys, "trace", "--values")[1]


def test_trace_of_a_folder(capsys):
    status, out, _ = cli(capsys, "trace", FOLDER, "--sentence", "the cat")
    [ids] = pe.text.Translator.load(FOLDER).tokenizer.encode(["the cat"])
    assert status == 0 and f"(1, {len(ids)})" in out.splitlines()[2] and "argmax" in out
    assert "needs a model folder" in cli(capsys, "trace", "--sentence", "the cat")[2]
    assert "must be a sentence" in cli(capsys, "trace", FOLDER, "--sentence", " ")[2]


def test_the_trace_and_the_picture_are_of_the_translation():
    translator = pe.text.Translator.load(FOLDER)
    [expected] = translator.translate([SENTENCE], num_beams=1)
    steps = pe.inspect.trace_translation(translator, SENTENCE, num_beams=1)
    assert translator.tokenizer.decode(steps[-1].value) == [expected]
    panels = pe.inspect.plot_translation(translator, SENTENCE, block=0, num_beams=1)
    pyplot.close("all")
    drawn = [np.asarray(panel.images[0].get_array()) for panel in panels]
    close(drawn, steps["decoder_0/cross_attention/weights"].value[0])
    for labels, text in [
        (panels[0].get_xticklabels(), SENTENCE),
        (panels[0].get_yticklabels(), expected + "</s>"),
    ]:
        spelt = "".join(label.get_text() for label in labels)
        assert spelt.replace("␣", "") == text.replace(" ", "")


def test_translate_saves_a_picture_and_prints_the_same(capsys, tmp_path):
    file, picture = tmp_path / "lines.txt", tmp_path / "attention.png"
    file.write_text(f"\nthe $dog$ <b>\n{SENTENCE}\n")
    plain = cli(capsys, "translate", FOLDER, file)
    assert cli(capsys, "translate", FOLDER, file, "--attention", picture)[:2] == plain[:2]
    assert pyplot.imread(picture).std() > 0.05 and not pyplot.get_fignums()
    for path, message in [
        (tmp_path / "picture", "needs a suffix"),
        (file, "'txt' is not supported"),
        (tmp_path / "absent" / "a.png", "absent"),
    ]:
        status, out, err = cli(capsys, "translate", FOLDER, file, "--attention", path)
        assert (status, out) == (1, "") and message in err
    assert SENTENCE in file.read_text()
    file.write_text("\n")
    assert "has none" in cli(capsys, "translate", FOLDER, file, "--attention", picture)[2]
