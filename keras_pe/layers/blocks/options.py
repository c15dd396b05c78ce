"""The options of a block. One that is added here reaches blocks, stacks, models and configs."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import keras

from keras_pe import arguments


@dataclass
class BlockOptions:
    """Constructor arguments of `TransformerEncoder` and `TransformerDecoder`.

    The defaults give KerasHub's outputs and weight files.

    Attributes:
        intermediate_dim: Width of the feed-forward network's hidden layer.
        num_heads: Number of attention heads. Each is `width // num_heads` wide.
        dropout: Dropout rate after each sub-block and, by default, on attention weights.
        activation: Activation of the feed-forward network.
        layer_norm_epsilon: Epsilon of the norms.
        kernel_initializer: Initializer of the kernels. With a seed, each kernel still differs.
        bias_initializer: Initializer of the biases.
        normalize_first: True normalizes the input of each sub-block, False its residual sum.
        position: `"rotary"`, `"alibi"`, `"relative"`, a scheme layer that acts in attention, or
            None. It applies to self-attention.
        attention_dropout: Dropout rate on attention weights. Default: `dropout`.
        num_key_value_heads: For grouped-query attention, a divisor of `num_heads`.
        normalization: `"layer"` or `"rms"`.
        gated: Whether the feed-forward network is gated, as in SwiGLU and GeGLU.
        use_bias: Whether projections and norms have biases.
        sliding_window: A token attends only to tokens fewer than this many positions away.
    """

    intermediate_dim: int
    num_heads: int
    dropout: float = 0
    activation: Any = "relu"
    layer_norm_epsilon: float = 1e-05
    kernel_initializer: Any = "glorot_uniform"
    bias_initializer: Any = "zeros"
    normalize_first: bool = False
    position: Any = None
    _: KW_ONLY
    attention_dropout: Any = None
    num_key_value_heads: Any = None
    normalization: str = "layer"
    gated: bool = False
    use_bias: bool = True
    sliding_window: int | None = None

    def __post_init__(self) -> None:
        if self.attention_dropout is None:
            self.attention_dropout = self.dropout
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_heads
        for name in ("intermediate_dim", "num_heads", "num_key_value_heads"):
            self._check(name, arguments.integer)
        for name in ("dropout", "attention_dropout"):
            self._check(name, arguments.rate)
        for name in ("normalize_first", "gated", "use_bias"):
            self._check(name, arguments.flag)
        for name in ("kernel_initializer", "bias_initializer"):
            self._check(name, arguments.keras_object, keras.initializers.get, "glorot_uniform")
        self._check("activation", arguments.keras_object, keras.activations.get, "relu")
        self._check("layer_norm_epsilon", arguments.positive)
        self._check("normalization", arguments.choice, ("layer", "rms"))
        self._check("sliding_window", arguments.optional_integer)
        if self.num_heads % self.num_key_value_heads:
            allowed = f"a divisor of `num_heads`, which is {self.num_heads}"
            arguments.refuse("num_key_value_heads", self.num_key_value_heads, allowed)

    def _check(self, name: str, check: Any, *settings: Any) -> None:
        setattr(self, name, check(name, getattr(self, name), *settings))

    @classmethod
    def take_from(cls, kwargs: dict[str, Any], *args: Any) -> "BlockOptions":
        """Takes the options out of `kwargs`, and leaves the other arguments there."""
        return cls(*args, **{name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs})

    def get_config(self) -> dict[str, Any]:
        """Without `position`, which the owner turns into a layer and serializes itself."""
        return {
            **{name: getattr(self, name) for name in OPTION_NAMES if name != "position"},
            "activation": keras.activations.serialize(self.activation),
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
        }


OPTION_NAMES = tuple(field.name for field in fields(BlockOptions))
