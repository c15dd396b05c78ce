from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.keras_compat.masks import get_mask
from keras_pe.layers.base import BaseLayer, register


@register
class SequenceLayout(BaseLayer):
    """Gives a model's graph the padding mask, segment ids, positions and token types of a sequence.

    They are optional, so they cannot be inputs of the graph. The model hands those that it was
    given to this layer, and the others come out as None.

    Args:
        pad_token_id: Marks the padding in token ids. Vectors carry a mask of their own.
        starts_with_pad: Whether the start token has the pad id, as in T5's decoder.
    """

    def __init__(
        self, pad_token_id: int | None = None, starts_with_pad: bool = False, **kwargs: Any
    ) -> None:
        with keras.RematScope(None):
            super().__init__(**kwargs)
        self.pad_token_id, self.starts_with_pad = pad_token_id, starts_with_pad

    def call(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        segment_ids: Tensor | None = None,
        positions: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        return self.mask(inputs, padding_mask), segment_ids, positions, token_type_ids

    def mask(self, inputs: Tensor, padding_mask: Tensor | None) -> Tensor | None:
        if padding_mask is not None:
            return padding_mask
        if self.pad_token_id is None:
            return get_mask(inputs)
        real = inputs != self.pad_token_id
        if not self.starts_with_pad:
            return real
        # The start token stands before a real one, or first in a row that has no other.
        before_real = ops.concatenate([real[:, 1:], real[:, -1:]], axis=1)
        first = ops.expand_dims(ops.equal(backend.arange(ops.shape(real)[1]), 0), 0)
        return real | before_real | (first & ~ops.any(real, axis=1, keepdims=True))

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None

    def compute_output_spec(self, inputs: Tensor, **kwargs: Any) -> tuple[Tensor, ...]:
        return tuple(keras.KerasTensor(inputs.shape[:2], t) for t in ("bool", *["int32"] * 3))

    def get_config(self) -> dict[str, Any]:
        own = {"pad_token_id": self.pad_token_id, "starts_with_pad": self.starts_with_pad}
        return {**super().get_config(), **own}
