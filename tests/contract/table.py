"""Every public layer and model, with arguments and an input. A new class joins with one line."""

from typing import Any, NamedTuple

import numpy as np

from keras_pe import layers, models
from tests.helpers import SIZE, normal

X, SCORES = normal(2, 6, 8), normal(2, 2, 6, 6)
IDS = np.array([[1, 8, 3, 5, 7, 2], [1, 9, 4, 2, 0, 0]], "int32")
PAIR = {"encoder_token_ids": IDS[::-1].copy(), "decoder_token_ids": IDS}

BLOCK = {"intermediate_dim": 16, "num_heads": 2, "dropout": 0.1}
MODERN = {
    "num_key_value_heads": 1,
    "normalization": "rms",
    "gated": True,
    "use_bias": False,
    "sliding_window": 3,
    "position": "relative",
    "normalize_first": True,
    "activation": "silu",
}
ATTENTION = {"num_heads": 2, "key_dim": 4, "dropout": 0.1, "position": "relative"}
DEEP = {"head_dim": 6, "query_key_norm": True, "attention_soft_cap": 3.0, "stochastic_depth": 0.3}
TABLES = {"vocabulary_size": 12, "sequence_length": 9, "embedding_dim": 8, "mask_zero": True}
YARN = {"rope_type": "yarn", "scaling_factor": 2, "rotary_dim": 4, "pairing": "adjacent"}


class Case(NamedTuple):
    kind: type
    options: dict[str, Any]
    x: Any  #: The first call argument. A layer that needs more takes a tuple of them.
    in_block: bool = False  #: For a scheme that cannot be called, and so is tested in a block.

    def new(self, **settings):
        layer = self.kind(**self.options, **settings)
        return (
            layers.TransformerDecoder(4, 2, position=layer, **settings) if self.in_block else layer
        )


CASES = [
    Case(layers.SinePositionEncoding, {"max_wavelength": 500, "layout": "concatenated"}, X),
    Case(layers.PositionEmbedding, {"sequence_length": 9}, X),
    Case(layers.TokenAndPositionEmbedding, TABLES, IDS),
    Case(layers.AddPositions, {"position": "learned", "max_length": 9, "scale": 2.0}, X),
    Case(layers.RotaryEmbedding, YARN, X),
    Case(layers.AlibiBias, {"alibi_bias_max": 4, "symmetric": True}, SCORES),
    Case(layers.RelativePositionBias, {"num_buckets": 8, "max_distance": 5}, SCORES),
    Case(layers.GridSinePositionEncoding, {"grid_shape": (2, 3)}, X),
    Case(layers.GridPositionEmbedding, {"grid_shape": (2, 3)}, X),
    Case(layers.GridRotaryEmbedding, {"grid_shape": (2, 3), "pairing": "adjacent"}, X),
    Case(layers.TransformerEncoder, {**BLOCK, "position": "rotary"}, X),
    Case(layers.TransformerDecoder, {**BLOCK, **MODERN}, (X, normal(2, 4, 8, seed=1))),
    Case(layers.TransformerStack, {**BLOCK, "num_layers": 2, "position": "relative"}, X),
    Case(
        layers.MultiHeadAttention,
        {**ATTENTION, "value_dim": 3, "use_gate": True},
        (X, X[::-1].copy()),
    ),
    Case(layers.CachedMultiHeadAttention, ATTENTION, (X, X[::-1].copy())),
    Case(layers.FNetEncoder, {"intermediate_dim": 16, "dropout": 0.1}, X),
    Case(layers.RMSNormalization, {"epsilon": 0.1}, X),
    Case(layers.ReversibleEmbedding, {"input_dim": 12, "output_dim": 8}, IDS),
    Case(layers.MaskedLMHead, {"vocabulary_size": 5}, X),
    Case(layers.FlattenGrid, {"num_extra_tokens": 2}, X.reshape(2, 2, 3, 8)),
    Case(layers.ShawEmbedding, {"max_distance": 2}, X, in_block=True),
    Case(layers.XPosEmbedding, {"gamma": 0.1}, X, in_block=True),
    Case(layers.FireBias, {"hidden_dim": 4, "threshold": 3}, SCORES),
    Case(layers.ContextualPositionEncoding, {"num_positions": 3}, X, in_block=True),
    Case(models.TransformerBackbone, {**SIZE, "causal": True, **DEEP}, IDS),
    Case(models.TokenClassifier, {**SIZE, "num_classes": 3}, IDS),
    Case(models.MaskedLM, {**SIZE, "num_token_types": 2, "embedding_norm": True}, IDS),
    Case(models.CausalLM, {**SIZE, "num_layers": 2, "position": "relative"}, IDS),
    Case(models.Seq2SeqTransformer, {**SIZE, "position": "learned", "max_length": 9}, PAIR),
    Case(models.SequenceClassifier, {**SIZE, "position": "sine", "num_classes": 3}, IDS),
]
BY_NAME = {case.kind.__name__: case for case in CASES}
#: Public classes that are never used as they are.
ABSTRACT = {"PositionScheme", "TransformerModel", "GenerativeModel"}
