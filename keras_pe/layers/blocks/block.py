"""The one block body, which encoding, decoding, training and generation all run."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Shape, Tensor
from keras_pe.layers import probe
from keras_pe.layers.attention.layer import Context, MultiHeadAttention
from keras_pe.layers.blocks.dropout import Dropout, StochasticDepth
from keras_pe.layers.blocks.norms import make_norm
from keras_pe.layers.blocks.options import OPTION_NAMES, BlockOptions
from keras_pe.layers.checks import check_sequence
from keras_pe.layers.composite import CompositeLayer
from keras_pe.layers.positions.registry import get_attention_scheme
from keras_pe.layers.sharing import serialize_shared
from keras_pe.layers.sublayers import fresh_initializer, project

_FOR_ATTENTION = (
    "use_bias",
    "num_key_value_heads",
    "query_key_norm",
    "attention_scale",
    "attention_soft_cap",
)


class TransformerBlock(CompositeLayer):
    """Base class of `TransformerEncoder` and `TransformerDecoder`.

    It takes the arguments of `BlockOptions`, and has each as an attribute.
    """

    _causal = False
    #: The name of the padding mask argument and its index among the call arguments.
    _padding_argument: tuple[str, int]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = BlockOptions.take_from(kwargs, *args)
        super().__init__(**kwargs)
        self._options = options
        options.position = get_attention_scheme(options.position, self._causal, self.dtype_policy)
        for name in OPTION_NAMES:
            setattr(self, name, getattr(options, name))

    __init__.__signature__ = BlockOptions.signature()  # type: ignore[attr-defined]

    def _forward(
        self, x: Tensor, own: Context, cross: Context | None, training: bool | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The outputs, `(batch, length, width)`, and the weights of each attention if asked."""
        norm = self._self_attention_layer_norm
        y, own_weights = self._self_attention_layer.attend(self._before(norm, x), own, training)
        x, weights = self._add(norm, x, y, training), [own_weights]

        if cross is not None:
            norm = self._cross_attention_layer_norm
            y, cross_weights = self._cross_attention_layer.attend(
                self._before(norm, x), cross, training
            )
            x, weights = self._add(norm, x, y, training), [own_weights, cross_weights]

        norm = self._feedforward_layer_norm
        y = self._feed_forward(self._before(norm, x))
        return self._add(norm, x, y, training), weights

    def _before(self, norm: keras.Layer, x: Tensor) -> Tensor:
        """The input of a sub-block."""
        return probe.note(self, "norm", norm.call(x)) if self.normalize_first else x

    def _add(self, norm: keras.Layer, x: Tensor, y: Tensor, training: bool | None) -> Tensor:
        """The residual sum of `x` and the output `y` of a sub-block."""
        y = self._dropout.call(y, training)
        x = x + (self._skipping.call(y, training) if self.stochastic_depth else y)
        if self.normalize_first:
            return probe.note(self, "add", x)
        return probe.note(self, "add and norm", norm.call(x))

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = project(self._feedforward_intermediate_dense, x)
        if self.gated:
            hidden = hidden * project(self._feedforward_linear_dense, x)
        probe.note(self, "feed-forward hidden", hidden)
        y = project(self._feedforward_output_dense, hidden)
        return probe.note(self, "feed-forward output", y)

    def _prepare(self, name: str, x: Tensor, width: int) -> Tensor:
        x = ops.cast(x, self.compute_dtype)
        arguments.shape(name, x.shape, batch=None, length=None, width=width)
        return x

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
        self._head_dim = self.head_dim or self._width // self.num_heads
        if not self._head_dim:
            allowed = f"at most the width of `{input_name}`, which is {self._width}"
            arguments.refuse("num_heads", self.num_heads, f"{allowed}, unless `head_dim` is given")
        if self._width == 1 and self.normalization is not None:
            warnings.warn(
                "A norm over a width of 1 erases the size of each value. Pass "
                "`normalization=None`, or widen the inputs with a Dense layer.",
                stacklevel=2,
            )
        self._self_attention_layer = self._attention(layer_name, shape)
        self._self_attention_layer_norm = self._norm("self_attention_layer_norm")
        self._dropout = Dropout(self.dropout, dtype=self.dtype_policy, name="dropout")
        if self.stochastic_depth:
            self._skipping = StochasticDepth(
                self.stochastic_depth, dtype=self.dtype_policy, name="stochastic_depth"
            )
        if self.position is not None:
            self.position.build_for_attention(self.num_heads, self._head_dim)

    def _attention(self, name: str, source_shape: Shape) -> MultiHeadAttention:
        layer = MultiHeadAttention(
            self.num_heads,
            self._head_dim,
            dropout=self.attention_dropout,
            norm_epsilon=self.layer_norm_epsilon,
            kernel_initializer=fresh_initializer(self.kernel_initializer, name),
            bias_initializer=fresh_initializer(self.bias_initializer, name),
            **{option: getattr(self, option) for option in _FOR_ATTENTION},
            dtype=self.dtype_policy,
            name=name,
        )
        layer.build((None, None, self._width), source_shape)
        return layer

    def _norm(self, name: str) -> keras.Layer:
        layer = make_norm(*self._options.norm_settings, dtype=self.dtype_policy, name=name)
        layer.build((None, None, self._width))
        return layer

    def _build_feedforward_denses(self) -> None:
        inner, width = self.intermediate_dim, self._width
        self._feedforward_intermediate_dense = self._dense("intermediate", width, inner, True)
        self._feedforward_linear_dense = self._dense("linear", width, inner) if self.gated else None
        self._feedforward_output_dense = self._dense("output", inner, width)

    def _dense(self, role: str, inputs: int, units: int, activated: bool = False) -> keras.Layer:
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

    def lora_targets(self) -> dict[str, list[keras.Layer]]:
        roles = ("intermediate", "linear", "output") if self.built else ()
        denses = [getattr(self, f"_feedforward_{role}_dense") for role in roles]
        return {"feedforward": [dense for dense in denses if dense is not None]}

    def _scores_spec(self, x: Tensor, key_count: int | None) -> keras.KerasTensor:
        shape = (x.shape[0], self.num_heads, x.shape[1], key_count)
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        own = {**self._options.get_config(), "position": serialize_shared(self.position)}
        return {**super().get_config(), **own}
