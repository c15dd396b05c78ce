from typing import Any

import keras
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers import probe
from keras_pe.layers.base import register
from keras_pe.layers.composite import CompositeLayer
from keras_pe.layers.masks import MaskKeepingTensor, first_given
from keras_pe.layers.positions.registry import EMBEDDING_NAMES, get_scheme
from keras_pe.layers.positions.resolve import resolve_positions
from keras_pe.layers.sharing import serialize_shared


@register
class AddPositions(CompositeLayer):
    """Adds an absolute position scheme to embeddings, and keeps their mask in any kind of model.

    Positions follow the mask, so padding on the left does not move the real tokens. In a grid,
    masked cells keep their place.

    Args:
        position: `"sine"`, `"learned"`, or a scheme layer with an `encode` hook.
        max_length: Size of the table, for `"learned"`.
        scale: The embeddings are multiplied by this first.

    Call arguments:
        inputs: `(batch, length, width)`, or the shape that a grid scheme takes.
        start_index: Position of the first real token, an integer or a tensor.
        positions: `(length,)`, `(batch, length)` or `(batch, length, axes)`. Overrides all else.
        segment_ids: `(batch, length)`. Positions restart wherever the id changes.
        mask: The padding mask. Keras fills it in, as it does `inputs_mask`.

    Returns:
        `inputs * scale` plus the position vectors.

    Example:

    >>> embeddings = keras.layers.Embedding(100, 16, mask_zero=True)(np.array([[0, 5, 7]]))
    >>> tuple(pe.layers.AddPositions("sine", scale=4.0)(embeddings).shape)
    (1, 3, 16)
    """

    def __init__(
        self,
        position: Any = "sine",
        max_length: int | None = None,
        scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        scheme = get_scheme(
            position, EMBEDDING_NAMES, max_length=max_length, dtype=self.dtype_policy
        )
        if scheme is None or not scheme.acts_on_embeddings:
            arguments.refuse("position", position, "a scheme that adds to embeddings")
        self.position = scheme
        self.scale = arguments.positive("scale", scale)

    def build(self, input_shape: Shape) -> None:
        if not self.position.built:
            self.position.build(tuple(input_shape))

    def call(
        self,
        inputs: Tensor,
        start_index: int | Tensor = 0,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
    ) -> Tensor:
        x = ops.cast(inputs, self.compute_dtype)
        mask = None if self.position.fixed_length else first_given(mask, inputs_mask)
        if positions is not None or (mask is None and segment_ids is None):
            encoding = self.position.call(x, start_index, positions)
        else:
            encoding = self._counted(x, start_index, mask, segment_ids)
        encoding = probe.note(self, "position vectors", ops.cast(encoding, x.dtype))
        x = x if self.scale == 1 else x * self.scale
        return probe.note(self, "plus positions", x + encoding)

    def _counted(self, x: Tensor, start_index: Any, mask: Tensor, segment_ids: Tensor) -> Tensor:
        arguments.shape("inputs", x.shape, batch=None, length=None, width=None)
        batch, length = x.shape[:2]
        if segment_ids is not None:
            arguments.shape("segment_ids", segment_ids.shape, batch=batch, length=length)
        static = isinstance(length, int) and isinstance(start_index, int)
        if static and self.position.position_limit is None and not self.position.weights:
            # No count reaches the length, so the constant table of that length serves them all.
            table = self.position.call(ops.zeros((1, *x.shape[1:]), x.dtype), start_index)[0]
            return backend.take(table, resolve_positions(None, 0, None, mask, segment_ids), axis=0)
        return self.position.call(
            x, 0, resolve_positions(None, start_index, None, mask, segment_ids)
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return MaskKeepingTensor(inputs.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"position": serialize_shared(self.position), "scale": self.scale}
        return {**super().get_config(), **own}
