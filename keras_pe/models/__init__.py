"""Reference functional models. They return logits."""

from keras_pe.models.causal_lm import CausalLM
from keras_pe.models.layout import layout_map
from keras_pe.models.seq2seq_transformer import Seq2SeqTransformer
from keras_pe.models.sequence_classifier import SequenceClassifier

__all__ = ["CausalLM", "Seq2SeqTransformer", "SequenceClassifier", "layout_map"]
