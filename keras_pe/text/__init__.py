"""Translation, text in and text out. Needs the `text` extra."""

from keras_pe.installation import require, require_backend, require_version

require_backend()
require("text", "tokenizers", "sacrebleu", "filelock")
require_version("text", "tokenizers", "0.20", below="1")
require_version("text", "sacrebleu", "2.4")
require("text", "tokenizers.trainers")

from keras_pe.text.data.corpus import read_pairs
from keras_pe.text.data.demo_corpus import demo_pairs
from keras_pe.text.data.lines import read_lines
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
    "demo_pairs",
    "evaluate",
    "export",
    "read_lines",
    "read_pairs",
    "train",
]
