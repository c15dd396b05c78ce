"""A byte-level BPE tokenizer that lives in one self-contained `tokenizer.json`."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from keras_pe.text.data.lines import clean

PAD_ID, START_ID, END_ID = 0, 1, 2

_SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
_MIN_VOCABULARY_SIZE = len(_SPECIAL_TOKENS) + 256
_MAX_VOCABULARY_SIZE = 1_000_000
# Merges stay within a word (with its combining marks), a number or a run of punctuation, so none
# can spell a special token.
_PIECE = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^ \p{L}\p{M}\p{N}]+"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Tokenizer:
    """Turns text into token ids and back. Make one with `train` or `load`.

    Every character has an encoding, whether training saw it or not, and decoding gives back
    `clean(text)`, control characters aside. No text encodes to the pad, start or end id.

    Example:
        >>> tokenizer = Tokenizer.train(["the dog", "der Hund"], vocabulary_size=300)
        >>> tokenizer.decode(tokenizer.encode(["the  Hündin"]))
        ['the Hündin']
    """

    def __init__(self, bpe: tokenizers.Tokenizer) -> None:
        self._bpe = bpe

    @classmethod
    def train(cls, texts: Iterable[str], vocabulary_size: int) -> Self:
        """Learn a vocabulary. The same texts always give the same one.

        Args:
            texts: The sentences of every language that the tokenizer will serve.
            vocabulary_size: The most tokens to have, counting 3 special tokens and 256 bytes.
                A small corpus gives fewer.
        """
        _refuse_single_string(texts)
        if not (
            isinstance(vocabulary_size, Integral)
            and _MIN_VOCABULARY_SIZE <= vocabulary_size <= _MAX_VOCABULARY_SIZE
        ):
            raise ValueError(
                f"vocabulary_size must be an integer from {_MIN_VOCABULARY_SIZE} (3 special tokens "
                f"and 256 bytes) to {_MAX_VOCABULARY_SIZE:,}. Received: {vocabulary_size!r}."
            )
        bpe = _untrained_bpe()
        trainer = trainers.BpeTrainer(
            vocab_size=int(vocabulary_size),
            special_tokens=_SPECIAL_TOKENS,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        bpe.train_from_iterator(texts, trainer)
        # Added tokens are matched in the input text. Unlisted, they only reserve their ids.
        state = json.loads(bpe.to_str()) | {"added_tokens": []}
        return cls(tokenizers.Tokenizer.from_str(json.dumps(state)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote, raising `ValueError` if it is damaged or foreign."""
        data = Path(path).read_bytes()
        fix = "Restore the file that was saved with the model."
        try:
            bpe = tokenizers.Tokenizer.from_buffer(data)
        except ValueError as error:
            raise ValueError(f"{path} is a damaged tokenizer file ({error}). {fix}") from None
        if [bpe.id_to_token(i) for i in (PAD_ID, START_ID, END_ID)] != _SPECIAL_TOKENS:
            raise ValueError(f"{path} does not have {_SPECIAL_TOKENS} as ids 0 to 2. {fix}")
        return cls(bpe)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file with which `tokenizers.Tokenizer.from_file` encodes identically."""
        Path(path).write_text(self.to_json(), encoding="utf-8")

    def to_json(self) -> str:
        """The contents of the file that `save` writes."""
        return self._bpe.to_str()

    @property
    def vocabulary_size(self) -> int:
        """The number of token ids, the special ones included."""
        return self._bpe.get_vocab_size()

    def digest(self) -> str:
        """The SHA-256 of the tokens and their ids, whatever the layout of the saved file."""
        vocabulary = json.dumps(self._bpe.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without start or end ids."""
        _refuse_single_string(texts)
        return [encoding.ids for encoding in self._bpe.encode_batch_fast(list(texts))]

    def encode_one(self, text: str) -> list[int]:
        """As `encode` for a single text, without waking the library's threads."""
        return self._bpe.encode(text).ids

    def decode(self, rows: Iterable[Iterable[int]]) -> list[str]:
        """Return one clean line per row of ids, leaving out pad, start and end ids.

        Control characters become spaces, and bytes that form no character become U+FFFD.
        """
        ids, size = [[int(i) for i in row] for row in rows], self.vocabulary_size
        if unknown := [i for row in ids for i in row if not 0 <= i < size]:
            raise ValueError(
                f"Token id {unknown[0]} is outside the vocabulary (0 to {size - 1}). Use the "
                "tokenizer that the model was trained with."
            )
        texts = self._bpe.decode_batch([[i for i in row if i > END_ID] for row in ids])
        return [clean(_CONTROL.sub(" ", text)) for text in texts]


def _untrained_bpe() -> tokenizers.Tokenizer:
    bpe = tokenizers.Tokenizer(models.BPE())
    # The same as `clean`, then a space so that a first word is spelt like any other.
    bpe.normalizer = normalizers.Sequence(
        [
            normalizers.NFC(),
            normalizers.Replace(Regex(r"[\s\x1c-\x1f]+"), " "),
            normalizers.Strip(),
            normalizers.Prepend(" "),
        ]
    )
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    return bpe


def _refuse_single_string(texts: Iterable[str]) -> None:
    if isinstance(texts, str):
        raise ValueError("texts must be a list of strings. Received one string: pass [text].")
