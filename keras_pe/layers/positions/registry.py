"""The `position` argument: a name, a scheme layer, or a scheme's config."""

from typing import Any

import keras

from keras_pe import arguments
from keras_pe.layers.positions.alibi_bias import AlibiBias
from keras_pe.layers.positions.position_embedding import PositionEmbedding
from keras_pe.layers.positions.relative_position_bias import RelativePositionBias
from keras_pe.layers.positions.rotary_embedding import RotaryEmbedding
from keras_pe.layers.positions.scheme import PositionScheme
from keras_pe.layers.positions.sine_position_encoding import SinePositionEncoding

EMBEDDING_NAMES = ("sine", "learned")
ATTENTION_NAMES = ("rotary", "alibi", "relative")


def get_scheme(
    position: Any,
    names: tuple[str, ...],
    *,
    causal: bool = False,
    max_length: int | None = None,
    **layer_arguments: Any,
) -> PositionScheme | None:
    """The scheme that `position` stands for. `names` are those that the caller accepts."""
    if isinstance(position, dict):
        position = keras.saving.deserialize_keras_object(position)
    if position is None or isinstance(position, PositionScheme):
        return position
    if not isinstance(position, str) or position not in names:
        allowed = f"a PositionScheme layer or one of {', '.join(map(repr, names))}"
        if isinstance(position, str) and position in EMBEDDING_NAMES:
            allowed += f" ({position!r} acts on embeddings: use AddPositions before the blocks)"
        arguments.refuse("position", position, allowed)
    if position == "learned":
        length = arguments.integer("max_length", max_length)
        return PositionEmbedding(length, **layer_arguments)
    if position == "relative":
        return RelativePositionBias(bidirectional=not causal, **layer_arguments)
    plain = {"sine": SinePositionEncoding, "rotary": RotaryEmbedding, "alibi": AlibiBias}
    return plain[position](**layer_arguments)


def serialize_scheme(scheme: PositionScheme | None) -> dict[str, Any] | None:
    """The scheme's config, marked so that a scheme shared by several layers loads as one."""
    if scheme is None:
        return None
    return {**keras.saving.serialize_keras_object(scheme), "shared_object_id": id(scheme)}
