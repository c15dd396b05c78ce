"""What the encoder and the decoder share: options, weights and the residual sub-block."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Shape, Tensor
from keras_pe.layers import probe
from keras_pe.layers.attention.layer import Attention, Cache
from keras_pe.layers.attention.mask import Pattern
from keras_pe.layers.blocks.dropout import Dropout
from keras_pe.layers.positions.registry import ATTENTION_NAMES, get_scheme, serialize_scheme
from keras_pe.layers.quantization import CompositeLayer
from keras_pe.layers.sublayers import built_norm, fresh_initializer, project


class TransformerBlock(CompositeLayer):
    """Base class of `TransformerEncoder` and `TransformerDecoder`, which take these arguments.

    The defaults give KerasHub's outputs and weight files.

    Args:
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

    _causal = False
    #: The name of the padding mask argument and its index among the call arguments.
    _padding_argument: tuple[str, int]

    def __init__(
        self,
        intermediate_dim: int,
        num_heads: int,
        dropout: float = 0,
        activation: Any = "relu",
        layer_norm_epsilon: float = 1e-05,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        normalize_first: bool = False,
        position: Any = None,
        *,
        attention_dropout: float | None = None,
        num_key_value_heads: int | None = None,
        normalization: str = "layer",
        gated: bool = False,
        use_bias: bool = True,
        sliding_window: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.intermediate_dim = arguments.integer("intermediate_dim", intermediate_dim)
        self.num_heads = arguments.integer("num_heads", num_heads)
        self.dropout = arguments.rate("dropout", dropout)
        self.activation = arguments.keras_object(
            "activation", activation, keras.activations.get, "relu"
        )
        self.layer_norm_epsilon = arguments.positive("layer_norm_epsilon", layer_norm_epsilon)
        self.kernel_initializer = arguments.keras_object(
            "kernel_initializer", kernel_initializer, keras.initializers.get, "glorot_uniform"
        )
        self.bias_initializer = arguments.keras_object(
            "bias_initializer", bias_initializer, keras.initializers.get, "zeros"
        )
        self.normalize_first = arguments.flag("normalize_first", normalize_first)
        self.position = get_scheme(
            position, ATTENTION_NAMES, causal=self._causal, dtype=self.dtype_policy
        )
        if self.position is not None and not self.position.acts_in_attention:
            allowed = "a scheme that acts in attention (AddPositions takes those for embeddings)"
            arguments.refuse("position", position, allowed)
        self.attention_dropout = arguments.rate(
            "attention_dropout", dropout if attention_dropout is None else attention_dropout
        )
        self.num_key_value_heads = arguments.integer(
            "num_key_value_heads", num_heads if num_key_value_heads is None else num_key_value_heads
        )
        if self.num_heads % self.num_key_value_heads:
            allowed = f"a divisor of `num_heads`, which is {num_heads}"
            arguments.refuse("num_key_value_heads", num_key_value_heads, allowed)
        self.normalization = arguments.choice("normalization", normalization, ("layer", "rms"))
        self.gated = arguments.flag("gated", gated)
        self.use_bias = arguments.flag("use_bias", use_bias)
        self.sliding_window = arguments.optional_integer("sliding_window", sliding_window)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras hands `compute_mask` only the `mask` argument, so an explicit mask is copied there.
        name, index = self._padding_argument
        explicit = args[index] if len(args) > index else kwargs.get(name)
        if explicit is not None and "mask" in self.call_signature_parameters:
            kwargs["mask"] = np.asarray(explicit) if isinstance(explicit, list) else explicit
        return super().__call__(*args, **kwargs)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return None if mask is None else ops.cast(mask, "bool")

    # Sub-layers are made in KerasHub's order and under its attribute names, which key weight files.

    def _build_self_attention(self, shape: Shape, input_name: str, layer_name: str) -> None:
        check_sequence(input_name, shape)
        self._width = shape[-1]
        if self._width < self.num_heads:
            allowed = f"at most the width of `{input_name}`, which is {self._width}"
            arguments.refuse("num_heads", self.num_heads, allowed)
        self._self_attention_layer = self._attention(layer_name, shape)
        self._self_attention_layer_norm = self._norm("self_attention_layer_norm")
        self._dropout = Dropout(self.dropout, dtype=self.dtype_policy, name="dropout")
        if self.position is not None and not self.position.built:
            if self.position.has_hook("transform"):
                self.position.build((None, None, self.num_heads, self._width // self.num_heads))
            else:
                self.position.build((None, self.num_heads, None, None))

    def _attention(self, name: str, source_shape: Shape) -> Attention:
        layer = Attention(
            self.num_heads,
            self.num_key_value_heads,
            self.attention_dropout,
            self.use_bias,
            fresh_initializer(self.kernel_initializer, name),
            fresh_initializer(self.bias_initializer, name),
            dtype=self.dtype_policy,
            name=name,
        )
        layer.build((None, None, self._width), source_shape)
        return layer

    def _norm(self, name: str) -> keras.layers.Layer:
        common = {"epsilon": self.layer_norm_epsilon, "dtype": self.dtype_policy, "name": name}
        return built_norm(self.normalization, self.use_bias, self._width, **common)

    def _build_feedforward_denses(self) -> None:
        inner, width = self.intermediate_dim, self._width
        self._feedforward_intermediate_dense = self._dense("intermediate", width, inner, True)
        self._feedforward_linear_dense = self._dense("linear", width, inner) if self.gated else None
        self._feedforward_output_dense = self._dense("output", inner, width)

    def _dense(self, role: str, inputs: int, units: int, activated: bool = False) -> Any:
        layer = keras.layers.Dense(
            units,
            activation=self.activation if activated else None,
            use_bias=self.use_bias,
            kernel_initializer=fresh_initializer(self.kernel_initializer, role),
            bias_initializer=fresh_initializer(self.bias_initializer, role),
            dtype=self.dtype_policy,
            name=f"feedforward_{role}_dense",
        )
        layer.build((None, None, inputs))
        return layer

    def _prepare(self, name: str, x: Tensor, width: int) -> Tensor:
        x = ops.cast(x, self.compute_dtype)
        arguments.shape(name, x.shape, batch=None, length=None, width=width)
        return x

    def _residual(
        self,
        x: Tensor,
        norm: keras.layers.Layer,
        sublayer: Callable[[Tensor], tuple[Tensor, Tensor | None]],
        training: bool | None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.normalize_first:
            y, weights = sublayer(probe.note(self, "norm", norm.call(x)))
            return probe.note(self, "add", x + self._dropout.call(y, training)), weights
        y, weights = sublayer(x)
        x = norm.call(x + self._dropout.call(y, training))
        return probe.note(self, "add and norm", x), weights

    def _attend_to_self(
        self,
        x: Tensor,
        pattern: Pattern,
        cache: Cache | None,
        return_weights: bool,
        training: bool | None,
    ) -> tuple[Tensor, Tensor | None]:
        def attention(y: Tensor) -> tuple[Tensor, Tensor | None]:
            layer = self._self_attention_layer
            return layer.call(y, y, pattern, self.position, cache, return_weights, training)

        return self._residual(x, self._self_attention_layer_norm, attention, training)

    def _feed_forward(self, x: Tensor, training: bool | None) -> Tensor:
        def network(y: Tensor) -> tuple[Tensor, None]:
            hidden = project(self._feedforward_intermediate_dense, y)
            if self.gated:
                hidden = hidden * project(self._feedforward_linear_dense, y)
            probe.note(self, "feed-forward hidden", hidden)
            y = project(self._feedforward_output_dense, hidden)
            return probe.note(self, "feed-forward output", y), None

        return self._residual(x, self._feedforward_layer_norm, network, training)[0]

    def _scores_spec(self, x: Tensor, key_count: int | None) -> keras.KerasTensor:
        shape = (x.shape[0], self.num_heads, x.shape[1], key_count)
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "intermediate_dim": self.intermediate_dim,
            "num_heads": self.num_heads,
            "dropout": self.dropout,
            "activation": keras.activations.serialize(self.activation),
            "layer_norm_epsilon": self.layer_norm_epsilon,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "normalize_first": self.normalize_first,
            "position": serialize_scheme(self.position),
            "attention_dropout": self.attention_dropout,
            "num_key_value_heads": self.num_key_value_heads,
            "normalization": self.normalization,
            "gated": self.gated,
            "use_bias": self.use_bias,
            "sliding_window": self.sliding_window,
        }


def check_sequence(name: str, shape: Shape) -> None:
    if len(shape) != 3 or shape[-1] is None:
        raise ValueError(
            f"`{name}` must have shape (batch, length, width) with a known width. "
            f"Received shape {tuple(shape)}."
        )
