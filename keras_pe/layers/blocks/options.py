"""The options of a block. One that is added here reaches blocks, stacks, models and configs."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from keras_pe import arguments
from keras_pe.layers.options import Options


@dataclass
class BlockOptions(Options):
    """Constructor arguments of `TransformerEncoder` and `TransformerDecoder`.

    The defaults give KerasHub's outputs and weight files.

    Attributes:
        intermediate_dim: Width of the feed-forward network's hidden layer.
        num_heads: Number of attention heads.
        dropout: Dropout rate after each sub-block and, by default, on attention weights.
        activation: Activation of the feed-forward network.
        layer_norm_epsilon: Epsilon of the norms.
        kernel_initializer: Initializer of the kernels. With a seed, each kernel still differs.
        bias_initializer: Initializer of the biases.
        normalize_first: True normalizes the input of each sub-block, False its residual sum.
        position: The name or the layer of a scheme that acts in attention, or None. It applies
            to self-attention.
        attention_dropout: Dropout rate on attention weights. Default: `dropout`.
        num_key_value_heads: For grouped-query attention, a divisor of `num_heads`.
        normalization: `"layer"`, `"rms"`, or None for no norms.
        gated: Whether the feed-forward network is gated, as in SwiGLU and GeGLU.
        use_bias: Whether projections and norms have biases.
        sliding_window: A token attends only to tokens fewer than this many positions away.
        head_dim: Width of each head. Default: `width // num_heads`.
        query_key_norm: Whether each head's queries and keys pass an RMS norm, before `position`.
        attention_scale: Multiplies the scores. Default: one over the root of `head_dim`.
        attention_soft_cap: With a cap `c`, scores become `c * tanh(score / c)` before any bias.
        stochastic_depth: In training, the chance that a row skips a sub-block. In a stack it
            rises evenly from block to block, up to this.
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
    normalization: str | None = "layer"
    gated: bool = False
    use_bias: bool = True
    sliding_window: int | None = None
    head_dim: int | None = None
    query_key_norm: bool = False
    attention_scale: float | None = None
    attention_soft_cap: float | None = None
    stochastic_depth: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_dropout is None:
            self.attention_dropout = self.dropout
        self.check("intermediate_dim num_heads", arguments.integer)
        self.check("num_key_value_heads", arguments.divisor, "num_heads", self.num_heads)
        self.check("dropout attention_dropout stochastic_depth", arguments.rate)
        self.check("normalize_first gated use_bias query_key_norm", arguments.flag)
        self.check("layer_norm_epsilon", arguments.positive)
        self.check("sliding_window head_dim", arguments.optional_integer)
        self.check("attention_scale attention_soft_cap", arguments.optional_positive)
        if self.normalization is not None:
            self.check("normalization", arguments.choice, ("layer", "rms"))

    @property
    def norm_settings(self) -> tuple[str | None, float, bool]:
        return self.normalization, self.layer_norm_epsilon, self.use_bias


OPTION_NAMES = tuple(BlockOptions.names())
