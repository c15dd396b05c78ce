"""Translation, text in and text out. Needs the `text` extra."""

from keras_pe.installation import require, require_backend

require_backend()
require("text", "tokenizers", "sacrebleu", "filelock")

from keras_pe.text.data.corpus import read_lines, read_pairs
from keras_pe.text.data.tokenizer import Tokenizer
from keras_pe.text.demonstration import demo
from keras_pe.text.evaluation import evaluate
from keras_pe.text.exporting import export
from keras_pe.text.trainer.recipe import Recipe
from keras_pe.text.trainer.training import train
from keras_pe.text.translator import TranslationWarning, Translator

__all__ = [
    "Recipe",
    "Tokenizer",
    "TranslationWarning",
    "Translator",
    "demo",
    "evaluate",
    "export",
    "read_lines",
    "read_pairs",
    "train",
]
