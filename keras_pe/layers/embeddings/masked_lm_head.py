from typing import Any

import keras
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.keras_compat.masks import clear_mask
from keras_pe.layers.base import register
from keras_pe.layers.blocks.norms import LayerNormalization
from keras_pe.layers.checks import ValueChecks, check_sequence
from keras_pe.layers.composite import CompositeLayer
from keras_pe.layers.sharing import deserialize_shared, serialize_shared
from keras_pe.layers.sublayers import fresh_initializer, project


@register
class MaskedLMHead(CompositeLayer):
    """BERT's output layer: a dense layer, a norm, and logits over the vocabulary.

    Args:
        vocabulary_size: Number of logits. Default: that of `token_embedding`.
        token_embedding: A `ReversibleEmbedding` whose table gives the logits. Without it, the
            head has a kernel of its own.
        intermediate_activation: Activation of the dense layer.
        activation: Applied to the logits, such as `"softmax"`.
        layer_norm_epsilon: Epsilon of the norm.
        kernel_initializer: Initializer of the kernels.
        bias_initializer: Initializer of the biases.

    Call arguments:
        inputs: `(batch, length, width)`.
        mask_positions: The indices of the tokens to predict, `(batch, count)`. Default: all.

    Returns:
        `(batch, count, vocabulary_size)`.

    Example:

    >>> head = pe.layers.MaskedLMHead(vocabulary_size=100)
    >>> tuple(head(np.ones((1, 10, 16)), mask_positions=np.array([[2, 7]])).shape)
    (1, 2, 100)
    """

    def __init__(
        self,
        vocabulary_size: int | None = None,
        token_embedding: Any = None,
        intermediate_activation: Any = "relu",
        activation: Any = None,
        layer_norm_epsilon: float = 1e-5,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.token_embedding = table = deserialize_shared(token_embedding)
        if table is not None:
            if "reverse" not in getattr(table, "call_signature_parameters", ()):
                arguments.refuse("token_embedding", table, "a ReversibleEmbedding")
            if vocabulary_size not in (None, table.input_dim):
                allowed = f"that of `token_embedding`, {table.input_dim}"
                arguments.refuse("vocabulary_size", vocabulary_size, allowed)
            vocabulary_size, table.is_held = table.input_dim, True
        self.vocabulary_size = arguments.integer("vocabulary_size", vocabulary_size)
        self.intermediate_activation = keras.activations.get(intermediate_activation)
        self.activation = keras.activations.get(activation)
        self.layer_norm_epsilon = arguments.positive("layer_norm_epsilon", layer_norm_epsilon)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)

    def build(self, inputs_shape: Shape, mask_positions_shape: Shape | None = None) -> None:
        check_sequence("inputs", inputs_shape)
        table, size = self.token_embedding, self.vocabulary_size
        width = inputs_shape[-1] if table is None else table.output_dim
        # Weight files are keyed by these attribute names.
        self._intermediate_dense = keras.layers.Dense(
            width,
            self.intermediate_activation,
            kernel_initializer=fresh_initializer(self.kernel_initializer, "intermediate"),
            bias_initializer=fresh_initializer(self.bias_initializer, "intermediate"),
            dtype=self.dtype_policy,
            name="intermediate_dense",
        )
        self._intermediate_dense.build(inputs_shape)
        self._intermediate_layer_norm = LayerNormalization(
            epsilon=self.layer_norm_epsilon, dtype=self.dtype_policy, name="intermediate_layer_norm"
        )
        self._intermediate_layer_norm.build((None, None, width))
        if table is None:
            shape = width, size
            self._kernel = self.add_weight(shape, self.kernel_initializer, name="output_kernel")
        elif not table.built:
            table.build((None, None))
        self._bias = self.add_weight((size,), self.bias_initializer, name="output_bias")

    def call(self, inputs: Tensor, mask_positions: Tensor | None = None) -> Tensor:
        x, checks = ops.cast(inputs, self.compute_dtype), ValueChecks()
        if mask_positions is not None:
            places, length = ops.cast(mask_positions, "int32"), backend.size(x, 1)
            arguments.shape("mask_positions", places.shape, batch=x.shape[0], count=None)
            checks.require(
                (places >= 0) & (places < length),
                lambda: f"`mask_positions` must be from 0 to {length - 1}, within the inputs.",
            )
            x = backend.take_per_row(x, ops.minimum(ops.maximum(places, 0), length - 1))
        x = self._intermediate_layer_norm.call(project(self._intermediate_dense, x))
        if self.token_embedding is None:
            logits = backend.linear(x, backend.cast(self._kernel, x.dtype))
        else:
            logits = ops.cast(self.token_embedding(x, reverse=True), x.dtype)
        return checks.apply(self.activation(logits + backend.cast(self._bias, x.dtype)))

    def __call__(self, inputs: Tensor, mask_positions: Any = None, **kwargs: Any) -> Tensor:
        outputs = super().__call__(inputs, mask_positions=mask_positions, **kwargs)
        # The chosen tokens are not the sequence that the mask of the inputs describes.
        return outputs if mask_positions is None else clear_mask(outputs)

    def compute_output_shape(
        self, inputs_shape: Shape, mask_positions_shape: Shape | None = None
    ) -> Shape:
        return (*(mask_positions_shape or inputs_shape[:2]), self.vocabulary_size)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "vocabulary_size": self.vocabulary_size,
            "token_embedding": serialize_shared(self.token_embedding),
            "intermediate_activation": keras.activations.serialize(self.intermediate_activation),
            "activation": keras.activations.serialize(self.activation),
            "layer_norm_epsilon": self.layer_norm_epsilon,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
        }
