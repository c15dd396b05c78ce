from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.checks import lookup
from keras_pe.layers.positions.scheme import PositionScheme, sequence_axis


@register
class PositionEmbedding(PositionScheme):
    """A learned vector for each position.

    A position outside the table raises a `ValueError`, or gives NaN inside a compiled graph.
    `transfer_weights` fits a trained table to another length.

    Args:
        sequence_length: Number of positions in the table.
        initializer: Initializer of the table.
        seq_axis: The axis of the inputs that positions run along.

    Call arguments:
        inputs: `(batch, length, width)`. Only its shape and mask are used.
        start_index: Position of the first token, an integer or a tensor.
        positions: `(length,)` or `(batch, length)`. Overrides `start_index`.

    Returns:
        The position vectors, in the shape of `inputs`.

    Example:

    >>> layer = pe.layers.PositionEmbedding(sequence_length=10)
    >>> tuple(layer(np.zeros((2, 4, 16)), start_index=6).shape)
    (2, 4, 16)
    """

    def __init__(
        self,
        sequence_length: int,
        initializer: Any = "glorot_uniform",
        seq_axis: int = -2,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sequence_length = arguments.integer("sequence_length", sequence_length)
        self.initializer = arguments.keras_object(
            "initializer", initializer, keras.initializers.get, "glorot_uniform"
        )
        self.seq_axis = arguments.integer("seq_axis", seq_axis, None)

    def build(self, inputs_shape: Shape) -> None:
        sequence_axis("seq_axis", self.seq_axis, inputs_shape)
        self.position_embeddings = self.add_weight(
            name="embeddings",
            shape=(self.sequence_length, inputs_shape[-1]),
            initializer=self.initializer,
        )

    @property
    def position_limit(self) -> int:
        return self.sequence_length

    @property
    def table_shape(self) -> tuple[int, ...]:
        return (self.sequence_length,)

    def check_length(self, length: Any, start_index: Any, positions: Tensor | None) -> None:
        """Refuses a static length that cannot fit, whatever the tensors will hold."""
        if positions is None and isinstance(length, int) and length:
            start = start_index if isinstance(start_index, int) else 0
            fits = 0 <= start <= self.sequence_length - length
            if not fits and not backend.is_inferring_shapes():
                raise ValueError(
                    f"Positions must be from 0 to {self.sequence_length - 1}, since "
                    f"`sequence_length` is {self.sequence_length}. Received: length {length} from "
                    f"start_index={start}, which is positions {start} to {start + length - 1}."
                )

    def encode(self, positions: Tensor, width: int) -> Tensor:
        return read_table(self.position_embeddings, positions, width, "`sequence_length`")

    def call(
        self, inputs: Tensor, start_index: int | Tensor = 0, positions: Tensor | None = None
    ) -> Tensor:
        self.check_length(inputs.shape[self.seq_axis], start_index, positions)
        return super().call(inputs, start_index, positions)

    def compute_output_spec(
        self, inputs: Tensor, start_index: int | Tensor = 0, positions: Tensor | None = None
    ) -> keras.KerasTensor:
        self.check_length(inputs.shape[self.seq_axis], start_index, positions)
        return super().compute_output_spec(inputs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "sequence_length": self.sequence_length,
            "initializer": keras.initializers.serialize(self.initializer),
            "seq_axis": self.seq_axis,
        }


def read_table(table: Tensor, positions: Tensor, width: int, limit_name: str) -> Tensor:
    if width != table.shape[-1]:
        raise ValueError(f"The table was built for width {table.shape[-1]}. Received: {width}")
    if isinstance(positions, np.ndarray) and (run := _as_run(positions, table.shape[0])):
        return ops.copy(table[run][None])  # On torch a slice would share the weight's memory.
    return lookup(
        lambda rows: backend.take(table, rows, axis=0),
        positions,
        table.shape[0],
        "position",
        limit_name,
    )


def _as_run(positions: np.ndarray, limit: int) -> slice | None:
    """The rows of a table of `limit` rows, if `positions` is one row that counts through them."""
    start = int(positions.flat[0]) if positions.size else -1
    stop = start + positions.size
    counts = np.array_equal(positions, np.arange(start, stop)[None])
    return slice(start, stop) if counts and start >= 0 and stop <= limit else None
