from typing import Any

import keras

from keras_pe.backend import Shape, Tensor
from keras_pe.layers.attention.layer import Context
from keras_pe.layers.attention.mask_builder import MaskBuilder, check_causal, check_masks
from keras_pe.layers.base import register
from keras_pe.layers.blocks.block import TransformerBlock
from keras_pe.layers.checks import ValueChecks
from keras_pe.layers.masks import padding_of


@register
class TransformerEncoder(TransformerBlock):
    """One encoder block: self-attention, then a feed-forward network.

    The constructor arguments are `BlockOptions`. In masks, 1 means attend.

    Call arguments:
        inputs: `(batch, length, width)`.
        padding_mask: `(batch, length)`. Replaces the mask that `inputs` carries, and is carried
            by the output.
        attention_mask: `(batch, queries, keys)`. Applies together with the padding mask.
        training: Whether dropout is on.
        return_attention_scores: Whether to return the attention weights too.
        positions: `(length,)`, `(batch, length)` or `(batch, length, axes)`, for the `position`
            scheme. By default real tokens are counted from 0 in each segment.
        segment_ids: `(batch, length)`. Each run of equal ids is a sequence of its own.
        attention_bias: `(batch, heads, queries, keys)`, added to the scores. Any axis may be 1.
        mask: Filled in by Keras, as is `inputs_mask`.

    Returns:
        `(batch, length, width)`, and if asked the weights, `(batch, heads, queries, keys)`.

    Example:

    >>> encoder = pe.layers.TransformerEncoder(intermediate_dim=64, num_heads=4, position="rotary")
    >>> outputs, scores = encoder(keras.Input((10, 32)), return_attention_scores=True)
    >>> outputs.shape, scores.shape
    ((None, 10, 32), (None, 4, 10, 10))
    """

    _padding_argument = ("padding_mask", 1)

    def build(self, inputs_shape: Shape) -> None:
        check_causal(self.position, False)
        self._build_self_attention(inputs_shape, "inputs", "self_attention_layer")
        self._feedforward_layer_norm = self._norm("feedforward_layer_norm")
        self._build_feedforward_denses()

    def call(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
        *,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        attention_bias: Tensor | None = None,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        x, checks = self._prepare("inputs", inputs, self._width), ValueChecks()
        builder = MaskBuilder("", x, x, checks)
        padding = padding_of(inputs, padding_mask, mask, inputs_mask)
        visible = builder.from_masks(padding, attention_mask)
        visible = builder.within_sequence(
            visible, False, self.sliding_window, self.position, positions, segment_ids
        )
        visible = builder.with_bias(visible, attention_bias, self.num_heads)
        context = Context(visible, self.position, return_weights=return_attention_scores)
        x, [scores] = self._forward(x, context, None, training)
        x = checks.apply(x)
        return (x, checks.apply(scores)) if return_attention_scores else x

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape

    def compute_output_spec(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        check_masks("", inputs, inputs, inputs.shape[1], padding_mask, attention_mask)
        outputs = keras.KerasTensor(inputs.shape, self.compute_dtype)
        if return_attention_scores:
            return outputs, self._scores_spec(inputs, inputs.shape[1])
        return outputs
