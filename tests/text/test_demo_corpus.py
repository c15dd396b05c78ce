import re

import pytest

from keras_pe.text.data.demo_corpus import demo_pairs

pytestmark = pytest.mark.once


def test_splits_are_disjoint_and_begin_with_the_word_order_example():
    train, test = demo_pairs()
    assert (len(train), len(test), len(dict(train + test))) == (4000, 200, 4200)
    assert test[:2] == [
        ("the dog bites the man", "der Hund beißt den Mann"),
        ("the man bites the dog", "der Mann beißt den Hund"),
    ]


def test_seed_decides_the_corpus():
    assert demo_pairs(1) == demo_pairs(1) != demo_pairs(2)


def test_training_shows_every_test_word():
    train, test = ({*" ".join(map(" ".join, pairs)).split()} for pairs in demo_pairs())
    assert test <= train


def test_articles_and_endings_agree():
    masculine = "(Hund|Mann|Vogel|Fuchs)"
    others = r"die (\w+e )?(Frau|Katze|Maus|Ziege)|das (\w+e )?(Kind|Pferd|Schaf|Schwein)"
    grammar = rf"(der (\w+e )?{masculine}|{others}) \w+t (den (\w+en )?{masculine}|{others})"
    for english, german in demo_pairs()[0]:
        assert re.fullmatch(grammar, german)
        assert len(english.split()) == len(german.split())
