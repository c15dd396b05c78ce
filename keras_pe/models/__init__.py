"""Reference functional models."""

from keras_pe.models.backbone import TransformerBackbone
from keras_pe.models.causal_lm import CausalLM
from keras_pe.models.layout import layout_map
from keras_pe.models.masked_lm import MaskedLM
from keras_pe.models.seq2seq_transformer import Seq2SeqTransformer
from keras_pe.models.sequence_classifier import SequenceClassifier
from keras_pe.models.token_classifier import TokenClassifier

__all__ = [
    "CausalLM",
    "MaskedLM",
    "Seq2SeqTransformer",
    "SequenceClassifier",
    "TokenClassifier",
    "TransformerBackbone",
    "layout_map",
]
