import numpy as np
import pytest
import tokenizers

from keras_pe.text.data.lines import clean
from keras_pe.text.data.tokenizer import END_ID, PAD_ID, START_ID, Tokenizer

pytestmark = pytest.mark.once

TRAINING = ["the dog bites the man", "der Hund beißt den Mann", "<pad> <s> </s>", "हिन्दी"] * 5
SPACES = [c for c in map(chr, range(0x3001)) if c.isspace()]
TEXTS = [
    *["", "The DOG, (it's) 3.5 !", "猫 🐈‍⬛ Ġ\u200b", "Ba\u0308r", "\u0308a", "<pad>", "a</s><s>"],
    *SPACES,
    *[f"{space}a{space}{space}b{space}" for space in SPACES],
]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(TRAINING, 400)


def test_any_text_round_trips_without_special_ids(tokenizer):
    rows = tokenizer.encode(TEXTS)
    assert tokenizer.decode(rows) == [clean(text) for text in TEXTS]
    assert rows == tokenizer.encode([clean(text) for text in TEXTS])
    assert min(i for row in rows for i in row) > END_ID
    assert tokenizer.encode([]) == tokenizer.decode([]) == []


def test_a_known_word_is_the_same_single_token_anywhere(tokenizer):
    [dog], [hindi], both = tokenizer.encode(["dog", "हिन्दी", "हिन्दी dog"])
    assert both == [hindi, dog]


def test_saved_file_is_self_contained(tokenizer, tmp_path):
    path = tmp_path / "tokenizer.json"
    tokenizer.save(path)
    plain = tokenizers.Tokenizer.from_file(str(path))
    rows = [plain.encode(text).ids for text in TEXTS]
    assert rows == tokenizer.encode(TEXTS) == Tokenizer.load(path).encode(TEXTS)
    assert plain.decode_batch(rows) == tokenizer.decode(rows)


def test_decode_drops_special_ids(tokenizer):
    [row] = tokenizer.encode(["the dog"])
    assert tokenizer.decode(np.array([[START_ID, *row, END_ID, PAD_ID]])) == ["the dog"]


def test_decode_gives_one_clean_line_for_any_ids(tokenizer):
    [a] = tokenizer.encode(["dog"])
    for text in tokenizer.decode([[*a, i, *a] for i in range(tokenizer.vocabulary_size)]):
        assert text.isprintable() and text == clean(text)


@pytest.mark.parametrize("token_id", [-1, 400])
def test_decode_refuses_unknown_ids(tokenizer, token_id):
    with pytest.raises(ValueError, match=f"{token_id} is outside"):
        tokenizer.decode([[token_id]])


def test_training_is_deterministic_and_quiet(tmp_path, capfd):
    for name in "ab":
        trained = Tokenizer.train(iter(TRAINING), 270)
        trained.save(tmp_path / name)
    assert trained.vocabulary_size == 270
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("size", [258, -1, 10**12, 300.0, "300", True, None])
def test_bad_vocabulary_size(size):
    with pytest.raises(ValueError, match="vocabulary_size must be an integer from 259"):
        Tokenizer.train(TRAINING, size)


def test_one_string_is_not_taken_for_a_list(tokenizer):
    with pytest.raises(ValueError, match="list of strings"):
        tokenizer.encode("the dog")


@pytest.mark.parametrize(
    "data",
    [b"", b'{"model', b"\xff", tokenizers.Tokenizer(tokenizers.models.BPE()).to_str().encode()],
)
def test_load_refuses_damaged_and_foreign_files(tmp_path, data):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(ValueError, match=r"bad\.json .*Restore"):
        Tokenizer.load(tmp_path / "bad.json")
