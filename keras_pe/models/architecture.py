"""The options that the reference models share."""

from dataclasses import dataclass, fields
from typing import Any

import keras

from keras_pe import arguments
from keras_pe.layers import quantization
from keras_pe.models.layout import check_splits

KERAS_ARGUMENTS = ("name", "trainable", "dtype", quantization.KEY)
_FOR_BLOCKS = (
    "intermediate_dim",
    "num_heads",
    "dropout",
    "attention_dropout",
    "activation",
    "normalize_first",
    "normalization",
    "layer_norm_epsilon",
    "num_key_value_heads",
    "gated",
    "use_bias",
    "sliding_window",
)


@dataclass(frozen=True)
class Architecture:
    """Arguments of all three reference models.

    Those from `attention_dropout` on mean what they do in `TransformerBlock`.

    Attributes:
        vocabulary_size: Number of token ids.
        num_layers: Number of blocks in each stack.
        num_heads: Number of attention heads.
        hidden_dim: Width of the model.
        intermediate_dim: Width of the feed-forward networks.
        dropout: Dropout rate on embeddings, after each sub-block, and by default on attention.
        max_length: Size of the table for `position="learned"`. Other schemes have no limit.
        pad_token_id: The id of padding, or None if every id is a real token.
        start_token_id: The id that a decoder starts from.
        end_token_id: The id at which `generate` stops, or None.
        tie_output: Whether the output layer uses the token table.
    """

    vocabulary_size: int
    num_layers: int
    num_heads: int
    hidden_dim: int
    intermediate_dim: int
    dropout: float
    max_length: int = 512
    pad_token_id: int | None = 0
    start_token_id: int = 1
    end_token_id: int | None = 2
    tie_output: bool = True
    attention_dropout: float | None = None
    activation: Any = "relu"
    normalize_first: bool = True
    normalization: str = "layer"
    layer_norm_epsilon: float = 1e-5
    num_key_value_heads: int | None = None
    gated: bool = False
    use_bias: bool = True
    sliding_window: int | None = None

    def __post_init__(self) -> None:
        for name in ("vocabulary_size", "num_layers", "num_heads", "hidden_dim", "max_length"):
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name)))
        if self.hidden_dim % self.num_heads:
            allowed = f"a multiple of `num_heads`, which is {self.num_heads}"
            arguments.refuse("hidden_dim", self.hidden_dim, allowed)
        arguments.rate("dropout", self.dropout)
        arguments.flag("tie_output", self.tie_output)
        arguments.optional_integer("pad_token_id", self.pad_token_id, 0, self.vocabulary_size - 1)
        arguments.integer("start_token_id", self.start_token_id, 0)
        arguments.optional_integer("end_token_id", self.end_token_id, 0)
        shared = arguments.optional_integer("num_key_value_heads", self.num_key_value_heads)
        check_splits(
            num_heads=self.num_heads,
            num_key_value_heads=shared or self.num_heads,
            intermediate_dim=arguments.integer("intermediate_dim", self.intermediate_dim),
            vocabulary_size=self.vocabulary_size,
        )

    @classmethod
    def take_from(cls, kwargs: dict[str, Any], *sizes: Any) -> "Architecture":
        """Takes its own arguments out of `kwargs`, which keeps those for Keras."""
        names = [field.name for field in fields(cls)]
        for name in kwargs:
            arguments.choice("keyword argument", name, [*names[len(sizes) :], *KERAS_ARGUMENTS])
        return cls(*sizes, **{name: kwargs.pop(name) for name in names if name in kwargs})

    def block_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FOR_BLOCKS}

    def get_config(self) -> dict[str, Any]:
        activation = keras.activations.serialize(keras.activations.get(self.activation))
        return {**vars(self), "activation": activation}
